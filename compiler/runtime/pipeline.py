"""The compiler from end to end: a fusion and one call's sizes in, implemented segments out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from compiler.codegen.kernel import generate
from compiler.errors import ScheduleError, ShapeError
from compiler.heuristics.choose import Choice, by_name, choose
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import NoWork
from compiler.heuristics.space import Params
from compiler.ir.graph import Fusion
from compiler.ir.products import PRODUCTS
from compiler.ir.scheduling import reduce_within_blocks
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.passes.concretize import concretize
from compiler.passes.precision import float32_products
from compiler.passes.segment import Segment, segment, single_segment
from compiler.passes.specialize import specialize
from compiler.runtime.device import Device
from compiler.runtime.toolchains import mainloop_recipe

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
    def awaited(self) -> list[Mainloop]:
        """What a better plan needs, and is not built."""
        return [choice.awaits for _, choice in self.steps if choice.awaits]


def prepare(fusion: Fusion, arguments: Sequence[object], allows_tf32: bool = False) -> Fusion:
    """The graph for one call, ready to be segmented."""
    fusion = specialize(concretize(fusion, arguments))
    for product in float32_products(fusion):
        product.is_rough = allows_tf32
    return fusion


def plan(
    fusion: Fusion,
    arguments: Sequence[object],
    device: Device,
    params: SegmentParams,
    may_overlap: bool = False,
    allows_tf32: bool = False,
    first: Plan | None = None,
) -> Plan:
    """`first` is the same fusion's plan for the first sizes that it ran on."""
    # Parameters that are set by hand may be meant for more fused around a product, or for less.
    cuts = [
        (device.target, False),
        (device.target, True),
        (replace(device.target, has_mma=False), False),
    ]
    errors = []
    for target, all_prologues in cuts:
        prepared = prepare(fusion, arguments, allows_tf32)
        has_product = any(op.name in PRODUCTS for op in prepared.operations())
        try:
            segments = segment(prepared, target, may_overlap, all_prologues)
            return _implement(prepared, segments, device, params, first)
        except ScheduleError as error:
            errors.append(error)
            if not (params and has_product):
                break
    raise errors[0]


def _implement(
    fusion: Fusion,
    segments: Sequence[Segment],
    device: Device,
    params: SegmentParams,
    first: Plan | None,
) -> Plan:
    for output in (output for each in segments for output in each.outputs if not output.is_view):
        if output.size > MAX_STORED:
            raise ShapeError(f"a result of size {output.shape} is over 2^36 elements")
    for index in params:
        if index not in range(len(segments)):
            raise ScheduleError(
                f"parameters were given for segment {index}, but this fusion has {len(segments)}, "
                "numbered from 0"
            )

    @functools.cache
    def is_built(mainloop: Mainloop) -> bool:
        return mainloop_recipe(mainloop).cached() is not None

    earlier = [choice for _, choice in first.steps] if first else []
    steps = [
        (each, choose(Problem(each.fusion, device.target), params.get(index), is_built, earlier))
        for index, each in enumerate(segments)
    ]
    return Plan(fusion, device, steps)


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
