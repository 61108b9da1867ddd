"""One of AOTAutograd's graphs as a function, which is compiled for each set of sizes it meets."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Mapping, Sequence

from torch import fx

from compiler.dump import dump
from compiler.frontend.torch_backend import layouts, reading, regions, rewrites, summaries, symbols
from compiler.frontend.torch_backend.building import Planned, RegionPlanner
from compiler.frontend.torch_backend.program import Call, Program
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.steps import assemble
from compiler.launch import program as launch
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.build.threads import Loader
from compiler.runtime.guards import graph_guard
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.plan_cache import Linked, PlanCache, with_hooks
from compiler.runtime.runner import Run, link

# Once an inference graph has this many plans, any size that few ops depend on is left open. Those
# ops stay PyTorch's, and one plan serves all values of that size.
_FEW_SIZES = 3
_MOST_SIZES = 1024  # beyond this, the oldest plan is dropped


class CompiledGraph:
    """A callable for one graph, with a plan for each signature of its arguments.

    `role` is "inference", "forward" or "backward". `visible` counts the outputs that reach the
    user, unless all do.
    """

    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, strict: bool):
        self._module, self._role, self._visible, self._strict = module, role, visible, strict
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True
        self._fixed = symbols.fixed_places(module)
        self._planner: RegionPlanner | None = None
        self._plans = PlanCache(self._signature, self._compile, _MOST_SIZES)
        self._lock = threading.Lock()
        self._record = summaries.Record(role, module)

    def __call__(self, arguments: list[object]) -> list[object]:
        guard, run = self._plans.latest
        if not guard(arguments):
            with self._lock:
                run = self._plans.find(arguments)
        outputs: list[object] = run(arguments)
        return outputs

    def _signature(self, arguments: Sequence[Array]) -> Hashable:
        fixed = (arguments[place] for place in sorted(self._fixed))
        return (*(each if isinstance(each, int) else PyTorch.signature(each) for each in fixed),)

    def _compile(self, arguments: Sequence[object]) -> Linked:
        if len(self._plans) == _FEW_SIZES and self._role == "inference":
            self._fixed = symbols.fixed_places(self._module, symbols.minor_symbols(self._module))
        program = reading.read(self._module, arguments, self._fixed, self._visible)
        rewrites.rewrite(program)
        layouts.arrange(program)
        steps = regions.cut(program)
        planner = self._planner = self._planner or RegionPlanner(program.device, self._strict)
        with Loader(device_of(planner.library)) as loader:
            planned = planner.plan([each for each in steps if isinstance(each, Region)], loader)
            assembled, final = _built(program, steps, planned, planner, loader)
            run = link(final, planner.library, loader=loader, takes_list=True)
        self._record.update(steps, planned, final)
        arrays = [place for place, each in enumerate(arguments) if symbols.is_plain(each)]
        run = _checking_overlap(run, assembled, arrays, planner.library)
        # We need a guard of our own, since Dynamo checks neither addresses nor what a forward pass
        # saved.
        return Linked(with_hooks(run), graph_guard(arguments, sorted(self._fixed), PyTorch(None)))


def _built(
    program: Program,
    steps: Sequence[Region | Call],
    planned: Mapping[Region, Planned],
    planner: RegionPlanner,
    loader: Loader,
) -> tuple[launch.Program, launch.Program]:
    """The graph's launch program before and after memory planning, with its kernels loaded.

    If some fail to build, it is written again with PyTorch's calls for their regions.
    """
    assembled = assemble(program, steps, planned)
    final = dump("plan the graph's memory", plan_memory(assembled, frees_inputs=True))
    owners = {k.fusion: p for p in planned.values() if p.plan for k in p.plan.assembled.kernels}
    for step in (lambda kernel: loader.start([kernel]), loader.load):
        for kernel in dict.fromkeys(final.kernels):
            if (owner := owners[kernel.fusion]).failure is None:
                with planner.standing_in(owner):
                    step(kernel)
    if any(owner.failure for owner in owners.values()):
        return _built(program, steps, planned, planner, loader)
    return assembled, final


def _checking_overlap(
    run: Run, program: launch.Program, arrays: list[int], library: PyTorch
) -> Run:
    """Wraps `run` to copy the inputs that overlap one which the graph writes to.

    AOTAutograd handles overlap in the call that it traces, but not in later ones.
    """
    overlaps = OverlapCheck(program, arrays, library, must_be_apart=lambda other, written: False)

    @functools.cache
    def copying(places: frozenset[int]) -> Run:
        with_copies = plan_memory(with_copied_inputs(program, places), frees_inputs=True)
        return link(with_copies, library, takes_list=True)

    def checked(arguments: list[object]) -> Array:
        return (copying(places) if (places := overlaps(arguments)) else run)(arguments)

    return checked if overlaps.is_needed else run
