"""Writes an operand's addresses and its prologue, as the closures that the main loop calls.

A prologue's closure starts its loads, and returns a second closure for its arithmetic. So the main
loop can put a step's multiplications between the two, and needs to know nothing of either.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from compiler.codegen.matmul.mma.feeds import LANES, Feed
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.matmul.mma.unpacking import write_unpacking
from compiler.codegen.matmul.mma.walks import Block, OperandWalk
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.graph import Value
from compiler.ir.index import Index, Predicate

_CLOSURE = "[=](index_t line, index_t vector)"


def write_operand(
    writer: Writer, names: Mapping[Value, str], feed: Feed, tile: Tile, is_left: bool, start: int
) -> str:
    """Declares an operand's `ft::Operand`, and returns its C++ name.

    Its pipeline stages begin `start` bytes into dynamic shared memory.
    """
    matrix, name, packing = feed.matrix, feed.matrix.name.lower(), feed.packing
    panel, dtype = f"Panel{matrix.name}", (packing.source if packing else feed.walker.tensor).dtype
    side, is_crosswise = str(is_left).lower(), str(matrix.is_transposed).lower()
    fields = packing.fields if packing else Block()
    layout = f"{dtype.cuda}, {is_crosswise}, {fields.rows}, {fields.depth}"
    writer.line(f"using {panel} = ft::Panel<ft::Side<Tiles, {side}>, {layout}>;")
    maker = "copied" if feed.route.is_asynchronous else "computed"
    with writer.block(f"const auto {name}_to_shared = ft::{maker}<{panel}>({_CLOSURE}", "});"):
        (_located if feed.route.is_asynchronous else _computed)(writer, names, feed)

    second = f"const auto {name}_to_registers"
    if packing:
        chunk = min(packing.chunk, tile.warp_k)
        walk = packing.unpacked(feed.walker, chunk or tile.warp_k)
        is_ragged = str((depth := walk.inside.limit) % tile.tile_k != 0).lower()
        opening = f"ft::packed<{panel}, {chunk}, {is_ragged}>({writer.integer(depth)}"
        with writer.block(f"{second} = {opening}, {_CLOSURE}", "});"):
            write_unpacking(writer, names, packing, walk)
    else:
        load = "ft::LoadColumns" if matrix.is_transposed else "ft::LoadRows"
        writer.line(f"{second} = ft::Matrices<{panel}, {load}>();")
    loads = f"{name}_to_shared, {name}_to_registers"
    writer.line(f"auto {name} = ft::operand<{start}>(work, {loads});")
    return name


def _located(writer: Writer, names: Mapping[Value, str], feed: Feed) -> None:
    """Writes the closure that gives the address of a vector to copy, and its bytes in bounds."""
    walk, pieces = feed.copied()
    places = [Place.of(each, names[each.tensor]) for each in pieces]
    masks = [writer.condition(each.mask) for each in pieces[:-1]]

    def chosen(options: Iterable[str]) -> str:
        """The C++ for the option of the vector's piece. A branch would keep it in the main loop."""
        *others, last = options
        if set(others) <= {last}:
            return last
        return f"({''.join(f'{a} ? {b} : ' for a, b in zip(masks, others, strict=True))}{last})"

    predicates, lane = list(walk.stage.solution.predicates), walk.lane
    whole = writer.condition(each for each in predicates if lane not in each.index.variables)
    fields = [whole or "true"]
    for ragged in (each for each in predicates if lane in each.index.variables):
        count = f"{_lanes_left(writer, walk, ragged)}, {places[0].dtype.itemsize}"
        overhangs = (
            f"{p.offset(writer, lane)} > {writer.integer(p.span[1])} - {lane.extent}"
            for p in places
        )
        fields = [f"{fields[0]} ? ft::bytes_in_vector({count}) : 0", chosen(overhangs)]
    if masks:
        starts, steps = zip(*(_in_two(writer, each, walk) for each in places), strict=True)
        first = f"{chosen(starts)} + {chosen(steps)}"
    else:  # one sum takes fewer registers
        first = f"{places[0].pointer} + ({places[0].offset(writer, lane)})"
    writer.line(
        f"return ft::{'Ragged' if fields[1:] else 'Source'}{{{first}, {', '.join(fields)}}};"
    )


def _in_two(writer: Writer, place: Place, walk: OperandWalk) -> tuple[str, str]:
    """The C++ for a vector's address, as a pointer that is the same all along K, and an offset."""
    address, moving = place.address.at(walk.lane, 0), walk.summed.variables
    along = Index({a: c for a, c in address.terms.items() if Index.of(a).variables & moving})
    return f"{place.pointer} + ({writer.index(address + along * -1)})", f"({writer.index(along)})"


def _lanes_left(writer: Writer, walk: OperandWalk, predicate: Predicate) -> str:
    """The C++ for how many elements lie from a vector's first lane to a predicate's limit."""
    return writer.index(predicate.index.at(walk.lane, 0) * -1 + predicate.limit)


def _computed(writer: Writer, names: Mapping[Value, str], feed: Feed) -> None:
    """Writes the closure that starts a vector's loads, and returns one that does its prologue."""
    dtype, walk = feed.walker.tensor.dtype, feed.walker.vector(lanes := LANES)
    stage, predicates = walk.stage, list(walk.stage.solution.predicates)
    values = TileValues(writer, names, stage, stage.loops, predicates)
    values.start_loads(stage.steps)
    with writer.block("return [=]() mutable", "};"):
        values.finish_loads()
        writer.line(f"{dtype.cuda} result[{lanes}];")
        with writer.loops(stage.loops):
            writer.line(f"result[v0] = {values.compute(stage.steps, predicates)[walk.result]};")
        # Only what lies beyond K is zeroed. Rows beyond M or N may hold anything, since their
        # accumulators are not stored.
        if feed.matrix.is_transposed:
            count = f"{writer.condition([walk.inside])} ? {lanes} : 0"
        else:
            count = _lanes_left(writer, walk, walk.inside)
        writer.line(f"return ft::first_of(ft::pack<{lanes}>(result), {count});")
