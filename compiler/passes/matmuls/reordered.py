"""Rewrites a gather that reorders the fields within each word, so that weights can stay packed.

AWQ's fields are put in order by `w[:, arange(n).view(-1, 8)[:, order].view(-1)]`. For all that a
kernel can tell, that may take any column. But `w.view(k, -1, 8)[:, :, order]` stays within a word.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from compiler.ir.building import repeated, reshaped, stretchable
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, as_tensor, operations_for
from compiler.passes.trials import Replacements

_WIDE = (DataType.Int32, DataType.Int)  # which hold any position


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    for matmul in (op for op in fusion.operations() if op.is_matmul):
        gathers = (op for op in operations_for(matmul.tensor_inputs[:2]) if op.is_gather)
        found: Replacements = {op.output: new for op in gathers if (new := _narrowed(op))}
        if found:
            yield found


def _narrowed(gather: Operation) -> Tensor | None:
    """The same result by a gather along a short axis, if that is how its positions were made."""
    (x, positions), (dim,) = gather.tensor_inputs, gather.dims
    inner, size = _source(positions).definition, x.shape[dim]
    is_vector = positions.size == positions.shape[dim] == size
    is_whole = is_vector and as_tensor(gather.output).shape == x.shape
    if not (is_whole and inner and inner.name == "take_along_axis"):
        return None
    numbers, order = inner.tensor_inputs
    counter = _source(numbers).definition
    if not (counter and counter.name == "iota" and numbers.shape == as_tensor(inner.output).shape):
        return None
    shape, before, after = x.shape, x.shape[:dim], x.shape[dim + 1 :]
    while x.definition and x.definition.name == "reshape":  # which would merge those axes again
        x = x.definition.tensor_inputs[0]
    apart = stretchable(reshaped(x, [*before, *numbers.shape, *after]))
    order = stretchable(reshaped(order, [*[1] * len(before), *order.shape, *[1] * len(after)]))
    narrow = repeated(replace(inner, dims=(dim + inner.dims[0],)), [apart, order], x.dtype)
    return reshaped(narrow, shape)


def _source(positions: Tensor) -> Tensor:
    """Positions that are never negative, before the ops that keep their values and their order."""
    while op := positions.definition:
        if op.name in ("reshape", "broadcast") or (op.name == "cast" and op.output.dtype in _WIDE):
            positions = op.tensor_inputs[0]
        elif _wraps_negatives(op):
            positions = as_tensor(op.inputs[2])
        else:
            break
    return positions


def _wraps_negatives(op: Operation) -> bool:
    """Whether an op is `where(i < 0, anything, i)`."""
    test = op.inputs[0].definition if op.name == "where" else None
    if not (test and test.name == "lt" and test.inputs[0] is op.inputs[2]):
        return False
    is_same = as_tensor(op.output).shape == as_tensor(op.inputs[2]).shape
    return is_same and isinstance(zero := test.inputs[1], Scalar) and zero.constant == 0
