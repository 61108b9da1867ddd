"""The ops of both frontends that move data: views, pads, concatenations and gathers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError, ShapeError
from compiler.frontend.ops.elementwise import ElementwiseOps, Handle
from compiler.ir.domain import position, positions
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_to_tensors, cast, size_of

T = TypeVar("T")
Size: TypeAlias = int | Handle  # a number, or a scalar that gives one at run time

_PARTS_A_CAT = 32  # more are joined in two steps, so that the segmenter can cut between them


class MovementOps(ElementwiseOps[Handle]):
    _indices_count_from_end = True  # else a negative one in an index tensor is out of range

    def size(self, arg: Handle, dim: int) -> Handle:
        tensor = self._tensor("size", arg)
        return self._result(size_of(tensor, position(dim, tensor.rank)))

    def shape(self, arg: Handle) -> list[Handle]:
        return [self.size(arg, dim) for dim in range(self._tensor("shape", arg).rank)]

    def permute(self, arg: Handle, dims: Sequence[int]) -> Handle:
        return self._move("permute", arg, positions(dims, self._tensor("permute", arg).rank))

    def broadcast(self, arg: Handle, is_broadcast_dim: Sequence[bool]) -> Handle:
        rank, kept = self._tensor("broadcast", arg).rank, list(is_broadcast_dim).count(False)
        if kept != rank:
            raise ShapeError(f"broadcast needs one False for each of {rank} axes, but got {kept}")
        added = [place for place, is_new in enumerate(is_broadcast_dim) if is_new]
        return self._move("broadcast", arg, added) if added else arg

    def expand(self, arg: Handle, shape: Sequence[Size[Handle]]) -> Handle:
        sizes, rank = self._amounts(shape), self._tensor("expand", arg).rank
        added = len(sizes) - rank
        if added < 0 or -1 in sizes[:added]:
            raise ShapeError(f"expand needs a size for each of {rank} axes, and for any new ones")
        widened = self.broadcast(arg, [True] * added + [False] * rank)
        return self._move("expand", widened, amounts=sizes)

    def broadcast_in_dim(
        self, arg: Handle, shape: Sequence[Size[Handle]], broadcast_dims: Sequence[int]
    ) -> Handle:
        rank = self._tensor("broadcast_in_dim", arg).rank
        kept = positions(broadcast_dims, len(shape))
        if len(kept) != rank or list(kept) != sorted(kept):
            raise ShapeError(
                f"broadcast_dims must place each of {rank} axes, in order, not {list(kept)}"
            )
        return self.expand(self.broadcast(arg, [n not in kept for n in range(len(shape))]), shape)

    def reshape(self, arg: Handle, new_shape: Sequence[Size[Handle]]) -> Handle:
        return self._move("reshape", arg, amounts=self._amounts(new_shape))

    def squeeze(self, arg: Handle, dims: Sequence[int], squeeze_expanded: bool = False) -> Handle:
        axes = self._tensor("squeeze", arg).axes
        places = positions(dims if isinstance(dims, Sequence) else [dims], len(axes))
        for place in sorted(places, reverse=True):
            if squeeze_expanded and axes[place].is_expanded:
                arg = self._move("select", arg, [place], [0])
            else:
                arg = self._move("squeeze", arg, [place])
        return arg

    def slice(
        self,
        arg: Handle,
        start_indices: Sequence[Size[Handle]],
        end_indices: Sequence[Size[Handle]],
        strides: Sequence[Size[Handle]] | None = None,
        manual_normalization: bool = False,
    ) -> Handle:
        rank = self._tensor("slice", arg).rank
        steps = [1] * rank if strides is None else strides
        lists = [self._amounts(each) for each in (start_indices, end_indices, steps)]
        if any(len(each) != rank for each in lists):
            raise ShapeError(f"slice needs a start, an end and any stride for each of {rank} axes")
        bounds = list(zip(*lists, strict=True))
        for start, end, step in bounds:
            self._check_bounds(start, end, step)
        return self._move("slice", arg, amounts=[bound for each in bounds for bound in each])

    def select(self, arg: Handle, index: Size[Handle], dim: int) -> Handle:
        place = position(dim, self._tensor("select", arg).rank)
        return self._move("select", arg, [place], [self._amount(index)])

    def stride_order(self, arg: Handle, stride_order: Sequence[int]) -> Handle:
        rank, order = self._tensor("stride_order", arg).rank, list(stride_order)
        if not order:
            return self.set(arg)
        if sorted(map(operator.index, order)) != list(range(rank)):
            raise ShapeError(f"stride_order {order} is not a permutation of {rank} axes")
        return self._move("stride_order", arg, [order.index(n) for n in reversed(range(rank))])

    def pad(
        self, arg: Handle, pad_widths: Sequence[Size[Handle]], value: Handle | Number | None = None
    ) -> Handle:
        tensor, dtype, widths = (
            self._tensor("pad", arg),
            self._operand(arg).dtype,
            self._amounts(pad_widths),
        )
        if len(widths) % 2 or len(widths) > 2 * tensor.rank:
            raise ShapeError(
                f"pad takes a pair of widths for each of up to {tensor.rank} axes, but got "
                f"{len(widths)} widths"
            )
        widths += [0] * (2 * tensor.rank - len(widths))
        in_order = [w for n in reversed(range(tensor.rank)) for w in widths[2 * n : 2 * n + 2]]
        given = self._fill("pad's value", False if value is None else value, dtype)
        fill = cast(cast(given, dtype), tensor.dtype.widened)
        if tensor.dtype.is_narrow and given.constant is None:  # a kernel takes no narrow scalar
            fill = apply_to_tensors("full", [fill], fill.dtype)
        inputs = [tensor, cast(fill, tensor.dtype)]
        return self._handle(
            Operand.of(apply_to_tensors("pad", inputs, tensor.dtype, (), in_order), dtype)
        )

    def cat(self, tensors: Sequence[Handle], dim: int = 0, manual_padding: bool = False) -> Handle:
        if not isinstance(tensors, Sequence):
            raise ArgumentTypeError(f"cat takes a list of tensors, not a {type(tensors).__name__}")
        parts = [self._tensor("cat", each) for each in tensors]
        dtypes = list(dict.fromkeys(self._operand(each).dtype for each in tensors))
        if not parts or len({part.rank for part in parts}) > 1 or parts[0].rank == 0:
            ranks = [part.rank for part in parts]
            raise ShapeError(f"cat needs tensors of one rank, 1 or more, but got the ranks {ranks}")
        if len(dtypes) > 1:
            names = " and ".join(dtype.value for dtype in dtypes)
            raise DTypeError(f"cat needs one dtype throughout, but got {names}: cast them")
        held = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        values = [cast(_unpadded(part) if manual_padding else part, held) for part in parts]
        joined = _join(values, position(dim, parts[0].rank))
        return self._handle(Operand.of(joined, dtypes[0]))

    def gather(self, arg: Handle, index: Handle, dim: int) -> Handle:
        return self._look_up("gather", arg, index, dim)

    def take_along_axis(self, arg: Handle, index: Handle, dim: int) -> Handle:
        return self._look_up("take_along_axis", arg, index, dim)

    def index_select(self, arg: Handle, index: Handle, dim: int) -> Handle:
        rank, axes = (
            self._tensor("index_select", arg).rank,
            self._tensor("index_select", index).axes,
        )
        place = position(dim, rank)
        if len(axes) <= 1:
            index = self.broadcast(index, [n != place or not axes for n in range(rank)])
        elif len(axes) == rank:
            others = [n for n in range(rank) if n != place]
            index = self.broadcast(self.squeeze(index, others), [n != place for n in range(rank)])
        else:
            raise ShapeError(f"index_select needs a 1-d index, and this one has {len(axes)} axes")
        return self.take_along_axis(arg, index, place)

    def _take(self, arg: Handle, index: Handle, dim: int) -> Handle:
        """Indexes one axis by a tensor of any rank, whose axes take the place of axis `dim`."""
        rank, count = (self._tensor("indexing", each).rank for each in (arg, index))
        if count == 0:
            return self.squeeze(self.index_select(arg, index, dim), [dim])
        after = rank - dim - 1
        source = self.broadcast(arg, [False] * dim + [True] * (count - 1) + [False] * (after + 1))
        spread = self.broadcast(index, [True] * dim + [False] * count + [True] * after)
        return self.take_along_axis(source, spread, dim + count - 1)

    def _look_up(self, name: str, arg: Handle, index: Handle, dim: int) -> Handle:
        source, positions = self._tensor(name, arg), self._indices(name, index)
        if source.rank != positions.rank:
            raise ShapeError(
                f"{name} needs an index with its source's {source.rank} axes, not {positions.rank}"
            )
        if source.rank == 0:
            arg, index = (self.broadcast(each, [True]) for each in (arg, index))
            return self.squeeze(self._look_up(name, arg, index, dim), [0])
        dims = [position(dim, source.rank)]
        taken = apply_to_tensors(name, [source, positions], source.dtype, dims)
        assert taken.definition is not None
        taken.definition.counts_from_end = self._indices_count_from_end
        return self._handle(Operand.of(taken, self._operand(arg).dtype))

    def _indices(self, name: str, index: Handle) -> Tensor:
        tensor = self._tensor(name, index)
        if tensor.dtype not in (DataType.Int, DataType.Int32):
            raise DTypeError(f"an index must be int64 or int32, not {tensor.dtype.value}")
        return tensor

    def _check_bounds(self, start: Amount, end: Amount, step: Amount) -> None:
        """Refuse the slices that this frontend does not have."""

    def _move(
        self, name: str, arg: Handle, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()
    ) -> Handle:
        """Applies a movement op to a tensor.

        The rounded value moves too, so that a view of a stored tensor shares its memory.
        """
        operand = self._operand(arg)
        value = apply_to_tensors(
            name, [self._tensor(name, arg)], operand.value.dtype, dims, amounts
        )
        if operand.rounded is operand.value:
            return self._result(value)
        rounded = apply_to_tensors(name, [operand.rounded], operand.dtype, dims, amounts)
        return self._handle(Operand(value, operand.dtype, rounded))

    def _scalar(self, role: str, argument: object) -> Scalar:
        value = self._operand(argument).value
        if not isinstance(value, Scalar):
            raise ArgumentTypeError(f"{role} must be a number or a scalar, not a tensor")
        return value

    def _fill(self, role: str, argument: object, dtype: DataType) -> Scalar:
        """A scalar to fill a tensor of `dtype` with. A constant must fit in an integer dtype."""
        scalar = self._scalar(role, argument)
        if dtype.category is Category.INTEGER and scalar.constant is not None:
            highest = np.iinfo(dtype.value).max
            if not -highest - 1 <= scalar.constant.real <= highest:  # PyTorch wraps a uint8 -1
                raise DTypeError(f"{role} {scalar.constant} does not fit in {dtype.value}")
        return scalar

    def _suits(self, scalar: Handle | Number, dtype: DataType) -> bool:
        """Whether a scalar may be an element of a tensor of `dtype`, by their categories."""
        return self._operand(scalar).dtype.category <= dtype.category

    def _amounts(self, numbers: object) -> list[Amount]:
        if not isinstance(numbers, Sequence) or isinstance(numbers, str):
            raise ArgumentTypeError(f"sizes, bounds and widths come in a list, not {numbers!r}")
        return list(map(self._amount, numbers))

    def _amount(self, number: object) -> Amount:
        """A size, a bound or a width: an int if it is constant, and else an int64 scalar."""
        if isinstance(number, bool | float | complex | str | None):
            raise ArgumentTypeError(f"a size, a bound or a width must be an int, not {number!r}")
        scalar = cast(self._scalar("a size, a bound or a width", number), DataType.Int)
        assert isinstance(scalar, Scalar)
        return scalar if scalar.constant is None else int(scalar.constant.real)


def spread(arguments: Sequence[T | Sequence[T]]) -> list[T]:
    """The arguments with each sequence unpacked, so that `f(2, 3)` and `f((2, 3))` are alike."""
    return [x for each in arguments for x in (each if isinstance(each, Sequence) else [each])]


def _unpadded(part: Tensor) -> Value:
    if part.definition is None or part.definition.name != "pad":
        raise ProgramError("with manual_padding, each of cat's tensors must be the result of a pad")
    return part.definition.inputs[0]


def _join(parts: Sequence[Value], dim: int) -> Tensor:
    while len(parts) > _PARTS_A_CAT:
        parts = [
            _join(parts[n : n + _PARTS_A_CAT], dim) for n in range(0, len(parts), _PARTS_A_CAT)
        ]
    return apply_to_tensors("cat", parts, parts[0].dtype, [dim])
