"""Linear layers with what follows them in a transformer, each followed by the same in PyTorch."""

from __future__ import annotations

import math

from autotune.workloads.programs import functional, torch
from compiler import DataType, ops
from compiler.frontend.traced import Traced
from compiler.runtime.arrays import Array


def biased(x: Traced, w: Traced, bias: Traced) -> Traced:
    return ops.linear(x, w, bias)


def torch_biased(x: Array, w: Array, bias: Array) -> Array:
    return functional().linear(x, w, bias)


def gelu(x: Traced, w: Traced, bias: Traced, approximate: str) -> Traced:
    return ops.gelu(ops.linear(x, w, bias), approximate)


def torch_gelu(x: Array, w: Array, bias: Array, approximate: str) -> Array:
    return functional().gelu(functional().linear(x, w, bias), approximate=approximate)


def cublaslt_gelu(x: Array, w: Array, bias: Array, approximate: str) -> Array:
    """`gelu` as one call of cuBLASLt, whose GELU is always the tanh approximation."""
    return torch()._addmm_activation(bias, x, w.T, use_gelu=True)


def training_gelu(x: Traced, w: Traced, bias: Traced, approximate: str) -> tuple[Traced, Traced]:
    before = ops.linear(x, w, bias)
    return ops.gelu(before, approximate), before


def torch_training_gelu(x: Array, w: Array, bias: Array, approximate: str) -> tuple[Array, Array]:
    before = functional().linear(x, w, bias)
    return functional().gelu(before, approximate=approximate), before


def gelu_gradient(grad: Traced, w: Traced, before: Traced) -> Traced:
    """The gradient through the down projection, and then through the approximate GELU."""
    scale, square = math.sqrt(2 / math.pi), before * before
    tanh = ops.tanh(before * (scale + 0.044715 * scale * square))
    slope = scale + 3 * 0.044715 * scale * square
    return (grad @ w) * 0.5 * (1 + tanh + before * (1 - tanh * tanh) * slope)


def torch_gelu_gradient(grad: Array, w: Array, before: Array) -> Array:
    return torch().ops.aten.gelu_backward(grad @ w, before, approximate="tanh")


def gelu_backward(grad: Traced, w: Traced, before: Traced) -> Traced:
    """The same gradient by GELU's own derivative, which is what `torch.compile` hands over."""
    slope = ops.gelu_tanh_derivative(ops.cast(before, DataType.Float))
    return ((grad @ w) * slope).to(grad.dtype)


torch_gelu_backward = torch_gelu_gradient


def residual(x: Traced, w: Traced, hidden: Traced, bias: Traced | None = None) -> Traced:
    return hidden + ops.linear(x, w, bias)


def torch_residual(x: Array, w: Array, hidden: Array, bias: Array | None = None) -> Array:
    return hidden + functional().linear(x, w, bias)


def scaled_residual(x: Traced, w: Traced, hidden: Traced, bias: Traced, scale: Traced) -> Traced:
    return hidden + scale * ops.linear(x, w, bias)


def torch_scaled_residual(x: Array, w: Array, hidden: Array, bias: Array, scale: Array) -> Array:
    return hidden + scale * functional().linear(x, w, bias)


def swiglu(x: Traced, gate: Traced, up: Traced) -> Traced:
    return ops.silu(ops.linear(x, gate)) * ops.linear(x, up)


def torch_swiglu(x: Array, gate: Array, up: Array) -> Array:
    return functional().silu(functional().linear(x, gate)) * functional().linear(x, up)
