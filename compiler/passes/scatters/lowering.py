"""Chooses the form of a scatter that makes a new tensor."""

from __future__ import annotations

from dataclasses import replace

from compiler.ir.building import (
    counting,
    looked_up,
    moved,
    operand_of,
    padded,
    pointwise,
    stretchable,
)
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor, constant
from compiler.ir.ops.record import Scatter
from compiler.ir.ops.reductions import REDUCTIONS
from compiler.ir.ops.scatters import SCATTERS
from compiler.ir.sizes import as_argument, typical
from compiler.passes.scatters import folds
from compiler.passes.scatters.entries import Entries, joined, leading, merged, unmerged
from compiler.passes.scatters.runs import by_runs

_LONG = 2**14  # entries in a row, which comparisons with a few places would leave to a few blocks
_WIDEST_ATOMIC = 4  # values that share a position; wider rows are quicker to sort and sum


def lower_scatter(op: Operation) -> Tensor:
    """What replaces a scatter. It is row-major, and has memory of its own."""
    assert isinstance(op.kind, Scatter)
    values, target, *_ = map(stretchable, op.tensor_inputs)
    whole_target, result = target, (target := leading(target, values, op.dims))
    if values.size and len(op.dims) == 1:
        result = _stored(Entries.of(op)[0], target, op.kind.combine)
    elif values.size:
        whole = joined(Entries.of(op))
        values, positions = (merged(each, op.dims) for each in (whole.values, whole.positions))
        flat = replace(whole, values=values, positions=positions, dim=0)
        result = _stored(flat, merged(target, op.dims), op.kind.combine)
        result = unmerged(result, op.dims, target.shape)
    if target is not whole_target:
        result = _over_the_start(result, whole_target) if values.size else whole_target
    is_whole = result.definition is not None and result.definition.is_scatter and values.size
    return result if is_whole else moved("stride_order", result, range(result.rank))


def _over_the_start(part: Tensor, whole: Tensor) -> Tensor:
    """A tensor with `part` in place of its first elements on each axis."""
    shape = list(map(as_argument, part.shape))
    is_part = apply_to_tensors("full", [constant(True)], DataType.Bool, (), shape)
    for dim, (size, length) in enumerate(zip(part.shape, whole.shape, strict=True)):
        part, is_part = (padded(each, dim, 0, length - size, False) for each in (part, is_part))
    return pointwise("where", is_part, part, whole)


def _stored(entries: Entries, target: Tensor, combine: str | None) -> Tensor:
    if combine is None and entries.count == 1:  # as in the gradient of a maximum along an axis
        places = counting(entries.size, entries.dim, target.rank)
        is_hit = pointwise("eq", entries.checked().positions, places)
        return pointwise("where", is_hit, entries.values, target)
    if combine is None:
        last = last_entries(entries)
        values = looked_up(padded(entries.values, entries.dim, 1, 0, False), last, entries.dim)
        return pointwise("where", pointwise("gt", last, 0), values, target)
    fold, dtype = REDUCTIONS[combine], entries.values.dtype
    is_long = typical(entries.count) > _LONG and folds.suits_tables(entries)
    if folds.suits_comparisons(entries, entries.size) and not is_long:
        folded = folds.by_comparison(entries, fold)
    elif folds.suits_tables(entries):
        folded = folds.by_tables(entries, fold)
    elif (
        dtype in (DataType.Int, DataType.Int32)
        and combine != "mul"
        and entries.width <= _WIDEST_ATOMIC
    ):
        operands = [entries.values, target, entries.positions]
        result = apply_to_tensors(SCATTERS[combine], operands, dtype, [entries.dim])
        assert result.definition is not None
        result.definition.counts_from_end = entries.counts_from_end
        return result
    else:
        folded = by_runs(entries, fold)
    return cast_tensor(pointwise(combine, cast_tensor(target, dtype), folded), target.dtype)


def last_entries(entries: Entries) -> Tensor:
    """For each place, the number of the last entry for it, counted from 1, or else 0."""
    numbered = entries.numbered()
    zero, shape = operand_of(0, DataType.Int32), list(map(as_argument, numbered.shape))
    return _stored(numbered, apply_to_tensors("full", [zero], zero.dtype, (), shape), "maximum")
