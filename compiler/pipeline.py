"""The whole compiler, as one list of passes: from a traced graph to a launch program.

A model is first partitioned into regions, and each distinct one is then planned as a fusion.

With `FUSETUNE_DUMP_IR=1`, the IR is printed to standard error after each pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from compiler.dump import Dump, dump
from compiler.heuristics.choose import Choice, IsBuilt
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.pointwise import LARGE
from compiler.heuristics.scheduling import (
    AS_SCHEDULED,
    SegmentParams,
    asks_for_prologues,
    check_numbers,
    schedule_segments,
    schedule_whole,
    waiting_segments,
)
from compiler.heuristics.space import Params
from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Fusion
from compiler.ir.guards import Guards, current_guards
from compiler.ir.model import Model
from compiler.ir.operations import viewed
from compiler.ir.symbols import Formula, Sizes, symbols_of
from compiler.ir.tf32 import Tf32
from compiler.launch.assemble import assemble, in_sequence
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.launch.together import together
from compiler.lazy import cached_property
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.passes import blockwise
from compiler.passes.attention import fuse_attention
from compiler.passes.bundles import Bundle, Member, Part, bundles_of, find_waves
from compiler.passes.canonicalize import canonicalize
from compiler.passes.concretize import at_sizes, concretize
from compiler.passes.cse import merge_repeated_launches
from compiler.passes.epilogues import sink_epilogues, weigh_epilogues
from compiler.passes.materialize import Materialization
from compiler.passes.matmuls import MATMUL_REWRITES
from compiler.passes.model.cuts import find_cuts
from compiler.passes.model.expand import expand
from compiler.passes.model.layouts import choose_layouts
from compiler.passes.model.partition import Partition, partition
from compiler.passes.model.redundancy import drop_unused, merge_repeats
from compiler.passes.model.region import Region
from compiler.passes.precision import mark_approximations, mark_tf32
from compiler.passes.regroup import fuse_prologues, lift_statistics, weigh_norms
from compiler.passes.segment import segment
from compiler.passes.segments import Segment, single_segment
from compiler.passes.specialize import specialize
from compiler.passes.staggering import stagger_reductions
from compiler.passes.transposes import tile_transposes
from compiler.passes.trials import try_rewrites
from compiler.passes.unsupported import widen_unsupported


def partition_model(model: Model, allows_tf32: Tf32) -> Partition:
    """Runs the passes over a whole model, which change it."""
    dump("import", model)
    # Layouts are chosen by a tensor's readers, so no repeated or unused one may be left.
    model = dump("remove redundancy", drop_unused(merge_repeats(model)))
    # A view of a tensor in our own layout must be made in the region that reads it.
    model = dump("choose layouts", choose_layouts(model, allows_tf32))
    return dump("partition", partition(model))


def region_fusion(region: Region) -> Fusion:
    """A region of a model as a fusion of our own ops, which `plan` takes as it does any other."""
    return expand(region, find_cuts(region, LARGE))


@dataclass(frozen=True, eq=False)
class PlanRequest:
    """A traced fusion, with all that decides its plan but the values of its symbols."""

    fusion: Fusion
    arguments: Sequence[object]  # with an `ArraySpec` in place of each array
    target: Target
    params: SegmentParams = field(default_factory=dict)  # those that were set by hand
    allows_tf32: Tf32 = Tf32.NOWHERE
    assumed: tuple[int, ...] = ()  # the guards of its trace

    @cached_property
    def symbols(self) -> frozenset[str]:
        specs = (each for each in self.arguments if isinstance(each, ArraySpec))
        amounts = [each for op in self.fusion.operations() for each in op.amounts]
        formulas = (each for each in (*self.arguments, *amounts) if isinstance(each, Formula))
        return symbols_of(*formulas).union(*(each.symbols for each in specs))

    def plan(self, sizes: Sizes, is_built: IsBuilt) -> Plan:
        """Plans for these values of the symbols, and for all others that its guards admit."""
        with Guards({name: sizes[name] for name in sorted(self.symbols)}).recording() as guards:
            guards.assume(self.assumed)
            return plan(
                self.fusion, self.arguments, self.target, self.params, is_built, self.allows_tf32
            )


def plan(
    fusion: Fusion,
    arguments: Sequence[object],
    target: Target,
    params: SegmentParams,
    is_built: IsBuilt,
    allows_tf32: Tf32 = Tf32.NOWHERE,
) -> Plan:
    """Compiles a fusion for one kind of call.

    `arguments` has an `ArraySpec` in place of each array. If their sizes have symbols, call this
    through a `PlanRequest`. `is_built` says whether a CUTLASS mainloop is in the cache.
    """
    fusion, is_built = prepare(fusion, arguments, allows_tf32), _Answers(is_built)
    if waves := find_waves(fusion):
        made = _plan_waves(fusion, waves, target, params, is_built)
    else:
        segments = _segments(fusion, target, params, is_built)
        made = _launching(fusion, target, segments, _choices(segments, target, params, is_built))
    return replace(made, unbuilt=is_built.unbuilt())


def segments_of(fusion: Fusion, rules: SchedulerRules) -> list[Segment]:
    """Cuts a fusion into segments, after those rewrites that gain, made in place."""

    def microseconds(trial: Fusion) -> float:
        return sum(rules.microseconds(each.fusion) for each in _cut(trial, rules, lambda _, ir: ir))

    dump("widen unsupported matmuls", widen_unsupported(fusion, rules))
    # Attention comes next, since a rewrite of its matmuls would hide it.
    dump("fuse attention", fuse_attention(fusion, rules))
    dump("rewrite matmuls", try_rewrites(fusion, MATMUL_REWRITES, microseconds))
    dump("sum by blocks", try_rewrites(fusion, [blockwise.rewrites], microseconds))
    return _cut(fusion, rules, dump)


def _cut(fusion: Fusion, rules: SchedulerRules, shown: Dump) -> list[Segment]:
    """Decides which tensors are computed only once, and which of those each kernel computes."""
    stored = shown("materialize", Materialization(fusion, rules))
    for _ in range(2):  # the first copies may change what is worth storing
        if not tile_transposes(stored):
            break
        stored = shown("tile transposes", Materialization(fusion, rules))
    segments = shown("segment", segment(stored, rules))
    segments = shown("weigh epilogues", weigh_epilogues(fusion, segments, rules))
    segments = shown("lift statistics", lift_statistics(fusion, segments, rules))
    return shown("weigh norms", weigh_norms(fusion, segments, rules))


def _segments(
    fusion: Fusion, target: Target, params: SegmentParams, is_built: IsBuilt
) -> list[Segment]:
    """The segments, as the user's parameters and the mainloops that are built would have them."""
    rules = SchedulerRules(target)
    segments = segments_of(fusion, rules)
    if asks_for_prologues(segments, params):
        segments = dump("fuse prologues", fuse_prologues(fusion, segments, rules))
    waits = waiting_segments(segments, target, params, is_built)
    return dump("sink epilogues", sink_epilogues(fusion, segments, rules, waits))


