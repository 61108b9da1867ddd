"""Writes the closures that the loading warps call, as loading.cuh takes them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from compiler.codegen.attention.chains import Chain, element_at, stored_element
from compiler.codegen.attention.share import Share
from compiler.codegen.attention.weights import staged_place
from compiler.codegen.transfer import Place
from compiler.codegen.writer import Writer
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Tensor, Value
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.sizes import dynamic

_ORDINALS = ("first", "second")
NAMES = (
    "member",
    "survey",
    "first_resident",
    "second_resident",
    "first_streamed",
    "second_streamed",
    "stage",
)


def is_readable(operand: Tensor) -> bool:
    """Whether an operand's lines are evenly spaced, and can be copied in whole, aligned vectors."""
    (members, lines, width), lanes = operand.shape, MAX_ALIGNMENT // operand.dtype.itemsize
    lane, vector = Variable("lane", lanes, is_lane=True), Variable("vector", width // lanes)
    member, line = Variable("member", members), Variable("line", lines)
    place = Place.of(
        stored_element(
            operand, Index.of(member), Index.of(line), Index.of(vector) * lanes + Index.of(lane)
        ),
        "",
    )
    is_linear = place.address.slope(vector) == lanes and line not in place.address.nonlinear
    return width % lanes == 0 and is_linear and place.aligned_width(lane) == lanes


def write_member(writer: Writer, chain: Chain) -> None:
    group, repeat = Variable("group", chain.groups), Variable("repeat", chain.lead.repeats)
    with writer.block("const auto member = [=](index_t group, index_t repeat) -> index_t", "};"):
        writer.line(f"return {writer.index(chain.lead.member(Index.of(group), Index.of(repeat)))};")


def write_lines(writer: Writer, names: Mapping[Value, str], share: Share) -> None:
    """Declares a closure for each operand, which gives the address of one of its lines."""
    chain, tiling, member = share.chain, share.tiling, Index.of(share.member)
    rows, columns = dynamic(chain.rows) * tiling.packing, dynamic(chain.columns)
    kind, beyond = f"ft::Line<{chain.dtype.cuda}>", 2 * max(tiling.rows, tiling.columns)
    row, column = (Index.of(Variable("line", each + beyond)) for each in (rows, columns))
    roles = {
        "resident": (chain.resident, share.unpacked(member, row), Predicate(row, rows)),
        "streamed": (chain.streamed, (member * tiling.packing, column), Predicate(column, columns)),
    }
    for role, (operands, index, exists) in roles.items():
        for ordinal, operand in itertools.zip_longest(_ORDINALS, operands):
            opening = f"const auto {ordinal}_{role} = [=](index_t member, index_t line)"
            with writer.block(opening, "};"):
                if operand is None:
                    writer.line(f"return {kind}{{}};")
                    continue
                if copy := chain.copies.get(operand):
                    element = element_at(copy, *index, ZERO)
                else:
                    element = stored_element(operand, *index)
                first = f"{names[element.tensor]} + ({Place.of(element, '').offset(writer)})"
                writer.line(f"return {kind}{{{first}, {writer.condition([exists])}}};")


def write_stage(
    writer: Writer, names: Mapping[Value, str], share: Share, staged: Mapping[Element, int]
) -> None:
    """Declares the closure that starts to copy the values for one of a tile's columns."""
    opening = "const auto stage = [=](char* staged, index_t member, index_t tile, index_t column)"
    with writer.block(opening, "};"):
        if staged:
            writer.line("const index_t u0 = column / 32, quad = column / 8 % 4, v0 = column % 8;")
        for element, offset in staged.items():
            target = staged_place(writer, names, share, element, offset).pointer
            source = f"{names[element.tensor]} + ({Place.of(element, '').offset(writer)})"
            is_inside = writer.condition(share.has_column) or "true"
            writer.line(f"ft::copy_element_async({target} + column, {source}, {is_inside});")
