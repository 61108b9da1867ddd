"""Analyzes a segment as rows: which axes are reduced, their layout, and the passes needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.errors import ScheduleError
from compiler.heuristics.schedulers.walk import split_a_flattened_axis
from compiler.ir.axis_map import Alignment, AxisMap
from compiler.ir.domain import IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.sizes import is_symbolic, plain, typical
from compiler.ir.solver import solve_from_loops
from compiler.ir.strides import dense_strides
from compiler.lazy import cached_property


@dataclass(frozen=True)
class Rows:
    """A segment seen as the rows of its `reference` reduction.

    A row is the elements that go into one result. There are `count` rows, each of `length`
    elements, and `size` elements in all.
    """

    fusion: Fusion
    operations: Sequence[Operation]  # the fusion's, which must not change while this is in use
    reference: Tensor
    axis_map: AxisMap
    column_reductions: tuple[Tensor, ...]  # these reduce just the axes that the reference keeps
    group_reductions: tuple[Tensor, ...] = ()  # these reduce a few adjacent rows' results again
    is_as_written: bool = False  # whether its runs are the reference's own axes, the reduced last

    @staticmethod
    def of(fusion: Fusion) -> Rows:
        """Analyzes a fusion. Raises `ScheduleError` unless its reductions can share loops."""
        operations = fusion.operations()
        reductions = _reductions(operations)
        if not reductions:
            raise ScheduleError("the segment has no reduction")
        axis_map, first = AxisMap(operations), reductions[0]
        nested = tuple(t for t in reductions if t.term_count == first.size < first.term_count)
        reductions = [each for each in reductions if each not in nested]
        axes = real_axes(first.logical)
        across = []
        for each in reductions[1:]:
            alignment = axis_map.align(each, axes)
            pairs = alignment[1].items() if alignment else ()
            is_alike = {axis.is_reduction() == own.is_reduction() for axis, own in pairs}
            if alignment is None or len(is_alike) > 1:
                raise ScheduleError(
                    "the reductions are neither over the same axes nor opposite ones"
                )
            across += [each] if is_alike == {False} else []
        rows = Rows(fusion, operations, first, axis_map, tuple(across), nested)
        if nested and (reason := rows._why_ungrouped()):
            raise ScheduleError(reason)
        if across and not rows.is_inner:
            others = tuple(each for each in reductions if each not in across)
            rows = Rows(fusion, operations, across[0], axis_map, others)
        if across and not rows.is_inner:
            raise ScheduleError("the reductions are over opposite axes of differing layouts")
        return rows

    def _why_ungrouped(self) -> str | None:
        """Why one block cannot do the group reductions on its own rows, or None."""
        nested = self.group_reductions
        if not self.readers_of(nested).intersection(self.full_outputs):
            return "the rows' results are reduced again, and that goes back over no row"
        if self.column_reductions or not self.is_inner or len({each.size for each in nested}) > 1:
            return "the rows' results are reduced again, but not in groups of whole rows"
        if is_symbolic(self.count // nested[0].size):
            return "the number of rows whose results are reduced again varies"
        kept = [axis for axis in self.runs.axes if not axis.is_reduction()]
        if self.group == 1 or kept[-1].known_size % self.group:
            return "the rows whose results are reduced again are not neighbours"
        return None

    @property
    def runs(self) -> LoopDomain:
        """The reference's axes, merged and ordered as they lie in its largest input."""
        return self._in_memory[0]

    @property
    def strides(self) -> tuple[int | None, ...]:
        """The largest input's stride along each run, or None where it varies."""
        return self._in_memory[1]

    @cached_property
    def _in_memory(self) -> tuple[LoopDomain, tuple[int | None, ...]]:
        if self.is_as_written:
            axes = sorted(real_axes(self.reference.logical), key=IterDomain.is_reduction)
            return LoopDomain(self.reference.logical, axes), (None,) * len(axes)
        return _runs(self.reference, [*self.row_reductions, *self.column_reductions], self.fusion)

    def spread_groups(self, loop: LoopDomain, kept: Sequence[IterDomain]) -> list[IterDomain]:
        """Maps each group of rows to a block, and the rows within it to `block_y`.

        Returns the loops that it makes of the `kept` axes, the inner one first.
        """
        *outer, member = kept
        if member.known_size != self.group:
            groups, member = loop.split_axis(member, self.group)
            outer.append(groups)
        member.parallel = ParallelType.block_y
        if not outer:
            return [member]
        blocks = loop.merge_axes(outer)
        blocks.parallel = ParallelType.grid_x
        return [member, blocks]

    @cached_property
    def group(self) -> int:
        """The number of rows in each group, which is 1 if there are no group reductions."""
        return int(self.count // self.group_reductions[0].size) if self.group_reductions else 1

    @cached_property
    def count(self) -> int:
        return self.reference.size

    @property
    def length(self) -> int:
        return math.prod(plain(a.known_size) for a in self.reference.logical if a.is_reduction())

    @cached_property
    def size(self) -> int:
        return self.reference.term_count

    @property
    def is_inner(self) -> bool:
        """Whether this is an inner reduction: the axis that is innermost in memory is reduced."""
        return bool(self.runs.axes) and self.runs.axes[-1].is_reduction()

    @property
    def lie_in_slabs(self) -> bool:
        """Whether each row is contiguous, and the next one follows it."""
        axes, kept = self.runs.axes, self.runs.axes[:-1]
        if not self.is_inner or self.column_reductions or not kept:
            return False
        is_dense = self.strides == dense_strides([plain(each.known_size) for each in axes])
        return is_dense and not any(each.is_reduction() for each in kept)

    def is_ragged(self, vector: int) -> bool:
        """Whether some innermost run does not start and end on a vector's boundary."""
        sizes = [axis.known_size for axis in self.runs.axes[-1:]]
        return any(size % vector for size in (*sizes, *filter(None, self.strides[:-1])))

    def align(self, tensor: Tensor) -> Alignment | None:
        """Pairs a tensor's axes with the reference's: all, the kept or the reduced ones."""
        axes, kept = real_axes(self.reference.logical), real_axes(self.reference.axes)
        reduced = tuple(axis for axis in axes if axis.is_reduction())
        if tensor in self.column_results:
            return self.axis_map.align(tensor, reduced, kept)
        if tensor.is_reduction or tensor.size == self.size:
            return self.axis_map.align(tensor, axes)
        return self.axis_map.align(tensor, kept, reduced)

    @cached_property
    def is_two_way(self) -> bool:
        """Whether sums go down the columns of several rows, which a later launch must finish."""
        return bool(self.column_reductions) and bool(real_axes(self.reference.axes))

    @cached_property
    def column_results(self) -> set[Value]:
        """The values that the later launch computes from the column sums."""
        return self.readers_of(self.column_reductions) if self.is_two_way else set()

    @cached_property
    def levels(self) -> Mapping[Value, int]:
        """For each value, the longest chain of row reductions that it depends on or ends."""
        levels: dict[Value, int] = dict.fromkeys(self.fusion.inputs, 0)
        for op in self.operations:
            is_step = op.output in self.row_reductions
            levels[op.output] = max((levels.get(v, 0) for v in op.inputs), default=0) + is_step
        return levels

    def readers_of(self, tensors: Sequence[Tensor]) -> set[Value]:
        """The values that are computed from these tensors, directly or not."""
        found: set[Value] = set()
        sources = set[Value](tensors)
        for op in self.operations:
            if not (found.isdisjoint(op.inputs) and sources.isdisjoint(op.inputs)):
                found.add(op.output)
        return found

    @cached_property
    def reductions(self) -> list[Tensor]:
        return _reductions(self.operations)

    @cached_property
    def row_reductions(self) -> list[Tensor]:
        others = (*self.column_reductions, *self.group_reductions)
        return [each for each in self.reductions if each not in others]

    @property
    def full_outputs(self) -> list[Tensor]:
        """The outputs with an element for each element of each row, and not one for each row."""
        return [each for each in self.fusion.outputs if each.size == self.size > self.count]

    @property
    def passes(self) -> int:
        """How many times a kernel goes over the rows."""
        last = [self.levels[each] + 1 for each in (*self.full_outputs, *self.column_reductions)]
        return max([*last, *(self.levels[each] for each in self.row_reductions)])

    def is_streamed(self, tensor: Tensor) -> bool:
        """Whether an input is too large to be only a weight, or a statistic of each row."""
        elements = tensor.distinct_bytes // tensor.dtype.itemsize
        count, length = typical(self.count), typical(self.length)
        return elements > max(count, length) or elements >= count * length > 0

    @property
    def streams(self) -> list[Tensor]:
        """The streamed inputs and the full outputs."""
        inputs = (each for each in self.fusion.inputs if isinstance(each, Tensor))
        return [*filter(self.is_streamed, inputs), *self.full_outputs]

    @cached_property
    def vector(self) -> int:
        """The number of elements in 16 bytes of the widest of the streams."""
        return MAX_ALIGNMENT // max((each.dtype.itemsize for each in self.streams), default=4)


def _reductions(operations: Sequence[Operation]) -> list[Tensor]:
    results = (as_tensor(op.output) for op in operations if op.is_reduction)
    return [each for each in results if each.size]


def _runs(
    reference: Tensor, reductions: list[Tensor], fusion: Fusion
) -> tuple[LoopDomain, tuple[int | None, ...]]:
    """The reference's axes, ordered and merged by its largest load, and that load's strides."""
    runs = LoopDomain(reference.logical, list(real_axes(reference.logical)))
    while True:
        variables = [Variable(str(place), axis.known_size) for place, axis in enumerate(runs.axes)]
        solution = solve_from_loops(
            runs, dict(zip(runs.axes, map(Index.of, variables), strict=True))
        )
        steps = plan_elements([Element.at(reference, solution.indices)], solution, reductions)
        loads = [s.element for s in steps if s.is_read and s.element.tensor.definition is None]
        largest = max(loads, key=lambda load: load.tensor.distinct_bytes, default=None)
        address = largest.address if largest else Index()
        if leading := _leading_strides(reference, largest.tensor if largest else None, fusion):
            pairs = zip(reference.logical, leading, strict=True)
            address = sum((solution.indices.get(a, ZERO) * stride for a, stride in pairs), ZERO)
        if not split_a_flattened_axis(runs, variables, [address]):
            break
    strides = {axis: address.slope(each) for axis, each in zip(runs.axes, variables, strict=True)}
    # Broadcast axes go outside.
    paces = dict(zip(runs.axes, map(address.mean_slope, variables), strict=True))
    runs.axes.sort(key=lambda axis: -abs(paces[axis] or math.inf))
    while len(runs.axes) > 1:
        outer, inner = runs.axes[-2:]
        step = strides[inner]
        if outer.is_reduction() != inner.is_reduction() or step is None:
            break
        if strides[outer] != step * inner.known_size:
            break
        strides[runs.merge_axes([outer, inner])] = step
    return runs, tuple(strides[axis] for axis in runs.axes)


def _leading_strides(reference: Tensor, read: Tensor | None, fusion: Fusion) -> list[int] | None:
    """An output's strides, to order the loops by if the reduction reads next to nothing.

    A sum of a one-hot row is such a reduction. For any other, this returns None.
    """
    shape = tuple(plain(axis.known_size) for axis in reference.logical)
    if read and read.distinct_bytes > typical(reference.size) * read.dtype.itemsize:
        return None
    for output in (
        each for each in fusion.outputs if each.size == math.prod(shape) > reference.size
    ):
        layout = output.layout
        if output.shape == shape:
            return [layout.stride(axis) for axis in output.axes]
        if layout.moving_axes == real_axes(output.axes):
            return list(Allocation.dense(reference.logical).strides)
    return None
