"""Passes that move work from one segment to another, after segmentation."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from compiler.ir.graph import Fusion, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.sizes import typical
from compiler.passes.segments import FusionRules, Segment, cut_out

# A statistic has so many times fewer elements than a kernel of so many, and so many instructions.
_SPREAD, _WORTH_LIFTING, _MUCH_WORK = 2, 2**17, 6
_WORK_OF_A_LAUNCH = 2**29  # instructions, if they were repeated for each element


def lift_statistics(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules
) -> list[Segment]:
    """Moves the arithmetic on a reduction's results into its kernel, from a large one after it.

    That would compute a norm's scale again for each vector, or even for each element. Work only
    moves earlier, so it still reads an input before any update of that. Very much work that the
    reduction's kernel cannot take gets a launch of its own.
    """
    segments, made_at, has_moved = list(segments), dict[Value, int](), False
    before: dict[int, list[Segment]] = {}
    for place, may_grow in itertools.product(range(len(segments)), (True, False)):
        for first, statistics in _statistics(segments[place], made_at, may_grow).items():
            host, reader = segments[first], segments[place]
            stored = {*host.inputs, *reader.inputs} - {*host.outputs}
            joined = cut_out([*dict.fromkeys([*host.outputs, *statistics])], stored.__contains__)
            left = [each for each in reader.outputs if each not in statistics]
            rest = cut_out(left, {*reader.inputs, *statistics}.__contains__)
            is_finished = any(op.is_reduction for op in host.fusion.operations())
            if host.has_matmul and not is_finished:
                continue
            if rules.fits(joined.fusion) and rules.fits(rest.fusion):
                segments[first], segments[place] = recut(host, joined), recut(reader, rest)
                made_at |= dict.fromkeys(statistics, first)
                has_moved = True
            elif (
                not may_grow and _is_worth_a_launch(statistics, reader) and rules.fits(rest.fusion)
            ):
                before.setdefault(place, []).append(
                    cut_out(statistics, {*reader.inputs}.__contains__)
                )
                segments[place], has_moved = recut(reader, rest), True
                made_at |= dict.fromkeys(statistics, place)
        made_at |= dict.fromkeys(segments[place].outputs, place)
    segments = [each for n, own in enumerate(segments) for each in (*before.get(n, ()), own)]
    return without_unread_outputs(fusion, segments) if has_moved else segments


def _is_worth_a_launch(statistics: Sequence[Tensor], reader: Segment) -> bool:
    work = sum(
        op.kind.instructions for op in operations_for(statistics, {*reader.inputs}.__contains__)
    )
    return work * max(typical(each.size) for each in reader.outputs) >= _WORK_OF_A_LAUNCH


def _statistics(
    segment: Segment, made_at: Mapping[Value, int], may_grow: bool
) -> dict[int, list[Tensor]]:
    """The small tensors that take a segment much work, by the number of the last that they need.

    If they `may_grow`, they may be larger than the reductions' results, as a scale for each channel
    of a group is. Those spare the most work, but do not fit in every kernel.
    """
    is_input = {*segment.inputs}.__contains__
    tensors = [each for each in segment.inputs if isinstance(each, Tensor)]
    if not (reduced := [typical(each.size) for each in tensors if each.is_reduction]):
        return {}
    operations = operations_for(segment.outputs, is_input)
    largest = max(
        typical(each.size) for op in operations for each in op.outputs if isinstance(each, Tensor)
    )
    if largest < _WORTH_LIFTING or any(op.is_opaque for op in operations):
        return {}

    def is_small(value: Value, beside: int) -> bool:
        return not isinstance(value, Tensor) or _SPREAD * typical(value.size) <= beside

    # An image is smaller than a window's terms, and is still no statistic.
    stored = max(typical(each.size) for each in (*tensors, *segment.outputs))
    images = {t for t in tensors if not is_small(t, largest if t.is_collective else stored)}
    ready = {v: made_at.get(v, -1) for v in segment.inputs if v not in images}
    found: dict[int, list[Tensor]] = {}
    beside = largest if may_grow else min(largest, _SPREAD * max(reduced))
    for op in operations:
        operands = [each for each in op.inputs if isinstance(each, Tensor) or is_input(each)]
        is_plain = op.is_elementwise or op.may_view
        if is_plain and is_small(op.output, beside) and all(each in ready for each in operands):
            ready[op.output] = max(map(ready.__getitem__, operands), default=-1)
            continue
        for operand in (each for each in op.tensor_inputs if ready.get(each, -1) >= 0):
            while not is_input(operand) and operand.definition and operand.definition.may_view:
                operand = operand.definition.tensor_inputs[0]
            work = sum(each.kind.instructions for each in operations_for([operand], is_input))
            if work >= _MUCH_WORK and operand not in found.get(ready[operand], ()):
                found.setdefault(ready[operand], []).append(operand)
    return found


def recut(segment: Segment, new: Segment) -> Segment:
    return replace(segment, fusion=new.fusion, inputs=new.inputs, outputs=new.outputs)


def weigh_norms(fusion: Fusion, segments: Sequence[Segment], rules: FusionRules) -> list[Segment]:
    """Makes a norm's kernel the prologue of the matmul that alone reads it, where that gains.

    Each of the matmul's blocks then computes the whole norm, so that takes few rows. Two kernels
    that were both tuned apart stay so, since their times are measured and the gain is estimated.
    """
    segments, returned = list(segments), set(map(viewed, fusion.outputs))
    readers = Counter(each for segment in segments for each in segment.inputs)
    norms: dict[Value, int] = {}
    for place, segment in enumerate(segments):
        if not segment.has_matmul:
            result = segment.outputs[0]
            reduces = any(op.is_reduction for op in segment.fusion.operations())
            if reduces and len(segment.outputs) == readers[result] == 1 and result not in returned:
                norms[result] = place
            continue
        for operand in (each for each in segment.inputs if each in norms):
            norm = segments[first := norms[operand]]
            if fused := _with_prologues(segments, place, {operand: first}, rules):
                if reason := _why_apart([norm.fusion, segment.fusion], fused.fusion, rules):
                    fallback = f"this is no matmul's prologue, because {reason}"
                    segments[first] = replace(norm, prologues=(*norm.outputs,), fallback=fallback)
                else:
                    segments[place] = fused
    return without_unread_outputs(fusion, segments) if norms else segments


def _why_apart(parts: Sequence[Fusion], fused: Fusion, rules: FusionRules) -> str | None:
    if rules.microseconds(fused) >= sum(map(rules.microseconds, parts)):
        return "each of that kernel's blocks would repeat it"
    return "both are tuned apart" if all(map(rules.is_tuned, parts)) else None


def fuse_prologues(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules
) -> list[Segment]:
    """Makes prologues of the matmul operands that were stored only because that seemed faster."""
    segments, made_at = list(segments), dict[Value, int]()
    for place, segment in enumerate(segments):
        made_at |= dict.fromkeys(segment.prologues, place)
        own = {each: made_at[each] for each in segment.inputs if each in made_at}
        if segment.has_matmul and own:
            segments[place] = _with_prologues(segments, place, own, rules) or segment
    return without_unread_outputs(fusion, segments)


def _with_prologues(
    segments: Sequence[Segment], place: int, made_at: Mapping[Value, int], rules: FusionRules
) -> Segment | None:
    """A matmul's segment that also computes some outputs of earlier ones, if a kernel can."""
    segment = segments[place]
    stored = {*segment.inputs, *(v for each in made_at.values() for v in segments[each].inputs)}
    fused = cut_out(segment.outputs, (stored - made_at.keys()).__contains__)
    is_late = reads_old_values(fused, segments[min(made_at.values()) : place])
    return None if is_late or rules.why_no_matmul_kernel(fused.fusion) else fused


def reads_old_values(segment: Segment, earlier: Sequence[Segment]) -> bool:
    """Whether a segment reads an input that one of the `earlier` ones updates in place."""
    updates = (Fusion(each.inputs, each.outputs).updates() for each in earlier)
    return any(target in segment.inputs for each in updates for target in each.values())


def without_unread_outputs(fusion: Fusion, segments: Sequence[Segment]) -> list[Segment]:
    """The segments without the outputs that nothing needs, and without any that are left empty."""
    wanted: set[Value] = {*fusion.outputs, *map(viewed, fusion.outputs)}
    kept = []
    for segment in reversed(segments):
        if rest := keeping(segment, wanted):
            wanted.update(rest.inputs)
            kept.append(rest)
    return kept[::-1]


def keeping(segment: Segment, wanted: Collection[Value]) -> Segment | None:
    outputs = [each for each in segment.outputs if each in wanted]
    if len(outputs) == len(segment.outputs):
        return segment
    if not outputs:
        return None
    return recut(segment, cut_out(outputs, {*segment.inputs}.__contains__))
