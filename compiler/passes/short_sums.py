"""Writes sums of very few terms as elementwise ops, where a reduction would cost a kernel.

- A reduction's kernel cannot permute or slice its results, so they would be stored and read again.
  The gradient of grouped-query attention's repeated heads is such a sum.
- Thunder undoes a broadcast with a sum of one term, which would cut a normalization in two.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.sizes import is_symbolic, typical

_MOST_TERMS = 8
_LEAST_RESULTS = 2**16
_MOVES = ("permute", "slice", "pad", "cat")
_CARRIERS = ("reshape", "broadcast", "squeeze")


def short_sums(operations: Sequence[Operation]) -> set[Value]:
    """The results of the sums that `as_additions` should replace.

    Those are the sums of one term that an op reads, and large sums of a few terms whose results are
    then moved.
    """
    moved, read = set[Value](), set[Value]()
    for op in reversed(operations):
        read.update(op.inputs)
        carries = op.is_elementwise or op.name in _CARRIERS
        if op.name in _MOVES or (carries and op.output in moved):
            moved.update(op.inputs)
    sums = (op for op in operations if op.name == "sum" and op.output in read)
    found = [op for op in sums if _terms(op) == 1 or (op.output in moved and _is_short(op))]
    chained = _chained(operations, {op.output for op in found if _terms(op) > 1})
    return {op.output for op in found} - chained


def _chained(operations: Sequence[Operation], sums: set[Value]) -> set[Value]:
    """The sums that go back into the terms of others, as a variance's mean does, and those others.

    As additions, each of the later sum's terms would compute all of the earlier one's.
    """
    before, chained = dict[Value, set[Value]](), set[Value]()
    for op in operations:
        earlier = set[Value]().union(*(before.get(each, ()) for each in op.inputs))
        if op.outputs[0] in sums:
            chained |= earlier and {op.output, *earlier}
            before[op.output] = {op.output}
        elif op.is_elementwise or op.name in _CARRIERS:
            before[op.output] = earlier
    return chained


def as_additions(op: Operation) -> Tensor:
    """A sum's result, computed by selecting each of its terms and adding them elementwise."""
    (operand,), dtype = op.tensor_inputs, op.output.dtype

    def term(point: Sequence[int]) -> Tensor:
        part = cast_tensor(operand, dtype.widened)
        for dim, place in sorted(zip(op.dims, point, strict=True), reverse=True):
            name, at = ("squeeze", []) if part.shape[dim] == 1 else ("select", [place])
            part = apply_to_tensors(name, [part], part.dtype, [dim], at)
        return part

    terms = map(term, itertools.product(*(range(operand.shape[dim]) for dim in op.dims)))
    total = functools.reduce(lambda a, b: apply_to_tensors("add", [a, b], a.dtype), terms)
    # Like the sum, it is row-major and has memory of its own.
    return apply_to_tensors("stride_order", [cast_tensor(total, dtype)], dtype, range(total.rank))


def _terms(op: Operation) -> int:
    return math.prod(op.tensor_inputs[0].shape[dim] for dim in op.dims)


def _is_short(op: Operation) -> bool:
    (operand,), count = op.tensor_inputs, _terms(op)
    if is_symbolic(count):
        return False
    is_large = typical(operand.size) >= count * _LEAST_RESULTS
    is_inner = any(operand.strides[dim] == 1 for dim in op.dims)
    return 0 < count <= _MOST_TERMS and is_large and not is_inner and operand.dtype.is_floating
