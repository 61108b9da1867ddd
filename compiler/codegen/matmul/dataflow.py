"""Finds a segment's matmul, and what it is computed from."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import viewed
from compiler.ir.ops.scaled import has_block_scales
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


@dataclass(frozen=True)
class Term:
    """A scale or a bias in memory, which a kernel may apply straight to its accumulators."""

    operator: str  # in C++
    axis: int | None  # of the result's last two, which it goes along
    place: int  # among the segment's inputs
    offset: int


def terms_of_sums(fusion: Fusion, matmul: Operation) -> tuple[Term, ...] | None:
    """What a matmul does to its sums before it rounds them, in order.

    Returns None unless each term is one number, or one for each row or each aligned pair of
    columns.
    """
    scales = [] if has_block_scales(matmul) else matmul.scales
    terms, sizes = list[Term](), as_tensor(matmul.output).shape[-2:]
    for axis, tensor in (*enumerate(scales), *((1, each) for each in matmul.biases)):
        is_lone, lanes = tensor.size == 1 and tensor in scales, 1 + axis
        is_aligned = not (
            tensor.size % lanes or tensor.layout.alignment % (lanes * tensor.dtype.itemsize)
        )
        is_line = tensor.size == sizes[axis] and tensor.strides[axis - 2] == 1 and is_aligned
        if not (is_lone or is_line) or viewed(tensor).definition is not None:
            return None
        start = fusion.inputs.index(viewed(tensor)), plain(tensor.layout.offset)
        terms.append(Term("*" if tensor in scales else "+", None if is_lone else axis, *start))
    return tuple(terms)
