"""Removes the work that a model repeats, and the work whose results nothing reads."""

from __future__ import annotations

from collections.abc import Hashable

from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value
from compiler.ir.model import Model, family, owner, strides_in_eager
from compiler.ir.ops.imported import Composite, Family, LibraryCall
from compiler.nested import map_leaves


def merge_repeats(model: Model) -> Model:
    """Merges equal operations, and drops copies that change nothing.

    Examples are a mask that each layer converts, and the copy that dropout is outside training. A
    tensor that the user gets, or that an operation writes to, keeps its own memory. Matmuls are not
    merged, since each may have an epilogue of its own.
    """
    changed, saved = model.changed(), set(map(owner, model.outputs))
    kept = {*changed, *map(owner, model.visible_outputs)}
    outside = {*kept, *model.arguments}  # which the user may change before the backward pass
    twins: dict[Value, Value] = {}
    first: dict[Hashable, Operation] = {}
    for op in model.take_body():
        op.inputs = tuple([twins.get(each, each) for each in op.inputs])
        is_steady = changed.isdisjoint(map(owner, op.inputs)) and kept.isdisjoint(op.outputs)
        if is_steady and family(op).is_pure and family(op) is not Family.MATMUL:
            if _changes_nothing(op) and not (op.output in saved and owner(op.inputs[0]) in outside):
                twins[op.output] = op.inputs[0]
                continue
            earlier = first.setdefault((op.kind, op.inputs, _placed(op.outputs[0])), op)
            if earlier is not op:
                twins.update(zip(op.outputs, earlier.outputs, strict=True))
                continue
        model.body.append(op)
    model.returns = map_leaves(model.returns, Value, lambda each: twins.get(each, each))
    return model


def drop_unused(model: Model) -> Model:
    """Drops each pure operation whose results nothing needs."""
    used, body = set(model.outputs), []
    for op in reversed(model.body):
        is_pure = op.kind.is_pure if isinstance(op.kind, LibraryCall) else family(op).is_pure
        if not is_pure or not used.isdisjoint(op.outputs):
            used.update(op.inputs)
            body.append(op)
    model.body = body[::-1]
    return model


def _changes_nothing(op: Operation) -> bool:
    """Whether an operation is a copy or a cast that gives its operand's own type and layout."""
    if not isinstance(op.kind, Composite) or op.kind.primitive not in ("set", "cast"):
        return False
    source = op.inputs[0]
    is_aligned = isinstance(source, Tensor) and source.layout.alignment == MAX_ALIGNMENT
    return is_aligned and _placed(source) == _placed(op.output)


def _placed(value: Value) -> Hashable:
    """A tensor's type, and its place in its storage as the array library would have it."""
    if not isinstance(value, Tensor):
        return None
    return value.dtype, value.shape, strides_in_eager(value), value.layout.offset
