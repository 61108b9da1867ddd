"""Moves work between a matmul's segment and another one, after segmentation.

The segmenter makes an epilogue of all the elementwise work that can be one, and of no reduction.
Whether that is best depends on what the later kernel would still have to read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from compiler.ir.graph import Fusion, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import is_joined
from compiler.ir.sizes import typical
from compiler.passes.regroup import keeping, reads_old_values, recut, without_unread_outputs
from compiler.passes.segments import FusionRules, Segment, cut_out

_NOT_BUILT = "this is no matmul's epilogue, because the matmul's kernel is not built"
_SLOWER = "this is no matmul's epilogue, because it takes less time in this kernel"
_LEAST_GAIN = 0.5  # microseconds, within which the estimates cannot tell two plans apart

# New segments for a matmul's and for another one, by their numbers. One with no outputs is dropped.
_Move = dict[int, Segment]


def weigh_epilogues(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules
) -> list[Segment]:
    """Gives a matmul work from another kernel, or takes its epilogue away, where that gains."""
    segments = list(segments)
    for place in (n for n, each in enumerate(segments) if each.has_matmul):
        if segments[place].fusion.updates():
            continue
        for moves in (_lifts, _sinks_into_a_reader, _takes_side_work):
            for move in moves(segments, place, rules):
                after = [move.get(n, each) for n, each in enumerate(segments)]
                read = {v for each in after for v in each.inputs}
                wanted = {*read, *fusion.outputs, *map(viewed, fusion.outputs)}
                after[place] = keeping(after[place], wanted) or after[place]
                times = [_microseconds([own[n] for n in move], rules) for own in (after, segments)]
                if times[0] + _LEAST_GAIN < times[1]:
                    segments = after
                    break
    return [each for each in segments if each.outputs]


def _microseconds(segments: Sequence[Segment], rules: FusionRules) -> float:
    return sum(rules.microseconds(each.fusion) for each in segments if each.outputs)


def _lifts(segments: Sequence[Segment], place: int, rules: FusionRules) -> Iterator[_Move]:
    """Yields each way to give a matmul the reductions of a segment that reads its results."""
    host, late = segments[place], set[Value]()
    for number, reader in enumerate(segments[place + 1 :], place + 1):
        is_reader = not {*host.outputs}.isdisjoint(reader.inputs) and not reader.has_matmul
        if is_reader and (moved := _ready_after(host, reader, late)):
            stored = {*host.inputs, *reader.inputs} - {*host.outputs}
            joined = cut_out([*host.outputs, *moved], stored.__contains__)
            left = [each for each in reader.outputs if each not in moved]
            rest = cut_out(left, {*reader.inputs, *moved}.__contains__)
            fits = rules.why_no_matmul_kernel(joined.fusion) is None
            if fits and (not left or rules.fits(rest.fusion)):
                yield {place: recut(host, joined), number: recut(reader, rest)}
        late.update(reader.outputs)


def _ready_after(host: Segment, reader: Segment, late: set[Value]) -> list[Tensor]:
    """A reader's reductions of a host's results, with the outputs that could go along with them.

    Those need nothing `late`. They follow no reduction, or else are no larger than its result.
    """
    late, derived = set(late), set[Value](host.outputs)
    sizes: dict[Value, int] = {}  # for what follows reductions: the elements of their results
    for op in operations_for(reader.outputs, {*reader.inputs}.__contains__):
        if op.is_opaque or op.kind.is_update or not late.isdisjoint(op.inputs):
            late.update(op.outputs)
        elif not derived.isdisjoint(op.inputs):
            derived.add(result := as_tensor(op.outputs[0]))
            before = [sizes[each] for each in op.inputs if each in sizes]
            if op.is_reduction and before and typical(result.size) != max(before):
                late.add(result)
            elif op.is_reduction or before:
                sizes[result] = max(before, default=typical(result.size))
    ready = derived - late
    if not any(each in ready for each in sizes):
        return []
    moved = [
        t for t in reader.outputs if t in ready and typical(t.size) <= sizes.get(t, typical(t.size))
    ]
    left = [each for each in reader.outputs if each not in moved]

    def is_given(value: Value) -> bool:
        return (
            value in reader.inputs
            or value in moved
            or (value in ready and as_tensor(value).is_reduction)
        )

    read = dict.fromkeys(each for op in operations_for(left, is_given) for each in op.inputs)
    return moved + [
        as_tensor(v)
        for v in read
        if v in ready and is_given(v) and v not in (*moved, *reader.inputs)
    ]


def _takes_side_work(
    segments: Sequence[Segment], place: int, rules: FusionRules
) -> Iterator[_Move]:
    """Yields each way to give an epilogue elementwise work that reads only what it reads anyway.

    A gate's gradient reads both halves, and so can store their product for the weight's gradient.
    """
    host, found = segments[place], _epilogue_of(segments[place])
    if not (found and _lie_in_rows(host.outputs)):
        return
    read = {*cut_out(found[1], {found[0], *host.inputs}.__contains__).inputs}
    for number, side in enumerate(segments):
        first, last = sorted((number, place))
        if number == place or not side.inputs or not read.issuperset(side.inputs):
            continue
        made = {each for earlier in segments[first:last] for each in earlier.outputs}
        is_plain = all(op.is_elementwise or op.may_view for op in side.fusion.operations())
        if is_plain and _lie_in_rows(side.outputs) and made.isdisjoint(segments[last].inputs):
            joined = cut_out([*side.outputs, *host.outputs], {*host.inputs}.__contains__)
            if not joined.fusion.updates() and rules.why_no_matmul_kernel(joined.fusion) is None:
                yield {first: recut(host, joined), last: cut_out([], bool)}


def _lie_in_rows(outputs: Sequence[Tensor]) -> bool:
    return all(each.is_reduction or each.strides[-1:] == (1,) for each in outputs)


def _sinks_into_a_reader(
    segments: Sequence[Segment], place: int, rules: FusionRules
) -> Iterator[_Move]:
    """Yields the move of an epilogue into a kernel that reduces its results, if there is one."""
    if any(op.is_cut or op.is_reduction for op in segments[place].fusion.operations()):
        return
    for bare, number, joined in _sinks(segments, place, rules):
        reader = segments[number]
        reduces = any(op.is_reduction for op in reader.fusion.operations())
        if reduces and not {*segments[place].outputs}.isdisjoint(reader.inputs):
            yield {place: bare, number: replace(joined, fallback=_SLOWER)}


def sink_epilogues(
    fusion: Fusion, segments: Sequence[Segment], rules: FusionRules, waits: Callable[[int], bool]
) -> list[Segment]:
    """Moves a matmul's epilogue into a later kernel that reads the same data, if one accepts it.

    This applies where `waits(number)` says that the array library does a segment's matmul until its
    kernel is built. There the epilogue would be a launch of its own. Segments keep their numbers.
    """
    segments = list(segments)
    for place, segment in enumerate(segments):
        if _epilogue_of(segment) and waits(place):
            for bare, number, joined in _sinks(segments, place, rules):
                segments[place] = replace(bare, once_built=segment.fusion)
                segments[number] = replace(joined, fallback=_NOT_BUILT)
                break
    return without_unread_outputs(fusion, segments)


def _sinks(
    segments: Sequence[Segment], place: int, rules: FusionRules
) -> Iterator[tuple[Segment, int, Segment]]:
    """Yields a matmul alone, and each later segment that can take its epilogue, with its number."""
    segment = segments[place]
    if not (found := _epilogue_of(segment)):
        return
    matmul, moved = found
    epilogue = cut_out(moved, {matmul, *segment.inputs}.__contains__)
    for host in _hosts(epilogue, segments, place + 1):
        stored = {*epilogue.inputs, *segments[host].inputs} - {*moved}
        joined = cut_out([*moved, *segments[host].outputs], stored.__contains__)
        if not reads_old_values(joined, segments[place:host]) and rules.fits(joined.fusion):
            yield cut_out([matmul], {*segment.inputs}.__contains__), host, joined


def _epilogue_of(segment: Segment) -> tuple[Tensor, list[Tensor]] | None:
    """A segment's matmul and its other outputs in the whole graph, if those could be moved away.

    The pieces of a matmul that is joined along N cannot, since the library stores each directly.
    """
    operations = operations_for(segment.outputs, {*segment.inputs}.__contains__)
    matmul = next((op for op in operations if op.is_matmul), None)
    if (
        matmul is None
        or segment.fusion.updates()
        or is_joined(matmul.tensor_inputs[1]) > is_joined(matmul.tensor_inputs[0])
    ):
        return None
    moved = [each for each in segment.outputs if each is not matmul.output]
    return (as_tensor(matmul.output), moved) if moved else None


def _hosts(work: Segment, segments: Sequence[Segment], start: int) -> Iterator[int]:
    """The numbers of the segments that share data with `work`, up to the first that reads it."""
    data = {each for each in (*work.inputs, *work.outputs) if isinstance(each, Tensor)}
    for place in range(start, len(segments)):
        later = segments[place]
        if (
            data & {*later.inputs}
            and later.outputs
            and not later.has_matmul
            and not later.outputs[0].is_view
        ):
            yield place
        if {*work.outputs} & {*later.inputs}:
            return
