"""Runs and measures one model under one `torch.compile` backend.

Each contender lives in a process of its own, so that its first call is cold.
"""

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
    """The peak memory and the numerical error of one step."""

    megabytes: float | None  # peak GPU memory, weights included; None on the CPU
    error: float  # the relative L2 distance of its logits or gradients from eager's


class Contender:
    """A model that can take a step either eagerly or compiled by one backend."""

    def __init__(self, model: Model, backend: str, on_gpu: bool) -> None:
        import torch

        self._torch, self._backend, self._on_gpu = torch, backend, on_gpu
        self._instance = model.make("cuda" if on_gpu else "cpu", is_small=not on_gpu)
        self._compiled: Module = None
        self._steps = {True: 1, False: 1}

    def start(self) -> str:
        """Runs one eager step, and returns PyTorch's version.

        The step loads cuBLAS and cuDNN, which should not count as any compiler's time.
        """
        self._step(eager=True)
        self._release()
        return f"torch {self._torch.__version__}"

    def first_call_seconds(self) -> float:
        start = time.perf_counter()
        self._compiled = compiled_by(self._backend, self._instance.module)
        self._step(eager=False)
        seconds = time.perf_counter() - start
        self._release()
        return seconds

    def footprint(self, eager: bool) -> Footprint:
        """Measures a warm step's memory and error, and sets how many steps make a sample."""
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
        error = distance(results, expected)
        del results, expected
        self._release()
        return Footprint(megabytes, error)

    def fused_share(self) -> float:
        from compiler.frontend.torch_backend import summary

        return summary().fused_share

    def step_milliseconds(self, eager: bool) -> float:
        """Takes one sample of a step's time.

        It is wall-clock time, since a step may be bound by the CPU. The GPU is idle at both ends.
        """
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
        """Frees the gradients and PyTorch's cached memory, since other processes share the GPU."""
        self._instance.module.zero_grad()
        if self._on_gpu:
            self._torch.cuda.empty_cache()


def compiled_by(backend: str, module: Module) -> Module:
    """`torch.compile` of a module or its forward. A fusion that fails to build is an error."""
    import torch

    options = None
    if backend != "inductor":
        import compiler.frontend.torch_backend  # noqa: F401 (a bare checkout has no entry point)

        options = {"strict": True}
    return torch.compile(module, backend=backend, options=options)


def distance(results: list[Array], expected: list[Array]) -> float:
    """The relative L2 distance of all the results together from the expected ones."""
    misses = (a.float() - b.float() for a, b in zip(results, expected, strict=True))
    return _length(misses) / _length(expected)


def _length(tensors: Array) -> float:
    """The L2 norm of all the tensors together."""
    return math.hypot(*(float(each.float().norm()) for each in tensors))
