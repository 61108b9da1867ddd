"""Runs and measures one model under one `torch.compile` backend.

Each contender lives in a process of its own, so that its first call is cold.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from autotune.bench.backends import compiled_by, skipped_cuda_graphs
from autotune.bench.memory import PeakMemory, peak_memory
from autotune.errors import errors_as_text
from autotune.workloads.models import Model, Module
from compiler.runtime.arrays import Array

_SAMPLE_SECONDS = 0.06
_MOST_STEPS = 60  # in a sample, which must not fill a decoder's cache
_WARM_STEPS = 20  # enough for either compiler to record its CUDA graphs and settle on them


@dataclass(frozen=True)
class Footprint:
    """The peak memory and the numerical error of a warm step."""

    memory: PeakMemory
    error: float  # the relative L2 distance of its logits or gradients from eager's
    skipped_cuda_graphs: int  # by Inductor


class Contender:
    """A model that takes its steps under one of the backends of `backends.py`."""

    def __init__(self, model: Model, backend: str, on_gpu: bool) -> None:
        """Takes a step of the model's small form, which loads its modules, cuBLAS and cuDNN.

        That is slow, but needs so little memory that all contenders can do it at once.
        """
        import torch

        self._torch, self._model, self._backend, self._on_gpu = torch, model, backend, on_gpu
        self._instance = model.make("cuda" if on_gpu else "cpu", is_small=True)
        self._compiled: Module = None
        self._steps = 1
        self._step(self._instance.module)

    @errors_as_text()
    def start(self) -> str:
        """Builds the model and runs one eager step, and returns PyTorch's version.

        The step loads the libraries' kernels, which should not count as any compiler's time.
        """
        if self._on_gpu:
            self._instance = self._model.make("cuda")
            self._step(self._instance.module)
        self._release()
        return f"torch {self._torch.__version__}"

    @errors_as_text()
    def first_call_seconds(self) -> float:
        start = time.perf_counter()
        self._compiled = compiled_by(self._backend, self._instance.module)
        if self._compiled is not self._instance.module:  # eager's first call was in `start`
            self._step(self._compiled)
        seconds = time.perf_counter() - start
        self._release()
        return seconds

    @errors_as_text()
    def footprint(self) -> Footprint:
        """Measures the memory and the error of a step, once any CUDA graphs have been recorded."""
        self.warm_up()
        self._instance.module.zero_grad()
        memory = peak_memory(lambda: self._step(self._compiled)) if self._on_gpu else PeakMemory()
        error = distance(self._step(self._compiled), self._step(self._instance.module))
        self._release()
        return Footprint(memory, error, skipped_cuda_graphs())

    @errors_as_text()
    def warm_up(self) -> None:
        """Takes steps until their time has settled, and sets how many of them make a sample."""
        for _ in range(_WARM_STEPS):
            start = time.perf_counter()
            self._step(self._compiled)
        self._steps = min(math.ceil(_SAMPLE_SECONDS / (time.perf_counter() - start)), _MOST_STEPS)

    @errors_as_text()
    def fused_share(self) -> float:
        from compiler.frontend.torch_backend import summary

        return summary().fused_share

    @errors_as_text()
    def step_milliseconds(self) -> float:
        """Takes one sample of a step's time.

        It is wall-clock time, since a step may be bound by the CPU. The GPU is idle at both ends.
        """
        self._step(self._compiled)
        start = time.perf_counter()
        for _ in range(self._steps):
            self._instance.step(self._compiled)
        self._wait()
        return (time.perf_counter() - start) * 1e3 / self._steps

    def _step(self, module: Module) -> list[Array]:
        self._instance.rewind()
        results = self._instance.step(module)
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


def distance(results: list[Array], expected: list[Array]) -> float:
    """The L2 distance of all the results together from the expected ones.

    It is relative to those, unless they are all zero.
    """
    misses = (a.float() - b.float() for a, b in zip(results, expected, strict=True))
    return _length(misses) / (_length(expected) or 1.0)


def _length(tensors: Array) -> float:
    """The L2 norm of all the tensors together."""
    return math.hypot(*(float(each.float().norm()) for each in tensors))
