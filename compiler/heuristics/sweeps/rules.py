"""The default tilings, and the others that are worth measuring."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from compiler.codegen.limits import MAX_THREADS, SCRATCH_BYTES
from compiler.heuristics.problem import Target
from compiler.heuristics.sweeps.held import choose_held, held_bytes, weights
from compiler.heuristics.sweeps.rows import Rows
from compiler.heuristics.sweeps.tiling import Tiling, units
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import ceil_div, ceil_power, clamp, round_up

_BUSY_THREADS = 1024  # on each multiprocessor, to keep enough loads on their way
_REGISTER_BYTES = 64  # that a thread holds by default
_MOST_BLOCK_BYTES = 64 * 1024  # held in shared memory, if three blocks are to take turns there
_MOST_CLUSTER = 8
_SHORT_WAIT = 16  # vectors for a thread; fewer take less time than another launch would


def streaming(rows: Rows, target: Target, may_split: bool = True) -> Tiling:
    """For sweeps that hold nothing: few threads for a row, unless the GPU would then be idle."""
    vector, busy = _vector(rows), target.multiprocessors * _BUSY_THREADS
    while not rows.is_inner and vector > 1 and rows.size < busy * vector * 4:
        vector //= 2  # so few columns, as of partial results, would go to few blocks
    count, length = units(rows, vector)
    if rows.is_inner:
        threads = clamp(ceil_power(length) // 8, min(ceil_power(length), 8), 256)
        most = 512
    else:
        threads, most = 1, 256 // min(ceil_power(count), 8)
    while count * threads < busy and threads < min(most, length):
        threads *= 2
    tiling = _filled(Tiling(threads, 1, vector), count, 128 if rows.is_inner else 256)

    each = ceil_div(length, threads)
    if each > _SHORT_WAIT and 2 * count * threads < busy:
        wanted = ceil_power(ceil_div(busy, 2 * count * threads))
        cluster = min(wanted, ceil_power(each) // 4, _most_cluster(target))
        if cluster == wanted or each <= cluster * _SHORT_WAIT or not may_split:
            tiling, each = replace(tiling, cluster=cluster), ceil_div(each, cluster)
        else:
            tiling = replace(tiling, split=min(_BUSY_THREADS // _block(tiling), 8))
    return replace(tiling, unroll=min(ceil_power(each), 4))


def holding(rows: Rows, target: Target) -> Tiling:
    """The nearest memory that holds a row: registers, shared memory, or that of a cluster."""
    if rows.column_reductions:
        return _two_way(rows, target)
    vector = _vector(rows)
    count, length = units(rows, vector)
    least_rows = 1 if rows.is_inner else min(ceil_power(count), 4)  # two sectors of each line
    row_bytes = length * vector * max(held_bytes(choose_held(rows, all_inputs=True)), 2)
    blocks, cluster = ceil_div(count, least_rows), 1
    while cluster < _most_cluster(target):
        size = least_rows * row_bytes // cluster
        is_idle = blocks * cluster < target.multiprocessors and size > 16 * 1024
        if size <= _MOST_BLOCK_BYTES and not is_idle:
            break
        cluster *= 2

    most = 512 // least_rows
    threads = ceil_power(ceil_div(row_bytes, cluster * _REGISTER_BYTES))
    if threads > most:
        threads = most if rows.is_inner else most // 2  # each then has several totals to exchange
        tiling = Tiling(threads, least_rows, vector, 2, cluster, hold="shared")
        if shared_bytes(rows, tiling) > 2 * _MOST_BLOCK_BYTES and least_rows == 4:
            tiling = replace(tiling, threads=2 * threads, rows=2)
        size = shared_bytes(rows, tiling)
        is_idle = 2 * blocks * cluster < target.multiprocessors and size > _MOST_BLOCK_BYTES
        is_too_large = size > target.shared_bytes - SCRATCH_BYTES
        return streaming(rows, target) if is_idle or is_too_large else tiling
    threads = max(threads, min(ceil_power(length), 8) if rows.is_inner else 1)
    busy = target.multiprocessors * _BUSY_THREADS // 2
    while count * threads * cluster < busy and threads < min(most, ceil_div(length, cluster)):
        threads *= 2
    # With threads to spare, nothing would hide the wait for a load made after the reductions.
    preload = count * threads * cluster <= busy and bool(weights(rows))
    tiling = Tiling(threads, least_rows, vector, 1, cluster, hold="registers", preload=int(preload))
    return _filled(tiling, count, 128 if rows.is_inner else 256)


def _two_way(rows: Rows, target: Target) -> Tiling:
    """A thread has a float32 total for each of its columns, so it takes only about 16 of them."""
    vector = _vector(rows)
    count, length = units(rows, vector)
    threads = max(ceil_power(ceil_div(length * vector, 16)), min(ceil_power(length), 8))
    cluster = clamp(threads // 512, 1, _most_cluster(target))
    threads = min(threads // cluster, MAX_THREADS)
    tiling = _filled(Tiling(threads, 1, vector, 1, cluster, hold="registers"), count, 256)
    return replace(tiling, split=clamp(512 // _block(tiling), 1, 8))


def shared_bytes(rows: Rows, tiling: Tiling) -> int:
    """What a block would hold."""
    turn = tiling.threads * (1 if tiling.is_one_tile(rows) else tiling.unroll)
    vectors = ceil_div(units(rows, tiling.vector)[1], turn * tiling.cluster) * turn * tiling.rows
    vectors *= 2 if rows.column_reductions and rows.count > 1 else 1  # the next row's too
    return sum(
        round_up(vectors * tiling.vector * tensor.dtype.itemsize, MAX_ALIGNMENT)
        for tensor in tiling.held(rows)
    )


def neighbours(
    rows: Rows, target: Target, rule: Tiling, holds: tuple[str, ...]
) -> Iterator[Tiling]:
    """Tilings that leave neither a block's threads nor the GPU idle for no reason."""
    count, length = units(rows, rule.vector)
    is_two_way = bool(rows.column_reductions)
    is_long = length * rule.vector * (1 if rows.is_inner else 8) >= 8192
    scales, clusters = (0.25, 0.5, 1, 2, 4), (1, 2, 4, 8) if is_long else (1,)
    preloads = (0, 1) if weights(rows) else (0,)
    for scale, block, cluster, hold in itertools.product(scales, (128, 256, 512), clusters, holds):
        threads = int(rule.threads * scale)
        if not 1 <= threads <= min(ceil_power(ceil_div(length, cluster)), MAX_THREADS):
            continue
        tiling = _filled(Tiling(threads, 1, rule.vector, 1, cluster, 0, hold), count, block)
        each = ceil_div(length, threads * cluster)
        blocks = ceil_div(count, tiling.rows) * cluster
        if not rows.is_inner and tiling.rows < min(count, 2):
            continue
        if is_two_way:
            if each * rule.vector <= 32:
                yield from (replace(tiling, split=split) for split in (1, 2, 3, 4))
        elif hold == "registers":
            yield from (replace(tiling, preload=preload) for preload in preloads if each <= 8)
        elif hold == "shared":
            yield from [replace(tiling, unroll=2)] * (4 <= each <= 32)
        elif rule.hold == "nothing" or rule.cluster > 1:
            is_few = blocks < 4 * target.multiprocessors
            splits = (0, 2, 4, 8) if is_few and cluster == 1 and each > _SHORT_WAIT else (0,)
            unrolls = [u for u in (2, 4, 8) if u <= ceil_power(each)] or [1]
            if cluster == 1 or blocks < 16 * target.multiprocessors:
                for unroll, split in itertools.product(unrolls, splits):
                    yield replace(tiling, unroll=unroll, split=split)


def _vector(rows: Rows) -> int:
    """The widest, unless runs are so short that many of its lanes would hang over their ends."""
    if not rows.runs.axes or rows.strides[-1] not in (0, 1, None):
        return 1
    vector, run = rows.vector, int(rows.runs.axes[-1].known_size)
    while vector > 1 and run < 16 * vector and rows.is_ragged(vector):
        vector //= 2
    return vector


def _filled(tiling: Tiling, count: int, block: int) -> Tiling:
    """With more rows, up to a block of this size. A block is at least a warp."""
    rows = min(block // tiling.threads, ceil_power(count))
    return replace(tiling, rows=max(rows, tiling.rows, 32 // tiling.threads if count > 1 else 1))


def _block(tiling: Tiling) -> int:
    return tiling.threads * tiling.rows


def _most_cluster(target: Target) -> int:
    return _MOST_CLUSTER if target.has_clusters else 1
