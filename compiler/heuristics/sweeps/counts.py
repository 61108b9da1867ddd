"""A sweep's features, and the traits of a tiling on them, for learning."""

from __future__ import annotations

import math

from compiler.heuristics.scheduler import Features, Traits
from compiler.heuristics.sweeps.held import choose_held, held_bytes, weights
from compiler.heuristics.sweeps.rows import Rows
from compiler.heuristics.sweeps.tiling import Tiling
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
        "sweeps": rows.sweeps,
        "row_reductions": len(rows.row_reductions),
        "column_reductions": len(rows.column_reductions),
        "full_outputs": len(rows.full_outputs),
        "streamed_inputs": sum(map(rows.is_streamed, inputs)),
        "weights": len(weights(rows)),
        "held_itemsize": held_bytes(choose_held(rows, all_inputs=True)),
    }


def traits(features: Features, tiling: Tiling) -> Traits:
    count, length, is_inner = features["row_count"], features["row_length"], features["inner"]
    length = max(length, 1)
    vector, multiprocessors = tiling.vector, features["multiprocessors"]
    if is_inner:
        length = ceil_div(length, vector)
    else:
        count = ceil_div(count, vector)
    sharers, groups = tiling.threads * tiling.cluster, ceil_div(count, tiling.rows)
    blocks, turns = groups * tiling.cluster, ceil_div(length, sharers)
    busy_share = length / (turns * sharers) * count / (groups * tiling.rows)
    if features["column_reductions"]:
        blocks = min(blocks, multiprocessors * max(tiling.split, 1))
    elif tiling.split:
        parts = max(multiprocessors * tiling.split // blocks, 2)
        blocks, turns = blocks * parts, ceil_div(turns, parts)
    itemsize, elements = MAX_ALIGNMENT / features["full_vector"], turns * vector
    is_unrolled = tiling.hold == "registers" or features["column_reductions"]
    in_flight = (turns if is_unrolled else min(turns, tiling.unroll)) * vector
    thread_bytes = elements * features["held_itemsize"]
    totals = features["row_reductions"] * (1 if is_inner else vector)
    registers = 24 + totals + elements * features["column_reductions"]
    registers += (
        in_flight
        * (features["held_itemsize"] + tiling.preload * features["weights"] * itemsize)
        / 4
    )
    shared = thread_bytes * tiling.block if tiling.hold == "shared" else 0
    resident = min(
        32,
        2048 // tiling.block,
        _REGISTERS // (round_up(int(registers), 8) * tiling.block),
        _SHARED_BYTES // (shared + 1024),
    )
    resident = max(resident, 1)
    turns_of_sm = ceil_div(blocks, multiprocessors)
    waves = blocks / (multiprocessors * resident)
    neighbours = min(tiling.threads, length) if is_inner else min(tiling.rows, count)
    return {
        "block": tiling.block,
        "even_threads": tiling.threads.bit_count() == 1,
        "sharers": sharers,
        "thread_vectors": turns,
        "thread_elements": elements,
        "thread_bytes": thread_bytes,
        "block_bytes": thread_bytes * tiling.block,
        "bytes_in_flight": in_flight * itemsize,
        "vector_bytes": vector * itemsize,
        "stretch_bytes": neighbours * vector * itemsize,
        "round_trips": ceil_div(elements, in_flight) * math.ceil(waves),
        "registers": registers,
        "resident_threads": min(resident, turns_of_sm) * tiling.block,
        "sm_bytes_in_flight": min(resident, turns_of_sm) * tiling.block * in_flight * itemsize,
        "exchanges": totals * math.log2(2 * sharers) / elements,
        "busy_share": busy_share,
        "unrolled_share": turns * vector / round_up(elements, in_flight),
        "blocks_per_sm": blocks / multiprocessors,
        "threads_per_sm": blocks * tiling.block / multiprocessors,
        "sm_elements": turns_of_sm * tiling.block * elements,
        "waves": waves,
        "wave_share": waves / math.ceil(waves),
        "ragged": features["run_alignment"] % vector != 0,
    }
