"""Follows the direction in which each tensor's sources are contiguous, which is its grain.

A kernel that walks a tensor along its grain reads whole cache lines. If it walks across, it must
transpose tiles in shared memory, or else fetch a sector for each element. All sizes here are
typical ones, since this only decides speed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from compiler.ir.access import fed_places
from compiler.ir.graph import Allocation, Operation, Tensor, Value, as_tensor
from compiler.ir.sizes import typical

_SHORTEST_RUN = 8  # a warp that walks a shorter one soon goes on along the next axis
_MINOR = 8  # a source has no say if another has so many times its bytes
_WEIGHT = 64  # a source is a weight if its reader has so many times its elements
_NEAR = 256  # elements; a block's threads read all of a plane so small at once, in any order
_WIDEST_STRIDE = 4  # up to this, a warp's accesses still share their sectors


class Grain(NamedTuple):
    """A direction in a tensor. A `step` over 1 is left by a reshape that merged it with others."""

    axis: int
    step: int = 1


class Crossing(NamedTuple):
    """A read of a source in a direction that it does not lie along."""

    reader: Operation
    place: int  # among that op's operands
    source: Tensor
    grain: Grain


def is_weight(source: Tensor, reads: int) -> bool:
    """Whether so many reads take each of a source's elements many times."""
    return _WEIGHT * typical(source.size) <= reads


def stored_grain(tensor: Tensor) -> Grain | None:
    """The direction in which a tensor is contiguous where it is stored."""
    moving = tensor.layout.moving_axes
    return Grain(tensor.axes.index(moving[-1])) if moving else None


def crosses(tensor: Tensor, grain: Grain | None, widest: int = _WIDEST_STRIDE) -> bool:
    """Whether walking a stored tensor in a direction goes far, in strides of over `widest`."""
    if grain is None or grain == stored_grain(tensor):
        return False
    stride = abs(typical(tensor.strides[grain.axis])) * grain.step
    span = stride * typical(tensor.shape[grain.axis]) // grain.step
    return stride > widest and not _is_short(tensor, grain) and (span > _NEAR or widest == 1)


def _is_short(tensor: Tensor, grain: Grain) -> bool:
    return typical(tensor.shape[grain.axis]) < _SHORTEST_RUN * grain.step


def order_along(tensor: Tensor, axis: int) -> tuple[int, ...]:
    """An order in memory with this axis innermost: row-major, or else near the tensor's own."""
    if math.prod(tensor.shape[axis + 1 :]) == 1:
        return tuple(range(tensor.rank))
    return *(n for n in map(tensor.axes.index, tensor.layout.axes) if n != axis), axis


def lay_along(tensor: Tensor, axis: int) -> None:
    """Gives a tensor memory of its own, in which this axis is innermost."""
    tensor.order, tensor.is_view = order_along(tensor, axis), False
    tensor.allocation = Allocation.dense([tensor.axes[n] for n in tensor.order])


