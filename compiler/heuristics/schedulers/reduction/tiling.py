"""The reduction schedulers' parameters, and the loops that they make of a segment's rows."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.reduction.persistence import choose_persistent, weights
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.space import Knob, Params
from compiler.ir.domain import CLUSTER, IterDomain, LoopDomain, ParallelType
from compiler.ir.graph import Tensor
from compiler.ir.sizes import (
    ceil_div,
    ceil_power,
    dynamic,
    is_symbolic,
    larger,
    plain,
    reserve,
    typical,
)

_POWERS = tuple(2**n for n in range(11))
# With only powers of two, rows of 768, 5,120 or 7,168 elements would leave some threads idle.
THREADS = tuple(sorted({*_POWERS, *(n * 2**k for n in (96, 160, 224) for k in range(3)), 768}))
TILING_KNOBS = (
    Knob("threads", THREADS),
    Knob("rows", _POWERS),
    Knob("vector", (1, 2, 4, 8, 16)),
    Knob("unroll", (1, 2, 4, 8)),
    Knob("cluster", (1, 2, 4, 8)),
    Knob("split", (0, 1, 2, 3, 4, 8)),
)
HOLD = Knob("hold", ("registers", "shared", "nothing", "slab"))
PRELOAD = Knob("preload", (0, 1))
_SHORTEST_PEELED = 16  # vectors in a run; a shorter one would lose too much to its two ends
_PEELS_IN_A_RUN = 64  # a peel that is wider than a vector is at most about 1/64 of its run


@dataclass(frozen=True)
class Tiling:
    """How rows are divided among blocks, threads and vector lanes, and where they persist."""

    threads: int  # the threads of a block that share a row
    rows: int  # the rows in a block; in an outer reduction, the vectors of adjacent rows
    vector: int
    unroll: int = 1  # vectors in each iteration of a thread's loop, if it has one
    cluster: int = 1  # the blocks that share a row, and all-reduce their accumulators
    split: int = 0  # if not 0, so many blocks for each multiprocessor leave partial results
    hold: str = "nothing"  # where a row persists between the passes
    preload: int = 0  # if 1, a row in registers also loads its weights before the first pass

    @staticmethod
    def of(params: Params) -> Tiling:
        given = {"unroll": 1, "cluster": 1, "split": 0, **params}
        threads, rows, vector, unroll, cluster, split = (int(given[k.name]) for k in TILING_KNOBS)
        hold, preload = str(params.get(HOLD.name, "nothing")), int(params.get(PRELOAD.name, 0))
        return Tiling(threads, rows, vector, unroll, cluster, split, hold, preload)

    @property
    def block(self) -> int:
        return self.threads * self.rows

    @property
    def is_in_registers(self) -> bool:
        return self.hold in ("registers", "slab")

    def is_one_tile(self, rows: Rows) -> bool:
        """Whether a thread's loop over its share of a row is fully unrolled, as registers need."""
        return self.is_in_registers or bool(rows.column_reductions)

    def persistent(self, rows: Rows) -> tuple[Tensor, ...]:
        """The tensors that this tiling keeps on chip."""
        if self.hold == "nothing":
            return ()
        early = weights(rows) if self.preload and self.is_in_registers else ()
        return (*choose_persistent(rows, self.is_one_tile(rows)), *early)

    def params(self, knobs: tuple[Knob, ...]) -> Params:
        return {knob.name: getattr(self, knob.name) for knob in knobs}


@dataclass(frozen=True)
class Loops:
    """A tiling's loops, on the reference's axes. Every staged tensor imitates them."""

    domain: LoopDomain
    parts: IterDomain | None  # the loop that counts the partial results, if blocks leave any
    loops_over_rows: bool  # whether a block has a serial loop over its rows, around all the passes


def units(rows: Rows, vector: int) -> tuple[int, int]:
    """The number of rows and their length. Whichever is innermost in memory counts vectors."""
    run = plain(rows.runs.axes[-1].known_size) if rows.runs.axes else 1
    inner = rows.length if rows.is_inner else rows.count
    vectors = ceil_div(inner, vector)
    if rows.is_ragged(vector) and run:
        early = _peel_width(rows, vector) - 1 if is_peeled(rows, vector) else 0
        vectors = inner // run * ceil_div(run + early, vector)
    return (rows.count, vectors) if rows.is_inner else (vectors, rows.length)


