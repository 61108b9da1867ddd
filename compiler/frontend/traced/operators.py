"""`ops`: the ops of a fused function, with PyTorch's dtypes and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from compiler.errors import DTypeError, InputError
from compiler.frontend import autocast
from compiler.frontend.ops.elementwise import number_operand
from compiler.frontend.ops.equation import Labels
from compiler.frontend.ops.movement import spread
from compiler.frontend.ops.operators import Operators
from compiler.frontend.ops.promotion import promote
from compiler.frontend.ops.reduction import Dims
from compiler.frontend.traced import writes
from compiler.frontend.traced.context import TRACE
from compiler.frontend.traced.stand_in import Traced
from compiler.frontend.varying import Varying, as_number
from compiler.ir import operations
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value, operations_for
from compiler.ir.operand import Operand
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Movement, Pointwise, Viewing
from compiler.ir.sizes import plain
from compiler.ir.symbols import Dynamic, Formula
from compiler.runtime.arrays import as_dtype, library_of

T = TypeVar("T")

_ARITHMETIC = ("add", "sub", "mul", "neg", "pow", "floor_divide", "remainder")


class TorchOperators(Operators[Traced]):
    """The ops of a `fuse` function: the signatures of `fd.ops`, and PyTorch's dtypes and values."""

    _scalar_float = DataType.Float
    _extremes_need_elements = _scans_widen = _holds_sums_wide = True

    def cast(self, arg: Traced | Number, dtype: object) -> Traced:
        if isinstance(arg, Traced) and arg.dtype is as_dtype(dtype):
            operand = arg._operand
            if operand.value is operand.rounded:
                return arg
        return super().cast(arg, dtype)

    def detach(self, arg: Traced) -> Traced:
        """A view of a tensor through which no gradient passes."""
        self._tensor("detach", arg)
        return writes.as_view(self._moved("detach", arg), arg, writes.Step("detach"))

    def cat(self, tensors: Sequence[Traced], dim: int = 0, manual_padding: bool = False) -> Traced:
        operands = list(map(self._operand, tensors))
        dtype = promote([operand.dtype for operand in operands]) if operands else None
        parts = [each if each.dtype is dtype else self.cast(each, dtype) for each in tensors]
        # PyTorch passes over a part of size (0,), whatever the rank of the others.
        filled = [
            each for each in parts if each.ndim != 1 or self._tensor("cat", each).axes[0].size != 0
        ]
        return super().cat(filled or parts, dim, manual_padding)

    def div(self, a: Traced | Number, b: Traced | Number) -> Traced:
        return self.truediv(a, b)

    def pow(self, a: Traced | Number, b: Traced | Number) -> Traced:
        a = self._autocast("pow", a)
        if isinstance(b, float) and abs(b) == 0.5:  # these differ from `pow` at -0.0 and -inf
            return self.sqrt(a) if b > 0 else self.rsqrt(a)
        return self._pointwise(POINTWISE["pow"], a, b)

    def nextafter(self, a: Traced | Number, b: Traced | Number) -> Traced:
        result = self._pointwise(POINTWISE["nextafter"], a, b)
        if result.dtype.is_narrow:
            raise DTypeError(f"nextafter does not take {result.dtype.value}: cast it to float32")
        return result

    def softmax(self, x: Traced, dim: int) -> Traced:
        return super().softmax(self._autocast("softmax", x), dim)

    def einsum(self, equation: str, *operands: Traced | Sequence[Traced]) -> Traced:
        return super().einsum(equation, [self._autocast("einsum", e) for e in spread(operands)])

    def _autocast(self, name: str, arg: T) -> T | Traced:
        """An op's operand, as `torch.autocast` would hand it on."""
        if not (isinstance(arg, Traced) and arg._is_tensor and (trace := TRACE.get())):
            return arg
        dtype = autocast.operand_type(name, arg.dtype, trace.call.library)
        return arg if dtype is arg.dtype else self.cast(arg, dtype)

    def _matmul(self, name: str, arguments: Sequence[Traced]) -> Traced:
        return super()._matmul(name, [self._autocast(name, each) for each in arguments])

    def _factor(self, arg: Traced) -> Traced:
        return self._autocast("matmul", arg)

    def _contract(self, terms: Sequence[tuple[Traced, Labels]], output: Labels) -> Traced:
        is_matmul = any(label not in output for _, labels in terms for label in labels)
        terms = [(self._autocast("matmul", x) if is_matmul else x, own) for x, own in terms]
        return super()._contract(terms, output)

    def _reduction(
        self, name: str, arg: Traced, dims: Dims, keepdim: bool, dtype: object
    ) -> Traced:
        return super()._reduction(name, self._autocast(name, arg), dims, keepdim, dtype)

    def _moments(
        self, name: str, arg: Traced, dims: Dims, correction: float, keepdim: bool
    ) -> tuple[Traced, Traced]:
        return super()._moments(name, arg, dims, as_number(correction), keepdim)

    def _whole_number(self, number: int) -> int:
        is_size = isinstance(number, Varying) and number._formula is not None
        return number if is_size else super()._whole_number(number)

    def _scan(self, name: str, arg: Traced, dim: int, init: Traced | Number | None) -> Traced:
        return super()._scan(name, self._autocast(name, arg), dim, init)

    def _amount(self, number: object) -> Amount:
        if isinstance(number, Traced) and number.dtype.is_floating:
            raise TypeError("a size or an index must be an int, and this number is a float")
        if isinstance(number, Varying):
            number = as_number(number) if number._formula is None else number._formula
        return plain(number) if isinstance(number, Dynamic | Formula) else super()._amount(number)

    def _move(
        self, name: str, arg: Traced, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()
    ) -> Traced:
        result, kind = self._moved(name, arg, dims, amounts), OPS[name]
        if (
            not (isinstance(kind, Movement) and isinstance(arg, Traced))
            or kind.viewing is Viewing.NEVER
        ):
            return result
        if kind.viewing is Viewing.ALWAYS:
            return writes.as_view(result, arg, writes.Step(name, tuple(dims), tuple(amounts)))
        return writes.as_possible_view(result, arg)

    def _moved(
        self, name: str, arg: Traced, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()
    ) -> Traced:
        """The value of a movement, as a stand-in that shares no memory."""
        return super()._move(name, arg, dims, amounts)

    def _pointwise(self, row: Pointwise, *arguments: object) -> Traced:
        arguments = tuple(self._autocast(row.name, each) for each in arguments)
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
        if isinstance(argument, Varying):
            return Operand.of(argument._scalar())
        if isinstance(argument, Dynamic | Formula):  # so that x / x.shape[0] is one kernel
            return Operand.of(operations.size_scalar(argument))
        if operand := number_operand(argument):
            return operand
        if library_of(type(argument)) and (trace := TRACE.get()):
            return Operand.of(trace.constant(trace.spellings.values_of(argument)))
        raise InputError(
            f"an op got a {type(argument).__name__}: ops work inside a @fuse function, on numbers "
            "and on what comes from its arguments, so pass every array as an argument"
        )

    def _handle(self, operand: Operand) -> Traced:
        trace = TRACE.get()
        return Traced(self._detached(operand) if trace and trace.is_under_no_grad else operand)

    def _detached(self, operand: Operand) -> Operand:
        if not (operand.is_tensor and operand.dtype.is_inexact):
            return operand
        value, rounded = (
            operations.apply("detach", [v], v.dtype) for v in (operand.value, operand.rounded)
        )
        return Operand(value, operand.dtype, value if operand.rounded is operand.value else rounded)

    def _narrow_result(self, value: Value, dtype: DataType, keeps_type: bool) -> Operand:
        return Operand.of(value, dtype)  # rounded only by a store, matmul, comparison or cast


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


class _Lookups(TorchOperators):
    """ATen's gathers, for which a negative index is out of range."""

    _indices_count_from_end = False


ops, lookups = TorchOperators(), _Lookups()
