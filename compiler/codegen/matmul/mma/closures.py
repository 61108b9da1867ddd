"""Writes an operand's addresses and its prologue, as the closures that the main loop calls.

A prologue's closure starts its loads, and returns a second closure for its arithmetic. So the main
loop can put a step's multiplications between the two, and needs to know nothing of either.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from compiler.codegen.matmul.mma.feeds import Feed, OperandWalk, Route
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.tiles import hold_somewhere
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Value
from compiler.ir.index import Index, Predicate

_CLOSURE = "[=](index_t line, index_t vector)"


def write_operand(
    writer: Writer, names: Mapping[Value, str], feed: Feed, tile: Tile, is_left: bool, start: int
) -> str:
    """Declares an operand's `ft::Operand`, and returns its C++ name.

    Its pipeline stages begin `start` bytes into dynamic shared memory.
    """
    matrix, name = feed.matrix, feed.matrix.name.lower()
    panel, dtype = f"Panel{matrix.name}", (feed.source or matrix.tensor).dtype
    side, is_crosswise = str(is_left).lower(), str(matrix.is_transposed).lower()
    writer.line(
        f"using {panel} = ft::Panel<ft::Side<Tiles, {side}>, {dtype.cuda}, {is_crosswise}>;"
    )
    maker = "copied" if feed.route.is_asynchronous else "computed"
    with writer.block(f"const auto {name}_to_shared = ft::{maker}<{panel}>({_CLOSURE}", "});"):
        (_located if feed.route.is_asynchronous else _computed)(writer, names, feed)

    second = f"const auto {name}_to_registers"
    if feed.route is Route.BYTES:
        chunk = min(feed.chunk, tile.warp_k)
        walk = feed.walk(chunk or tile.warp_k, along_k=True)
        is_ragged = str(walk.depth % tile.tile_k != 0).lower()
        opening = f"ft::bytes<{panel}, {chunk}, {is_ragged}>({writer.integer(walk.depth)}"
        with writer.block(f"{second} = {opening}, {_CLOSURE}", "});"):
            _from_bytes(writer, names, feed, walk)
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
    dtype = feed.matrix.tensor.dtype
    walk = feed.walk(lanes := MAX_ALIGNMENT // dtype.itemsize)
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
        inside = Predicate(walk.summed, walk.depth)
        if feed.matrix.is_transposed:
            count = f"{writer.condition([inside])} ? {lanes} : 0"
        else:
            count = _lanes_left(writer, walk, inside)
        writer.line(f"return ft::first_of(ft::pack<{lanes}>(result), {count});")


def _from_bytes(writer: Writer, names: Mapping[Value, str], feed: Feed, walk: OperandWalk) -> None:
    """Writes the closure that loads what a chunk of K shares, and returns each byte's prologue."""
    assert feed.source is not None
    stage, predicates = walk.stage, list(walk.stage.solution.predicates)
    values = TileValues(writer, names, stage, stage.loops, predicates)
    same = _equal_to(next(each for each in walk.reads if each.tensor is feed.source), walk)
    values.loaded[same[0]] = "byte"
    values.loaded.update((each, "wide") for each in same if each.tensor.dtype is DataType.Float)
    wanted = hold_somewhere(predicates, walk.lane)
    for element in (each for each in walk.reads if each.tensor is not feed.source):
        place = Place.of(element, names[element.tensor])
        name, offset = writer.fresh(f"{place.pointer}_early"), place.offset(writer)
        own = writer.condition(g for g in wanted if g.index.variables & place.address.variables)
        offset = f"{own} ? {offset} : 0" if own else offset
        writer.line(f"auto {name} = ft::load_early({place.pointer} + ({offset}));")
        values.loaded[element] = f"{name}.value()"
    with writer.block(f"return [=]({feed.source.dtype.cuda} byte, float wide) mutable", "};"):
        for each in (each for each in same if each.tensor.dtype.is_narrow):
            values.loaded[each] = f"{each.tensor.dtype.cuda}(wide)"
        writer.line(f"return {values.compute(stage.steps, predicates)[walk.result]};")


def _equal_to(byte: Element, walk: OperandWalk) -> list[Element]:
    """A byte's element, and those that only move or widen it, and so have the same value."""
    same = [byte]
    for step in walk.stage.steps:
        operation, dtype = step.element.tensor.definition, step.element.tensor.dtype
        if operation is None or len(step.operands) != 1 or step.operands[0] not in same:
            continue
        is_widened = (
            operation.name == "cast" and dtype.itemsize > 1 and dtype is not DataType.UInt64
        )
        if is_widened or operation.is_movement or operation.name == "set":
            same.append(step.element)
    return same
