"""The stand-in for an array or a number, while its function is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import ProgramError
from compiler.frontend import traced
from compiler.frontend.disguise import Disguised, new_array, new_number
from compiler.frontend.ops.movement import Size, spread
from compiler.frontend.traced.context import TRACE, Trace
from compiler.frontend.varying import varying
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Tensor, as_tensor
from compiler.ir.operand import Operand
from compiler.ir.reference import Values
from compiler.ir.shapes import format_shape
from compiler.ir.sizes import dynamic
from compiler.runtime.arrays import PyTorch

if TYPE_CHECKING:
    from compiler.frontend.traced.writes import View

_NUMBERS = dict(zip(Category, (bool, int, float, complex), strict=True))


def current_trace() -> Trace:
    if (trace := TRACE.get()) is None:
        raise ProgramError("this stands for an array only while its fused function is traced")
    return trace


def _unary(name: str) -> Callable[[Traced], Traced]:
    return lambda self: getattr(traced.ops, name)(self)


def _binary(name: str) -> Callable[[Traced, object], Traced]:
    return lambda self, other: getattr(traced.ops, name)(self, other)


def _both_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return _binary(name), lambda self, other: getattr(traced.ops, name)(other, self)


def _all_ways(name: str) -> tuple[Callable[[Traced, object], Traced], ...]:
    return *_both_ways(name), _in_place(name)


def _in_place(name: str) -> Callable[[Traced, object], Traced]:
    """The method for `+=` or its like, which gives the stand-in the result as its value."""

    def method(self: Traced, other: object) -> Traced:
        result: Traced = getattr(traced.ops, name)(self, other)
        return traced.writes.store(self, result, f"{name} in place") if self._is_tensor else result

    return method


def _conversion(kind: Callable[[Any], Any]) -> Callable[[Traced], Any]:
    return lambda self: kind(self._value().item())


class Traced(Disguised):
    """An array or a run-time number, while its function is being traced."""

    def __new__(cls, operand: Operand, is_argument: bool = False) -> Traced:
        trace = TRACE.get()
        made: Traced = (
            new_array(Traced, operand.dtype, trace.call.library if trace else None)
            if isinstance(operand.value, Tensor)
            else new_number(Traced, _NUMBERS[operand.dtype.category])
        )
        return made

    def __init__(self, operand: Operand, is_argument: bool = False) -> None:
        self._held, self._is_argument = operand, is_argument
        self._first_write: Operand | None = None
        self._view: View | None = None  # if it surely is one
        # If it is a view only where the strides allow: of which stand-in, and its value then.
        self._maybe_view: tuple[Traced, Operand] | None = None

    @property
    def _operand(self) -> Operand:
        """Its current value, which a write through another stand-in may have changed."""
        if self._view or self._maybe_view:
            traced.writes.refresh(self)
        return self._held

    @property
    def _is_tensor(self) -> bool:
        return isinstance(self._held.value, Tensor)

    def _value(self) -> Values:
        """Its value in this call, which is known unless it comes from an array argument."""
        if (found := current_trace().value_of(self._operand.rounded)) is None:
            raise ProgramError(
                "a tensor's values are not known while its function is traced, so Python cannot "
                "branch on them or convert them: use where, and the other ops"
            )
        return found

    def _sized(self) -> Traced:
        """Itself, with each size that a number argument decides fixed at its value in this call."""
        if not self._is_tensor or all(e.size is not None for e in as_tensor(self._held.value).axes):
            return self
        return self.reshape(current_trace().shape_of(as_tensor(self._operand.value)))

    def _spelled(self, name: str) -> Any:
        """An attribute that the real array has, as its library means it."""
        if not self._is_tensor:
            return getattr(self._real_class(self._value().item()), name)
        return current_trace().spellings.attribute(self, name)

    def __repr__(self) -> str:
        value = self._held.value
        shape = format_shape(value.axes if isinstance(value, Tensor) else ())
        return f"Traced({self._held.dtype.value}, shape={shape})"

    @property
    def dtype(self) -> DataType:
        return self._held.dtype

    @property
    def shape(self) -> tuple[int | Traced, ...]:
        """Its sizes, as ints that ops take at run time, so that other sizes share the kernel.

        A size that varies between calls is `Varying`, and one that a number argument decides is a
        traced number.
        """
        value = self._held.value
        sizes = [axis.size for axis in value.axes] if isinstance(value, Tensor) else []
        return tuple(
            traced.ops.size(self, n) if size is None else varying(dynamic(size))
            for n, size in enumerate(sizes)
        )

    @property
    def ndim(self) -> int:
        value = self._held.value
        return value.rank if isinstance(value, Tensor) else 0

    @property
    def T(self) -> Traced:  # noqa: N802
        return traced.ops.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Traced:  # noqa: N802
        return traced.ops.permute(self, [*range(self.ndim - 2), -1, -2])

    def to(self, *args: object, **kwargs: object) -> Traced:
        given = [*args, *kwargs.values()]
        is_plain = len(given) == 1 and (isinstance(given[0], type) or DataType.named(given[0]))
        if is_plain or not self._is_pytorchs:
            return traced.ops.cast(self, *args, **kwargs)
        result: Traced = self._spelled("to")(*args, **kwargs)
        return result

    def reshape(self, *shape: Size[Traced] | Sequence[Size[Traced]], **options: object) -> Traced:
        if not options:
            return traced.ops.reshape(self, spread(shape))
        result: Traced = self._spelled("reshape")(*shape, **options)
        return result

    def permute(self, *order: int | Sequence[int], dims: Sequence[int] = ()) -> Traced:
        return traced.ops.permute(self, spread([*order, dims]))

    def contiguous(self, **options: object) -> Traced:
        result: Traced = (
            self._spelled("contiguous")(**options)
            if options
            else traced.ops._move("contiguous", self)
        )
        return result

    @property
    def _is_pytorchs(self) -> bool:
        return (trace := TRACE.get()) is not None and isinstance(trace.call.library, PyTorch)

    def __getitem__(self, index: object) -> Traced:
        return traced.indexing.part_of(self, index)

    def __setitem__(self, index: object, value: object) -> None:
        traced.indexing.assign(self, index, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return (self[place] for place in range(len(self)))

    def __reversed__(self) -> Iterator[Traced]:
        return reversed(list(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        return np.array(self._value(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), args, kwargs)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        trace = current_trace()
        if trace.call.library.name == "torch":
            raise ProgramError(
                f"NumPy's {function.__name__} cannot take a PyTorch tensor: use PyTorch's own "
                "function, and pass every array as an argument"
            )
        return trace.spellings.call(function, args, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return current_trace().spellings.call(kernel, args, kwargs)

    __bool__, __int__, __float__ = _conversion(bool), _conversion(int), _conversion(float)
    __index__, __complex__ = _conversion(operator.index), _conversion(complex)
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
        ops = traced.ops
        return ops.truediv(other, ops._autocast("reciprocal", self))  # as PyTorch spells it

    def __imatmul__(self, other: object) -> Traced:
        if not self._is_pytorchs:
            return _in_place("matmul")(self, other)
        if traced.writes.owner(self)._is_argument:
            raise ProgramError("PyTorch's `a @= b` does not change a in place: write `a = a @ b`")
        return self @ other
