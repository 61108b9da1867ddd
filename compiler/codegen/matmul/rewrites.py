"""Copies of a segment in which something else stands for its matmul."""

from __future__ import annotations

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Allocation, Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated, copy_of
from compiler.ir.matmuls import MATMULS
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.replay import as_input, extract, replay, same_layout
from compiler.ir.sizes import Dynamic


def with_matrices(fusion: Fusion, matmul: Operation) -> Fusion:
    """The same segment, in which an operand that is a vector has one row or one column."""
    (a, b, *biases), result = matmul.tensor_inputs, as_tensor(matmul.output)
    if a.rank > 1 and b.rank > 1:
        return fusion
    if a.rank == b.rank:
        raise UnsupportedError("both operands are vectors, which leaves a tile almost empty")
    if a.rank == 1:
        a = apply_to_tensors("broadcast", [a], a.dtype, [0])
    else:
        b = apply_to_tensors("broadcast", [b], b.dtype, [int(not MATMULS[matmul.name].b)])
    wide = apply_to_tensors(matmul.name, [a, b, *biases], result.dtype)
    assert wide.definition is not None
    wide.definition.is_approximate = matmul.is_approximate
    added = wide.rank - 1 - (matmul.tensor_inputs[0].rank == 1)
    return replacing(fusion, result, apply_to_tensors("squeeze", [wide], wide.dtype, [added]))


def replacing(fusion: Fusion, old: Tensor, new: Tensor, *more_inputs: Tensor) -> Fusion:
    """A copy in which `new`, which is computed from the inputs or is one more, stands for `old`."""
    same: dict[Value, Value] = {value: value for value in fusion.inputs}
    outputs = replay(same | {old: allocated(new)}, fusion.outputs).outputs
    for before, after in zip(fusion.outputs, outputs, strict=True):
        after.allocation, after.is_view = same_layout(before, after), False
    return extract([*fusion.inputs, *more_inputs], outputs)


def accumulators_like(result: Tensor, dtype: DataType, splits: int, along_m: bool) -> Tensor:
    """Stands for a matmul's accumulators. With a split K, there is a first axis for the splits."""
    axes = list(as_tensor(as_input(result)).axes)
    if splits > 1:
        axes.insert(0, IterDomain(Dynamic(splits)))
    order = [*axes[:-2], axes[-1], axes[-2]] if along_m else axes
    return Tensor(dtype, tuple(axes), allocation=Allocation.dense(order))


def after_accumulators(
    fusion: Fusion, matmul: Operation, accumulators: Tensor, adds_bias: bool
) -> Fusion:
    """The segment with `sums` for a last input, in place of the matmul's multiplications."""
    result, total = as_tensor(matmul.output), accumulators
    if accumulators.rank > result.rank:
        total, *others = (
            apply_to_tensors("select", [accumulators], accumulators.dtype, [0], [split])
            for split in range(accumulators.shape[0])
        )
        for term in others:
            total = apply_to_tensors("add", [total, term], accumulators.dtype)
    for bias in matmul.tensor_inputs[2:] if adds_bias else ():
        total = apply_to_tensors(
            "add", [total, cast_tensor(bias, accumulators.dtype)], accumulators.dtype
        )
    total = copy_of(accumulators) if total is accumulators else total
    return replacing(fusion, result, cast_tensor(total, result.dtype), accumulators)
