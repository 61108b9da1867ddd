"""Cuts a concretized fusion into segments, each of which some scheduler accepts.

Every product and every sum ends a segment. Between them, the elementwise results that must reach
memory are grouped by shape, and whatever else those need is computed again in each group.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from compiler.errors import ScheduleError
from compiler.ir.graph import Allocation, Fusion, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import PRODUCTS, VIEWS, viewed
from compiler.ir.replay import extract


@dataclass(frozen=True)
class Segment:
    fusion: Fusion  # a copy, which stands alone
    inputs: list[Value]  # the same values in the whole graph
    outputs: list[Tensor]


def segment(fusion: Fusion) -> list[Segment]:
    """The segments, each after those whose outputs it reads."""
    available: set[Value] = set(fusion.inputs)
    segments = []
    for group in _groups(fusion):
        segments.append(_cut(group, available))
        # Views cost nothing to make again, and a product reads its layout through them.
        available.update(tensor for tensor in group if viewed(tensor) is tensor)
    return segments


def single_segment(fusion: Fusion) -> list[Segment]:
    """The whole fusion as one segment, for a manual schedule."""
    for operation in fusion.operations():
        if operation.name in PRODUCTS:
            raise ScheduleError(f"a manual schedule cannot hold a {operation.name}: use execute")
    outputs = [output for output in dict.fromkeys(fusion.outputs) if output.definition]
    for output in outputs:
        output.allocation = Allocation.dense(output.layout.axes)  # even a view is written out
    return [_cut(outputs, set(fusion.inputs))] if outputs else []


def _groups(fusion: Fusion) -> list[list[Tensor]]:
    operations = fusion.operations()
    in_memory = {*fusion.outputs, *map(viewed, fusion.outputs)}
    for operation in operations:
        if operation.name in PRODUCTS:
            in_memory.update(map(viewed, operation.tensor_inputs))

    # A tensor's level counts the products and sums before it. Within a level they come first,
    # then the elementwise groups, then the views.
    levels: dict[Tensor, int] = {}
    groups: dict[tuple[int, int, object], list[Tensor]] = {}
    for operation in operations:
        tensor = operation.output
        if not isinstance(tensor, Tensor):
            continue
        ends_segment = operation.name in PRODUCTS or tensor.is_reduction
        level = max(levels.get(operand, 0) for operand in operation.tensor_inputs) + ends_segment
        levels[tensor] = level
        if ends_segment:
            groups[level, 0, tensor] = [tensor]
        elif tensor in in_memory and operation.name in VIEWS:
            groups[level, 2, tensor] = [tensor]
        elif tensor in in_memory:
            groups.setdefault((level, 1, tensor.shape), []).append(tensor)
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def _cut(outputs: Sequence[Tensor], available: Container[Value]) -> Segment:
    def is_input(value: Value) -> bool:
        return value.constant is None if isinstance(value, Scalar) else value in available

    read = (value for op in operations_for(outputs, is_input) for value in op.inputs)
    inputs = list(dict.fromkeys(value for value in read if is_input(value)))
    return Segment(extract(inputs, outputs), inputs, list(outputs))
