"""Cuts a concretized fusion into segments, each of which some scheduler accepts.

The materialized tensors are placed one at a time. Each joins the existing segment that shares the
most bytes with it, if the rules say that the two fit in one kernel and are no faster apart, and
else starts a new one. It never joins a segment before those that it reads, so the segments make no
cycle. Elementwise work joins the last matmul that it reads, as its epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from compiler.errors import ShapeError
from compiler.ir.graph import Tensor, Value, as_tensor
from compiler.ir.layout import copy_of
from compiler.ir.operations import viewed
from compiler.ir.shapes import format_shape
from compiler.ir.sizes import typical
from compiler.passes.materialize import Materialization, is_opaque
from compiler.passes.prologues import SLOWER
from compiler.passes.segments import FusionRules, Segment, cut_out
from compiler.passes.storage import MOST_SOURCES
from compiler.passes.transposes import WORTH_A_LAUNCH

MAX_STORED = 2**36  # elements, which one grid covers with any parameters
_MOST_ARGUMENTS = 2 * MOST_SOURCES
# A tensor tries this many of the first segments, of the last, and of those with its data.
_NEAREST = 3
_UNRELATED_RATIO = 16  # two parts of a kernel are unrelated if they share under one byte in so many
_LIGHT_BYTES, _LIGHT_READS = 2**20, 8  # up to these, unrelated parts still share a kernel


def segment(graph: Materialization, rules: FusionRules) -> list[Segment]:
    """The segments, each after those whose outputs it reads. Views that are outputs come last."""
    segments = _Segmenter(graph, rules).run()
    for output in (output for each in segments for output in each.outputs):
        if output.size > MAX_STORED:
            raise ShapeError(f"a result of size {format_shape(output.axes)} is over 2^36 elements")
    views = [output for output in dict.fromkeys(graph.fusion.outputs) if output.is_view]
    return segments + ([cut_out(views, lambda value: not value.is_view)] if views else [])


@dataclass(eq=False)
class _Group:
    """A segment in the making."""

    tensors: list[Tensor] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)
    is_elementwise: bool = True  # with no collective and no update, so that `pointwise` takes it

    @property
    def is_opaque(self) -> bool:
        return bool(self.tensors) and is_opaque(self.tensors[0])

    def has_room(self, tensors: Sequence[Tensor], reads: set[Value]) -> bool:
        return len(self.tensors) + len(tensors) + len(self.reads | reads) <= _MOST_ARGUMENTS


class _Segmenter:
    """Places the materialized tensors into groups, which become the segments."""

    def __init__(self, graph: Materialization, rules: FusionRules) -> None:
        self.graph, self.rules, self.groups = graph, rules, list[_Group]()
        self.reads, self.readers, self.updates = graph.reads, graph.readers, graph.fusion.updates()
        self.numbers = {tensor: n for n, tensor in enumerate(graph.tensors)}  # in the graph's order
        self.fallbacks: dict[int, str] = {}
        # Each of these maps a value to the number of a group:
        self.home: dict[Value, int] = {}  # the one that computes it
        self.floors: dict[Value, int] = {}  # the first that is worth joining
        self.last_read: dict[Value, int] = {}  # the last that reads it
        # A group is asked about again for each tensor that might join it.
        self._alone = functools.cache(lambda *tensors: self._cut(tensors, tensors).fusion)
        self._microseconds = functools.cache(rules.microseconds)

    def run(self) -> list[Segment]:
        tensors = [each for each in self.graph.tensors if each not in self.updates]
        # What nothing reads goes last, when it has the most segments to choose from.
        leaves = {
            t: None for t in tensors if not (t in self.readers or t.is_collective or is_opaque(t))
        }
        urgent, loose = self._in_placing_order([each for each in tensors if each not in leaves])
        for tensor in urgent:
            self._place_if_new(tensor)
        if urgent:
            loose = self._put_off([*loose, *leaves], leaves)
        for tensor in loose:
            self._place_if_new(tensor)
        for tensor in sorted(leaves, key=lambda leaf: -self._earliest([leaf])):
            self._place_if_new(tensor)
        self._place_updates()
        return self._segments()

    def _in_placing_order(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that some matmul, epilogue or extern op waits for, and the rest, by stage.

        The rest are placed later, when they have the most kernels to join. A tensor's stage is the
        number of cuts before it. Within a stage, matmuls come after all the other work, which may
        then share a kernel. The matmul with the most readers comes last, so that its one epilogue
        can do all of their work.
        """
        stages, urgent = dict[Value, int](), set[Value]()
        for tensor in tensors:
            after = (stages.get(each, 0) + (each in self.graph.cuts) for each in self.reads[tensor])
            stages[tensor] = max(after, default=0)
        for tensor in (t for t in self.graph.tensors if not (t.is_reduction or is_opaque(t))):
            reads = [each for each in self.reads[tensor] if each in stages]
            last = max((stages[each] for each in reads if is_opaque(each)), default=-1)
            urgent.update(each for each in reads if stages[each] <= last)  # for an epilogue
        for tensor in reversed(tensors):
            if is_opaque(tensor) or tensor in urgent:
                urgent.update([tensor, *self.reads[tensor]])

        def rank(tensor: Tensor) -> tuple[int, int]:
            return stages[tensor], len(self.readers.get(tensor, ())) if is_opaque(tensor) else -1

        ordered = sorted(tensors, key=rank)
        return [t for t in ordered if t in urgent], [t for t in ordered if t not in urgent]

    def _put_off(self, waiting: Sequence[Tensor], leaves: Collection[Tensor]) -> list[Tensor]:
        """Delays each tensor until its first reader, with which it may then share a kernel.

        Returns those that are not `leaves`, in placing order. A weight's gradient has no reader to
        wait for, so it goes last, and joins a segment that has its data.
        """
        for tensor in reversed(waiting):
            readers = (self.floors.get(each, 0) for each in self.readers.get(tensor, ()))
            self.floors[tensor] = max(self._earliest([tensor]), min(readers, default=0))

        def is_final(tensor: Tensor) -> bool:
            return all(
                r in leaves and typical(r.size) <= typical(tensor.size)
                for r in self.readers.get(tensor, ())
            )

        return sorted((tensor for tensor in waiting if tensor not in leaves), key=is_final)

    def _place_if_new(self, tensor: Tensor) -> None:
        assert tensor.definition is not None
        if tensor not in self.home and not self._joins_with_its_reader(tensor):
            self._place(list(map(as_tensor, tensor.definition.outputs)))

    def _joins_with_its_reader(self, tensor: Tensor) -> bool:
        """Tries to place a reduction of a kernel's row results in that kernel, and says if it did.

        It fits only together with a reader that broadcasts it back over the rows, as in GroupNorm's
        backward pass, so the two are placed at once.
        """
        place = max((self.home.get(value, -1) for value in self.reads[tensor]), default=-1)
        if place < 0 or not tensor.is_reduction:
            return False
        group, terms = self.groups[place], tensor.term_count
        if not any(each.is_reduction and each.size == terms for each in group.tensors):
            return False
        near = self.readers.get(tensor, [])
        far = [reader for each in near for reader in self.readers.get(each, ())]
        for reader in [each for each in (*near, *far) if typical(each.size) > typical(terms)][
            :_NEAREST
        ]:
            batch = self._with_unplaced_reads(reader)
            reads = {value for each in batch for value in self.reads[each]}
            is_apart = self.updates.keys() & batch or self.graph.cuts.intersection(batch[1:])
            if is_apart or self._earliest(batch) != place or not group.has_room(batch, reads):
                continue
            if self._fits([*group.tensors, *batch]):
                self._join(batch, reads, place, is_elementwise=False)
                return True
        return False

    def _with_unplaced_reads(self, tensor: Tensor) -> list[Tensor]:
        """A tensor and the unplaced ones that it depends on, up to about a kernel's limit."""
        found = [tensor]
        for each in found:
            waited = (v for v in self.reads[each] if v in self.numbers and v not in self.home)
            if len(found) <= _MOST_ARGUMENTS:
                found += sorted({*map(as_tensor, waited)} - {*found}, key=self.numbers.__getitem__)
        return found

    def _earliest(self, tensors: Sequence[Tensor]) -> int:
        """The first segment that some tensors may join, which may hold a matmul they read."""
        reads = [value for tensor in tensors for value in self.reads[tensor] if value in self.home]
        places = [self.home[v] + (v in self.graph.cuts and not is_opaque(v)) for v in reads]
        places += [self.last_read.get(self.updates[t], 0) for t in tensors if t in self.updates]
        return max([*places, *(self.floors.get(tensor, 0) for tensor in tensors)])

    def _place(self, tensors: Sequence[Tensor]) -> bool:
        """Adds tensors to an existing segment or a fresh one, and returns whether that worked.

        Only updates in place can fail to fit even in a segment of their own.
        """
        reads = {value for tensor in tensors for value in self.reads[tensor]}
        is_elementwise = not any(each.is_collective or each in self.updates for each in tensors)
        new = len(self.groups)
        allowed = range(new if is_opaque(tensors[0]) else self._earliest(tensors), new)
        refusal = None
        if allowed and self.groups[allowed[0]].is_opaque:
            if self._may_be_an_epilogue(tensors, reads, allowed[0]):
                matmul = self.groups[allowed[0]].tensors
                if (refusal := self._why_no_matmul_kernel([*matmul, *tensors])) is None:
                    self._join(tensors, reads, allowed[0], is_elementwise=False)
                    return True
                if self._why_no_matmul_kernel(matmul):  # then its own segment says why
                    refusal = None
            allowed = allowed[1:]

        for place in [*self._worth_trying(reads, allowed), new]:
            group = self.groups[place] if place < new else _Group()
            if group.is_opaque or not group.has_room(tensors, reads):
                continue
            stays_elementwise = is_elementwise and group.is_elementwise
            suits_any_data = stays_elementwise and tensors[0] not in self.graph.optional
            if place < new and not suits_any_data and self._is_unrelated(tensors, reads, place):
                continue
            always_fits = stays_elementwise or (place == new and tensors[0] not in self.updates)
            if (always_fits or self._fits([*group.tensors, *tensors])) and not (
                self._is_faster_apart(group.tensors, tensors, stays_elementwise)
            ):
                if refusal and is_elementwise:
                    self.fallbacks[place] = f"this is no matmul's epilogue, because {refusal}"
                self._join(tensors, reads, place, stays_elementwise)
                return True
        return False

    def _is_faster_apart(
        self, first: Sequence[Tensor], second: Sequence[Tensor], is_elementwise: bool
    ) -> bool:
        """Whether two kernels would take less time than one that computes all these tensors."""
        both = [*first, *second]
        is_plain = is_elementwise and self.graph.crossing.isdisjoint(both)
        walked = (typical(each.term_count if each.is_reduction else each.size) for each in both)
        if is_plain or not first or max(walked) < WORTH_A_LAUNCH:
            return False
        together, *apart = (self._microseconds(self._alone(*own)) for own in (both, first, second))
        return together > sum(apart)

    def _may_be_an_epilogue(self, tensors: Sequence[Tensor], reads: set[Value], place: int) -> bool:
        own = [value for value in reads if self.home.get(value) == place]
        # A value that is only worth keeping would be one more to store beside the matmul.
        is_extra = tensors[0] in self.graph.optional and all(len(self.readers[v]) > 1 for v in own)
        is_wanted = not is_extra and not tensors[0].is_reduction  # epilogues.py weighs a reduction
        return bool(own) and self.groups[place].has_room(tensors, reads) and is_wanted

    def _worth_trying(self, reads: set[Value], allowed: range) -> list[int]:
        """A few of the allowed segments, by most shared bytes. So few keep planning time linear."""
        related = (known.get(v, -1) for known in (self.home, self.last_read) for v in reads)
        latest = sorted({place for place in related if place in allowed})[-_NEAREST:]
        nearest = dict.fromkeys([*allowed[:_NEAREST], *allowed[-_NEAREST:], *latest])
        return sorted(nearest, key=lambda place: -self._shared_bytes(reads, place))

    def _join(
        self, tensors: Sequence[Tensor], reads: set[Value], place: int, is_elementwise: bool
    ) -> None:
        group = self.groups[place] if place < len(self.groups) else _Group()
        joined = _Group([*group.tensors, *tensors], group.reads | reads, is_elementwise)
        self.groups[place : place + 1] = [joined]
        self.home.update(dict.fromkeys(tensors, place))
        self.last_read.update({v: max(self.last_read.get(v, 0), place) for v in reads})

    def _shared_bytes(self, reads: Iterable[Value], place: int) -> int:
        group = self.groups[place]
        return _bytes(v for v in reads if v in group.reads or self.home.get(v) == place)

    def _is_unrelated(self, tensors: Sequence[Tensor], reads: set[Value], place: int) -> bool:
        """Whether tensors share too little data with a group to be worth joining it.

        Joining would save only a launch, and force one tiling on both that suits neither. That pays
        only if one of the two is small.
        """
        readers = (reader for tensor in tensors for reader in self.readers.get(tensor, ()))
        if any(self.home.get(value) == place for each in readers for value in self.reads[each]):
            return False
        group = self.groups[place]
        smaller = min(_bytes(reads), _bytes(group.reads))
        is_heavy = len(group.reads) > _LIGHT_READS and any(t.is_reduction for t in group.tensors)
        is_light = smaller <= _LIGHT_BYTES and not is_heavy
        return not is_light and _UNRELATED_RATIO * self._shared_bytes(reads, place) < smaller

    def _why_no_matmul_kernel(self, tensors: Sequence[Tensor]) -> str | None:
        return self.rules.why_no_matmul_kernel(self._alone(*tensors))

    def _fits(self, tensors: Sequence[Tensor]) -> bool:
        return self.rules.fits(self._alone(*tensors))

    def _place_updates(self) -> None:
        """Places the updates. One that would race with a read goes into a copy, written later."""
        deferred = []
        for batch in self._entangled_updates():
            if not self._place(batch):
                deferred += batch
                for update in batch:
                    for copy in self._copies_before(update):
                        self._place([copy])
        for update in deferred:
            self._place([update])
            self.fallbacks[self.home[update]] = (
                "an input is updated from a copy, because its old values are read elsewhere"
            )

    def _copies_before(self, update: Tensor) -> list[Tensor]:
        """Materializes the values that an update writes, and any positions that it writes to."""
        assert update.definition is not None
        copies = [copy_of(as_tensor(each)) for each in update.definition.read_inputs]
        update.definition.inputs = (copies[0], self.updates[update], *copies[1:])
        for copy in copies:
            self.graph.tensors[copy], self.numbers[copy] = None, len(self.numbers)
            self.graph.cuts.add(copy)
        self.graph.note_reads(*copies, update)
        self._alone.cache_clear()
        return copies

    def _entangled_updates(self) -> list[list[Tensor]]:
        """The updates, in batches of which none reads an input that another batch writes."""
        batches = {target: [update] for update, target in self.updates.items()}
        for update, target in self.updates.items():
            for other in (value for value in batches if value in self.reads[update]):
                if batches[other] is not batches[target]:
                    merged = batches[other] + batches[target]
                    batches.update((self.updates[each], merged) for each in merged)
        return list({batch[0]: batch for batch in batches.values()}.values())

    def _segments(self) -> list[Segment]:
        visible, refused = set(map(viewed, self.graph.fusion.outputs)), self.graph.prologues.refused
        segments = []
        for place, group in enumerate(self.groups):
            outputs = [t for t in group.tensors if t in visible or self.last_read.get(t, 0) > place]
            cut = self._cut(sorted(outputs, key=self.numbers.__getitem__), group.tensors)
            refusals = filter(None, map(refused.get, group.tensors))
            apart = next((f"this is no matmul's prologue, because {r}" for r in refusals), None)
            prologues = tuple(each for each in outputs if refused.get(each) == SLOWER)
            fallback = self.fallbacks.get(place, apart)
            segments.append(replace(cut, fallback=fallback, prologues=prologues))
        return segments

    def _cut(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Segment:
        return cut_out(outputs, self.graph.stored_besides(tensors))


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.distinct_bytes for value in values if isinstance(value, Tensor))
