"""A key that is equal for two graphs exactly when they compute the same thing in the same way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from compiler.ir.graph import Amount, Fusion, Generic, Scalar, Tensor, Value, operations_for


def structure(fusion: Fusion) -> Hashable:
    """A hashable key of a fusion's ops, dtypes and constants. It leaves out the inputs' shapes."""
    return _structure(fusion.inputs, fusion.outputs)


def _structure(inputs: Sequence[Value], results: Sequence[Value]) -> Hashable:
    numbers: dict[Value, int] = {}

    def refer(value: Value | Amount) -> Hashable:
        if not isinstance(value, Scalar | Tensor):
            return value
        if isinstance(value, Scalar) and value.constant is not None:
            return value.dtype, repr(value.constant)
        order = value.order if isinstance(value, Tensor) else None
        return numbers.setdefault(value, len(numbers)), value.dtype, order

    return (
        tuple(map(refer, inputs)),
        tuple(
            (
                op.kind,
                op.dims,
                op.flags,
                op.generic and _of_generic(op.generic),
                *map(refer, (*op.outputs, *op.inputs, -1, *op.amounts)),
            )
            for op in operations_for(results)
        ),
        tuple(map(refer, results)),
    )


def _of_generic(generic: Generic) -> Hashable:
    indices = [index for each in generic.maps for index in each]
    graph = _structure([*generic.loops, *generic.parameters], [*indices, generic.result])
    return graph, tuple(map(len, generic.maps)), generic.reduces, generic.is_einsum
