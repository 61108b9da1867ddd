"""Finds the mask in attention's scores: the conditions without which all of a tile's weights are 0.

Only a score of -inf counts. A finite one, however low, still has its share of a row that has no
other, so its tile cannot be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.elements import Element, Step
from compiler.ir.graph import Scalar
from compiler.ir.ops.record import Elementwise


@dataclass(frozen=True)
class Condition:
    """That a bool has the value `wanted`, or if that is None, that a float is not -inf."""

    element: Element
    wanted: bool | None


# Wherever any of these conditions fails, a value is -inf if the flag is set, and else 0.
_Masked = tuple[bool, tuple[Condition, ...]]
_Operand = Element | Scalar


def conditions_of(
    results: Sequence[Element], steps: Sequence[Step], are_scores: bool
) -> list[Condition]:
    """The conditions without which all the results are -inf if they `are_scores`, and else 0."""
    known, by_element = dict[_Operand, _Masked](), {step.element: step for step in steps}
    for step in steps:
        if found := _masked(step, known, by_element):
            known[step.element] = found
    first, *others = (_where(known, each, are_scores) for each in results)
    return [each for each in dict.fromkeys(first) if all(each in own for own in others)]


def _where(
    known: Mapping[_Operand, _Masked], operand: _Operand, is_lowest: bool
) -> tuple[Condition, ...]:
    own = known.get(operand)
    return own[1] if own and own[0] == is_lowest else ()


def _masked(
    step: Step, known: Mapping[_Operand, _Masked], steps: Mapping[Element, Step]
) -> _Masked | None:
    op, operands = step.element.tensor.definition, step.operands
    if op is None:  # as an additive mask is
        is_floating = step.element.tensor.dtype.is_floating
        return (True, (Condition(step.element, None),)) if is_floating else None
    if step.is_read or not (isinstance(op.kind, Elementwise) or op.may_view):
        return None
    constants = [_constant(each, steps) for each in operands]
    lowest, zero = ([_where(known, each, flag) for each in operands] for flag in (True, False))
    if op.may_view or op.name == "set" or (op.name == "cast" and op.output.dtype.itemsize > 1):
        return known.get(operands[0]) if op.output.dtype.is_floating else None
    match op.name:
        case "where" if -math.inf in constants[1:] and isinstance(test := operands[0], Element):
            is_kept = constants[2] == -math.inf
            return True, (Condition(test, is_kept), *lowest[1 if is_kept else 2])
        case "where" if 0 in constants[1:]:
            return False, zero[1] + zero[2]
        case "mul" | "fma" if lowest[0] and (constants[1] or 0) > 0:
            return True, lowest[0] + (lowest[2] if op.name == "fma" else ())
        case "add" | "sub" | "fma" if zero[0] and zero[-1]:
            return False, tuple(each for each in zero[0] if each in zero[-1])
        case "add" | "fma":
            return True, lowest[-1] + (lowest[0] if op.name == "add" else ())
        case "sub":
            return True, lowest[0]
        case "probability":
            return False, lowest[0]
        case "mul":
            return False, zero[0] + zero[1]
        case "neg" | "div" | "truediv":
            return False, zero[0]
    return None


def _constant(operand: _Operand, steps: Mapping[Element, Step]) -> float | None:
    """An operand's value, if that is a constant."""
    if isinstance(operand, Scalar):
        return None if operand.constant is None else operand.constant.real
    step, op = steps[operand], operand.tensor.definition
    if op is None or step.is_read or not (op.may_view or op.name in ("full", "set", "cast")):
        return None
    # A cast may round any other value to one of these, or away from them.
    value, dtype = _constant(step.operands[0], steps), operand.tensor.dtype
    return value if value in (0, -math.inf) and dtype.itemsize > 1 and dtype.is_floating else None
