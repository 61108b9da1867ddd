"""Turns each `generic` into other ops, and each sum of products into a matmul if it is one.

A generic is first spelled out as broadcasts, its body and a reduction. So one matcher, in
`contraction.py`, serves generics, einsums and broadcast-multiply-sums alike. Some short sums and
scatters become elementwise ops.
"""

from __future__ import annotations

from collections import Counter

from compiler.errors import ProgramError
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast_tensor, iota_along
from compiler.ir.replay import as_input, replay
from compiler.passes.contraction import as_matmul
from compiler.passes.short_sums import as_additions, short_sums
from compiler.passes.spell_out import spell_out


def canonicalize(fusion: Fusion) -> Fusion:
    """The canonical form of a concretized fusion. This changes its argument, so do not reuse it."""
    operations = fusion.operations()
    uses = Counter([*fusion.outputs, *(value for op in operations for value in op.inputs)])
    # A sum that is only rounded is matched at its cast, so that the matmul does the rounding.
    rounded = {op.inputs[0] for op in operations if _rounds_a_sum(op) and uses[op.inputs[0]] == 1}
    short = short_sums(operations)
    replaced: dict[Value, Tensor] = {}
    for op in operations:
        if replaced:
            op.inputs = tuple(replaced.get(value, value) for value in op.inputs)
        try:
            if isinstance(old := op.outputs[0], Tensor) and (
                new := _replacement(op, old, rounded, short)
            ):
                order = old.order
                replaced[old] = (
                    apply_to_tensors("stride_order", [new], new.dtype, order) if order else new
                )
        except ProgramError as error:
            error.location = op.location
            raise
    if not replaced:
        return fusion
    inputs = {value: as_input(value) for value in fusion.inputs}
    seeds: dict[Value, Value] = {fusion.seed: as_input(fusion.seed)} if fusion.seed else {}
    outputs = [replaced.get(output, output) for output in fusion.outputs]
    seed = next((each for each in seeds.values() if isinstance(each, Tensor)), None)
    return Fusion(list(inputs.values()), replay({**inputs, **seeds}, outputs).outputs, seed)


def _rounds_a_sum(op: Operation) -> bool:
    """Whether an op casts a float32 sum to 16 bits."""
    source = op.inputs[0].definition if op.name == "cast" and op.output.dtype.is_float16 else None
    return source is not None and source.name == "sum" and source.output.dtype is DataType.Float


def _replacement(
    op: Operation, result: Tensor, rounded: set[Value], short: set[Value]
) -> Tensor | None:
    """The tensor that replaces an op's result, or None if the op stays."""
    if op.generic is not None:
        return spell_out(op.generic, op.inputs)
    if op.name == "scatter_max" and op.tensor_inputs[0].shape[op.dims[0]] == 1:
        return _lone_write(op, result)
    total = op.inputs[0] if op.name == "cast" and op.inputs[0] in rounded else result
    if result in rounded or total.definition is None or total.definition.name != "sum":
        return None
    matmul = as_matmul(total.definition.tensor_inputs[0], total.definition.dims, result.dtype)
    if matmul is None and total in short:
        return cast_tensor(as_additions(total.definition), result.dtype)
    if matmul is None or (matmul.definition and matmul.definition.is_matmul):
        return matmul
    return apply_to_tensors("contiguous", [matmul], matmul.dtype)  # row-major, as the sum would be


def _lone_write(op: Operation, result: Tensor) -> Tensor:
    """A `scatter_max` with one write to each row, as for a one-hot target, as a comparison."""
    (index, values), (dim,) = op.tensor_inputs, op.dims
    places = iota_along(result.axes[dim].known_size, dim, result.rank)
    index, values = (_stretching(each, dim) for each in (index, values))
    is_hit = apply_to_tensors("eq", [index, places], DataType.Bool)
    return apply_to_tensors("where", [is_hit, values, Scalar(values.dtype, 0)], values.dtype)


def _stretching(tensor: Tensor, dim: int) -> Tensor:
    """The tensor with its axis `dim`, of size 1, declared as a broadcast so that it stretches."""
    squeezed = apply_to_tensors("squeeze", [tensor], tensor.dtype, [dim])
    return apply_to_tensors("broadcast", [squeezed], tensor.dtype, [dim])
