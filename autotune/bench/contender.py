"""One model under one compiler. Each has a process of its own, so that its first call is cold."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from autotune.workloads.models import Model, Module
from compiler.runtime.arrays import Array

_SAMPLE_SECONDS = 0.06
_WARM_STEPS = 3


@dataclass(frozen=True)
class Footprint:
    megabytes: float | None  # the most that a step holds on a GPU, with the weights
    error: float  # the distance of its logits or gradients from eager's, over the size of those


class Contender:
    def __init__(self, model: Model, backend: str, on_gpu: bool) -> None:
        import torch

        self._torch, self._backend, self._on_gpu = torch, backend, on_gpu
        self._instance = model.make("cuda" if on_gpu else "cpu", is_small=not on_gpu)
        self._compiled: Module = None
        self._steps = {True: 1, False: 1}

    def start(self) -> str:
        """An eager step loads cuBLAS and cuDNN, which is no compiler's time."""
        self._step(eager=True)
        self._release()
        return f"torch {self._torch.__version__}"

    def first_call_seconds(self) -> float:
        start = time.perf_counter()
        options = None
        if self._backend != "inductor":
            import compiler.frontend.torch_backend  # noqa: F401 (a bare checkout has no entry point)

            options = {"strict": True}
        self._compiled = self._torch.compile(
            self._instance.module, backend=self._backend, options=options
        )
        self._step(eager=False)
        seconds = time.perf_counter() - start
        self._release()
        return seconds

    def footprint(self, eager: bool) -> Footprint:
        """It also settles how many steps make a sample."""
        for _ in range(_WARM_STEPS):
            start = time.perf_counter()
            self._step(eager)
        self._steps[eager] = math.ceil(_SAMPLE_SECONDS / (time.perf_counter() - start))
        megabytes = None
        if self._on_gpu:
            self._instance.module.zero_grad()
            self._torch.cuda.reset_peak_memory_stats()
        results = self._step(eager)
        if self._on_gpu:
            megabytes = self._torch.cuda.max_memory_allocated() / 1e6
        expected = self._step(eager=True)
        misses = (a.float() - b.float() for a, b in zip(results, expected, strict=True))
        error = _length(misses) / _length(expected)
        del results, expected
        self._release()
        return Footprint(megabytes, error)

    def fused_share(self) -> float:
        from compiler.frontend.torch_backend import summary

        return summary().fused_share

    def step_milliseconds(self, eager: bool) -> float:
        """By the clock, since a step may be bound by the CPU. The GPU is idle at either end."""
        instance = self._instance
        self._step(eager)
        module, start = instance.module if eager else self._compiled, time.perf_counter()
        for _ in range(self._steps[eager]):
            instance.step(module)
        self._wait()
        return (time.perf_counter() - start) * 1e3 / self._steps[eager]

    def _step(self, eager: bool) -> list[Array]:
        self._instance.rewind()
        results = self._instance.step(self._instance.module if eager else self._compiled)
        self._wait()
        return results

    def _wait(self) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()

    def _release(self) -> None:
        """Other processes share the GPU."""
        self._instance.module.zero_grad()
        if self._on_gpu:
            self._torch.cuda.empty_cache()


def _length(tensors: Array) -> float:
    return math.hypot(*(float(each.float().norm()) for each in tensors))
