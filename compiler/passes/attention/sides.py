"""Decides which biases are stored before an attention op, and lays those out for its kernels.

The op computes a bias or a mask for itself, from whatever that is made of. But it does so for each
member of the batch, and it loads quickly only rows of aligned vectors. So a bias is stored once if
it takes long to compute or to load, unless that would take memory that is quadratic in the length.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from compiler.ir.building import padded, sliced
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.sizes import known_divisor, round_up, typical

_LANES = 8  # adjacent columns that a thread loads at once
_MOST_INSTRUCTIONS = 24  # for each element, which are computed again
_GATHER_INSTRUCTIONS = 8
_SMALL = 2**24  # elements, which may be stored however little they are made from


def worth_storing(
    operations: Sequence[Operation], among: Collection[Value], scores: Tensor
) -> dict[Tensor, bool]:
    """The tensors to store, each with whether it is a matrix of scores that needs a layout."""
    before, found = dict[Value, set[Operation]](), dict[Tensor, bool]()
    values = dict.fromkeys(each for op in operations for each in (*op.inputs, op.output))
    for tensor in (each for each in values if isinstance(each, Tensor) and each in among):
        op = tensor.definition if tensor.definition in operations else None
        own = {op}.union(*(before.get(each, ()) for each in op.inputs)) if op else set()
        is_matrix = _is_like(tensor, scores)
        is_shared = 2 * typical(tensor.size) <= typical(scores.size)
        if sources := [each for each in _moved_from(tensor) if each in found]:
            # What is stored anyway may as well be stored in the order that it is read in.
            is_worth = is_matrix and not found[sources[0]] and tensor.size == sources[0].size
        else:
            is_costly = is_shared and _instructions(own) > _MOST_INSTRUCTIONS
            is_slow = is_matrix and _loads_slowly(tensor, own, is_shared)
            is_worth = (is_costly or is_slow) and _may_store(tensor, own)
        if is_worth:
            found[tensor] = is_matrix
        else:
            before[tensor] = own
    return found


def laid_out(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A copy whose rows are whole, aligned vectors, and the view of it that equals the matrix."""
    last, length = matrix.rank - 1, matrix.shape[-1]
    if known_divisor(length, _LANES) == _LANES:
        copy = apply_to_tensors("set", [matrix], matrix.dtype)
    else:
        copy = padded(matrix, last, 0, round_up(length, _LANES) - length, 0.0)
    copy.order = tuple(range(matrix.rank))
    return allocated(copy), allocated(sliced(copy, last, 0, length))


def _moved_from(tensor: Tensor) -> list[Tensor]:
    """The tensors of which this one is only a view, or a wider copy."""
    if (op := tensor.definition) is None:
        return []
    source = op.tensor_inputs[0] if op.may_view or op.name == "cast" else None
    is_kept = source is not None and (op.may_view or source.dtype.itemsize < tensor.dtype.itemsize)
    return [source, *_moved_from(source)] if source and is_kept else []


def _may_store(tensor: Tensor, operations: Collection[Operation]) -> bool:
    """A mask is never stored, since most tiles need none."""
    read = (t for op in operations for t in op.tensor_inputs if t.definition not in operations)
    is_linear = not operations or typical(tensor.size) <= max(
        [_SMALL, *(typical(t.size) for t in read)]
    )
    return is_linear and tensor.dtype is not DataType.Bool


def _is_like(tensor: Tensor, scores: Tensor) -> bool:
    """Whether a tensor's last two axes seem to be the scores' rows and columns."""
    sizes = zip(tensor.shape[-2:], scores.shape[-2:], strict=False)
    is_alike = tensor.rank > 1 and all(a == b and typical(a) > 1 for a, b in sizes)
    return is_alike and tensor.dtype.is_floating


def _loads_slowly(matrix: Tensor, operations: Collection[Operation], is_shared: bool) -> bool:
    """A copy that only aligns a matrix, or spares it a gather, pays only if that is read again."""
    if viewed(matrix).definition in operations:
        return is_shared and any(op.is_gather for op in operations)
    *outer, inner = matrix.strides
    steps = (each * matrix.dtype.itemsize for each in (*outer, matrix.shape[-1]))
    is_aligned = known_divisor(matrix.layout.alignment, *steps) == MAX_ALIGNMENT
    return 0 not in matrix.strides[-2:] and (inner != 1 or (is_shared and not is_aligned))


def _instructions(operations: Collection[Operation]) -> int:
    return sum(op.kind.instructions + _GATHER_INSTRUCTIONS * op.is_gather for op in operations)
