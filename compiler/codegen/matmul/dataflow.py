"""Finds a segment's matmul, and what it is computed from."""

from __future__ import annotations

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.sizes import plain


def only_matmul(fusion: Fusion) -> tuple[Operation, Tensor]:
    """A segment's one matmul and its result.

    Raises `UnsupportedError` if the segment has work that can be no prologue or epilogue.
    """
    operations = fusion.operations()
    matmuls = [op for op in operations if op.is_matmul]
    if len(matmuls) != 1:
        count = "more than one" if matmuls else "no"
        raise UnsupportedError(f"the segment has {count} matmul or linear")
    (matmul,), result = matmuls, matmuls[0].output
    assert isinstance(result, Tensor)
    if any(target in sources_of(matmul) for target in fusion.updates().values()):
        raise UnsupportedError("an operand is updated in place")
    if follows_a_reduction(*matmul.tensor_inputs):
        others = operations_for([*fusion.outputs, *matmul.tensor_inputs[2:]], {result}.__contains__)
        if any(op.is_reduction for op in others):
            raise UnsupportedError("both a prologue and the epilogue need a reduction")
    if not all(op is matmul or _suits_a_tile(op) for op in operations):
        raise UnsupportedError("the segment has a scan, a sort or a scatter")
    # A scatter's positions may have a small one, which finds repeats, and runs once for each row.
    written = [op.inputs[0] if op.is_scatter else t for t in fusion.outputs if (op := t.definition)]
    if any(op.is_window for op in operations_for(written)):
        raise UnsupportedError("the segment has a window")
    if any(output.is_view for output in fusion.outputs):
        raise UnsupportedError("an output is a view")
    return matmul, result


def follows_a_reduction(*tensors: Tensor) -> bool:
    return any(op.is_reduction for op in operations_for(tensors))


def _suits_a_tile(op: Operation) -> bool:
    """Whether an op is no collective, or else is a plain reduction or a write into a cache."""
    is_plain = op.is_reduction and not op.is_ragged
    return not op.is_opaque and (not op.is_collective or is_plain or op.kind.is_update)


def sources_of(matmul: Operation) -> set[Value]:
    """A matmul's operands, and every value that they are computed from."""
    before = operations_for(matmul.tensor_inputs)
    return {value for op in (*before, matmul) for value in op.inputs}


def paired_bias(fusion: Fusion, matmul: Operation) -> tuple[int, int] | None:
    """Locates a linear's bias, as an input's position and an offset in that input.

    Returns None if there is no bias, or if it cannot be loaded in aligned pairs.
    """
    for bias in matmul.tensor_inputs[2:]:
        is_even = bias.size % 2 == 0 and bias.layout.alignment % (2 * bias.dtype.itemsize) == 0
        if is_even and bias.strides == (1,) and viewed(bias).definition is None:
            return fusion.inputs.index(viewed(bias)), plain(bias.layout.offset)
    return None
