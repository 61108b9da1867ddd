"""Says which attributes a fused method may read of an object, and makes a copy with only those.

They are found by name in the bytecode, so a counter or a cache that the method never reads costs
its calls nothing.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from compiler.frontend.fuse import values
from compiler.frontend.fuse.bytecode import strings_in
from compiler.runtime.arrays import library_of
from compiler.runtime.dynamo import constant

_CALLED_BY_PYTHON = ("__call__", "__getitem__", "__iter__", "__len__", "__contains__", "forward")
_HOOKS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
)
_OF_MODULES = ("_parameters", "_buffers", "_modules")
_REFLECTIVE = frozenset(("getattr", "hasattr", "vars", "__dict__"))
_ALL = "*"  # in place of names, for code that may read any attribute
_CODE = (
    type,
    FunctionType,
    BuiltinFunctionType,
    ModuleType,
    functools.partial,
    np.ufunc,
    frozenset,
)


@constant
def is_array(kind: type) -> bool:
    return library_of(kind) is not None


@constant
@functools.cache
def is_static(kind: type) -> bool:
    """Whether a trace sees the values of a type as they are: plain values, and code."""
    is_fused = values.package_of(kind) == "compiler"
    is_pytorchs = values.qualified_name(kind) in ("torch.dtype", "torch.device")
    return is_fused or is_pytorchs or issubclass(kind, (NoneType, *values.PLAIN, *_CODE))


def names_in(functions: Iterable[object], owner: type | None = None) -> frozenset[str]:
    """The names that some functions spell, with those of the functions and methods they name."""
    names, seen, pending = set[str](), set[FunctionType](), [*functions]
    while pending:
        for function in set(_functions(pending.pop())) - seen:
            seen.add(function)
            own = set(_names(function.__code__))
            is_users = not values.is_installed(values.package_of(function))
            names |= own | ({_ALL} if is_users and own & _REFLECTIVE else set())
            scope = [function.__globals__.get(name) for name in own if is_users]
            modules = [
                vars(e)
                for e in scope
                if isinstance(e, ModuleType) and not values.is_installed(values.package_of(e))
            ]
            pending += (*scope, *(module.get(name) for module in modules for name in own))
            pending += (function.__closure__ or ()) if is_users else ()
            pending += _members(owner, own)
    return frozenset(names)


@constant
@functools.lru_cache(maxsize=4096)
def names_for(
    kind: type, names: frozenset[str], may_be_called: bool
) -> tuple[frozenset[str], tuple[str, ...]]:
    """The names with those that a class's methods add, and which of them may be its data."""
    entries = {*names, *(_CALLED_BY_PYTHON if may_be_called else ())}
    if _is_module(kind):
        entries -= {"__call__"}  # of which only the hooks matter
    found = names | names_in(_members(kind, entries), kind)
    hooks = _HOOKS if may_be_called and _is_module(kind) else ()
    data = (name for name in found if not any(_functions(inspect.getattr_static(kind, name, None))))
    return found, tuple(sorted({name for name in (*data, *hooks) if name[:2] != "__"}))


def present(holder: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of some names that an object has."""
    kind: Any = type(holder)
    if not _is_module(kind):
        public = getattr(holder, "__dict__", ()) if _ALL in names else ()
        return tuple([name for name in (*names, *public) if hasattr(holder, name)])
    tables = [holder.__dict__, holder._parameters, holder._buffers, holder._modules]
    if _ALL in names:
        return tuple(
            [name for table in tables for name in table if name in names or name[0] != "_"]
        )
    return tuple([name for table in tables for name in names if name in table])


def made(kind: type, attributes: Mapping[Any, object]) -> object:
    """An object of a class with only these attributes, whose own `__init__` has not run."""
    holder: Any = object.__new__(kind)
    if _is_module(kind):
        sys.modules["torch"].nn.Module.__init__(holder)
        holder.extra_repr = str  # its own would read attributes that this copy lacks
    for name, value in attributes.items():
        object.__setattr__(holder, name, value)
    return holder


def state_of(holder: object) -> dict[str, object]:
    slots = (name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ()))
    return {
        name: getattr(holder, name, None)
        for name in (*getattr(holder, "__dict__", ()), *slots)
        if name[:2] != "__"
    }


@constant
@functools.cache
def _is_module(kind: type) -> bool:
    return (torch := sys.modules.get("torch")) is not None and issubclass(kind, torch.nn.Module)


def _members(owner: type | None, names: Iterable[str]) -> list[object]:
    """What a class and its bases define under some names."""
    return [vars(base).get(name) for base in (owner.__mro__ if owner else ()) for name in names]


def _functions(member: Any) -> Iterator[FunctionType]:
    """The Python functions that a method, a property or a decorated function runs."""
    if isinstance(member, CellType):
        member = None if values.fails(lambda: member.cell_contents) else member.cell_contents
    if isinstance(member, property | functools.cached_property):  # noqa: TID251
        member = getattr(member, "fget", None) or member.func  # type: ignore[union-attr]
    if isinstance(member, FunctionType):
        yield member
    if not isinstance(member, type | ModuleType) and (
        inner := inspect.getattr_static(member, "__wrapped__", None)
    ):
        yield from _functions(member.__wrapped__ if inner else None)


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *strings_in(code))
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names(inner)
