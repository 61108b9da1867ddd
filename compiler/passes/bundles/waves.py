"""Cuts a fusion into waves of independent parts, if it has many parts that are alike.

The tensors that ops connect make a family, such as a parameter with its gradient and its moments.
Tensors of one element connect nothing. If one passes from a family to another, as a gradient's norm
does when all are clipped, its reader is in a later wave.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.passes.segments import copy_old_values

MANY = 8  # parts that are alike. Fewer are quick to plan, and the segmenter joins small ones.
_MIXED = "several families"


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a fusion's ops, with the stored tensors and run-time scalars that they read."""

    operations: list[Operation]
    inputs: list[Value]
    outputs: list[Tensor]


def find_waves(fusion: Fusion) -> list[list[Part]]:
    """The waves in order, or none if the fusion is best planned whole.

    All of a wave's work that has few equals is one part.
    """
    if len(fusion.inputs) < MANY or fusion.seed:
        return []
    copy_old_values(fusion)
    places, waves, has_many = _Places(fusion), list[list[Part]](), False
    needed: dict[int, dict[Hashable, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def need(values: Iterable[Value]) -> None:
        for each in (v for v in values if isinstance(v, Tensor) and v.definition):
            needed[places.waves[each]][places.owners[each] or _MIXED].append(each)

    need(map(viewed, fusion.outputs))
    for wave in range(max(needed, default=-1), -1, -1):
        parts = [places.part(outputs, wave) for outputs in needed[wave].values()]
        outlines = {part: tuple(op.kind for op in part.operations) for part in parts}
        counts = Counter(own for part, own in outlines.items() if not _calls_library(part))
        alike = [part for part in parts if counts[outlines[part]] >= MANY]
        rest = [each for part in parts if counts[outlines[part]] < MANY for each in part.outputs]
        waves.insert(0, alike + ([places.part(rest, wave)] if rest else []))
        need(each for part in waves[0] for each in part.inputs)
        has_many |= bool(alike)
    if views := [each for each in dict.fromkeys(fusion.outputs) if each.is_view]:
        waves.append([_part(views, lambda tensor: not tensor.is_view)])
    return list(filter(None, waves)) if has_many else []


def _calls_library(part: Part) -> bool:
    return any(op.is_matmul or op.is_extern for op in part.operations)


def _part(outputs: Sequence[Tensor], is_stored: Callable[[Tensor], bool]) -> Part:
    def is_input(value: Value) -> bool:
        if isinstance(value, Scalar):
            return value.constant is None
        return value.definition is None or is_stored(value)

    operations = operations_for(outputs, is_input)
    read = dict.fromkeys(value for op in operations for value in op.inputs)
    return Part(operations, list(filter(is_input, read)), list(dict.fromkeys(outputs)))


def _is_single(tensor: Tensor) -> bool:
    return tensor.size == 1 and viewed(tensor).size == 1


class _Places:
    """Gives each computed tensor its wave and its owner, which together name its part.

    The owner is its family, or for a tensor of one element, the one family that it comes from. A
    tensor that comes from none, such as Adam's bias correction, is computed wherever it is read.
    """

    def __init__(self, fusion: Fusion) -> None:
        operations = [op for op in fusion.operations() if isinstance(op.outputs[0], Tensor)]
        self.waves: dict[Value, int] = {}
        self.owners: dict[Value, Hashable] = {}
        self._singles, families = set(filter(_is_single, fusion.tensors())), _Families()
        made: set[Value] = set()  # from numbers alone
        for op in operations:
            if not op.is_collective and not op.is_opaque and made.issuperset(op.tensor_inputs):
                made.update(op.outputs)
        apart = made | self._singles
        members = {
            op: [each for each in (*op.tensor_inputs, *op.outputs) if each not in apart]
            for op in operations
        }
        for each in members.values():
            families.unite(each)
        for op in operations:
            self._place(op, families.root(members[op][0]) if members[op] else None)
        self._delay(fusion.updates())

    def _place(self, op: Operation, family: Hashable) -> None:
        read = [each for each in op.inputs if self.owners.get(each)]
        owners = {self.owners[each] for each in read}
        owner = family or (_MIXED if len(owners) > 1 else next(iter(owners), None))
        wave = max((self.waves[v] + (self.owners[v] is not owner) for v in read), default=0)
        for result in op.outputs:
            self.waves[result], self.owners[result] = wave, owner

    def _delay(self, updates: dict[Tensor, Tensor]) -> None:
        """Moves each update behind all that may read its input's old value.

        For an input of one element, that is any part. So those come last, and in one part if the
        new value of one comes from another.
        """
        lasts: dict[Hashable, int] = defaultdict(int)
        for tensor, wave in self.waves.items():
            lasts[self.owners[tensor]] = max(lasts[self.owners[tensor]], wave)
        singles = {update: target for update, target in updates.items() if target in self._singles}
        end, targets = max(lasts.values(), default=0) + 1, set(singles.values())
        for update in updates:
            self.waves[update] = end if update in singles else lasts[self.owners[update]]
        are_apart = all(
            len(targets.intersection(self.part([each], end).inputs)) == 1 for each in singles
        )
        self.owners.update((each, singles[each] if are_apart else _MIXED) for each in singles)

    def part(self, outputs: Sequence[Tensor], wave: int) -> Part:
        """The part that computes these tensors. It repeats earlier waves' elementwise work."""

        def is_stored(tensor: Tensor) -> bool:
            op = tensor.definition
            assert op is not None
            if self.waves[tensor] == wave or tensor.is_view or not self.owners[tensor]:
                return False
            return tensor in self._singles or not (op.is_elementwise or op.is_movement)

        return _part(outputs, is_stored)


class _Families:
    """Disjoint sets of tensors."""

    def __init__(self) -> None:
        self._parents: dict[Value, Value] = {}

    def root(self, tensor: Value) -> Value:
        while (parent := self._parents.get(tensor, tensor)) is not tensor:
            self._parents[tensor], tensor = self._parents.get(parent, parent), parent
        return tensor

    def unite(self, tensors: Sequence[Value]) -> None:
        for each in tensors[1:]:
            self._parents[self.root(each)] = self.root(tensors[0])
