"""Places the outputs of a segment in which each follows from one result of like reductions.

A scheduler that tiles such reductions in its own way gives their loops to all the staged tensors.
"""

from __future__ import annotations

from compiler.errors import ScheduleError
from compiler.heuristics.schedulers.reduction.placement import position_in
from compiler.heuristics.schedulers.reduction.survey import MOST_REDUCTIONS, why_not_plain
from compiler.ir.axis_map import Alignment, AxisMap, Reads
from compiler.ir.domain import LoopDomain, real_axes
from compiler.ir.graph import Fusion, Tensor, as_tensor, operations_for


class Results:
    """A segment's `reductions`, the first of which is the `reference`, and its outputs."""

    def __init__(self, fusion: Fusion) -> None:
        """Raises `ScheduleError` unless the thread that has a result can do all that follows."""
        operations, self.fusion = fusion.operations(), fusion
        own = [op for op in operations if op.is_reduction]
        if reason := why_not_plain(op for op in operations if op not in own):
            raise ScheduleError(reason)
        shapes = {(op.is_ragged, op.dims, as_tensor(op.output).shape) for op in own}
        if len(shapes) != 1 or len(own) > MOST_REDUCTIONS:
            raise ScheduleError("the segment's reductions are not a few of one kind and shape")
        if not all(output.size for output in fusion.outputs):
            raise ScheduleError("an output is empty")
        self.reductions = [as_tensor(op.output) for op in own]
        self.reference, self.axis_map = self.reductions[0], AxisMap(operations)
        self._staged = list(dict.fromkeys([*self.reductions, *fusion.outputs]))
        self._check_placement()

    def give_loops(self, model: LoopDomain) -> None:
        """Gives each staged tensor loops like these, which are on the reference's axes."""
        for tensor, (loop, _) in [(each, self._loops(each, model)) for each in self._staged]:
            tensor.loop = loop

    def _loops(self, tensor: Tensor, model: LoopDomain) -> Alignment:
        found: Alignment | None
        if tensor.is_reduction:
            pairs = dict(zip(self.reference.logical, tensor.logical, strict=True))
            found = LoopDomain.over(tensor.logical), pairs
        elif not (found := self.axis_map.align(tensor, real_axes(self.reference.axes))):
            raise ScheduleError(f"an output of size {tensor.shape} is not one for each result")
        return found[0], found[0].imitate(model, found[1])

    def _check_placement(self) -> None:
        frame = LoopDomain.over(self.reference.logical)
        positions = {each: position_in(frame, self._loops(each, frame)) for each in self._staged}
        reads = Reads(positions)
        if not all(reads.are_only_at(each, positions[each]) for each in self.reductions):
            raise ScheduleError("a result is computed by one thread and read by another")
        terms = {each for op in operations_for(self.reductions) for each in op.inputs}
        updates = self.fusion.updates()
        for update, target in updates.items():
            if (
                len(self.fusion.outputs) > 1
                or target in terms
                or not reads.are_only_where_written(target, update)
            ):
                raise ScheduleError(
                    "an input is updated in place, and may be read by another thread"
                )
