"""The compiler from end to end: a fusion and one call's sizes in, implemented segments out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from compiler.codegen.kernel import Kernel, generate
from compiler.errors import ScheduleError, ShapeError
from compiler.heuristics.choose import Choice, by_name, choose
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import NoWork, built_parts, calls_library
from compiler.heuristics.schedulers.matmul import front
from compiler.heuristics.space import Params
from compiler.ir.graph import Fusion, Operation, Value, operations_for
from compiler.ir.matmuls import MATMULS
from compiler.ir.scheduling import reduce_within_blocks
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.passes.concretize import concretize
from compiler.passes.precision import float32_matmuls
from compiler.passes.segment import Segment, segment, single_segment
from compiler.passes.specialize import specialize
from compiler.runtime.build.recipes import mainloop_recipe
from compiler.runtime.build.versions import why_cutlass_cannot_run
from compiler.runtime.device import Device

SegmentParams: TypeAlias = Mapping[int, Params]

MAX_STORED = 2**36  # elements, which one grid covers with any parameters
AS_SCHEDULED = "manual"  # stands for a scheduler's name


@dataclass(frozen=True)
class Plan:
    """Everything is decided and all source is generated, but nothing is built yet."""

    fusion: Fusion
    device: Device
    steps: list[tuple[Segment, Choice]]

    @property
    def parts(self) -> list[Kernel | Gemm]:
        """What must be built before it can run."""
        return [part for _, choice in self.steps for part in built_parts(choice.implementation)]

    @property
    def awaited(self) -> list[Mainloop]:
        """What a better plan needs, and is not built."""
        return [choice.awaits for _, choice in self.steps if choice.awaits]


def prepare(fusion: Fusion, arguments: Sequence[object], allows_tf32: bool = False) -> Fusion:
    """The graph for one call, ready to be segmented."""
    fusion = specialize(concretize(fusion, arguments))
    for matmul in float32_matmuls(fusion):
        matmul.is_approximate = allows_tf32
    return fusion


def is_cached(mainloop: Mainloop) -> bool:
    """Whether a call can run it with no long wait."""
    return mainloop_recipe(mainloop).cached() is not None and not why_cutlass_cannot_run()


def plan(
    fusion: Fusion,
    arguments: Sequence[object],
    device: Device,
    params: SegmentParams,
    may_overlap: bool = False,
    allows_tf32: bool = False,
    first: Plan | None = None,
    is_built: Callable[[Mainloop], bool] = is_cached,
) -> Plan:
    """`first` is the same fusion's plan for the first sizes that it ran on."""
    prepared = functools.partial(prepare, fusion, arguments, allows_tf32)
    earlier = [choice for _, choice in first.steps] if first else []
    planner = _Planner(prepared, device, may_overlap, earlier, is_built)
    usual = planner.cut(device.target)
    now, has_matmul = planner.for_now(usual), bool(_matmuls(usual.fusion.operations()))
    # Segments are numbered as `explain` has them now. A tile that is set by hand is waited for, so
    # its matmul gets its epilogue back, unless that would give the number to another matmul.
    tiled = [index for index, each in params.items() if front.are_for_a_matmul(each)]
    is_waited_for = tiled and all(now.matmul_at(n) == usual.matmul_at(n) for n in tiled)
    errors = []
    # Parameters that are set by hand may be meant for more to be fused, or for less.
    cuts: list[Callable[[], _Cut]] = [lambda: usual if is_waited_for else now]
    if params and has_matmul:
        cuts += [
            lambda: usual,
            lambda: planner.cut(device.target, all_prologues=True),
            lambda: planner.cut(replace(device.target, has_mma=False)),
        ]
    if params:
        cuts.append(lambda: planner.cut(device.target, groups_rows=False))
    for cut in cuts:
        try:
            return planner.implement(cut(), params)
        except ScheduleError as error:
            errors.append(error)
    raise errors[0]


@dataclass(frozen=True)
class _Cut:
    fusion: Fusion
    segments: list[Segment]
    awaited: Mapping[Value, Mainloop]  # by the matmuls that go without their epilogues until then

    def matmul_at(self, index: int) -> list[int]:
        """The number of that segment's matmul, if it has one."""
        own = (
            each for segment in self.segments[index : index + 1] for each in _matmuls_in(segment)
        )
        return list(map(_matmuls(self.fusion.operations()).index, own))


