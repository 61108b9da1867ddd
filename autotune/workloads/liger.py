"""Liger-Kernel's versions of the normalizations, an optional peer of `autotune bench`.

Its cross-entropy waits for the GPU, so it cannot be timed in a graph, and its softmax takes only
the last axis. The calls are those of version 0.8.
"""

from __future__ import annotations

import importlib

from autotune.workloads.normalizations import EPSILON
from compiler.runtime.arrays import Array

_LLAMA_CASTS = 0  # it computes in float32, as we do


def _module(name: str) -> Array:
    return importlib.import_module(f"liger_kernel.ops.{name}")


def _settings(x: Array) -> Array:
    return _module("utils").calculate_settings(x.shape[-1])


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _module("layer_norm").layer_norm_forward(x, weight, bias, EPSILON)[0]


def layer_norm_backward(grad: Array, x: Array, weight: Array, *saved: Array) -> Array:
    statistics = (each.view(-1) for each in saved)
    return _module("layer_norm").layer_norm_backward(grad, x, weight, weight, *statistics)


def rms_norm(x: Array, weight: Array) -> Array:
    return _module("rms_norm").rms_norm_forward(x, weight, EPSILON, 0.0, _LLAMA_CASTS, None)[0]


def rms_norm_backward(grad: Array, x: Array, weight: Array, rstd: Array) -> Array:
    backward, saved = _module("rms_norm").rms_norm_backward, (x, weight, rstd.view(-1))
    return backward(grad, *saved, 0.0, _LLAMA_CASTS, *_settings(x), in_place=False, row_mode=None)


def add_rms_norm(x: Array, residual: Array, weight: Array) -> Array:
    forward = _module("fused_add_rms_norm").fused_add_rms_norm_forward
    return forward(x, residual, weight, EPSILON, 0.0, _LLAMA_CASTS)[:2]


def add_rms_norm_backward(
    grad: Array, residual_grad: Array, total: Array, weight: Array, rstd: Array
) -> Array:
    backward = _module("fused_add_rms_norm").fused_add_rms_norm_backward
    tensors = grad, residual_grad, total, weight, rstd.view(-1)
    found = backward(*tensors, 0.0, _LLAMA_CASTS, *_settings(total), num_stages=2, in_place=False)
    return found[1:]


def softmax(x: Array, dim: tuple[int]) -> Array:
    return _module("softmax")._softmax_forward(x)[0]


def softmax_backward(grad: Array, y: Array, dim: tuple[int]) -> Array:
    return _module("softmax")._softmax_backward(grad, y, *_settings(y), multi_block_launch=False)
