"""The features of a reduction problem, and of a tiling on it, for the learned models."""

from __future__ import annotations

import math

from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.reduction.persistence import (
    choose_persistent,
    persistent_bytes,
    weights,
)
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import Tiling
from compiler.ir.graph import MAX_ALIGNMENT, Tensor
from compiler.ir.sizes import ceil_div, power_dividing, round_up

_REGISTERS, _SHARED_BYTES = 2**16, 228 * 1024  # of a multiprocessor


def features(rows: Rows) -> Features:
    run = rows.runs.axes[-1].known_size if rows.runs.axes else 1
    inputs = [each for each in rows.fusion.inputs if isinstance(each, Tensor)]
    return {
        "row_count": rows.count,
        "row_length": rows.length,
        "inner": rows.is_inner,
        "run": run,
        "run_alignment": power_dividing(run, *filter(None, rows.strides[:-1])),
        "full_vector": rows.vector,
        "sweeps": rows.passes,
        "row_reductions": len(rows.row_reductions),
        "column_reductions": len(rows.column_reductions),
        "full_outputs": len(rows.full_outputs),
        "streamed_inputs": sum(map(rows.is_streamed, inputs)),
        "weights": len(weights(rows)),
        "held_itemsize": persistent_bytes(choose_persistent(rows, all_inputs=True)),
    }


def candidate_features(features: Features, tiling: Tiling) -> CandidateFeatures:
    """Estimates of a tiling's work for each thread, its bytes in flight and its occupancy."""
    count, length = features["row_count"], max(features["row_length"], 1)
    vector, is_inner, multiprocessors = (
        tiling.vector,
        features["inner"],
        features["multiprocessors"],
    )
    if is_inner:
        length = ceil_div(length, vector)
    else:
        count = ceil_div(count, vector)
    sharers, groups = tiling.threads * tiling.cluster, ceil_div(count, tiling.rows)
    blocks, iterations = groups * tiling.cluster, ceil_div(length, sharers)
    busy_share = length / (iterations * sharers) * count / (groups * tiling.rows)
    if features["column_reductions"]:
        blocks = min(blocks, multiprocessors * max(tiling.split, 1))
    elif tiling.split:
        parts = max(multiprocessors * tiling.split // blocks, 2)
        blocks, iterations = blocks * parts, ceil_div(iterations, parts)

    itemsize, elements = MAX_ALIGNMENT / features["full_vector"], iterations * vector
    is_unrolled = tiling.is_in_registers or features["column_reductions"]
    in_flight = elements if is_unrolled else min(iterations, tiling.unroll) * vector
    thread_bytes = elements * features["held_itemsize"]
    accumulators = features["row_reductions"] * (1 if is_inner else vector)
    loaded = features["held_itemsize"] + tiling.preload * features["weights"] * itemsize
    registers = (
        24 + accumulators + elements * features["column_reductions"] + in_flight * loaded / 4
    )
    resident = _resident_blocks(tiling, int(registers), thread_bytes)
    each, waves = ceil_div(blocks, multiprocessors), blocks / (multiprocessors * resident)
    side_by_side = min(tiling.threads, length) if is_inner else min(tiling.rows, count)
    return {
        "block": tiling.block,
        "threads_power_of_2": tiling.threads.bit_count() == 1,
        "sharers": sharers,
        "thread_vectors": iterations,
        "thread_elements": elements,
        "thread_bytes": thread_bytes,
        "block_bytes": thread_bytes * tiling.block,
        "vector_bytes": vector * itemsize,
        "stretch_bytes": side_by_side * vector * itemsize,
        "bytes_in_flight": in_flight * itemsize,
        "sm_bytes_in_flight": min(resident, each) * tiling.block * in_flight * itemsize,
        "round_trips": ceil_div(elements, in_flight) * math.ceil(waves),
        "exchanges": accumulators * sharers.bit_length() / elements,
        "registers": registers,
        "resident_threads": min(resident, each) * tiling.block,
        "busy_share": busy_share,
        "unrolled_share": elements / round_up(elements, in_flight),
        "blocks_per_sm": blocks / multiprocessors,
        "threads_per_sm": blocks * tiling.block / multiprocessors,
        "sm_elements": each * tiling.block * elements,
        "waves": waves,
        "wave_share": waves / math.ceil(waves),
        "ragged": features["run_alignment"] % vector != 0,
    }


def _resident_blocks(tiling: Tiling, registers: int, thread_bytes: int) -> int:
    """An estimate of how many blocks are resident on a multiprocessor at once."""
    shared = thread_bytes * tiling.block * {"shared": 1, "slab": 2}.get(tiling.hold, 0)
    by_registers = _REGISTERS // (round_up(registers, 8) * tiling.block)
    return max(min(32, 2048 // tiling.block, by_registers, _SHARED_BYTES // (shared + 1024)), 1)
