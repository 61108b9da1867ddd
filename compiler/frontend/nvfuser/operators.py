"""`fd.ops`: the ops under nvFuser's rules, with each call written down for `repr`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError, ShapeError
from compiler.frontend.nvfuser.handles import Val, handle_for, value_of
from compiler.frontend.nvfuser.script import Function, Script
from compiler.frontend.ops.elementwise import number_operand
from compiler.frontend.ops.movement import Size
from compiler.frontend.ops.operators import Operators
from compiler.frontend.ops.reduction import Dims
from compiler.ir import operations
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value
from compiler.ir.operand import Operand
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Pointwise


class NvFuserOperators(Operators[Val]):
    """The ops with nvFuser's dtype rules.

    Scalars keep their declared type, and arithmetic on narrow floats gives float32.
    """

    _scalar_float = None

    def __init__(self, script: Script) -> None:
        self._script = script
        self._unrounded: dict[Value, Operand] = {}  # the 8-bit floats that are held in float32

    def clamp(self, x: Val, lo: Val | Number | None = None, hi: Val | Number | None = None) -> Val:
        dtype, clamped = self._operand(x).dtype, super().clamp(x, lo, hi)
        result = self.cast(clamped, dtype)
        if dtype.is_floating or not self._operand(clamped).dtype.is_floating:
            return result
        return self.where(self.eq(clamped, x), x, result)  # a float may not hold a large integer

    def pow(self, a: Val | Number, b: Val | Number, /) -> Val:
        base, exponent = self._operand(a), self._operand(b).value
        power = exponent.constant if isinstance(exponent, Scalar) else None
        if (
            base.is_tensor
            and base.dtype.is_floating
            and isinstance(power, float)
            and abs(power) == 0.5
        ):
            return self.sqrt(a) if power > 0 else self.rsqrt(a)  # as in PyTorch, at -0.0 and -inf
        return self._pointwise(POINTWISE["pow"], a, b)

    def pad(
        self, arg: Val, pad_widths: Sequence[Size[Val]], value: Val | Number | None = None
    ) -> Val:
        dtype = self._operand(arg).dtype
        if value is not None and not self._suits(value, dtype):
            given = self._operand(value).dtype
            raise DTypeError(f"a {given.value} value cannot pad a tensor of {dtype.value}")
        return super().pad(arg, pad_widths, value)

    def var_mean(
        self, arg: Val, dims: Dims, correction: float = 1, keepdim: bool = False
    ) -> tuple[Val, Val]:
        if not isinstance(dims, Sequence):
            raise ArgumentTypeError(f"var_mean takes a list of axes, not {dims!r}")
        if (dtype := self._operand(arg).dtype).is_narrow:
            raise DTypeError(f"var_mean does not take {dtype.value}: cast it to float32")
        return super().var_mean(arg, dims, correction, keepdim)

    def _check_bounds(self, start: Amount, end: Amount, step: Amount) -> None:
        if step != 1:
            raise ShapeError("a definition's slice takes only the constant 1 as a stride")
        known = [bound for bound in (0, start, end) if isinstance(bound, int)]
        if known != sorted(known):
            shown = (bound if isinstance(bound, int) else "a scalar" for bound in (start, end))
            raise ShapeError("a slice needs 0 <= start <= end, but got {} and {}".format(*shown))

    def _suits(self, scalar: Val | Number, dtype: DataType) -> bool:
        """Like the base's, but a handle's declared type must be of the tensor's own category."""
        if isinstance(scalar, Val):
            return scalar.dtype().category is dtype.category
        return super()._suits(scalar, dtype)

    def _pointwise(self, row: Pointwise, *arguments: object) -> Val:
        result = super()._pointwise(row, *arguments)
        if isinstance(scalar := result._value, Scalar) and scalar.definition is not None:
            scalar.definition.may_wrap = True
        return result

    def _is_ranked(self, tensor: Tensor) -> bool:
        return tensor.rank > 0 or tensor.is_reduction

    def _converted(self, operand: Operand, dtype: DataType, is_compared: bool) -> Value:
        """Converts an operand straight to the type of the arithmetic, unless it is compared.

        The result stays in float32, so an integer operand is not first rounded to a narrow float.
        """
        return super()._converted(operand, dtype if is_compared else dtype.widened, is_compared)

    def _operand(self, argument: object) -> Operand:
        if number := number_operand(argument):
            return number
        value = value_of(self._script, argument)
        return self._unrounded.get(value) or Operand.of(value)

    def _handle(self, operand: Operand) -> Val:
        if operand.rounded is not operand.value:
            self._unrounded[operand.rounded] = operand
        return (Element if self._script.depth else handle_for)(self._script, operand.rounded)

    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        return Operand.of(operations.cast(value, dtype) if keeps_type else value)


class RecordedOperators:
    """`fd.ops`, which passes each call to `NvFuserOperators` and writes it into the script."""

    def __init__(self, script: Script) -> None:
        self._script, self._operators = script, NvFuserOperators(script)

    def __dir__(self) -> list[str]:
        return dir(self._operators)

    def __getattr__(self, name: str) -> Callable[..., Any]:  # each op has a result type of its own
        if name.startswith("_"):
            raise AttributeError(name)
        op = getattr(self._operators, name)

        def call(*args: object, **kwargs: object) -> object:
            if name == "generic":
                args = tuple(map(self._with_functions_recorded, args))
                kwargs = {key: self._with_functions_recorded(x) for key, x in kwargs.items()}
            result = op(*args, **kwargs)
            self._script.record(f"ops.{name}", args, kwargs, result)
            return result

        return call

    def _with_functions_recorded(self, argument: object) -> object:
        if isinstance(argument, list | tuple):
            return list(map(self._with_functions_recorded, argument))
        return _RecordedFunction(self._script, argument) if callable(argument) else argument


class _RecordedFunction(Function):
    """A generic's map or body, which is written into the script as a `def` when it is called."""

    def __init__(self, script: Script, function: Callable[..., object]) -> None:
        functools.update_wrapper(self, function, updated=())  # for its signature
        self._script, self._function = script, function

    def __call__(self, *handles: Val) -> object:
        parameters = [Element(self._script, handle._value) for handle in handles]
        with self._script.function(self, parameters) as results:
            results.append(self._function(*parameters))
        return results[0]


def _operator(name: str) -> Callable[..., Element]:
    return lambda self, *other: getattr(RecordedOperators(self._script), name)(self, *other)


def _both_ways(name: str) -> tuple[Callable[..., Element], ...]:
    def reflected(self: Element, other: object) -> Element:
        result: Element = getattr(RecordedOperators(self._script), name)(other, self)
        return result

    return _operator(name), reflected


class Element(Val):
    """A value in a generic's maps or body. Unlike other handles, it has Python's operators."""

    def __bool__(self) -> bool:
        raise ProgramError("Python cannot branch on a generic's loops or elements: use ops.where")

    __hash__ = Val.__hash__
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    to = _operator("cast")
