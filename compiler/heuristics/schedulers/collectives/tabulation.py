"""The scheduler for scatters of single elements into short rows, such as a histogram's.

A warp takes a row, and folds `unroll` vectors at a time into its own table in shared memory.
"""

from __future__ import annotations

from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.collectives import frames
from compiler.heuristics.schedulers.collectives.tables import Tabled
from compiler.heuristics.schedulers.reduction.tiling import Tiling
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.ops.record import Tabulation
from compiler.ir.ops.scatters import MOST_TABLE_BYTES
from compiler.ir.sizes import capacity, ceil_div, ceil_power, clamp
from compiler.launch.program import Program

NAME, KERNEL = "tabulation", None
VERSION = 1
KNOBS = (Knob("rows", (1, 2, 4, 8)), Knob("vector", (1, 2, 4, 8)), Knob("unroll", (1, 2, 4, 8)))

_WARP, _MOST_TERMS = 32, 16


def _analyzed(problem: Problem) -> Tabled:
    found = Tabled.of(problem, lambda op: isinstance(op.kind, Tabulation), "tabulation")
    if len(found.head.reductions) > 1:
        raise ScheduleError(
            "a tabulation reads its rows only once, so no reduction comes before it"
        )
    return found.with_rows_inner()


_accepted = frames.Survey(_analyzed)
why_declined = _accepted.why_declined


def _table_bytes(found: Tabled) -> int:
    return capacity(found.tail.length) * found.table.inputs[0].dtype.itemsize


def space(problem: Problem) -> Space:
    found = _accepted(problem)

    def why_invalid(params: Params) -> str | None:
        if int(params["rows"]) * _table_bytes(found) > MOST_TABLE_BYTES:
            return f"a block's tables would take over {MOST_TABLE_BYTES:,} bytes"
        if int(params["vector"]) * int(params["unroll"]) > _MOST_TERMS:
            return f"a thread would take over {_MOST_TERMS} values at a time"
        return None

    return Space(KNOBS, why_invalid)


def default(problem: Problem) -> Params:
    rows, size = (found := _accepted(problem)).head, _table_bytes(found)
    each = min(ceil_power(ceil_div(rows.length, _WARP)), 8)
    vector = min(rows.vector, each) if rows.strides[-1] == 1 else 1
    while vector > 1 and rows.is_ragged(vector):
        vector //= 2
    warps = clamp(MOST_TABLE_BYTES // 2 // ceil_power(size), 1, min(ceil_power(rows.count), 4))
    return {"rows": warps, "vector": vector, "unroll": each // vector}


def schedule(problem: Problem, params: Params) -> Program:
    tiling = Tiling.of({"threads": _WARP, **params})
    return _analyzed(problem).implement(tiling, problem.target)


def features(problem: Problem) -> Features:
    found = _accepted(problem)
    return {**frames.features(found.head), "table_bytes": _table_bytes(found)}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {"thread_terms": int(params["vector"]) * int(params["unroll"])}
