"""The grouped matmuls of a layer of experts, each followed by the same in PyTorch."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from autotune.workloads.matmuls import matrix
from autotune.workloads.programs import functional
from autotune.workloads.workload import Workload, dense
from compiler import ops
from compiler.frontend.traced import Traced
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.runtime.arrays import Array


def grouped(a: Traced, b: Traced, offsets: Traced) -> Traced:
    return cast(Traced, ops.grouped_mm(a, b, offsets))  # which is a tuple only with scales


def torch_grouped(a: Array, b: Array, offsets: Array) -> Array:
    import torch

    return torch._grouped_mm(a, b, offsets)


def gated(x: Traced, tokens: Traced, w: Traced, offsets: Traced) -> Traced:
    both, half = grouped(x[tokens], w, offsets), w.shape[2] // 2
    return ops.silu(both[:, :half]) * both[:, half:]


def torch_gated(x: Array, tokens: Array, w: Array, offsets: Array) -> Array:
    gate, up = torch_grouped(x[tokens], w, offsets).chunk(2, -1)
    return functional().silu(gate) * up


def grouped_matmul(name: str, a: ArraySpec, b: ArraySpec, groups: int) -> Workload:
    """The rows of A in groups, each by its own matrix that lies as `b` does."""
    each = replace(b, shape=(groups, *b.shape), strides=(b.shape[0] * b.shape[1], *b.strides))
    return Workload.of(name, grouped, a, each, dense(groups, dtype=DataType.Int32))


def layer(
    name: str, tokens: int, rows: int, hidden: int, inner: int, experts: int
) -> list[Workload]:
    """A layer's two matmuls, and the gradient of the second one's weights."""
    offsets, chosen = dense(experts, dtype=DataType.Int32), dense(rows, dtype=DataType.Int)
    up = matrix(hidden, 2 * inner, "N", DataType.BFloat16, experts)
    down = matrix(inner, hidden, "N", DataType.BFloat16)
    gradient = matrix(hidden, rows, "N", DataType.BFloat16)
    return [
        Workload.of(f"{name}_up_{tokens}", gated, dense(tokens, hidden), chosen, up, offsets),
        grouped_matmul(f"{name}_down_{tokens}", dense(rows, inner), down, experts),
        Workload.of(f"{name}_weight_grad_{tokens}", grouped, gradient, dense(rows, inner), offsets),
    ]
