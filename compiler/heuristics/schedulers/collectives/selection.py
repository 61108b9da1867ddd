"""The scheduler for top-k and for sorts on the chip, with the work before and after them.

A row's `threads` share its entries in registers, and sort them by a bitonic network.
"""

from __future__ import annotations

from dataclasses import replace

from compiler.codegen.limits import MAX_THREADS
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.collectives import frames
from compiler.heuristics.schedulers.collectives.tables import Tabled
from compiler.heuristics.schedulers.reduction import rules
from compiler.heuristics.schedulers.reduction.tiling import Tiling, units
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.ops.record import Selection
from compiler.ir.ops.sorts import MOST_RANKED_BYTES, entry_bytes
from compiler.ir.sizes import capacity, ceil_div, ceil_power, clamp
from compiler.launch.program import Program

NAME, KERNEL = "selection", None
VERSION = 1

_POWERS = tuple(2**n for n in range(11))
KNOBS = (Knob("threads", _POWERS), Knob("rows", _POWERS), Knob("vector", _POWERS[:5]))
_MOST_THREAD_BYTES = 256  # of entries


def _analyzed(problem: Problem) -> Tabled:
    return Tabled.of(problem, lambda op: isinstance(op.kind, Selection), "selection")


_accepted = frames.Survey(_analyzed)
why_declined = _accepted.why_declined


def _tiling(params: Params) -> Tiling:
    return Tiling.of({**params, "hold": "registers"})


def _entry_bytes(found: Tabled) -> int:
    return entry_bytes(found.table.inputs[0].dtype, found.table.numbers[2])


def _why_invalid(found: Tabled, tiling: Tiling) -> str | None:
    if tiling.block > MAX_THREADS:
        return "threads times rows is over the 1,024 that a block may have"
    if tiling.vector > 1 and (not found.head.is_inner or found.head.is_ragged(tiling.vector)):
        return "vectors must lie along the rows, and divide them"
    vectors = ceil_div(capacity(units(found.head, tiling.vector)[1]), tiling.threads)
    thread_bytes = ceil_power(vectors * tiling.vector) * _entry_bytes(found)
    if thread_bytes > _MOST_THREAD_BYTES:
        return f"a thread would keep over {_MOST_THREAD_BYTES} bytes of entries in registers"
    if thread_bytes * tiling.block > MOST_RANKED_BYTES:
        return f"a block would hold over {MOST_RANKED_BYTES:,} bytes of entries"
    return None


def space(problem: Problem) -> Space:
    found = _accepted(problem)

    def shortlist() -> list[Params]:
        rule, count = _tiling(default(problem)), found.head.count
        shares = (replace(rule, threads=int(rule.threads * n), rows=1) for n in (1, 0.5, 2, 4))
        tilings = (
            rules.filled(each, count, n) for each in shares if each.threads for n in (128, 256)
        )
        # One lane at a time suits every length of the bucket.
        return [each.params(KNOBS) for each in dict.fromkeys([*tilings, replace(rule, vector=1)])]

    return Space(KNOBS, lambda params: _why_invalid(found, _tiling(params)), shortlist)


def default(problem: Problem) -> Params:
    """16 entries for each thread, or as few as 4 while the GPU would be idle."""
    found = _accepted(problem)
    rows, entries = found.head, ceil_power(found.head.length)
    each, busy = min(128 // _entry_bytes(found), 16), problem.target.multiprocessors * 256
    while each > 4 and rows.count * entries < each * busy:
        each //= 2
    threads = clamp(entries // each, 1, MAX_THREADS)
    vector = min(rows.vector, entries // threads) if rows.is_inner and rows.strides[-1] == 1 else 1
    while vector > 1 and rows.is_ragged(vector):
        vector //= 2
    return rules.filled(Tiling(threads, 1, vector), rows.count, 128).params(KNOBS)


def schedule(problem: Problem, params: Params) -> Program:
    return _analyzed(problem).implement(_tiling(params), problem.target)


def features(problem: Problem) -> Features:
    found = _accepted(problem)
    return {
        **frames.features(found.head),
        "kept": found.tail.length,
        "entry_bytes": _entry_bytes(found),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    tiling = _tiling(params)
    return {"block": tiling.block, "thread_entries": ceil_power(features["row"]) / tiling.threads}
