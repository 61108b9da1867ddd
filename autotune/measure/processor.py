"""Times calls on a CPU that other programs share, and has the work to compare them with."""

from __future__ import annotations

import functools
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autotune.measure.timing import Timer, clock_timer

REFERENCE = f"cube roots and running sums by NumPy {np.__version__}"


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else platform.machine()


@functools.cache
def own_clock() -> Callable[[], float]:
    """This thread's time, which leaves out others' load, unless a sandbox counts it in ticks."""
    readings = {time.thread_time() for _ in range(100)}
    return time.thread_time if len(readings) > 50 else time.perf_counter


def reference_timer() -> Timer:
    """Arithmetic within the cache, since that bounds kernels here, and the memory does not."""
    values, roots = np.linspace(1, 2, 4096), np.empty(4096)
    return clock_timer(lambda: np.cbrt(values, out=roots).cumsum(out=roots), (), own_clock())
