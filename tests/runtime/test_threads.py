"""Many threads plan at once, and a long run keeps a bounded number of plans."""

import gc
import subprocess
import sys
import threading
import time

import numpy as np

from compiler import fuse
from compiler.ir.graph import Fusion
from compiler.runtime import plan_cache
from compiler.runtime.build.processes import run_tethered
from compiler.runtime.build.threads import BuildPool

PLANNING = """
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from compiler import fuse, ops

sys.setswitchinterval(1e-5)
centred = fuse(lambda x: x.T.reshape(x.shape) - ops.max(x, 1, True))

def plan(thread):
    for step in range(6):
        x = np.arange((9 + 2 * thread) * (33 + 2 * step), dtype="f4").reshape(9 + 2 * thread, -1)
        assert (centred(x) == x.T.reshape(x.shape) - x.max(1, keepdims=True)).all()

with ThreadPoolExecutor(8) as threads:
    list(threads.map(plan, range(8)))
"""


def test_eight_threads_that_plan_new_shapes_finish():
    subprocess.run([sys.executable, "-c", PLANNING], check=True, timeout=300)


def test_plans_that_are_dropped_are_freed(monkeypatch):
    def graphs():
        return sum(type(each) is Fusion for each in gc.get_objects())

    monkeypatch.setattr(plan_cache, "MAX_PLANS", 10)
    gc.freeze()  # or a full collection would wait for a quarter of all that the tests have made
    gc.collect()
    doubled = fuse(lambda x: x * 2)
    for size in range(1, 1500):
        doubled(np.ones(8 * size, np.float32))
    assert graphs() < 1500


def test_a_compiler_that_starts_after_its_build_was_abandoned_is_killed():
    is_running = threading.Event()

    def late_build():
        is_running.set()
        time.sleep(0.3)
        return run_tethered(["sleep", "20"])

    build = (builders := BuildPool(1)).submit(late_build)
    is_running.wait()
    builders.abandon()
    assert build.result().returncode != 0
