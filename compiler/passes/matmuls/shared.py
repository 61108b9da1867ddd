"""Makes one matmul of several that share an operand, by joining their other operands.

The projections of queries, keys and values share their input, and so do the gradients of their
weights. One launch then fills the GPU better, and its epilogue can pair a gate with its values.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from compiler.ir.building import moved, repeated, sliced, stretchable
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, operations_for
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.ops.matmuls import MOST_PIECES, is_joined
from compiler.ir.sizes import is_symbolic
from compiler.ir.strides import order_of
from compiler.passes.matmuls.factors import Linear, joined, on_tensor_cores
from compiler.passes.trials import Replacements

_COLUMNS = 64  # each piece has a multiple of so many, so that some tiles cross no joint


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    """For each few matmuls that share their left operand, or their right, what joins them."""
    matmuls = [op for op in fusion.operations() if on_tensor_cores(op) or op.scales]
    if len(matmuls) < 2:
        return
    found = (Linear.of(op) or Linear.of_scaled(op) for op in matmuls)
    linears = [each for each in found if each and not _has_join(each)]
    # The transpose of `a @ shared` is a linear of that operand's transpose.
    bare = (each for each in linears if each.x.rank == 2 and not (each.bias or each.scales))
    mirrored = [replace(each, x=each.weight, weight=each.x) for each in bare]
    for is_mirrored, own in ((False, linears), (True, mirrored)):
        for siblings in _siblings(own):
            pairs = itertools.pairwise(siblings) if len(siblings) > 2 else ()
            for members in filter(_are_independent, (siblings[:MOST_PIECES], *pairs)):
                yield _as_one(members, is_mirrored)


def _has_join(linear: Linear) -> bool:
    return any(map(is_joined, linear.op.tensor_inputs))


def _siblings(linears: Sequence[Linear]) -> list[list[Linear]]:
    groups: dict[Hashable, list[Linear]] = {}
    for each in linears:
        width, shared = each.weight.shape[0], (each.x, *each.scales[:1])
        if not is_symbolic(width) and width % _COLUMNS == 0:
            memory = tuple((viewed(x), x.shape, x.strides, x.layout.offset) for x in shared)
            dtypes = tuple(t.dtype for t in (each.result, each.weight, *each.bias))
            kind = dtypes, each.op.flags, order_of(each.weight.strides)
            groups.setdefault((memory, kind), []).append(each)
    return [each for each in groups.values() if len(each) > 1]


def _are_independent(members: Sequence[Linear]) -> bool:
    before = operations_for(t for each in members for t in (each.weight, *each.bias, *each.scales))
    return {each.op for each in members}.isdisjoint(before)


def _as_one(members: Sequence[Linear], is_mirrored: bool) -> Replacements:
    """Replaces each result with a piece of the joined one, which has memory of its own."""
    first = members[0]
    biases = [joined([each.bias[0] for each in members], 0)] if first.bias else []
    if first.scales:
        columns = joined([each.op.tensor_inputs[1] for each in members], 1)
        rows = [
            moved("expand", stretchable(n.scales[1]), (), [1, n.result.shape[1]]) for n in members
        ]
        scales = first.scales[0], apply_to_tensors("cat", rows, DataType.Float, [1])
        whole = repeated(first.op, [first.x, columns, *scales, *biases])
    else:
        whole = first.again(first.x, joined([each.weight for each in members], 0), *biases)
    replaced, start = Replacements(), 0
    for each in members:
        piece = sliced(whole, whole.rank - 1, start, start := start + each.weight.shape[0])
        replaced[each.result] = piece = moved("permute", piece, [1, 0]) if is_mirrored else piece
        piece.order = order_of(each.result.strides)
    return replaced
