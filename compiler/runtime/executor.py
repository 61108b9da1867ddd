"""Runs a program on whatever arguments it is given, planning once for each kind of call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from compiler.errors import ScheduleError
from compiler.ir.graph import Fusion
from compiler.runtime import pipeline
from compiler.runtime.arguments import SIGNATURES, Call, describe_call, device_of
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.libraries import Array
from compiler.runtime.link import Finish, link
from compiler.runtime.repeat import Recognizer, never, recognizer

_Linked = tuple[Recognizer, Callable[..., Array]]

MAX_PLANS = 4096  # beyond this, the oldest plan is dropped; its kernels stay loaded

# Told of each new kind of call before it runs. This is how the tuner sees a script's fusions.
OBSERVERS: list[Callable[[Fusion, Call], None]] = []


@dataclass(frozen=True)
class Definition:
    """A fusion with one input for each of a call's arguments."""

    fusion: Fusion
    finish: Finish


class Executor:
    def __init__(
        self,
        define: Callable[[Sequence[object]], Definition],
        params: pipeline.SegmentParams | None = None,
        as_scheduled: bool = False,
    ) -> None:
        self._define = define
        self._params = _checked_copy({} if params is None else params)
        self._as_scheduled = as_scheduled
        self._linked: dict[Hashable, _Linked] = {}
        self._latest: _Linked = (never, list)

    def run(self, arguments: Sequence[object]) -> Array:
        is_repeat, run = self._latest
        if not is_repeat(arguments):
            try:
                linked = self._linked[(*[SIGNATURES[type(each)](each) for each in arguments],)]
            except (KeyError, RuntimeError):  # a sparse tensor has no strides, for one
                linked = None
            _, run = self._latest = linked or self._link(arguments)
        return run(*arguments)

    def explain(self, arguments: Sequence[object]) -> Explanation:
        call = describe_call(arguments)
        return explain(self._plan(self._define(call.arguments), call))

    def _plan(self, definition: Definition, call: Call) -> pipeline.Plan:
        device = device_of(call.library)
        if self._as_scheduled:
            return pipeline.plan_as_scheduled(definition.fusion, call.arguments, device)
        return pipeline.plan(definition.fusion, call.arguments, device, self._params)

    def _link(self, arguments: Sequence[object]) -> _Linked:
        call = describe_call(arguments)
        definition = self._define(call.arguments)
        run = link(self._plan(definition, call), call.library, definition.finish)
        for observe in () if self._as_scheduled else OBSERVERS:
            observe(definition.fusion, call)
        if len(self._linked) >= MAX_PLANS:
            self._linked.pop(next(iter(self._linked)), None)
        linked = recognizer(arguments, call), run
        self._linked[tuple(SIGNATURES[type(each)](each) for each in arguments)] = linked
        return linked


def _checked_copy(params: pipeline.SegmentParams) -> pipeline.SegmentParams:
    if not isinstance(params, Mapping) or not all(
        type(index) is int and isinstance(each, Mapping) for index, each in params.items()
    ):
        raise ScheduleError(
            f"params must be a dict of dicts, such as {{0: {{'unroll': 2}}}}, not {params!r}"
        )
    return {index: dict(each) for index, each in params.items()}