def _choices(
    segments: list[Segment], target: Target, params: SegmentParams, is_built: IsBuilt
) -> list[Choice]:
    """Chooses each segment's scheduler and parameters, and generates its kernels.

    Three rewrites suit only some of those choices, so the scheduler asks for them:
    passes/split_outputs.py, passes/online.py and passes/matmul_rewrites.py.
    """
    return dump("schedule", schedule_segments(segments, target, params, is_built))


def _plan_waves(
    fusion: Fusion,
    waves: list[list[Part]],
    target: Target,
    params: SegmentParams,
    is_built: IsBuilt,
) -> Plan:
    """Plans a fusion of many tensors. Its segments are those of the first member of each bundle."""
    segments, choices, joined = list[Segment](), list[Choice](), []
    returned = set(map(viewed, fusion.outputs))
    for wave in waves:
        pending, programs = list(bundles_of(wave)), list[tuple[Member, Program]]()
        for bundle in pending:
            given = {n - len(segments): own for n, own in params.items() if n >= len(segments)}
            made = _plan_bundle(bundle, target, given, is_built)
            segments += made.segments
            choices += made.choices
            served, others = bundle.divided_by(made.guards)
            programs += ((member, made.assembled) for member in served)
            pending += others
        joined.append(together(programs, returned))
    check_numbers(segments, target, params)
    return _launching(fusion, target, segments, choices, joined)


