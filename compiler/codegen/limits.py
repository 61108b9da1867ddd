"""The limits on one CUDA kernel's launch shape, unrolling and memory. `host` keeps to them too."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from compiler.errors import ScheduleError
from compiler.ir.domain import BLOCK, GRID, IterDomain, ParallelType
from compiler.ir.graph import MemoryType
from compiler.ir.sizes import larger, plain

MAX_THREADS = 1024
MAX_UNROLLED = 1024
MAX_ARGUMENTS = 4000  # of 8 bytes each
_MAX_DIMENSIONS = dict(zip(GRID + BLOCK, (2**31 - 1, 65535, 65535, 1024, 1024, 64), strict=True))
# A block's arrays may take 48 KB. With the reductions' scratch, they fit any GPU's 64 KB.
MAX_BYTES = {MemoryType.shared: 39 * 1024, MemoryType.local: 32 * 1024}
SCRATCH_BYTES = 24 * 1024  # an all-reduce that needs more shared memory goes in several rounds


def launch_dimensions(spread: Iterable[IterDomain]) -> dict[ParallelType, int]:
    """The smallest grid and block that cover these axes."""
    dimensions = dict.fromkeys(_MAX_DIMENSIONS, 1)
    for axis in spread:
        size, limit = plain(axis.known_size), _MAX_DIMENSIONS[axis.parallel]
        size = int(size) if axis.parallel in BLOCK else size  # a block's shape is in the source
        if size > limit:
            raise ScheduleError(
                f"a loop of {size:,} is on {axis.parallel.name}, which holds at most {limit:,}: "
                "split it first"
            )
        dimensions[axis.parallel] = larger(dimensions[axis.parallel], size)
    threads = math.prod(dimensions[parallel] for parallel in BLOCK)
    if threads > MAX_THREADS:
        raise ScheduleError(f"a block would have {threads:,} threads, and at most 1,024 fit")
    return dimensions


def check_unrolling(name: str, loops: Iterable[IterDomain]) -> None:
    """Raises `ScheduleError` if these loops unroll and vectorize too many iterations."""
    copies = math.prod(
        loop.known_size for loop in loops if loop.parallel is not ParallelType.serial
    )
    if copies > MAX_UNROLLED:
        raise ScheduleError(
            f"{name} unrolls and vectorizes {copies:,} iterations, and at most {MAX_UNROLLED:,} "
            "are allowed: split those loops first"
        )


def check_buffers(buffers: Iterable[tuple[MemoryType, int]]) -> None:
    """Raises `ScheduleError` if the buffers, each a memory type and its bytes, do not fit."""
    totals: Counter[MemoryType] = Counter()
    for memory, size in buffers:
        totals[memory] += size
    for memory, total in totals.items():
        if total > MAX_BYTES[memory]:
            raise ScheduleError(
                f"the staged tensors take {total:,} bytes of {memory.value} memory, and at most "
                f"{MAX_BYTES[memory]:,} fit: inline them, or split them over more blocks"
            )
