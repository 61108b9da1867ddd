"""Linear layers with int8 weights. Those of the suite are followed by the same in PyTorch."""

from __future__ import annotations

from autotune.workloads.programs import functional
from autotune.workloads.workload import Workload, dense
from compiler import ops
from compiler.frontend.traced import Traced
from compiler.ir.dtypes import DataType
from compiler.runtime.arrays import Array


def per_channel(x: Traced, w: Traced, scales: Traced) -> Traced:
    return ops.linear(x, w.to(x.dtype) * scales[:, None])


def torch_per_channel(x: Array, w: Array, scales: Array) -> Array:
    return functional().linear(x, w.to(x.dtype) * scales[:, None])


def per_group(x: Traced, w: Traced, scales: Traced) -> Traced:
    groups = w.reshape(*scales.shape, -1).to(x.dtype)
    return ops.linear(x, (groups * scales[:, :, None]).reshape(*w.shape))


def torch_per_group(x: Array, w: Array, scales: Array) -> Array:
    groups = w.reshape(*scales.shape, -1).to(x.dtype)
    return functional().linear(x, (groups * scales[:, :, None]).reshape(*w.shape))


def int8_linear(name: str, tokens: int, n: int, k: int, group: int | None = None) -> Workload:
    """An int8 linear layer, with a scale for each `group` weights along K, or else each row."""
    x, w = dense(tokens, k), dense(n, k, dtype=DataType.Int8)
    if group is None:
        return Workload.of(name, per_channel, x, w, dense(n))
    return Workload.of(name, per_group, x, w, dense(n, k // group))


def scaled_after(x: Traced, w: Traced, scales: Traced) -> Traced:
    return (x @ w.to(x.dtype)) * scales
