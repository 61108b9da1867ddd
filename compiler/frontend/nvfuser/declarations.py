"""nvFuser's way to declare an input tensor, and the check that an array fits its declaration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import ArgumentTypeError, InputError, ShapeError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor
from compiler.ir.sizes import equal, example

ANY_SIZE = -1


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` that describe an array to `define_tensor`."""
    if len(sizes) != len(strides) or any(stride < 0 for stride in strides):
        raise ShapeError(f"need one stride of 0 or more for each size, not {sizes} and {strides}")
    rank = len(sizes)
    order = sorted((a for a in range(rank) if strides[a]), key=lambda axis: -strides[axis])
    for axis in range(rank):
        if strides[axis] == 0:
            order.insert(axis, axis)
    contiguity: list[bool | None] = []
    packed = 1
    for axis in reversed(order):
        is_broadcast = sizes[axis] == 1 or strides[axis] == 0
        contiguity.insert(0, None if is_broadcast else strides[axis] == packed)
        packed = packed if is_broadcast else sizes[axis] * strides[axis]
    return contiguity, [rank - 1 - order.index(axis) for axis in range(rank)]


def _is_int64(number: object) -> bool:
    return isinstance(number, int) and not isinstance(number, bool) and abs(number) < 2**63


@dataclass(frozen=True)
class Declaration:
    """What `define_tensor` promises about one input: its dtype, sizes and contiguity."""

    dtype: DataType
    shape: tuple[int, ...]
    contiguity: dict[int, bool | None]  # by axis, from the innermost in memory outward

    @staticmethod
    def parse(
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None],
        dtype: DataType,
        stride_order: Sequence[int],
    ) -> Declaration:
        rank = len(shape)
        for name, numbers in (("shape", shape), ("stride_order", stride_order)):
            if not all(map(_is_int64, numbers)):
                raise ArgumentTypeError(f"a {name} holds ints of 64 bits, not {list(numbers)}")
        if any(size < ANY_SIZE for size in shape):
            raise ShapeError(f"a size is -1 for any, or else 0 or more, but got {list(shape)}")
        stride_order = list(stride_order or range(rank)[::-1])
        if sorted(stride_order) != list(range(rank)):
            raise ShapeError(f"stride_order {stride_order} is not a permutation of {rank} axes")
        outward = [stride_order.index(place) for place in range(rank)]
        if isinstance(contiguity, bool):
            contiguity = [None if shape[axis] == 1 else contiguity for axis in reversed(outward)]
        if contiguity is None or any(each not in (None, True, False) for each in contiguity):
            raise ArgumentTypeError(f"contiguity holds bools and None, not {contiguity}")
        if len(contiguity) != rank:
            raise ShapeError(f"contiguity has {len(contiguity)} entries for {rank} axes")
        return Declaration(dtype, tuple(shape), dict(zip(outward, contiguity[::-1], strict=True)))

    def tensor(self) -> Tensor:
        axes = (
            IterDomain.new_broadcast()
            if size == 1
            else IterDomain(None if size < 0 else size, is_expanded=self.contiguity[axis] is None)
            for axis, size in enumerate(self.shape)
        )
        return Tensor(self.dtype, tuple(axes))

    def example(self, size: int) -> ArraySpec:
        """An array that fits the declaration, with `size` wherever any size will do."""
        shape = tuple(size if each == ANY_SIZE else each for each in self.shape)
        strides, packed = [0] * len(shape), 1
        for axis in (axis for axis, is_packed in self.contiguity.items() if is_packed is not None):
            strides[axis], packed = packed, packed * shape[axis]
        return ArraySpec(self.dtype, shape, tuple(strides))

    def check(self, place: int, spec: object) -> None:
        """Raises an `InputError` unless the argument at `place` fits the declaration."""
        if not isinstance(spec, ArraySpec):
            raise InputError(f"input {place} was defined as a tensor, but got {spec!r:.40}")
        if spec.dtype is not self.dtype:
            raise InputError(
                f"input {place} was defined as {self.dtype.value}, but got {spec.dtype.value}"
            )
        if len(spec.shape) != len(self.shape) or any(
            size != ANY_SIZE and not equal(size, got)
            for size, got in zip(self.shape, spec.shape, strict=True)
        ):
            shape = tuple(map(example, spec.shape))
            raise InputError(
                f"input {place} was defined with shape {list(self.shape)}, but got {shape}"
            )
        packed: int | None = 1
        for axis, is_packed in self.contiguity.items():
            size, stride = spec.shape[axis], spec.strides[axis]
            if size == 1 or 0 in spec.shape:
                packed = packed if is_packed is not False else None
                continue
            expected = 0 if is_packed is None else packed if is_packed else None
            if expected is not None and not equal(stride, expected):
                strides = tuple(map(example, spec.strides))
                raise InputError(
                    f"input {place} has strides {strides}, but its contiguity and "
                    f"stride_order promise {expected} for axis {axis}: use contiguity=False"
                )
            packed = packed if is_packed is None else size * stride
