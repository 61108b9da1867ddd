"""The ops that make a tensor from scalars. Their amounts are its shape.

| op | operands | element number n is |
| --- | --- | --- |
| full | a value | that value |
| iota | | n |
| philox | a seed and a stream, which concretization adds if they are left out | a uniform float |
"""

from __future__ import annotations

import numpy as np

from compiler.ir import reference
from compiler.ir.domain import Axes
from compiler.ir.graph import Operation, as_tensor
from compiler.ir.ops.record import Source, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, check_sizes, new_axis


def _shape_axes(request: Request) -> Axes:
    check_sizes(request, 0)
    return tuple(map(new_axis, request.amounts))


def _no_axes(op: Operation, place: int) -> list[int | None]:
    return [None] * as_tensor(op.inputs[place]).rank


def _full(op: Operation, value: Values) -> Values:
    return np.broadcast_to(value, as_tensor(op.output).shape)


def _iota(op: Operation) -> Values:
    result = as_tensor(op.output)
    return np.arange(result.size).reshape(result.shape)


def _philox(op: Operation, seed: Values, stream: Values) -> Values:
    result = as_tensor(op.output)
    return reference.uniform(int(seed), int(stream), result.size).reshape(result.shape)


register(Source(name="full", axes=_shape_axes, reference=_full, axis_map=_no_axes))
register(Source(name="iota", axes=_shape_axes, reference=_iota))
register(
    Source(name="philox", axes=_shape_axes, reference=_philox, axis_map=_no_axes, instructions=16)
)
