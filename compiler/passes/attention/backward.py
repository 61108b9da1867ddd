"""Rewrites attention's backward pass, which gets its probabilities from saved statistics.

It has no softmax, and is only matmuls and sums of what is pointwise in two products. So the
gradient of any modification of the scores is ordinary ops, which autograd has written.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, Tensor
from compiler.ir.ops.attention import BACKWARD, MIX, TRANSPOSED_MIX
from compiler.passes.attention import frames
from compiler.passes.attention.arithmetic import scalar_factor, scaled
from compiler.passes.attention.chain import Chain, Kind, Known
from compiler.passes.attention.frames import Frame, MismatchError, Role


class Backward(Chain):
    NAME, MIXES = BACKWARD, (MIX, TRANSPOSED_MIX)

    def check(self, wanted: Sequence[Tensor]) -> None:
        """Raises if the products do not meet, as when one of them is taken the wrong way round."""
        for op in self.fusion.operations():
            known = [self.known[each].kind for each in op.inputs if each in self.known]
            if known.count(Kind.SCORES) > 1 and op.outputs[0] not in self.known:
                raise MismatchError

    def unscaled(self, weights: Tensor) -> tuple[Tensor, list[Scalar]]:
        own = scalar_factor(weights.definition)
        # A small factor may be all that keeps a weight within float16's range.
        return (own[0], [own[1]]) if own and self.dtype is not DataType.Half else (weights, [])

    def reduced(self, op: Operation, operand: Known, axes: list[Frame]) -> Known:
        """Rewrites a sum over a part of the batch, of a bias's gradient or of grouped heads'."""
        summed = [each for dim in op.dims for each in axes[dim]]
        tensor, factor = scalar_factor(operand.tensor.definition) or (operand.tensor, None)
        is_mixed = tensor.definition is not None and tensor.definition.name in self.MIXES
        is_over_batch = all(each.role is Role.BATCH for each in summed)
        if op.name != "sum" or not is_over_batch or not (is_mixed or operand.kind is Kind.SCORES):
            raise MismatchError
        total, left = frames.summed_over(tensor, axes, summed)
        return Known(Kind.RESULT, frames.joined(left), scaled(total, factor) if factor else total)
