"""`fd.sched`: spreads one tensor's manual schedule to the others, or applies a scheduler's."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import NoReturn

from compiler.errors import InputError, ScheduleError
from compiler.frontend.missing import no_attribute
from compiler.frontend.nvfuser.graph_handle import Graph
from compiler.frontend.nvfuser.handles import TensorView, tensor_of
from compiler.frontend.nvfuser.script import Script
from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import defaults, names, refusals
from compiler.heuristics.schedulers.reduction.survey import Survey, survey
from compiler.ir import scheduling
from compiler.ir.domain import IterDomain, ParallelType
from compiler.ir.graph import Tensor

SchedulerType = enum.Enum(
    "SchedulerType",
    "none no_op pointwise reduction inner_persistent outer_persistent inner_outer_persistent "
    "transpose matmul resize expr_eval",
)
_STAND_INS = {
    "resize": "pointwise",
    "inner_persistent": "normalization",
    "outer_persistent": "normalization",
    "inner_outer_persistent": "normalization",
}


class HeuristicParams(SimpleNamespace):
    """A scheduler's name in `scheduler`, and each of its parameters as an attribute to edit."""

    scheduler: str


class Sched:
    """nvFuser's scheduling calls that work on many tensors at once.

    An empty `selected_tensors` means all of them. A `pos` counts leading loops, and -1 is all.
    """

    def __init__(self, script: Script, as_problem: Callable[[Sequence[object]], Problem]) -> None:
        self._script, self._fusion, self._as_problem = script, script.fusion, as_problem
        self._applied: HeuristicParams | None = None

    def __getattr__(self, name: str) -> NoReturn:
        no_attribute("sched", name)

    def can_schedule(
        self, fusion: Graph, scheduler_type: SchedulerType, inputs: Sequence[object]
    ) -> tuple[bool, str]:
        """Whether that scheduler takes the whole fusion as one segment, and if not, why."""
        if not isinstance(fusion, Graph) or fusion._script is not self._script:
            raise InputError("pass this definition's own fd.fusion")
        name = SchedulerType(scheduler_type).name
        if (own := _STAND_INS.get(name, name)) not in names():
            return False, f"{name} is no scheduler"
        reason = refusals(self._as_problem(inputs)).get(own)
        return reason is None, reason or ""

    def find_compatible_schedulers(
        self, fusion: Graph, inputs: Sequence[object]
    ) -> list[SchedulerType]:
        """The schedulers that take the whole fusion as one segment.

        Of nvFuser's three persistent ones, only the one that fits the reduced axes is listed.
        """
        known = set(names())
        if isinstance(found := survey(self._as_problem(inputs)), Survey):
            side = "inner" if found.rows.is_inner else "outer"
            known.add(f"{'inner_outer' if found.rows.column_reductions else side}_persistent")
        own = (each for each in SchedulerType if each.name in known)
        return [each for each in own if self.can_schedule(fusion, each, inputs)[0]]

    def compute_heuristics(
        self, fusion: Graph, scheduler_type: SchedulerType, inputs: Sequence[object]
    ) -> HeuristicParams:
        """The parameters that a scheduler's rule gives for these inputs."""
        is_taken, reason = self.can_schedule(fusion, scheduler_type, inputs)
        if not is_taken:
            raise ScheduleError(f"{scheduler_type.name} declined: {reason}")
        name = _STAND_INS.get(scheduler_type.name, scheduler_type.name)
        return HeuristicParams(scheduler=name, **defaults(self._as_problem(inputs))[name])

    def schedule(
        self,
        fusion: Graph,
        scheduler_type: SchedulerType,
        inputs: Sequence[object] | HeuristicParams = (),
        *,
        heuristic_params: HeuristicParams | None = None,
    ) -> HeuristicParams:
        """Have `manual_execute` use a scheduler, with the given parameters or else its rule's."""
        inputs = heuristic_params or inputs
        if not isinstance(inputs, HeuristicParams):
            inputs = self.compute_heuristics(fusion, scheduler_type, inputs)
        if inputs.scheduler != _STAND_INS.get(scheduler_type.name, scheduler_type.name):
            raise ScheduleError(f"these parameters are for {inputs.scheduler}")
        self._applied = inputs
        return inputs

    def transform_like(
        self, reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()
    ) -> None:
        reference = tensor_of(self._script, reference_tv)
        scheduling.transform_like(self._fusion, reference, self._tensors(selected_tensors))

    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Sequence[TensorView] = (),
        selected_parallel_types: Collection[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        reference = tensor_of(self._script, reference_tv)
        kinds = selected_parallel_types or ParallelType
        loops = [axis for axis in _leading(reference, pos) if axis.parallel in kinds]
        scheduling.parallelize_like(self._fusion, reference, loops, self._tensors(selected_tensors))

    def bounded_transform_backward(
        self,
        from_tv: TensorView,
        pos: int,
        to: Sequence[TensorView],
        propagate_parallel_type: bool = False,
    ) -> None:
        reference = tensor_of(self._script, from_tv)
        loops = _leading(reference, pos)
        if producers := scheduling.producers(reference, self._tensors(to)):
            scheduling.transform_like(self._fusion, reference, producers)
            if propagate_parallel_type:
                scheduling.parallelize_like(self._fusion, reference, loops, producers)

    def inline_most(self, selected_tensors: Sequence[TensorView] = ()) -> None:
        for tensor in self._tensors(selected_tensors) or self._fusion.tensors():
            tensor.inlined = sys.maxsize

    def inline_at(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Sequence[TensorView] = (),
    ) -> None:
        """Inline into the reference's first `pos` loops, or fewer if that would change a value."""
        reference = tensor_of(self._script, reference_tv)
        loops, selected = _leading(reference, pos), self._tensors(selected_tensors)
        scheduling.inline_at(self._fusion, reference, loops, selected)

    def _tensors(self, handles: Sequence[TensorView]) -> list[Tensor]:
        return [tensor_of(self._script, handle) for handle in handles]


def _leading(tensor: Tensor, pos: int) -> list[IterDomain]:
    loops = tensor.loop.axes
    if not -len(loops) - 1 <= pos <= len(loops):
        raise ScheduleError(f"position {pos} is out of range for {len(loops)} loops")
    return loops[: pos + len(loops) + 1 if pos < 0 else pos]
