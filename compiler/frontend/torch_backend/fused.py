"""The formula for a fused function's op, which puts its graph among those of its neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.frontend.traced import Traced, ops
from compiler.ir.building import stretchable
from compiler.ir.graph import Tensor, Value
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_op, cast
from compiler.ir.symbols import value_at
from compiler.runtime.autograd.pure_function import PureFunction


def formula(
    text: str,
    tensors: Sequence[Traced],
    ints: Sequence[int],
    floats: Sequence[object] | None = None,
) -> list[Traced]:
    function = PureFunction.parse(text)
    values, fusion = function.values_in(ints), function.fusion
    given = (ops._operand(each).rounded for each in (*tensors, *(floats or ()), *ints))
    copies: dict[Value, Value] = {
        own: stretchable(each) if isinstance(each, Tensor) else cast(each, own.dtype)
        for own, each in zip(fusion.inputs, given, strict=False)
    }
    for op in fusion.operations():
        operands = [copies.get(each, each) for each in op.inputs]
        if op.is_custom_gradient:
            copies[op.output] = operands[0]
            continue
        amounts = [value_at(each, values) for each in op.numbers]
        (result,) = apply_op(op.kind, operands, [op.output.dtype], op.dims, amounts, op.location)
        if result.definition:
            result.definition.flags = op.flags
        copies[op.output] = result
    return [Traced(Operand.of(copies[each])) for each in fusion.outputs]