class Grains:
    """The grain of each tensor in a graph, which is that of the most bytes among its sources.

    A source is an input, an opaque op's result, or one of the tensors that are `stored`.
    """

    def __init__(self, operations: Iterable[Operation], stored: Collection[Value]) -> None:
        self._stored = stored
        self._sources: dict[Value, Mapping[Tensor, Grain]] = {}
        for op in (each for each in operations if not each.is_opaque):
            if isinstance(op.outputs[0], Tensor):
                self._sources[op.outputs[0]] = self._through(op)

    def is_source(self, tensor: Tensor) -> bool:
        return tensor not in self._sources or tensor in self._stored

    def computed(self, tensor: Tensor) -> Grain | None:
        """The direction in which to compute a tensor, whatever it is stored with."""
        return _heaviest(self._sources.get(tensor, {}))

    def read(self, tensor: Tensor) -> Grain | None:
        """The direction in which to read a tensor, or else to compute it."""
        return _heaviest(self._as_operand(tensor))

    def crossings(
        self, tensor: Tensor, grain: Grain, walked: dict[Tensor, Grain], reads: int = 0
    ) -> Iterator[Crossing]:
        """The reads that go across their sources, where a tensor is computed in a direction.

        What is `walked` is not gone through again. A tensor on the way counts as a source if it was
        walked in another direction, or is less to copy than what it comes from.
        Weights count wherever they cannot be loaded as vectors, if there are so many `reads`.
        """
        pending = [] if tensor in walked else [tensor]
        walked.setdefault(tensor, grain)
        while pending:
            op = (tensor := pending.pop()).definition
            assert op is not None
            for place, operand in enumerate(op.inputs):
                own = isinstance(operand, Tensor) and in_operand(op, place, walked[tensor])
                if not own or not isinstance(operand, Tensor) or _is_sampled(operand, op):
                    continue
                if self.is_source(operand):
                    if crosses(operand, own, 1 if is_weight(operand, reads) else _WIDEST_STRIDE):
                        yield Crossing(op, place, operand, own)
                elif walked.get(operand, own) != own or self._is_less_to_turn(operand, own):
                    if not _is_short(operand, own) and not self._is_spread(operand):
                        yield Crossing(op, place, operand, own)
                elif operand not in walked and not operand.is_collective:
                    walked[operand] = own
                    pending.append(operand)

    def _is_spread(self, tensor: Tensor) -> bool:
        """Whether a tensor repeats its sources' elements, as a broadcast or a window's terms do."""
        return typical(tensor.size) > 2 * sum(typical(each.size) for each in self._sources[tensor])

    def _is_less_to_turn(self, tensor: Tensor, grain: Grain) -> bool:
        """Whether a tensor joins sources that lie another way, and has fewer bytes than they."""
        others = [
            source.distinct_bytes
            for source, own in self._sources[tensor].items()
            if own != grain and not _is_short(tensor, own) and not _is_short(tensor, grain)
        ]
        return len(others) > 1 and typical(tensor.size) * tensor.dtype.itemsize < sum(others)

    def _as_operand(self, tensor: Tensor) -> Mapping[Tensor, Grain]:
        if self.is_source(tensor):
            return {tensor: own} if (own := stored_grain(tensor)) else {}
        return self._sources[tensor]

    def _through(self, op: Operation) -> Mapping[Tensor, Grain]:
        found: dict[Tensor, Grain] = {}
        for place, operand in enumerate(op.inputs[:1] if op.kind.is_update else op.inputs):
            if isinstance(operand, Tensor) and (sources := self._as_operand(operand)):
                moved = {own: in_result(op, place, own) for own in set(sources.values())}
                found |= {t: grain for t, own in sources.items() if (grain := moved[own])}
        if op.is_collective and (lead := _heaviest(found)):  # which is stored along that
            return {as_tensor(op.outputs[0]): lead}
        most = max((each.distinct_bytes for each in found), default=0)
        return {t: own for t, own in found.items() if _MINOR * t.distinct_bytes >= most}


def _is_sampled(operand: Tensor, op: Operation) -> bool:
    """Whether an op reads only a small part of an operand, as a loss does of its logits."""
    return op.is_movement and typical(operand.size) > _MINOR * typical(as_tensor(op.output).size)


def _heaviest(sources: Mapping[Tensor, Grain]) -> Grain | None:
    votes: Counter[Grain] = Counter()
    for source, grain in sources.items():
        votes[grain] += source.distinct_bytes
    return max(votes, key=votes.__getitem__, default=None)


def in_result(op: Operation, place: int, grain: Grain) -> Grain | None:
    """The direction in an op's result that a direction in one operand becomes, if any does."""
    operand, result = as_tensor(op.inputs[place]), as_tensor(op.outputs[0])
    if op.name == "reshape":
        return _reshaped(grain, operand, result)
    if op.is_reduction or op.is_window:
        is_kept = place == 0 and grain.axis not in op.dims and not op.is_ragged
        return (
            Grain(grain.axis - sum(n < grain.axis for n in op.dims), grain.step)
            if is_kept
            else None
        )
    if op.is_collective:
        return grain if op.is_scan else None
    axis = fed_places(op, place)[grain.axis]
    if axis is None and result.rank >= operand.rank and not op.is_gather:  # as a slice or a cat
        axis = grain.axis
    return None if axis is None or result.shape[axis] == 1 else Grain(axis, grain.step)


def in_operand(op: Operation, place: int, grain: Grain) -> Grain | None:
    """The direction in one of an op's operands that becomes this one in its result, if any does."""
    operand = as_tensor(op.inputs[place])
    if op.name == "reshape":
        return _reshaped(grain, as_tensor(op.output), operand)
    own = (Grain(axis, grain.step) for axis, size in enumerate(operand.shape) if size != 1)
    return next((each for each in own if in_result(op, place, each) == grain), None)


def _reshaped(grain: Grain, old: Tensor, new: Tensor) -> Grain | None:
    """The same direction, in another shape of the same elements."""
    step = grain.step * math.prod(map(typical, old.shape[grain.axis + 1 :]))
    for axis, size in reversed(list(enumerate(map(typical, new.shape)))):
        if step < size:
            return Grain(axis, step)
        if not size or step % size:
            break
        step //= size
    return None
