"""ATen's ops as records of our IR: composites for those that we generate, else library calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from compiler.errors import FusionError
from compiler.frontend.torch_backend.table import TABLE
from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import expanded, reshaped, sizes
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.model import elements
from compiler.ir.operand import Operand
from compiler.ir.operations import constant
from compiler.ir.ops.imported import Composite, Family, LibraryCall
from compiler.ir.sizes import equal
from compiler.ir.strides import Strides, same_strides
from compiler.nested import Nested
from compiler.runtime.arrays import PyTorch
from compiler.runtime.arrays.pytorch import copy_into, has_memory

_view = PyTorch(None).viewer()


@dataclass(frozen=True, eq=False, kw_only=True)
class AtenOp(Composite):
    """An ATen op that has a row in the table."""

    op: torch._ops.OpOverload
    returns_sequence: bool = False
    is_added: bool = False  # by a rewrite, and so none of the user's ops

    def expand(
        self, op: Operation, operands: Sequence[Operand], in_two_steps: bool
    ) -> list[Operand | None]:
        args, kwargs = self.arguments.filled(map(Traced, operands))
        kwargs |= {"in_two_steps": True} if in_two_steps else {}
        likes = [each if type(each) is Tensor else None for each in op.outputs]
        found = lowered(self.op, args, kwargs, likes, self.returns_sequence)
        results = [None if each is None else each._operand for each in found]
        if self.family is Family.RANDOM:
            _seed([each.rounded for each in results if each], operands[-1].value)
        return results


def lowered(
    op: object,
    args: Sequence[Nested],
    kwargs: Mapping[str, Nested],
    likes: Sequence[Tensor | None],
    is_sequence: bool,
) -> list[Traced | None]:
    """Adds our ops for a call on stand-ins, by its row. Each result is like one of `likes`."""
    (family, row), like = TABLE[op], likes[0]
    if row.takes_result:
        found = row.lower(like, *args)
    else:
        if family is Family.POINTWISE and like and like.dtype.is_floating:
            args = _as_floats(args, like.dtype)
        found = row.lower(*args, **kwargs)
    pairs = zip(found if is_sequence else [found], likes, strict=False)
    return [None if like is None else fitted(result, like) for result, like in pairs]


def _as_floats(args: Sequence[Nested], dtype: DataType) -> Sequence[Nested]:
    """Casts a floating op's operands to its result's dtype, if no tensor among them is a float.

    Integers must become PyTorch's default float, which need not be ours.
    """
    tensors = [each for each in args if isinstance(each, Traced) and each._is_tensor]
    if any(each.dtype.is_inexact for each in tensors):
        return args
    return tuple(each.to(dtype) if isinstance(each, Traced) else each for each in args)


def fitted(result: Traced | None, wanted: Tensor) -> Traced:
    """A formula's result, with the dtype and the shape that eager PyTorch gives it."""
    if result is None or not (elements(wanted) or sizes(result) == list(wanted.shape)):
        return ops.full(wanted.shape, 0, wanted.dtype)
    if not result._is_tensor:
        return ops.full(wanted.shape, result, wanted.dtype)
    if result.dtype is not wanted.dtype:
        result = result.to(wanted.dtype)
    if sizes(result) == list(wanted.shape):
        return result
    is_same_size = equal(as_tensor(result._operand.value).size, wanted.size)
    return (reshaped if is_same_size else expanded)(result, wanted.shape)


def _seed(results: Sequence[Value], seed: Value) -> None:
    """Gives a random op a seed of its own, so that fusion does not change its numbers."""
    for draw in (op for op in operations_for(results) if op.name == "philox" and not op.inputs):
        draw.inputs = (seed, constant(0))


@dataclass(frozen=True, eq=False, kw_only=True)
class AtenCall(LibraryCall):
    """A call that PyTorch runs."""

    op: Callable[..., object]  # an ATen overload, or any other function
    refusal: str  # why we do not generate it
    device: torch.device  # of its graph

    def conformer(self, promised: ArraySpec) -> Callable[..., torch.Tensor]:
        """The check runs at every step, since a real kernel may break its fake one's promise."""
        dtype = getattr(torch, promised.dtype.value)
        return functools.partial(_conformed, self.name, dtype, promised.alignment, self.device)


def _conformed(
    name: str,
    dtype: torch.dtype,
    alignment: int,
    device: torch.device,
    tensor: torch.Tensor,
    shape: Strides,
    strides: Strides,
) -> torch.Tensor:
    """The result of the call `name`, or else a view or a copy of it with the promised layout."""
    is_alike = tensor.stride() == strides and tensor.shape == shape and tensor.dtype is dtype
    if is_alike and (address := tensor.data_ptr()) and not address % alignment:
        return tensor
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise FusionError(
            f"{name} gave {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but "
            f"its fake kernel promised {dtype} {list(shape)} on {device}"
        )
    is_aligned = has_memory(tensor) and not tensor.data_ptr() % alignment
    if is_aligned and same_strides(shape, tensor.stride(), strides):
        return _view(tensor, shape, strides, 0)
    return copied(tensor, strides)


def copied(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy_into(copy, tensor)


def name_of(op: object) -> str:
    """An op's name without its overload, such as `aten.add`."""
    return str(getattr(op, "overloadpacket", None) or getattr(op, "__name__", op))
