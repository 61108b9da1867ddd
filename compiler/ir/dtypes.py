"""Element types, with their names in NumPy and in CUDA C++."""

from __future__ import annotations

import builtins
import enum
import importlib
from typing import NamedTuple, TypeAlias

import numpy as np

Real: TypeAlias = bool | int | float
Number: TypeAlias = bool | int | float | complex


class Category(enum.IntEnum):
    """Kinds of type, in the order that promotion climbs them."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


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
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Null = "null"  # an argument that is not given. No value has this type.

    def __eq__(self, other: object) -> bool:
        """A type also equals its NumPy or PyTorch twin, so `x.dtype == torch.half` works."""
        return self is other or (not isinstance(other, DataType) and self is DataType.named(other))

    def __hash__(self) -> int:
        return hash(self._name_)

    @staticmethod
    def named(dtype: object) -> DataType | None:
        """The `DataType` for a NumPy or PyTorch element type, or None if there is none."""
        if isinstance(dtype, type) and issubclass(dtype, np.generic):
            dtype = np.dtype(dtype)
        name = dtype.value if isinstance(dtype, DataType) else str(dtype).removeprefix("torch.")
        return DataType(name) if name in _STORAGE else None

    @property
    def numpy(self) -> np.dtype[np.generic]:
        # ml_dtypes can take most of a second to import, and PyTorch's tensors seldom need it.
        module = np if self.value in vars(np) else importlib.import_module("ml_dtypes")
        kind: type[np.generic] = getattr(module, self.value)
        return np.dtype(kind)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The attribute by which NumPy and CuPy take any object as a dtype."""
        return self.numpy

    @property
    def type(self) -> builtins.type[np.generic]:
        """This and the next two are for code that expects its own library's dtype."""
        return self.numpy.type

    @property
    def kind(self) -> str:
        return self.numpy.kind

    @property
    def is_floating_point(self) -> bool:
        return self.is_floating

    @property
    def cuda(self) -> str:
        return _STORAGE[self._value_].cuda

    @property
    def itemsize(self) -> int:
        return _STORAGE[self._value_].itemsize

    @property
    def category(self) -> Category:
        return _STORAGE[self._value_].category

    @property
    def is_floating(self) -> bool:
        return self.category is Category.FLOATING

    @property
    def is_complex(self) -> bool:
        return self.category is Category.COMPLEX

    @property
    def is_inexact(self) -> bool:
        return self.category >= Category.FLOATING

    @property
    def is_narrow(self) -> bool:
        """Whether this is a float of 8 or 16 bits. Arithmetic on those is done in float32."""
        return self.is_floating and self.itemsize < 4

    @property
    def is_float16(self) -> bool:
        """Whether this is float16 or bfloat16, the narrow floats that a matmul may have."""
        return self.is_floating and self.itemsize == 2

    @property
    def is_float8(self) -> bool:
        return self.is_floating and self.itemsize == 1

    @property
    def is_signed_float8(self) -> bool:
        """Whether this is one of the two 8-bit floats that tensor cores multiply."""
        return self.is_float8 and self is not DataType.Float8_e8m0fnu

    @property
    def widened(self) -> DataType:
        """The type in which arithmetic on this one is done."""
        return DataType.Float if self.is_narrow else self

    @property
    def real(self) -> DataType:
        """The type of a complex number's parts. Any other type is its own."""
        if not self.is_complex:
            return self
        return DataType.Float if self is DataType.ComplexFloat else DataType.Double

    @property
    def complex(self) -> DataType:
        """The complex type whose parts hold this float."""
        return DataType.ComplexDouble if self.real is DataType.Double else DataType.ComplexFloat

    @staticmethod
    def of_number(number: Number) -> DataType:
        if isinstance(number, int):
            return DataType.Bool if isinstance(number, bool) else DataType.Int
        return DataType.Double if isinstance(number, float) else DataType.ComplexDouble


class _Storage(NamedTuple):
    cuda: str
    itemsize: int
    category: Category


_STORAGE = {
    "bool": _Storage("bool", 1, Category.BOOL),
    "int8": _Storage("signed char", 1, Category.INTEGER),
    "uint8": _Storage("unsigned char", 1, Category.INTEGER),
    "int16": _Storage("short", 2, Category.INTEGER),
    "int32": _Storage("int", 4, Category.INTEGER),
    "int64": _Storage("long long", 8, Category.INTEGER),
    "uint64": _Storage("unsigned long long", 8, Category.INTEGER),
    "float8_e4m3fn": _Storage("ft::float8_e4m3fn", 1, Category.FLOATING),
    "float8_e5m2": _Storage("ft::float8_e5m2", 1, Category.FLOATING),
    "float8_e8m0fnu": _Storage("ft::float8_e8m0fnu", 1, Category.FLOATING),
    "float16": _Storage("ft::float16", 2, Category.FLOATING),
    "bfloat16": _Storage("ft::bfloat16", 2, Category.FLOATING),
    "float32": _Storage("float", 4, Category.FLOATING),
    "float64": _Storage("double", 8, Category.FLOATING),
    # A complex number is one element, and not a pair of tensors. So views, gathers and reductions
    # need no special case, and NumPy's own complex functions are an independent check.
    "complex64": _Storage("ft::Complex<float>", 8, Category.COMPLEX),
    "complex128": _Storage("ft::Complex<double>", 16, Category.COMPLEX),
}
DTYPES = tuple(map(DataType, _STORAGE))  # every type but Null


PACKED_INTEGERS = (DataType.Int8, DataType.UInt8, DataType.Int32)  # which quantized weights come in
