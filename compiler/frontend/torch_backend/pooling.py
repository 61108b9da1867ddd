"""Rewrites pools so that their backward passes need little to be saved.

A max pool saves the number of each maximum's tap, which mostly takes one byte, in place of its
index. A gradient that takes the forward op's input only for its sizes gets a stand-in.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import fx
from torch._prims_common import suggest_memory_format

from compiler.frontend.ops.windows.operators import each_axis
from compiler.frontend.torch_backend.saving import call_like
from compiler.nested import Nested

aten, _OWN = torch.ops.aten, torch.ops.fusetune

_RANKS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}


def save_taps(joint: fx.Graph) -> None:
    """Makes each max pool's gradient take the winning taps, unless the indices are used anyway."""
    for gradient in [each for each in joint.nodes if each.target in _RANKS]:
        grad, x, kernel, stride, padding, dilation, ceil_mode, indices = gradient.args
        given, rank = (kernel, stride or kernel, padding, dilation), _RANKS[gradient.target]
        is_fixed = all(type(n) is int for each in given for n in each)
        pool = indices.args[0] if indices.target is operator.getitem else indices
        is_its_pool = pool.target is getattr(aten, f"max_pool{rank}d_with_indices").default
        if not (is_fixed and is_its_pool) or len(indices.users) > 1:
            continue
        settings = [list(each_axis("a pool's setting", each, rank, least=0)) for each in given]
        with joint.inserting_before(pool):
            both = call_like(pool, _OWN.winning_taps.default, pool.args[0], *settings, ceil_mode)
            taps = call_like(indices, operator.getitem, both, 1)
        with joint.inserting_before(gradient):
            op = _OWN.gradient_by_taps.default
            gradient.replace_all_uses_with(
                call_like(gradient, op, grad, x, taps, *settings, ceil_mode)
            )
        joint.erase_node(gradient)
        joint.erase_node(indices)
        pool.replace_all_uses_with(both)
        joint.erase_node(pool)


def without_its_input(op: Nested) -> Callable[..., Nested]:
    """Wraps a gradient whose second operand only gives the sizes and the layout of its result."""

    def gradient(grad: torch.Tensor, x: torch.Tensor, *args: Nested, **kwargs: Nested) -> Nested:
        if all(size == 1 or stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
            return NotImplemented
        found = op(grad, grad.new_empty([1] * x.ndim).expand(x.shape), *args, **kwargs)
        return found.contiguous(memory_format=suggest_memory_format(x))

    return gradient
