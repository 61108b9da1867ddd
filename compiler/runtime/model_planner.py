"""Plans the variants of a whole model, with one plan for all its equal regions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from compiler import pipeline
from compiler.codegen.kernel import Kernel
from compiler.dump import dump
from compiler.heuristics.choose import IsBuilt
from compiler.ir.guards import Guards
from compiler.ir.model import Model
from compiler.ir.symbols import Sizes
from compiler.ir.tf32 import Tf32
from compiler.launch.memory import plan_memory
from compiler.launch.model import StandIn, assemble_model
from compiler.launch.program import Program
from compiler.passes.model.expand import example_arguments
from compiler.passes.model.region import Region
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.arrays import Library
from compiler.runtime.blueprints import Blueprint, Scope, scope_of
from compiler.runtime.build import background
from compiler.runtime.build.threads import Loader
from compiler.runtime.originals import Original
from compiler.runtime.plan_cache import OBSERVERS, announce
from compiler.runtime.variants import Made


@dataclass(eq=False)
class Planned:
    """How a region and all its equals run: by a plan, or after a failure by a stand-in."""

    region: Region
    request: PlanRequest | None = None
    plan: Plan | None = None  # the latest
    stand_in: StandIn | None = None


class ModelPlanner:
    """Partitions a model, and then makes the launch program of each variant that is asked for.

    The layouts of what a model returns or saves are settled with its partition. So any variant of a
    forward pass suits any variant of its backward pass.
    """

    def __init__(
        self,
        model: Model,
        library: Library,
        allows_tf32: Tf32,
        guards: Guards,
        on_failure: Callable[[Region, Exception], StandIn],
        original_of: Callable[[Region, Sizes], Callable[..., object] | None] = lambda *_: None,
    ) -> None:
        """Runs the passes that all variants share, while `guards` are recording.

        `on_failure` is given each region whose planning or build fails. It may raise.
        `original_of` gives a region as a function of the array library's own calls, if it can.
        """
        self._library, self._guards, self._on_failure = library, guards, on_failure
        self._original_of = original_of
        self.partition = pipeline.partition_model(model, allows_tf32)
        known: dict[Hashable, Planned] = {}
        regions = self.partition.regions
        self.planned = {each: known.setdefault(each.key(), Planned(each)) for each in regions}
        self._distinct, fusions = list(known.values()), {}
        self._scope: Scope | None = None  # of the latest variant, whose plans those have
        for planned in self._distinct:
            with self._standing_in(planned):
                fusions[planned] = pipeline.region_fusion(planned.region)

        target, assumed = device_of(library).target, guards.conditions
        for planned, fusion in fusions.items():
            arguments = example_arguments(planned.region)
            planned.request = PlanRequest(fusion, arguments, target, {}, allows_tf32, assumed)

    def requests(self) -> list[PlanRequest]:
        """Those of the regions whose plans may differ in another variant, or that have none."""
        return [
            each.request
            for each in self._distinct
            if each.request and (each.plan is None or each.request.symbols or each.plan.unbuilt)
        ]

    def blueprint(self, sizes: Sizes, is_built: IsBuilt, made: Made) -> Blueprint:
        """The variant for these sizes, with its kernels built. `made` has any finished plans."""
        with Loader(device_of(self._library)) as loader:
            self._plan(sizes, is_built, made, lambda plan: loader.start(_settled_kernels(plan)))
            self._announce()
            plans = {each: each.plan for each in self._distinct if each.plan}
            background.wait_for(m for plan in plans.values() for m in plan.program.mainloops)
            with self._guards.consulting():
                assembled, final = self._built(plans, loader, list(sizes))
        self._scope = scope_of([each.plan for each in self.planned.values() if each.plan], sizes)
        has_failed = any(each.stand_in for each in self._distinct)
        return Blueprint(self._scope, final, assembled, has_failed)

    def plans_in(self, scope: Scope) -> list[Plan]:
        """A variant's plan for each region. Those of one that came from disk are made again."""
        if scope is not self._scope:
            self._plan(scope.example, lambda each: each not in scope.unbuilt, {}, lambda _: None)
            self._scope = scope
        return [each.plan for each in self.planned.values() if each.plan]

    def _plan(
        self, sizes: Sizes, is_built: IsBuilt, made: Made, on_plan: Callable[[Plan], None]
    ) -> None:
        """Gives each region its plan for these sizes, and shows `on_plan` each new one at once."""
        wanted = set(self.requests())
        for planned in self._distinct:
            if (request := planned.request) and request in wanted:
                with self._standing_in(planned):
                    planned.plan = made.get(request) or request.plan(sizes, is_built)
                    on_plan(planned.plan)

    def _announce(self) -> None:
        for planned in self.planned.values() if OBSERVERS else ():
            if (request := planned.request) and planned.plan:
                arguments, sizes = tuple(request.arguments), planned.plan.guards.typical
                function = self._original_of(planned.region, sizes)
                original = Original(function, arguments=arguments) if function else None
                call = Call(self._library, arguments, request.allows_tf32, 1, original=original)
                announce(request.fusion, call, sizes)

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


def _settled_kernels(plan: Plan) -> list[Kernel]:
    """The generated kernels of a plan that planning the whole model's memory cannot change."""
    return [k for k in plan.assembled.kernels if isinstance(k, Kernel) and not k.may_overwrite]
