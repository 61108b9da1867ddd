"""The loop nests of a kernel: what each computes, and where that is kept."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from compiler.codegen.elements import Element, Step
from compiler.ir.domain import BLOCK, GRID, IterDomain, LoopDomain, ParallelType
from compiler.ir.graph import MemoryType, Tensor
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.sizes import ceil_div, is_static
from compiler.ir.solver import Solution

COORDINATES = dict(
    zip(GRID + BLOCK, ("bid_x", "bid_y", "bid_z", "tid_x", "tid_y", "tid_z"), strict=True)
)


@dataclass(frozen=True)
class Loop:
    """A loop that one thread runs. Axes spread over threads or blocks make no loop."""

    variable: Variable
    parallel: ParallelType


@dataclass(frozen=True)
class Buffer:
    """On-chip storage. Each of its axes comes with the number of places along it."""

    name: str
    memory: MemoryType
    axes: tuple[tuple[IterDomain, int], ...]
    skew: tuple[int, int] = (1, 0)  # after every so many rows, so many elements are left unused

    @property
    def size(self) -> int:
        rows, gap = self.skew
        gaps = self.axes[0][1] // rows * gap if gap else 0
        # Similar dynamic sizes share a kernel.
        rooms = (n if is_static(n) else ceil_div(int(n), 16) * 16 for _, n in self.axes)
        return math.prod(max(room, 1) for room in rooms) + gaps

    def offset(self, indices: Mapping[IterDomain, Index]) -> Index:
        offset, (rows, gap) = ZERO, self.skew
        for axis, size in self.axes:
            offset = offset * size + indices[axis]
        return offset + indices[self.axes[0][0]] // rows * gap if gap else offset


@dataclass(eq=False)
class Stage:
    """One loop nest. Only plain outputs share one; a reduction or a buffered tensor has its own."""

    domain: LoopDomain
    solutions: dict[Tensor, Solution]
    loops: list[Loop]
    borrowed: int = 0  # this many leading loops belong to its readers
    steps: list[Step] = field(default_factory=list)
    stores: list[Element] = field(default_factory=list)  # to global memory
    keeps: dict[Element, Buffer] = field(default_factory=dict)
    reads: dict[Element, tuple[Buffer, Index]] = field(default_factory=dict)  # from others' keeps

    @property
    def tensor(self) -> Tensor:
        return next(iter(self.solutions))

    @property
    def solution(self) -> Solution:
        return self.solutions[self.tensor]

    @property
    def tile_start(self) -> int:
        """Where its own trailing unrolled and vectorized loops begin."""
        return max(first_unrolled([loop.parallel for loop in self.loops]), self.borrowed)


def serial_axes(domain: LoopDomain) -> list[IterDomain]:
    """The axes that become loops."""
    return [axis for axis in real_axes(domain) if axis.parallel not in COORDINATES]


def spread_axes(domain: LoopDomain) -> list[IterDomain]:
    """The axes that are spread over threads or blocks."""
    return [axis for axis in real_axes(domain) if axis.parallel in COORDINATES]


def real_axes(domain: LoopDomain) -> Iterator[IterDomain]:
    return (axis for axis in domain.axes if not axis.is_unit)


def first_unrolled(kinds: Sequence[ParallelType]) -> int:
    """Where the loops begin that have no serial one inside them."""
    serial = [place for place, kind in enumerate(kinds) if kind is ParallelType.serial]
    return serial[-1] + 1 if serial else 0
