"""The time of each kernel in a step on a GPU, from PyTorch's profiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.kernel import Kernel
from compiler.launch.costs import bytes_of
from compiler.launch.program import Launch, Program


@dataclass(frozen=True)
class KernelTime:
    name: str
    microseconds: float
    megabytes: float | None = None  # of its operands and results, if it is ours and has no matmul


def profile(step: Callable[[], object]) -> list[KernelTime]:
    """Runs a step, and returns its kernels in order.

    A dependent launch starts while the kernel before it runs, so a time counts from that one's end.
    """
    import torch
    from torch.profiler import ProfilerActivity

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = (each for each in profiler.events() if each.device_type.name == "CUDA")
    kernels, last_end = [], 0.0
    for event in sorted(events, key=lambda each: each.time_range.end):
        start, end = event.time_range.start, event.time_range.end
        kernels.append(KernelTime(event.name, end - max(start, last_end)))
        last_end = end
    return kernels


def with_bytes(kernels: Sequence[KernelTime], programs: Sequence[Program]) -> list[KernelTime]:
    """Gives the bytes to those of a profile's kernels that these programs generated."""
    steps = (step for program in programs for step in program.steps if isinstance(step, Launch))
    launches = [(step.kernel, step) for step in steps if isinstance(step.kernel, Kernel)]
    found = []
    for timed in kernels:
        if launches and launches[0][0].name == timed.name:
            kernel, launch = launches.pop(0)
            specs = (each.spec for each in {*launch.inputs, *launch.outputs} if each.spec)
            megabytes = None if kernel.multiplier else sum(bytes_of(s, {}) for s in specs) / 1e6
            found.append(replace(timed, megabytes=megabytes))
        else:
            found.append(timed)
    return found
