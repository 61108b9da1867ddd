"""Puts a model's matmuls into the regions whose work may fuse with them.

This only brings ops together. The passes over each region's fusion then decide what does fuse.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import Category
from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.model import base, elements, family, is_primitive, written
from compiler.ir.ops.imported import Family
from compiler.passes.model.region import Group
from compiler.passes.prologues import MOST_NORMED

_NEAR = 8  # stages by which work may move
_MOST_MATMULS = 8  # in a region, so that equal layers still give equal regions
_GROWTH = 1.5  # in bytes, from the sources of an operand that is worth a prologue
_ELEMENTWISE = (Family.POINTWISE, Family.MOVEMENT)
_MOST_HELD = 2**27  # bytes of operands that a matmul may keep alive by running later
_LARGEST_SIBLING = 2**25  # elements, beyond which a matmul fills the GPU as well by itself


@dataclass(frozen=True)
class Dependences:
    readers: Mapping[Value, Sequence[Operation]]
    returned: set[Value]
    before: Callable[[Operation], Iterable[Operation]]  # the operations that one must follow
    after: Callable[[Operation], Iterable[Operation]]  # and those that must follow it


def gather_matmuls(groups: Sequence[Group], dependences: Dependences) -> list[Group]:
    """Merges groups, among which each boundary has one of its own, and returns those left."""
    merger = _Merger(groups, dependences)
    work = [
        list(each.operations)
        for each in sorted(groups, key=lambda group: group.position)
        if not each.is_boundary or family(each.operations[-1]) is Family.STORE
    ]
    for own in reversed(work):
        merger.take_makers(own)
    merger.join_siblings()
    for own in work:
        merger.take_readers_of_scaled(own)
        merger.take_readers_of_enlarged(own)
    return [each for each in groups if each.operations]


def _is_matmul(op: Operation | None) -> bool:
    return op is not None and family(op) is Family.MATMUL


def _is_small_norm(op: Operation) -> bool:
    return family(op) is Family.NORMALIZATION and elements(op.inputs[0]) <= MOST_NORMED


def _bytes(value: Value) -> int:
    return elements(value) * value.dtype.itemsize if isinstance(value, Tensor) else 0


def _is_coded(value: Value) -> bool:
    """Whether a value may hold packed weights, or positions."""
    return _bytes(value) > 0 and (value.dtype.is_float8 or value.dtype.category is Category.INTEGER)


def _sources(result: Value, work: set[Operation]) -> set[Value]:
    """What some work reads from memory for a result, before any op that is not elementwise."""
    found, pending = set[Value](), [result]
    for value in pending:
        if (op := value.definition) and op in work and family(op) in _ELEMENTWISE:
            pending += (each for each in map(base, op.inputs) if each not in pending)
        else:
            found.add(value)
    return found


class _Merger:
    def __init__(self, groups: Sequence[Group], dependences: Dependences) -> None:
        self.graph, self.group_of = dependences, {op: g for g in groups for op in g.operations}

    def take_makers(self, work: Sequence[Operation]) -> None:
        """Gives some work the matmuls that it reads, for it may be their epilogue or their sum."""
        makers = dict.fromkeys(base(each).definition for op in work for each in op.inputs)
        free = [op for op in makers if op and _is_matmul(op) and self.group_of[op].is_boundary]
        for matmul in sorted(free, key=lambda op: -self.group_of[op].stage):
            self._merge(self.group_of[matmul], self.group_of[work[0]], may_hoist=False)

    def join_siblings(self) -> None:
        """Merges the groups of matmuls that share an operand, which one launch may then serve."""
        last: dict[tuple[Value, int], Operation] = {}
        matmuls = (
            op for op in self.group_of if _is_matmul(op) and not is_primitive(op, "convolution")
        )
        for op in sorted(matmuls, key=lambda each: self.group_of[each].stage):
            for side in (0, 1):
                key, other = (base(op.inputs[side]), side), op.inputs[1 - side]
                if max(elements(other), elements(op.output)) <= _LARGEST_SIBLING:
                    if key in last:
                        self._merge(self.group_of[last[key]], self.group_of[op])
                    last[key] = op

    def take_readers_of_scaled(self, work: Sequence[Operation]) -> None:
        """Gives a lone multiplication or a norm its readers, if those are all matmuls.

        They may take a scale after their sums, or a small norm as their prologue.
        """
        is_scaling = (
            len(work) == 1 and is_primitive(work[0], "mul") and len(work[0].tensor_inputs) == 1
        )
        has_scale = is_scaling or any(is_primitive(op, "rsqrt") for op in work)
        if not (has_scale or any(map(_is_small_norm, work))):
            return
        for result in (
            each for op in work for each in op.outputs if each not in self.graph.returned
        ):
            readers = self.graph.readers.get(result, ())
            for reader in readers if all(map(_is_matmul, readers)) else ():
                if has_scale or result.dtype.is_float16:
                    self._merge(self.group_of[work[0]], self.group_of[reader])

    def take_readers_of_enlarged(self, work: Sequence[Operation]) -> None:
        """Gives some work the matmuls that alone read a result which is larger than its sources.

        Their loads may then unpack the weights, or gather the tokens.
        """
        own = set(work)
        for result in (t for op in work for t in op.outputs if t not in self.graph.returned):
            readers = self.graph.readers.get(result, ())
            sources = _sources(result, own) if readers and all(map(_is_matmul, readers)) else ()
            size = sum(map(_bytes, sources))
            if any(map(_is_coded, sources)) and _GROWTH * size <= _bytes(result):
                for reader in readers:
                    self._merge(self.group_of[work[0]], self.group_of[reader])

    def _merge(self, a: Group, b: Group, may_hoist: bool = True) -> None:
        """Runs the earlier group with the later one, or else the reverse, if either is allowed."""
        first, second = sorted((a, b), key=lambda each: each.position)
        both = {*a.operations, *b.operations}
        if (
            a is b
            or second.stage - first.stage > _NEAR
            or sum(map(_is_matmul, both)) > _MOST_MATMULS
            or any(each.definition in both for op in both for each in written(op))  # only inputs
        ):
            return

        def positions(
            group: Group, others: Callable[[Operation], Iterable[Operation]]
        ) -> list[int]:
            found = (each for op in group.operations for each in others(op) if each not in both)
            return [self.group_of[each].position for each in found if each in self.group_of]

        is_cheap = second.position - first.position < 2 or self._held(first) <= _MOST_HELD
        if is_cheap and all(each > second.position for each in positions(first, self.graph.after)):
            self._move(first, second)
        elif may_hoist and all(
            each < first.position for each in positions(second, self.graph.before)
        ):
            self._move(second, first)

    def _held(self, group: Group) -> int:
        """The bytes by which a group's operands, less the model's inputs, outweigh its results."""
        made = {each for op in group.operations for each in op.outputs}
        operands = (each for each in group.bases if each.definition and each not in made)
        return sum(_bytes(each) for each in operands if each not in self.graph.returned) - sum(
            map(_bytes, made)
        )

    def _move(self, group: Group, into: Group) -> None:
        self.group_of.update(dict.fromkeys(group.operations, into))
        into.operations += group.operations
        group.operations = []
