"""Writes an epilogue as a pointwise nest over a tile of accumulators, for either matmul kernel.

The accumulators cross shared memory before the epilogue's arithmetic. Each thread then has whole
vectors of the output, so the pointwise generator can write the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compiler.codegen.lowering import Lowered
from compiler.codegen.matmul.dataflow import follow
from compiler.codegen.nests import NestWriter
from compiler.codegen.reductions import Accumulators
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, GRID, IterDomain, LoopDomain, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import Fusion, Operation, as_tensor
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
    along_m: bool  # vectors run down the matmul's columns
    # The `paired_bias`, if the bias is added straight to the accumulators.
    bias: tuple[int, int] | None = None

    @property
    def is_transposed(self) -> bool:
        """Whether vectors run down the columns of the kernel's own tile."""
        return self.is_swapped != self.along_m

    def words(self, parts: int) -> str:
        """The end of a kernel's description, such as ", swapped, K in 4" for 4 parts of K."""
        return ", swapped" * self.is_swapped + f", K in {parts}" * (parts > 1)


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


def epilogue_stage(
    after: Fusion, orientation: Orientation, loops: list[Loop], down: Index, suffix: str = ""
) -> Stage:
    """The stage that computes the epilogue `after` for part of a tile.

    The C++ variables `matrix`, `row` and `vector` locate that part, the last two with `suffix` on
    their names. `down` is added to the row. The last input of `after` stands for the accumulators,
    and the last of `loops` is over a vector's lanes.
    """
    accumulators, lane = as_tensor(after.inputs[-1]), loops[-1].variable
    splits, axes = (
        accumulators.axes[: orientation.is_split],
        accumulators.axes[orientation.is_split :],
    )
    first_row = 0 if orientation.is_tall else len(axes) - 2
    matrices, sides = (*axes[:first_row], *splits), [axes[first_row:-1], axes[-1:]]
    tall, wide = sides[::-1] if orientation.along_m else sides

    row = coordinate(f"row{suffix}", tall) + down
    column = coordinate(f"vector{suffix}", wide, lane.extent) + Index.of(lane)
    indices: dict[IterDomain, Index] = {}
    for index, group in ((coordinate("matrix", matrices), matrices), (row, tall), (column, wide)):
        indices.update(zip(group, unflatten(index, group), strict=True))
    predicates = {
        Predicate.below(row, size_of(tall)): tall[-1],
        Predicate.below(column, size_of(wide)): wide[-1],
    }
    solution = Solution({}, predicates)

    found = follow(after, accumulators, tuple(indices[axis] for axis in accumulators.axes))
    stores = [Element(output, found[output]) for output in after.outputs]
    solutions = dict.fromkeys(after.outputs, solution)
    steps = plan_elements(stores, solution)
    return Stage(LoopDomain.over(()), solutions, loops, steps=steps, stores=stores)


def vector_stage(after: Fusion, orientation: Orientation, lanes: int) -> Stage:
    """The epilogue's stage for a single vector of this many lanes."""
    loop = Loop(Variable("v0", lanes, is_lane=True), ParallelType.vectorize)
    return epilogue_stage(after, orientation, [loop], ZERO)


def aligned_lanes(after: Fusion, orientation: Orientation, most: int) -> int:
    """The widest vector, up to `most` lanes, that one store can write to the last output.

    With wider vectors, neighbouring threads would not store to neighbouring addresses.
    """
    while most > 1:
        stage = vector_stage(after, orientation, most)
        if Place.of(stage.stores[-1], "").aligned_width(stage.loops[-1].variable) == most:
            break
        most //= 2
    return most


def take_accumulators(after: Fusion, stage: Stage, values: TileValues, registers: str) -> None:
    """Makes every read of the accumulators in a stage use the C++ expression `registers`.

    Their indices may be spelled differently, but `follow` has shown that each is the thread's own.
    """
    own = (step.element for step in stage.steps if step.element.tensor is after.inputs[-1])
    values.loaded.update(dict.fromkeys(own, registers))


def write_vectors(stage: Stage, values: TileValues, writer: Writer) -> None:
    """Writes an epilogue's arithmetic and stores, for which `values` has made the loads."""
    dimensions = dict.fromkeys(GRID + BLOCK, 1)
    nests = NestWriter(values.names, Lowered([stage], dimensions, 1, 0, []), writer)
    accumulators = Accumulators(writer, nests.names, dimensions, stage)
    with writer.loops(stage.loops[:-1]):
        nests.vector(stage, accumulators, values, stage.loops[-1:], list(stage.solution.predicates))
