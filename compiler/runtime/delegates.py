"""The ops of `ir/delegated.py`, in each array library. Every result is row-major."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np

from compiler.ir.delegated import SCANS
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.runtime.arrays import Array, CuPy, Library, PyTorch


def delegate(operation: Operation, library: Library) -> Callable[..., Array]:
    """A function from the op's operands to its result."""
    compute = _in_pytorch if isinstance(library, PyTorch) else _in_numpy
    bound = functools.partial(compute, library.module, operation)
    if not isinstance(library, CuPy):
        return bound

    def on_its_gpu(*operands: Array) -> Array:
        with library.module.cuda.Device(library.gpu):
            return bound(*operands)

    return on_its_gpu


def _in_pytorch(torch: ModuleType, op: Operation, x: Array, values: Array = None) -> Array:
    assert isinstance(op.output, Tensor)
    (dim,), shape, x = op.dims, op.output.shape, x.detach()
    match op.name:
        case "argsort":
            order = x.argsort(dim=dim, descending=bool(op.numbers[0]), stable=True)
            result = order.narrow(dim, 0, shape[dim])
        case "scatter_max":
            result = values.new_zeros(shape).scatter_reduce_(dim, x, values, "amax")
        case "cumsum" | "cumprod":
            result = getattr(torch, op.name)(x, dim, dtype=x.dtype)
        case _:
            result = getattr(torch, op.name)(x, dim).values
    return result.contiguous()


def _in_numpy(xp: ModuleType, op: Operation, x: Array, values: Array = None) -> Array:
    """Or in CuPy."""
    assert isinstance(op.output, Tensor)
    (dim,), shape, dtype = op.dims, op.output.shape, op.inputs[0].dtype
    before = (slice(None),) * dim
    match op.name:
        case "argsort":
            x = x.astype(dtype.widened.numpy, copy=False)
            if op.numbers[0]:  # ties stay in order if they are reversed twice
                result = x.shape[dim] - 1 - xp.flip(xp.argsort(xp.flip(x, dim), dim, "stable"), dim)
            else:
                result = xp.argsort(x, dim, "stable")
            result = result[*before, : shape[dim]]
        case "scatter_max":
            result, places = xp.zeros(shape, values.dtype), xp.ix_(*map(xp.arange, x.shape))
            if x.size:
                xp.maximum.at(result, (*places[:dim], x, *places[dim + 1 :]), values)
        case "cumsum" | "cumprod":
            # NumPy adds one term after another, so its errors would pile up in float32.
            is_serial = xp.__name__ == "numpy" and dtype.is_inexact
            wide = xp.promote_types(x.dtype, DataType.Double.numpy) if is_serial else x.dtype
            with np.errstate(all="ignore"):
                result = getattr(xp, op.name)(x, dim, wide).astype(x.dtype, copy=False)
        case _:  # CuPy cannot accumulate these, so each step doubles the reach
            result, combine = x.copy(), getattr(xp, SCANS[op.name])
            for reach in (2**step for step in range((shape[dim] - 1).bit_length())):
                later = (*before, slice(reach, None))
                result[later] = combine(result[*before, :-reach], result[later])
    return xp.ascontiguousarray(result)
