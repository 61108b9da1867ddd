"""nvFuser's caches, by which equal definitions share one executor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from compiler.errors import ArgumentTypeError, ProgramError
from compiler.frontend.nvfuser.definition import FusionDefinition
from compiler.frontend.nvfuser.executor_cache import ExecutorCache
from compiler.frontend.nvfuser.graph_handle import Graph


class LRUCache:
    """Gives equal definitions one executor, so that each is planned once."""

    def __init__(self, max_fusions: int = 16384) -> None:
        if isinstance(max_fusions, bool) or not isinstance(max_fusions, int):
            raise ArgumentTypeError(f"max_fusions must be an int, not {max_fusions!r}")
        if max_fusions < 1:
            raise ProgramError(f"max_fusions must be 1 or more, not {max_fusions}")
        self._most, self._lock = max_fusions, threading.Lock()
        self._executors: dict[Hashable, ExecutorCache] = {}  # the latest to be used is last
        self._lookups = self._hits = 0

    def cache_compile(self, fusion: Graph) -> ExecutorCache:
        """The executor to store in `fd.fec`. Kernels are built when it first runs."""
        if not isinstance(fusion, Graph):
            raise ArgumentTypeError(f"cache_compile takes fd.fusion, not a {type(fusion).__name__}")
        interface = fusion._interface.as_it_stands()
        key = interface.structure()
        with self._lock:
            self._lookups, self._hits = self._lookups + 1, self._hits + (key in self._executors)
            executor = self._executors.pop(key, None) or ExecutorCache(fusion, interface)
            self._executors[key] = executor
            if len(self._executors) > self._most:
                del self._executors[next(iter(self._executors))]
        return executor

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        return (
            f"{self.num_fusions():,} of at most {self._most:,} fusions are cached, and "
            f"{self._hits:,} of {self._lookups:,} look-ups were hits\n"
        )


class LruFusionCache:
    """An `LRUCache`, as a decorator for a function that returns a `FusionDefinition`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self._cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., FusionDefinition]) -> Any:  # with two more methods
        @functools.wraps(define)
        def cached(*args: object, **kwargs: object) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not isinstance(fd, FusionDefinition):
                raise ArgumentTypeError(f"{define.__name__} must return a FusionDefinition")
            fd.fec = self._cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self._cache.stats, num_fusions=self._cache.num_fusions)
        return cached
