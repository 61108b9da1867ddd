"""`fd.ops`: the ops under nvFuser's rules, with each call written down for `repr`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import DTypeError, ShapeError
from compiler.frontend.elementwise_ops import Operand, number_operand
from compiler.frontend.handles import Val, handle_for, value_of
from compiler.frontend.movement_ops import Size
from compiler.frontend.operators import Operators
from compiler.frontend.reduction_ops import Dims
from compiler.frontend.script import Script
from compiler.ir import operations
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Value


class NvFuserOperators(Operators[Val]):
    """Scalars keep their declared type, and arithmetic on narrow floats gives float32."""

    _scalar_float = None

    def __init__(self, script: Script) -> None:
        self._script = script

    def clamp(self, x: Val, lo: Val | Number | None = None, hi: Val | Number | None = None) -> Val:
        return self.cast(super().clamp(x, lo, hi), self._operand(x).dtype)

    def pad(
        self, arg: Val, pad_widths: Sequence[Size[Val]], value: Val | Number | None = None
    ) -> Val:
        dtype = self._operand(arg).dtype
        if value is not None and (given := self._operand(value).dtype).category > dtype.category:
            raise DTypeError(f"a {given.value} value cannot pad a tensor of {dtype.value}")
        return super().pad(arg, pad_widths, value)

    def var_mean(
        self, arg: Val, dims: Dims, correction: float = 1, keepdim: bool = False
    ) -> tuple[Val, Val]:
        if not isinstance(dims, Sequence):
            raise TypeError(f"var_mean takes a list of axes, not {dims!r}")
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

    def _operand(self, argument: object) -> Operand:
        return number_operand(argument) or Operand.of(value_of(self._script, argument))

    def _handle(self, operand: Operand) -> Val:
        return handle_for(self._script, operand.value)

    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        return Operand.of(operations.cast(value, dtype) if keeps_type else value)


class RecordedOperators:
    def __init__(self, script: Script) -> None:
        self._script, self._operators = script, NvFuserOperators(script)

    def __dir__(self) -> list[str]:
        return dir(self._operators)

    def __getattr__(self, name: str) -> Callable[..., Any]:  # each op has a result type of its own
        if name.startswith("_"):
            raise AttributeError(name)
        op = getattr(self._operators, name)

        def call(*args: object, **kwargs: object) -> object:
            result = op(*args, **kwargs)
            self._script.record(f"ops.{name}", args, kwargs, result)
            return result

        return call
