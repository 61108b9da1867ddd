"""Times calls on a CPU that other programs share, beside a fixed piece of reference work."""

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
    """The clock to time with: this thread's CPU time, which leaves out other programs' load.

    Some sandboxes count that in coarse ticks, and there the wall clock is used.
    """
    readings = {time.thread_time() for _ in range(100)}
    return time.thread_time if len(readings) > 50 else time.perf_counter


def reference_timer() -> Timer:
    """A timer of the reference work, by which times on the host are normalized.

    The work is arithmetic within the cache, since that, and not memory, bounds the host's kernels.
    """
    values, roots = np.linspace(1, 2, 4096), np.empty(4096)
    return clock_timer(lambda: np.cbrt(values, out=roots).cumsum(out=roots), (), own_clock())