class _Planner:
    def __init__(
        self,
        prepared: Callable[[], Fusion],
        device: Device,
        may_overlap: bool,
        earlier: Sequence[Choice],
        is_built: Callable[[Mainloop], bool],
    ) -> None:
        self._prepared, self._device, self._may_overlap = prepared, device, may_overlap
        self._is_built = functools.cache(is_built)
        self._earlier, self._chosen = earlier, dict[Fusion, Choice]()

    def cut(
        self,
        target: Target,
        all_prologues: bool = False,
        waits: Sequence[Mainloop | None] = (),
        groups_rows: bool = True,
    ) -> _Cut:
        """`waits` has what each matmul, in order, waits for."""
        fusion = self._prepared()
        pairs = zip(_matmuls(fusion.operations()), waits, strict=False)
        awaited = {matmul: mainloop for matmul, mainloop in pairs if mainloop}
        segments = segment(fusion, target, self._may_overlap, all_prologues, awaited, groups_rows)
        for output in (output for each in segments for output in each.outputs):
            if output.size > MAX_STORED and not output.is_view:
                raise ShapeError(f"a result of size {output.shape} is over 2^36 elements")
        return _Cut(fusion, segments, awaited)

    def for_now(self, usual: _Cut) -> _Cut:
        """After the library's matmul, an epilogue is a launch, which other work may share."""
        waits: dict[Value, Mainloop | None] = dict.fromkeys(_matmuls(usual.fusion.operations()))
        for each in usual.segments if len(usual.segments) > 1 else ():
            for matmul in _matmuls_in(each):
                choice = self._choose(each, None)
                is_apart = calls_library(choice.implementation) and each.outputs != [matmul]
                waits[matmul] = choice.awaits if is_apart else None
        if not (apart := sum(map(bool, waits.values()))):
            return usual
        other = self.cut(self._device.target, waits=list(waits.values()))
        return other if len(other.segments) < len(usual.segments) + apart else usual

    def implement(self, cut: _Cut, params: SegmentParams) -> Plan:
        for index in params:
            if index not in range(len(cut.segments)):
                raise ScheduleError(
                    f"parameters were given for segment {index}, but this fusion has "
                    f"{len(cut.segments)}, numbered from 0"
                )
        steps = []
        for index, each in enumerate(cut.segments):
            choice = self._choose(each, params.get(index))
            for matmul in cut.awaited.keys() & each.outputs:
                choice = replace(choice, awaits=cut.awaited[matmul])
            steps.append((each, choice))
        return Plan(cut.fusion, self._device, steps)

    def _choose(self, segment: Segment, manual: Params | None) -> Choice:
        problem = Problem(segment.fusion, self._device.target)
        if manual is not None:
            return choose(problem, manual, self._is_built)
        if segment.fusion not in self._chosen:
            self._chosen[segment.fusion] = choose(problem, None, self._is_built, self._earlier)
        return self._chosen[segment.fusion]


def _matmuls(operations: Iterable[Operation]) -> list[Value]:
    return [op.output for op in operations if op.name in MATMULS]


def _matmuls_in(segment: Segment) -> list[Value]:
    """As values of the whole graph."""
    return _matmuls(operations_for(segment.outputs, set(segment.inputs).__contains__))


def plan_whole(
    fusion: Fusion, arguments: Sequence[object], device: Device, scheduler: str, params: Params
) -> Plan:
    """One segment: for that scheduler, or else `AS_SCHEDULED`, in the loops that the user made."""
    keep_schedule = scheduler == AS_SCHEDULED
    fusion = concretize(fusion, arguments, keep_schedule)
    steps = []
    for whole in single_segment(fusion, keep_schedule):
        if keep_schedule:
            reduce_within_blocks(whole.fusion)
            has_work = any(output.size for output in whole.outputs)
            implementation = generate(whole.fusion) if has_work else NoWork(whole.fusion)
            steps.append((whole, Choice(AS_SCHEDULED, {}, "manual", implementation)))
        else:
            steps.append((whole, by_name(Problem(whole.fusion, device.target), scheduler, params)))
    return Plan(fusion, device, steps)