def _plan_bundle(bundle: Bundle, target: Target, params: SegmentParams, is_built: IsBuilt) -> Plan:
    """Plans for all of a bundle's members. The segments and choices have the first one's sizes."""
    with bundle.guards().recording() as guards:
        fusion, sizes = bundle.fusion(guards), bundle.members[0].sizes
        segments = _segments(fusion, target, params, is_built)
        own = {number: each for number, each in params.items() if number < len(segments)}
        choices = _choices(segments, target, own, is_built)
        program = in_sequence(
            fusion, [(s, c.program) for s, c in zip(segments, choices, strict=True)]
        )
    segments = [replace(s, fusion=at_sizes(s.fusion, sizes)) if sizes else s for s in segments]
    choices = [replace(each, program=each.program.at(sizes)) for each in choices]
    return Plan(fusion, target, segments, choices, program, program, guards)


class _Answers:
    """Asks only once whether each mainloop is built, so that all the passes see the same."""

    def __init__(self, is_built: IsBuilt) -> None:
        self._ask, self._given = is_built, dict[Mainloop, bool]()

    def __call__(self, mainloop: Mainloop) -> bool:
        if mainloop not in self._given:
            self._given[mainloop] = self._ask(mainloop)
        return self._given[mainloop]

    def unbuilt(self) -> frozenset[Mainloop]:
        return frozenset(each for each, is_built in self._given.items() if not is_built)


def prepare(
    fusion: Fusion, arguments: Sequence[object], allows_tf32: Tf32 = Tf32.NOWHERE
) -> Fusion:
    """Runs the passes over the whole graph. The evaluator and the tuner see their result."""
    dump("trace", fusion)
    # All later passes need sizes and strides. This copies the graph, so they may change it.
    fusion = dump("concretize", specialize(fusion, arguments, current_guards()))
    # Approximate ops are chosen before segmentation, so that two kernels which compute the same
    # tensor give the same bits.
    fusion = dump("mark approximations", mark_approximations(fusion))
    fusion = dump("canonicalize", canonicalize(fusion))
    fusion = dump("stagger reductions", stagger_reductions(fusion))
    # These two need every matmul to be a matmul op, which canonicalization ensures.
    fusion = dump("mark tf32", mark_tf32(fusion, allows_tf32))
    return dump("merge repeats", merge_repeated_launches(fusion))


def plan_whole(
    fusion: Fusion, arguments: Sequence[object], target: Target, scheduler: str, params: Params
) -> Plan:
    """Compiles a fusion as one segment, with the named scheduler.

    If `scheduler` is `AS_SCHEDULED`, the loops of the user's manual schedule are kept.
    """
    keep_schedule = scheduler == AS_SCHEDULED
    fusion = dump("concretize", concretize(fusion, arguments, keep_schedule))
    fusion = dump("mark approximations", mark_approximations(fusion))
    segments = dump("segment", single_segment(fusion, keep_schedule))
    choices = dump("schedule", [schedule_whole(s, target, scheduler, params) for s in segments])
    return _launching(fusion, target, segments, choices)


def _launching(
    fusion: Fusion,
    target: Target,
    segments: list[Segment],
    choices: list[Choice],
    waves: Sequence[tuple[Member, Program]] = (),
) -> Plan:
    """Runs the last passes, which join the segments' or waves' programs and plan the memory."""
    parts = [(each, choice.program) for each, choice in zip(segments, choices, strict=True)]
    assembled = dump("assemble", assemble(fusion, waves or parts))
    program = dump("plan memory", plan_memory(assembled))
    return Plan(fusion, target, segments, choices, assembled, program, current_guards())


@dataclass(frozen=True, eq=False)
class Plan:
    """A fusion as compiled for one kind of call. All source is generated, but none is built."""

    fusion: Fusion
    target: Target
    segments: list[Segment]
    choices: list[Choice]  # one for each segment
    assembled: Program  # before its memory is planned, so that a larger program can include it
    program: Program
    guards: Guards  # the sizes for which it is valid, and those that it was chosen for
    unbuilt: frozenset[Mainloop] = frozenset()  # the mainloops that it asked for in vain

    @property
    def awaited(self) -> list[Mainloop]:
        """The CUTLASS mainloops that are not built yet, and that a faster plan would use."""
        return [choice.awaits for choice in self.choices if choice.awaits]
