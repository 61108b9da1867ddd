"""Two passes that move work from one segment to a later one, after segmentation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from compiler.ir.graph import Fusion, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import viewed
from compiler.passes.segments import FusionRules, Segment, cut_out

_NOT_BUILT = "this is no matmul's epilogue, because the matmul's kernel is not built"


def fuse_prologues(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules
) -> list[Segment]:
    """Makes prologues of the matmul operands that were stored only because that seemed faster."""
    segments, made_at = list(segments), dict[Value, int]()
    for place, segment in enumerate(segments):
        made_at |= dict.fromkeys(segment.prologues, place)
        if not segment.has_matmul or not (own := [v for v in segment.inputs if v in made_at]):
            continue
        first = min(map(made_at.__getitem__, own))
        stored = {*segment.inputs, *(v for each in own for v in segments[made_at[each]].inputs)}
        fused = cut_out(segment.outputs, (stored - {*own}).__contains__)
        if _reads_old_values(fused, segments[first:place]):
            continue
        if rules.why_no_matmul_kernel(fused.fusion) is None:
            segments[place] = fused
    return _without_unread_outputs(fusion, segments)


def sink_epilogues(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules, waits: Callable[[int], bool]
) -> list[Segment]:
    """Moves a matmul's epilogue into a later kernel that reads the same data, if one accepts it.

    This applies where `waits(number)` says that the array library does a segment's matmul until its
    kernel is built. There the epilogue would be a launch of its own. Segments keep their numbers.
    """
    segments = list(segments)
    for place, segment in enumerate(segments):
        matmul = _matmul_result(segment)
        moved = [each for each in segment.outputs if each is not matmul]
        if matmul is None or not moved or segment.fusion.updates() or not waits(place):
            continue
        epilogue = cut_out(moved, {matmul, *segment.inputs}.__contains__)
        for host in _hosts(epilogue, segments, place + 1):
            stored = {*epilogue.inputs, *segments[host].inputs} - {*moved}
            joined = cut_out([*moved, *segments[host].outputs], stored.__contains__)
            if not _reads_old_values(joined, segments[place:host]) and rules.fits(joined.fusion):
                bare = cut_out([matmul], {*segment.inputs}.__contains__)
                segments[place] = replace(bare, once_built=segment.fusion)
                segments[host] = replace(joined, fallback=_NOT_BUILT)
                break
    return _without_unread_outputs(fusion, segments)


def _hosts(work: Segment, segments: Sequence[Segment], start: int) -> Iterator[int]:
    """The numbers of the segments that share data with `work`, up to the first that reads it."""
    data = {each for each in (*work.inputs, *work.outputs) if isinstance(each, Tensor)}
    for place in range(start, len(segments)):
        later = segments[place]
        if data & {*later.inputs} and not later.has_matmul and not later.outputs[0].is_view:
            yield place
        if {*work.outputs} & {*later.inputs}:
            return


def _matmul_result(segment: Segment) -> Tensor | None:
    """The result of a segment's matmul, as a tensor of the whole graph, or None if it has none."""
    operations = operations_for(segment.outputs, {*segment.inputs}.__contains__)
    return next((as_tensor(op.output) for op in operations if op.is_matmul), None)


def _reads_old_values(segment: Segment, earlier: Sequence[Segment]) -> bool:
    """Whether a segment reads an input that one of the `earlier` ones updates in place."""
    updates = (Fusion(each.inputs, each.outputs).updates() for each in earlier)
    return any(target in segment.inputs for each in updates for target in each.values())


def _without_unread_outputs(fusion: Fusion, segments: Sequence[Segment]) -> list[Segment]:
    """The segments without the outputs that nothing needs, and without any that are left empty."""
    wanted: set[Value] = {*fusion.outputs, *map(viewed, fusion.outputs)}
    kept = []
    for segment in reversed(segments):
        if rest := _keeping(segment, wanted):
            wanted.update(rest.inputs)
            kept.append(rest)
    return kept[::-1]


def _keeping(segment: Segment, wanted: Collection[Value]) -> Segment | None:
    outputs = [each for each in segment.outputs if each in wanted]
    if len(outputs) == len(segment.outputs):
        return segment
    if not outputs:
        return None
    smaller = cut_out(outputs, {*segment.inputs}.__contains__)
    return replace(segment, fusion=smaller.fusion, inputs=smaller.inputs, outputs=outputs)
