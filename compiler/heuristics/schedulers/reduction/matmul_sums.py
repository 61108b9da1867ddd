"""A matmul as a broadcast-multiply-sum. One of integers must be, as cuBLAS has no such kernel."""

from __future__ import annotations

import functools

from compiler.heuristics.problem import Problem
from compiler.ir.graph import Operation, Tensor
from compiler.ir.matmuls import MATMULS, operand_orders
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.replay import as_input, replay


@functools.lru_cache(maxsize=8)
def with_integer_matmul_summed(problem: Problem) -> Problem:
    """Any other segment stays as it is."""
    fusion = problem.fusion
    op = fusion.outputs[0].definition
    if len(fusion.outputs) > 1 or not op or op.name not in MATMULS or op.output.dtype.is_inexact:
        return problem
    return Problem(replay({x: as_input(x) for x in fusion.inputs}, [as_sum(op)]), problem.target)


def as_sum(op: Operation) -> Tensor:
    """Its result, from new ops on the same operands."""
    dtype = op.output.dtype.widened

    def make(name: str, *operands: Tensor, dims: tuple[int, ...] = ()) -> Tensor:
        return apply_to_tensors(name, operands, dtype, dims)

    a, b, *biases = (cast_tensor(each, dtype) for each in op.tensor_inputs)
    order_a, order_b = operand_orders(op.name, a.rank, b.rank)
    a, b = make("permute", a, dims=tuple(order_a)), make("permute", b, dims=tuple(order_b))
    has_columns = b.rank > 1
    if has_columns:  # (m, k, 1) by (1, k, n)
        b = make("broadcast", b, dims=(b.rank - 2,)) if a.rank > 1 else b
        a = make("broadcast", a, dims=(a.rank,))
    terms = make("mul", a, b)
    accumulator = make("sum", terms, dims=(terms.rank - 1 - has_columns,))
    for bias in biases:
        accumulator = make("add", accumulator, bias)
    return cast_tensor(accumulator, op.output.dtype)
