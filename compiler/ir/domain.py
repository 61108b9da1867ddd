"""Axes, and the loop domains that splits and merges make of them."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compiler.errors import ScheduleError, ShapeError
from compiler.ir.index import Dynamic, ceil_div


class AxisKind(enum.Enum):
    ITERATION = "i"
    BROADCAST = "b"  # of size 1, and stretches to match its neighbours
    REDUCTION = "r"


class ParallelType(enum.Enum):
    """How a loop runs. `grid_*` spread it over CUDA blocks, `block_*` over a block's threads."""

    serial = "serial"
    grid_x = "blockIdx.x"
    grid_y = "blockIdx.y"
    grid_z = "blockIdx.z"
    block_x = "threadIdx.x"
    block_y = "threadIdx.y"
    block_z = "threadIdx.z"
    vectorize = "vectorize"
    unroll = "unroll"


GRID = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)
BLOCK = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)


@dataclass(eq=False)
class IterDomain:
    """One axis. Axes compare by identity: in x + x.T two of equal size index differently."""

    size: int | None  # None while it is symbolic
    kind: AxisKind = AxisKind.ITERATION
    parallel: ParallelType = ParallelType.serial

    @property
    def known_size(self) -> int:
        assert self.size is not None, "the fusion has not been concretized"
        return self.size

    @property
    def is_unit(self) -> bool:
        """Whether its size is 1 in every launch, and not just in this one."""
        return self.size == 1 and not isinstance(self.size, Dynamic)

    def copy(self, kind: AxisKind | None = None) -> IterDomain:
        return IterDomain(self.size, kind or self.kind)

    def is_reduction(self) -> bool:
        return self.kind is AxisKind.REDUCTION

    def is_broadcast(self) -> bool:
        return self.kind is AxisKind.BROADCAST

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize takes a ParallelType, not {parallel_type!r}")
        self.parallel = parallel_type


@dataclass(frozen=True)
class Split:
    """`whole` becomes [outer, inner]. `factor` is the size of the inner one if `inner_split`."""

    whole: IterDomain
    outer: IterDomain
    inner: IterDomain
    factor: int
    inner_split: bool

    @property
    def is_exact(self) -> bool:
        """Whether the two parts never overshoot, whatever the run-time sizes."""
        size = self.whole.known_size
        divides = not isinstance(size, Dynamic) and size % self.factor == 0
        return divides or self.factor == 1 or self.whole.is_broadcast()


@dataclass(frozen=True)
class Merge:
    """[outer, inner] become `whole`."""

    whole: IterDomain
    outer: IterDomain
    inner: IterDomain


Step = Split | Merge
AxisPairs = dict[IterDomain, IterDomain]


def position(axis: int, rank: int) -> int:
    """An axis number, which may count from the end, as a position from the start."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"an axis must be an int, not {axis!r}")
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def positions(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    found = tuple(position(axis, rank) for axis in axes)
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {list(found)} name one axis twice")
    return found


@dataclass(eq=False)
class LoopDomain:
    """The loops that walk a tensor, with the axes that they started from and the steps since."""

    roots: tuple[IterDomain, ...]
    axes: list[IterDomain]
    steps: list[Step] = field(default_factory=list)

    @staticmethod
    def over(roots: Sequence[IterDomain]) -> LoopDomain:
        return LoopDomain(tuple(roots), list(roots))

    def axis(self, index: int) -> IterDomain:
        return self.axes[position(index, len(self.axes))]

    def split(self, axis: int, factor: int, inner_split: bool = True) -> None:
        self._split(self.axis(axis), factor, inner_split)

    def merge(self, outer: int, inner: int) -> None:
        outer, inner = positions((outer, inner), len(self.axes))
        self._merge(self.axes[outer], self.axes[inner])

    def reorder(self, old_to_new: Mapping[int, int]) -> None:
        rank = len(self.axes)
        olds, news = positions(old_to_new, rank), positions(old_to_new.values(), rank)
        moved = {new: self.axes[old] for old, new in zip(olds, news, strict=True)}
        others = iter([axis for old, axis in enumerate(self.axes) if old not in olds])
        self.axes = [moved[new] if new in moved else next(others) for new in range(rank)]

    def follow(
        self, model: LoopDomain, counterparts: AxisPairs, same_kinds: bool = False
    ) -> AxisPairs:
        """Repeat the model's steps and order on the axes that `counterparts` pairs with its own.

        Returns the pairs, extended to the new axes. A merge with an unpaired axis is passed over.
        """
        paired: AxisPairs = {}

        def pair(axis: IterDomain, own: IterDomain) -> None:
            paired[axis] = own
            if same_kinds:
                own.kind = axis.kind

        for axis, own in counterparts.items():
            pair(axis, own)
        for step in model.steps:
            if isinstance(step, Merge):
                parts = [paired[part] for part in (step.outer, step.inner) if part in paired]
                if parts:
                    pair(step.whole, self._merge(*parts).whole if len(parts) == 2 else parts[0])
            elif step.whole in paired:
                made = self._split(paired[step.whole], step.factor, step.inner_split)
                pair(step.outer, made.outer)
                pair(step.inner, made.inner)
        leading = [paired[axis] for axis in model.axes if axis in paired]
        self.axes = leading + [axis for axis in self.axes if axis not in leading]
        return paired

    def imitate(
        self, model: LoopDomain, counterparts: AxisPairs, same_kinds: bool = False
    ) -> AxisPairs:
        """`follow` the model, and take its parallel types too."""
        paired = self.follow(model, counterparts, same_kinds)
        for axis in model.axes:
            if axis in paired:
                paired[axis].parallel = axis.parallel
        return paired

    def _split(self, whole: IterDomain, factor: int, inner_split: bool) -> Split:
        if isinstance(factor, bool) or not isinstance(factor, int):
            raise TypeError(f"a split factor must be an int, not {factor!r}")
        if factor < 1:
            raise ScheduleError(f"a split factor must be at least 1, not {factor}")
        _require_serial(whole)
        rest = None if whole.size is None else ceil_div(whole.size, factor)
        sizes = (rest, factor) if inner_split else (factor, rest)
        if whole.is_broadcast():
            sizes = (1, 1)
        outer, inner = (IterDomain(size, whole.kind) for size in sizes)
        place = self.axes.index(whole)
        self.axes[place : place + 1] = [outer, inner]
        self.steps.append(step := Split(whole, outer, inner, factor, inner_split))
        return step

    def _merge(self, outer: IterDomain, inner: IterDomain) -> Merge:
        _require_serial(outer, inner)
        if {outer.kind, inner.kind} == {AxisKind.ITERATION, AxisKind.REDUCTION}:
            raise ScheduleError("cannot merge a reduced axis with one that is kept")
        size = None if outer.size is None or inner.size is None else outer.size * inner.size
        whole = IterDomain(size, inner.kind if outer.is_broadcast() else outer.kind)
        first, second = sorted((self.axes.index(outer), self.axes.index(inner)))
        self.axes[first] = whole
        del self.axes[second]
        self.steps.append(step := Merge(whole, outer, inner))
        return step


def _require_serial(*axes: IterDomain) -> None:
    for axis in axes:
        if axis.parallel is not ParallelType.serial:
            raise ScheduleError(
                f"this axis already runs as {axis.parallel.name}: split and merge first, "
                "and parallelize last"
            )
