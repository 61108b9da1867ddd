"""Measures the GPU memory that a step needs, including what CUDA graphs keep for themselves."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class PeakMemory:
    """The most memory in use during a step, in MB and with the weights. It is None on the CPU.

    A replayed CUDA graph allocates nothing, so its intermediates show only in `reserved_mb`.
    """

    allocated_mb: float | None = None
    reserved_mb: float | None = None


def peak_memory(step: Callable[[], object]) -> PeakMemory:
    """Runs a warm step from an emptied cache, which leaves live tensors and the graphs' pools."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    torch.cuda.synchronize()
    return PeakMemory(
        torch.cuda.max_memory_allocated() / 1e6, torch.cuda.max_memory_reserved() / 1e6
    )
