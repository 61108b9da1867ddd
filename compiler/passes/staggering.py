"""Reduces in two steps where a short reduced axis lies inside a kept one in memory.

GroupNorm has that with its channels last, and BatchNorm on small images with its channels first.
One kernel would take a few elements from each cache line. So the first step leaves the short axis
alone, and takes whole lines in vectors. The second has little left to do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from compiler.ir.building import moved, pointwise
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.moments import spread
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.reductions import REDUCTIONS
from compiler.ir.replay import with_replacements
from compiler.ir.rescaling import deviation_scale, rescaled
from compiler.ir.sizes import typical
from compiler.passes.online import Centred, centred

_LONGEST_RUN = 64  # elements, which fill one cache line or two
_LEAST_TERMS = 2**20  # for which a second launch pays
_LEAST_FIRST = 16  # terms in each result of the first step


def stagger_reductions(fusion: Fusion) -> Fusion:
    """The fusion with a first step for each such reduction. This changes its argument."""
    plain = (op for op in fusion.operations() if op.kind in REDUCTIONS.values())
    found = [(op, short, centred(op)) for op in plain if (short := _short_axes(op))]
    spreads, replaced = functools.cache(spread), dict[Value, Tensor]()
    for op, short, own in found:
        first = tuple(dim for dim in op.dims if dim not in short)
        if own and own.is_rescaled:
            parts = _moments_about(own, spreads(own.x, first), first)
        else:
            parts = moved("broadcast", moved(op.name, op.tensor_inputs[0], first), first)
        total = apply_to_tensors(op.name, [parts], op.output.dtype, op.dims, op.amounts)
        total.order, replaced[op.output] = as_tensor(op.output).order, total
    return with_replacements(fusion, replaced)


def _moments_about(
    own: Centred, moments: tuple[Value, Tensor, Value], first: Sequence[int]
) -> Tensor:
    """The first step of a variance's sum, from each part's own mean and squared deviations.

    So it need not wait for the mean of all the parts, and takes no further pass.
    """
    squares, mean = (moved("broadcast", as_tensor(each), first) for each in moments[:2])
    scale = deviation_scale(own.centre)
    shift = pointwise("sub", rescaled(mean, scale), rescaled(own.centre, scale))
    drift = pointwise("mul", shift, moments[2])
    if own.function == "sub":
        return drift
    return pointwise(
        "add", rescaled(rescaled(squares, scale), scale), pointwise("mul", drift, shift)
    )


def _short_axes(op: Operation) -> list[int]:
    """The reduced axes that are innermost in memory, if they should wait for a second step."""
    terms, short = op.tensor_inputs[0], list[int]()
    for axis in map(terms.axes.index, reversed(terms.layout.moving_axes)):
        if axis not in op.dims:
            break
        short.append(axis)
    run, length = (math.prod(typical(terms.shape[n]) for n in own) for own in (short, op.dims))
    if not short or typical(terms.size) < _LEAST_TERMS or length < _LEAST_FIRST * run:
        return []
    return short if run < _LONGEST_RUN else []
