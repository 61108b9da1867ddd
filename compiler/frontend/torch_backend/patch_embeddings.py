"""Decomposes a convolution that cuts its images into patches, and its gradients, into matmuls.

That is the first layer of a vision transformer. Its windows do not overlap, so their matrix is only
a permuted copy of the images. cuDNN takes ten times as long for it, and far more for its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiler.nested import Nested

aten = torch.ops.aten

# With more channels or smaller patches, the implicit GEMM does as well.
_FEW_CHANNELS, _LEAST_PATCH = 7, 32


def cuts_patches(x: torch.Tensor, weight: torch.Tensor, settings: Sequence[Nested]) -> bool:
    """Whether a convolution is one. `settings` are ATen's arguments after the bias."""
    stride, padding, dilation, is_transposed, _, groups = settings
    _, channels, *taps = weight.shape
    numbers = (channels, groups, *taps, *stride, *padding, *dilation)
    return (
        x.dtype in (torch.bfloat16, torch.half)  # float32 follows cuDNN's setting for TF32
        and all(type(each) is int for each in numbers)
        and (is_transposed, groups, {*padding}, {*dilation}) == (False, 1, {0}, {1})
        and [*stride] * (len(taps) // len(stride)) == taps
        and channels <= _FEW_CHANNELS
        and channels * math.prod(taps) >= _LEAST_PATCH
    )


def embedded(x: torch.Tensor, weight: torch.Tensor, settings: Sequence[Nested]) -> torch.Tensor:
    """The convolution, without a bias."""
    (is_last,) = _are_channels_last(lambda: [aten.convolution(x, weight, None, *settings)])
    counts = [size // taps for size, taps in zip(x.shape[2:], weight.shape[2:], strict=True)]
    rows = _patches(x, weight) @ weight.flatten(1).T
    return _laid_out(rows.view(x.shape[0], *counts, weight.shape[0]).movedim(-1, 1), is_last)


def gradients(grad: torch.Tensor, *arguments: Nested) -> tuple[torch.Tensor | None, ...]:
    """The gradients of the images and the filters, from `convolution_backward`'s arguments."""
    x, weight, *_, (wants_x, wants_weight, _) = arguments
    are_last = _are_channels_last(lambda: aten.convolution_backward(grad, *arguments)[:2])
    rows, of_x, of_weight = grad.movedim(1, -1).flatten(0, -2), None, None
    if wants_weight:
        of_weight = _laid_out((rows.T @ _patches(x, weight)).view(weight.shape), are_last[1])
    if wants_x:
        counts, taps = grad.shape[2:], weight.shape[2:]
        patches = (rows @ weight.flatten(1)).view(x.shape[0], *counts, *weight.shape[1:])
        order = _patch_order(len(taps))
        covered = [count * size for count, size in zip(counts, taps, strict=True)]
        of_x = patches.movedim(tuple(range(len(order))), order).reshape(*x.shape[:2], *covered)
        margins = [n for a, b in zip(x.shape[2:], covered, strict=True) for n in (a - b, 0)]
        of_x = _laid_out(aten.constant_pad_nd(of_x, margins[::-1]), are_last[0])
    return of_x, of_weight


def _patch_order(rank: int) -> tuple[int, ...]:
    """The permutation from [batch, channels, count, taps, count, ...] to the patches' matrix."""
    return 0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2)


def _patches(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The matrix with a row for each patch. Pixels beyond the last whole patch are left out."""
    for axis, taps in reversed([*enumerate(weight.shape[2:], 2)]):
        count = x.shape[axis] // taps
        x = x.narrow(axis, 0, count * taps).unflatten(axis, (count, taps))
    rank = weight.ndim - 2
    return x.permute(_patch_order(rank)).flatten(rank + 1).flatten(0, rank)


def _are_channels_last(call: Callable[[], Sequence[torch.Tensor | None]]) -> list[bool]:
    """Whether each of a call's results would be. Its sizes stay here, since no trace has them."""
    with disable_proxy_modes_tracing():
        return [each is not None and statically_known_true(each.stride(1) == 1) for each in call()]


def _laid_out(images: torch.Tensor, is_channels_last: bool) -> torch.Tensor:
    if is_channels_last:
        return images.movedim(1, -1).contiguous().movedim(-1, 1)
    return images.contiguous()
