"""Writes an operand's addresses and its prologue, as the closures that the main loop calls.

A prologue's closure starts its loads, and returns a second closure for its arithmetic. So the main
loop can put a step's multiplications between the two, and needs to know nothing of either.
"""

from __future__ import annotations

from collections.abc import Mapping

from compiler.codegen.matmul.mma.feeds import Feed, OperandWalk, Route
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.tiles import hold_somewhere
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Value
from compiler.ir.index import Predicate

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
    walk, (*others, last) = feed.copied()
    for piece in others:
        with writer.predicated(piece.mask):
            _return_source(writer, names, walk, piece)
    _return_source(writer, names, walk, last)


def _return_source(
    writer: Writer, names: Mapping[Value, str], walk: OperandWalk, element: Element
) -> None:
    place, predicates = (
        Place.of(element, names[element.tensor]),
        list(walk.stage.solution.predicates),
    )
    first, count, end = place.offset(writer, walk.lane), str(MAX_ALIGNMENT), ""
    for ragged in [predicate for predicate in predicates if walk.lane in predicate.index.variables]:
        predicates.remove(ragged)
        count = f"ft::bytes_in_vector({_lanes_left(writer, walk, ragged)}, {place.dtype.itemsize})"
        end = f", {first} > {writer.integer(place.span[1])} - {walk.lane.extent}"
    size = f"{writer.condition(predicates)} ? {count} : 0"
    writer.line(f"return ft::Source{{{place.pointer} + ({first}), {size}{end}}};")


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
