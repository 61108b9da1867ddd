"""Finds the values that are subtracted before an `exp` only so that it cannot overflow.

In `exp(x - m) / sum(exp(x - m))` or `log(sum(exp(x - m))) + m`, no output depends on m. So m's
gradient is 0, though the rules would take a sum to find that, and another to find the maximum
again. This proves it, by following what each later value does when a constant is added to each m.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor

_KEEPING = ("cast", "set", "segment_set", "contiguous", "expand")
_MOVING = ("broadcast", "squeeze", "permute", "select")
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}  # of each operand's change in the result's
_POWERS = {"mul": (1, 1), "truediv": (1, -1), "div": (1, -1), "reciprocal": (-1,)}


@dataclass(frozen=True)
class _Change:
    """A value becomes itself plus `times * c`, or with `is_factor` itself times exp of that."""

    times: int
    is_factor: bool
    axes: frozenset[tuple[int, int]]  # each axis of c, with the value's own, counted from the end


def cancelling_shifts(fusion: Fusion, tracked: Set[Value]) -> set[Value]:
    operations = fusion.operations()
    powers = (op.inputs[0].definition for op in operations if op.name == "exp")
    shifts = {_source(op.inputs[1]) for op in powers if op and op.name == "sub"}
    return {
        each for each in shifts & tracked if _cancels(as_tensor(each), operations, fusion.outputs)
    }


def _source(value: Value) -> Value:
    while (op := value.definition) and op.name in ("broadcast", "squeeze", *_KEEPING):
        value = op.inputs[0]
    return value


def _cancels(shift: Tensor, operations: Sequence[Operation], outputs: Sequence[Tensor]) -> bool:
    axes = frozenset((n, n - shift.rank) for n, size in enumerate(shift.shape) if size != 1)
    changes: dict[Value, _Change] = {shift: _Change(1, False, axes)}
    for op in operations:
        operands = [changes.get(each) for each in op.inputs]
        if any(operands):
            if (change := _after(op, operands)) is None:
                return False
            changes.update({op.output: change} if change.times else {})
    return changes.keys().isdisjoint(outputs)


def _after(op: Operation, operands: Sequence[_Change | None]) -> _Change | None:
    """How an op's result changes, or None if that is in neither of the two ways."""
    first, *others = filter(None, operands)
    if any((each.is_factor, each.axes) != (first.is_factor, first.axes) for each in others):
        return None
    times = [each.times if each else 0 for each in operands]
    if signs := (_POWERS if first.is_factor else _SIGNS).get(op.name):
        return replace(first, times=sum(a * b for a, b in zip(signs, times, strict=True)))
    if op.name == ("log" if first.is_factor else "exp"):
        return replace(first, is_factor=not first.is_factor)
    if first.is_factor and op.name in _SIGNS:
        return first if len(set(times)) == 1 else None
    if op.name in _KEEPING:
        return first if op.output.dtype.is_inexact else None
    if op.name in _MOVING or op.is_gather or (op.name == "sum" and first.is_factor):
        return _moved(op, first)
    return None


def _moved(op: Operation, change: _Change) -> _Change | None:
    """The change after an op that keeps each of c's axes, though maybe in another place."""
    operand, result = op.tensor_inputs[0], as_tensor(op.output)
    if op.kind.axis_map:
        places = op.kind.axis_map(op, 0)
    else:
        kept = iter(range(result.rank))
        places = [None if axis in op.dims else next(kept) for axis in range(operand.rank)]
    found = [(own, places[axis], operand.shape[axis]) for own, axis in change.axes]
    axes = {
        (own, n - result.rank)
        for own, n, size in found
        if n is not None and result.shape[n] == size
    }
    return replace(change, axes=frozenset(axes)) if len(axes) == len(found) else None
