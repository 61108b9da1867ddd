"""The ops that multiply matrices. Their names are those of MLIR's `linalg`, and `linear`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import DTypeError, ShapeError
from compiler.ir import reference
from compiler.ir.domain import Axes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.ops.grouped import gathered_from, gradient_type
from compiler.ir.ops.record import Matmul, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, broadcast_together, differ, format_shape
from compiler.ir.sizes import example

if TYPE_CHECKING:
    from compiler.ir.terms import Term

MOST_PIECES = 3  # of a joined operand, as in matmul_cutlass/pieces.cuh
UNNAMED = "contraction"  # a matmul that needs views of its operands or its result to be one


def operand_orders(op: Operation) -> list[list[int]]:
    """For each of a matmul's two factors, the order in which `torch.matmul` takes its axes."""
    assert isinstance(op.kind, Matmul)
    a, b, *_ = op.tensor_inputs
    return op.kind.operand_orders(a.rank, b.rank)


def depth_of(op: Operation) -> int:
    """The number of products in each element of a matmul's or a convolution's result."""
    a, b, *_ = op.tensor_inputs
    return math.prod(b.shape[1:]) if op.is_convolution else a.shape[operand_orders(op)[0][-1]]


def multiplications_of(op: Operation) -> int:
    """The number of products in all of a matmul's result. Groups of K share theirs out."""
    shape = as_tensor(op.output).shape
    return depth_of(op) * math.prod(shape[-2:] if op.is_grouped else shape)


def is_joined(operand: Tensor) -> bool:
    return operand.definition is not None and operand.definition.name == "join"


def pieces_of(operand: Tensor) -> list[Tensor]:
    """The tensors that a matmul's operand is joined from, or else the operand alone."""
    op = operand.definition
    return op.tensor_inputs if op and is_joined(operand) else [operand]


def stored_operands(op: Operation) -> list[Tensor]:
    """What a matmul or an extern op reads from memory, unless it is given a prologue."""
    operands = enumerate(op.tensor_inputs)
    return [each for n, operand in operands for each in gathered_from(op, n) or pieces_of(operand)]


def _factor_axes(request: Request) -> tuple[Axes, Axes]:
    """The axes of a matmul's operands, as `torch.matmul` would take them."""
    name, (a, b, *_) = request.name, request.tensors
    shapes = f"{format_shape(a.axes)} and {format_shape(b.axes)}"
    are_bytes = a.dtype.is_signed_float8 and b.dtype.is_signed_float8  # which may be of both kinds
    if not are_bytes and any(tensor.dtype is not a.dtype for tensor in request.tensors):
        dtypes = " and ".join(tensor.dtype.value for tensor in request.tensors)
        raise DTypeError(f"{name} needs one dtype throughout, but got {dtypes}: cast one of them")
    if a.dtype is DataType.Bool:
        raise DTypeError(f"{name} does not take bool tensors: cast them to a number type")
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"{name} does not take a 0-d operand, but got sizes {shapes}")
    order_a, order_b = MATMULS[name].operand_orders(a.rank, b.rank)
    left, right = tuple(a.axes[n] for n in order_a), tuple(b.axes[n] for n in order_b)
    if differ(left[-1], right[-2:][0]):
        raise ShapeError(
            f"{name} cannot multiply sizes {shapes}: the inner size K is "
            f"{left[-1].size} on one side and {right[-2:][0].size} on the other"
        )
    return left, right


def _matmul_axes(request: Request) -> Axes:
    a, b = _factor_axes(request)
    batch = broadcast_together(request, [a[:-2], b[:-2]])
    rows, columns = a[-2:-1], b[1:][-1:]  # a 1-d operand has none
    return batch + tuple(axis.copy() for axis in rows + columns)


def _linear_axes(request: Request) -> Axes:
    x, weight, *biases = request.tensors
    _factor_axes(request)
    if weight.rank > 2:
        raise ShapeError(
            f"linear needs a weight of size (out, in), not {format_shape(weight.axes)}"
        )
    for bias in biases:
        if (bias.rank, weight.rank) != (1, 2) or differ(bias.axes[0], weight.axes[0]):
            raise ShapeError(
                f"linear needs a bias of size (out,) for a weight of size (out, in), but got "
                f"{format_shape(bias.axes)} and {format_shape(weight.axes)}"
            )
    return tuple(axis.copy() for axis in x.axes[:-1] + weight.axes[:-1])


def _multiplied(op: Operation, *operands: Values) -> Values:
    a, b, *biases = (reference.widest(each, op.output.dtype) for each in operands)
    order_a, order_b = operand_orders(op)
    return np.asarray(sum(biases, a.transpose(order_a) @ b.transpose(order_b)))


def _gradients(op: Operation, g: Term, y: Term, *operands: Term) -> list[Term]:
    """Two more matmuls, whose results lie in memory as the operands do, and a bias's sum."""
    dtype, orders = gradient_type(op), operand_orders(op)
    a, b = (each.to(dtype).permute(own) for each, own in zip(operands, orders, strict=False))
    shapes, own = (a.shape, b.shape), g.to(dtype)
    if b.rank == 1:
        b, own = b.unsqueeze([1]), own.unsqueeze([own.rank])
    if a.rank == 1:
        a, own = a.unsqueeze([0]), own.unsqueeze([own.rank - 1])

    def product(place: int, name: str, left: Term, right: Term) -> Term:
        """An operand's gradient. That of a lone matrix sums over the batch within its K."""
        if len(shapes[place]) <= 2 < own.rank:
            left, right = (_stacked(e.transpose() if place == 0 else e) for e in (left, right))
            name = "matmul_transpose_a"
        strides = [example(op.tensor_inputs[place].strides[axis]) for axis in orders[place]]
        if len(strides) > 1 and 0 < strides[-2] < strides[-1]:
            return right.apply(name, left).transpose()
        found = left.apply(name, right)
        return found.squeeze([place]) if len(shapes[place]) == 1 else found

    found = product(0, "matmul_transpose_b", own, b), product(1, "matmul_transpose_a", a, own)
    pairs = zip(found, orders, strict=True)
    return [*(each if own == sorted(own) else each.transpose() for each, own in pairs), g]


def _stacked(matrices: Term) -> Term:
    """A batch of matrices as one, which has all their rows."""
    return matrices.reshape([math.prod(matrices.shape[:-1]), matrices.shape[-1]])


def _define(
    name: str, transposes: str = "", axes: Callable[[Request], Axes] = _matmul_axes
) -> None:
    record = Matmul(
        name=name,
        axes=axes,
        reference=_multiplied,
        gradient=_gradients,
        transposes_a="a" in transposes,
        transposes_b="b" in transposes,
    )
    MATMULS[name] = register(record)


MATMULS: dict[str, Matmul] = {}
for _prefix in ("", "batch_"):
    _define(f"{_prefix}matmul")
    _define(f"{_prefix}matmul_transpose_a", transposes="a")
    _define(f"{_prefix}matmul_transpose_b", transposes="b")
_define("linear", transposes="b", axes=_linear_axes)  # a third operand is a bias
_define(UNNAMED)
