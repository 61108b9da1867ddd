"""What a `fuse` function computes with: stand-ins for arrays, and `ops` with PyTorch's rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from compiler.errors import InputError, ProgramError, ShapeError
from compiler.frontend.operators import Operand, Operators, number_operand
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Tensor, Value


def _unary(name: str) -> Callable[[Traced], Traced]:
    return lambda self: getattr(ops, name)(self)


def _binary(name: str) -> Callable[[Traced, object], Traced]:
    return lambda self, other: getattr(ops, name)(self, other)


def _both_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return _binary(name), lambda self, other: getattr(ops, name)(other, self)


class Traced:
    """An array or a run-time number, while its function is being traced."""

    __array_ufunc__ = None  # so that `numpy_array + traced` reaches our error, and not NumPy's

    def __init__(self, operand: Operand) -> None:
        self._operand = operand

    def __repr__(self) -> str:
        return f"Traced({self.dtype.value}, shape={self.shape})"

    @property
    def dtype(self) -> DataType:
        return self._operand.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        value = self._operand.value
        return value.shape if isinstance(value, Tensor) else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Traced:  # noqa: N802
        return ops.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Traced:  # noqa: N802
        return ops.permute(self, [*range(self.ndim - 2), -1, -2])

    def to(self, dtype: object) -> Traced:
        return ops.cast(self, dtype)

    def __getitem__(self, index: object) -> Traced:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(part is None or part is ... or _is_whole(part) for part in parts):
            raise ProgramError("only `:`, `...` and None can index here: slice before the call")
        missing = self.ndim - sum(map(_is_whole, parts))
        if missing < 0 or parts.count(...) > 1:
            raise ShapeError(f"too many indices for a tensor of size {self.shape}")
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * missing
        return ops.broadcast(self, [part is None for part in parts])

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        if isinstance(self._operand.value, Tensor):
            raise ProgramError(
                "a tensor's values are not known while its function is traced, so Python cannot "
                "branch on them or convert them: use ops.where, and the other ops"
            )
        raise ProgramError(
            "a number argument is a run-time value, so Python cannot branch on it or convert it: "
            "use ops on it, or pass a bool, a string or a tuple, which the trace can see"
        )

    __bool__ = __int__ = __float__ = __index__ = __iter__ = __array__ = _has_no_value
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __pos__(self) -> Traced:
        return self


def _is_whole(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


class TorchOperators(Operators[Traced]):
    """The ops of a `fuse` function: the signatures of `fd.ops`, and PyTorch's dtypes and values."""

    _scalar_float = DataType.Float

    def div(self, a: Traced | Number, b: Traced | Number) -> Traced:
        return self.truediv(a, b)

    def _operand(self, argument: object) -> Operand:
        if isinstance(argument, Traced):
            return argument._operand
        if operand := number_operand(argument):
            return operand
        raise InputError(
            f"an op got a {type(argument).__name__}: ops work inside a @fuse function, on numbers "
            "and on what comes from its arguments, so pass every array as an argument"
        )

    def _handle(self, operand: Operand) -> Traced:
        return Traced(operand)

    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        return Operand(value, dtype)  # rounded only when it is stored, multiplied or cast


ops = TorchOperators()
