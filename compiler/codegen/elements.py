"""Works out which elements of which tensors one iteration of a loop nest needs."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from compiler.ir.domain import IterDomain
from compiler.ir.graph import Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.index import ZERO, Index
from compiler.ir.operations import feeding_axes
from compiler.ir.solver import Solution


@dataclass(frozen=True)
class Element:
    """A tensor at one logical index."""

    tensor: Tensor
    index: tuple[Index, ...]

    @staticmethod
    def at(tensor: Tensor, indices: Mapping[IterDomain, Index]) -> Element:
        return Element(tensor, tuple(indices[axis] for axis in tensor.axes))

    @property
    def on_axes(self) -> dict[IterDomain, Index]:
        return dict(zip(self.tensor.axes, self.index, strict=True))

    @property
    def address(self) -> Index:
        """Its offset in global memory, in elements."""
        layout, indices = self.tensor.layout, self.on_axes
        return sum((indices[axis] * layout.stride(axis) for axis in layout.moving_axes), ZERO)


@dataclass(frozen=True)
class Step:
    """An element with its operands, or with none if it is read from memory."""

    element: Element
    operands: tuple[Element | Scalar, ...] = ()


def operands_of(
    operation: Operation, indices: Mapping[IterDomain, Index]
) -> tuple[Element | Scalar, ...]:
    """What an operation reads, given the indices of its result's root axes."""

    def operand(value: Value) -> Element | Scalar:
        if isinstance(value, Scalar):
            return value
        fed = zip(value.axes, feeding_axes(operation, value), strict=True)
        return Element(value, tuple(ZERO if a.is_broadcast() else indices[root] for a, root in fed))

    return tuple(operand(value) for value in operation.inputs)


def plan_elements(results: Mapping[Tensor, Solution], buffered: Container[Value]) -> list[Step]:
    """The steps that compute the results, each after its operands and each only once."""
    wanted: dict[Tensor, dict[Element, None]] = {
        tensor: {Element.at(tensor, solution.indices): None} for tensor, solution in results.items()
    }
    steps = []
    for operation in reversed(
        operations_for(results, lambda v: v in buffered and v not in results)
    ):
        tensor = operation.output
        assert isinstance(tensor, Tensor), "a kernel's scalars are computed before its launch"
        for element in wanted.pop(tensor):
            indices = results[tensor].indices if tensor.is_reduction else element.on_axes
            operands = operands_of(operation, indices)
            steps.append(Step(element, operands))
            for operand in operands:
                if isinstance(operand, Element):
                    wanted.setdefault(operand.tensor, {})[operand] = None
    steps += [Step(element) for elements in wanted.values() for element in elements]
    return steps[::-1]
