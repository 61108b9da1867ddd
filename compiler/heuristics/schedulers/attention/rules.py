"""Completes and chooses the tiling of each of attention's kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from compiler.codegen.attention.tiling import Tiling
from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.attention.analysis import Needs
from compiler.ir.sizes import ceil_div, round_up, typical

ROWS, COLUMNS, SPLITS = (16, 32, 64, 128, 192), (32, 64, 128), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SPARE_REGISTERS = 36  # for addresses, counters and the closures' own values
_RESERVED_BYTES = 1024  # of shared memory, for each block
_STEPS_OF_A_SPLIT = 4  # with fewer, the launch that adds the splits takes longer than they save


def registers(needs: Needs, tiling: Tiling) -> float:
    """About how many registers a thread that multiplies needs."""
    chain, scores = needs.chain, tiling.columns / 2
    widths = [round_up(each, 32) for each in chain.widths]
    pairs = zip(widths, chain.sums, strict=True)
    sums = sum(width / 2 if own.operand else scores for width, own in pairs if own)
    weights = (
        scores * chain.dtype.itemsize / 4 * sum(bool(own and own.operand) for own in chain.sums)
    )
    live = scores * (len(chain.products) + needs.early_bytes / 4)
    return sums + live + weights * tiling.overlaps + _SPARE_REGISTERS


def _fits(needs: Needs, tiling: Tiling, target: Target) -> bool:
    size = tiling.shared_bytes(needs.chain, needs.staged_bytes) + _RESERVED_BYTES
    return size * tiling.occupancy <= target.shared_bytes + _RESERVED_BYTES


def packing(needs: Needs, rows: int) -> int:
    """The heads to pack, if their queries would leave much of their own tiles empty."""
    own = typical(needs.chain.rows)
    packed, apart = ceil_div(own * needs.heads, rows), ceil_div(own, rows) * needs.heads
    return needs.heads if 4 * packed <= 3 * apart else 1


def items(needs: Needs, rows: int) -> int:
    packed = packing(needs, rows)
    return (
        typical(needs.chain.groups) // packed * ceil_div(typical(needs.chain.rows) * packed, rows)
    )


def _has_registers(needs: Needs, tiling: Tiling) -> bool:
    return registers(needs, tiling) <= tiling.registers


def tiling_for(needs: Needs, rows: int, columns: int, splits: int, target: Target) -> Tiling | None:
    """The best tiling with these tiles, or None if none fits in shared memory."""
    chain = needs.chain
    is_warpgroup = _has_wgmma(needs, target) and rows % 64 == 0
    packed = packing(needs, rows)
    own = Tiling(rows, columns, 1, is_warpgroup=is_warpgroup, splits=splits, packing=packed)
    if not _fits(needs, own, target) or (rows > 128 and not is_warpgroup):
        return None

    def improved(trial: Tiling, takes_registers: bool = False) -> Tiling:
        has_room = not takes_registers or _has_registers(needs, trial)
        return trial if has_room and _fits(needs, trial, target) else own

    own = improved(replace(own, stages=2))  # these are in the order of what they gain
    if rows <= 64 and target.arch:
        own = improved(replace(own, occupancy=2), takes_registers=True)
    own = improved(replace(own, stages=3))
    if is_warpgroup and own.stages == 3:
        own = improved(replace(own, overlaps=True), takes_registers=True)
    own = improved(replace(own, holds=2))
    own = improved(replace(own, stages=4))

    is_long = typical(chain.columns) > 2 * columns * splits
    has_rounds = items(needs, rows) * splits > target.multiprocessors * own.occupancy
    return replace(own, has_queue=needs.is_masked and has_rounds and is_long and bool(target.arch))


def preferred(needs: Needs, target: Target) -> Tiling | None:
    """The rule's tiling, or None if not even the smallest fits."""
    most_rows, most_columns = _largest_tile(needs, target)
    shapes = itertools.product(
        [each for each in reversed(ROWS) if each <= most_rows],
        [each for each in reversed(COLUMNS) if each <= most_columns],
    )
    found = [each for shape in shapes if (each := tiling_for(needs, *shape, 1, target))]
    roomy = [each for each in found if each.stages > 1 and _has_registers(needs, each)]
    if not (best := next(iter(roomy or reversed(found)), None)):
        return None
    count, steps = items(needs, best.rows), ceil_div(typical(needs.chain.columns), best.columns)
    if needs.chain.sums_tiles:
        count, steps = count * steps, typical(needs.chain.lead.repeats)
    room = target.multiprocessors * best.occupancy // count
    splits = max(n for n in SPLITS if n == 1 or n <= min(room, steps // _STEPS_OF_A_SPLIT))
    return tiling_for(needs, best.rows, best.columns, splits, target)


def _has_wgmma(needs: Needs, target: Target) -> bool:
    return target.arch == "sm_90a" and needs.chain.dtype.is_float16


def _largest_tile(needs: Needs, target: Target) -> tuple[int, int]:
    """The most rows and columns that gain, if they fit."""
    chain = needs.chain
    height, length = typical(chain.rows) * packing(needs, 128), typical(chain.columns)
    fills_gpu = bool(target.arch) and items(needs, 128) >= target.multiprocessors // 2
    # Where much of a short row lies on a mask's edge, small tiles skip more.
    has_edges = needs.is_masked and length * max(chain.widths) <= 2**16
    rows = 128 if fills_gpu and chain.dtype.is_float16 and not has_edges else 64
    columns = 128 if rows == 128 and _has_wgmma(needs, target) and not chain.is_transposed else 64
    columns = columns if chain.dtype.is_float16 else 32
    return min(rows, _covering(ROWS, height)), min(columns, _covering(COLUMNS, length))


def _covering(sizes: Sequence[int], length: int) -> int:
    return next((each for each in sizes if each >= length), sizes[-1])
