"""Writes an epilogue as a pointwise nest over a tile of accumulators, for either matmul kernel.

The accumulators cross shared memory before the epilogue's arithmetic. Each thread then has whole
vectors of the output, so the pointwise generator can write the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from compiler.codegen.lowering import Lowered
from compiler.codegen.matmul.columns import Columns
from compiler.codegen.matmul.dataflow import Term
from compiler.codegen.matmul.domain import Domain, Reduced
from compiler.codegen.matmul.homes import follow, terms_of
from compiler.codegen.nests import NestWriter
from compiler.codegen.reductions import Accumulators
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, GRID, Axes, IterDomain, LoopDomain, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, plan_elements, scatter_step
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Operation, Tensor, as_tensor
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.ops.record import Pointwise
from compiler.ir.sizes import ceil_div, dynamic
from compiler.ir.solver import Solution, unflatten

_LONG_INSTRUCTIONS = 100
_OVERHANG = 1024  # the most by which a kernel's tiles pass an edge


@dataclass(frozen=True)
class Orientation:
    """How a kernel's tiles lie in the tensor of accumulators."""

    is_tall: bool  # the batch axes are merged into M
    is_split: bool  # the first axis counts the splits of K
    is_swapped: bool  # the kernel's M is the matmul's N
    domain: Domain
    is_grouped: bool = False  # the matmul's rows count from `group_start`, and stop at `group_end`
    terms: tuple[Term, ...] = ()  # the scales and the bias that go straight to the accumulators

    @property
    def along_m(self) -> bool:
        """Whether vectors run down the matmul's columns."""
        return self.domain.along_m

    @property
    def reduces_down(self) -> bool:
        """Whether a reduction combines vectors lane by lane, and not the lanes of each."""
        return (self.domain.reduced is Reduced.M) != self.along_m

    @property
    def is_transposed(self) -> bool:
        """Whether vectors run down the columns of the kernel's own tile."""
        return self.is_swapped != self.along_m

    def reduced_side(self, along_m: int, along_n: int) -> int:
        """Of two sizes along the kernel's own M and N, the one that a reduction goes along."""
        return along_m if (self.domain.reduced is Reduced.M) != self.is_swapped else along_n

    def sides(self, accumulators: Tensor) -> tuple[Axes, Axes, Axes]:
        """The axes that count matrices, those that go down the rows, and those along a vector."""
        splits, axes = accumulators.axes[: self.is_split], accumulators.axes[self.is_split :]
        first_row = 0 if self.is_tall else len(axes) - 2
        matrices, rows, columns = (*axes[:first_row], *splits), axes[first_row:-1], axes[-1:]
        return (matrices, columns, rows) if self.along_m else (matrices, rows, columns)

    def partial_sizes(self, accumulators: Tensor, span: int) -> tuple[int, int, int]:
        """The parts, matrices and positions of a reduction that leaves a result for each `span`."""
        matrices, tall, wide = self.sides(accumulators)
        folded, kept = (tall, wide) if self.reduces_down else (wide, tall)
        return ceil_div(size_of(folded), span), size_of(matrices), size_of(kept)

    def words(self, parts: int) -> str:
        """The end of a kernel's description, such as ", swapped, K in 4" for 4 parts of K."""
        return ", swapped" * self.is_swapped + f", K in {parts}" * (parts > 1)


@dataclass(eq=False)
class TileStage(Stage):
    """The loop nest over a part of a tile, in one section of the domain."""

    members: dict[Element, int] = field(default_factory=dict)  # which accumulator each read takes
    terms: dict[Tensor, Element] = field(default_factory=dict)  # of each reduction

    @property
    def uses_loads_later(self) -> bool:
        return True


def instruction_count(operations: Iterable[Operation]) -> int:
    """About how many instructions these ops take for one element."""
    return sum(
        _LONG_INSTRUCTIONS
        if (isinstance(op.kind, Pointwise) and op.kind.has_slow_path)
        or op.output.dtype is DataType.Double
        else op.kind.instructions // (1 + op.is_approximate)
        for op in operations
    )


