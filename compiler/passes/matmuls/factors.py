"""One form for every kind of matmul, `x @ weight.T + bias`, and the pieces that rewrites share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.building import moved
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.matmuls import MATMULS, operand_orders
from compiler.ir.ops.scaled import has_block_scales, is_by_blocks
from compiler.ir.strides import order_of


@dataclass(frozen=True)
class Linear:
    """A matmul by one matrix, with both operands seen so that K is their last axis."""

    op: Operation
    x: Tensor
    weight: Tensor
    bias: tuple[Tensor, ...]  # one or none
    scales: tuple[Tensor, ...] = ()  # for 8-bit floats, a column for `x` and a row for `weight`

    @staticmethod
    def of(op: Operation | None) -> Linear | None:
        """None unless the op is such a matmul, of a type that tensor cores take."""
        if op is None or not on_tensor_cores(op):
            return None
        (a, b, *bias), (order_a, order_b) = op.tensor_inputs, operand_orders(op)
        if b.rank != 2:
            return None
        return Linear(op, permuted(a, order_a), permuted(b, order_b[::-1]), tuple(bias))

    @staticmethod
    def of_scaled(op: Operation) -> Linear | None:
        """None unless the op is a matmul of 8-bit floats, whose scales are the same all along K."""
        if not op.scales or has_block_scales(op):
            return None
        (a, b, *_), of_b = op.tensor_inputs, op.scales[1]
        if is_by_blocks(of_b.shape[1], b.shape[1]) or a.size == 0 or b.size == 0:
            return None
        return Linear(op, a, permuted(b, [1, 0]), tuple(op.biases), tuple(op.scales))

    @property
    def result(self) -> Tensor:
        return as_tensor(self.op.output)

    def again(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        """A linear of other operands, with this one's types and precision."""
        result = apply_to_tensors("linear", [x, weight, *bias], self.result.dtype)
        assert result.definition is not None
        result.definition.flags, result.definition.location = self.op.flags, self.op.location
        return result


def on_tensor_cores(op: Operation) -> bool:
    if op.name not in MATMULS or op.is_convolution:
        return False
    a, b, *_ = op.tensor_inputs
    is_narrow = a.dtype.is_float16 or (op.is_approximate and a.dtype is DataType.Float)
    return is_narrow and min(a.rank, b.rank) > 1 and a.size != 0 != b.size


def has_float_range(dtype: DataType) -> bool:
    """Whether work may be reordered, with no risk that float16's short range then overflows."""
    return dtype is not DataType.Half


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A view with the axes in this order. A transpose of a transpose is the tensor under both."""
    if list(order) == sorted(order):
        return tensor
    if (op := tensor.definition) and op.name == "permute" and tensor.is_view and tensor.rank == 2:
        return permuted(op.tensor_inputs[0], [op.dims[each] for each in order])
    return allocated(moved("permute", tensor, order))


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """The pieces as one operand, which has their order of axes in memory."""
    whole = apply_to_tensors("join", pieces, pieces[0].dtype, [dim])
    whole.order = order_of(pieces[0].strides)
    return whole


def uses_in(fusion: Fusion) -> Counter[Value]:
    return Counter([*fusion.outputs, *(each for op in fusion.operations() for each in op.inputs)])
