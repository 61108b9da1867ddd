"""Turns a graph's constants into run-time scalars, once two traces have differed in them.

Take `lambda p, g: p - math.sqrt(lr) * g`. Each value of `lr` is traced again, so Python may do
anything with the number. From the second trace on, the square root is an input of the graph, so
later values share one kernel.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from compiler.ir.graph import Fusion, Operation, Scalar, Value
from compiler.ir.structure import structure
from compiler.runtime.linker import Definition
from compiler.runtime.plan_cache import remember


@dataclass(frozen=True)
class _Seen:
    """The constants of the latest trace that had a given sequence of ops."""

    state: object
    constants: list[str]
    changing: frozenset[int]  # the places in that list which have ever differed


class ChangingConstants:
    """Remembers which constants have differed between the traces of one function."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, _Seen] = {}

    def lift(self, definition: Definition, state: object) -> Definition:
        """The definition with an input for each constant that changes. It edits the graph's ops.

        `state` identifies the values of all that the function names, and of the number arguments
        that it has read. Within one state, constants
        differ only with the arguments' sizes, and stay constants.
        """
        operations = definition.fusion.operations()
        uses = [(op, n) for op in operations for n, each in enumerate(op.inputs) if _can_lift(each)]
        constants = [repr(_constant(*use).constant) for use in uses]
        outline = tuple((op.name, *map(_can_lift, op.inputs)) for op in operations)
        last = self._seen.get(outline, _Seen(state, constants, frozenset()))
        changing = last.changing
        if last.state != state:
            changing |= {n for n, each in enumerate(constants) if each != last.constants[n]}
        remember(self._seen, outline, _Seen(state, constants, changing))

        inputs, numbers = list(definition.fusion.inputs), list(definition.numbers)
        for op, place in (uses[n] for n in sorted(changing)):
            constant = _constant(op, place)
            assert constant.constant is not None
            inputs.append(Scalar(constant.dtype))
            numbers.append(constant.constant)
            op.inputs = (*op.inputs[:place], inputs[-1], *op.inputs[place + 1 :])
        fusion = Fusion(inputs, definition.fusion.outputs)
        returned = repr(definition.finish(list(range(len(fusion.outputs)))))
        layouts = tuple(each.shape for each in definition.numbers)
        key = structure(fusion), returned, layouts
        return replace(definition, fusion=fusion, numbers=tuple(numbers), key=key)


def _can_lift(value: Value) -> bool:
    """Whether a value is a constant of a type that a kernel takes as an argument."""
    is_constant = isinstance(value, Scalar) and value.constant is not None
    return is_constant and not (value.dtype.is_narrow or value.dtype.is_complex)


def _constant(operation: Operation, place: int) -> Scalar:
    constant = operation.inputs[place]
    assert isinstance(constant, Scalar)
    return constant
