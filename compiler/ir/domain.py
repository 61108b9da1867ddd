"""Axes, and the loop domains that splits, merges and resizes make of them."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from compiler.errors import ScheduleError, ShapeError
from compiler.ir.sizes import ceil_div, is_one, is_size, is_static, plain

_SERIAL_NUMBERS = itertools.count()


class AxisKind(enum.Enum):
    """An axis's role in its tensor. The value is its letter in the printed IR."""

    ITERATION = "i"
    BROADCAST = "b"  # of size 1, and stretches to match its neighbours
    REDUCTION = "r"
    SYMBOLIC = "s"  # until concretization: a broadcast if its size comes to 1, else an iteration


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
    unswitch = "unroll"  # noqa: PIE796 (an unrolled loop already has a copy that has no predicates)


GRID = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)
BLOCK = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)
CLUSTER = ParallelType.grid_y  # blocks that reduce along this dimension form one cluster


@dataclass(eq=False, repr=False)
class IterDomain:
    """One axis. Axes compare by identity: in x + x.T two of equal size index differently."""

    size: int | None  # None until a call gives it
    kind: AxisKind = AxisKind.ITERATION
    parallel: ParallelType = ParallelType.serial
    is_expanded: bool = False  # whether one value repeats along it, as after `expand`
    start: int = 0  # for a slice or a pad: the operand's position that this axis starts at
    definition: Split | Merge | None = None
    original: IterDomain | None = None  # for a copy of a borrowed axis: that axis
    number: int = field(default_factory=_SERIAL_NUMBERS.__next__)

    def __repr__(self) -> str:
        return f"{self.kind.value}{self.number}{{{'?' if self.size is None else self.size}}}"

    @staticmethod
    def new_broadcast() -> IterDomain:
        """A fresh axis of size 1, which any loop domain may hold."""
        return IterDomain(1, AxisKind.BROADCAST)

    @property
    def known_size(self) -> int:
        assert self.size is not None, "the fusion has not been concretized"
        return self.size

    @property
    def is_unit(self) -> bool:
        """Whether the size is 1 in every launch of the kernel, and not just in this one."""
        return is_one(self.size)

    def copy(self, kind: AxisKind | None = None) -> IterDomain:
        return IterDomain(self.size, kind or self.kind, is_expanded=self.is_expanded)

    def extent(self) -> int | None:
        """The size as a plain int, or None if it is unknown until a call gives it."""
        return None if self.size is None else plain(self.size)

    def is_reduction(self) -> bool:
        return self.kind is AxisKind.REDUCTION

    def is_broadcast(self) -> bool:
        return self.kind is AxisKind.BROADCAST

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize takes a ParallelType, not {parallel_type!r}")
        self.parallel = parallel_type


Axes = tuple[IterDomain, ...]
AxisPairs = dict[IterDomain, IterDomain]


def real_axes(axes: Iterable[IterDomain]) -> Axes:
    """The axes whose size is not statically 1."""
    return tuple(axis for axis in axes if not axis.is_unit)


@dataclass(frozen=True)
class Step:
    """One transform of a loop domain, which replaces the `sources` axes with the `results`."""

    sources: Axes
    results: Axes


@dataclass(frozen=True)
class Split(Step):
    """One axis becomes [outer, inner]. `factor` is the size of the inner one if `inner_split`."""

    factor: int
    inner_split: bool

    @property
    def is_exact(self) -> bool:
        """Whether outer * inner is known to be the whole size, so that no predicate is needed."""
        (whole,), factor = self.sources, self.factor
        # Whether a dynamic size is a multiple of a tile is luck, which must not shape the source.
        can_tell = is_static(whole.known_size) or not is_static(factor)
        divides = can_tell and not whole.known_size % factor
        return divides or is_one(factor) or whole.is_broadcast()


@dataclass(frozen=True)
class Merge(Step):
    """Two axes, [outer, inner], become one."""


@dataclass(frozen=True)
class Resize(Step):
    """An axis is replaced by one that contains it, and may extend past either end.

    That is usually another tensor's axis. `path` has the axes of the slices and pads between the
    two, each with 1 if it lies on the way to a producer and -1 on the way to a consumer.
    """

    path: tuple[tuple[IterDomain, int], ...]

    @property
    def offset(self) -> int:
        """The position in the resulting axis at which the source axis starts."""
        return sum(sign * axis.start for axis, sign in self.path)


