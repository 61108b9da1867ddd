"""What a `fuse` function computes with: stand-ins for arrays, and `ops` with PyTorch's rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from compiler.errors import InputError, ProgramError, ShapeError
from compiler.frontend.operators import Operand, Operators, number_operand
from compiler.ir import operations
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Scalar, Tensor, Value, operations_for
from compiler.ir.pointwise import POINTWISE, PointwiseOp

_ARITHMETIC = ("add", "sub", "mul", "neg", "pow", "floor_divide", "remainder")


def _unary(name: str) -> Callable[[Traced], Traced]:
    return lambda self: getattr(ops, name)(self)


def _binary(name: str) -> Callable[[Traced, object], Traced]:
    return lambda self, other: getattr(ops, name)(self, other)


def _both_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return _binary(name), lambda self, other: getattr(ops, name)(other, self)


def _all_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return *_both_ways(name), _in_place(name)


def _in_place(name: str) -> Callable[[Traced, object], Traced]:
    def method(self: Traced, other: object) -> Traced:
        result: Traced = getattr(ops, name)(self, other)
        value = self._operand.value
        if not isinstance(value, Tensor):
            return result
        if value.definition is None or self._shares_memory:
            raise ProgramError(
                "an argument or a view cannot be changed in place: write `x = x + y` for `x += y`"
            )
        if result.shape != self.shape or result.dtype.category > self.dtype.category:
            raise ProgramError(f"{name} in place cannot store a {result} in a {self}")
        self._operand = (result if result.dtype is self.dtype else result.to(self.dtype))._operand
        return self

    return method


class Traced:
    """An array or a run-time number, while its function is being traced."""

    __array_ufunc__ = None  # so that `numpy_array + traced` reaches our error, and not NumPy's

    def __init__(self, operand: Operand) -> None:
        self._operand = operand
        self._shares_memory = False  # in eager PyTorch, with a view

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
    __add__, __radd__, __iadd__ = _all_ways("add")
    __sub__, __rsub__, __isub__ = _all_ways("sub")
    __mul__, __rmul__, __imul__ = _all_ways("mul")
    __truediv__, __rtruediv__, __itruediv__ = _all_ways("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_ways("floor_divide")
    __mod__, __rmod__, __imod__ = _all_ways("remainder")
    __pow__, __rpow__, __ipow__ = _all_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__, __iand__ = _all_ways("bitwise_and")
    __or__, __ror__, __ior__ = _all_ways("bitwise_or")
    __xor__, __rxor__, __ixor__ = _all_ways("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _all_ways("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _all_ways("bitwise_right_shift")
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

    def pow(self, a: Traced | Number, b: Traced | Number) -> Traced:
        if isinstance(b, float) and abs(b) == 0.5:  # these differ from `pow` at -0.0 and -inf
            return self.sqrt(a) if b > 0 else self.rsqrt(a)
        return self._pointwise(POINTWISE["pow"], a, b)

    def _view(self, name: str, arg: Traced, dims: Sequence[int]) -> Traced:
        view = super()._view(name, arg, dims)
        arg._shares_memory = view._shares_memory = True
        return view

    def _pointwise(self, row: PointwiseOp, *arguments: object) -> Traced:
        operands = list(map(self._operand, arguments))
        if row.name in _ARITHMETIC and not any(isinstance(o.value, Tensor) for o in operands):
            arguments = tuple(  # in Python, True + True is 2
                self.cast(Traced(each), DataType.Int)
                if each.dtype is DataType.Bool
                else Traced(each)
                for each in operands
            )
        return super()._pointwise(row, *arguments)

    def _converted(self, operand: Operand, dtype: DataType, is_compared: bool) -> Value:
        if dtype.is_floating and _is_integer_power(operand.value):
            operand = Operand.of(_in_floats(operand.value))
        return super()._converted(operand, dtype, is_compared)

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
        return Operand(value, dtype)  # rounded only when stored, multiplied, compared or cast


def _is_integer_power(value: Value) -> bool:
    """Whether this is arithmetic on int arguments with a `**`, which int64 may not hold."""
    return (
        isinstance(value, Scalar)
        and value.dtype is DataType.Int
        and value.definition is not None
        and value.definition.name in _ARITHMETIC
        and any(op.name == "pow" for op in operations_for([value]))
    )


def _in_floats(value: Value) -> Value:
    """The same arithmetic in float64, where 2 ** -n is a fraction, as it is in Python."""
    if value.definition is None or not _is_integer_power(value):
        return operations.cast(value, DataType.Double)
    operands = [_in_floats(operand) for operand in value.definition.inputs]
    return operations.apply(value.definition.name, operands, DataType.Double)


ops = TorchOperators()