def size_of(axes: Sequence[IterDomain]) -> int:
    return math.prod(axis.known_size for axis in axes)


def coordinate(name: str, axes: Sequence[IterDomain], step: int = 1) -> Index:
    """The index `name * step`, where the C++ variable `name` counts along some merged axes."""
    return Index.of(Variable(name, dynamic(ceil_div(size_of(axes) + _OVERHANG, step)))) * step


def in_group(place: Index, size: int) -> tuple[Index, Predicate]:
    """A place in the block's group, on the whole axis of `size`, and the test that it is inside."""
    start, end = (
        Index.of(Variable(f"group_{each}", dynamic(size + 1))) for each in ("start", "end")
    )
    return start + place, Predicate(start + place + end * -1, 0)


def paired(column: Index, member: int, distance: int, width: int) -> Index:
    """The matmul's column for one member of a pair, which is at `column` in the domain."""
    groups = column // dynamic(distance) if 2 * distance < width else ZERO
    return column + (groups + member) * dynamic(distance)


def epilogue_stages(
    after: Fusion, orientation: Orientation, loops: list[Loop], down: Index, suffix: str = ""
) -> list[TileStage]:
    """The stages that compute the epilogue `after` for part of a tile, one for each section.

    The C++ variables `matrix`, `row` and `vector` locate that part, the last two with `suffix` on
    their names. `down` is added to the row. The last input of `after` stands for the accumulators,
    and the last of `loops` is over a vector's lanes.
    """
    accumulators, lane, domain = as_tensor(after.inputs[-1]), loops[-1].variable, orientation.domain
    matrices, tall, wide = orientation.sides(accumulators)
    row = coordinate(f"row{suffix}", tall)
    vector = coordinate(f"vector{suffix}", wide, lane.extent)
    places, sides = [row + down, vector + Index.of(lane)], (tall, wide)
    inside = [
        Predicate.below(each, size_of(axes)) for each, axes in zip(places, sides, strict=True)
    ]
    if orientation.is_grouped:
        rows = int(domain.along_m)
        places[rows], inside[rows] = in_group(places[rows], size_of(sides[rows]))
    below, along = places
    indices: dict[IterDomain, Index] = {}
    for index, group in ((coordinate("matrix", matrices), matrices), (below, tall), (along, wide)):
        indices.update(zip(group, unflatten(index, group), strict=True))
    start = tuple(indices[axis] for axis in accumulators.axes)
    bounds = dict(zip(inside, (tall[-1], wide[-1]), strict=True))
    if not domain.sections:
        return [_stage(after, [start], bounds, loops, None)]

    *leading, column = start
    distance, width, stages = domain.distance, accumulators.shape[-1], []
    columns = [paired(column, n, distance, width) for n in (0, 1)] if distance else [column]
    bounds = {each: axis for each, axis in bounds.items() if axis is not accumulators.axes[-1]}
    for first, end in domain.sections:
        within = [Predicate.below(column, dynamic(end))]
        within += [Predicate.not_negative(column + -dynamic(first))] if first else []
        (counter,), numbers = (row if domain.along_m else vector).variables, np.arange(first, end)
        counters = {counter: numbers // lane.extent, lane: numbers % lane.extent}
        if domain.along_m:
            counters = {**dict.fromkeys(down.variables, 0 * numbers), counter: numbers}
        predicates = bounds | dict.fromkeys(within, accumulators.axes[-1])
        starts = [(*leading, each) for each in columns]
        stages.append(_stage(after, starts, predicates, loops, Columns(counters)))
    return stages


def _stage(
    after: Fusion,
    starts: Sequence[tuple[Index, ...]],
    predicates: dict[Predicate, IterDomain],
    loops: list[Loop],
    columns: Columns | None,
) -> TileStage:
    """The stage for the elements whose homes are the accumulators at `starts`, in some columns."""
    accumulators, solution = as_tensor(after.inputs[-1]), Solution({}, predicates)
    homes = [follow(after, accumulators, each).of for each in starts]
    terms = {t: homes[0][terms_of(t)][0] for t in after.outputs if t.is_reduction}
    undecided = columns.undecided if columns else None
    stores, scatters = list[Element](), list[Step]()
    for output in (each for each in after.outputs if each not in terms):
        for home in (each for own in homes for each in own[terms_of(output)]):
            if (mask := undecided(home.mask) if undecided else home.mask) is None:
                continue
            if (op := output.definition) and op.is_scatter:
                scatters.append(scatter_step(op, solution, home.index, mask))
            stores.append(
                scatters[-1].element if output.is_collective else replace(home, mask=mask)
            )
    computed = [each for each in stores if not each.tensor.is_collective]
    computed += (each for step in scatters for each in step.operands if isinstance(each, Element))
    steps = plan_elements([*computed, *terms.values()], solution, undecided=undecided) + scatters

    def member(read: Element) -> int:
        """Indices may be spelled in any way, but the domain has shown each to be a member's."""
        if columns is None:
            return 0
        gaps = columns.values(read.index[-1] + starts[0][-1] * -1)
        return int(gaps[columns.where(read.mask)].any())

    members = {s.element: member(s.element) for s in steps if s.element.tensor is accumulators}
    solutions = dict.fromkeys(after.outputs, solution)
    return TileStage(
        LoopDomain.over(()),
        solutions,
        loops,
        steps=steps,
        stores=stores,
        members=members,
        terms=terms,
    )


def vector_stages(after: Fusion, orientation: Orientation, lanes: int) -> list[TileStage]:
    """The epilogue's stages for a single vector of this many lanes."""
    loop = Loop(Variable("v0", lanes, is_lane=True), ParallelType.vectorize)
    return epilogue_stages(after, orientation, [loop], ZERO)


def aligned_lanes(after: Fusion, orientation: Orientation, most: int) -> int:
    """The widest vector, up to `most` lanes, that one store can write to the last output.

    With wider vectors, neighbouring threads would not store to neighbouring addresses.
    """
    while most > 1:
        stage = vector_stages(after, orientation, most)[-1]
        places = (Place.of(each, "") for each in stage.stores[-1:])
        if all(each.aligned_width(stage.loops[-1].variable) == most for each in places):
            break
        most //= 2
    return most


def overwritable(after: Fusion, orientation: Orientation) -> Iterator[tuple[int, int]]:
    """Yields the (output, input) pairs, by position, in which the output may overwrite the input.

    The thread that stores an element has then been the only one to read what was there.
    """
    if orientation.domain.sections or orientation.is_split or after.updates():
        return
    stored = {(t.dtype, t.size) for t in after.outputs if not t.is_reduction}
    inputs = (t for t in after.inputs[:-1] if isinstance(t, Tensor) and (t.dtype, t.size) in stored)
    dense = [
        t for t in inputs if t.layout.alignment == MAX_ALIGNMENT and t.layout.span == (0, t.size)
    ]
    for stage in vector_stages(after, orientation, 1) if dense else ():
        for source in dense:
            read = {each.element.address for each in stage.steps if each.element.tensor is source}
            for each in stage.stores:
                if read == {each.address} and each.tensor.dtype is source.dtype:
                    yield after.outputs.index(each.tensor), after.inputs.index(source)


def take_accumulators(
    stage: TileStage, values: TileValues, registers: Callable[[int], str]
) -> None:
    """Makes every read of the accumulators use the C++ that `registers` gives for its member."""
    values.loaded.update({read: registers(member) for read, member in stage.members.items()})


def write_vectors(
    stage: TileStage, values: TileValues, accumulators: Accumulators, writer: Writer
) -> None:
    """Writes an epilogue's arithmetic and stores, for which `values` has made the loads."""
    dimensions = dict.fromkeys(GRID + BLOCK, 1)
    nests = NestWriter(values.names, Lowered([stage], dimensions, 1, 0, []), writer)
    accumulators.start_iteration()
    with writer.loops(stage.loops[:-1]):
        nests.vector(stage, accumulators, values, stage.loops[-1:], list(stage.solution.predicates))
    accumulators.finish_iteration()
