"""nvFuser's conversions from PyTorch's dtypes and from Python's numbers."""

from __future__ import annotations

from compiler.ir.dtypes import DataType

__all__ = ["python_scalar_to_nvfuser_dtype", "torch_dtype_to_nvfuser_dtype"]


def torch_dtype_to_nvfuser_dtype(dtype: object) -> DataType:
    """The `DataType` of a `torch.dtype`, or of `bool`, `int`, `float` or `complex`.

    Raises `KeyError` for anything else.
    """
    for kind in (bool, int, float, complex):
        if dtype is kind:
            return DataType.of_number(kind())
    if type(dtype).__module__ == "torch" and (known := DataType.named(dtype)):
        return known
    raise KeyError(f"{dtype!r} is neither a Python number type nor a torch.dtype that fusetune has")


def python_scalar_to_nvfuser_dtype(value: object) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(value))