class Nest:
    """Makes loops of the reference's axes, from the innermost out. It starts with the vectors.

    If `blocks` is given, the rows are first dealt in turn to so many blocks, which `vector` must
    divide. All of a block's rows are then misaligned alike, so their peel does not move a column
    from one thread to another.
    """

    def __init__(self, rows: Rows, vector: int, blocks: int = 0) -> None:
        self.loop = loop = rows.runs.branch()
        self.made: list[IterDomain] = []  # innermost first
        self.dealt: IterDomain | None = None  # the axis of those blocks
        # What is left of the kept axes and of the reduced ones.
        self.kept = [axis for axis in loop.axes if not axis.is_reduction()]
        self.along = [axis for axis in loop.axes if axis.is_reduction()]
        if inner := self.along if rows.is_inner else self.kept:
            if is_peeled(rows, vector):
                outer = loop.axes[:-1]
                if blocks:
                    self.kept[0], self.dealt = loop.split_axis(self.kept[0], blocks)
                    outer = [self.dealt]
                strides = zip(outer, rows.strides, strict=False)
                loop.peel(-1, _peel_width(rows, vector), {a: each or 0 for a, each in strides})
                inner[-1] = loop.axes[-1]
            elif not rows.is_ragged(vector):
                inner[:] = [loop.merge_axes(inner)]
            inner[-1] = self.take(inner[-1], vector, ParallelType.vectorize)

    def take(self, axis: IterDomain, size: int, parallel: ParallelType) -> IterDomain:
        """Makes a loop of `size` out of an axis, and returns the rest of that."""
        rest, taken = self.loop.split_axis(axis, size)
        taken.parallel = parallel
        self.made.append(taken)
        return rest

    def with_capacity(self, axis: IterDomain) -> IterDomain:
        """An axis that can be unrolled: if its size varies, a capacity with its tail predicated."""
        size = axis.known_size
        return self.widened(axis, reserve(size)) if is_symbolic(size) else axis

    def widened(self, axis: IterDomain, size: int) -> IterDomain:
        place = self.loop.axes.index(axis)
        self.loop.widen(place, size)
        return self.loop.axes[place]


def make_loops(rows: Rows, tiling: Tiling, target: Target) -> Loops:
    """Splits and parallelizes the reference's axes as a tiling says."""
    vector, parts, loops_over_rows, dealt = tiling.vector, None, False, 0
    count, length = units(rows, vector)
    blocks = ceil_div(count, tiling.rows)
    room = target.multiprocessors * tiling.split // tiling.cluster
    if rows.column_reductions and is_peeled(rows, vector):
        dealt = vector * _even_share(ceil_div(blocks, vector), room // vector)
    nest = Nest(rows, vector, dealt)
    loop, kept, along, made, take = nest.loop, nest.kept, nest.along, nest.made, nest.take
    near, far = ParallelType.block_x, ParallelType.block_y
    if along:
        rest = take(loop.merge_axes(along), tiling.threads, near if rows.is_inner else far)
        is_one_tile = tiling.is_one_tile(rows)
        if not is_one_tile:
            rest = take(rest, tiling.unroll, ParallelType.unroll)
        rest = take(rest, tiling.cluster, CLUSTER)
        if tiling.split and not rows.column_reductions:
            iterations = ceil_div(length, tiling.threads * tiling.unroll * tiling.cluster)
            rest = take(
                rest, _even_share(iterations, larger(room // blocks, 2)), ParallelType.grid_z
            )
            parts = made[-1]
        rest = nest.with_capacity(rest) if is_one_tile else rest
        rest.parallel = ParallelType.unroll if is_one_tile else ParallelType.serial
        made.append(rest)
    if rows.group > 1:
        made += rows.spread_groups(loop, kept)
    elif kept:
        rest = take(loop.merge_axes(kept), tiling.rows, far if rows.is_inner else near)
        if nest.dealt:
            made.append(parts := nest.dealt)
            parts.parallel, loops_over_rows = ParallelType.grid_x, not rest.is_unit
        elif rows.column_reductions:  # a block goes through many rows, and sums down its columns
            rest = take(rest, _even_share(blocks, max(room, 1)), ParallelType.grid_x)
            parts, loops_over_rows = made[-1], not rest.is_unit
        else:
            rest.parallel = ParallelType.grid_x
        made.append(rest)
    loop.axes = made[::-1]
    return Loops(loop, parts, loops_over_rows)


def _even_share(iterations: int, most: int) -> int:
    """How many parts to divide `iterations` into, given that there may be `most`.

    It is the fewest whose longest part is no longer than it would be with `most` parts.
    """
    if min(typical(iterations), typical(most)) <= 1:
        return 1
    return dynamic(larger(ceil_div(iterations, larger(ceil_div(iterations, most), 1)), 1))


def _peel_width(rows: Rows, vector: int) -> int:
    """The alignment, in elements, of the address that a peeled run starts from.

    A long run starts at a cache line, so that no two warps share a sector.
    """
    if rows.column_reductions:
        return vector
    line, run = 8 * rows.vector, typical(rows.runs.axes[-1].known_size)
    return max(min(line, ceil_power(run) // _PEELS_IN_A_RUN), vector)


def is_peeled(rows: Rows, vector: int) -> bool:
    """Whether each run's loop starts early, at an aligned address, so that it can use vectors.

    That suits long, contiguous runs that are misaligned. With column sums, the rows must be evenly
    spaced, and longer, since a block then takes no two adjacent ones.
    """
    *strides, step = rows.strides or (None,)
    if not rows.is_inner or step != 1:
        return False
    if rows.column_reductions and (len(strides) != 1 or not rows.is_two_way):
        return False
    known = [stride for stride in strides if stride is not None and stride >= 0]
    shortest = _SHORTEST_PEELED * (rows.vector if rows.column_reductions else vector)
    is_long = typical(rows.runs.axes[-1].known_size) >= shortest
    return is_long and known == strides and any(stride % vector for stride in known)
