"""Matmuls of int8 or int4 weights, or of 8-bit floats. Most are followed by the same in PyTorch."""

from __future__ import annotations

from dataclasses import replace

from autotune.workloads.programs import functional
from autotune.workloads.workload import Workload, dense
from compiler import ops
from compiler.frontend.traced import Traced
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.sizes import ceil_div
from compiler.runtime.arrays import Array

GROUP = 128  # elements along K that share a scale
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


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


def packed(x: Traced, w: Traced, scales: Traced, zeros: Traced) -> Traced:
    fields = ops.cat([(w & 15)[:, :, None], (w >> 4)[:, :, None]], -1).reshape(*scales.shape, -1)
    groups = (fields.to(x.dtype) - zeros[:, :, None]) * scales[:, :, None]
    return ops.linear(x, groups.reshape(w.shape[0], -1))


def torch_packed(x: Array, w: Array, scales: Array, zeros: Array) -> Array:
    import torch

    fields = torch.stack([w & 15, w >> 4], -1).reshape(*scales.shape, -1)
    groups = (fields.to(x.dtype) - zeros[:, :, None]) * scales[:, :, None]
    return functional().linear(x, groups.reshape(w.shape[0], -1))


def int4_linear(name: str, tokens: int, n: int, k: int) -> Workload:
    """A linear layer with two weights in each byte, and a scale and a zero point for each group."""
    w, each_group = dense(n, k // 2, dtype=DataType.UInt8), dense(n, k // GROUP)
    return Workload.of(name, packed, dense(tokens, k), w, each_group, each_group)


def awq(x: Traced, w: Traced, scales: Traced, zeros: Traced) -> Traced:
    def fields(words: Traced) -> Traced:
        pieces = [(words[:, :, None] >> shift) & 15 for shift in _AWQ_SHIFTS]
        return ops.cat(pieces, -1).reshape(scales.shape[0], -1, scales.shape[1])

    groups = (fields(w) - fields(zeros)).to(x.dtype) * scales[:, None]
    return x @ groups.reshape(w.shape[0], -1)


def torch_awq(x: Array, w: Array, scales: Array, zeros: Array) -> Array:
    import torch

    def fields(words: Array) -> Array:
        pieces = [(words >> shift) & 15 for shift in _AWQ_SHIFTS]
        return torch.stack(pieces, -1).reshape(scales.shape[0], -1, scales.shape[1])

    groups = (fields(w) - fields(zeros)).to(x.dtype) * scales[:, None]
    return x @ groups.reshape(w.shape[0], -1)


def awq_linear(name: str, tokens: int, n: int, k: int) -> Workload:
    """A linear layer in AWQ's layout: eight weights along N in each word, and zero points too."""
    w, zeros = (dense(rows, n // 8, dtype=DataType.Int32) for rows in (k, k // GROUP))
    return Workload.of(name, awq, dense(tokens, k), w, dense(k // GROUP, n), zeros)


def nf4(x: Traced, w: Traced, scales: Traced, table: Traced) -> Traced:
    fields = ops.cat([(w >> 4)[:, :, None], (w & 15)[:, :, None]], -1).reshape(*scales.shape, -1)
    groups = table[fields.to(DataType.Int)] * scales[:, :, None]
    return ops.linear(x, groups.reshape(w.shape[0], -1))


def torch_nf4(x: Array, w: Array, scales: Array, table: Array) -> Array:
    import torch

    fields = torch.stack([w >> 4, w & 15], -1).reshape(*scales.shape, -1)
    groups = table[fields.long()] * scales[:, :, None]
    return functional().linear(x, groups.reshape(w.shape[0], -1))


def nf4_linear(name: str, tokens: int, n: int, k: int) -> Workload:
    """A linear layer whose 4-bit weights index a table, with a scale for each 64 of them."""
    w = dense(n, k // 2, dtype=DataType.UInt8)
    return Workload.of(name, nf4, dense(tokens, k), w, dense(n, k // 64), dense(16))


def scaled(a: Traced, b: Traced, of_a: Traced, of_b: Traced, is_fast: bool) -> Traced:
    return ops.scaled_mm(a, b, of_a, of_b, fast_accum=is_fast)[0]


def torch_scaled(a: Array, b: Array, of_a: Array, of_b: Array, is_fast: bool) -> Array:
    import torch

    return torch._scaled_mm(a, b, of_a, of_b, out_dtype=torch.bfloat16, use_fast_accum=is_fast)


def float8_matmul(name: str, a: ArraySpec, b: ArraySpec, scaling: str, is_fast: bool) -> Workload:
    """A matmul with a scale for each of its "tensors", "rows" or "blocks"."""
    (m, k), n = a.shape, b.shape[1]
    blocks = ceil_div(k, GROUP)
    shapes = {
        "tensors": ((1, 1), (1, 1)),
        "rows": ((m, 1), (1, n)),
        "blocks": ((m, blocks), (blocks, ceil_div(n, GROUP))),
    }
    scales = [dense(*shape, dtype=DataType.Float) for shape in shapes[scaling]]
    if scaling == "blocks":
        scales = [replace(each, strides=(1, each.shape[0])) for each in scales]
    return Workload.of(name, scaled, a, b, *scales, is_fast)


def scaled_after(x: Traced, w: Traced, scales: Traced) -> Traced:
    return (x @ w.to(x.dtype)) * scales
