"""Programs with pools, resampling and depthwise convolutions, each followed by the same in PyTorch.

`ops` has no gradients of these, so those are written with the functions that the backend uses.
"""

from __future__ import annotations

from typing import Any

from autotune.workloads.programs import functional, torch
from compiler import ops
from compiler.frontend.ops.windows import depthwise, pools
from compiler.frontend.ops.windows.operators import sliding
from compiler.frontend.ops.windows.resampling import Resampling, resampling_gradient
from compiler.frontend.traced import Traced
from compiler.ir.graph import Tensor, as_tensor
from compiler.runtime.arrays import Array

Window = tuple[int, int, int]  # its size, its stride and the padding
Sizes = tuple[int, ...]


def _wide(x: Traced) -> Tensor:
    return as_tensor(x.to(x.dtype.widened)._operand.value)


def relu_average_pool(x: Traced, window: Window) -> Any:
    return getattr(ops, f"avg_pool{x.ndim - 2}d")(ops.relu(x), *window)


def torch_relu_average_pool(x: Array, window: Window) -> Array:
    return getattr(functional(), f"avg_pool{x.ndim - 2}d")(x.relu(), *window)


def max_pool(x: Traced, window: Window) -> Any:
    return ops.max_pool2d(x, *window)


def torch_max_pool(x: Array, window: Window) -> Array:
    return functional().max_pool2d(x, *window)


def adaptive_pool(x: Traced, sizes: Sizes) -> Any:
    return ops.adaptive_avg_pool2d(x, sizes)


def torch_adaptive_pool(x: Array, sizes: Sizes) -> Array:
    return functional().adaptive_avg_pool2d(x, sizes)


def relu_average_pool_backward(grad: Traced, x: Traced, window: Window) -> Traced:
    axes = sliding(_wide(x).shape[2:], *window)
    return ops.where(x > 0, ops._result(pools.average_pool_gradient(_wide(grad), axes, x.dtype)), 0)


def torch_relu_average_pool_backward(grad: Array, x: Array, window: Window) -> Array:
    settings = [[each] * 2 for each in window]
    return torch().where(
        x > 0, torch().ops.aten.avg_pool2d_backward(grad, x, *settings, False, True, None), 0
    )


def resized(x: Traced, sizes: Sizes, mode: str, aligns: bool | None) -> Traced:
    return ops.interpolate(x, sizes, None, mode, aligns)


def torch_resized(x: Array, sizes: Sizes, mode: str, aligns: bool | None) -> Array:
    return functional().interpolate(x, sizes, None, mode, aligns)


def resized_backward(grad: Traced, sizes: Sizes, mode: str, aligns: bool | None) -> Traced:
    kind, counts = "linear" if mode == "bilinear" else mode, _wide(grad).shape[2:]
    axes = [Resampling(*each, kind, None, bool(aligns)) for each in zip(sizes, counts, strict=True)]
    return ops._result(resampling_gradient(_wide(grad), axes, grad.dtype))


def torch_resized_backward(grad: Array, sizes: Sizes, mode: str, aligns: bool | None) -> Array:
    backward = getattr(torch().ops.aten, f"upsample_{mode}2d_backward")
    return backward(
        grad, grad.shape[2:], [*grad.shape[:2], *sizes], *([] if aligns is None else [aligns])
    )


def causal_convolution(x: Traced, weight: Traced, bias: Traced) -> Traced:
    channels, taps = int(x.shape[1]), int(weight.shape[2])
    return ops.silu(ops.conv1d(x, weight, bias, 1, taps - 1, 1, channels)[..., : x.shape[2]])


def torch_causal_convolution(x: Array, weight: Array, bias: Array) -> Array:
    whole = functional().conv1d(x, weight, bias, 1, weight.shape[2] - 1, 1, x.shape[1])
    return functional().silu(whole[..., : x.shape[2]])


def depthwise_relu(x: Traced, weight: Traced, bias: Traced, window: Window) -> Traced:
    return ops.relu(ops.conv2d(x, weight, bias, *window[1:], 1, int(x.shape[1])))


def torch_depthwise_relu(x: Array, weight: Array, bias: Array, window: Window) -> Array:
    return functional().conv2d(x, weight, bias, *window[1:], 1, x.shape[1]).relu()


def depthwise_backward(
    grad: Traced, x: Traced, weight: Traced, window: Window, of_weight: bool
) -> Traced:
    axes = [depthwise.Filtering(size, *window, 1) for size in _wide(x).shape[2:]]
    if of_weight:
        return ops._result(depthwise.weight_gradient(_wide(grad), _wide(x), axes, 1, x.dtype))
    return ops._result(depthwise.input_gradient(_wide(grad), _wide(weight), axes, 1, x.dtype))


def torch_depthwise_backward(
    grad: Array, x: Array, weight: Array, window: Window, of_weight: bool
) -> Array:
    settings = [window[1]] * 2, [window[2]] * 2, [1, 1], False, [0, 0], x.shape[1]
    wanted = [not of_weight, of_weight, False]
    return torch().ops.aten.convolution_backward(grad, x, weight, None, *settings, wanted)[
        int(of_weight)
    ]


def rolled(x: Traced, shifts: Sizes) -> Traced:
    return ops.roll(x, shifts, (1, 2))


def torch_rolled(x: Array, shifts: Sizes) -> Array:
    return x.roll(shifts, (1, 2))


def mirrored(x: Traced) -> Traced:
    return ops.flip(x, -1)


def torch_mirrored(x: Array) -> Array:
    return x.flip(-1)


def reflected(x: Traced, widths: Sizes) -> Traced:
    return ops.reflection_pad(x, widths)


def torch_reflected(x: Array, widths: Sizes) -> Array:
    return functional().pad(x, widths, "reflect")


def shuffled(x: Traced, factor: tuple[int]) -> Traced:
    return ops.pixel_shuffle(x, *factor)


def torch_shuffled(x: Array, factor: tuple[int]) -> Array:
    return functional().pixel_shuffle(x, *factor)
