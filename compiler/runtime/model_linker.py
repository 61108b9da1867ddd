"""Makes the function that runs a whole model, from the variants that are planned or loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.runtime.arrays import Array
from compiler.runtime.blueprints import Blueprint
from compiler.runtime.model_planner import ModelPlanner
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.replay import Replay
from compiler.runtime.runner import Run
from compiler.runtime.variants import Variants


class ModelLinker:
    """Links each variant that a model's calls need."""

    def __init__(
        self,
        pattern: Pattern,
        planner: Callable[[], ModelPlanner],
        constants: Sequence[object],
        overlaps: OverlapCheck,
        key: str | None,
        may_replay: bool,
    ) -> None:
        """Takes the `pattern` of the calls, and the `constants` that the model has the numbers of.

        `planner` and `key` are as for `Variants`.
        """
        self.planner = functools.cache(planner)
        self._pattern, self._constants, self._overlaps = pattern, constants, overlaps
        self._may_replay = may_replay
        self.latest: tuple[Blueprint, Replay] | None = None  # the variant that was linked last
        self.variants = Variants(pattern.symbols, self.planner, self._link, pattern.library, key)

    def runner(self) -> Run:
        """The function for the calls that fit the pattern. It takes one list, which it empties."""

        def reader() -> Callable[[Sequence[Array]], tuple[int, ...]]:
            read = self._pattern.reader()
            return lambda given: read(given[0])

        return self.variants.runner(reader)

    def _link(self, blueprint: Blueprint) -> Run:
        """A variant's function, which copies the inputs that overlap one that the model writes to.

        A tracer handles overlap in the call that it traces, but not in later ones.
        """
        replay, overlaps = self._replay(blueprint.program), self._overlaps
        self.latest, run = (blueprint, replay), replay.run

        @functools.cache
        def copying(places: frozenset[int]) -> Run:
            with_copies = with_copied_inputs(blueprint.assembled, places)
            return self._replay(plan_memory(with_copies, frees_inputs=True)).run

        def checked(*given: Array) -> Array:
            return (copying(places) if (places := overlaps(given[-1])) else run)(*given)

        return checked if overlaps.is_needed else run

    def _replay(self, program: Program) -> Replay:
        numbers: dict[Array, Array] = dict(program.constants)
        constants = {slot: self._constants[number] for slot, number in numbers.items()}
        return Replay(
            replace(program, constants=constants),
            self._pattern.library,
            symbols=self._pattern.symbols,
            takes_list=True,
            is_allowed=self._may_replay,
        )
