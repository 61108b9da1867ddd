"""The rule's tilings for the reduction schedulers. The numbers are fitted on an H100.

In an outer reduction, adjacent rows are contiguous in memory. A strip is the adjacent rows that one
block takes.
"""

from __future__ import annotations

from dataclasses import replace

from compiler.codegen.limits import SCRATCH_BYTES
from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.reduction.persistence import (
    choose_persistent,
    persistent_bytes,
    weights,
)
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import THREADS, Tiling, is_peeled, units
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import ceil_div, ceil_power, clamp, power_dividing, round_up

_BUSY_THREADS = 1024  # on each multiprocessor, to keep enough loads in flight
_REGISTER_BYTES = 64  # the persistent bytes that a thread keeps by default
_SHORT_WAIT = 16  # vectors for a thread; fewer take less time than another launch would
_KB = 1024
_SLAB_SHARE, _LONGEST_IN_SLABS, _LEAST_IN_SLABS = 32, 256, 2**18  # in elements


def streaming(rows: Rows, target: Target, may_split: bool = True) -> Tiling:
    """The tiling for passes with no persistent tensors.

    A row gets few threads, unless the GPU would then be idle. If it still is, a row is split among
    blocks that leave partial results, or among those of a cluster if not `may_split`.
    """
    vector, busy = _vector(rows), target.multiprocessors * _BUSY_THREADS
    strip = 16
    if not rows.is_inner and rows.full_outputs and rows.is_ragged(vector):
        vector, strip = persistent_vector(rows), 64
    while not rows.is_inner and vector > 1 and rows.size < busy * vector * 4:
        vector //= 2  # or so small a problem, as of partial results, would get few blocks
        strip = 16 if vector > 1 else 8
    count, length = units(rows, vector)
    if rows.is_inner:
        threads = clamp(ceil_power(length) // 8, _sharers(length, 8), 256)
        most = 512
    else:
        threads, most = 1, 256 // min(_adjacent(rows, vector), strip)
    while count * threads < busy and threads < min(most, length):
        threads *= 2
    tiling = filled(Tiling(threads, 1, vector), count, 128 if rows.is_inner else 256)

    # With several accumulators for each lane, registers leave room for few threads. So each thread
    # keeps more loads in flight.
    is_crowded = not rows.is_inner and len(rows.row_reductions) > 1
    unroll = 8 if is_crowded or vector < rows.vector else 4
    if rows.is_inner and count * threads > 1.5 * busy:
        unroll //= 2
    each = ceil_div(length, threads)
    if each > _SHORT_WAIT and 3 * count * threads < busy:
        if may_split:
            split = 2 if is_crowded else clamp(_BUSY_THREADS // tiling.block, 1, 4)
            tiling = replace(tiling, split=split)
            each = ceil_div(count * length, target.multiprocessors * split * tiling.block)
        else:
            wanted = ceil_power(ceil_div(busy, 2 * count * threads))
            cluster = min(wanted, ceil_power(each) // 4, most_cluster(target))
            tiling, each = replace(tiling, cluster=cluster), ceil_div(each, cluster)
    return replace(tiling, unroll=min(ceil_power(each), unroll))


def holding(rows: Rows, target: Target) -> Tiling:
    """The tiling that keeps a row in the fastest memory that it fits in.

    That is registers or else shared memory, of one block or of a cluster. If neither suits, it
    falls back to `streaming`.
    """
    if rows.column_reductions:
        return _two_way(rows, target)
    return in_slabs(rows, _SLAB_SHARE) or without_slabs(rows, target)


def without_slabs(rows: Rows, target: Target) -> Tiling:
    """The tiling of `holding` in which each thread accesses global memory itself."""
    if rows.group > 1:
        return _grouped(rows, target)
    vector = persistent_vector(rows)
    count, length = units(rows, vector)
    strip = 4 * rows.vector // vector  # 64 contiguous bytes, which are two sectors
    least_rows = 1 if rows.is_inner else min(_adjacent(rows, vector), strip)
    row_bytes = length * vector * max(persistent_bytes(choose_persistent(rows, all_inputs=True)), 2)
    blocks = ceil_div(count, least_rows)
    cluster = _cluster(rows, target, blocks, least_rows * row_bytes)
    threads = ceil_div(row_bytes, cluster * _REGISTER_BYTES)
    tiling = Tiling(threads, least_rows, vector, cluster=cluster)

    is_large = count * threads * cluster > target.multiprocessors * _BUSY_THREADS
    is_long = (cluster > 1 and threads > 256) if rows.is_inner else (is_large and threads > 16)
    may_copy_ahead = vector == rows.vector
    if tiling.block <= 512 and not (is_long and may_copy_ahead):
        return _in_registers(rows, target, tiling)
    tiling = _in_shared_memory(rows, tiling)
    size, most = shared_bytes(rows, tiling), (200 if rows.is_inner else 100) * _KB
    is_idle = 2 * blocks * cluster < target.multiprocessors and size > 64 * _KB
    is_too_large = size > min(most, target.shared_bytes - SCRATCH_BYTES)
    return streaming(rows, target) if is_idle or is_too_large else tiling


def in_slabs(rows: Rows, share: int) -> Tiling | None:
    """A tiling with slabs and up to `share` elements for a thread, if the rows would gain by it.

    They do if they are short, and too unaligned to be moved in whole vectors one by one.
    """
    if not rows.lie_in_slabs or rows.length > _LONGEST_IN_SLABS or rows.size < _LEAST_IN_SLABS:
        return None
    if not rows.is_ragged(rows.vector // 2 if rows.group > 1 else rows.vector):
        return None
    vector, threads = power_dividing(rows.vector, rows.length), ceil_div(rows.length, share)
    tiling = Tiling(ceil_power(threads), rows.group, vector, hold="slab")
    if rows.group == 1:
        tiling = filled(tiling, rows.count, 256 if rows.length <= 16 else 128)
    is_fit = 64 <= tiling.block <= 512 and shared_bytes(rows, tiling) <= 64 * _KB
    return tiling if is_fit else None


def _adjacent(rows: Rows, vector: int) -> int:
    """The vectors of an outer reduction that are side by side in memory, as a power of two."""
    return ceil_power(ceil_div(int(rows.runs.axes[-1].known_size), vector)) if rows.runs.axes else 1


def _cluster(rows: Rows, target: Target, blocks: int, size: int) -> int:
    """The cluster size for `blocks` blocks that would each keep `size` bytes without one.

    It is large enough that several blocks fit on each multiprocessor. An outer reduction gets
    smaller clusters, because its all-reduce has more accumulators.
    """
    cluster, most = 1, (40 if rows.is_inner else 64) * _KB
    while cluster < most_cluster(target):
        is_idle = blocks * cluster < target.multiprocessors
        if size // cluster <= (16 * _KB if is_idle else most):
            break
        cluster *= 2
    return cluster


def _in_registers(rows: Rows, target: Target, tiling: Tiling) -> Tiling:
    """Completes a tiling that keeps its rows in registers."""
    count, length = units(rows, tiling.vector)
    threads, cluster = fitting(tiling.threads - tiling.threads // 16), tiling.cluster
    if not rows.is_inner:
        threads = ceil_power(threads)
    else:  # a row's loads take whole sectors, or several if it does not start on one
        least = 2 * rows.vector // tiling.vector
        if rows.is_ragged(2 * rows.vector):
            least = 16 if is_peeled(rows, rows.vector) or tiling.vector == 1 else 8
        threads = max(threads, _sharers(length, least))
    busy, most = target.multiprocessors * _BUSY_THREADS // 2, 512 // tiling.rows
    while count * threads * cluster < busy and threads * cluster < length and 2 * threads <= most:
        threads = fitting(2 * threads)
    # If the GPU is not full, or loads are many and small, nothing hides the latency of weights that
    # are loaded after the reductions.
    is_narrow = threads == 1 or (tiling.vector < rows.vector and not rows.is_ragged(tiling.vector))
    preload = (count * threads * cluster <= busy or is_narrow) and bool(weights(rows))
    tiling = replace(tiling, threads=threads, hold="registers", preload=int(preload))
    return filled(tiling, count, 128 if rows.is_inner else 256)


def _in_shared_memory(rows: Rows, tiling: Tiling) -> Tiling:
    """Completes a tiling that keeps its rows in shared memory.

    `tiling` has the threads that registers would need. In the result, each takes 2 to 4 times as
    much of the row.
    """
    tiling = replace(tiling, hold="shared", unroll=2 if rows.is_inner else 4)
    if not rows.is_inner:
        threads = min(ceil_power(ceil_div(tiling.threads, 4)), 256 // tiling.rows)
        return filled(replace(tiling, threads=threads), units(rows, tiling.vector)[0], 128)
    most = min(fitting(tiling.threads // 2), 512)
    choices = [replace(tiling, threads=n) for n in THREADS if most * 5 // 8 <= n <= most]
    return min(reversed(choices), key=lambda each: shared_bytes(rows, each))


def _two_way(rows: Rows, target: Target) -> Tiling:
    """The tiling for sums both along the rows and down the columns.

    A thread has a float32 accumulator for each of its columns, so it takes only about two vectors.
    """
    vector = persistent_vector(rows)
    count, length = units(rows, vector)
    cluster = min(ceil_power(ceil_div(length * vector, 16 * 768)), most_cluster(target))
    threads = max(ceil_div(length, cluster * max(2, 8 // vector)), min(length, 8))
    tiling = Tiling(min(fitting(threads), 768), 1, vector, 1, cluster, hold="registers")
    # Where a thread loads only a few elements of a row, it takes many threads to keep memory busy.
    is_light = threads <= 32 and ceil_div(length, threads) * vector <= 8 and vector < rows.vector
    tiling = filled(tiling, count, 256 if is_light else 128)
    iteration_bytes = (
        tiling.rows * rows.length * persistent_bytes(tiling.persistent(rows)) // cluster
    )
    # More blocks on a multiprocessor would only add partial results.
    split = min(
        round(24 * _KB / max(iteration_bytes, 1)), (1024 if is_light else 640) // tiling.block
    )
    if is_peeled(rows, vector):  # whose weights are loaded lane by lane, and so best only once
        split = max(split, min(640 // tiling.block, 2))
        tiling = replace(tiling, preload=int(bool(weights(rows))))
    return replace(tiling, split=clamp(split, 1, 4))


def _grouped(rows: Rows, target: Target) -> Tiling:
    """The tiling for rows whose results are reduced again in groups.

    A group takes one block if it can, or else a cluster of small blocks, which pack better.
    """
    vector = persistent_vector(rows)
    length = units(rows, vector)[1]
    threads, cluster = ceil_power(ceil_div(length, clamp(16 // vector, 1, 8))), 1
    if threads * rows.group > 640:
        sharers, threads = threads, max(256 // ceil_power(rows.group), 4)
        cluster = clamp(sharers // threads, 1, most_cluster(target))
    tiling = Tiling(threads, rows.group, vector, cluster=cluster)
    if length * vector > 32 * threads * cluster:  # the second pass then finds the rows in L2
        return replace(tiling, threads=2 * threads, unroll=2)
    # A cluster's barrier empties L1, so weights that are loaded after it come from L2.
    return replace(tiling, hold="registers", preload=int(bool(weights(rows))))


def shared_bytes(rows: Rows, tiling: Tiling) -> int:
    """The bytes of shared memory that a block's persistent tensors or its slabs would take."""
    if tiling.hold == "slab":
        return tiling.rows * rows.length * persistent_bytes(rows.streams)
    iteration = tiling.threads * (1 if tiling.is_one_tile(rows) else tiling.unroll)
    vectors = (
        ceil_div(units(rows, tiling.vector)[1], iteration * tiling.cluster)
        * iteration
        * tiling.rows
    )
    vectors *= 2 if rows.column_reductions and rows.count > 1 else 1  # the next row's too
    return sum(
        round_up(vectors * tiling.vector * tensor.dtype.itemsize, MAX_ALIGNMENT)
        for tensor in tiling.persistent(rows)
    )


def _vector(rows: Rows) -> int:
    """The vector width: the widest, unless short runs would leave many lanes out of bounds."""
    if not rows.runs.axes or rows.strides[-1] not in (0, 1, None):
        return 1
    vector, run = rows.vector, int(rows.runs.axes[-1].known_size)
    while vector > 1 and run < 16 * vector and rows.is_ragged(vector):
        vector //= 2
    return vector


def persistent_vector(rows: Rows) -> int:
    """The vector width for a persistent row.

    It is narrowed to the rows' alignment where lanes would otherwise be moved one at a time.
    """
    vector = aligned = _vector(rows)
    while aligned > 1 and rows.is_ragged(aligned):
        aligned //= 2
    if rows.column_reductions:
        is_better_peeled = 2 * aligned < vector and is_peeled(rows, vector)
        return vector if is_better_peeled else max(aligned, min(vector, 2))
    if not rows.is_inner or vector < rows.vector or (aligned > 1 and 2 * aligned >= vector):
        return aligned
    if aligned < vector and any(each.size == rows.length for each in weights(rows)):
        return aligned if aligned > 1 else min(vector, 4)
    return vector


def _sharers(length: int, wanted: int) -> int:
    """The threads that share a short row. Up to three vectors are not worth an all-reduce."""
    return 1 if length <= 3 else min(ceil_power(length) // 2, wanted)


def fitting(threads: int) -> int:
    """Rounds a number of threads up to one of `THREADS`, or down to the largest of those."""
    return next((each for each in THREADS if each >= threads), THREADS[-1])


def filled(tiling: Tiling, count: int, block: int) -> Tiling:
    """The tiling with more rows in a block, up to `block` threads or all `count` rows.

    With more than one row to take, a block is at least a warp.
    """
    rows = min(block // ceil_power(tiling.threads), ceil_power(count))
    return replace(tiling, rows=max(rows, tiling.rows, 32 // tiling.threads if count > 1 else 1))


def most_cluster(target: Target) -> int:
    """The largest cluster size that the device allows and that is a power of two."""
    return 1 << (target.cluster_limit.bit_length() - 1)
