"""Turns each `generic` into other ops, and each sum of products into a matmul if it is one.

A generic is first spelled out as broadcasts, its body and a reduction. So one matcher, in
`contraction.py`, serves generics, einsums and broadcast-multiply-sums alike. Some short sums become
elementwise ops, and each scatter and sort gets the form that suits its sizes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from compiler.errors import ProgramError
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.replay import with_replacements
from compiler.passes.contraction import as_matmul
from compiler.passes.convolutions import in_its_own_layout
from compiler.passes.float8 import along_k, on_float8, wanted_exactly
from compiler.passes.gathered import with_gathers
from compiler.passes.scans import simplify_scan
from compiler.passes.scatters import lower_scatter, lower_update, scatters_in_place
from compiler.passes.selections import lower_argsort
from compiler.passes.short_sums import as_additions, short_sums
from compiler.passes.spell_out import spell_out
from compiler.passes.windows import as_reduction_if_large


def canonicalize(fusion: Fusion) -> Fusion:
    """The canonical form of a concretized fusion. This changes its argument, so do not reuse it."""
    operations = fusion.operations()
    uses = Counter([*fusion.outputs, *(value for op in operations for value in op.inputs)])
    # A sum that is only rounded is matched at its cast, so that the matmul does the rounding.
    rounded = {op.inputs[0] for op in operations if _rounds_a_sum(op) and uses[op.inputs[0]] == 1}
    short, in_place = short_sums(operations), scatters_in_place(operations, uses)
    exact = wanted_exactly(fusion, operations) if any(op.is_matmul for op in operations) else set()
    replaced = dict[Value, Tensor]()
    for op in operations:
        if replaced:
            op.inputs = tuple(replaced.get(value, value) for value in op.inputs)
        try:
            if isinstance(old := op.outputs[0], Tensor) and (
                new := _as_loaded(op, fusion.outputs, old in exact)
                or _replacement(op, old, rounded, short, in_place)
            ):
                replaced[old] = _in_order(new, old.order)
        except ProgramError as error:
            error.location = op.location
            raise
    return with_replacements(fusion, replaced)


def _as_loaded(op: Operation, outputs: Sequence[Tensor], is_exact: bool) -> Tensor | None:
    """A matmul on its operands as its kernel would best load them, or None if it has those."""
    if not op.is_matmul:
        return None
    narrowed = None if is_exact else on_float8(op)
    matmul = (narrowed and narrowed.definition) or op
    return (with_gathers(matmul, outputs) if matmul.is_grouped else along_k(matmul)) or narrowed


def _in_order(new: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """A replacement with the order in memory that was asked of the tensor that it replaces."""
    op = new.definition
    if op and op.is_scatter:  # which stores in any order
        new.order = order
    elif order:
        operands = op.inputs if op and op.name == "stride_order" else [new]
        return apply_to_tensors("stride_order", operands, new.dtype, order)
    return new


def _rounds_a_sum(op: Operation) -> bool:
    """Whether an op casts a float32 sum to 16 bits."""
    source = op.inputs[0].definition if op.name == "cast" and op.output.dtype.is_float16 else None
    return source is not None and source.name == "sum" and source.output.dtype is DataType.Float


def _replacement(
    op: Operation,
    result: Tensor,
    rounded: set[Value],
    short: set[Value],
    in_place: Mapping[Tensor, Tensor],
) -> Tensor | None:
    """The tensor that replaces an op's result, or None if the op stays."""
    if op.generic is not None:
        return spell_out(op.generic, op.inputs)
    if op.name == "argsort":
        return lower_argsort(op)
    if op.is_scatter and result not in in_place.values():
        return lower_scatter(op)
    if result in in_place:
        return lower_update(op, in_place[result])
    if op.is_convolution:
        return in_its_own_layout(op)
    if op.is_window:
        return as_reduction_if_large(op)
    if op.is_scan or op.name == "flip":
        return simplify_scan(op)
    total = op.inputs[0] if op.name == "cast" and op.inputs[0] in rounded else result
    if result in rounded or total.definition is None or total.definition.name != "sum":
        return None
    matmul = as_matmul(total.definition.tensor_inputs[0], total.definition.dims, result.dtype)
    if matmul is None and total in short:
        return cast_tensor(as_additions(total.definition), result.dtype)
    if matmul is None or (matmul.definition and matmul.definition.is_matmul):
        return matmul
    return apply_to_tensors("contiguous", [matmul], matmul.dtype)  # row-major, as the sum would be
