"""Decides how a thread accumulates one reduction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.expressions import combined, literal
from compiler.codegen.stages import Loop, Stage, serial_axes, spread_axes
from compiler.codegen.tiles import iterations, subscripts
from compiler.ir.domain import ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.ops.record import OnlineField, OpDef, Reduction
from compiler.ir.sizes import is_symbolic

_MOST_PLAIN_ADDITIONS = 256  # the most serial additions of single terms to a float accumulator
_MOST_SUMMED_DIRECTLY = 64  # up to this many terms go straight into the accumulator


@dataclass(frozen=True)
class Accumulator:
    """What a thread accumulates for a reduction, or for several that are fields of one state."""

    name: str
    op: OpDef
    dtype: DataType
    term: Element
    # For a sum of float products: the two factors, which go into one fma.
    factors: tuple[Element | Scalar, ...]
    depth: int  # the loop depth at which it starts and ends, outside its first reduced loop
    # The unreduced loops inside that depth. Each of their iterations has its own accumulator.
    kept: tuple[Loop, ...]
    # If each serial iteration's tile is first reduced on its own: the tile's unreduced loops.
    iteration: tuple[Loop, ...] | None
    # If the tile's terms are collected in an array, to be merged at once: its reduced loops.
    batch: tuple[Loop, ...] | None
    sums_lanes: bool  # whether each vector is first summed on its own
    shared_by: tuple[ParallelType, ...]  # the launch dimensions that it is all-reduced over

    @property
    def state(self) -> str | None:
        """The name of the running state's C++ struct, or None for a plain reduction."""
        return self.op.state if isinstance(self.op, OnlineField) else None

    @property
    def kind(self) -> str:
        """The accumulator's C++ type."""
        return f"ft::{self.state}<{self.dtype.cuda}>" if self.state else self.dtype.cuda

    @property
    def size(self) -> int:
        """The bytes of one accumulator."""
        return self.dtype.itemsize * (
            len(self.op.fields) if isinstance(self.op, OnlineField) else 1
        )

    @property
    def identity(self) -> str:
        if not isinstance(self.op, Reduction):
            return f"{self.kind}{{}}"
        return literal(self.op.identity(self.dtype), self.dtype)

    @property
    def value(self) -> str:
        """The C++ for the accumulator, inside its kept loops."""
        return f"{self.name}_acc{subscripts(self.kept)}"

    @property
    def iteration_value(self) -> str:
        """The C++ for what a tile's terms go into: the iteration's accumulator, or else `value`."""
        return (
            self.value
            if self.iteration is None
            else f"{self.name}_iteration{subscripts(self.iteration)}"
        )

    @property
    def combiner(self) -> str:
        """The name of the C++ lambda that does what `combined` does."""
        return f"{self.name}_combine"

    def combined(self, a: str, b: str) -> str:
        """The C++ that combines two partial results."""
        if not isinstance(self.op, Reduction):
            return f"ft::merge({a}, {b})"
        return combined(self.op.combine, self.dtype, a, b)


def factors_of(
    tensor: Tensor, term: Element, steps: Sequence[Step]
) -> tuple[Element | Scalar, ...]:
    """The two factors of a reduction's term, if it is a sum of float products."""
    op, product = tensor.definition, term.tensor.definition
    if not (op and product and product.name == "mul" and tensor.dtype.is_floating):
        return ()
    factors = next(step.operands for step in steps if step.element == term)
    is_sum = isinstance(op.kind, Reduction) and op.kind.combine == "add"
    are_tensors = all(isinstance(each, Element) for each in factors)
    return factors if is_sum and (are_tensors or product.is_rescaling) else ()


def plan_accumulators(names: Mapping[Value, str], stage: Stage) -> dict[Tensor, Accumulator]:
    return {each: _plan(each, names[each], stage) for each in stage.reductions}


def _plan(tensor: Tensor, name: str, stage: Stage) -> Accumulator:
    """Decides how each thread accumulates the reduction `tensor` in this stage."""
    assert tensor.definition is not None
    operands = {step.element: step.operands for step in stage.steps}
    term, *_ = operands[Element.at(tensor, stage.solution.indices)]
    assert isinstance(term, Element)
    op, dtype = tensor.definition.kind, tensor.dtype.widened
    state = op.state if isinstance(op, OnlineField) else None
    is_float_sum = isinstance(op, Reduction) and op.combine == "add" and dtype.is_inexact
    factors = factors_of(tensor, term, stage.steps)
    is_reduced = [axis.is_reduction() for axis in serial_axes(tensor.loop)]
    depth = min([*(n for n, each in enumerate(is_reduced) if each), stage.tile_start])

    def loops(start: int, stop: int | None, reduced: bool) -> tuple[Loop, ...]:
        pairs = list(zip(stage.loops, is_reduced, strict=True))[start:stop]
        return tuple(loop for loop, each in pairs if each == reduced)

    # Rounding errors pile up along a serial loop, so in a long sum each iteration is first summed
    # on its own.
    serial, in_tile = loops(0, stage.tile_start, True), loops(stage.tile_start, None, True)
    count = (
        math.inf
        if any(is_symbolic(loop.variable.extent) for loop in serial)
        else iterations(serial)
    )
    is_long = bool(in_tile) or count > _MOST_PLAIN_ADDITIONS
    is_long &= not (
        stage.bounds or tensor.loads_patches
    )  # whose loops are short, and registers few
    sums_each_iteration = (
        is_float_sum and is_long and count * iterations(in_tile) > _MOST_SUMMED_DIRECTLY
    )
    # A Moments state is centred on its first term, and only a merge moves it toward the mean.
    sums_each_iteration |= state == "Moments"
    batch = in_tile if state == "Exponentials" else None
    sums_each_iteration = batch is not None or (sums_each_iteration and bool(serial))
    iteration = loops(stage.tile_start, None, False) if sums_each_iteration else None
    shared_by = tuple(axis.parallel for axis in spread_axes(tensor.loop) if axis.is_reduction())
    kept = loops(depth, None, False)
    has_lanes = any(loop.variable.is_lane for loop in in_tile)
    sums_lanes = is_float_sum and has_lanes and not factors
    return Accumulator(
        name, op, dtype, term, factors, depth, kept, iteration, batch, sums_lanes, shared_by
    )
