"""Builds kernels in threads, one for each core. The compilers let go of the GIL."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from compiler.pipeline import Plan
from compiler.runtime.build.processes import kill_tethered


def core_count() -> int:
    """Of those that this process may use."""
    return len(os.sched_getaffinity(0))


def abandon(builders: ThreadPoolExecutor) -> None:
    """Drops the builds that wait, and kills the compilers that run, which may take 20 s."""
    builders.shutdown(wait=False, cancel_futures=True)
    kill_tethered()
    builders.shutdown()


class Builds(ThreadPoolExecutor):
    """A kernel that several plans share is built once. Loading it then finds it in the cache."""

    def __init__(self) -> None:
        super().__init__(core_count())
        self._started: dict[str, Future[Path]] = {}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None)

    def start(self, plan: Plan) -> list[Future[Path]]:
        recipes = {recipe.file_name: recipe for recipe in map(plan.device.recipe, plan.parts)}
        for name, recipe in recipes.items():
            if name not in self._started:
                self._started[name] = self.submit(recipe.fetch)
        return [self._started[name] for name in recipes]
