"""Hands to the array library the FP8 and grouped matmuls that no tensor-core kernel can take.

That is for an old GPU, a large matmul on the host, or a grouped matmul of float32 or float64.
"""

from __future__ import annotations

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, as_tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.grouped import BY_LIBRARY
from compiler.ir.scaling import finished, widened_factor
from compiler.passes.segments import FusionRules, cut_out
from compiler.passes.trials import replace_in


def widen_unsupported(fusion: Fusion, rules: FusionRules) -> Fusion:
    """Rewrites such matmuls in place, and returns the fusion."""
    replaced = {}
    for op in fusion.operations():
        if op.is_grouped or (op.is_matmul and op.inputs[0].dtype.is_float8):
            alone = cut_out([as_tensor(op.output)], {*op.inputs}.__contains__).fusion
            if reason := rules.why_no_matmul_kernel(alone):
                replaced[op.output] = _for_the_library(op, reason)
    return replace_in(fusion, replaced)


def _for_the_library(op: Operation, reason: str) -> Tensor:
    dtype = DataType.Double if op.inputs[0].dtype is DataType.Double else DataType.Float
    factors = [widened_factor(op, place, dtype) for place in (0, 1)]
    if op.is_grouped:
        sums = apply_to_tensors(BY_LIBRARY, [*factors, op.inputs[2]], dtype)
        note = "the array library multiplies each group, after waiting for the offsets"
    else:
        sums = apply_to_tensors("matmul" if op.scales else op.name, factors, dtype)
        note = "its 8-bit floats are widened to float32"
    assert sums.definition is not None
    sums.definition.note, sums.definition.location = f"{note}, because {reason}", op.location
    return cast_tensor(finished(op, sums), op.output.dtype)
