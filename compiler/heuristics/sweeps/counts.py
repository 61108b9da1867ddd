"""A sweep's features, and the traits of a tiling on them, for learning."""

from __future__ import annotations

import math

from compiler.heuristics.scheduler import Features, Traits
from compiler.heuristics.sweeps.held import choose_held, held_bytes, weights
from compiler.heuristics.sweeps.rows import Rows
from compiler.heuristics.sweeps.tiling import Tiling
from compiler.ir.graph import MAX_ALIGNMENT, Tensor
from compiler.ir.sizes import ceil_div, power_dividing, round_up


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
    thread_bytes = turns * vector * features["held_itemsize"]
    is_unrolled = tiling.hold == "registers"
    in_flight = (turns if is_unrolled else min(turns, tiling.unroll)) * vector
    return {
        "block": tiling.block,
        "thread_vectors": turns,
        "thread_bytes": thread_bytes,
        "block_bytes": thread_bytes * tiling.block,
        "bytes_in_flight": MAX_ALIGNMENT * in_flight / features["full_vector"],
        "vector_bytes": MAX_ALIGNMENT * vector / features["full_vector"],
        "busy_share": busy_share,
        "unrolled_share": 1 if is_unrolled else turns / round_up(max(turns, 1), tiling.unroll),
        "blocks_per_sm": blocks / multiprocessors,
        "threads_per_sm": blocks * tiling.block / multiprocessors,
        "wave_share": blocks / multiprocessors / math.ceil(blocks / multiprocessors),
        "ragged": features["run_alignment"] % vector != 0,
    }
