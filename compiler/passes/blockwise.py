"""Has a norm sum each block of a row first, if the rows are then quantized in those blocks.

A block is then the row of one kernel, which adds up its rows' sums as GroupNorm's does.
"""

from __future__ import annotations

from collections.abc import Iterator

from compiler.ir.building import moved, repeated, reshaped
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.sizes import is_symbolic
from compiler.passes.trials import Replacements

_SHORTEST_BLOCK = 16
_IN_ORDER = ("reshape", "broadcast", "squeeze", "expand", "sum")


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    """For each maximum of blocks that follows sums of their rows, those sums in two steps."""
    for peak in (op for op in fusion.operations() if op.name == "max"):
        blocks, length = peak.tensor_inputs[0], _row_length(peak)
        before = operations_for([blocks], _is_apart) if length >= _SHORTEST_BLOCK else ()
        sums = [op for op in before if op.name == "sum" and _row_length(op) > length]
        if sums := [op for op in sums if _divides(op, blocks)]:
            yield {op.output: _in_two_steps(op, blocks) for op in sums}


def _row_length(reduction: Operation) -> int:
    """The fixed size of the last axis if only that is reduced, and else 0."""
    shape = reduction.tensor_inputs[0].shape
    return 0 if reduction.dims != (len(shape) - 1,) or is_symbolic(shape[-1]) else int(shape[-1])


def _is_apart(value: Value) -> bool:
    op = value.definition
    return not (op and (op.is_elementwise or op.name in _IN_ORDER))


def _divides(total: Operation, blocks: Tensor) -> bool:
    terms = total.tensor_inputs[0]
    return terms.shape[-1] % blocks.shape[-1] == 0 and terms.size == blocks.size


def _in_two_steps(total: Operation, blocks: Tensor) -> Tensor:
    *outer, length = (terms := total.tensor_inputs[0]).shape
    parts = moved("sum", reshaped(terms, blocks.shape), [blocks.rank - 1])
    return repeated(total, [reshaped(parts, [*outer, length // blocks.shape[-1]])])
