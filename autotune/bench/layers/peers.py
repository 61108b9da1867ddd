"""The peers of some subjects: a block's bare matmuls, Liger-Kernel, and each of SDPA's kernels."""

from __future__ import annotations

import copy
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autotune.measure.timing import Timer
from autotune.workloads.layers import Subject
from compiler.runtime.arrays import Array

_LIGER_STEPS = 4  # in a sample
SDPA_KERNELS = ("cudnn", "flash", "efficient")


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


def by_sdpa_kernel(
    step: Callable[..., object], arguments: Sequence[Array]
) -> Iterator[tuple[str, Callable[..., object]]]:
    """Yields each of SDPA's kernels that can run an eager step, with the step under it."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    for name in SDPA_KERNELS:
        backend = getattr(SDPBackend, f"{name.upper()}_ATTENTION")

        def restricted(*given: Array, backend: object = backend) -> object:
            with sdpa_kernel(backend):
                return step(*given)

        try:
            with warnings.catch_warnings(action="ignore"):  # of why the kernel declines
                restricted(*arguments)
        except RuntimeError as error:
            if not str(error).startswith(("No available kernel", "No viable backend")):
                raise
        else:
            yield name, restricted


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
