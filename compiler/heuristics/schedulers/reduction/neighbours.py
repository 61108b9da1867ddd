"""The tilings that are worth measuring beside the rule's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.reduction import rules
from compiler.heuristics.schedulers.reduction.persistence import weights
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.rules import filled, fitting
from compiler.heuristics.schedulers.reduction.tiling import THREADS, Tiling, units
from compiler.ir.sizes import ceil_div, ceil_power


def neighbours(rows: Rows, target: Target, rule: Tiling, may_persist: bool) -> Iterator[Tiling]:
    """Yields tilings near the rule's, for the tuner and the model. Some may be invalid."""
    if rows.column_reductions:
        yield from _two_way(rows, rule)
        if rule.threads > 512:
            yield from _two_way(rows, replace(rule, cluster=2 * rule.cluster))
        return
    if may_persist:
        yield from filter(None, (rules.in_slabs(rows, share) for share in (4, 8, 16, 32, 64)))
        rule = rules.without_slabs(rows, target) if rule.hold == "slab" else rule
        yield rule
    if rows.group > 1:
        yield from _grouped(rows, rule)
        return
    is_few = units(rows, rule.vector)[0] * rule.cluster < 4 * target.multiprocessors * rule.rows
    if rule.hold == "nothing" or (rule.cluster > 1 and is_few):
        yield from _streaming(rows, rules.streaming(rows, target))
    if rule.hold == "nothing":
        yield from _shared_otherwise(rows, target, rule)
    if may_persist and rule.hold != "nothing":
        for cluster in dict.fromkeys([rule.cluster, max(rule.cluster // 2, 1), rule.cluster * 2]):
            tiling = replace(rule, cluster=cluster)
            if rule.hold == "shared":
                yield from _in_shared_memory(rows, tiling)
            is_close = rule.hold == "registers" and cluster <= rule.cluster
            if is_close or (rule.hold == "shared" and rule.vector < rows.vector):
                yield from _in_registers(rows, replace(tiling, hold="registers", unroll=1))


def _streaming(rows: Rows, rule: Tiling) -> Iterator[Tiling]:
    """Variants of a non-persistent tiling, with other threads, unrolling and splits."""
    count, length = units(rows, rule.vector)
    splits = dict.fromkeys([rule.split, *((2, 3, 4) if rule.split else ())])
    shares = (0.5, 1, 2) if rule.split or not rows.is_inner else (0.5, 0.625, 0.75, 1, 1.5, 2)
    for share, unroll, split in itertools.product(shares, (1, 2, 4, 8), splits):
        threads = min(fitting(int(rule.threads * share)), ceil_power(length))
        if rule.unroll // 2 <= unroll <= min(rule.unroll * 2, ceil_div(length, threads)):
            tiling = replace(rule, threads=threads, rows=1, unroll=unroll, split=split)
            yield filled(tiling, count, 128 if rows.is_inner else 256)


def _shared_otherwise(rows: Rows, target: Target, rule: Tiling) -> Iterator[Tiling]:
    """Other shapes of block, and other ways for several blocks to share a row."""
    count, length = units(rows, rule.vector)
    for threads, wider in ((1, 0.5), (1, 2), (2, 0.5), (4, 0.5), (0.5, 2), (2, 1), (4, 1)):
        tiling = replace(rule, threads=int(rule.threads * threads), rows=int(rule.rows * wider))
        if tiling.block >= 64 and tiling.rows < 2 * count and tiling.threads < 2 * length:
            yield tiling
    if rule.vector > 1:
        yield replace(rule, vector=rule.vector // 2)
    # With fewer lanes, the same number of threads all-reduce fewer accumulators.
    for factor in () if rows.is_inner else (2, 4, 8):
        if factor <= min(rule.vector, rule.threads) and rule.rows < 2 * count:
            threads, vector = rule.threads // factor, rule.vector // factor
            yield replace(rule, threads=threads, rows=rule.rows * factor, vector=vector, unroll=8)
    if ceil_div(count, rule.rows) < 2 * target.multiprocessors:
        for cluster, threads in itertools.product((1, 2, 4, 8), (rule.threads, 2 * rule.threads)):
            if 1 <= (each := length // (cluster * threads)) <= 128:
                unroll = min(ceil_power(each), 8)
                yield replace(rule, threads=threads, unroll=unroll, cluster=cluster, split=0)
        if length >= 8 * rule.threads:
            yield from (replace(rule, cluster=1, split=split) for split in (1, 2))


def _in_registers(rows: Rows, rule: Tiling) -> Iterator[Tiling]:
    """Variants that keep the row in registers, with other shares of it for each thread."""
    vectors = [rule.vector]
    if rows.is_ragged(rule.vector):
        vectors += [max(rule.vector // 2, 1), min(rule.vector * 2, rows.vector), 1]
    shares: list[float] = [4, 3, 2, 1, 6, 8]  # a thread's share, in 16-byte vectors
    if rule.threads < 16:
        shares += [0.5, 0.25]
    for vector, share in itertools.product(vectors, shares):
        count, length = units(rows, vector)
        wanted = math.ceil(length * vector / (rule.cluster * share * rows.vector))
        threads = fitting(min(wanted, length))
        threads = threads if rows.is_inner else ceil_power(threads)
        for block, preload in itertools.product((128, 256), range(1 + bool(weights(rows)))):
            tiling = replace(rule, threads=threads, rows=1, vector=vector, preload=preload)
            if block == 128 or vector == rule.vector:
                yield filled(tiling, count, block)


def _in_shared_memory(rows: Rows, rule: Tiling) -> Iterator[Tiling]:
    """Variants that keep the row in shared memory.

    In an inner reduction, a thread takes 4 to 16 vectors, and few threads idle in the last
    iteration. In an outer reduction, it takes 8 to 32.
    """
    length = ceil_div(units(rows, rule.vector)[1], rule.cluster)
    for threads, unroll, wider in itertools.product(THREADS, (2, 4), (1, 2)):
        tiling = replace(rule, threads=threads, rows=rule.rows * wider, unroll=unroll)
        each = ceil_div(length, threads * unroll) * unroll
        if rows.is_inner:
            is_fit = wider == 1 and 4 <= each <= 16 and each * threads <= 1.15 * length
        else:
            is_fit = threads.bit_count() == 1 and 8 <= each <= 32
        if is_fit and 128 <= tiling.block <= 512:
            yield tiling


def _two_way(rows: Rows, rule: Tiling) -> Iterator[Tiling]:
    """Variants for a kernel that sums both along the rows and down the columns."""
    count, length = units(rows, rule.vector)
    blocks = (128, 256, 512) if rule.threads <= 32 else (128, 256)
    for each, block, split in itertools.product((2, 1, 3, 4), blocks, (1, 2, 3, 4)):
        threads = fitting(ceil_div(length, rule.cluster * each * max(4 // rule.vector, 1)))
        tiling = filled(replace(rule, threads=threads, rows=1, split=split), count, block)
        elements = ceil_div(length, rule.cluster * threads) * rule.vector
        is_fit = tiling.block * split * (1 if elements <= 4 else each) <= 1536  # in registers
        if split == 1 or is_fit:
            yield tiling
            if split == 1 and tiling.block > 256:  # no other block hides the loads' latency
                yield replace(tiling, hold="shared")


def _grouped(rows: Rows, rule: Tiling) -> Iterator[Tiling]:
    """Variants for a kernel whose blocks take groups of rows, with 2 to 8 vectors a thread.

    None uses shared memory, which is slower here than registers or than reading the rows again.
    """
    length = units(rows, rule.vector)[1]
    for threads, cluster in itertools.product((2**n for n in range(2, 9)), (1, 2, 4, 8)):
        tiling = replace(rule, threads=threads, cluster=cluster, unroll=1, hold="registers")
        each = ceil_div(length, threads * cluster)
        if 2 <= each <= 8 and 128 <= tiling.block <= 640:
            yield from (replace(tiling, preload=n) for n in range(1 + bool(weights(rows))))
            if each > 2 and cluster > 1:
                yield replace(tiling, hold="nothing", unroll=2, preload=0)
