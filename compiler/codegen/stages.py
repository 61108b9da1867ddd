"""The loop nests of a kernel: what each computes, and where that is kept."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compiler.ir.domain import BLOCK, GRID, IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.elements import Element, Step
from compiler.ir.graph import MemoryType, Tensor
from compiler.ir.index import ZERO, Index, Lookup, Variable
from compiler.ir.sizes import is_static, plain, reserve, round_up
from compiler.ir.solver import Solution

COORDINATES = dict(
    zip(GRID + BLOCK, ("bid_x", "bid_y", "bid_z", "tid_x", "tid_y", "tid_z"), strict=True)
)


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop that one thread runs. Axes spread over threads or blocks make no loop.

    Loops of one depth, kind and length have equal variables, so that nests can compare indices.
    """

    variable: Variable
    parallel: ParallelType


@dataclass(frozen=True)
class Buffer:
    """An array in registers or shared memory. Each of its axes comes with its length there."""

    name: str
    memory: MemoryType
    axes: tuple[tuple[IterDomain, int], ...]
    skew: tuple[int, int] = (1, 0)  # (n, gap): `gap` elements of padding follow every n rows

    @property
    def size(self) -> int:
        rows, gap = self.skew
        gaps = self.axes[0][1] // rows * gap if gap else 0
        # Dynamic sizes are rounded up, so that similar ones share a kernel.
        rooms = [n if is_static(n) else round_up(reserve(n), 16) for _, n in self.axes]
        return math.prod(max(room, 1) for room in rooms) + gaps

    def offset(self, indices: Mapping[IterDomain, Index]) -> Index:
        offset, (rows, gap) = ZERO, self.skew
        for axis, size in self.axes:
            offset = offset * size + indices[axis]
        return offset + indices[self.axes[0][0]] // rows * gap if gap else offset


@dataclass(eq=False)
class PersistentBuffer:
    """On-chip storage for a thread's share of a row, with one element for each iteration.

    Only the thread that filled an element reads it again.
    """

    element: Element
    name: str
    slot: Index | None = None  # in shared memory: this iteration's place in an array
    start: int = 0  # in shared memory: that array's offset in bytes
    size: int = 0
    register: str = ""  # in registers: the C++ for the element in a tile, once the fill is written


@dataclass(frozen=True, eq=False)
class Slab:
    """A copy in shared memory of the adjacent rows that one block takes of an input or output."""

    tensor: Tensor
    start: int  # its offset in shared memory, in bytes
    size: int  # in elements
    first: Index  # its first element's offset in the tensor

    @property
    def end(self) -> int:
        return self.start + plain(self.size) * self.tensor.dtype.itemsize


@dataclass(eq=False)
class Stage:
    """One loop nest. Outputs and reductions may share one; any other tensor has its own."""

    domain: LoopDomain
    solutions: dict[Tensor, Solution]
    loops: list[Loop]
    borrowed: int = 0  # this many leading loops belong to its readers
    steps: list[Step] = field(default_factory=list)
    stores: list[Element] = field(default_factory=list)  # to global memory
    keeps: dict[Element, Buffer] = field(default_factory=dict)  # written to on-chip buffers
    # The elements that it reads from other stages' buffers, each with its offset there.
    reads: dict[Element, tuple[Buffer, Index]] = field(default_factory=dict)
    # The persistent buffers that it fills. A stage that fills any computes nothing else.
    fills: list[PersistentBuffer] = field(default_factory=list)
    # The elements that it reads from persistent buffers.
    persistent: dict[Element, PersistentBuffer] = field(default_factory=dict)
    # For a stage that fills: the other inputs that its readers load, which it prefetches.
    upcoming: list[Element] = field(default_factory=list)
    # For a ragged reduction: the start and the end of a thread's range.
    bounds: tuple[Lookup, ...] = ()
    slabs: Mapping[Tensor, Slab] = field(default_factory=dict)  # which stand for global memory

    @property
    def tensor(self) -> Tensor:
        return next(iter(self.solutions))

    @property
    def solution(self) -> Solution:
        """The solutions of all the stage's tensors, merged. They have the same predicates."""
        first, *others = self.solutions.values()
        for other in others:
            first = Solution(
                other.indices | first.indices, first.predicates, other.parts | first.parts
            )
        return first

    @property
    def uses_loads_later(self) -> bool:
        """Whether its vectors are loaded under one predicate, and used under another."""
        return bool(self.persistent or self.fills) or self.tensor.loads_patches

    @property
    def reductions(self) -> list[Tensor]:
        return [] if self.fills else [tensor for tensor in self.solutions if tensor.is_reduction]

    @property
    def tile_start(self) -> int:
        """The depth at which the stage's own trailing unrolled and vectorized loops begin."""
        return max(first_unrolled([loop.parallel for loop in self.loops]), self.borrowed)


def coordinate(parallel: ParallelType, extent: int) -> Index:
    """The index of a thread or a block along one launch dimension.

    A block's shape is part of the source, so a thread's extent is static, and index arithmetic may
    rely on it.
    """
    return Index.of(Variable(COORDINATES[parallel], int(extent) if parallel in BLOCK else extent))


def tap_loops(taps: Sequence[Variable]) -> list[Loop]:
    return [Loop(tap, ParallelType.unroll) for tap in taps]


def thread_number(dimensions: Mapping[ParallelType, int]) -> Index:
    """A thread's linear index in its block."""
    number = ZERO
    for parallel in reversed(BLOCK):
        if (extent := dimensions[parallel]) > 1:
            number = number * extent + coordinate(parallel, extent)
    return number


def serial_axes(domain: LoopDomain) -> list[IterDomain]:
    """The axes that become loops."""
    return [axis for axis in real_axes(domain.axes) if axis.parallel not in COORDINATES]


def spread_axes(domain: LoopDomain) -> list[IterDomain]:
    """The axes that are spread over threads or blocks."""
    return [axis for axis in real_axes(domain.axes) if axis.parallel in COORDINATES]


def first_unrolled(kinds: Sequence[ParallelType]) -> int:
    """The position just after the last serial loop, or 0 if there is none."""
    serial = [place for place, kind in enumerate(kinds) if kind is ParallelType.serial]
    return serial[-1] + 1 if serial else 0
