"""Helpers for formulas on stand-ins whose sizes are known."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.frontend.traced.operators import ops
from compiler.frontend.traced.stand_in import Traced
from compiler.ir.graph import Tensor, as_tensor
from compiler.ir.sizes import dynamic


def wide(x: Traced) -> Traced:
    return x.to(x.dtype.widened)


def held(x: Traced) -> Tensor:
    """The tensor of the graph that holds `x`, which for a narrow float may not be rounded yet."""
    return as_tensor(x._operand.value)


def sizes(x: Traced) -> list[int]:
    return list(as_tensor(x._operand.value).shape) if x.ndim else []


def count(x: Traced, dims: Sequence[int] | None) -> int:
    """The number of elements along `dims`, as a run-time number, so that sizes share a kernel."""
    return dynamic(math.prod(sizes(x) if dims is None else (sizes(x)[dim] for dim in dims)))


def reshaped(x: Traced, shape: Sequence[int]) -> Traced:
    """A reshape, which is a squeeze and a broadcast if only axes of size 1 come or go.

    The other axes then keep their identity, by which the schedulers match them.
    """
    old = sizes(x)
    if old == list(shape):
        return x
    if [n for n in old if n != 1] != [n for n in shape if n != 1]:
        return x.reshape(shape)
    x = ops.squeeze(x, [axis for axis, n in enumerate(old) if n == 1])
    return ops.broadcast(x, [n == 1 for n in shape])


def expanded(x: Traced, shape: Sequence[int]) -> Traced:
    return x if sizes(x) == list(shape) else ops.expand(x, shape)


def along(x: Traced, dim: int, rank: int) -> Traced:
    """A vector as axis `dim` of a tensor of this rank, broadcast along the other axes."""
    return ops.broadcast(x, [axis != dim % rank for axis in range(rank)])
