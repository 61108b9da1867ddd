"""Takes the calls of a library's functions that no dispatch protocol would show a stand-in.

`np.zeros(n)` has no array to dispatch on. `cupy.concatenate` has no protocol, and `torch.arange`
rejects a size that varies before its own protocol starts. So while a function is traced, its
library's modules are of a subclass whose attributes are properties. Only a call that the traced
code spells out, as in `np.zeros(...)`, gets anything but the real function.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType, SimpleNamespace

from compiler.frontend.traced import TRACE, Trace

_READS = ("LOAD_ATTR", "LOAD_METHOD")
_OF_UFUNCS = ("reduce", "accumulate", "reduceat", "outer", "at")
_LOCK = threading.Lock()
_TRACES = Counter[ModuleType]()  # that are intercepting each module now


@contextmanager
def intercepting(modules: Sequence[ModuleType]) -> Iterator[None]:
    """Hands the calls of these modules' functions to the spellings of the current trace."""
    _count(modules, 1)
    try:
        yield
    finally:
        _count(modules, -1)


def _count(modules: Sequence[ModuleType], change: int) -> None:
    with _LOCK:
        for module in modules:
            own, intercepting = _classes(module)
            _TRACES[module] += change
            module.__class__ = intercepting if _TRACES[module] else own


@functools.cache
def _classes(module: ModuleType) -> tuple[type, type]:
    """A module's own class, and the subclass that intercepts its functions."""
    names = [name for name, each in vars(module).items() if callable(each) and name[0] != "_"]
    return type(module), type(
        "module", (type(module),), dict(zip(names, map(_property, names), strict=True))
    )


def _property(name: str) -> property:
    def read(module: ModuleType) -> object:
        function, trace = vars(module)[name], TRACE.get()
        is_ours = trace and module.__name__.partition(".")[0] == trace.call.library.name
        frame = sys._getframe(1)
        if not (trace and is_ours and _is_the_users(frame, trace)):
            return function
        is_last = _callees(frame.f_code).get(frame.f_lasti)
        if is_last:
            return _spelled(trace, function)
        if is_last is None or not hasattr(function, "nin"):
            return function
        methods = (each for each in _OF_UFUNCS if hasattr(function, each))
        return SimpleNamespace(**{e: _spelled(trace, getattr(function, e)) for e in methods})

    return property(read, lambda module, value: vars(module).__setitem__(name, value))


def _spelled(trace: Trace, function: object) -> Callable[..., object]:
    return lambda *args, **kwargs: trace.spellings.call(function, args, kwargs)


def _is_the_users(frame: FrameType, trace: Trace) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "compiler" and frame.f_code.co_name != "<module>" and trace.is_users(package)


@functools.lru_cache(maxsize=1024)
def _callees(code: CodeType) -> dict[int, bool]:
    """The offsets at which a callee's names are read, and whether each is its last name."""
    starts = [(each, each.positions and each.positions[::2]) for each in dis.get_instructions(code)]
    starts = [(each, start) for each, start in starts if each.opname != "EXTENDED_ARG"]
    calls = {start for each, start in starts if each.opname.startswith("CALL")}
    return {
        each.offset: following.opname not in _READS
        for (each, start), (following, _) in itertools.pairwise(starts)
        if start in calls and each.opname in _READS
    }


def operator_in_progress() -> str | None:
    """The Python operator, such as `*` or `+=`, that the user's code is now evaluating, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("compiler."):
        frame = frame.f_back
    return frame and _operators(frame.f_code).get(frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _operators(code: CodeType) -> dict[int, str]:
    names = ("BINARY_OP", "COMPARE_OP")
    return {
        each.offset: each.argrepr for each in dis.get_instructions(code) if each.opname in names
    }
