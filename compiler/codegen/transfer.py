"""Moves elements between memory and registers, in vectors where that is provably safe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.codegen.stages import Loop, PersistentBuffer, Slab
from compiler.codegen.tiles import (
    extents,
    hold_somewhere,
    hold_throughout,
    loops_that_matter,
    split_at_vectors,
    split_lanes,
    split_predicates,
    subscripts,
)
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.index import Index, Predicate, Variable
from compiler.ir.sizes import is_one, larger, typical
from compiler.ir.symbols import Formula

_LEAST_WINDOW_BYTES = 8
_LARGE_BYTES = 2**22
_MOST_MASKED = 16  # the most lanes that `ft::first_lanes` has bits for


@dataclass(frozen=True)
class Place:
    """An address in an array, whose valid offsets run from `span[0]` up to `span[1]`."""

    pointer: str
    address: Index
    dtype: DataType
    alignment: int
    span: tuple[int, int]

    @staticmethod
    def of(element: Element, pointer: str, slab: Slab | None = None) -> Place:
        """An element's place in global memory, or else in its tensor's slab."""
        layout, dtype = element.tensor.layout, element.tensor.dtype
        if slab is None:
            return Place(pointer, element.address, dtype, layout.alignment, layout.span)
        address = element.address + slab.first * -1
        return Place(f"{pointer}_slab", address, dtype, MAX_ALIGNMENT, (0, slab.size))

    @staticmethod
    def holding(persistent: PersistentBuffer) -> Place:
        """The place of a persistent buffer's element in shared memory."""
        assert persistent.slot is not None
        return Place(
            persistent.name,
            persistent.slot,
            persistent.element.tensor.dtype,
            MAX_ALIGNMENT,
            (0, persistent.size),
        )

    def is_consecutive(self, lane: Variable) -> bool:
        """Whether a vector's lanes are adjacent in memory, and their number is a power of two."""
        return lane.extent.bit_count() == 1 and self.address.slope(lane) == 1

    def aligned_width(self, lane: Variable) -> int:
        """The most lanes of a vector that one aligned access can move."""
        width = lane.extent if self.is_consecutive(lane) else 1
        while width > 1 and self.shift(lane, width) != 0:
            width //= 2
        return width

    def shift(self, lane: Variable, width: int) -> int | None:
        """The bytes by which a vector is misaligned, or None if that is left to run time."""
        itemsize, first = self.dtype.itemsize, self.address.at(lane, 0)
        size = min(width * itemsize, MAX_ALIGNMENT)
        if self.alignment % size or not Index(first.terms).is_multiple_of(size // itemsize):
            return None
        shift = first.constant * itemsize % size
        # Each constant shift needs a kernel of its own, which only a large tensor is worth.
        is_large = typical(self.span[1] - self.span[0]) * itemsize >= _LARGE_BYTES
        return None if isinstance(shift, Formula) or (shift and not is_large) else shift

    def offset(self, writer: Writer, lane: Variable | None = None) -> str:
        """The C++ for the address. If `lane` is given, it is the address of the first lane."""
        address = self.address.at(lane, 0) if lane else self.address
        return writer.index(address, bound=larger(-self.span[0], self.span[1]))


@dataclass(frozen=True)
class Loaded:
    """The C++ by which to use a load that has been started."""

    value: str  # names the element anywhere in the tile
    vector: str | None = None  # the vector that holds the element, if one does
    # A line to write in these loops before the first use, which waits for the data.
    unfinished: tuple[Sequence[Loop], str] | None = None


def load(
    writer: Writer,
    place: Place,
    tile: Sequence[Loop],
    predicates: Sequence[Predicate],
    is_weight: bool = False,
) -> Loaded:
    """Starts the loads of a whole tile. Nothing here waits for one, so all are in flight at once.

    A misaligned vector is loaded as an `ft::Window`: the aligned vectors around it, which needs no
    test for each lane. A window is slow at a tensor's two ends, and every row reaches both ends of
    a weight, so a misaligned weight is loaded lane by lane.
    """
    loops, predicates = loops_that_matter(place.address, predicates, tile)
    outer, lanes = split_lanes(loops)
    name, element = writer.fresh(f"{place.pointer}_tile"), place.dtype.cuda
    whole, by_lane = split_predicates(predicates, lanes)
    value, cleared = name + subscripts(loops), " = {}" if predicates else ""
    if lanes and place.is_consecutive(lane := lanes[0].variable):
        vector, shift = name + subscripts(outer), place.shift(lane, lane.extent)
        if shift == 0 and not by_lane:
            writer.line(f"ft::Vector<{lane.extent}, {element}> {name}{extents(outer)}{cleared};")
            with writer.loops(outer), writer.predicated(whole):
                first = f"{place.pointer} + ({place.offset(writer, lane)})"
                writer.line(f"{vector} = ft::load<{lane.extent}>({first});")
            return Loaded(value, vector)
        is_wide = lane.extent * place.dtype.itemsize >= _LEAST_WINDOW_BYTES
        if is_wide and (shift == 0 or not is_weight):
            kind = f"ft::Window<{lane.extent}, {element}, {-1 if shift is None else shift}>"
            writer.line(f"{kind} {name}{extents(outer)};")
            with writer.loops(outer):
                wanted = writer.condition(hold_somewhere(predicates, lane)) or "true"
                span = ", ".join(map(writer.integer, place.span))
                offset = place.offset(writer, lane)
                if shift == 0 and (is_whole := _all_unneeded(writer, by_lane)):
                    wanted += f", {is_whole}"
                writer.line(f"{vector}.fetch({place.pointer}, {offset}, {span}, {wanted});")
            return Loaded(value, vector, (outer, f"{vector}.finish();"))
    if lanes and place.address.slope(lane := lanes[0].variable) == -1 and not by_lane:
        backward = replace(place, address=place.address.at(lane, lane.maximum) + Index.of(lane))
        forward = load(writer, backward, loops, predicates, is_weight)  # as for a flip
        mirrored = f"[{lane.maximum} - {lane.name}]"
        value = forward.value.removesuffix(subscripts(lanes)) + mirrored
        return Loaded(value, unfinished=forward.unfinished)
    writer.line(f"{element} {name}{extents(loops)};")
    with writer.loops(loops):
        # A masked lane reads the first element, since branches here make the compiler duplicate
        # code.
        wanted, offset = writer.condition(predicates), place.offset(writer)
        writer.line(
            f"{value} = {place.pointer}[{f'{wanted} ? {offset} : 0' if wanted else offset}];"
        )
    return Loaded(value)


def lane_test(
    writer: Writer, predicates: Sequence[Predicate], lanes: Sequence[Loop]
) -> tuple[str, list[Predicate]]:
    """Writes a bit mask for the predicates that cut off a vector's ends.

    Returns the C++ that tests a lane's bit, or "" if there is no mask, and the other predicates.
    """
    whole, by_lane = split_predicates(writer.unknown(predicates), lanes)
    ends, masks = [], []
    for predicate in by_lane if lanes and lanes[0].variable.extent <= _MOST_MASKED else ():
        slope = predicate.index.slope(lanes[0].variable)
        if slope and is_one(slope * slope):
            room = predicate.index.at(lanes[0].variable, 0) * -1 + predicate.limit
            count = writer.index(room if slope > 0 else room * -1 + 1)
            ends.append(predicate)
            masks.append(f"{'~' * (slope < 0)}ft::first_lanes({count})")
    if not ends:
        return "", list(predicates)
    name, wanted = writer.fresh("wanted"), writer.condition(whole)
    some, every = (f"({wanted} ? {m} : 0)" if wanted else m for m in (" & ".join(masks), "~0u"))
    is_whole = _all_unneeded(writer, ends)
    choice = f"{is_whole} ? {every} : " if is_whole else ""
    writer.line(f"const unsigned {name} = {choice}ft::afresh({some});")
    return f"{name} & 1 << {lanes[0].variable.name}", [g for g in by_lane if g not in ends]


def _all_unneeded(writer: Writer, predicates: Sequence[Predicate]) -> str:
    """The C++ for the unrolled iterations in which all the predicates surely hold, or ""."""
    conditions = list(map(writer.unneeded, predicates))
    return " && ".join(conditions) if all(conditions) else ""


def unpacked(vector: str, lanes: Loop) -> str:
    """The C++ for the current lane of a packed vector."""
    return f"ft::unpack({vector}, {lanes.variable.name})"


def store(
    writer: Writer,
    place: Place,
    registers: str,
    lanes: Sequence[Loop],
    predicates: Sequence[Predicate],
) -> None:
    """Stores the vector whose lanes `registers` holds, or one element if there are no `lanes`."""

    def by_lane(value: str = registers + subscripts(lanes)) -> None:
        test, others = lane_test(writer, predicates, lanes)
        with writer.loops(lanes), writer.predicated(others, test):
            memory = f"{place.pointer}[{place.offset(writer)}]"
            writer.line(f"{memory} = {value};")

    throughout, lane = hold_throughout(predicates, lanes), lanes[0].variable if lanes else None
    if lane is None or throughout is None or (width := place.aligned_width(lane)) == 1:
        by_lane()
        return
    first = f"{place.pointer} + ({place.offset(writer, lane)})"
    is_partial = any(lane in each.index.variables for each in writer.unknown(predicates))
    is_partial &= bool(writer.condition(throughout))
    if is_partial and width == lane.extent and place.dtype.itemsize == 2:
        packed = writer.fresh(f"{place.pointer}_packed")  # so that they are rounded in pairs
        writer.line(f"auto {packed} = ft::pack<{width}>({registers});")
        with writer.predicated(throughout):
            writer.line(f"*ft::as_vector<{width}>({first}) = {packed};")
        with writer.block("else"):
            by_lane(unpacked(packed, lanes[0]))
        return
    with writer.predicated(throughout):
        for start in range(0, lane.extent, width):
            skip = f" + {start}" if start else ""
            writer.line(f"ft::store<{width}>({first}{skip}, {registers}{skip});")
    if is_partial:
        with writer.block("else"):
            by_lane()


def store_atomically(
    writer: Writer,
    place: Place,
    registers: str,
    lanes: Sequence[Loop],
    predicates: Sequence[Predicate],
    combine: str,
) -> None:
    """Joins each lane to the integer in memory, by an op whose order does not matter."""
    with writer.loops(lanes), writer.predicated(predicates):
        address = f"{place.pointer} + ({place.offset(writer)})"
        writer.line(f"ft::atomic_{combine}({address}, {registers}{subscripts(lanes)});")


def copy_async(
    writer: Writer,
    source: Place,
    target: Place,
    tile: Sequence[Loop],
    predicates: Sequence[Predicate],
) -> bool:
    """Starts copying a tile to shared memory, and returns whether it could.

    That needs aligned vectors of 16 bytes. Masked lanes are copied too, unless they lie outside the
    tensor's span.
    """
    outer, lanes = split_lanes(tile)
    whole, by_lane = split_at_vectors(predicates, lanes)
    if not lanes or hold_throughout(by_lane, lanes) is None:
        return False
    lane = lanes[0].variable
    is_aligned = source.aligned_width(lane) == lane.extent
    if not is_aligned or lane.extent * source.dtype.itemsize != MAX_ALIGNMENT:
        return False
    with writer.loops(outer), writer.predicated(whole):
        first, slot = source.offset(writer, lane), target.offset(writer, lane)
        line = f"ft::copy_async({target.pointer} + ({slot}), {source.pointer} + ({first}));"
        if not by_lane:
            writer.line(line)
            return True
        low, high = map(writer.integer, source.span)
        with writer.block(f"if ({first} >= {low} && {first} <= {high} - {lane.extent})"):
            writer.line(line)
        with writer.block("else"), writer.loops(lanes), writer.predicated(by_lane):
            sides = (f"{each.pointer}[{each.offset(writer)}]" for each in (target, source))
            writer.line(f"{' = '.join(sides)};")
    return True


def prefetch(
    writer: Writer,
    place: Place,
    loop: Loop,
    tile: Sequence[Loop],
    predicates: Sequence[Predicate],
    level: int = 2,
) -> None:
    """Prefetches into cache `level` the tile that the next iteration of `loop` will load."""
    variable = loop.variable
    outer, lanes = split_lanes(tile)
    predicates = [*predicates, Predicate(Index.of(variable), variable.extent)]
    indices = [place.address, *(predicate.index for predicate in predicates)]
    if not place.address.slope(variable) or any(
        index.lookups or {variable, *(each.variable for each in lanes)} & index.nonlinear
        for index in indices
    ):
        return
    for lane in lanes:
        indices = [index.at(lane.variable, 0) for index in indices]
    address, *bounded = (index + (index.slope(variable) or 0) for index in indices)
    ahead = [
        Predicate(index, predicate.limit)
        for index, predicate in zip(bounded, predicates, strict=True)
    ]
    with writer.loops(outer), writer.predicated(ahead):
        offset = replace(place, address=address).offset(writer)
        writer.line(f"ft::prefetch<{level}>({place.pointer} + ({offset}));")
