"""Runs one varying job under one backend, in a process of its own, and times every step."""

from __future__ import annotations

import copy
import enum
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.bench.contender import compiled_by, distance
from autotune.bench.peers import Peer
from autotune.bench.stalls import Step
from autotune.errors import RunError
from autotune.workloads.varying import Shape, VaryingJob


class Attention(enum.StrEnum):
    """The kernels that PyTorch may choose for attention."""

    default = "default"
    no_cudnn = "no_cudnn"  # cuDNN plans each new length, which can drown a compiler's stalls


@contextmanager
def _errors_as_text() -> Iterator[None]:
    """Turns any error into a `RunError`, since Dynamo's own cannot be sent to another process."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{type(error).__name__}: {error}") from None


class VaryingRunner:
    """A job's model and batches. The backend is a name for `torch.compile`, or "eager" for none."""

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

    def start(self) -> str:
        """Runs one batch eagerly, and returns the versions of PyTorch and transformers.

        That loads cuBLAS and cuDNN, which should not count as any backend's time. The batch is
        shorter than any of the job's, so that they are all still new.
        """
        import transformers

        self._job.run(self._eager, self._warm_up, lambda _: self._wait())
        return f"torch {self._torch.__version__}, transformers {transformers.__version__}"

    @_errors_as_text()
    def timed_pass(self) -> list[Step]:
        """Runs every batch once. The first pass's first step includes `torch.compile` itself."""
        steps: list[Step] = []
        start = time.perf_counter()

        def lap(shape: Shape) -> None:
            nonlocal start
            self._wait()
            seconds = time.perf_counter() - start
            graphs = self._torch._dynamo.utils.counters["stats"]["unique_graphs"]
            steps.append(Step(shape, seconds, _resident_bytes(), graphs))
            start = time.perf_counter()

        if not self._is_started and self._backend != Peer.eager:
            # `generate()` calls the module itself, and so would bypass a compiled wrapper of it.
            self._module.forward = compiled_by(self._backend, self._module.forward)
        self._is_started = True
        for batch in self._batches:
            self._job.run(self._module, batch, lap)
        return steps

    @_errors_as_text()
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
