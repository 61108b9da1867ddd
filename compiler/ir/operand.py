"""A value as a program sees it, which may have a narrower type than it is computed in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast


@dataclass(frozen=True)
class Operand:
    """A value, and the dtype that the user sees. A narrow float may be held in float32."""

    value: Value
    dtype: DataType
    rounded: Value  # the value cast to `dtype`, as it would be stored

    @staticmethod
    def of(value: Value, dtype: DataType | None = None) -> Operand:
        dtype = dtype or value.dtype
        return Operand(value, dtype, cast(value, dtype))

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)

    def moved(self, name: str, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()) -> Operand:
        """The result of a movement op on a tensor.

        The rounded value moves too, so that a view of a stored tensor shares its memory.
        """
        value = apply_to_tensors(name, [self.value], self.value.dtype, dims, amounts)
        if self.rounded is self.value:
            return Operand.of(value)
        rounded = apply_to_tensors(name, [self.rounded], self.dtype, dims, amounts)
        return Operand(value, self.dtype, rounded)
