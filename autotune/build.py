"""`autotune build`: fills the kernel cache ahead of time.

CUTLASS's kernels need no GPU, and are built here. All else that a script needs is left in the cache
by the script itself. If it had to do without a mainloop, it runs again once that is built, since
its plans, and so its other kernels, then change.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from autotune import display
from autotune.errors import UsageError
from autotune.waiting import as_finished
from autotune.workloads.matmuls import LAYOUTS
from autotune.workloads.workload import Workload
from compiler.codegen.matmul.operands import Grouped
from compiler.heuristics.choose import choose, mainloop_of
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import H100, Target
from compiler.heuristics.registry import candidates
from compiler.heuristics.schedulers.convolution.costs import TILES as IM2COL_TILES
from compiler.heuristics.schedulers.matmul.cutlass_tiles import PLAIN, tiles_for
from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import IM2COL, Mainloop
from compiler.matmul_cutlass.tiles import Summing
from compiler.runtime.arguments import device_of
from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.recipes import gemm_recipe, mainloop_recipe
from compiler.runtime.build.threads import BuildPool, core_count
from compiler.runtime.cuda import cuda_device
from compiler.runtime.driver import why_no_gpu
from compiler.runtime.replay.copies import copy_recipe

# Finds the workloads, by running any scripts, and adds the mainloops that those await to a list.
Find: TypeAlias = Callable[[list[Mainloop]], Sequence[Workload]]


@dataclass
class Report:
    """The mainloops by what became of them, and the number of epilogues that were linked."""

    built: list[str] = field(default_factory=list)
    already_built: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)  # within the time limit
    linked: int = 0
    script_runs: int = 0  # how often any scripts ran, to leave their other kernels in the cache


def build(find: Find, arch: str | None, jobs: int | None, deadline: float) -> Report:
    """Builds all that some workloads need, until `deadline`."""
    target, report = _cutlass_target(arch), Report()
    awaited: list[Mainloop] = []
    while True:
        known = set(awaited)
        workloads = find(awaited)
        libraries = {each.library for each in workloads if each.library is not None}
        report.script_runs += bool(libraries)
        if target is not None:
            _build_cutlass(workloads, awaited, target, jobs, deadline, report)
        elif not libraries:
            raise _only_for_hopper(cuda_device(0).target.arch)
        if report.not_reached or set(awaited) <= known:
            break
        display.say("running it again, now that its mainloops are built")
    for library in libraries:
        # Only a replay whose arrays keep moving builds this, and they may move in another run.
        if own_arch := device_of(library).target.arch:
            copy_recipe(own_arch).fetch()
    if libraries and all(each.gpu is None for each in libraries):
        display.say("it ran on the CPU, so a GPU still has to build all but its CUTLASS kernels")
    return report


def _cutlass_target(arch: str | None) -> Target | None:
    """What to build CUTLASS for: this machine's GPU if that is a Hopper, and else an H100.

    It is None on a machine with another kind of GPU, unless `arch` asks for Hopper.
    """
    if arch not in (None, H100.arch):
        raise _only_for_hopper(arch)
    own = None if why_no_gpu() else cuda_device(0).target
    if own and own.arch == H100.arch:
        return own
    return H100 if arch or not own else None


def _only_for_hopper(arch: str | None) -> UsageError:
    return UsageError(f"CUTLASS kernels are built only for --arch {H100.arch}, and not {arch}")


def needed(workloads: Sequence[Workload], target: Target) -> tuple[list[Mainloop], list[Gemm]]:
    """The mainloops to build for some workloads, and the kernels that their calls would run.

    Those kernels' mainloops come first, and then the others that the tuner would try. With no
    workloads, the mainloops are those for the usual dtypes and layouts.
    """
    if not workloads:
        kinds = [
            (each, layout) for each in (DataType.BFloat16, DataType.Half) for layout in LAYOUTS
        ]
        kinds.append((DataType.Float, "TN"))
        matmuls = [Mainloop(*kind, tile) for kind in kinds for tile in PLAIN.tuned]
        dtypes = dict.fromkeys(dtype for dtype, _ in kinds)
        convolutions = [Mainloop(each, IM2COL, t) for each in dtypes for t in IM2COL_TILES]
        return [*matmuls, *convolutions, *_for_float8(), *_for_experts()], []
    problems = [job.problem for workload in workloads for job in workload.jobs(target)]
    rules = SchedulerRules(target)
    problems = [each for each in problems if rules.why_no_matmul_kernel(each.as_written) is None]
    chosen = [choose(problem, None, lambda _: True).program for problem in problems]
    gemms = [kernel for each in chosen for kernel in each.kernels if isinstance(kernel, Gemm)]
    tried = (mainloop_of(problem, point) for problem in problems for point in candidates(problem))
    return list(dict.fromkeys([*(each.mainloop for each in gemms), *filter(None, tried)])), gemms


def _for_float8() -> Iterator[Mainloop]:
    """The rule's tiles for two operands of float8_e4m3fn, with each way to sum them."""
    for summing in (Summing.ON_TENSOR_CORES, Summing.PROMOTED, Summing.BY_BLOCKS):
        for tile in tiles_for(Grouped.NONE, bool(summing)).by_rule:
            yield Mainloop(DataType.Float8_e4m3fn, "TN", tile, summing=summing)


def _for_experts() -> Iterator[Mainloop]:
    """The rule's tiles for a layer of experts in bfloat16, and for its gradients."""
    kinds = (Grouped.ROWS, "TN", 0), (Grouped.ROWS, "TT", 0), (Grouped.DEPTH, "NT", 1)
    for grouped, layout, tokens in kinds:
        for tile in tiles_for(grouped, False).by_rule:
            for gathered in (None, tokens)[: 1 + tile.suits_gathering(tokens)]:
                yield Mainloop(DataType.BFloat16, layout, tile, grouped=grouped, gathered=gathered)


def _build_cutlass(
    workloads: Sequence[Workload],
    awaited: Sequence[Mainloop],
    target: Target,
    jobs: int | None,
    deadline: float,
    report: Report,
) -> None:
    """Builds the missing mainloops in parallel, until `deadline`, and links their epilogues."""
    wanted, gemms = needed(workloads, target)
    recipes = {mainloop: mainloop_recipe(mainloop) for mainloop in (*awaited, *wanted)}
    missing = [mainloop for mainloop, recipe in recipes.items() if not recipe.cached()]
    present = (str(mainloop) for mainloop in recipes if mainloop not in missing)
    report.already_built = [each for each in present if each not in report.built]
    jobs = jobs or core_count()
    if missing:
        display.say(f"building {len(missing)} mainloops, {jobs} at a time, in about 20 s each")
    builders = BuildPool(jobs)

    def build_in_time(mainloop: Mainloop) -> bool:
        return time.monotonic() < deadline and bool(recipes[mainloop].fetch())

    try:
        builds = {builders.submit(build_in_time, mainloop): mainloop for mainloop in missing}
        for number, each in enumerate(as_finished(builds), start=1):
            if each.result():
                report.built.append(str(builds[each]))
                display.say(f"[{number}/{len(missing)}] {builds[each]}")
            else:
                report.not_reached.append(str(builds[each]))
        links = [gemm_recipe(gemm) for gemm in gemms if recipes[gemm.mainloop].cached()]
        report.linked = len(set(builders.map(Recipe.fetch, links)))
    finally:
        builders.abandon()
