"""Splits an output that is a concatenation, or a sum of pads, into one output for each part.

Otherwise each element would compute every part under a mask, and keep only one. The gradient of a
fused QKV or gate-and-up matmul is such an output. Each part is written into its slice of the
original output's memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from compiler.ir.access import fed_places, reshape_groups
from compiler.ir.graph import (
    MAX_ALIGNMENT,
    Fusion,
    Operation,
    Tensor,
    Value,
    as_tensor,
    operations_for,
)
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.record import Pointwise
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.replay import extract, same_layout
from compiler.ir.sizes import equal, is_symbolic, typical
from compiler.ir.symbols import Dynamic, symbols_of

WORTH_SPLITTING = 2**18  # elements
FEW_PARTS, _MOST_PARTS = 4, 64
_UNEVEN = 16  # among few parts, none may be under 1/16 of the whole, as a border is
_LEAST_BYTES = 32  # the shortest run of memory that a part may have
_DEEPEST = 100  # the most ops between a pad or cat and the output, which bounds the recursion
_JOINS = ("pad", "cat")
_PASSING = (
    *_JOINS,
    "permute",
    "stride_order",
    "contiguous",
    "broadcast",
    "squeeze",
)


@dataclass(frozen=True)
class Parts:
    """A segment whose outputs have been split, and the memory that each part is written to."""

    fusion: Fusion  # with the same inputs, and parts in place of some outputs
    places: tuple[Tensor, ...]  # for each of its outputs, an original one or a view of that


def split_outputs(fusion: Fusion) -> Parts | None:
    """The segment with parts for outputs, or None if no output is worth splitting."""
    operations = fusion.operations()
    if fusion.updates() or not any(map(_hides_work, operations)):
        return None
    cutter = _Cutter(operations)
    pairs = [pair for output in fusion.outputs for pair in cutter.parts_of(output)]
    if len(pairs) == len(fusion.outputs):
        return None
    values, places = zip(*pairs, strict=True)
    return Parts(extract(fusion.inputs, values), places)


def _hides_work(op: Operation) -> bool:
    """Whether an op is a large pad or cat with real arithmetic before it, or with many parts.

    A few parts that are only moved cost nothing where they are masked out.
    """
    if (
        op.name not in _JOINS
        or not isinstance(op.output, Tensor)
        or typical(op.output.size) < WORTH_SPLITTING
    ):
        return False
    if len(op.tensor_inputs) > FEW_PARTS:
        return True
    before = (each for each in operations_for(op.inputs) if isinstance(each.kind, Pointwise))
    return any(len(each.tensor_inputs) > 1 or each.kind.instructions > 1 for each in before)


class _Cutter:
    """Tracks the seams where a pad's or a cat's parts meet, and computes the parts between them."""

    def __init__(self, operations: list[Operation]) -> None:
        self._seams: dict[tuple[Value, int], set[int]] = {}  # on each axis, where parts meet
        self._part = functools.cache(self._make_part)
        depths: dict[Value, int] = {}
        for op in operations:
            depth = max((depths[each] + 1 for each in op.inputs if each in depths), default=0)
            if isinstance(result := op.output, Tensor) and depth < _DEEPEST:
                for axis, size in enumerate(result.shape):
                    found = self._seams_of(op, axis) if _is_fixed(op, axis) else ()
                    if seams := {at for at in found if 0 < at < size}:
                        self._seams[result, axis], depths[result] = seams, depth

    def parts_of(self, output: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The value of each of an output's parts, and the memory that it goes to."""
        value, memory = output, output
        while not (axes := [n for n in range(value.rank) if self._suits(value, memory, n)]):
            op = value.definition
            if op is None or op.name != "reshape":  # a reshape may hide the axis with the seams
                return [(output, output)]
            (value,) = op.tensor_inputs
            sizes = [axis.known_size for axis in value.axes]
            memory = allocated(apply_to_tensors("reshape", [memory], output.dtype, (), sizes))
            if not memory.is_view:
                return [(output, output)]
        pairs = []
        for start, end in self._ranges(value, axes[0]):
            place = allocated(_sliced(memory, axes[0], start, end))
            part = apply_to_tensors("set", [self._part(value, axes[0], start, end)], output.dtype)
            part.allocation = replace(same_layout(place, part), offset=0)
            pairs.append((part, place))
        return pairs

    def _ranges(self, tensor: Tensor, axis: int) -> list[tuple[int, int]]:
        seams = sorted(self._seams.get((tensor, axis), ()))
        return list(itertools.pairwise([0, *seams, tensor.shape[axis]]))

    def _suits(self, value: Tensor, memory: Tensor, axis: int) -> bool:
        """Whether an axis has parts that are even, aligned and large enough to be split."""
        if (value, axis) not in self._seams:
            return False
        lengths = [end - start for start, end in self._ranges(value, axis)]
        step = memory.strides[axis] * memory.dtype.itemsize
        is_even = (_MOST_PARTS if len(lengths) > FEW_PARTS else _UNEVEN) * min(lengths) >= sum(
            lengths
        )
        is_aligned = not any(length * step % MAX_ALIGNMENT for length in lengths)
        is_large = (
            typical(value.size) >= WORTH_SPLITTING and min(lengths) * typical(step) >= _LEAST_BYTES
        )
        return is_even and is_aligned and is_large

    def _seams_of(self, op: Operation, axis: int) -> Iterator[int]:
        for place, (own, start, scale) in _sources(op, axis).items():
            operand = as_tensor(op.inputs[place])
            for seam in (0, *self._seams.get((operand, own), ()), operand.shape[own]):
                if (at := start + seam * scale).denominator == 1:
                    yield int(at)

    def _make_part(self, tensor: Tensor, axis: int, start: int, end: int) -> Tensor:
        """A slice of a tensor, computed where possible from slices of only the operands in it."""
        op, shape = tensor.definition, [each.known_size for each in tensor.axes]
        if op is None or (tensor, axis) not in self._seams:
            return _sliced(tensor, axis, start, end)
        shape[axis] = Dynamic(end - start)
        operands, amounts, parts = list(op.inputs), list(op.amounts), []
        for place, (own, first, scale) in _sources(op, axis).items():
            operand = as_tensor(op.inputs[place])
            low, high = (start - first) / scale, (end - first) / scale
            if high <= 0 or low >= operand.shape[own]:
                continue
            if low.denominator > 1 or high.denominator > 1 or low < 0 or high > operand.shape[own]:
                return _sliced(tensor, axis, start, end)
            operands[place] = part = self._part(operand, own, int(low), int(high))
            parts.append(part)
        if op.name == "cat" and op.dims == (axis,):
            return parts[0]
        if op.name == "pad" and not parts:
            return apply_to_tensors("full", op.inputs[1:], tensor.dtype, (), shape)
        if op.name == "pad":
            amounts[2 * axis : 2 * axis + 2] = 0, 0
        amounts = list(shape) if op.name == "reshape" else amounts
        result = apply_to_tensors(op.name, operands, tensor.dtype, op.dims, amounts)
        assert result.definition is not None
        result.definition.flags = op.flags
        return result


