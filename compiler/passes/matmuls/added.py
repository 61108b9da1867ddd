"""Makes one matmul of two that are added, by joining their operands along K.

A LoRA adapter is added so to its layer, and so are the gradients of an input that several linears
share. The sum is then rounded once, and neither term is stored.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator

from compiler.ir.building import pointwise, reshaped
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor, viewed
from compiler.ir.ops.matmuls import MOST_PIECES, is_joined, pieces_of
from compiler.ir.sizes import typical
from compiler.passes.matmuls.factors import (
    Linear,
    has_float_range,
    joined,
    on_tensor_cores,
    uses_in,
)
from compiler.passes.trials import Replacements


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    """For each addition of a matmul to a sum with another, what joins the two."""
    operations = fusion.operations()
    if sum(map(on_tensor_cores, operations)) < 2:
        return
    uses = uses_in(fusion)
    for op in (each for each in operations if each.name == "add" and len(each.tensor_inputs) == 2):
        a, b = op.tensor_inputs
        if a.shape == b.shape and (found := _merged(op, a, b, uses) or _merged(op, b, a, uses)):
            yield found


def _merged(
    add: Operation, kept: Tensor, dropped: Tensor, uses: Counter[Value]
) -> Replacements | None:
    """Joins the matmul that `dropped` is a multiple of to one among the terms of `kept`."""
    scales: list[Scalar] = []
    while uses[dropped] == 1 and (op := dropped.definition) and not op.is_matmul:
        if op.name == "mul" and len(op.tensor_inputs) == 1:
            scales += (each for each in op.inputs if isinstance(each, Scalar))
        elif not _keeps_values(op):
            return None
        dropped = op.tensor_inputs[0]
    if uses[dropped] > 1 or not (term := Linear.of(dropped.definition)):
        return None
    if not has_float_range(term.x.dtype) or (scales and (term.bias or is_joined(term.x))):
        return None
    for host in _terms(kept, uses):
        if new := _sum_of(host, term, scales):
            return {add.output: new if kept is host.result else kept, host.result: new}
    return None


def _keeps_values(op: Operation) -> bool:
    """Whether an op only rounds floats, or reshapes."""
    is_rounding = (
        op.name == "cast" and op.output.dtype.is_floating and not op.output.dtype.is_float8
    )
    return is_rounding or op.name in ("reshape", "broadcast", "squeeze")


def _terms(total: Tensor, uses: Counter[Value]) -> Iterator[Linear]:
    """The matmuls whose results go into a sum, each element once, and into nothing else."""
    pending = [total]
    for each in pending:
        if uses[each] == 1 and (op := each.definition) and each.size == total.size:
            if found := Linear.of(op):
                yield found
            elif op.name == "add" or _keeps_values(op):
                pending += op.tensor_inputs


def _sum_of(host: Linear, term: Linear, scales: list[Scalar]) -> Tensor | None:
    """One matmul for `host + term * scales`, or None if their operands do not line up."""
    is_alike = (host.x.dtype, host.result.dtype, host.op.flags) == (
        term.x.dtype,
        term.result.dtype,
        term.op.flags,
    )
    is_alike &= host.result.dtype is host.x.dtype  # or the library could not add to its result
    if not is_alike or host.weight.shape[0] != term.weight.shape[0] or (host.bias and term.bias):
        return None
    xs, weights = (
        [piece for each in operands for piece in pieces_of(each)]
        for operands in ((host.x, term.x), (host.weight, term.weight))
    )
    if len(xs) > MOST_PIECES:
        return None
    xs = [
        x if x.rank == 2 else allocated(reshaped(x, [math.prod(x.shape[:-1]), x.shape[-1]]))
        for x in xs
    ]
    if scales:
        # The kernel that computes an operand can scale it too. Any other takes a launch.
        own = min(xs, weights, key=lambda t: (not viewed(t[-1]).definition, typical(t[-1].size)))
        wide = cast_tensor(own[-1], own[-1].dtype.widened)
        own[-1] = allocated(
            cast_tensor(
                functools.reduce(functools.partial(pointwise, "mul"), scales, wide), own[-1].dtype
            )
        )
    total = host.again(joined(xs, 1), joined(weights, 1), *host.bias, *term.bias)
    return total if host.result.rank == 2 else reshaped(total, host.result.shape)
