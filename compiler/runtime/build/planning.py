"""Plans a variant and builds its kernels in another process.

A thread would not do. Planning holds the GIL, and a model's step gives that up at each launch, so
the step would wait for the planner again and again.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.ir.symbols import Sizes
from compiler.lazy import cached_property
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.build import background
from compiler.runtime.build.cache import is_writable
from compiler.runtime.build.processes import module_command, run_tethered, same_packages
from compiler.runtime.build.recipes import recipe_for
from compiler.runtime.build.threads import core_count

_CORES_A_PROCESS = 4  # so that most of the machine is left alone
_TURNS = threading.Semaphore(max(core_count() // _CORES_A_PROCESS, 1))


class BackgroundPlanner:
    """Has other processes plan requests. Each is pickled only once."""

    def __init__(self) -> None:
        self._pickled = functools.cache(pickle.dumps)

    @cached_property
    def _shares_a_cache(self) -> bool:
        return is_writable()

    def can_start(self) -> bool:
        """Whether another process may plan, and could hand its kernels over through the cache."""
        return background.is_allowed() and self._shares_a_cache

    def start(self, requests: Sequence[PlanRequest], sizes: Sizes) -> Future[bytes | None]:
        """Starts on these sizes. The result is for `unpack`, and is None if anything failed.

        The caller then plans for itself, and so meets the same error, or none.
        """
        result: Future[bytes | None] = Future()
        order = pickle.dumps(([*map(self._pickled, requests)], sizes))
        threading.Thread(target=_fulfil, args=(order, result), daemon=True).start()
        return result


def unpack(delivered: bytes) -> list[Plan]:
    plans: list[Plan] = pickle.loads(delivered)
    return plans


def _fulfil(order: bytes, result: Future[bytes | None]) -> None:
    try:
        with _TURNS, TemporaryDirectory() as folder:
            (path := Path(folder, "order")).write_bytes(order)
            ended = run_tethered([*module_command(__name__), str(path)], same_packages())
            result.set_result(None if ended.returncode else path.read_bytes())
    except OSError:
        result.set_result(None)


def _serve(path: Path) -> None:
    if not is_writable():
        sys.exit("the kernel cache cannot be written, so no other process would find the kernels")
    os.nice(10)
    requests, sizes = pickle.loads(path.read_bytes())
    is_built = functools.cache(background.is_cached)
    plans = [pickle.loads(each).plan(sizes, is_built) for each in requests]
    recipes = [recipe_for(k, plan.target.arch) for plan in plans for k in plan.program.kernels]
    with ThreadPoolExecutor(_CORES_A_PROCESS) as threads:
        list(threads.map(lambda each: each.fetch(), {r.file_name: r for r in recipes}.values()))
    path.write_bytes(pickle.dumps(plans))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
