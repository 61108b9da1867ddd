"""One of AOTAutograd's graphs as a function, which is compiled when it is first called."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import fx

from compiler.dump import dump
from compiler.frontend.torch_backend import layouts, reading, regions, rewrites, summaries, symbols
from compiler.frontend.torch_backend.building import Planned, RegionPlanner
from compiler.frontend.torch_backend.program import Call, Program
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.steps import assemble
from compiler.ir.guards import Guards
from compiler.ir.symbols import Sizes
from compiler.launch import program as launch
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.pipeline import Plan
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.build.threads import Loader
from compiler.runtime.guards import graph_guard
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import Linked, PlanCache, Signature, with_hooks
from compiler.runtime.runner import Run, link
from compiler.runtime.variants import Variants

# A graph is cut into regions only once, and as if each symbol were at least this. A poor cut costs
# most at large sizes.
_LARGE = 512


class CompiledGraph:
    """A callable for one graph, whose plan serves all the values of Dynamo's symbols.

    `role` is "inference", "forward" or "backward". `visible` counts the outputs that reach the
    user, unless all do.
    """

    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, strict: bool):
        self._module, self._role, self._visible, self._strict = module, role, visible, strict
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True
        self._places = symbols.sizing_places(module)
        self._plans = PlanCache(self._signature, self._compile)
        self._lock = threading.Lock()
        self._record = summaries.Record(role, module)

    def __call__(self, arguments: list[object]) -> list[object]:
        guard, run = self._plans.latest
        if not guard(arguments):
            with self._lock:
                run = self._plans.find(arguments)
        outputs: list[object] = run(arguments)
        return outputs

    def _signature(self, arguments: Sequence[Array]) -> Signature:
        sizing = (arguments[place] for place in self._places)
        return (*(each if isinstance(each, int) else PyTorch.signature(each) for each in sizing),)

    def _compile(self, arguments: Sequence[object]) -> Linked:
        bindings = reading.bindings_for(self._module, arguments, self._places)
        with Guards(bindings.sizes).recording() as guards:
            guards.typical = {name: max(value, _LARGE) for name, value in bindings.sizes.items()}
            program = reading.read(self._module, arguments, self._places, bindings, self._visible)
            rewrites.rewrite(program)
            layouts.arrange(program)
            steps = regions.cut(program)
            found = [each for each in steps if isinstance(each, Region)]
            planner = RegionPlanner(found, program.device, guards, self._strict)
        pattern, library = _pattern(program, planner.library, guards), planner.library
        arrays = [place for place, each in enumerate(arguments) if symbols.is_plain(each)]

        def build(sizes: Sizes, made: Sequence[Plan] | None) -> tuple[Sequence[Plan], Run]:
            with Loader(device_of(library)) as loader:
                plans = planner.plan(sizes, made, loader)
                with guards.consulting():
                    assembled, final = _built(
                        program, steps, planner, plans, loader, pattern.symbols
                    )
                run = link(final, library, loader=loader, symbols=pattern.symbols, takes_list=True)
            if made is None:
                self._record.update(steps, planner.planned, final)
            return [*plans.values()], _checking_overlap(run, assembled, arrays, pattern)

        if pattern.symbols:
            variants = Variants(pattern.symbols, [*planner.varying.values()], build, library)
            read = pattern.reader()
            run = variants.runner(lambda given: read(given[0]))
        else:
            _, run = build({}, None)
        # We need a guard of our own, since Dynamo checks neither addresses nor what a forward pass
        # saved.
        fits = pattern.test(list(pattern.arrays)) if pattern.symbols else None
        return Linked(with_hooks(run), graph_guard(arguments, self._places, pattern), fits=fits)


def _pattern(program: Program, library: PyTorch, guards: Guards) -> Pattern:
    tensors = ((place, var) for place, var in enumerate(program.inputs) if var.eager)
    arrays = {place: replace(var.geometry, strides=var.strides) for place, var in tensors}
    return Pattern(library, arrays, program.numbers, guards.conditions)


def _built(
    program: Program,
    steps: Sequence[Region | Call],
    planner: RegionPlanner,
    plans: Mapping[Planned, Plan],
    loader: Loader,
    names: Sequence[str],
) -> tuple[launch.Program, launch.Program]:
    """The graph's launch program before and after memory planning, with its kernels loaded.

    If some fail to build, it is written again with PyTorch's calls for their regions.
    """
    assembled = assemble(program, steps, planner.planned, plans, names)
    final = dump("plan the graph's memory", plan_memory(assembled, frees_inputs=True))
    owners = {k.fusion: p for p, own in plans.items() if p.plan for k in own.assembled.kernels}
    for step in (lambda kernel: loader.start([kernel]), loader.load):
        for kernel in dict.fromkeys(final.kernels):
            if (owner := owners[kernel.fusion]).failure is None:
                with planner.standing_in(owner):
                    step(kernel)
    if any(owner.failure for owner in owners.values()):
        return _built(program, steps, planner, plans, loader, names)
    return assembled, final


def _checking_overlap(
    run: Run, program: launch.Program, arrays: list[int], pattern: Pattern
) -> Run:
    """Wraps `run` to copy the inputs that overlap one which the graph writes to.

    AOTAutograd handles overlap in the call that it traces, but not in later ones.
    """
    specs, library = {place: program.inputs[place].spec for place in arrays}, pattern.library
    overlaps = OverlapCheck(specs, program.updated, library, lambda other, written: False)

    @functools.cache
    def copying(places: frozenset[int]) -> Run:
        with_copies = plan_memory(with_copied_inputs(program, places), frees_inputs=True)
        return link(with_copies, library, symbols=pattern.symbols, takes_list=True)

    def checked(*given: Array) -> Array:
        return (copying(places) if (places := overlaps(given[-1])) else run)(*given)

    return checked if overlaps.is_needed else run
