"""Common subexpression elimination: work that a program repeats is done only once.

It runs twice. Before segmentation it merges only what would cost a launch or a stored tensor.
Repeats within one kernel are merged later, in each segment, because a segment is known to the
tuner by its ops as the user wrote them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import stored_operands
from compiler.ir.ops.record import Pointwise
from compiler.ir.replay import extract


def merge_repeated_launches(fusion: Fusion) -> Fusion:
    """Merges equal matmuls and extern ops, and equal operands of those, in place."""
    operations = fusion.operations()
    opaque = {op for op in operations if op.is_opaque}
    stored = {viewed(operand).definition for op in opaque for operand in stored_operands(op)}
    worth = (opaque | stored) - _recomputed_scores(operations)
    return _merged(fusion, worth.__contains__) if opaque else fusion


def _recomputed_scores(operations: Sequence[Operation]) -> set[Operation]:
    """The matmuls that attention's backward pass repeats on purpose, so that none is stored."""

    def is_end(value: Value) -> bool:
        return (op := value.definition) is None or op.is_opaque or op.is_collective

    shares = [op.output for op in operations if op.name == "probability"]
    sources = (each.definition for op in operations_for(shares, is_end) for each in op.inputs)
    return {op for op in sources if op and op.is_matmul}


def merge_repeated_arithmetic(segment: Fusion) -> Fusion:
    """A copy of a segment with equal arithmetic merged, or the segment itself if it has none."""

    def is_arithmetic(op: Operation) -> bool:
        return isinstance(op.kind, Pointwise) or op.is_collective or op.is_window or op.is_gather

    if not _repeats(segment, is_arithmetic):
        return segment
    return _merged(extract(segment.inputs, segment.outputs), is_arithmetic)


def _merged(fusion: Fusion, is_worth_merging: Callable[[Operation], bool]) -> Fusion:
    repeats = _repeats(fusion, is_worth_merging)
    for op in fusion.operations() if repeats else ():
        op.inputs = tuple(repeats.get(value, value) for value in op.inputs)
    return fusion


def _repeats(fusion: Fusion, is_worth_merging: Callable[[Operation], bool]) -> dict[Value, Value]:
    """Maps each redundant value to the equal one that replaces it."""
    # Each output keeps memory of its own, so it stays, and so does what it is a view of.
    views = operations_for(fusion.outputs, lambda v: not (isinstance(v, Tensor) and v.is_view))
    returned = {*views, *(viewed(output).definition for output in fusion.outputs)}
    repeats: dict[Value, Value] = {}
    for equals in _equal_operations(fusion):
        shareable = (op for op in equals if is_worth_merging(op) or not op.is_opaque)
        first = next((op for op in equals if op in returned), next(shareable, equals[0]))
        for op in equals:
            if op is not first and op not in returned and is_worth_merging(op):
                repeats.update(zip(op.outputs, first.outputs, strict=True))
    return repeats


def _equal_operations(fusion: Fusion) -> list[list[Operation]]:
    """The groups of two or more operations that compute the same values, by value numbering."""
    numbers: dict[Value, Hashable] = {}
    equals: dict[Hashable, list[Operation]] = {}

    def number(value: Value) -> Hashable:
        if isinstance(value, Scalar) and value.constant is not None:
            return value.dtype, repr(value.constant)  # which tells 0.0 from -0.0
        return numbers.get(value, value)

    for op in fusion.operations():
        if op.kind.is_update or op.is_cut:  # each of these has an effect of its own
            continue
        results = [(v.dtype, v.order if isinstance(v, Tensor) else None) for v in op.outputs]
        key = (op.kind, op.dims, op.amounts, op.flags, *results, *map(number, op.inputs))
        equals.setdefault(key, []).append(op)
        numbers.update(zip(op.outputs, equals[key][0].outputs, strict=True))
    return [each for each in equals.values() if len(each) > 1]
