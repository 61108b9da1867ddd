"""Rewrites a softmax and the matmul after it, in terms of what an online softmax gives.

That is each row's peak, its total of exp(score - peak), and the sum of those exponentials times the
values. However a program shifts, normalizes or guards its softmax, it only differs from that by a
factor for each row, which is then applied to the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compiler.ir.building import pointwise, reduced_keeping, softmax_shift
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, Tensor, Value
from compiler.ir.operations import apply, compute
from compiler.ir.ops.attention import FORWARD, MIX
from compiler.passes.attention import frames
from compiler.passes.attention.chain import Chain, Kind, Known
from compiler.passes.attention.frames import Frame, MismatchError, Role

_ZERO, _ONE = Scalar(DataType.Float, 0.0), Scalar(DataType.Float, 1.0)


class Softmax:
    """The statistics and the terms of an online softmax. A wholly masked row's terms are zeros."""

    def __init__(self, scores: Tensor) -> None:
        self.scores, self.peak = scores, reduced_keeping("max", scores, 2)
        self.terms = pointwise("exp", pointwise("sub", scores, softmax_shift(self.peak)))
        self.total = reduced_keeping("sum", self.terms, 2)


class Forward(Chain):
    NAME, MIXES = FORWARD, (MIX,)
    softmax: Softmax | None = None
    is_mixed = False

    def check(self, wanted: Sequence[Tensor]) -> None:
        kinds = {self.known[each].kind for each in wanted}
        if not self.is_mixed:
            reason = "its matmul does not sum the softmax's results, at most scaled or dropped"
            raise MismatchError(reason) if self.softmax else MismatchError
        if Kind.WEIGHTS in kinds:
            raise MismatchError(
                "the program keeps its probabilities or uses them again, as a training step does "
                "unless one plain call of softmax is all that reduces its scores"
            )
        if not kinds <= {Kind.ROW, Kind.RESULT}:
            raise MismatchError("the program keeps its scores, or uses them again")

    def reduced(self, op: Operation, operand: Known, axes: list[Frame]) -> Known:
        columns = frames.frame_of(operand.tensor.shape[2:], [Role.COLUMN])
        if not columns or frames.joined([axes[dim] for dim in op.dims]) != columns:
            raise MismatchError
        frame = frames.joined([axis for dim, axis in enumerate(axes) if dim not in op.dims])
        if (op.name, operand.kind, operand.tensor.dtype) == ("max", Kind.SCORES, DataType.Float):
            self.softmax = self.softmax or Softmax(operand.tensor)
        if own := self.softmax:
            if op.name == "max" and operand.tensor is own.scores:
                shifted = pointwise(
                    "add", pointwise("sub", own.peak, own.peak), operand.by_row or 0.0
                )
                return Known(Kind.ROW, frame, own.peak if operand.kind is Kind.SCORES else shifted)
            if op.name == "sum" and operand.tensor is own.terms:
                return Known(Kind.ROW, frame, _times(own.total, operand.by_row))
        raise MismatchError

    def mixed(self, op: Operation, weights: Known, place: int) -> Known:
        if weights.kind is not Kind.WEIGHTS or self.is_mixed:
            raise MismatchError
        result = super().mixed(op, weights, place)
        self.is_mixed = True
        return replace(result, tensor=_times(result.tensor, weights.by_row))

    def pointwise(self, op: Operation, main: Known, operands: list[Known | Value]) -> Known:
        values = [each.tensor if isinstance(each, Known) else each for each in operands]
        kinds = [each.kind if isinstance(each, Known) else None for each in operands]
        is_shift = op.name == "sub" and kinds[1] is Kind.ROW
        if is_shift and self.softmax and values[0] is self.softmax.scores:
            start = self.softmax.peak if main.kind is Kind.SCORES else main.by_row or _ZERO
            offset = None if start is values[1] else compute("sub", start, values[1])
            return replace(main, kind=Kind.SHIFTED, by_row=offset)
        if main.kind is Kind.SHIFTED and op.name == "exp" and self.softmax:
            factor = main.by_row and compute("exp", main.by_row)
            return Known(Kind.WEIGHTS, main.frame, self.softmax.terms, factor)
        is_alone = kinds.count(main.kind) == 1 and {*kinds} <= {main.kind, Kind.ROW, None}
        if main.kind is Kind.WEIGHTS and is_alone and self.softmax:
            return _weighted(op.name, main, values, kinds, self.softmax.total)
        return super().pointwise(op, main, operands)


def _weighted(
    name: str, weights: Known, values: list[Value], kinds: list[Kind | None], total: Tensor
) -> Known:
    """Weights that are multiplied, divided or dropped. What is the same along a row is put off."""
    place = kinds.index(Kind.WEIGHTS)
    if len(values) == 1:
        raise MismatchError
    other, *fills = values[:place] + values[place + 1 :]
    is_zeroed = (
        name == "where" and place and isinstance(fills[0], Scalar) and fills[0].constant == 0
    )
    if not (is_zeroed or name == "mul" or (name in ("div", "truediv") and place == 0)):
        raise MismatchError
    is_by_row = isinstance(other, Scalar) or other.shape[2] == 1
    values[place] = (weights.by_row or _ONE) if is_by_row else weights.tensor
    result = apply(name, values, DataType.Float)
    if is_by_row:
        return replace(weights, by_row=result)
    assert isinstance(result, Tensor)
    if is_zeroed and (factor := weights.by_row):
        # Programs do this to zero a wholly masked row, whose factor is infinite.
        factor = compute("where", pointwise("eq", total, 0.0), _ZERO, factor)
        return replace(weights, tensor=result, by_row=factor)
    return replace(weights, tensor=result)


def _times(tensor: Tensor, factor: Value | None) -> Tensor:
    return tensor if factor is None else pointwise("mul", tensor, factor)
