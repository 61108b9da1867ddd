"""Writes an epilogue's reductions, which leave a partial result for each tile and row or column."""

from __future__ import annotations

import math
from collections.abc import Mapping

from compiler.codegen.accumulators import Accumulator, factors_of
from compiler.codegen.expressions import convert
from compiler.codegen.matmul.epilogue import Orientation, TileStage
from compiler.codegen.reductions import Accumulators, field_of
from compiler.codegen.stages import Loop
from compiler.codegen.writer import Writer
from compiler.ir.graph import Fusion, Tensor, Value, as_tensor
from compiler.ir.ops.record import OnlineField
from compiler.ir.sizes import dynamic


def accumulators_for(
    stage: TileStage, orientation: Orientation, names: Mapping[Value, str], writer: Writer
) -> Accumulators:
    """A thread's accumulators: one for each of its rows in a stage, or for each lane."""
    rows, lanes = tuple(stage.loops[:-1]), tuple(stage.loops[-1:])
    kept, folded = (lanes, rows) if orientation.reduces_down else (rows, lanes)
    planned = {t: _planned(t, names[t], stage, kept, folded) for t in stage.terms}
    return Accumulators(writer, {}, planned)


def _planned(
    tensor: Tensor, name: str, stage: TileStage, kept: tuple[Loop, ...], folded: tuple[Loop, ...]
) -> Accumulator:
    assert tensor.definition is not None
    op, term = tensor.definition.kind, stage.terms[tensor]
    is_batched = isinstance(op, OnlineField) and op.state == "Exponentials"
    return Accumulator(
        name=name,
        op=op,
        dtype=tensor.dtype.widened,
        term=term,
        factors=factors_of(tensor, term, stage.steps),
        depth=0,
        kept=kept,
        iteration=kept if is_batched else None,
        batch=folded if is_batched else None,
        sums_lanes=False,
        shared_by=(),
    )


def write_partials(
    accumulators: Accumulators,
    after: Fusion,
    orientation: Orientation,
    names: Mapping[Value, str],
    writer: Writer,
    span: int,
    opening: str,
) -> None:
    """Combines the threads' accumulators, and stores one result for `span` rows or columns.

    `opening` starts a C++ call, which takes an array of accumulators, their combiner, and a closure
    to store with. The results lie in the order of their part, their matrix and their position.
    """
    sizes = orientation.partial_sizes(as_tensor(after.inputs[-1]), span)
    parts, count, length = (writer.integer(dynamic(each)) for each in sizes)
    writer.integer(dynamic(math.prod(sizes)))  # so that `index_t` can hold an offset
    for acc in accumulators.distinct:
        combine = f"[]({acc.kind} a, {acc.kind} b) {{ return {acc.combined('a', 'b')}; }}"
        store = f"[&](index_t part, index_t place, {acc.kind} result)"
        with writer.block(
            f"{opening}&{acc.name}_acc{'[0]' * len(acc.kept)}, {combine}, {store}", "});"
        ):
            if orientation.is_grouped:  # then its rows are kept
                writer.line("if ((place += group_start) >= group_end) return;")
            writer.line(f"if (part >= {parts} || place >= {length}) return;")
            for tensor in (each for each, own in accumulators.of.items() if own is acc):
                value = convert("result" + field_of(tensor, acc), acc.dtype, tensor.dtype)
                writer.line(
                    f"{names[tensor]}[(part * {count} + matrix) * {length} + place] = {value};"
                )
