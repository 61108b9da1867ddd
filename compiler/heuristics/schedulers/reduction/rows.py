"""Reads a segment as rows: which axes are reduced, how they lie in memory, and who needs them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.elements import Element, plan_elements
from compiler.errors import ScheduleError
from compiler.heuristics.schedulers.reduction.align import Aligner, Alignment
from compiler.heuristics.schedulers.walk import split_a_flattened_axis
from compiler.ir.domain import LoopDomain, real_axes
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Fusion, Tensor, Value
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.solver import solve_from_loops
from compiler.lazy import cached_property


@dataclass(frozen=True)
class Rows:
    """Each result of the `reference` reduction has a row: the elements that go into it."""

    fusion: Fusion
    reference: Tensor
    runs: LoopDomain  # of the reference's axes, in the memory order of its largest input
    strides: tuple[int | None, ...]  # that input's, along each run, or None where they vary
    aligner: Aligner
    column_reductions: tuple[Tensor, ...]  # over just the axes that the reference keeps
    group_reductions: tuple[Tensor, ...] = ()  # of the results of a few neighbouring rows

    @staticmethod
    def of(fusion: Fusion) -> Rows:
        """Raises `ScheduleError` unless all the reductions can be made in the same passes."""
        reductions = [each for each in fusion.tensors() if each.is_reduction and each.size]
        if not reductions:
            raise ScheduleError("the segment has no reduction")
        aligner, first = Aligner(fusion), reductions[0]
        nested = tuple(t for t in reductions if t.term_count == first.size < first.term_count)
        reductions = [each for each in reductions if each not in nested]
        axes = real_axes(first.logical)
        across = []
        for each in reductions[1:]:
            alignment = aligner.align(each, axes)
            pairs = alignment[1].items() if alignment else ()
            is_alike = {axis.is_reduction() == own.is_reduction() for axis, own in pairs}
            if alignment is None or len(is_alike) > 1:
                raise ScheduleError(
                    "the reductions are neither over the same axes nor opposite ones"
                )
            across += [each] if is_alike == {False} else []
        runs = _runs(first, reductions, fusion)
        rows = Rows(fusion, first, *runs, aligner, tuple(across), nested)
        if nested and (reason := rows._why_ungrouped()):
            raise ScheduleError(reason)
        if across and not rows.is_inner:
            others = tuple(each for each in reductions if each not in across)
            rows = Rows(fusion, across[0], *_runs(across[0], reductions, fusion), aligner, others)
        if across and not rows.is_inner:
            raise ScheduleError("the reductions are over opposite axes of differing layouts")
        return rows

    def _why_ungrouped(self) -> str | None:
        nested = self.group_reductions
        if not self.readers_of(nested).intersection(self.full_outputs):
            return "the rows' results are reduced again, and that goes back over no row"
        if self.column_reductions or not self.is_inner or len({each.size for each in nested}) > 1:
            return "the rows' results are reduced again, but not in groups of whole rows"
        kept = [axis for axis in self.runs.axes if not axis.is_reduction()]
        if self.group == 1 or kept[-1].known_size % self.group:
            return "the rows whose results are reduced again are not neighbours"
        return None

    @property
    def group(self) -> int:
        """How many rows' results go into each of a group reduction's."""
        return self.count // self.group_reductions[0].size if self.group_reductions else 1

    @property
    def count(self) -> int:
        return self.reference.size

    @property
    def length(self) -> int:
        return math.prod(int(a.known_size) for a in self.reference.logical if a.is_reduction())

    @property
    def size(self) -> int:
        return self.reference.term_count

    @property
    def is_inner(self) -> bool:
        """Whether neighbours in memory are in the same row."""
        return bool(self.runs.axes) and self.runs.axes[-1].is_reduction()

    def is_ragged(self, vector: int) -> bool:
        """Whether some innermost run does not start and end on a vector's boundary."""
        sizes = [axis.known_size for axis in self.runs.axes[-1:]]
        return any(size % vector for size in (*sizes, *filter(None, self.strides[:-1])))

    def align(self, tensor: Tensor) -> Alignment | None:
        """Pair a tensor with all the reference's axes, or with those of its result."""
        axes = real_axes(self.reference.logical)
        if tensor.is_reduction or tensor.size == self.size:
            return self.aligner.align(tensor, axes)
        reduced = tuple(axis for axis in axes if axis.is_reduction())
        return self.aligner.align(tensor, real_axes(self.reference.axes), reduced)

    @cached_property
    def levels(self) -> Mapping[Value, int]:
        """For each value, how many row reductions must end, one after another, to give it."""
        levels: dict[Value, int] = dict.fromkeys(self.fusion.inputs, 0)
        for op in self.fusion.operations():
            is_step = op.output in self.row_reductions
            levels[op.output] = max((levels.get(v, 0) for v in op.inputs), default=0) + is_step
        return levels

    def readers_of(self, tensors: Sequence[Tensor]) -> set[Value]:
        """All that is computed from these."""
        found: set[Value] = set()
        for op in self.fusion.operations():
            if any(value in found or value in tensors for value in op.inputs):
                found.add(op.output)
        return found

    @cached_property
    def row_reductions(self) -> list[Tensor]:
        reductions = (each for each in self.fusion.tensors() if each.is_reduction and each.size)
        others = (*self.column_reductions, *self.group_reductions)
        return [each for each in reductions if each not in others]

    @property
    def full_outputs(self) -> list[Tensor]:
        """Those with an element for each element of each row, and not just one for the row."""
        return [each for each in self.fusion.outputs if each.size == self.size > self.count]

    @property
    def passes(self) -> int:
        """How many times a kernel goes over the rows."""
        last = [self.levels[each] + 1 for each in (*self.full_outputs, *self.column_reductions)]
        return max([*last, *(self.levels[each] for each in self.row_reductions)])

    def is_streamed(self, tensor: Tensor) -> bool:
        """Whether an input is too large to be only a weight, or a statistic of each row."""
        elements = tensor.distinct_bytes // tensor.dtype.itemsize
        return elements > max(self.count, self.length) or elements >= self.size > 0

    @cached_property
    def vector(self) -> int:
        """The elements in 16 bytes of the widest tensor that is streamed."""
        inputs = (each for each in self.fusion.inputs if isinstance(each, Tensor))
        streamed = [*filter(self.is_streamed, inputs), *self.full_outputs]
        return MAX_ALIGNMENT // max((each.dtype.itemsize for each in streamed), default=4)


def _runs(
    reference: Tensor, reductions: list[Tensor], fusion: Fusion
) -> tuple[LoopDomain, tuple[int | None, ...]]:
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
    runs.axes.sort(key=lambda axis: -abs(strides[axis] or math.inf))  # what repeats goes outside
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
    """An output's, if the reduction reads next to nothing, as a sum of a one-hot row does."""
    shape = tuple(int(axis.known_size) for axis in reference.logical)
    if read and read.distinct_bytes > reference.size * read.dtype.itemsize:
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
