"""Joins the programs of a fusion's segments into the one that a call runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compiler.ir.graph import Fusion, Scalar, Tensor, operations_for
from compiler.ir.sizes import is_symbolic
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program, Routine, ScalarArithmetic
from compiler.passes.bundles import Member
from compiler.passes.segments import Segment


def assemble(fusion: Fusion, parts: Sequence[tuple[Segment | Member, Program]]) -> Program:
    """The launch program of a whole fusion, from each segment or wave and its program.

    Scalar arithmetic and the checks of arguments come before any launch, so that a call which they
    refuse has written nothing.
    """
    builder = ProgramBuilder(fusion.inputs)
    first = functools.partial(builder.call, is_on_host=True)
    read = dict.fromkeys(value for segment, _ in parts for value in segment.inputs)
    if scalars := tuple(value for value in read if isinstance(value, Scalar)):
        arithmetic = ScalarArithmetic(_given_numbers(scalars), scalars)
        operands = [
            s.definition.numbers[0] if s.definition else builder.slot(s) for s in arithmetic.inputs
        ]
        first(arithmetic, operands, scalars, returns_sequence=True)
    for divisor in _scalar_divisors(fusion):
        first(Routine.CHECK_DIVISOR, [builder.slot(divisor) if divisor in read else 0])
    if fusion.seed is not None:
        first(Routine.DRAW_SEED, results=[fusion.seed])
    for target in fusion.updates().values():
        first(Routine.CLAIM_FOR_WRITING, [builder.slot(target)])
    return in_sequence(fusion, parts, builder)


def in_sequence(
    fusion: Fusion,
    parts: Sequence[tuple[Segment | Member, Program]],
    builder: ProgramBuilder | None = None,
) -> Program:
    """The program that runs each part's in turn, after any steps that `builder` has."""
    builder = builder or ProgramBuilder(fusion.inputs)
    for part, program in parts:
        builder.include(program, part.inputs, part.outputs)
    return builder.finish(fusion.outputs)


def _given_numbers(scalars: Sequence[Scalar]) -> tuple[Scalar, ...]:
    """The scalar inputs and symbolic sizes that are among `scalars`, or that those come from."""
    involved = [*scalars, *(value for op in operations_for(scalars) for value in op.inputs)]
    return tuple(
        value for value in dict.fromkeys(involved) if isinstance(value, Scalar) and _is_given(value)
    )


def _is_given(scalar: Scalar) -> bool:
    if (op := scalar.definition) is None:
        return scalar.constant is None
    return op.name == "size" and is_symbolic(op.numbers[0])


def _scalar_divisors(fusion: Fusion) -> list[Scalar]:
    """The scalars that integer tensors are divided by, except for nonzero constants."""
    divisors = dict.fromkeys(
        op.integer_divisor
        for op in fusion.operations()
        if op.integer_divisor and isinstance(op.output, Tensor) and op.output.size
    )
    return [each for each in divisors if isinstance(each, Scalar) and not each.constant]
