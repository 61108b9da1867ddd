"""A call of a compiled module, or of a step with gradients, as the subject of a benchmark."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autotune.measure import timing
from autotune.measure.limit import copying
from autotune.measure.rotation import rotation
from autotune.regression.calls import subject_of, work_on
from autotune.regression.takes import Subject
from compiler import counters
from compiler.frontend.fuse.packing import flatten, unflatten, unpack
from compiler.ir.array_spec import ArraySpec
from compiler.runtime.arguments import describe_call, device_of
from compiler.runtime.arrays import Array, library_of
from compiler.runtime.build import background


@dataclass(frozen=True)
class ProgramCall:
    """One call of any function that runs fusions. Its plans are not seen, so it is timed whole."""

    function: Callable[..., Array]
    arguments: Sequence[Array]  # flat
    result: Array

    @staticmethod
    def of(
        function: Callable[..., Array], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> ProgramCall:
        """Makes the call once.

        It waits for CUTLASS's builds, or else the state of the cache would decide what is timed.
        """
        before = counters().launches
        with background.waiting():
            result = function(*args, **kwargs)
        if counters().launches == before:
            raise TypeError(
                "fusion_benchmark takes a `fuse` function or a FusionDefinition, or a module or a "
                f"function that runs one, and this {type(function).__name__} ran none"
            )
        return ProgramCall(function, flatten(args, kwargs), result)

    def subject(self) -> Subject:
        """The call as a benchmark, beside a copy of its arguments, parameters and results."""
        given: list[object] = [*getattr(self.function, "parameters", tuple)()]
        unpack([*self.arguments, self.result], given)
        call = describe_call([each for each in given if library_of(type(each))])
        library = call.library
        traffic = sum(_bytes(each) for each in call.arguments if isinstance(each, ArraySpec))
        work = work_on(library, device_of(library).target, traffic, 0, [])

        def copies() -> list[list[Array]]:
            sets = rotation(self.arguments, library, traffic)
            return [[*map(_tracked_like, self.arguments, each)] for each in sets]

        timer = functools.partial(timing.device_timer, is_queued=True)
        limit = functools.partial(copying, traffic, library)
        return subject_of(work, library, limit, self._run, copies, timer)

    def _run(self, *arguments: Array) -> Array:
        args, kwargs = unflatten(arguments)
        with background.waiting():
            return self.function(*args, **kwargs)


def _bytes(array: ArraySpec) -> int:
    low, high = array.byte_range
    return high - low


def _tracked_like(original: Array, copy: Array) -> Array:
    return copy.detach().requires_grad_() if getattr(original, "requires_grad", False) else copy
