"""A region: the part of a model that becomes one fusion."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.model import base, elements, family, is_padded
from compiler.ir.ops.imported import Family

BOUNDARIES = (Family.EXTERN, Family.MATMUL, Family.FUSION, Family.STORE)


@dataclass(eq=False)
class Group:
    """The operations of a region that is still being formed."""

    stage: int
    operations: list[Operation] = field(default_factory=list)
    is_boundary: bool = False  # whether it runs as its stage's boundary, and not before that

    @property
    def position(self) -> int:
        """Its place in the order. Groups with the same place do not depend on each other."""
        return 2 * self.stage + self.is_boundary

    @property
    def bases(self) -> dict[Value, None]:
        return {base(operand): None for op in self.operations for operand in op.inputs}

    @property
    def outline(self) -> tuple[str, ...] | None:
        """The names of its ops, unless its launches could not be merged with another group's."""
        if {*map(family, self.operations)} & {*BOUNDARIES, Family.RANDOM}:
            return None
        return tuple(sorted(op.name for op in self.operations))

    @property
    def size(self) -> int:
        return max(elements(each) for op in self.operations for each in (*op.inputs, *op.outputs))


@dataclass(eq=False)
class Region:
    """Some composite ops, and the values that they read from memory and store there."""

    operations: list[Operation]  # with the views and sources that they read, which others may have
    inputs: list[Value]
    outputs: list[Tensor]

    @property
    def padded(self) -> list[Tensor]:
        """The outputs with gaps between their rows, for each of which it is given a buffer."""
        return list(filter(is_padded, self.outputs))

    def key(self) -> Hashable:
        """A key that is equal for regions which may share a fusion, such as those of two layers."""
        results = [each for op in self.operations for each in op.outputs]
        numbers = {value: number for number, value in enumerate((*self.inputs, *results))}
        return (
            *[ArraySpec.of(v) if isinstance(v, Tensor) else v.dtype for v in self.inputs],
            *[(op.kind, *map(numbers.__getitem__, op.inputs)) for op in self.operations],
            *[(each.dtype, each.shape) for each in results if isinstance(each, Tensor)],
            *[(numbers[each], ArraySpec.of(each)) for each in self.outputs],
        )
