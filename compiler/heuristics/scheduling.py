"""Schedules all the segments of a fusion, with any parameters that were set by hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from compiler.codegen.kernel import Order, generate
from compiler.errors import ScheduleError
from compiler.heuristics.choose import Choice, IsBuilt, by_name, choose, library_stands_in_for
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.registry import defaults, refusals
from compiler.heuristics.schedulers.matmul.support import MMA
from compiler.heuristics.space import KERNEL_PARAMETER, Params
from compiler.ir.scheduling import reduce_within_blocks
from compiler.launch.builder import no_work, single_launch
from compiler.passes.segments import Segment

SegmentParams: TypeAlias = Mapping[int, Params]  # by the numbers that `explain` gives segments
AS_SCHEDULED = "manual"  # takes the place of a scheduler's name, for a manual schedule
_MOST_OPS_LISTED = 6


def asks_for_prologues(segments: Sequence[Segment], params: SegmentParams) -> bool:
    """Whether `kernel="mma"` is given for a segment that has no matmul.

    That is a request to fuse prologues into their matmuls, which only the generated kernel can do.
    """
    asked = (n for n, own in params.items() if own.get(KERNEL_PARAMETER) == MMA)
    return any(n in range(len(segments)) and not segments[n].has_matmul for n in asked)


def waiting_segments(
    segments: Sequence[Segment], target: Target, params: SegmentParams, is_built: IsBuilt
) -> Callable[[int], bool]:
    """A predicate on segment numbers: whether the library stands in for an unbuilt mainloop."""
    return lambda number: (
        number not in params
        and bool(library_stands_in_for(Problem(segments[number].fusion, target), is_built))
    )


def check_numbers(segments: Sequence[Segment], target: Target, params: SegmentParams) -> None:
    """Raises `ScheduleError` if parameters are given for a segment that does not exist."""
    for number in params:
        if number not in range(len(segments)):
            listing = _listing(segments, target)
            raise ScheduleError(f"parameters were given for segment {number}, but {listing}")


def schedule_segments(
    segments: Sequence[Segment],
    target: Target,
    params: SegmentParams,
    is_built: IsBuilt,
) -> list[Choice]:
    """Chooses how each segment runs."""
    check_numbers(segments, target, params)
    choices = []
    for number, segment in enumerate(segments):
        problem = Problem(segment.fusion, target)
        try:
            choice = choose(problem, params.get(number), is_built)
        except ScheduleError as error:
            if number not in params:
                raise
            listing = _listing(segments, target)
            raise ScheduleError(f"in segment {number}, {error.cause}\n{listing}") from None
        if segment.once_built:
            awaited = library_stands_in_for(Problem(segment.once_built, target), is_built)
            choice = replace(choice, awaits=awaited)
        choices.append(replace(choice, refusals=refusals(problem.typical)))
    return choices


def schedule_whole(segment: Segment, target: Target, scheduler: str, params: Params) -> Choice:
    """Schedules a fusion as one segment, with the named scheduler or `AS_SCHEDULED` by hand."""
    fusion = segment.fusion
    if scheduler != AS_SCHEDULED:
        problem = Problem(fusion, target)
        return replace(by_name(problem, scheduler, params), refusals=refusals(problem))
    reduce_within_blocks(fusion)
    has_work = any(output.size for output in fusion.outputs)
    order = Order(target.has_dependent_launch)
    kernel = generate(fusion, order=order, is_manual=True) if has_work else None
    program = single_launch(kernel) if kernel else no_work(fusion)
    return Choice(AS_SCHEDULED, {}, "manual", program)


def _listing(segments: Sequence[Segment], target: Target) -> str:
    """A list of the segments, for the error about parameters that do not fit."""
    lines = [f"the fusion's segments are these {len(segments)}, as `explain` shows them:"]
    for number, segment in enumerate(segments):
        ops = list(dict.fromkeys(op.name for op in segment.fusion.operations()))
        ops[_MOST_OPS_LISTED:] = ["..."] * (len(ops) > _MOST_OPS_LISTED)
        schedulers = " or ".join(defaults(Problem(segment.fusion, target).typical))
        lines.append(f"segment {number} ({schedulers}): {', '.join(ops)}")
    return "\n  ".join(lines)
