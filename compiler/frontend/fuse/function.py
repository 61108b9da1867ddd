"""A fused function, which is traced for each kind of call, and again when what it names changes."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, overload

from compiler.frontend.fuse import objects
from compiler.frontend.fuse.constants import ChangingConstants
from compiler.frontend.fuse.guards import Guard, guard_for
from compiler.frontend.fuse.packing import Packing, code_in, flatten, unflatten
from compiler.frontend.fuse.tracing import trace
from compiler.frontend.traced import TRACE
from compiler.heuristics.scheduling import SegmentParams
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.dynamo import tell_dynamo, traced_as
from compiler.runtime.executor import Executor
from compiler.runtime.explanation import Explanation
from compiler.runtime.linker import Definition
from compiler.runtime.originals import Original

Function = Callable[..., object]

BY_NAME = weakref.WeakValueDictionary[str, "Fused"]()  # for the nodes of Dynamo's graphs
_NUMBERS = itertools.count()


def _call_in_dynamo(self: Fused, *args: object, **kwargs: object) -> Array:
    from compiler.frontend.fuse import in_dynamo

    return in_dynamo.call(self, args, kwargs)


class Fused:
    """A function that runs as fused kernels. It takes and returns NumPy, CuPy or PyTorch arrays."""

    def __init__(
        self,
        function: Function,
        reference: Function | None = None,
        params: SegmentParams | None = None,
        backward_params: SegmentParams | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._reference, self._params = (
            function,
            reference,
            (params, backward_params),
        )
        self._constants, self._name = ChangingConstants(), f"fused {next(_NUMBERS)}"
        code = getattr(function, "__code__", None)
        is_method = (
            code and code.co_varnames[:1] == ("self",) and not isinstance(function, MethodType)
        )
        self._names = objects.names_in([function]) if is_method else None  # of what it may read
        self._reached: dict[object, None] = {}  # the classes and functions that its `self` has had
        # The first call writes the guard, since the function may name what is defined later.
        self._guard: Guard | None = None
        executor = Executor(self._define, params, backward_params=backward_params)
        self._guarded: tuple[Callable[[], bool], Executor] = (bool, executor)
        BY_NAME[self._name] = self
        tell_dynamo()

    @traced_as(_call_in_dynamo)
    def __call__(self, *args: object, **kwargs: object) -> Array:
        if TRACE.get():  # called by another fused function, of which it becomes a part
            return self._function(*args, **kwargs)
        is_unchanged, executor = self._guarded
        if not is_unchanged():
            executor = self._renew()
        guard, run = executor.plans.latest  # `Executor.run` spelled out, which saves a call
        if not kwargs and guard(args):
            return run(*args)
        flat = flatten(args, kwargs, self._names)
        return (run if flat is not args and guard(flat) else executor.plans.find(flat))(*flat)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None or self._names is None else BoundFused(self, instance)

    def __reduce__(self) -> str | tuple[Callable[..., Fused], tuple[object, ...]]:
        """Pickles as its name if it has replaced its function's, as a decorator does."""
        if _named(self._function) is self:
            return str(vars(self)["__qualname__"])
        holder = _named(self._function)
        function = (
            holder
            if isinstance(holder, Fused) and holder._function is self._function
            else self._function
        )
        return _again, (function, self._reference, *self._params)

    def explain(self, *args: object, **kwargs: object) -> Explanation:
        """How a call with these arguments would run. It builds and launches nothing."""
        return Executor.explain(*self._bind(*args, **kwargs))

    def with_params(self, params: SegmentParams, backward: SegmentParams | None = None) -> Fused:
        """The same function, with parameters set by hand as `{segment index: {name: value}}`."""
        return Fused(self._function, self._reference, params, backward)

    def _bind(self, *args: object, **kwargs: object) -> tuple[Executor, Sequence[object]]:
        """The executor that a call would run, and the arguments that it would get."""
        return self._executor(), flatten(args, kwargs, self._names)

    def _call_flat(self, arguments: Sequence[object]) -> Array:
        return self._executor().run(arguments)

    def _executor(self) -> Executor:
        is_unchanged, executor = self._guarded
        return executor if is_unchanged() else self._renew()

    def _renew(self) -> Executor:
        """Writes a guard for the current outside values, and returns an executor for them."""
        tell_dynamo()  # if PyTorch was imported after the function was fused
        if self._names is not None:
            self._names = objects.names_in([self._function])
        self._guard = guard_for(self._function, self._reached)
        self._guarded = self._guard.holds, self._guarded[1].redefined(self._define)
        return self._guarded[1]

    def _define(self, call: Call) -> Definition:
        packing = call.arguments[-1] if call.arguments else None
        reached = dict.fromkeys(code_in(packing) if isinstance(packing, Packing) else ())
        if (guard := self._guard) is None or not reached.keys() <= self._reached.keys():
            self._reached |= reached
            guard = self._guard = guard_for(self._function, self._reached)
            self._guarded = guard.holds, self._guarded[1]
        with guard.unguarded.refusing(follows_draws=isinstance(call.library, PyTorch)):
            definition = trace(self._function, call.arguments, call)
        state = guard, [repr(call.arguments[place]) for place in definition.fixed]
        count = len(call.arguments)  # after which come the function's own constants
        original = Original(self._reference or self._function, lambda flat: unflatten(flat[:count]))
        return replace(self._constants.lift(definition, state), original=original)


