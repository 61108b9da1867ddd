"""`autotune build`: builds CUTLASS kernels ahead of time, which needs no GPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field

from autotune import display
from autotune.errors import UsageError
from autotune.workloads.matmuls import LAYOUTS
from autotune.workloads.workload import Workload
from compiler.heuristics.choose import choose, mainloop_of
from compiler.heuristics.problem import H100, Target
from compiler.heuristics.registry import candidates
from compiler.heuristics.schedulers.matmul import support
from compiler.heuristics.schedulers.matmul.cutlass_costs import TUNER_TILES
from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.recipes import gemm_recipe, mainloop_recipe
from compiler.runtime.build.threads import BuildPool, core_count
from compiler.runtime.cuda import cuda_device
from compiler.runtime.driver import why_no_gpu


@dataclass
class Report:
    """The mainloops by what became of them, and the number of epilogues that were linked."""

    built: list[str] = field(default_factory=list)
    already_built: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)  # within the time limit
    linked: int = 0


def target_for(arch: str | None) -> Target:
    """The target to build for: this machine's GPU if it is of that `arch`, and else an H100."""
    own = None if why_no_gpu() else cuda_device(0).target
    wanted = arch or (own or H100).arch
    if wanted != H100.arch:
        raise UsageError(f"CUTLASS kernels are built only for --arch {H100.arch}, and not {wanted}")
    return own if own and own.arch == wanted else H100


def needed(workloads: Sequence[Workload], target: Target) -> tuple[list[Mainloop], list[Gemm]]:
    """The mainloops to build for some workloads, and the kernels that their calls would run.

    Those kernels' mainloops come first, and then the others that the tuner would try. With no
    workloads, the mainloops are the tuner's tiles for the usual dtypes and layouts.
    """
    if not workloads:
        kinds = [
            (each, layout) for each in (DataType.BFloat16, DataType.Half) for layout in LAYOUTS
        ]
        kinds.append((DataType.Float, "TN"))
        return [Mainloop(*kind, tile) for kind in kinds for tile in TUNER_TILES], []
    problems = [job.problem for workload in workloads for job in workload.jobs(target)]
    problems = [problem for problem in problems if support.why_no_kernel(problem) is None]
    chosen = [choose(problem, None, lambda _: True).program for problem in problems]
    gemms = [kernel for each in chosen for kernel in each.kernels if isinstance(kernel, Gemm)]
    tried = (mainloop_of(problem, point) for problem in problems for point in candidates(problem))
    return list(dict.fromkeys([*(each.mainloop for each in gemms), *filter(None, tried)])), gemms


def build(
    workloads: Sequence[Workload], target: Target, jobs: int | None, deadline: float
) -> Report:
    """Builds the missing mainloops in parallel, until `deadline`, and links their epilogues."""
    (wanted, gemms), report = needed(workloads, target), Report()
    recipes = {mainloop: mainloop_recipe(mainloop) for mainloop in wanted}
    missing = [mainloop for mainloop in wanted if not recipes[mainloop].cached()]
    report.already_built = [str(mainloop) for mainloop in wanted if mainloop not in missing]
    jobs = jobs or core_count()
    if missing:
        display.say(f"building {len(missing)} mainloops, {jobs} at a time, in about 20 s each")
    builders = BuildPool(jobs)

    def build_in_time(mainloop: Mainloop) -> bool:
        return time.monotonic() < deadline and bool(recipes[mainloop].fetch())

    try:
        builds = {builders.submit(build_in_time, mainloop): mainloop for mainloop in missing}
        for each in as_completed(builds):
            if each.result():
                report.built.append(str(builds[each]))
                display.say(f"[{len(report.built)}/{len(missing)}] {builds[each]}")
            else:
                report.not_reached.append(str(builds[each]))
        links = [gemm_recipe(gemm) for gemm in gemms if recipes[gemm.mainloop].cached()]
        report.linked = len(set(builders.map(Recipe.fetch, links)))
    finally:
        builders.abandon()
    return report
