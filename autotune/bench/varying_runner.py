"""Runs one varying job under one backend, in a process of its own, and times every step."""

from __future__ import annotations

import copy
import enum
import resource
import time
from pathlib import Path

from autotune.bench.backends import compiled_by, skipped_cuda_graphs
from autotune.bench.contender import distance
from autotune.bench.memory import PeakMemory, peak_memory
from autotune.bench.stalls import Step
from autotune.errors import errors_as_text
from autotune.workloads.varying import Shape, VaryingJob


class Attention(enum.StrEnum):
    """The kernels that PyTorch may choose for attention."""

    default = "default"
    no_cudnn = "no_cudnn"  # cuDNN plans each new length, which can drown a compiler's stalls


class VaryingRunner:
    """A job's model and batches, under one of the backends of `backends.py`."""

    def __init__(
        self, job: VaryingJob, backend: str, attention: Attention, on_gpu: bool, seed: int
    ) -> None:
        import torch
        import torch._dynamo.utils

        if attention is Attention.no_cudnn:
            torch.backends.cuda.enable_cudnn_sdp(False)
        self._torch, self._job, self._backend, self._on_gpu = torch, job, backend, on_gpu
        self._module = job.make("cuda" if on_gpu else "cpu")
        self._eager = copy.deepcopy(self._module)
        lengths = [job.sizes.shortest // 2, *job.sizes.lengths(seed)]
        self._warm_up, *self._batches = job.batches(self._module, lengths, seed)
        self._is_started = False

    @errors_as_text()
    def start(self) -> str:
        """Runs one batch eagerly, and returns the versions of PyTorch and transformers.

        That loads cuBLAS and cuDNN, which should not count as any backend's time. The batch is
        shorter than any of the job's, so that they are all still new.
        """
        import transformers

        self._job.run(self._eager, self._warm_up, lambda _: self._wait())
        self._eager.zero_grad()
        return f"torch {self._torch.__version__}, transformers {transformers.__version__}"

    @errors_as_text()
    def timed_steps(self, batches: slice) -> list[Step]:
        """Runs some of the batches once. The very first step includes `torch.compile` itself."""
        steps: list[Step] = []
        start = time.perf_counter()

        def lap(shape: Shape) -> None:
            nonlocal start
            self._wait()
            seconds = time.perf_counter() - start
            graphs = self._torch._dynamo.utils.counters["stats"]["unique_graphs"]
            steps.append(Step(shape, seconds, _resident_bytes(), graphs))
            start = time.perf_counter()

        if not self._is_started:
            # `generate()` calls the module itself, and so would bypass a compiled wrapper of it.
            self._module.forward = compiled_by(self._backend, self._module.forward)
        self._is_started = True
        for batch in self._batches[batches]:
            self._job.run(self._module, batch, lap)
        return steps

    @errors_as_text()
    def memory(self) -> PeakMemory:
        """The peak memory of the longest batch, beside the CUDA graphs of all the others.

        It includes the weights twice, since eager has a copy of them.
        """
        if not self._on_gpu:
            return PeakMemory()
        longest = max(self._batches, key=lambda batch: batch.length)
        self._module.zero_grad()
        return peak_memory(lambda: self._job.run(self._module, longest, lambda _: None))

    def skipped_cuda_graphs(self) -> int:
        return skipped_cuda_graphs()

    @errors_as_text()
    def errors(self) -> dict[int, float]:
        """The distance from eager's results at the shortest, the median and the longest length."""
        ordered = sorted(self._batches, key=lambda batch: batch.length)
        return {
            batch.length: distance(*self._job.beside_eager(self._module, self._eager, batch))
            for batch in (ordered[0], ordered[len(ordered) // 2], ordered[-1])
        }

    def _wait(self) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
