"""Gives a symbolic fusion the sizes and strides of one call, by replaying it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Fusion, Scalar, Tensor, Value
from compiler.ir.index import Dynamic
from compiler.ir.replay import replay


@dataclass(frozen=True)
class ArraySpec:
    """All that the compiler knows of an array."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = MAX_ALIGNMENT  # of its first element, in bytes

    @staticmethod
    def of(tensor: Tensor) -> ArraySpec:
        return ArraySpec(tensor.dtype, tensor.shape, tensor.strides, tensor.layout.alignment)


def concretize(fusion: Fusion, arguments: Sequence[object]) -> Fusion:
    """`arguments` has an `ArraySpec` of the right rank for each tensor input."""
    inputs: dict[Value, Value] = {}
    for value, argument in zip(fusion.inputs, arguments, strict=True):
        if isinstance(value, Tensor):
            assert isinstance(argument, ArraySpec)
            inputs[value] = _concrete_input(value, argument)
        else:
            inputs[value] = Scalar(value.dtype)
    return replay(inputs, fusion.outputs)


def _concrete_input(tensor: Tensor, spec: ArraySpec) -> Tensor:
    axes = tuple(
        IterDomain(1 if size == 1 else Dynamic(size), declared.kind)
        for declared, size in zip(tensor.axes, spec.shape, strict=True)
    )
    strides = [
        0 if size == 1 else stride if stride in (0, 1) else Dynamic(stride)
        for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    return Tensor(tensor.dtype, axes, allocation=Allocation.strided(axes, strides, spec.alignment))
