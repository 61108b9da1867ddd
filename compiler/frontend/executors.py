"""`fd.fec`, and the caches by which equal definitions share one."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from compiler.errors import ArgumentTypeError, ProgramError
from compiler.frontend.graph_handle import Graph
from compiler.frontend.interface import Interface
from compiler.runtime.executor import Executor
from compiler.runtime.libraries import Array
from compiler.runtime.pipeline import SegmentParams

if TYPE_CHECKING:
    from compiler.frontend.definition import FusionDefinition


class ExecutorCache:
    """One definition's plans, for each kind of call and each way to run it."""

    def __init__(self, graph: Graph, interface: Interface) -> None:
        self._graph, self._interface = graph, interface
        self._executors: dict[object, Executor] = {}

    def fusion(self) -> Graph:
        return self._graph

    def execute(self, inputs: Sequence[object], device: object = None) -> list[Array]:
        executor, arguments = self._bind(inputs, device)
        outputs: list[Array] = executor.run(arguments)
        return outputs

    def is_compiled(self, inputs: Sequence[object], device: object = None) -> bool:
        """Whether a call with such inputs has run."""
        arguments = self._interface.arguments(inputs, device)
        return any(executor.has_linked(arguments) for executor in self._executors.values())

    def get_cuda_kernel(self, inputs: Sequence[object], device: object = None) -> str:
        """The source of each segment that has some."""
        segments = Executor.explain(*self._bind(inputs, device)).segments
        return "\n".join(
            each.source or f"// {', '.join(each.ops)}: {each.scheduler}, with no kernel\n"
            for each in segments
        )

    def get_scheduled_ir(
        self, inputs: Sequence[object], tensor_transforms: bool = False, device: object = None
    ) -> str:
        """What `explain` prints, which has the loops in any case."""
        return str(Executor.explain(*self._bind(inputs, device)))

    def _bind(
        self,
        inputs: Sequence[object],
        device: object = None,
        params: SegmentParams | None = None,
        whole: str | None = None,
    ) -> tuple[Executor, Sequence[object]]:
        key = whole if params is None and device is None else repr((params, device, whole))
        if key not in self._executors:
            if not self._interface.fusion.outputs:
                raise NotImplementedError("this definition has no outputs: call add_output first")
            self._executors[key] = Executor(self._interface.define, params, whole, device)
        return self._executors[key], self._interface.arguments(inputs, device)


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
    """The same, as a decorator for a function that returns a `FusionDefinition`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self._cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., FusionDefinition]) -> Any:  # with two more methods
        @functools.wraps(define)
        def cached(*args: object, **kwargs: object) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not isinstance(getattr(fd, "fusion", None), Graph):
                raise ArgumentTypeError(f"{define.__name__} must return a FusionDefinition")
            fd.fec = self._cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self._cache.stats, num_fusions=self._cache.num_fusions)
        return cached
