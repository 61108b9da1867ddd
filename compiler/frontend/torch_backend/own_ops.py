"""The ops in `torch.ops.fusetune`, which rewrites put into a graph, as PyTorch would run them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from compiler.ir import reference
from compiler.nested import Nested


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::seeded_dropout",
    mutates_args=(),
    schema="(Tensor x, float p, Tensor seed) -> (Tensor, Tensor)",
)
def seeded_dropout(x: torch.Tensor, p: float, seed: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """`native_dropout`, with the numbers that our kernels draw from this seed."""
    draws = reference.uniform(int(seed), 0, math.prod(x.shape)).reshape(x.shape)
    kept = torch.empty_like(x, dtype=torch.bool).copy_(torch.from_numpy(draws).float() >= p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


seeded_dropout.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x, dtype=bool)))


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::narrowed", mutates_args=(), schema="(Tensor x, ScalarType dtype) -> Tensor"
)
def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast to 16 bits that the user did not write, so our kernels round only if they store it."""
    return x.to(dtype)


narrowed.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::winning_taps",
    mutates_args=(),
    schema="(Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode)"
    " -> (Tensor, Tensor)",
)
def winning_taps(x: torch.Tensor, *settings: Nested) -> tuple[torch.Tensor, ...]:
    """A max pool, with the number of each maximum's tap in its window in place of its index."""
    peaks, indices = _max_pool(x, *settings)
    taps, scale = torch.zeros_like(indices), 1
    for dim in range(-1, -len(settings[0]) - 1, -1):
        count, step, before, spacing = (each[dim] for each in settings[:4])
        windows = torch.arange(peaks.shape[dim], device=x.device).reshape(-1, *[1] * (-1 - dim))
        taps += (indices % x.shape[dim] - windows * step + before) // spacing * scale
        indices, scale = indices // x.shape[dim], scale * count
    return peaks, taps.to(tap_type(settings[0]))


@winning_taps.register_fake  # type: ignore[untyped-decorator]
def _(x: torch.Tensor, *settings: Nested) -> tuple[torch.Tensor, ...]:
    peaks, indices = _max_pool(x, *settings)
    return peaks, torch.empty_like(indices, dtype=tap_type(settings[0]))


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::gradient_by_taps",
    mutates_args=(),
    schema="(Tensor grad, Tensor x, Tensor taps, int[] kernel, int[] stride, int[] padding,"
    " int[] dilation, bool ceil_mode) -> Tensor",
)
def gradient_by_taps(
    grad: torch.Tensor, x: torch.Tensor, taps: torch.Tensor, *settings: Nested
) -> torch.Tensor:
    """The gradient of `winning_taps`. Of x it takes only the sizes."""
    taps, indices, area = taps.long(), torch.zeros_like(taps, dtype=torch.int64), 1
    for dim in range(-1, -len(settings[0]) - 1, -1):
        count, step, before, spacing = (each[dim] for each in settings[:4])
        windows = torch.arange(grad.shape[dim], device=x.device).reshape(-1, *[1] * (-1 - dim))
        indices += (windows * step - before + taps % count * spacing) * area
        taps, area = taps // count, area * x.shape[dim]
    return _max_pool_gradient(grad, x, indices, *settings)


gradient_by_taps.register_fake(
    lambda grad, x, taps, *settings: _max_pool_gradient(grad, x, taps.long(), *settings)
)


def _max_pool(x: torch.Tensor, *settings: Nested) -> Nested:
    return getattr(torch.ops.aten, f"max_pool{len(settings[0])}d_with_indices")(x, *settings)


def _max_pool_gradient(grad: Nested, x: Nested, indices: Nested, *settings: Nested) -> Nested:
    op = getattr(torch.ops.aten, f"max_pool{len(settings[0])}d_with_indices_backward")
    return op(grad, x, *settings, indices)


def tap_type(kernel: Sequence[int]) -> torch.dtype:
    return torch.int8 if math.prod(kernel) < 128 else torch.int32
