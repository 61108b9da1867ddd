"""The dtypes that `torch.autocast` gives each op's operands, on the CPU and on CUDA."""

from __future__ import annotations

from compiler.ir.dtypes import DataType
from compiler.ir.ops.pointwise import POINTWISE
from compiler.runtime.arrays import Library

_NARROWED = ("matmul", "linear")
_WIDENED_ON_THE_CPU = ("prod",)
_WIDENED_ON_CUDA = (
    *("cumprod", "cumsum", "prod", "softmax", "sum"),
    *(name for name, record in POINTWISE.items() if record.autocasts),
)


def operand_type(name: str, dtype: DataType, library: Library) -> DataType:
    """The dtype that a tensor of `dtype` is cast to for an op, under the current autocast."""
    on_cuda = library.gpu is not None
    is_narrowed = name in _NARROWED or (name == "einsum" and on_cuda)
    is_widened = name in (_WIDENED_ON_CUDA if on_cuda else _WIDENED_ON_THE_CPU)
    if not (is_narrowed or is_widened) or not dtype.is_floating or dtype is DataType.Double:
        return dtype
    narrow = library.autocast_dtype()
    return dtype if narrow is None else narrow if is_narrowed else DataType.Float
