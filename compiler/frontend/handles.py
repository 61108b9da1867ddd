"""What a `FusionDefinition` computes with: nvFuser's handles, and `fd.ops` with its type rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.errors import InputError
from compiler.frontend.operators import Operand, Operators, number_operand
from compiler.ir import operations, scheduling
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, MemoryType, Tensor, Value


class Val:
    """A scalar or a tensor of one definition."""

    def __init__(self, fusion: Fusion, value: Value) -> None:
        self._fusion, self._value = fusion, value

    def __repr__(self) -> str:
        return f"Val({self._value.dtype.value})"

    def dtype(self) -> DataType:
        return self._value.dtype

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)


class TensorView(Val):
    """A tensor. Its scheduling methods change loops and storage, for `manual_execute` to follow."""

    _value: Tensor

    def __repr__(self) -> str:
        return f"TensorView({self.dtype().value}, {operations.format_shape(self._value.axes)})"

    @property
    def ndim(self) -> int:
        return self._value.rank

    def axis(self, index: int) -> IterDomain:
        return self._value.loop.axis(index)

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self._value.logical)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self._value.loop.axes)

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        self._value.loop.split(axis, factor, inner_split)
        return self

    def merge(self, axis_o: int, axis_i: int) -> TensorView:
        self._value.loop.merge(axis_o, axis_i)
        return self

    def reorder(self, old2new: Mapping[int, int]) -> TensorView:
        self._value.loop.reorder(old2new)
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        return TensorView(self._fusion, scheduling.rfactor(self._value, axes))

    def cache_after(self) -> TensorView:
        return TensorView(self._fusion, scheduling.cache_after(self._fusion, self._value))

    def cache_before(self) -> TensorView:
        return TensorView(self._fusion, scheduling.cache_before(self._value))

    def set_memory_type(self, memory_type: MemoryType) -> None:
        scheduling.set_memory_type(self._value, memory_type)


def value_of(fusion: Fusion, handle: object) -> Value:
    if not isinstance(handle, Val):
        raise TypeError(f"expected a tensor or scalar of this definition, not {type(handle)}")
    if handle._fusion is not fusion:
        raise InputError("this tensor or scalar belongs to another FusionDefinition")
    return handle._value


def tensor_of(fusion: Fusion, handle: object) -> Tensor:
    value = value_of(fusion, handle)
    if not isinstance(value, Tensor):
        raise TypeError("expected a tensor, not a scalar")
    return value


class NvFuserOperators(Operators[Val]):
    """`fd.ops`. Scalars keep their declared type, and arithmetic on narrow floats gives float32."""

    _scalar_float = None

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def clamp(self, x: Val, lo: Val | Number | None = None, hi: Val | Number | None = None) -> Val:
        return self.cast(super().clamp(x, lo, hi), self._operand(x).dtype)

    def _operand(self, argument: object) -> Operand:
        return number_operand(argument) or Operand.of(value_of(self._fusion, argument))

    def _handle(self, operand: Operand) -> Val:
        kind = TensorView if isinstance(operand.value, Tensor) else Val
        return kind(self._fusion, operand.value)

    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        return Operand.of(operations.cast(value, dtype) if keeps_type else value)
