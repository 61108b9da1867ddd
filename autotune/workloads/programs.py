"""The programs of the built-in suites, each followed by the same in PyTorch.

One that uses only operators and methods that tensors have too serves as its own peer.
"""

from __future__ import annotations

from compiler import DataType, ops
from compiler.frontend.traced import Traced
from compiler.runtime.arrays import Array


def torch() -> Array:
    import torch as module  # optional, and needed only by `autotune bench`

    return module


def functional() -> Array:
    return torch().nn.functional


def bias_gelu(x: Traced, bias: Traced, approximate: str) -> Traced:
    return ops.gelu(x + bias, approximate)


def torch_bias_gelu(x: Array, bias: Array, approximate: str) -> Array:
    return functional().gelu(x + bias, approximate=approximate)


def silu_gate(gate: Traced, up: Traced) -> Traced:
    return ops.silu(gate) * up


def torch_silu_gate(gate: Array, up: Array) -> Array:
    return functional().silu(gate) * up


def residual_scale_shift(x: Array, y: Array, scale: Array, shift: Array) -> Array:
    return x + y * (1 + scale) + shift


def bias_dropout_add(x: Array, bias: Array, keep: Array, residual: Array, rate: float) -> Array:
    return residual + (x + bias) * keep * (1 / (1 - rate))


def scale_shift_relu(x: Traced, scale: Traced, shift: Traced) -> Traced:
    return ops.relu(x * scale[:, None, None] + shift[:, None, None])


def torch_scale_shift_relu(x: Array, scale: Array, shift: Array) -> Array:
    return (x * scale[:, None, None] + shift[:, None, None]).relu()


def logit_softcap(logits: Traced, cap: float) -> Traced:
    return ops.tanh(logits.to(DataType.Float) / cap) * cap


def torch_logit_softcap(logits: Array, cap: float) -> Array:
    return (logits.float() / cap).tanh() * cap


def adam_step(
    weight: Array, grad: Array, mean: Array, square: Array, rate: float, step: int
) -> tuple[Array, Array, Array]:
    beta1, beta2, epsilon = 0.9, 0.999, 1e-8
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    denominator = (square / (1 - beta2**step)) ** 0.5 + epsilon
    return weight - rate / (1 - beta1**step) * mean / denominator, mean, square


def adam_steps(rate: float, step: int, *tensors: Array) -> tuple[Array, ...]:
    """`adam_step` for each four of the tensors in turn."""
    fours = (tensors[start : start + 4] for start in range(0, len(tensors), 4))
    return tuple(result for w, g, m, v in fours for result in adam_step(w, g, m, v, rate, step))


def clipped(*grads: Traced) -> tuple[Traced, ...]:
    scale = ops.minimum(ops.rsqrt(ops.sum(ops.cat([ops.sum(g * g)[None] for g in grads], 0))), 1.0)
    return tuple(each * scale for each in grads)


def torch_clipped(*grads: Array) -> tuple[Array, ...]:
    scale = torch().stack([(g * g).sum() for g in grads]).sum().rsqrt().clamp(max=1.0)
    return tuple(each * scale for each in grads)


def rope(x: Traced, cos: Traced, sin: Traced) -> Traced:
    half = x.shape[-1] // 2
    return x * cos + ops.cat([-x[..., half:], x[..., :half]], -1) * sin


def torch_rope(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    return x * cos + torch().cat([-x[..., half:], x[..., :half]], -1) * sin


def transposing_add(x: Array, y: Array) -> Array:
    return x + y.T


def transposed(x: Array) -> Array:
    return x.T.contiguous()


def to_channels_last(x: Traced) -> Traced:
    return ops.silu(x).permute(0, 2, 3, 1).contiguous()


def torch_to_channels_last(x: Array) -> Array:
    return functional().silu(x).permute(0, 2, 3, 1).contiguous()


def pad(x: Traced, widths: tuple[int, ...]) -> Traced:
    return ops.pad(x, widths)


def torch_pad(x: Array, widths: tuple[int, ...]) -> Array:
    return functional().pad(x, widths)


def cat(a: Traced, b: Traced, c: Traced) -> Traced:
    return ops.cat([a, b, c], -1)


def torch_cat(a: Array, b: Array, c: Array) -> Array:
    return torch().cat([a, b, c], -1)
