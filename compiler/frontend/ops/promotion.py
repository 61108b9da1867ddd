"""Type promotion. Both frontends use PyTorch's, and differ only in the type of a scalar."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from compiler.errors import DTypeError
from compiler.ir.dtypes import Category, DataType
from compiler.ir.ops.record import Pointwise, Typing

_CATEGORY, _ITEMSIZE = operator.attrgetter("category"), operator.attrgetter("itemsize")


def promote_pair(first: DataType, second: DataType) -> DataType:
    pair = {first, second}
    if len(pair) > 1 and any(dtype.is_complex for dtype in pair):
        return max((each.complex for each in pair if each.is_inexact), key=_ITEMSIZE)
    if len(pair) == 1 or first.category != second.category:
        return max(pair, key=_CATEGORY)
    if DataType.UInt64 in pair:
        raise DTypeError(f"no type holds both {first.value} and {second.value}: cast one of them")
    if first.is_narrow and second.is_narrow:
        return DataType.Float
    return DataType.Int16 if first.itemsize == second.itemsize else max(pair, key=_ITEMSIZE)


def promote(*tiers: Sequence[DataType]) -> DataType:
    """The common dtype of several tiers of operands, such as tensors, 0-d tensors and scalars.

    Tiers come strongest first, and a weaker one counts only if its category is higher.
    """
    promoted = [functools.reduce(promote_pair, tier) for tier in tiers if tier]
    highest = max(promoted, key=_CATEGORY)
    if highest.is_complex:  # it takes the width of a stronger float
        return next(dtype.complex for dtype in promoted if dtype.is_inexact)
    return highest


def require_order(name: str, dtype: DataType) -> None:
    if dtype.is_complex:
        raise DTypeError(f"{name} does not take {dtype.value}, which has no order")


def operand_type(row: Pointwise, promoted: DataType, default_float: DataType) -> DataType:
    """The type to which an op converts operands that promote to `promoted`."""
    if row.typing is Typing.LOGICAL:
        return DataType.Bool
    if promoted.is_complex:
        if row.cuda_complex is None:
            raise DTypeError(f"{row.name} does not take {promoted.value}: take its real part")
        return promoted
    if row.typing is Typing.FLOATING and not promoted.is_floating:
        return default_float
    allowed = _ALLOWED.get(row.typing, tuple(Category))
    if promoted.category not in allowed:
        kinds = " or ".join(category.name.lower() for category in allowed)
        raise DTypeError(f"{row.name} takes {kinds} operands, not {promoted.value}: cast them")
    return promoted


_ALLOWED = {
    Typing.FLOAT_ONLY: (Category.FLOATING,),
    Typing.NUMERIC: (Category.INTEGER, Category.FLOATING),
    Typing.BITWISE: (Category.BOOL, Category.INTEGER),
    Typing.INTEGER: (Category.INTEGER,),
}
