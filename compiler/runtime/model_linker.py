"""Makes the function that runs a whole model, planning each of its distinct regions once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from compiler import pipeline
from compiler.dump import dump
from compiler.ir.array_spec import ArraySpec
from compiler.ir.guards import Guards
from compiler.ir.model import Model
from compiler.ir.symbols import Sizes
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.model import StandIn, assemble_model
from compiler.launch.program import Program
from compiler.passes.model.expand import example_arguments
from compiler.passes.model.region import Region
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.arrays import Array, Library
from compiler.runtime.build.background import is_cached
from compiler.runtime.build.threads import Loader
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import announce, start_awaited
from compiler.runtime.replay import Replay
from compiler.runtime.runner import Run
from compiler.runtime.variants import Variants


@dataclass(eq=False)
class Planned:
    """How a region and all its equals run: by a plan, or after a failure by a stand-in."""

    region: Region
    request: PlanRequest | None = None
    plan: Plan | None = None  # the latest that this process has made
    stand_in: StandIn | None = None


class ModelLinker:
    """Partitions a model, and then plans and links each variant that its calls need."""

    def __init__(
        self,
        model: Model,
        library: Library,
        guards: Guards,
        on_failure: Callable[[Region, Exception], StandIn],
        may_replay: bool,
    ) -> None:
        """Runs the passes that all variants share, while `guards` are recording.

        `on_failure` is given each region whose planning or build fails. It may raise.
        """
        self._library, self._guards, self._on_failure = library, guards, on_failure
        self._replay = functools.partial(
            Replay, library=library, takes_list=True, is_allowed=may_replay
        )
        self.partition = pipeline.partition_model(model)
        known: dict[Hashable, Planned] = {}
        regions = self.partition.regions
        self.planned = {each: known.setdefault(each.key(), Planned(each)) for each in regions}
        self.program: Program | None = None  # the latest that a call has waited for
        self.replay: Replay | None = None  # of that program
        self._distinct, fusions = list(known.values()), {}
        for planned in self._distinct:
            with self._standing_in(planned):
                fusions[planned] = pipeline.region_fusion(planned.region)

        target, tf32 = device_of(library).target, library.allows_tf32()
        self._varying: dict[Planned, PlanRequest] = {}  # the regions that each variant plans anew
        for planned, fusion in fusions.items():
            arguments = example_arguments(planned.region)
            planned.request = PlanRequest(fusion, arguments, target, {}, tf32, guards.conditions)
            self._varying |= {planned: planned.request} if planned.request.symbols else {}

    def runner(
        self,
        pattern: Pattern,
        arrays: Mapping[int, ArraySpec | None],
        is_read_after: Callable[[int, int], bool],
    ) -> Run:
        """The function for the calls that fit `pattern`. It takes one list, which it empties.

        `arrays` has the arguments that may share memory, with their layouts where those are known.
        `is_read_after` is as in `OverlapCheck`.
        """
        symbols, model = pattern.symbols, self.partition.model
        overlaps = OverlapCheck(arrays, model.updated, self._library, is_read_after)

        def build(sizes: Sizes, made: Sequence[Plan] | None) -> tuple[Sequence[Plan], Run]:
            with Loader(device_of(self._library)) as loader:
                plans = self._plan(sizes, made, loader)
                with self._guards.consulting():
                    assembled, final = self._built(plans, loader, symbols)
                replay = self._replay(final, loader=loader, symbols=symbols)
            if made is None:
                self.program, self.replay = final, replay
            return [*plans.values()], self._checking(overlaps, replay.run, assembled, symbols)

        if not symbols:
            return build({}, None)[1]
        variants = Variants(symbols, [*self._varying.values()], build, self._library)
        read = pattern.reader()
        return variants.runner(lambda given: read(given[0]))

    def _plan(
        self, sizes: Sizes, made: Sequence[Plan] | None, loader: Loader
    ) -> dict[Planned, Plan]:
        """The regions' plans for these sizes. It also starts to build their kernels.

        `made` has the plans of those whose sizes vary, if another process has made them.
        """
        plans = dict(zip(self._varying, made or (), strict=False))
        for planned in (each for each in self._distinct if each not in plans):
            if planned.request and (planned.plan is None or planned in self._varying):
                with self._standing_in(planned):
                    planned.plan = planned.request.plan(sizes, is_cached)
                    # A kernel that may overwrite an input waits, since planning the whole model's
                    # memory may still change it.
                    loader.start(k for k in planned.plan.assembled.kernels if not k.may_overwrite)
            plans |= {planned: planned.plan} if planned.plan else {}
        for planned in self.planned.values():
            if request := planned.request:
                call = Call(self._library, tuple(request.arguments), request.allows_tf32, uses=1)
                announce(request.fusion, call, plans[planned].guards.typical)
        for plan in plans.values():
            start_awaited(plan)
        return plans

    def _built(
        self, plans: Mapping[Planned, Plan], loader: Loader, symbols: Sequence[str]
    ) -> tuple[Program, Program]:
        """The model's launch program before and after memory planning, with its kernels loaded.

        If some fail to build, it is written again with stand-ins for their regions.
        """
        programs: dict[Region, Program | StandIn] = {
            region: each.stand_in or plans[each].assembled for region, each in self.planned.items()
        }
        assembled = assemble_model(self.partition, programs, symbols)
        final = dump("plan the model's memory", plan_memory(assembled, frees_inputs=True))
        owners = {k.fusion: p for p, own in plans.items() if p.plan for k in own.assembled.kernels}
        for step in (lambda kernel: loader.start([kernel]), loader.load):
            for kernel in dict.fromkeys(final.kernels):
                if (owner := owners[kernel.fusion]).stand_in is None:
                    with self._standing_in(owner):
                        step(kernel)
        if any(owner.stand_in for owner in owners.values()):
            return self._built(plans, loader, symbols)
        return assembled, final

    @contextmanager
    def _standing_in(self, planned: Planned) -> Iterator[None]:
        """Gives a region a stand-in if its planning or build fails within this block."""
        try:
            yield
        except Exception as error:  # a fault of ours too, which should not stop a user's model
            planned.stand_in = self._on_failure(planned.region, error)
            planned.request, planned.plan = None, None

    def _checking(
        self, overlaps: OverlapCheck, run: Run, program: Program, symbols: Sequence[str]
    ) -> Run:
        """Wraps `run` to copy the inputs that overlap one which the model writes to.

        A tracer handles overlap in the call that it traces, but not in later ones.
        """

        @functools.cache
        def copying(places: frozenset[int]) -> Run:
            with_copies = plan_memory(with_copied_inputs(program, places), frees_inputs=True)
            return self._replay(with_copies, symbols=symbols).run

        def checked(*given: Array) -> Array:
            return (copying(places) if (places := overlaps(given[-1])) else run)(*given)

        return checked if overlaps.is_needed else run
