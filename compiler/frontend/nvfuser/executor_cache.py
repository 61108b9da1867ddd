"""`fd.fec`: nvFuser's `FusionExecutorCache`, which plans and runs a definition."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.frontend.nvfuser.graph_handle import Graph
from compiler.frontend.nvfuser.interface import Interface
from compiler.heuristics.scheduling import SegmentParams
from compiler.runtime.arrays import Array
from compiler.runtime.executor import Executor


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
        """Whether a call has run with such inputs, or with other sizes of the same plan."""
        arguments = self._interface.arguments(inputs, device)
        return any(arguments in executor.plans for executor in self._executors.values())

    def get_cuda_kernel(self, inputs: Sequence[object], device: object = None) -> str:
        """The source of each segment's kernels, or a comment for a segment that has none."""
        segments = Executor.explain(*self._bind(inputs, device)).segments
        return "\n".join(
            each.source or f"// {', '.join(each.ops)}: {each.scheduler}, with no kernel\n"
            for each in segments
        )

    def get_scheduled_ir(
        self, inputs: Sequence[object], tensor_transforms: bool = False, device: object = None
    ) -> str:
        """The text of `explain`, which shows the loops whatever `tensor_transforms` is."""
        return str(Executor.explain(*self._bind(inputs, device)))

    def _bind(
        self,
        inputs: Sequence[object],
        device: object = None,
        params: SegmentParams | None = None,
        whole: str | None = None,
    ) -> tuple[Executor, Sequence[object]]:
        """The executor for these settings, and the inputs as its arguments.

        `whole` names a scheduler that is to take the fusion as one segment.
        """
        key = whole if params is None and device is None else repr((params, device, whole))
        if key not in self._executors:
            if not self._interface.fusion.outputs:
                raise NotImplementedError("this definition has no outputs: call add_output first")
            self._executors[key] = Executor(self._interface.define, params, whole, device)
        return self._executors[key], self._interface.arguments(inputs, device)