def _is_fixed(op: Operation, axis: int) -> bool:
    """Whether the seams along an axis of an op's result would lie alike in every call."""
    sizes = [as_tensor(op.output).shape[axis]]
    if op.name in _JOINS:
        sizes += (each.shape[axis] for each in op.tensor_inputs if each.rank)
        sizes += op.numbers[2 * axis : 2 * axis + 2]
    return not symbols_of(*sizes)


def _sources(op: Operation, axis: int) -> dict[int, tuple[int, int, Fraction]]:
    """For each operand that runs along an axis of the result: its axis, its start and its step."""
    result, found, start = as_tensor(op.output), {}, 0
    for place, operand in enumerate(op.inputs):
        if not isinstance(operand, Tensor) or not operand.rank:
            continue
        if op.name == "reshape" and result.size:
            for old, new in reshape_groups(operand.axes, result.axes):
                own = next((n for n in range(operand.rank)[old] if operand.shape[n] > 1), None)
                leads = (
                    axis in range(result.rank)[new]
                    and math.prod(result.shape[new.start : axis]) == 1
                )
                if (
                    leads
                    and own is not None
                    and result.shape[axis] > 1
                    and not is_symbolic(operand.shape[own])
                ):
                    found[place] = own, 0, Fraction(result.shape[axis], operand.shape[own])
        elif op.name in _JOINS:
            start = int(op.numbers[2 * axis]) if op.name == "pad" else start
            found[place] = axis, start, Fraction(1)
            if op.dims == (axis,):
                start += operand.shape[axis]
        elif op.is_elementwise or op.name in _PASSING:
            for own, fed in enumerate(fed_places(op, place)):
                if fed == axis and equal(operand.shape[own], result.shape[axis]):
                    found[place] = own, 0, Fraction(1)
    return found


def _sliced(tensor: Tensor, axis: int, start: int, end: int) -> Tensor:
    if (start, end) == (0, tensor.shape[axis]):
        return tensor
    bounds = [0, TO_THE_END, 1] * tensor.rank
    bounds[3 * axis : 3 * axis + 2] = start and Dynamic(start), Dynamic(end)
    return apply_to_tensors("slice", [tensor], tensor.dtype, (), bounds)
