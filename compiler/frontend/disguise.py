"""Makes a stand-in answer `isinstance` and `hasattr` as the real array or number would."""

from __future__ import annotations

import functools
import operator
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from compiler.errors import ProgramError
from compiler.ir.dtypes import DataType
from compiler.runtime.arrays import Library, PyTorch


def _is_asked_by_the_user() -> bool:
    """Whether the caller is outside the compiler, whose own code must see the true class."""
    frame = sys._getframe(2)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith("compiler.")


class Disguised:
    """A stand-in that user code sees as an instance of its `_real_class`.

    Make one with `new_array` or `new_number`.
    """

    _real_class: type

    def _spelled(self, name: str) -> Any:
        """An attribute that the real class has, and that the stand-in does not define itself."""
        raise NotImplementedError

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        @property
        def __class__(self):
            """The class that `isinstance` sees."""
            return self._real_class if _is_asked_by_the_user() else type(self)

        def __getattr__(self, name):
            """Raises AttributeError only if the real class lacks the name too.

            For a name that it has, an AttributeError would mislead `hasattr`.
            """
            kind = self._real_class.__name__
            if name.startswith("_") or not hasattr(self._real_class, name):
                raise AttributeError(f"{kind!r} object has no attribute {name!r}")
            return self._spelled(name)


def new_array(base: type, dtype: DataType, library: Library | None) -> Any:
    """An instance of `base`, not yet initialized, that passes for one of a library's arrays."""
    if isinstance(library, PyTorch):
        torch = library.module
        made = torch.Tensor._make_wrapper_subclass(
            _tensor_class(base, torch), (), dtype=getattr(torch, dtype.value), device=library.device
        )
    else:
        made = object.__new__(_array_class(base))
    made._real_class = base if library is None else library.array_class
    return made


def new_number(base: type, real_class: type) -> Any:
    """An instance of `base`, not yet initialized, that passes for a `real_class` of number."""
    made: Any = object.__new__(_number_class(base))
    made._real_class = real_class
    return made


@functools.cache
def _array_class(base: type) -> type:
    """The subclass of `base` for arrays that are not PyTorch's.

    Arrays cannot use `base` itself. A number's class would then derive from theirs, and Python
    would turn `x < s` into `s > x`.
    """
    return type("TracedArray", (base,), {})


@functools.cache
def _tensor_class(base: type, torch: ModuleType) -> type:
    """The subclass of `base` for PyTorch's tensors, whose own methods are all replaced.

    It must really be a tensor, since PyTorch's C++ reads the memory of whatever `isinstance` calls
    one.
    """

    class TracedTensor(base, torch.Tensor):  # type: ignore[misc, name-defined]
        __format__ = object.__format__

        @classmethod
        def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
            name = (torch.overrides.resolve_name(function) or str(function)).removesuffix(
                ".__get__"
            )
            raise ProgramError(f"{name} got a stand-in outside the trace of its fused function")

        __torch_dispatch__ = __torch_function__

    for name in dir(torch.Tensor):
        if not (name.startswith("_") or hasattr(base, name)):
            setattr(TracedTensor, name, property(operator.methodcaller("_spelled", name)))
    return TracedTensor


@functools.cache
def _number_class(base: type) -> type:
    """The subclass of `base` for numbers, which hides an array's attributes from user code."""

    class TracedNumber(base):  # type: ignore[misc]
        __len__ = __iter__ = None

        def __getattribute__(self, name: str) -> object:
            is_for_arrays = name in ("shape", "ndim", "dtype", "__len__", "__iter__")
            if is_for_arrays and _is_asked_by_the_user() and not hasattr(self._real_class, name):
                raise AttributeError
            return super().__getattribute__(name)

    return TracedNumber
