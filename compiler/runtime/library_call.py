"""Evaluates a segment of views and at most one product with the caller's array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.ir.graph import Fusion
from compiler.passes.concretize import ArraySpec
from compiler.runtime.libraries import Allocator, Array, Library


def library_call(fusion: Fusion, library: Library, allocator: Allocator) -> Callable[..., Array]:
    operations, (output,) = fusion.operations(), fusion.outputs
    allocate = allocator(ArraySpec.of(output))

    def call(*arguments: Array) -> Array:
        arrays = dict(zip(fusion.inputs, arguments, strict=True))
        for operation in operations:
            first, *others = [arrays[value] for value in operation.inputs]
            if operation.name == "permute":
                result = library.permute(first, operation.dims)
            elif operation.name == "broadcast":
                result = first[_new_axes(first.ndim, operation.dims)]
            else:
                second, bias = others[0], others[1] if len(others) > 1 else None
                if operation.name == "linear" and second.ndim == 2:
                    second = second.T
                library.product(first, second, bias, result := allocate())
            arrays[operation.output] = result
        return arrays[output]

    return call


def _new_axes(rank: int, added: Sequence[int]) -> tuple[slice | None, ...]:
    return tuple(None if place in added else slice(None) for place in range(rank + len(added)))
