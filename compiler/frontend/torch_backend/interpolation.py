"""Keeps `interpolate` one op in a trace, so that it and its gradient become windows.

PyTorch would take it apart into gathers, whose gradients are scatters. That is left to it only
where an image's sizes vary, since a window's taps are planned for one pair of sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from compiler.frontend.torch_backend.dispatch import COMPOSITE, shaped_by, traced_by
from compiler.nested import Nested

_NEAREST = ("upsample_nearest", "_upsample_nearest_exact")
_WEIGHTED = [f"upsample_{each}" for each in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]
_NAMES = (*(f"{mode}{rank}d" for mode in _NEAREST for rank in (1, 2, 3)), *_WEIGHTED)
_SMOOTHING = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")  # which stay PyTorch's


@contextmanager
def as_one_op() -> Iterator[None]:
    """Has every mode that we generate traced whole, within this block."""
    with ExitStack() as changes:
        for ops in (getattr(torch.ops.aten, name) for name in _NAMES):
            choice = functools.partial(_resample, ops.default, ops.vec.py_kernels[COMPOSITE])
            changes.enter_context(traced_by(ops.vec, choice))
            changes.enter_context(traced_by(ops.default, None))
        for name in (*_NAMES, *_SMOOTHING):
            gradient = getattr(torch.ops.aten, f"{name}_backward").default
            changes.enter_context(shaped_by(gradient, _fake_gradient))
        yield


def _resample(
    whole: Callable[..., Nested], by_gathers: Callable[..., Nested], *args: Nested
) -> Nested:
    x, wanted, *aligns, factors = args
    sizes = upsample_compute_output_size(x.size(), wanted, factors)
    numbers = (*x.shape[2:], *sizes, *(factors or ()))
    if not all(isinstance(each, int | float) for each in numbers):
        return by_gathers(*args)
    return whole(x, sizes, *aligns, *(factors or ()))


def _fake_gradient(grad: torch.Tensor, _: Nested, shape: Nested, *__: Nested) -> torch.Tensor:
    """A gradient's fake result. Most of PyTorch's own fail on a batch whose size varies."""
    layout = suggest_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)