@dataclass(frozen=True)
class Regroup(Step):
    """Axes are replaced by those on the other side of a reshape."""


@dataclass(frozen=True)
class Peel(Step):
    """An axis starts up to `width - 1` elements early, at an address that `width` divides.

    The address is that of the axis's first element: the sum of index * stride over `strides`.
    """

    width: int
    strides: tuple[tuple[IterDomain, int], ...]


def position(axis: int, rank: int) -> int:
    """An axis number, which may count from the end, as a position from the start."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or abs(axis) >= 2**63:
        raise TypeError(f"an axis must be an int of 64 bits, not {axis!r}")
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def positions(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """The `position` of each axis number. No axis may be named twice."""
    found = tuple(position(axis, rank) for axis in axes)
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {list(found)} name one axis twice")
    return found


@dataclass(eq=False, repr=False)
class LoopDomain:
    """The loops that walk a tensor, with the axes that they started from and the steps since."""

    roots: Axes  # the tensor's own axes, before any step
    axes: list[IterDomain]
    steps: list[Step] = field(default_factory=list)
    extras: Axes = ()  # broadcasts that it also started from

    def __repr__(self) -> str:
        return f"{self.axes}, from {[*self.roots, *self.extras]}"

    @staticmethod
    def over(roots: Sequence[IterDomain]) -> LoopDomain:
        return LoopDomain(tuple(roots), list(roots))

    def branch(self) -> LoopDomain:
        """A copy with the same axes and steps, which can be transformed without changing this."""
        return LoopDomain(self.roots, list(self.axes), list(self.steps), self.extras)

    def all_ids(self) -> list[IterDomain]:
        """Every axis, each after those that it was made from."""
        return [*self.roots, *self.extras, *(axis for step in self.steps for axis in step.results)]

    def axis(self, index: int) -> IterDomain:
        return self.axes[position(index, len(self.axes))]

    def split(self, axis: int, factor: int, inner_split: bool = True) -> None:
        self._split(self.axis(axis), factor, inner_split)

    def merge(self, outer: int, inner: int) -> None:
        outer, inner = positions((outer, inner), len(self.axes))
        self._merge(self.axes[outer], self.axes[inner])

    def split_axis(
        self, axis: IterDomain, factor: int, inner_split: bool = True
    ) -> tuple[IterDomain, IterDomain]:
        outer, inner = self._split(axis, factor, inner_split).results
        return outer, inner

    def merge_axes(self, axes: Sequence[IterDomain]) -> IterDomain:
        return functools.reduce(lambda outer, inner: self._merge(outer, inner).results[0], axes)

    def peel(self, axis: int, width: int, strides: Mapping[IterDomain, int]) -> None:
        self._peel(self.axis(axis), width, strides)

    def widen(self, axis: int, size: int) -> None:
        """Lengthens a loop to `size`. A predicate masks the surplus iterations."""
        short = self.axis(axis)
        kind = AxisKind.REDUCTION if short.is_reduction() else AxisKind.ITERATION
        self._take(Resize((short,), (IterDomain(size, kind),), path=()))

    def reorder(self, old_to_new: Mapping[int, int]) -> None:
        rank = len(self.axes)
        olds, news = positions(old_to_new, rank), positions(old_to_new.values(), rank)
        moved = {new: self.axes[old] for old, new in zip(olds, news, strict=True)}
        others = iter([axis for old, axis in enumerate(self.axes) if old not in olds])
        self.axes = [moved[new] if new in moved else next(others) for new in range(rank)]

    def follow(
        self, model: LoopDomain, counterparts: AxisPairs, twins: AxisPairs | None = None
    ) -> AxisPairs:
        """Repeats the steps and the loop order of `model` on this domain.

        `counterparts` maps the model's axes to this domain's, and is returned with the axes that
        the steps make added. A merge with an unpaired axis is skipped. When a graph is replayed,
        `twins` maps the axes of all its tensors to their copies, and this becomes an exact copy of
        the model.
        """
        paired: AxisPairs = {}

        def pair(axes: Axes, own: Axes) -> None:
            paired.update(zip(axes, own, strict=True))
            for axis in axes if twins is not None else ():
                if axis.is_reduction() != paired[axis].is_reduction():  # as after an rfactor
                    paired[axis].kind = axis.kind

        def twin(axis: IterDomain) -> IterDomain:
            return twins.get(axis, axis) if twins else axis

        pair(tuple(counterparts), tuple(counterparts.values()))
        extras = tuple(IterDomain.new_broadcast() for _ in model.extras)
        pair(model.extras, extras)
        self.extras, self.axes = self.extras + extras, [*self.axes, *extras]
        for step in model.steps:
            own = tuple(paired[axis] for axis in step.sources if axis in paired)
            if isinstance(step, Merge) and len(own) == 1:
                pair(step.results, own)
            elif len(own) < len(step.sources):
                continue
            elif isinstance(step, Merge):
                pair(step.results, self._merge(*own).results)
            elif isinstance(step, Split):
                pair(step.results, self._split(own[0], step.factor, step.inner_split).results)
            elif isinstance(step, Peel):
                strides = {paired[axis]: stride for axis, stride in step.strides}
                pair(step.results, self._peel(own[0], step.width, strides).results)
            else:
                is_reduced = any(axis.is_reduction() for axis in own)
                kind = AxisKind.REDUCTION if is_reduced else AxisKind.ITERATION
                originals = (twin(axis.original or axis) for axis in step.results)
                results = tuple(IterDomain(each.size, kind, original=each) for each in originals)
                if isinstance(step, Resize):
                    self._take(Resize(own, results, tuple((twin(a), s) for a, s in step.path)))
                else:
                    self._take(Regroup(own, results))
                pair(step.results, results)
        leading = [paired[axis] for axis in model.axes if axis in paired]
        self.axes = leading + [axis for axis in self.axes if axis not in leading]
        return paired

    def imitate(
        self, model: LoopDomain, counterparts: AxisPairs, twins: AxisPairs | None = None
    ) -> AxisPairs:
        """Does what `follow` does, and also copies the model's parallel types."""
        paired = self.follow(model, counterparts, twins)
        for axis in model.axes:
            if axis in paired:
                paired[axis].parallel = axis.parallel
        return paired

    def _split(self, whole: IterDomain, factor: int, inner_split: bool) -> Split:
        if isinstance(factor, bool) or not is_size(factor):
            raise TypeError(f"a split factor must be an int, not {factor!r}")
        if factor < 1:
            raise ScheduleError(f"a split factor must be at least 1, not {factor}")
        rest = None if whole.size is None else ceil_div(whole.size, factor)
        sizes = (rest, factor) if inner_split else (factor, rest)
        if whole.is_broadcast():
            sizes = (1, 1)
        outer, inner = (IterDomain(size, whole.kind) for size in sizes)
        outer.definition = inner.definition = Split((whole,), (outer, inner), factor, inner_split)
        self._take(outer.definition)
        return outer.definition

    def _merge(self, outer: IterDomain, inner: IterDomain) -> Merge:
        kinds = [axis.kind for axis in (outer, inner) if not axis.is_broadcast()]
        if AxisKind.REDUCTION in kinds and len(set(kinds)) > 1:
            raise ScheduleError("cannot merge a reduced axis with one that is kept")
        size = None if outer.size is None or inner.size is None else outer.size * inner.size
        whole = IterDomain(size, kinds[0] if kinds else AxisKind.BROADCAST)
        whole.definition = Merge((outer, inner), (whole,))
        self._take(whole.definition)
        return whole.definition

    def _peel(self, row: IterDomain, width: int, strides: Mapping[IterDomain, int]) -> Peel:
        widened = IterDomain(row.known_size + (width - 1), row.kind)
        self._take(step := Peel((row,), (widened,), width, tuple(strides.items())))
        return step

    def _take(self, step: Step) -> None:
        """Applies a step: its results go where the first of its sources was."""
        for axis in step.sources:
            if axis.parallel is not ParallelType.serial:
                raise ScheduleError(
                    f"this axis already runs as {axis.parallel.name}: split and merge first, "
                    "and parallelize last"
                )
        place = min(map(self.axes.index, step.sources))
        self.axes = [axis for axis in self.axes if axis not in step.sources]
        self.axes[place:place] = step.results
        self.steps.append(step)
