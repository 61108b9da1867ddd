"""Completes and chooses the tiling of each of attention's kernels."""

from __future__ import annotations

import os
from dataclasses import replace

from compiler.codegen.attention.tiling import Tiling
from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.attention.analysis import Needs
from compiler.ir.sizes import ceil_div, round_up, typical

ROWS, COLUMNS, SPLITS = (16, 32, 64, 128, 192), (32, 64, 128), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SPARE_REGISTERS = 36  # for addresses, counters and the closures' own values
_RESERVED_BYTES = 1024  # of shared memory, for each block


def registers(needs: Needs, tiling: Tiling) -> float:
    """About how many registers a thread that multiplies needs."""
    chain, scores = needs.chain, tiling.columns / 2
    widths = [round_up(each, 32) for each in chain.widths]
    pairs = zip(widths, chain.sums, strict=True)
    sums = sum(width / 2 if own.operand else scores for width, own in pairs if own)
    weights = scores * chain.dtype.itemsize / 4 * sum(bool(own and own.operand) for own in chain.sums)
    resident = sum(widths[: len(chain.products)]) * chain.dtype.itemsize / 8
    live = scores * (len(chain.products) + needs.early_bytes / 4)
    return sums + live + weights * tiling.overlaps + resident * tiling.in_registers + _SPARE_REGISTERS


def _fits(needs: Needs, tiling: Tiling, target: Target) -> bool:
    size = tiling.shared_bytes(needs.chain, needs.staged_bytes) + _RESERVED_BYTES
    return size * tiling.occupancy <= target.shared_bytes + _RESERVED_BYTES


def packing(needs: Needs, rows: int) -> int:
    """The heads to pack, if their queries would leave much of their own tiles empty."""
    own = typical(needs.chain.rows)
    return needs.heads if 4 * ceil_div(own * needs.heads, rows) <= 3 * ceil_div(own, rows) * needs.heads else 1


def items(needs: Needs, rows: int) -> int:
    packed = packing(needs, rows)
    return typical(needs.chain.groups) // packed * ceil_div(typical(needs.chain.rows) * packed, rows)


def tiling_for(needs: Needs, rows: int, columns: int, splits: int, target: Target) -> Tiling | None:
    """The best tiling with these tiles, or None if none fits in shared memory."""
    chain = needs.chain
    is_warpgroup = target.arch == "sm_90a" and chain.dtype.is_float16 and rows % 64 == 0
    splits = splits if chain.lead.operand else 1
    own = Tiling(rows, columns, 1, is_warpgroup=is_warpgroup, splits=splits, packing=packing(needs, rows))
    if not _fits(needs, own, target) or (rows > 128 and not is_warpgroup):
        return None
    wishes: list[dict[str, int]] = [{"stages": 2}]
    wishes += [{"occupancy": 2}] * (rows <= 64 and target.arch is not None)
    wishes += [{"stages": 3}] + [{"overlaps": True}] * is_warpgroup
    wishes += [{"in_registers": True}, {"holds": 2}, {"stages": 4}]
    for wish in wishes:
        trial = replace(own, **wish)  # type: ignore[arg-type]
        has_room = registers(needs, trial) <= max(trial.registers, registers(needs, own) - (trial.occupancy > own.occupancy) * 1000)
        if _fits(needs, trial, target) and has_room and trial.stages > 2 * trial.overlaps:
            own = trial
    rounds = items(needs, rows) * splits / (target.multiprocessors * own.occupancy)
    is_long = typical(chain.columns) >= 8 * columns * splits
    own = replace(own, takes_turns=own.overlaps, has_queue=needs.is_masked and rounds > 1 and is_long and bool(target.arch))
    return replace(own, **eval(os.environ.get("FT_TRY_" + ("T" if chain.is_transposed else "R"), "{}")))


def preferred(needs: Needs, target: Target) -> Tiling | None:
    """The rule's tiling, or None if not even the smallest fits."""
    chain = needs.chain
    height, length = typical(chain.rows) * packing(needs, 128), typical(chain.columns)
    tallest = 128 if height > 64 and items(needs, 128) >= target.multiprocessors // 2 and target.arch else 64 if height > 32 else 32 if height > 16 else 16
    widest = 128 if length > 64 and target.arch == "sm_90a" and chain.dtype.is_float16 and tallest >= 128 else 64 if length > 32 else 32
    shapes = [(r, c) for r in ROWS[::-1] if r <= tallest for c in COLUMNS[::-1] if c <= widest]
    found = [each for r, c in shapes if (each := tiling_for(needs, r, c, 1, target))]
    roomy = [each for each in found if each.stages > 1 and registers(needs, each) <= each.registers]
    if not (best := next(iter(roomy or found[::-1]), None)):
        return None
    room = target.multiprocessors * best.occupancy // items(needs, best.rows)
    splits = max(n for n in SPLITS if n == 1 or n <= min(room, ceil_div(length, best.columns) // 2))
    return tiling_for(needs, best.rows, best.columns, splits, target)
