"""A graph as plain data, for an op that has a graph inside it.

A subgraph has no sizes of its own. The op that holds it has all its steps' amounts, so whatever
changes or copies the op's sizes needs to know nothing of what is inside.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import allocate
from compiler.ir.operations import apply_op
from compiler.ir.ops.record import OpDef


@dataclass(frozen=True)
class _Constant:
    dtype: DataType
    value: Number


@dataclass(frozen=True)
class _Step:
    kind: OpDef
    operands: tuple[int | _Constant, ...]  # the inputs are numbered first, and then the steps
    dtype: DataType
    dims: tuple[int, ...]
    amount_count: int
    flags: tuple[bool, bool, bool, bool]


@dataclass(frozen=True)
class Subgraph:
    steps: tuple[_Step, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def between(
        inputs: Sequence[Value], outputs: Sequence[Tensor]
    ) -> tuple[Subgraph, list[Amount]]:
        """The subgraph that computes `outputs` from `inputs`, and its steps' amounts."""
        numbers, steps, amounts = {v: n for n, v in enumerate(inputs)}, [], list[Amount]()

        def refer(value: Value) -> int | _Constant:
            if isinstance(value, Scalar) and value.constant is not None:
                return _Constant(value.dtype, value.constant)
            return numbers[value]

        for op in operations_for(outputs, {*inputs}.__contains__):
            operands, dtype = tuple(map(refer, op.inputs)), op.output.dtype
            steps.append(_Step(op.kind, operands, dtype, op.dims, len(op.amounts), op.flags))
            numbers[op.output] = len(numbers)
            amounts += op.amounts
        return Subgraph(tuple(steps), tuple(numbers[each] for each in outputs)), amounts

    def applied(self, inputs: Sequence[Value], amounts: Iterator[Amount]) -> list[Tensor]:
        """Adds the steps to a concretized graph, and returns the outputs."""
        values = [*inputs]
        for step in self.steps:
            operands = [
                Scalar(each.dtype, each.value) if isinstance(each, _Constant) else values[each]
                for each in step.operands
            ]
            own = [*itertools.islice(amounts, step.amount_count)]
            (result,) = apply_op(step.kind, operands, [step.dtype], step.dims, own)
            assert result.definition is not None
            result.definition.flags = step.flags
            allocate(as_tensor(result), result.definition)
            values.append(result)
        return [as_tensor(values[number]) for number in self.outputs]
