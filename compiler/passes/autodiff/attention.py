"""Finds each softmax between two matmuls, whose backward pass need not store its scores.

Two changes make a FlashAttention of the ordinary rules. The probabilities are computed again from
the first matmul and two statistics for each row. And each row's sum of the probabilities times
their gradient is taken as its sum of the result times the result's gradient, which is equal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.building import repeated
from compiler.ir.generic import dependents
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.ops.matmuls import MATMULS, operand_orders
from compiler.ir.terms import Term


@dataclass(frozen=True)
class Attention:
    softmax: Operation
    mix: Operation  # the matmul of the probabilities by the values
    again: dict[Value, Value]  # the backward pass's own copy of each tensor of scores


def find_attention(fusion: Fusion) -> list[Attention]:
    readers: dict[Value, list[Operation | None]] = {each: [None] for each in fusion.outputs}
    for op in fusion.operations():
        for operand in op.inputs:
            readers.setdefault(operand, []).append(op)
    found = (_attention(op, readers) for op in fusion.operations() if op.name == "softmax")
    return list(filter(None, found))


def _attention(
    softmax: Operation, readers: Mapping[Value, Sequence[Operation | None]]
) -> Attention | None:
    _, scores, peak, total = softmax.tensor_inputs
    before, after = _from_a_matmul(scores), _to_a_matmul(as_tensor(softmax.output), readers)
    if not (before and after) or softmax.dims != (scores.rank - 1,):
        return None
    again: dict[Value, Value] = {}
    for op in (*before, softmax, *after[:-1]):
        if op is softmax:
            shifted = Term(again[scores]) - Term(peak)
            again[op.output] = shifted.apply("probability", Term(total).log2()).value
        else:
            again[op.output] = repeated(op, [again.get(each, each) for each in op.inputs])
    return Attention(softmax, after[-1], again)


def _from_a_matmul(scores: Tensor) -> list[Operation]:
    """The one matmul that some scores come from and the ops after it, or else nothing."""

    def is_end(value: Value) -> bool:
        op = value.definition
        is_whole = isinstance(value, Tensor) and value.size == scores.size
        return not (op and is_whole and (op.is_elementwise or op.may_view or op.is_custom_gradient))

    operations = operations_for([scores], is_end)
    ends = dict.fromkeys([scores, *(each for op in operations for each in op.tensor_inputs)])
    products = [
        each
        for each in ends
        if each.definition and each.definition.name in MATMULS and each.size == scores.size
    ]
    if len(products) != 1 or (product := products[0].definition) is None:
        return []
    later = dependents([scores], products)
    return [product, *(op for op in operations if op.output in later)]


def _to_a_matmul(
    shares: Tensor, readers: Mapping[Value, Sequence[Operation | None]]
) -> list[Operation]:
    """The ops that only scale or drop some shares, and last the matmul that sums along them."""
    way, value = list[Operation](), shares
    while len(readers[value]) == 1 and (op := readers[value][0]):
        way.append(op)
        if op.name in MATMULS:
            is_plain = len(op.inputs) == 2 and min(each.rank for each in op.tensor_inputs) > 1
            sums_rows = op.inputs[0] is value and operand_orders(op)[0][-1] == value.rank - 1
            is_whole = as_tensor(op.output).shape[:-1] == shares.shape[:-1]
            return way if is_plain and sums_rows and is_whole else []
        if not _is_linear(op, value) or as_tensor(op.output).shape != shares.shape:
            break
        value = as_tensor(op.output)
    return []


def _is_linear(op: Operation, operand: Value) -> bool:
    if op.name == "where":
        return any(Term(each).constant == 0 for each in op.inputs[1:])
    is_divided = op.name in ("truediv", "div") and op.inputs[0] is operand
    return is_divided or (
        op.name in ("cast", "contiguous", "set", "mul") and op.output.dtype.is_inexact
    )
