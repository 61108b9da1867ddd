"""What a `fuse` function computes with: stand-ins for arrays, and `ops` with PyTorch's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NoReturn, TypeVar

from compiler.errors import DTypeError, InputError, ProgramError, ShapeError
from compiler.frontend import autocast
from compiler.frontend.disguise import Disguised, new_array, new_number
from compiler.frontend.ops.elementwise import number_operand
from compiler.frontend.ops.equation import Labels
from compiler.frontend.ops.movement import Size, spread
from compiler.frontend.ops.operators import Operators
from compiler.frontend.ops.promotion import promote
from compiler.frontend.ops.reduction import Dims
from compiler.frontend.varying import Varying, as_number, varying
from compiler.ir import operations
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value, operations_for
from compiler.ir.operand import Operand
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Movement, Pointwise, Viewing
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.shapes import differ, format_shape
from compiler.ir.sizes import dynamic, plain
from compiler.ir.symbols import Dynamic, Formula
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import PyTorch

T = TypeVar("T")

TRACED_CALL: ContextVar[Call | None] = ContextVar("traced_call", default=None)

_ARITHMETIC = ("add", "sub", "mul", "neg", "pow", "floor_divide", "remainder")
_NUMBERS = dict(zip(Category, (bool, int, float, complex), strict=True))


def _unary(name: str) -> Callable[[Traced], Traced]:
    return lambda self: getattr(ops, name)(self)


def _binary(name: str) -> Callable[[Traced, object], Traced]:
    return lambda self, other: getattr(ops, name)(self, other)


def _both_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return _binary(name), lambda self, other: getattr(ops, name)(other, self)


def _all_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return *_both_ways(name), _in_place(name)


def _in_place(name: str) -> Callable[[Traced, object], Traced]:
    """The method for `+=` or its like, which gives the stand-in the result as its value."""

    def method(self: Traced, other: object) -> Traced:
        result: Traced = getattr(ops, name)(self, other)
        old, new = self._operand.value, result._operand.value
        if not isinstance(old, Tensor):
            return result
        if self._viewed is not None and self._viewed[0]._is_argument:
            raise ProgramError(
                "a view of an argument cannot be changed in place: write `x = x + y` for `x += y`"
            )
        assert isinstance(new, Tensor)
        fits = new.rank == old.rank and not any(map(differ, new.axes, old.axes))
        if not fits or result.dtype.category > self.dtype.category:
            raise ProgramError(f"{name} in place cannot store a {result} in a {self}")
        self._held = (result if result.dtype is self.dtype else result.to(self.dtype))._operand
        self._first_write = self._first_write or self._held
        self._is_tracked |= result._is_tracked
        if self._viewed is not None:  # the tensor that it views is now as stale as its other views
            (base, before), self._viewed = self._viewed, None
            base._viewed, base._held = (base, before), replace(before)
        return self

    return method


class Traced(Disguised):
    """An array or a run-time number, while its function is being traced."""

    __array_ufunc__ = None  # so that `numpy_array + traced` reaches our error, and not NumPy's
    _is_tracked: bool  # whether autograd would have recorded the op that made it

    def __new__(cls, operand: Operand, is_argument: bool = False) -> Traced:
        call = TRACED_CALL.get()
        made: Traced = (
            new_array(Traced, operand.dtype, call.library if call else None)
            if isinstance(operand.value, Tensor)
            else new_number(Traced, _NUMBERS[operand.dtype.category])
        )
        made._is_tracked = bool(call and not is_argument and call.library.tracks_gradients())
        return made

    def __init__(self, operand: Operand, is_argument: bool = False) -> None:
        self._held, self._is_argument = operand, is_argument
        self._first_write: Operand | None = None
        # For a view: the stand-in that it views, and that one's value when the view was taken.
        self._viewed: tuple[Traced, Operand] | None = None

    @property
    def _operand(self) -> Operand:
        """Its current value. Raises if it is a view of a tensor since changed in place."""
        if self._viewed is not None and self._viewed[0]._held is not self._viewed[1]:
            raise ProgramError(
                "this shares memory with a tensor that was since changed in place: take the view "
                "again, or write `x = x + y` for `x += y`"
            )
        return self._held

    def __repr__(self) -> str:
        value = self._held.value
        shape = format_shape(value.axes if isinstance(value, Tensor) else ())
        return f"Traced({self._held.dtype.value}, shape={shape})"

    @property
    def dtype(self) -> DataType:
        return self._operand.dtype

    @property
    def shape(self) -> tuple[int | Traced, ...]:
        """Its sizes, as ints that ops take at run time, so that other sizes share the kernel.

        A size that varies between calls is `Varying`, and one that a number argument decides is a
        traced number.
        """
        value = self._operand.value
        sizes = [axis.size for axis in value.axes] if isinstance(value, Tensor) else []
        return tuple(
            ops.size(self, n) if size is None else varying(dynamic(size))
            for n, size in enumerate(sizes)
        )

    @property
    def ndim(self) -> int:
        value = self._operand.value
        return value.rank if isinstance(value, Tensor) else 0

    @property
    def T(self) -> Traced:  # noqa: N802
        return ops.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Traced:  # noqa: N802
        return ops.permute(self, [*range(self.ndim - 2), -1, -2])

    def to(self, dtype: object) -> Traced:
        return ops.cast(self, dtype)

    def reshape(self, *shape: Size[Traced] | Sequence[Size[Traced]]) -> Traced:
        return ops.reshape(self, spread(shape))

    def permute(self, *dims: int | Sequence[int]) -> Traced:
        return ops.permute(self, spread(dims))

    def contiguous(self) -> Traced:
        return ops._move("contiguous", self)

    def __getitem__(self, index: object) -> Traced:
        parts = list(index) if isinstance(index, tuple) else [index]
        missing = self.ndim - sum(part is not None and part is not ... for part in parts)
        gaps = [place for place, part in enumerate(parts) if part is ...]
        if missing < 0 or len(gaps) > 1:
            raise ShapeError(f"too many indices for a {self}")
        gap = gaps[0] if gaps else len(parts)
        parts[gap : gap + 1] = [slice(None)] * missing
        return ops._index(self, parts)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return (self[place] for place in range(len(self)))

    def __reversed__(self) -> Iterator[Traced]:
        return reversed(list(self))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise ProgramError("a part of a tensor cannot be assigned to: use ops.cat or ops.where")

    @property
    def _is_tensor(self) -> bool:
        return isinstance(self._held.value, Tensor)

    def _has_no_value(self, *_: object, **__: object) -> NoReturn:
        if self._is_tensor:
            raise ProgramError(
                "a tensor's values are not known while its function is traced, so Python cannot "
                "branch on them or convert them: use ops.where, and the other ops"
            )
        raise ProgramError(
            "a number argument is a run-time value, so Python cannot branch on it or convert it, "
            "nor can it name an axis: use ops on it, or pass a bool, a string or a tuple, which "
            "the trace can see"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _has_no_value
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    __add__, __radd__, __iadd__ = _all_ways("add")
    __sub__, __rsub__, __isub__ = _all_ways("sub")
    __mul__, __rmul__, __imul__ = _all_ways("mul")
    __truediv__, __itruediv__ = _binary("truediv"), _in_place("truediv")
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

    def __rtruediv__(self, other: Number) -> Traced:
        return ops.truediv(other, ops._autocast("reciprocal", self))  # as PyTorch spells it

    def __imatmul__(self, other: object) -> Traced:
        if (call := TRACED_CALL.get()) is None or not isinstance(call.library, PyTorch):
            return _in_place("matmul")(self, other)
        if (self._viewed[0] if self._viewed else self)._is_argument:
            raise ProgramError("PyTorch's `a @= b` does not change a in place: write `a = a @ b`")
        return self @ other


class TorchOperators(Operators[Traced]):
    """The ops of a `fuse` function: the signatures of `fd.ops`, and PyTorch's dtypes and values."""

    _scalar_float = DataType.Float
    _extremes_need_elements = _scans_widen = _holds_sums_wide = True

    def cast(self, arg: Traced | Number, dtype: object) -> Traced:
        result = super().cast(arg, dtype)
        is_same = isinstance(arg, Traced) and result._operand == arg._operand
        return arg if is_same and isinstance(arg, Traced) else result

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
        if not (isinstance(arg, Traced) and arg._is_tensor and (call := TRACED_CALL.get())):
            return arg
        dtype = autocast.operand_type(name, arg.dtype, call.library)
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

    def _index(self, arg: Traced, parts: Sequence[object]) -> Traced:
        """`arg[parts]`, where every axis has a part."""
        on_axes, bounds = [part for part in parts if part is not None], list[Amount]()
        tensors = [part for part in on_axes if isinstance(part, Traced) and part._is_tensor]
        is_mask = any(part.dtype is DataType.Bool for part in tensors)
        if is_mask or len(tensors) > 1 or any(isinstance(part, bool | list) for part in on_axes):
            raise ProgramError(
                "only ints, slices, `...`, None and one integer tensor can index here: use "
                "ops.gather or ops.where"
            )

        def keeps_axis(part: object) -> bool:
            return part is None or isinstance(part, slice) or any(part is t for t in tensors)

        for part in on_axes:
            part = part if isinstance(part, slice) else slice(None)
            given = zip((part.start, part.stop, part.step), (0, TO_THE_END, 1), strict=True)
            bounds += (self._amount(default if n is None else n) for n, default in given)
        if bounds != [0, TO_THE_END, 1] * len(on_axes):
            arg = self._move("slice", arg, amounts=bounds)
        for dim, part in reversed(list(enumerate(on_axes))):
            if not keeps_axis(part):
                arg = self._move("select", arg, [dim], [self._amount(part)])
        kept = list(filter(keeps_axis, parts))
        arg = self.broadcast(arg, [part is None for part in kept])
        for dim, part in enumerate(kept):
            arg = self._take(arg, part, dim) if isinstance(part, Traced) else arg
        return arg

    def _amount(self, number: object) -> Amount:
        if isinstance(number, Traced) and number.dtype.is_floating:
            raise TypeError("a size or an index must be an int, and this number is a float")
        if isinstance(number, Varying):
            number = as_number(number) if number._formula is None else number._formula
        return plain(number) if isinstance(number, Dynamic | Formula) else super()._amount(number)

    def _move(
        self, name: str, arg: Traced, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()
    ) -> Traced:
        result = super()._move(name, arg, dims, amounts)
        kind = OPS[name]
        may_view = isinstance(kind, Movement) and kind.viewing is not Viewing.NEVER
        result._viewed = (arg._viewed or (arg, arg._held)) if may_view else None
        return result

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
        raise InputError(
            f"an op got a {type(argument).__name__}: ops work inside a @fuse function, on numbers "
            "and on what comes from its arguments, so pass every array as an argument"
        )

    def _handle(self, operand: Operand) -> Traced:
        return Traced(operand)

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


ops = TorchOperators()
