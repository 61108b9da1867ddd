"""Cuts a concretized fusion into segments, each of which some scheduler accepts.

Each of the tensors in `anchors.py` joins the existing segment that shares the most bytes with it,
if a scheduler takes the two together, and else starts a new one. An anchor never joins a segment
before those that it reads, so the segments make no cycle. Elementwise work joins the last matmul
that it reads, as its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from compiler.errors import ScheduleError
from compiler.heuristics.choose import by_rule
from compiler.heuristics.problem import HOST, Problem, Target
from compiler.heuristics.registry import accepting
from compiler.heuristics.schedulers.matmul import front as matmul
from compiler.ir.delegated import DELEGATED
from compiler.ir.graph import Fusion, Tensor, Value, as_tensor
from compiler.ir.layout import copy_of, make_dense
from compiler.ir.matmuls import MATMULS
from compiler.ir.movement import LOOKUPS
from compiler.ir.operations import viewed
from compiler.ir.replay import extract
from compiler.passes.materialize import (
    Materialization,
    copy_old_values,
    inputs_of,
    is_matmul,
    settle_outputs,
)
from compiler.passes.storage import MOST_SOURCES

_MOST_ARGUMENTS = 2 * MOST_SOURCES
_NEAREST = 3  # an anchor tries so many of its first segments, its last, and those with its data
_UNRELATED_RATIO = (
    16  # two parts of a kernel that share less than one byte in so many are unrelated
)
_LIGHT_BYTES, _LIGHT_READS = 2**20, 8  # within these, unrelated parts are worth one launch less


@dataclass(frozen=True)
class Segment:
    fusion: Fusion  # a copy, which stands alone
    inputs: list[Value]  # the same values in the whole graph
    outputs: list[Tensor]
    fallback: str | None = None  # why its work is not part of another segment's


def segment(
    fusion: Fusion,
    target: Target = HOST,
    may_overlap: bool = False,
    all_prologues: bool = False,
    bare: Collection[Value] = (),
    groups_rows: bool = True,
) -> list[Segment]:
    """The segments, each after those whose outputs it reads.

    If an input that is updated in place `may_overlap` another, all reads come before any update.
    With `all_prologues`, a matmul takes even those that are faster as kernels of their own.
    The matmuls in `bare` take no epilogue. Only with `groups_rows` may a pass sum its sums.
    """
    settle_outputs(fusion)
    segments = _Segmenter(fusion, target, all_prologues, bare, groups_rows).run(may_overlap)
    views = [output for output in dict.fromkeys(fusion.outputs) if output.is_view]
    return segments + ([_cut(views, lambda value: not value.is_view)] if views else [])


def single_segment(fusion: Fusion, keep_schedule: bool) -> list[Segment]:
    """The whole fusion as one segment, or as none if its outputs are inputs."""
    for operation in fusion.operations():
        if operation.generic:
            raise ScheduleError(f"only execute can schedule {operation.generic.name}")
        if keep_schedule and operation.name in DELEGATED:
            raise ScheduleError(
                "a manual schedule cannot hold a scan, sort or scatter: use execute"
            )
        if keep_schedule and operation.name in MATMULS:
            raise ScheduleError(f"a manual schedule cannot hold a {operation.name}: use execute")
    copy_old_values(fusion)
    outputs = [output for output in dict.fromkeys(fusion.outputs) if output.definition]
    for output in (output for output in outputs if output.is_view):
        make_dense(output)
    return [_cut(outputs, lambda value: value.definition is None, keep_schedule)] if outputs else []


@dataclass(eq=False)
class _Group:
    anchors: list[Tensor] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)
    is_elementwise: bool = True  # with no reduction and no update, so that `pointwise` takes it

    @property
    def has_matmul(self) -> bool:
        return bool(self.anchors) and is_matmul(self.anchors[0])


class _Segmenter(Materialization):
    def __init__(
        self,
        fusion: Fusion,
        target: Target,
        all_prologues: bool,
        bare: Collection[Value],
        groups_rows: bool,
    ) -> None:
        super().__init__(fusion, target, all_prologues)
        self.bare, self.groups_rows, self.groups = bare, groups_rows, list[_Group]()
        self.numbers = {anchor: n for n, anchor in enumerate(self.anchors)}  # in graph order
        self.fallbacks: dict[int, str] = {}
        self.floors: dict[Value, int] = {}  # the first segment worth joining
        self.home: dict[Value, int] = {}
        self.last_read: dict[Value, int] = {}

    def run(self, may_overlap: bool) -> list[Segment]:
        anchors = [anchor for anchor in self.anchors if anchor not in self.updates]
        # What nothing reads goes last, when it has the most segments to choose from.
        leaves = {
            a: None for a in anchors if not (a in self.readers or a.is_reduction or is_matmul(a))
        }
        urgent, loose = self.in_turn([anchor for anchor in anchors if anchor not in leaves])
        for anchor in urgent:
            self._place_in_turn(anchor)
        if urgent:
            loose = self._put_off([*loose, *leaves], leaves)
        for anchor in loose:
            self._place_in_turn(anchor)
        for anchor in sorted(leaves, key=lambda leaf: -self._earliest([leaf])):
            self._place_in_turn(anchor)
        self._place_updates(may_overlap)
        return self._segments()

    def _place_in_turn(self, anchor: Tensor) -> None:
        if anchor not in self.home and not self._joins_with_its_reader(anchor):
            self._place([anchor])

    def _joins_with_its_reader(self, anchor: Tensor) -> bool:
        """A reduction of a pass's results joins that pass only to go back over its rows."""
        place = max((self.home.get(value, -1) for value in self.reads[anchor]), default=-1)
        if place < 0 or not (self.groups_rows and anchor.is_reduction):
            return False
        group, terms = self.groups[place], anchor.term_count
        if not any(each.is_reduction and each.size == terms for each in group.anchors):
            return False
        near = self.readers.get(anchor, [])
        far = [reader for each in near for reader in self.readers.get(each, ())]
        for reader in [each for each in (*near, *far) if each.size > terms][:_NEAREST]:
            batch = self._with_unplaced_reads(reader)
            reads = {value for each in batch for value in self.reads[each]}
            is_apart = self.updates.keys() & batch or self.cuts.intersection(batch[1:])
            if is_apart or self._earliest(batch) != place or not _has_room(group, batch, reads):
                continue
            if self._fits([*group.anchors, *batch]):
                return self._join(batch, reads, place, is_elementwise=False)
        return False

    def _with_unplaced_reads(self, anchor: Tensor) -> list[Tensor]:
        """It, and the anchors that it still waits for, until they are too many for a kernel."""
        found = [anchor]
        for each in found:
            waited = (v for v in self.reads[each] if v in self.anchors and v not in self.home)
            if len(found) <= _MOST_ARGUMENTS:
                found += sorted({*map(as_tensor, waited)} - {*found}, key=self.numbers.__getitem__)
        return found

    def _join(
        self, anchors: Sequence[Tensor], reads: set[Value], place: int, is_elementwise: bool
    ) -> bool:
        group = self.groups[place] if place < len(self.groups) else _Group()
        joined = _Group([*group.anchors, *anchors], group.reads | reads, is_elementwise)
        self.groups[place : place + 1] = [joined]
        self.home.update(dict.fromkeys(anchors, place))
        self.last_read.update({v: max(self.last_read.get(v, 0), place) for v in reads})
        return True

    def _put_off(self, waiting: Sequence[Tensor], leaves: Collection[Tensor]) -> list[Tensor]:
        """Each waits for its first reader, with which it may then share a kernel.

        A weight's gradient has no reader to wait for, so it goes last, and follows its data.
        """
        for anchor in reversed(waiting):
            readers = (self.floors.get(each, 0) for each in self.readers.get(anchor, ()))
            self.floors[anchor] = max(self._earliest([anchor]), min(readers, default=0))

        def is_final(anchor: Tensor) -> bool:
            return all(r in leaves and r.size <= anchor.size for r in self.readers.get(anchor, ()))

        return sorted((anchor for anchor in waiting if anchor not in leaves), key=is_final)

    def _earliest(self, anchors: Sequence[Tensor]) -> int:
        """The first segment that they may join, which may be that of a matmul that they read."""
        reads = [value for anchor in anchors for value in self.reads[anchor] if value in self.home]
        places = [self.home[v] + (v in self.cuts and not is_matmul(v)) for v in reads]
        places += [self.last_read.get(self.updates[a], 0) for a in anchors if a in self.updates]
        return max([*places, *(self.floors.get(anchor, 0) for anchor in anchors)])

    def _place(self, anchors: Sequence[Tensor], is_alone: bool = False) -> bool:
        """Add anchors to a segment. Only updates in place can fail to fit even in a new one."""
        reads = {value for anchor in anchors for value in self.reads[anchor]}
        is_elementwise = not any(each.is_reduction or each in self.updates for each in anchors)
        new = len(self.groups)
        allowed = range(new if is_alone or is_matmul(anchors[0]) else self._earliest(anchors), new)

        refusal = None
        if allowed and (first := self.groups[allowed[0]]).has_matmul:
            own = [value for value in reads if self.home.get(value) == allowed[0]]
            # A value that is only worth keeping would be one more to store beside the matmul.
            is_extra = anchors[0] in self.optional and all(
                len(self.readers[each]) > 1 for each in own
            )
            if own and first.anchors[0] in self.bare:
                refusal = "the matmul's kernel is not built"
            elif own and _has_room(first, anchors, reads) and not is_extra:
                refusal = self._why_no_epilogue([*first.anchors, *anchors])
                if refusal is None:
                    return self._join(anchors, reads, allowed[0], is_elementwise=False)
                refusal = refusal if self._takes_epilogues(first) else None
            allowed = allowed[1:]
        related = (known.get(v, -1) for known in (self.home, self.last_read) for v in reads)
        latest = sorted({place for place in related if place in allowed})[-_NEAREST:]
        nearest = dict.fromkeys([*allowed[:_NEAREST], *allowed[-_NEAREST:], *latest])
        for place in [*sorted(nearest, key=lambda place: -self._shared_bytes(reads, place)), new]:
            group = self.groups[place] if place < new else _Group()
            if group.has_matmul or not _has_room(group, anchors, reads):
                continue
            is_sure = is_elementwise and group.is_elementwise
            may_ride = place == new or (is_sure and anchors[0] not in self.optional)
            if not may_ride and self._is_unrelated(anchors, reads, place):
                continue
            is_fresh = place == new and anchors[0] not in self.updates
            if is_sure or is_fresh or self._fits([*group.anchors, *anchors]):
                if refusal and is_elementwise:
                    self.fallbacks[place] = f"this is no matmul's epilogue, because {refusal}"
                return self._join(anchors, reads, place, is_sure)
        return False

    def _shared_bytes(self, reads: Iterable[Value], place: int) -> int:
        group = self.groups[place]
        return _bytes(v for v in reads if v in group.reads or self.home.get(v) == place)

    def _is_unrelated(self, anchors: Sequence[Tensor], reads: set[Value], place: int) -> bool:
        """Passes over unrelated data would share only a launch, and a tiling that suits neither."""
        readers = (reader for anchor in anchors for reader in self.readers.get(anchor, ()))
        if any(self.home.get(value) == place for each in readers for value in self.reads[each]):
            return False
        group = self.groups[place]
        smaller = min(_bytes(reads), _bytes(group.reads))
        is_heavy = len(group.reads) > _LIGHT_READS and any(a.is_reduction for a in group.anchors)
        is_light = smaller <= _LIGHT_BYTES and not is_heavy
        return not is_light and _UNRELATED_RATIO * self._shared_bytes(reads, place) < smaller

    def _takes_epilogues(self, group: _Group) -> bool:
        """If not, the matmul's own segment says why."""
        return len(group.anchors) > 1 or self._why_no_epilogue(group.anchors) is None

    def _why_no_epilogue(self, anchors: Sequence[Tensor]) -> str | None:
        return matmul.why_declined(Problem(self._cut(anchors, anchors).fusion, self.target))

    def _fits(self, anchors: Sequence[Tensor]) -> bool:
        fusion = self._cut(anchors, anchors).fusion
        if not accepting(Problem(fusion, HOST)):
            return False
        try:
            return not _moves_totals(fusion) or bool(by_rule(Problem(fusion, self.target)))
        except ScheduleError:
            return False

    def _place_updates(self, may_overlap: bool) -> None:
        """An update that would race with a read is computed into a copy, and written later."""
        deferred = []
        for batch in self._entangled_updates():
            if may_overlap or not self._place(batch):
                deferred += batch
                for update in batch:
                    definition = update.definition
                    assert definition is not None
                    copy = copy_of(definition.tensor_inputs[0])
                    definition.inputs = (copy, self.updates[update])
                    self.anchors[copy], self.numbers[copy] = None, len(self.numbers)
                    self.cuts.add(copy)
                    self.note_reads(copy, update)
                    self._place([copy])
        cause = "another input overlaps it" if may_overlap else "its old values are read elsewhere"
        for update in deferred:
            self._place([update], is_alone=may_overlap)
            self.fallbacks[self.home[update]] = f"an input is updated from a copy, because {cause}"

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
        visible = set(map(viewed, self.fusion.outputs))
        segments = []
        for place, group in enumerate(self.groups):
            outputs = [a for a in group.anchors if a in visible or self.last_read.get(a, 0) > place]
            cut = self._cut(sorted(outputs, key=self.numbers.__getitem__), group.anchors)
            refusals = filter(None, map(self.prologues.refused.get, group.anchors))
            apart = next((f"this is no matmul's prologue, because {r}" for r in refusals), None)
            segments.append(replace(cut, fallback=self.fallbacks.get(place, apart)))
        return segments

    def _cut(self, outputs: Sequence[Tensor], anchors: Sequence[Tensor]) -> Segment:
        return _cut(outputs, self.stored_besides(anchors))


def _has_room(group: _Group, anchors: Sequence[Tensor], reads: set[Value]) -> bool:
    return len(group.anchors) + len(anchors) + len(group.reads | reads) <= _MOST_ARGUMENTS


def _moves_totals(fusion: Fusion) -> bool:
    """Then whether a row's totals stay in their block may depend on the tiling, as after a flip."""
    after = {each for each in fusion.tensors() if each.is_reduction}
    for op in fusion.operations():
        if isinstance(op.output, Tensor) and after.intersection(op.inputs):
            if op.name in ("permute", "slice", "select", "pad", "cat", *LOOKUPS):
                return True
            after.add(op.output)
    return False


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.distinct_bytes for value in values if isinstance(value, Tensor))


def _cut(
    outputs: Sequence[Tensor], is_available: Callable[[Tensor], bool], keep_schedule: bool = False
) -> Segment:
    inputs = inputs_of(outputs, is_available)
    return Segment(extract(inputs, outputs, keep_schedule), inputs, list(outputs))
