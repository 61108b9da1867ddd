"""A value as a program sees it, which may have a narrower type than it is computed in."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, Value
from compiler.ir.operations import cast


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
