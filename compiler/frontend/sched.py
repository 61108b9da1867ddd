"""`fd.sched`: spreads one tensor's manual schedule to the others."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from compiler.frontend.handles import TensorView, tensor_of
from compiler.ir import scheduling
from compiler.ir.domain import ParallelType
from compiler.ir.graph import Fusion, Tensor


class Sched:
    """An empty `selected_tensors` means all of them."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def transform_like(
        self, reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()
    ) -> None:
        reference = tensor_of(self._fusion, reference_tv)
        scheduling.transform_like(self._fusion, reference, self._tensors(selected_tensors))

    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Sequence[TensorView] = (),
        selected_parallel_types: Collection[ParallelType] = (),
    ) -> None:
        reference = tensor_of(self._fusion, reference_tv)
        leading = reference.loop.axes[: pos + len(reference.loop.axes) + 1 if pos < 0 else pos]
        loops = [a for a in leading if a.parallel in (selected_parallel_types or ParallelType)]
        scheduling.parallelize_like(self._fusion, reference, loops, self._tensors(selected_tensors))

    def inline_most(self, selected_tensors: Sequence[TensorView] = ()) -> None:
        for tensor in self._tensors(selected_tensors) or self._fusion.tensors():
            tensor.inlined = True

    def _tensors(self, handles: Sequence[TensorView]) -> list[Tensor]:
        return [tensor_of(self._fusion, handle) for handle in handles]
