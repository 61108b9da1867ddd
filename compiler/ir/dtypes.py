"""Element types, with their names in NumPy and in CUDA C++."""

from __future__ import annotations

import enum
import importlib
from typing import TypeAlias

import numpy as np

Number: TypeAlias = bool | int | float


class Category(enum.IntEnum):
    """Kinds of type, in the order that promotion climbs them."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2


class DataType(enum.Enum):
    """An element type. Its value is the name that NumPy, CuPy and PyTorch all give it."""

    Bool = "bool"
    Int8 = "int8"
    UInt8 = "uint8"
    Int16 = "int16"
    Int32 = "int32"
    Int = "int64"
    Index = "int64"  # noqa: PIE796 (the type of sizes is another name for Int)
    UInt64 = "uint64"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"

    def __eq__(self, other: object) -> bool:
        """It equals the libraries' own names, so that a trace can ask `x.dtype == torch.half`."""
        return self is other or (not isinstance(other, DataType) and self is DataType.named(other))

    def __hash__(self) -> int:
        return hash(self._name_)

    @staticmethod
    def named(dtype: object) -> DataType | None:
        """Our name for a NumPy or PyTorch element type, if it is one that we have."""
        if isinstance(dtype, type) and issubclass(dtype, np.generic):
            dtype = np.dtype(dtype)
        name = str(dtype).removeprefix("torch.")
        return next((each for each in DataType if each is dtype or each.value == name), None)

    @property
    def numpy(self) -> np.dtype[np.generic]:
        # ml_dtypes can take most of a second to import, and PyTorch's tensors seldom need it.
        module = importlib.import_module("ml_dtypes") if self is DataType.BFloat16 else np
        kind: type[np.generic] = getattr(module, self.value)
        return np.dtype(kind)

    @property
    def cuda(self) -> str:
        return _CUDA_NAMES[self]

    @property
    def itemsize(self) -> int:
        return 2 if self.is_narrow else self.numpy.itemsize

    @property
    def category(self) -> Category:
        if self is DataType.Bool:
            return Category.BOOL
        return Category.FLOATING if "float" in self.value else Category.INTEGER

    @property
    def is_floating(self) -> bool:
        return self.category is Category.FLOATING

    @property
    def is_narrow(self) -> bool:
        """Whether this is a float that is only stored, and computed with as float32."""
        return self in (DataType.Half, DataType.BFloat16)

    @property
    def widened(self) -> DataType:
        """The type in which arithmetic on this one is done."""
        return DataType.Float if self.is_narrow else self

    @staticmethod
    def of_number(number: Number) -> DataType:
        if isinstance(number, bool):
            return DataType.Bool
        return DataType.Int if isinstance(number, int) else DataType.Double


_CUDA_NAMES = {
    DataType.Bool: "bool",
    DataType.Int8: "signed char",
    DataType.UInt8: "unsigned char",
    DataType.Int16: "short",
    DataType.Int32: "int",
    DataType.Int: "long long",
    DataType.UInt64: "unsigned long long",
    DataType.Half: "ft::float16",
    DataType.BFloat16: "ft::bfloat16",
    DataType.Float: "float",
    DataType.Double: "double",
}
