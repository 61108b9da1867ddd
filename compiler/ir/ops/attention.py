"""The attention op, which holds the subgraph from its queries, keys and values to its results.

passes/attention/ makes one, and each has a record of its own. Its body is in ordinary ops, and in a
normal form. Every matrix there has the axes (batch, rows, columns), and float32 is used throughout
but for the matmuls' operands.

| in the body | is |
| --- | --- |
| `matmul_transpose_b` | a product: the scores, or the gradient of the probabilities |
| pointwise ops on products | the scores' modification and their mask, or the gradient of those |
| `max`, and a `sum` of an `exp` | the softmax's statistics, in a forward pass |
| `matmul` | weights by the keys or the values, which sums over the columns |
| `matmul_transpose_a` | weights by the queries or the result's gradient, which sums over the rows |
| any other `sum` | over a part of the batch: grouped heads, or those that share a bias |

The body's outputs are pointwise in those sums, and then in any layout. The op's amounts are those
of the body's steps, and then the sizes of its results.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compiler.ir.domain import Axes
from compiler.ir.evaluate import evaluate
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.operations import apply_op
from compiler.ir.ops.record import Attention
from compiler.ir.reference import Values
from compiler.ir.replay import as_input, same_layout
from compiler.ir.shapes import Request, new_axis
from compiler.ir.sizes import as_argument
from compiler.ir.subgraph import Subgraph

FORWARD, BACKWARD = "attention", "attention_backward"
PRODUCT, MIX, TRANSPOSED_MIX = "matmul_transpose_b", "matmul", "matmul_transpose_a"
MOST_WIDTH = 256  # of a head


def attention(name: str, inputs: Sequence[Value], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds the op whose body is the graph from `inputs` to `outputs`, and returns its results."""
    body, amounts = Subgraph.between(inputs, outputs)
    axes = functools.partial(_result_axes, tuple(each.rank for each in outputs))
    record = Attention(name=name, axes=axes, reference=_evaluated, body=body)
    amounts += (as_argument(size) for each in outputs for size in each.shape)
    return [*map(as_tensor, apply_op(record, inputs, [t.dtype for t in outputs], (), amounts))]


def body_of(op: Operation) -> Fusion:
    """A concretized op's body as a fusion, with the layouts of the op's operands and results."""
    assert isinstance(op.kind, Attention)
    inputs = [*map(as_input, op.inputs)]
    outputs = op.kind.body.applied(inputs, iter(op.amounts))
    for own, result in zip(outputs, map(as_tensor, op.outputs), strict=True):
        if result.allocation:
            own.allocation, own.is_view = same_layout(result, own), False
    return Fusion(inputs, outputs)


def _result_axes(ranks: tuple[int, ...], request: Request) -> Axes:
    first = len(request.amounts) - sum(ranks[request.result :])
    return tuple(map(new_axis, request.amounts[first : first + ranks[request.result]]))


def _evaluated(op: Operation, *operands: Values) -> Values | list[Values]:
    results = evaluate(body_of(op), operands)
    return results if len(results) > 1 else results[0]
