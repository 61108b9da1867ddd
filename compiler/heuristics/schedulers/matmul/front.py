"""Runs a matmul with the elementwise work before and after it. `kernel` says how.

| kernel | in `matmuls/` | is |
| --- | --- | --- |
| `cutlass` | `cutlass.py` | a CUTLASS mainloop with our epilogue, on Hopper |
| `library` | `cutlass.py` | the vendor library, between pointwise kernels |
| `mma` | `mma.py` | a generated tensor-core kernel |
| `reduction` | `summed.py` | a generated reduction, for a few rows |
"""

from __future__ import annotations

from typing import Protocol

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features, Implementation
from compiler.heuristics.schedulers import expr_eval, pointwise
from compiler.heuristics.schedulers.matmul import cutlass, launches, mma
from compiler.heuristics.schedulers.matmul import matvec as summed
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.space import Knob, Params, Point, Setting, Space
from compiler.matmul_cutlass import tma

NAME = "matmul"
VERSION = 2

_SMALL = 2**28  # multiplications, which take a few microseconds on any tile
_FEWEST_MEASURED = 2**22
_RIVALS, _HOPELESS = 4, 1.5
_LIBRARY_US = 3.0  # that another launch adds


class _Kind(Protocol):
    """A module in `matmuls/`."""

    @property
    def KNOBS(self) -> tuple[Knob, ...]: ...  # noqa: N802

    def why_invalid(self, problem: Problem, params: Params) -> str | None: ...

    def complete(self, problem: Problem, manual: Params) -> Params: ...

    def schedule(self, problem: Problem, params: Params) -> Implementation: ...


_KINDS: dict[Setting, _Kind] = {
    name: kind
    for kind in tuple[_Kind, ...]((cutlass, mma, summed))
    for name in kind.KNOBS[0].values
}


def why_declined(problem: Problem) -> str | None:
    try:
        analysis = analyze(problem.fusion)
    except UnsupportedError as reason:
        return str(reason)
    generated = mma.why_unusable(problem)
    has_vector = analysis.fusion is not problem.fusion
    if has_vector and (generated or _is_alone(problem)):
        return "an operand is a vector, which leaves a tile almost empty"
    if generated and (prebuilt := _why_not_in_place(problem)):
        return f"{prebuilt}; {generated}"
    if problem.fusion.updates():
        return pointwise.why_declined(launches.after_matmul(problem))
    return None


def _is_alone(problem: Problem) -> bool:
    """Then the library's call is `expr_eval`'s to make."""
    return (
        expr_eval.work(problem.fusion) == problem.fusion.outputs == [only_matmul(problem.fusion)[1]]
    )


def _why_not_in_place(problem: Problem) -> str | None:
    """Why CUTLASS cannot run it without copies."""
    return tma.why_unreadable(analyze(problem.fusion).matmul) or cutlass.why_not_hopper(problem)


def fallback(problem: Problem) -> str | None:
    """For `explain`: why a Hopper GPU's fastest kernels cannot read these operands."""
    if cutlass.why_not_hopper(problem) or why_declined(problem):
        return None
    reason = None if analyze(problem.fusion).has_prologue else _why_not_in_place(problem)
    return reason and f"CUTLASS cannot read the operands where they lie, because {reason}"


def are_for_a_matmul(params: Params) -> bool:
    return any(knob.name in params for knob in (*cutlass.KNOBS, *mma.KNOBS))


def is_small(problem: Problem) -> bool:
    return analyze(problem.fusion).matmul.multiplications <= _SMALL


def prologue_gain(problem: Problem) -> float:
    """The microseconds by which the generated kernel should beat copies and a faster one."""
    return cutlass.estimate(problem) - mma.estimate(problem)


