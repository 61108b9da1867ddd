"""The elementwise ops and matmuls of both frontends, with the casts that they insert."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError
from compiler.frontend.missing import no_attribute
from compiler.frontend.ops.promotion import operand_type, promote
from compiler.ir import operations
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.operand import Operand
from compiler.ir.ops.custom_gradients import mark_gradient
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Pointwise, Typing
from compiler.runtime.arrays import as_dtype

Handle = TypeVar("Handle")


def accumulated_type(dtype: DataType) -> DataType:
    """The type that a sum of `dtype` is kept in: float32 for an 8-bit float, and else the same.

    A sum soon outgrows an 8-bit float, so it is rounded to one only where it is stored.
    """
    return dtype.widened if dtype.is_float8 else dtype


def number_operand(number: object) -> Operand | None:
    """A Python or NumPy number as a constant operand, or None for anything else."""
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, Number):
        return None
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise ArgumentTypeError(f"the number {number} does not fit in int64")
    return Operand.of(operations.constant(number))


class ElementwiseOps(ABC, Generic[Handle]):
    """The base of both frontends' ops, generic in the `Handle` that a user computes with.

    Every row of the pointwise table is a method too, with positional operands.
    """

    # The type that a floating scalar counts as beside a tensor, which decides what it promotes an
    # integer tensor to. With None, the scalar keeps its own type.
    _scalar_float: DataType | None
    _holds_sums_wide = False  # whether reductions and scans have an `accumulated_type` too

    @abstractmethod
    def _operand(self, argument: object) -> Operand: ...

    @abstractmethod
    def _handle(self, operand: Operand) -> Handle: ...

    @abstractmethod
    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        """The operand for a float32 result whose inputs were of the narrow type `dtype`.

        `keeps_type` says that the op returns the narrow type even under nvFuser's rules.
        """

    def __getattr__(self, name: str) -> Callable[..., Handle]:
        if name not in POINTWISE:
            no_attribute(
                "ops", name, f"there is no op named {name!r}: docs/reference.md lists them"
            )

        def call(*arguments: object, **keywords: object) -> Handle:
            if keywords:
                raise ArgumentTypeError(f"{name} takes no keywords, but got {', '.join(keywords)}")
            return self._pointwise(POINTWISE[name], *arguments)

        return call

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *POINTWISE})

    def cast(self, arg: Handle | Number, dtype: object) -> Handle:
        operand, wanted = self._operand(arg), as_dtype(dtype)
        return self._result(
            operand.rounded if operand.dtype is wanted else operations.cast(operand.value, wanted)
        )

    def gelu(self, x: Handle, approximate: str = "none") -> Handle:
        if approximate not in ("none", "tanh"):
            raise ProgramError(f'gelu\'s approximate is "none" or "tanh", not {approximate!r}')
        return self._pointwise(POINTWISE["gelu_tanh" if approximate == "tanh" else "gelu"], x)

    def clamp(
        self, x: Handle, lo: Handle | Number | None = None, hi: Handle | Number | None = None
    ) -> Handle:
        for is_upper, bound in enumerate((lo, hi)):
            if bound is not None:
                x = self._pointwise(POINTWISE["minimum" if is_upper else "maximum"], x, bound)
                _mark_clamp(self._operand(x).value, is_upper)
        return x

    def threshold(self, x: Handle, threshold: Handle | Number, value: Handle | Number) -> Handle:
        return self.where(self.le(x, threshold), self.cast(value, self._operand(x).dtype), x)

    def addcmul(self, a: Handle, b: Handle, c: Handle, scalar: Handle | Number) -> Handle:
        operands = [self._operand(each) for each in (a, b, c, scalar)]
        dtype = self._promote(operands, any(operand.is_tensor for operand in operands))
        a, b, c, scalar = (self._result(self._converted(each, dtype, False)) for each in operands)
        total = self._operand(self.add(a, self.mul(self.mul(scalar, b), c))).value
        return self._handle(self._narrow_result(total, dtype, keeps_type=False))

    def real(self, x: Handle | Number, /) -> Handle:
        dtype = self._operand(x).dtype
        return self.cast(x, dtype.real) if dtype.is_complex else self.set(x)

    def imag(self, x: Handle | Number, /) -> Handle:
        if not (dtype := self._operand(x).dtype).is_complex:
            raise DTypeError(f"imag takes a complex operand, not {dtype.value}")
        return self._pointwise(POINTWISE["imag"], x)

    def isreal(self, x: Handle | Number, /) -> Handle:
        if self._operand(x).dtype.is_complex:
            return self.eq(self.imag(x), 0)
        return self.logical_or(x, True)

    def complex(self, re: Handle | Number, im: Handle | Number, /) -> Handle:
        parts = [self._operand(each) for each in (re, im)]
        dtype = parts[0].dtype
        if parts[1].dtype is not dtype or not dtype.is_floating:
            names = " and ".join(part.dtype.value for part in parts)
            raise DTypeError(f"complex takes two floats of one dtype, not {names}")
        values = [operations.cast(part.rounded, dtype.widened) for part in parts]
        return self._result(operations.apply("complex", values, dtype.complex))

    def matmul(self, arg1: Handle, arg2: Handle) -> Handle:
        return self._matmul("matmul", [arg1, arg2])

    def linear(self, arg1: Handle, arg2: Handle, bias: Handle | None = None) -> Handle:
        return self._matmul("linear", [arg1, arg2] if bias is None else [arg1, arg2, bias])

    def _result(self, value: Value) -> Handle:
        return self._handle(Operand.of(value))

    def _tensor(self, name: str, argument: object) -> Tensor:
        value = self._operand(argument).value
        if not isinstance(value, Tensor):
            raise ArgumentTypeError(f"{name} takes a tensor, not a number")
        return value

    def _stored(self, name: str, argument: object) -> Tensor:
        """A tensor argument as it would be stored, rounded to the dtype that the user sees."""
        self._tensor(name, argument)
        rounded = self._operand(argument).rounded
        assert isinstance(rounded, Tensor)
        return rounded

    def _factor(self, arg: Handle) -> Handle:
        """An operand of a convolution or of attention, after any cast that autocast asks for."""
        return arg

    def _matmul(self, name: str, arguments: Sequence[Handle]) -> Handle:
        values = [self._stored(name, argument) for argument in arguments]
        dtype = values[0].dtype
        if dtype is DataType.Float8_e8m0fnu and all(value.dtype is dtype for value in values):
            values = [operations.cast_tensor(value, dtype.widened) for value in values]
        return self._accumulated(operations.apply(name, values, accumulated_type(dtype)), dtype)

    def _accumulated(self, total: Value, dtype: DataType) -> Handle:
        """The result of a matmul of `dtype`, whose readers see its `accumulated_type`."""
        return self._handle(Operand.of(operations.cast(total, accumulated_type(dtype)), dtype))

    def _pointwise(self, row: Pointwise, *arguments: object) -> Handle:
        """Applies a row of the pointwise table, with type promotion and the casts that it needs."""
        if len(arguments) != row.arity:
            count = "1 operand" if row.arity == 1 else f"{row.arity} operands"
            raise ArgumentTypeError(f"{row.name} takes {count}, but got {len(arguments)}")
        operands = [self._operand(argument) for argument in arguments]
        has_tensor = any(operand.is_tensor for operand in operands)
        conditions = [operands.pop(0).value] if row.typing is Typing.SELECT else []
        if conditions and conditions[0].dtype is not DataType.Bool:
            raise DTypeError(f"{row.name} needs a bool condition: compare it with 0 first")

        default_float = DataType.Float if has_tensor else DataType.Double
        dtype = operand_type(row, self._promote(operands, has_tensor), default_float)
        if row.name == "segment_set":  # it is stored in the user's dtype, and not in float32
            return self._result(operations.apply(row.name, [operands[0].rounded], dtype))
        is_predicate = row.typing is Typing.PREDICATE
        if row.name in ("minimum", "maximum", "where"):
            _refuse_wrapping(row.name, operands, dtype)
        values = [self._converted(operand, dtype, is_predicate) for operand in operands]
        result_type = DataType.Bool if is_predicate else dtype.widened
        result_type = result_type.real if row.name in ("abs", "imag") else result_type
        result = operations.apply(row.name, conditions + values, result_type)
        if is_predicate or not dtype.is_narrow:
            return self._result(result)
        keeps_type = row.typing in (Typing.SAME, Typing.SELECT) or row.name == "silu"
        return self._handle(self._narrow_result(result, dtype, keeps_type))

    def _promote(self, operands: Sequence[Operand], has_tensor: bool) -> DataType:
        ranked, zero_d, scalars = (list[DataType]() for _ in range(3))
        for operand in operands:
            value, dtype = operand.value, operand.dtype
            if isinstance(value, Scalar):
                if has_tensor and dtype.is_inexact and (width := self._scalar_float):
                    dtype = width.complex if dtype.is_complex else width
                scalars.append(dtype)
            else:
                (ranked if self._is_ranked(value) else zero_d).append(dtype)
        return promote(ranked, zero_d, scalars)

    def _is_ranked(self, tensor: Tensor) -> bool:
        """Whether a tensor is in the strongest tier of promotion, above 0-d tensors."""
        return tensor.rank > 0

    def _converted(self, operand: Operand, dtype: DataType, is_compared: bool) -> Value:
        """An operand converted to `dtype`, and held in the type that its arithmetic is done in."""
        value = operand.value
        # `half * 0.1` multiplies by the float32 0.1, but `half == 0.1` compares two halves.
        is_exact = operand.dtype is dtype or operand.dtype.itemsize == 1
        is_single = not isinstance(value, Tensor) or value.rank == 0
        is_rounded = is_compared or not (is_exact or is_single)
        if (dtype.is_float16 and is_rounded) or (is_compared and operand.dtype is dtype):
            value = operations.cast(value, dtype)
        return operations.cast(value, dtype.widened)


def _mark_clamp(result: Value, is_upper: int) -> None:
    """Gives the latest `minimum` or `maximum` before a value the gradient of a clamp."""
    while (op := result.definition) and op.name not in ("minimum", "maximum"):
        result = op.inputs[0]
    if op:
        mark_gradient(result, "clamp", op.inputs, amounts=[is_upper])


def _refuse_wrapping(name: str, operands: Sequence[Operand], dtype: DataType) -> None:
    """Raises if a constant operand does not fit in the integer type `dtype`."""
    if dtype.category is not Category.INTEGER:
        return
    limits = np.iinfo(dtype.value)
    for value in (operand.value for operand in operands):
        if isinstance(value, Scalar) and not limits.min <= (value.constant or 0).real <= limits.max:
            raise DTypeError(f"{name} got {value.constant}, which does not fit in {dtype.value}")
