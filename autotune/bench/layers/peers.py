"""What a transformer's block is timed beside: its bare matmuls, and Liger-Kernel."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from autotune.measure.timing import Timer
from autotune.workloads.layers import Subject
from compiler.runtime.arrays import Array

_LIGER_STEPS = 4  # in a sample


def matmuls_of(step: Callable[..., object], arguments: Sequence[Array]) -> Callable[[], None]:
    """A function that repeats the matmuls of an eager step, on the operands that those had."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    aten, calls = torch.ops.aten, list[Callable[[], object]]()

    class Recording(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
            if op in (aten.mm.default, aten.addmm.default, aten.bmm.default):
                calls.append(functools.partial(op, *(each.detach() for each in args)))
            return op(*args, **kwargs or {})

    def repeat() -> None:
        for call in calls:
            call()

    with Recording():
        step(*arguments)
    return repeat


def liger_timer(subject: Subject, arguments: Sequence[Array]) -> Timer:
    """Times Liger's step by the clock, since it waits for the GPU and so fits in no graph."""
    import torch

    assert subject.by_liger is not None
    module = copy.deepcopy(subject.module)
    module.forward = functools.partial(subject.by_liger, module)

    def sample() -> float:
        subject.step(module, *arguments)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_LIGER_STEPS):
            subject.step(module, *arguments)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / _LIGER_STEPS

    return sample
