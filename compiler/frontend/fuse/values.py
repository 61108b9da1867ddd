"""Classifies the Python values that a fused function may name, and compares them for its guard."""

from __future__ import annotations

import ctypes
import enum
import functools
import inspect
import io
import numbers
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Set, ValuesView
from contextvars import ContextVar
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from compiler.runtime.arrays import CuPy, PyTorch, library_of

PLAIN = (numbers.Number, np.generic, np.dtype, str, bytes, enum.Enum, range, slice, PurePath)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_UNREPEATABLE = re.compile(  # by qualified name: what may give another value each time
    r"(_?random|secrets|uuid|(numpy|cupy)\.random)(\..*)?"
    r"|time\.(time|monotonic|perf_counter|process_time)(_ns)?|datetime\..*(now|today)"
    r"|posix\.urandom"
    r"|builtins\.(input|globals|eval|exec)|_?io\.open"
)
_UNREPEATABLE_METHODS = re.compile(r"rvs|read_(text|bytes)")  # likewise, whatever they belong to
# PyTorch's random functions and methods, which become ops of the graph in a call on its tensors.
_DRAWS = re.compile(
    r"torch\.(rand\w*|normal|bernoulli|multinomial|poisson|distributions(\..*)?)"
    r"|(uniform|normal|random|bernoulli|exponential)_|rsample"
)
_FEW_ELEMENTS = 64


def is_array(value: object) -> bool:
    return library_of(type(value)) is not None


def is_plain(value: object) -> bool:
    """Whether a value is immutable, and its `repr` tells it from any other."""
    is_from_pytorch = qualified_name(type(value)) in ("torch.dtype", "torch.device")
    return value is None or issubclass(type(value), PLAIN) or is_from_pytorch


def is_container(value: object) -> bool:
    return isinstance(value, Mapping | MutableSequence | Set | ValuesView | tuple)


def is_query(function: object) -> bool:
    """Whether a function only looks something up, so that a guard may call it too."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if package_of(function) == "torch":
        return name.startswith(("get_", "is_"))
    return name in ("getenv", "is_set") or (
        name == "get" and isinstance(owner, Mapping | ContextVar)
    )


def is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def why_unguardable(value: object) -> str | None:
    """Describes a value that no guard can check, for an error message, or else returns None."""
    if is_iterator(value):
        return "an iterator"
    name = qualified_name(value)
    is_fresh = _UNREPEATABLE.fullmatch(name) or is_pytorchs_draw(name)
    return f"{name}, which may give new values each time" if is_fresh else None


def is_unrepeatable(method: str) -> bool:
    return bool(_UNREPEATABLE_METHODS.fullmatch(method)) or is_pytorchs_draw(method)


def is_pytorchs_draw(name: str) -> bool:
    return bool(_DRAWS.fullmatch(name))


def qualified_name(value: Any) -> str:
    """The dotted name of a module, a class or a function, and else of the value's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # whose `__module__` a decorator may have copied
        return f"{value.__globals__.get('__name__', '')}.{value.__name__}"
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}"
    if isinstance(value, MethodType | BuiltinMethodType):
        owner = value.__module__ if value.__self__ is None else qualified_name(value.__self__)
        return f"{owner}.{value.__name__}"
    return qualified_name(value.func if isinstance(value, functools.partial) else type(value))


def home_of(function: Any) -> str | None:
    """The package that counts as the user's because a fused function is from it, if one does."""
    package = package_of(inspect.unwrap(function))
    return None if package in ("torch", "numpy", "cupy") else package


def package_of(value: object) -> str:
    return qualified_name(value.__func__ if inspect.ismethod(value) else value).partition(".")[0]


def is_installed(package: str) -> bool:
    """Whether a package is Python's own or a library, and not one of the user's files."""
    module = sys.modules.get(package)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    is_known = package in sys.stdlib_module_names or package in ("numpy", "cupy", "torch")
    return is_known or any(map(_INSTALLED.search, places))


def items_of(container: Any) -> list[object]:
    """A container's items. A mapping's are its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def data_attributes(holder: object, only_plain: bool) -> Iterator[str]:
    """The names of an object's data, which a `getattr` may ask for.

    Plain values always count. Other values count if they are public and not callable, unless
    `only_plain` is set.
    """
    slots = (name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ()))
    for name in (*getattr(holder, "__dict__", ()), *slots):
        value = getattr(holder, name, None)
        if is_plain(value) or not (only_plain or name.startswith("_") or callable(value)):
            yield name


def is_same(found: object, known: object) -> bool:
    """Whether a trace would treat two values alike.

    Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0.
    """
    if found is known or type(found) is not type(known):
        return found is known
    if isinstance(known, MethodType | BuiltinMethodType):  # which are made anew at each use
        return found == known
    if is_container(known):
        return has_items(found, items_of(known))
    return is_plain(known) and repr(found) == repr(known)


def has_items(container: object, known: list[object]) -> bool:
    found = items_of(container)
    if len(found) != len(known):
        return False
    return all(map(operator.is_, found, known)) or all(map(is_same, found, known))


def outline(array: Any) -> object:
    """An array's type, shape, dtype and device, which a function may read of any outside array."""
    return type(array), array.shape, array.dtype, array.device


def contents(array: Any) -> object:
    """A snapshot of an array, which compares unequal once the array has been written to."""
    library = library_of(type(array))
    assert library is not CuPy, "which counts no writes, and would have to be downloaded"
    if library is not PyTorch:
        return outline(array), array.tobytes()
    # A write through `.data` is not counted, so values are compared where that costs little.
    is_read = array.is_inference() or (array.is_cpu and array.numel() <= _FEW_ELEMENTS)
    return outline(array), array.tolist() if is_read else array._version


def field_of(function: FunctionType, name: str) -> ctypes.py_object[Any]:
    """A view whose `value` is what the function's `__code__` or `__defaults__` is at that moment.

    Reading those attributes runs every audit hook. filelock, which PyTorch imports, adds one that
    would double what guards cost a warm call. The caller must keep the function alive.
    """
    width = ctypes.sizeof(ctypes.c_void_p)
    fields = (ctypes.c_void_p * (FunctionType.__basicsize__ // width)).from_address(id(function))
    place = list(fields).index(id(getattr(function, name)))
    return ctypes.py_object.from_address(id(function) + width * place)


def fails(step: Callable[[], object]) -> bool:
    try:
        step()
    except Exception:
        return True
    return False