class BoundFused:
    """A fused method of one object."""

    def __init__(self, fused: Fused, instance: object) -> None:
        self._parts = fused, instance  # Dynamo takes a `Fused` attribute for one of the class

    @property
    def __func__(self) -> Fused:
        return self._parts[0]

    @property
    def __self__(self) -> object:
        return self._parts[1]

    def __call__(self, *args: object, **kwargs: object) -> Array:
        fused, instance = self._parts
        return fused(instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Its name, its signature and their like are the method's."""
        if name in ("_parts", "__func__", "__self__"):
            raise AttributeError(name)
        method = MethodType(self.__func__._function, self.__self__)
        return method if name == "__wrapped__" else getattr(method, name)

    def __reduce__(self) -> tuple[type[BoundFused], tuple[Fused, object]]:
        return BoundFused, self._parts

    def explain(self, *args: object, **kwargs: object) -> Explanation:
        return self._parts[0].explain(self.__self__, *args, **kwargs)

    def with_params(
        self, params: SegmentParams, backward: SegmentParams | None = None
    ) -> BoundFused:
        return BoundFused(self.__func__.with_params(params, backward), self.__self__)

    def _bind(self, *args: object, **kwargs: object) -> tuple[Executor, Sequence[object]]:
        return self._parts[0]._bind(self.__self__, *args, **kwargs)


def _named(function: object) -> object:
    """What a function's module now has under that function's name."""
    found: object = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found


def _again(function: Function, *others: Any) -> Fused:
    return Fused(function._function if isinstance(function, Fused) else function, *others)


@overload
def fuse(function: Function, *, reference: Function | None = None) -> Fused: ...
@overload
def fuse(*, reference: Function | None = None) -> Callable[[Function], Fused]: ...
def fuse(function: Function | None = None, *, reference: Function | None = None) -> Any:
    """Compile a function of arrays, written with operators, `ops` or its array library's own calls.

    An int or float argument is a run-time value, so changing it compiles nothing. A bool, a string,
    None, an enum, a dtype or a tuple is seen by the trace. Arrays may come in lists, tuples and
    dicts. `reference` is the same program for real arrays, which `autotune bench` times beside it.
    """
    if function is None and reference is not None:
        return functools.partial(fuse, reference=reference)
    for each in (function, *([] if reference is None else [reference])):
        if not callable(each):
            raise TypeError(f"fuse takes a function, not a {type(each).__name__}")
    assert function is not None
    if isinstance(function, MethodType) and not isinstance(function.__self__, type):
        return BoundFused(Fused(function.__func__, reference), function.__self__)
    return Fused(function, reference)