def is_slow_library(problem: Problem, point: Point) -> bool:
    """On rows of odd length, cuBLAS lost all of 68 problems on an H100, and some by six times.

    No feature shows that of the result's rows, so a model would not know.
    """
    is_library = point.scheduler == expr_eval.NAME or point.params.get("kernel") == cutlass.LIBRARY
    if not is_library or cutlass.why_not_hopper(problem) or why_declined(problem):
        return False
    matmul = analyze(problem.fusion).matmul
    lines = (matmul.a.leading_stride, matmul.b.leading_stride, matmul.n)
    is_measured = matmul.multiplications >= _FEWEST_MEASURED and min(matmul.m, matmul.n) > 1
    return is_measured and matmul.dtype.is_float16 and any(length % 2 for length in lines)


def default(problem: Problem) -> Params:
    analysis = analyze(problem.fusion)
    if _why_not_in_place(problem) is None:
        return cutlass.default(problem)
    if analysis.has_prologue or is_small(problem) or prologue_gain(problem) > 0:
        return mma.default(problem)
    if cutlass.why_unusable(problem) is None:
        return cutlass.default(problem)
    epilogue_us = analysis.epilogue_bytes / launches.BYTES_A_US
    unfused = cutlass.estimate(problem) + _LIBRARY_US + epilogue_us
    return mma.default(problem) if mma.estimate(problem) < unfused else _library(problem)


def _library(problem: Problem) -> Params:
    return {**cutlass.default(problem), "kernel": cutlass.LIBRARY}


def _as_rivals(points: list[Params], slowdown: float) -> list[Params]:
    """The few that are tried of the kernel which suits the operands less."""
    return points[: _RIVALS // 2 if slowdown > _HOPELESS else _RIVALS]


def space(problem: Problem) -> Space:
    has_prologue = analyze(problem.fusion).has_prologue
    library = [] if _is_alone(problem) else [_library(problem)]

    def prebuilt() -> list[Params]:
        if cutlass.why_unusable(problem):
            return []
        if _why_not_in_place(problem) is None:
            return cutlass.shortlist(problem)
        return _as_rivals(
            cutlass.shortlist(problem), cutlass.estimate(problem) / mma.estimate(problem)
        )

    def generated() -> list[Params]:
        if mma.why_unusable(problem):
            return []
        if _why_not_in_place(problem):
            return mma.shortlist(problem)
        return _as_rivals(mma.shortlist(problem), mma.estimate(problem) / cutlass.estimate(problem))

    def shortlist() -> list[Params]:
        """Only a measurement may put a prologue's result into memory."""
        return generated() if has_prologue else [*prebuilt(), *library, *generated()]

    def baselines() -> list[Params]:
        rivals = prebuilt()[:2] if has_prologue else generated()[:1]
        return [*library, *rivals, *summed.shortlist(problem)]

    def complete(manual: Params) -> Params:
        """Without `kernel`, the names decide between the tiled ones, and then the rule."""
        if "kernel" in manual and str(manual["kernel"]) not in _KINDS:
            raise ScheduleError(f"kernel must be one of {list(_KINDS)}, not {manual['kernel']!r}")
        kernels = [default(problem)["kernel"], mma.NAME, cutlass.NAME]
        fitting = (k for k in kernels if manual.keys() <= {knob.name for knob in _KINDS[k].KNOBS})
        kernel = manual.get("kernel", next(fitting, kernels[0]))
        return _KINDS[kernel].complete(problem, {"kernel": kernel, **manual})

    def why_invalid(params: Params) -> str | None:
        return _KINDS[params["kernel"]].why_invalid(problem, params)

    variants = (mma.KNOBS, summed.KNOBS)
    return Space(cutlass.KNOBS, why_invalid, shortlist, complete, baselines, variants)


def schedule(problem: Problem, params: Params) -> Implementation:
    return _KINDS[params["kernel"]].schedule(problem, params)


def features(problem: Problem) -> Features:
    return {**cutlass.features(problem), **mma.features(problem)}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    if params["kernel"] == mma.NAME:
        return mma.candidate_features(features, params)
    return cutlass.candidate_features(features, params) if params["kernel"] == cutlass.NAME else {}
