"""Chooses a normalization's persistent tensors: its inputs, or values computed from them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.ir.graph import Tensor, Value, as_tensor

_LONG = 12  # instructions for each element; so many are never recomputed in a later pass


def choose_persistent(rows: Rows, all_inputs: bool) -> tuple[Tensor, ...]:
    """The tensors to keep on chip between the passes over a row.

    Of those that several passes need, it keeps either the earliest, which are loaded, or the
    latest, which save recomputation. `all_inputs` adds the streamed inputs that only one pass
    reads, so that they are loaded early.
    """
    operations, passes = rows.fusion.operations(), _passes_needing(rows)
    later = rows.readers_of([*rows.row_reductions, *rows.column_reductions])
    early = [tensor for tensor in rows.fusion.tensors() if tensor in passes and tensor not in later]
    sources = [tensor for tensor in early if _is_source(tensor, rows)]
    streamed = set[Value](sources)
    for op in operations:
        if op.name == "philox" or streamed.intersection(op.read_inputs):
            streamed.add(op.output)
    shared = {
        tensor: None
        for tensor, needing in passes.items()
        if len(needing) > 1 and tensor in streamed and tensor not in later
    }
    last = [v for op in operations if op.output not in shared for v in op.read_inputs]
    last += rows.full_outputs
    latest = dict.fromkeys(_narrowest(t) for t in last if isinstance(t, Tensor) and t in shared)
    earliest = [tensor for tensor in sources if tensor in shared]
    work = sum(op.kind.instructions for op in operations if op.output in shared)
    # Repeating a few instructions in each pass costs more than keeping one float32.
    room = math.inf if work >= _LONG else max(persistent_bytes(earliest), 4 * (work >= 2))
    persistent = latest if persistent_bytes(latest) <= room else earliest
    return (*persistent, *(tensor for tensor in sources if all_inputs and tensor not in shared))


def costly_between_passes(rows: Rows) -> list[Tensor]:
    """The tensors that follow a reduction, and that later passes would take long to recompute.

    An example is the activation between two normalizations.
    """
    passes, later = _passes_needing(rows), rows.readers_of(rows.row_reductions)
    shared = {t for t, own in passes.items() if len(own) > 1 and t in later and t.size == rows.size}
    last = {
        operand
        for op in rows.operations
        for operand in op.tensor_inputs
        if operand in shared and passes.get(as_tensor(op.output)) != passes[operand]
    }
    work, found = dict[Value, int](), []
    for op in (each for each in rows.operations if each.output in shared):
        own = op.kind.instructions + max((work.get(each, 0) for each in op.inputs), default=0)
        if op.output in last and own >= _LONG:
            found.append(as_tensor(op.output))
        else:
            work[op.output] = own
    return found


def weights(rows: Rows) -> tuple[Tensor, ...]:
    """The inputs that the passes read but that are not streamed, such as a LayerNorm's scale.

    They are too small for persistence to save traffic. Only `preload` keeps them, to hide latency.
    """
    needed = _passes_needing(rows)
    inputs = (each for each in rows.fusion.inputs if isinstance(each, Tensor))
    return tuple(each for each in inputs if each in needed and not rows.is_streamed(each))


def persistent_bytes(tensors: Iterable[Tensor]) -> int:
    """The bytes that these tensors take for each element of a row."""
    return sum(tensor.dtype.itemsize for tensor in tensors)


def _passes_needing(rows: Rows) -> dict[Tensor, set[int]]:
    """For each tensor, the numbers of the passes that use it, counted from 1."""
    last = [*rows.full_outputs, *rows.column_reductions]
    needing = {tensor: {rows.passes} for tensor in last}
    for op in reversed(rows.fusion.operations()):
        result = op.output
        assert isinstance(result, Tensor)
        own = {rows.levels[result]} if result in rows.row_reductions else needing.get(result)
        for operand in op.read_inputs if own and not op.is_gather else ():
            if isinstance(operand, Tensor) and not operand.is_reduction and operand.size:
                needing.setdefault(operand, set()).update(own or ())
    return needing


def _is_source(tensor: Tensor, rows: Rows) -> bool:
    """Whether a tensor is streamed from memory: a large input, or a full-size gather."""
    if tensor.definition is None:
        return rows.is_streamed(tensor)
    return tensor.definition.is_gather and tensor.size == rows.size


def _narrowest(tensor: Tensor) -> Tensor:
    """The tensor before any widening casts and views, which is no larger to keep."""
    while (op := tensor.definition) is not None and op.tensor_inputs:
        operand = op.tensor_inputs[0]
        is_widening = op.name == "cast" and operand.dtype.itemsize <= tensor.dtype.itemsize
        if not (is_widening or (op.may_view and operand.size == tensor.size)):
            break
        tensor = operand
    return tensor
