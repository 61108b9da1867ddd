"""What a `FusionDefinition` computes with: nvFuser's handles, with their scheduling methods."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from compiler.errors import ArgumentTypeError, InputError
from compiler.frontend.missing import explain_missing_members, no_attribute
from compiler.frontend.nvfuser.script import Named, Script
from compiler.ir import borrow, scheduling
from compiler.ir.domain import IterDomain, LoopDomain, ParallelType, position
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MemoryType, Operation, Scalar, Tensor, Value
from compiler.ir.operations import size_of
from compiler.ir.shapes import format_shape

_RESHAPING = ("reshape", "permute", "slice", "pad")


class LoadStoreOpType(enum.Enum):
    """How a cache is filled. Either way, the data passes through registers."""

    set = enum.auto()
    cp_async = enum.auto()


class CacheOp(enum.Enum):
    """nvFuser's hints to the hardware's caches, which are accepted and not passed on."""

    unspecified = enum.auto()
    all_levels = enum.auto()
    streaming = enum.auto()
    vars()["global"] = enum.auto()  # a Python keyword, which programs reach by getattr


explain_missing_members(DataType, LoadStoreOpType, MemoryType, ParallelType)


class Val(Named):
    """A scalar or a tensor of one definition."""

    def __repr__(self) -> str:
        return f"Val({self._value.dtype.value})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Val) and other._value is self._value

    def __hash__(self) -> int:
        return hash(self._value)

    def dtype(self) -> DataType:
        return self._value.dtype

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)

    def is_symbolic(self) -> bool:
        return not isinstance(self._value, Scalar) or self._value.constant is None

    def definition(self) -> Operation | None:
        return self._value.definition

    def uses(self) -> list[Operation]:
        """The operations that read it on the way to an output."""
        return [op for op in self._script.fusion.operations() if self._value in op.inputs]


class TensorView(Val):
    """A tensor. Its scheduling methods change loops and storage, for `manual_execute` to follow."""

    _value: Tensor

    def __repr__(self) -> str:
        return f"TensorView({self.dtype().value}, {format_shape(self._value.axes)})"

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name):
            no_attribute("TensorView", name)

    @property
    def ndim(self) -> int:
        return self._value.rank

    def size(self, dim: int) -> Val:
        size = Val(self._script, size_of(self._value, position(dim, self.ndim)))
        self._script.record("ops.size", [self, dim], {}, size)
        return size

    def shape(self) -> list[Val]:
        return [self.size(dim) for dim in range(self.ndim)]

    def axis(self, index: int) -> IterDomain:
        return self._value.loop.axis(index)

    def domain(self) -> LoopDomain:
        return self._value.loop

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._value.logical)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self._value.loop.axes)

    def has_root(self) -> bool:
        return self._value.definition is not None and self._value.definition.name in _RESHAPING

    def get_root_domain(self) -> list[IterDomain]:
        """The axes before a reshape, permute, slice or pad, which are its operand's."""
        definition = self._value.definition
        if definition is not None and self.has_root():
            return list(definition.tensor_inputs[0].axes)
        return list(self._value.loop.roots)

    def all_ids(self) -> list[IterDomain]:
        """Its logical axes, any extra ones, and all that were made from those, in that order."""
        return self._value.loop.all_ids()

    def set_loop_domain(self, axes: Sequence[IterDomain]) -> None:
        """Give it these loops, which may be another tensor's axes, or extra broadcasts."""
        borrow.set_loop_domain(self._script.fusion, self._value, list(axes))

    def broadcast(self, axis: int) -> TensorView:
        """Add a loop of one iteration, at this place."""
        borrow.add_broadcast(self._script.fusion, self._value, axis)
        return self

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        self._value.loop.split(axis, factor, inner_split)
        return self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int) -> TensorView:
        self._value.loop.merge(axis_o, axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int]) -> TensorView:
        self._value.loop.reorder(old2new)
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        return self._staged(scheduling.rfactor(self._value, axes))

    def cache_after(
        self,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
        cached_uses: Sequence[Operation] = (),
    ) -> TensorView:
        cache = scheduling.cache_after(self._script.fusion, self._value, cached_uses)
        if not propagate_allocation_domain:
            scheduling.set_allocation_domain(cache, cache.axes)
        return self._staged(cache, LoadStoreOpType(op_type), CacheOp(cache_op))

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
        return self._staged(scheduling.cache_before(self._value), LoadStoreOpType(op_type))

    def set_memory_type(self, memory_type: MemoryType) -> None:
        scheduling.set_memory_type(self._script.fusion, self._value, memory_type)

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool = True
    ) -> None:
        """Set the order of its axes in memory, outermost first.

        It is always stored densely, which suits either value of `new_contiguity`.
        """
        scheduling.set_allocation_domain(self._value, new_allocation_domain)
        self._script.record_order(self._value)

    def _staged(self, tensor: Tensor, *hints: enum.Enum) -> TensorView:
        """The handle of a tensor that a schedule added. It notes each hint that is ignored."""
        self._script.alias(tensor, self._value)
        unusual = (hint.name for hint in hints if hint.name not in ("set", "unspecified"))
        tensor.stand_ins = tuple(f"plain loads and stores stand in for {name}" for name in unusual)
        return TensorView(self._script, tensor)


def handle_for(script: Script, value: Value) -> Val:
    return (TensorView if isinstance(value, Tensor) else Val)(script, value)


def value_of(script: Script, handle: object) -> Value:
    if not isinstance(handle, Val):
        raise ArgumentTypeError(
            f"expected a tensor or scalar of this definition, not {type(handle)}"
        )
    if handle._script is not script:
        raise InputError("this tensor or scalar belongs to another FusionDefinition")
    return handle._value


def tensor_of(script: Script, handle: object) -> Tensor:
    value = value_of(script, handle)
    if not isinstance(value, Tensor):
        raise ArgumentTypeError("expected a tensor, not a scalar")
    return value
