"""A fused function, which is traced for each kind of call, and again when what it names changes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence

from compiler.errors import ProgramError
from compiler.frontend.fuse.constants import ChangingConstants
from compiler.frontend.fuse.guards import Guard, guard_for
from compiler.frontend.fuse.packing import flatten
from compiler.frontend.fuse.tracing import trace
from compiler.frontend.fuse.unguarded import Unguarded
from compiler.frontend.traced import TRACED_CALL
from compiler.heuristics.scheduling import SegmentParams
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import Array
from compiler.runtime.dynamo import tell_dynamo, untraced
from compiler.runtime.executor import Executor
from compiler.runtime.explanation import Explanation
from compiler.runtime.linker import Definition


class Fused:
    """A function that runs as fused kernels. It takes and returns NumPy, CuPy or PyTorch arrays."""

    def __init__(self, function: Callable[..., object]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._constants = function, ChangingConstants()
        self._start(params=None)
        tell_dynamo()

    @untraced
    def __call__(self, *args: object, **kwargs: object) -> Array:
        if TRACED_CALL.get():  # called by another fused function, of which it becomes a part
            return self._function(*args, **kwargs)
        is_unchanged, executor = self._guarded
        if not is_unchanged():
            executor = self._renew()
        guard, run = executor.plans.latest  # `Executor.run` spelled out, which saves a call
        if not kwargs and guard(args):
            return run(*args)
        flat = flatten(args, kwargs)
        return (run if flat is not args and guard(flat) else executor.plans.find(flat))(*flat)

    def __get__(self, instance: object, owner: type | None = None) -> Fused:
        code = getattr(self._function, "__code__", None)
        if instance is not None and code and code.co_varnames[:1] == ("self",):
            raise ProgramError(
                "a method cannot be fused, since `self` is no array: fuse a function or a "
                "staticmethod, and pass it the object's arrays"
            )
        return self

    def explain(self, *args: object, **kwargs: object) -> Explanation:
        """How a call with these arguments would run. It builds and launches nothing."""
        return Executor.explain(*self._bind(*args, **kwargs))

    def with_params(self, params: SegmentParams) -> Fused:
        """The same function, with parameters set by hand as `{segment index: {name: value}}`."""
        twin = copy.copy(self)
        twin._start(params)
        return twin

    def _bind(self, *args: object, **kwargs: object) -> tuple[Executor, Sequence[object]]:
        """The executor that a call would run, and the arguments that it would get."""
        is_unchanged, executor = self._guarded
        return executor if is_unchanged() else self._renew(), flatten(args, kwargs)

    def _start(self, params: SegmentParams | None) -> None:
        """Resets the function to a guard that always fails.

        The first call then writes the real guard, since the function may name what is defined
        later.
        """
        executor = Executor(
            functools.partial(self._define, Guard(lambda: False, Unguarded())), params
        )
        self._guarded: tuple[Callable[[], bool], Executor] = (lambda: False, executor)

    def _renew(self) -> Executor:
        """Writes a guard for the current outside values, and returns an executor for them."""
        tell_dynamo()  # if PyTorch was imported after the function was fused
        guard = guard_for(self._function)
        executor = self._guarded[1].redefined(functools.partial(self._define, guard))
        self._guarded = guard.holds, executor
        return executor

    def _define(self, guard: Guard, call: Call) -> Definition:
        with guard.unguarded.refusing():
            definition = trace(self._function, call.arguments, call)
        return self._constants.lift(definition, state=guard)


def fuse(function: Callable[..., object]) -> Fused:
    """Compile a function that is written with operators and `ops`.

    An int or float argument is a run-time value, so changing it compiles nothing. A bool, a string,
    None, an enum, a dtype or a tuple is seen by the trace, which may branch on it. Arrays may come
    in lists, tuples and dicts.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
    return Fused(function)
