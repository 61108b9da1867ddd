"""The launches around a matmul's own: copies of its operands before, and pointwise work after."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.codegen.kernel import Order, generate
from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.operands import Matrix
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.schedulers import pointwise, transpose
from compiler.heuristics.space import Params
from compiler.ir.graph import Allocation, Fusion, Scalar, Tensor
from compiler.ir.layout import copy_of
from compiler.ir.operations import apply_to_tensors
from compiler.ir.replay import extract
from compiler.ir.sizes import typical
from compiler.ir.strides import padded_length
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Launchable, Program
from compiler.passes import matmul_rewrites

BYTES_A_US = 2.7e6  # the bytes that a pointwise kernel moves in a microsecond on an H100


@dataclass(frozen=True)
class Staging:
    """A matmul's segment, divided into copies of some operands and the work that reads them."""

    fusion: Fusion
    copies: tuple[Tensor, ...]
    rest: Fusion  # the matmul and its epilogue, whose last inputs are the copies

    @staticmethod
    def of(fusion: Fusion, copies: Mapping[int, Tensor]) -> Staging:
        """Divides a segment. `copies` maps an operand's position in the matmul to its copy."""
        rest = matmul_rewrites.with_stored_operands(fusion, copies) if copies else fusion
        return Staging(fusion, tuple(copies.values()), rest)

    def before(self, rest: Program, target: Target) -> Program:
        """A program that launches the copies' kernels, and then runs `rest`."""
        inputs, builder = self.fusion.inputs, ProgramBuilder(self.fusion.inputs)
        for copy in self.copies:
            builder.include(elementwise(Problem(extract(inputs, [copy]), target)), inputs, [copy])
        builder.include(rest, [*inputs, *self.copies], self.fusion.outputs)
        return builder.finish(self.fusion.outputs)


def padded(matrix: Matrix) -> Tensor:
    """A copy of an operand, in the same axis order, with its inner axis padded for TMA."""
    tensor = matrix.tensor
    length, widths = tensor.axes[matrix.inner].known_size, [0] * (2 * tensor.rank)
    widths[2 * matrix.inner + 1] = padded_length(length, tensor.dtype.itemsize) - length
    copy = copy_of(tensor)
    if any(widths):
        copy = apply_to_tensors(
            "pad", [tensor, Scalar(tensor.dtype, 0.0)], tensor.dtype, (), widths
        )
    copy.allocation = Allocation.dense(
        sorted(copy.axes, key=lambda a: a is copy.axes[matrix.inner])
    )
    return copy


def after_matmul(problem: Problem) -> Problem:
    """The epilogue as a problem of its own, whose last input is the matmul's result."""
    _, result = only_matmul(problem.fusion)
    outputs = [output for output in problem.fusion.outputs if output is not result]
    return Problem(extract([*problem.fusion.inputs, result], outputs), problem.target)


def storing(fusion: Fusion, accumulators: Tensor) -> Fusion:
    """The epilogue of a split-K kernel, which only stores its accumulators as partial sums."""
    return extract([*fusion.inputs, accumulators], [copy_of(accumulators)])


def adding_splits(fusion: Fusion, first: Launchable, after: Fusion, target: Target) -> Program:
    """The two launches of a split-K matmul.

    `first` leaves a partial sum for each split of K, and a pointwise kernel for `after` adds those
    and applies the epilogue. Unlike atomics, this adds in a fixed order, so every run gives the
    same bits, and it needs no counter to be cleared.
    """
    (partials,) = first.fusion.outputs
    vector = 4 if typical(partials.size) >= 2**16 * partials.shape[0] else 1
    params: Params = {"vector": vector, "unroll": 1, "block": 128, "grid": "flat"}
    order = Order(is_dependent_launch=target.has_dependent_launch, launches_dependents=True)
    second = generate(pointwise.scheduled(after, params), order=order)
    builder = ProgramBuilder(fusion.inputs)
    builder.launch(first, fusion.inputs, [partials])
    builder.launch(second, [*fusion.inputs, partials], fusion.outputs)
    return builder.finish(fusion.outputs)


def elementwise(problem: Problem) -> Program:
    """The program of an elementwise segment, with the rule's scheduler and parameters."""
    scheduler: Scheduler = (
        pointwise if any(map(transpose.why_declined, (problem, problem.typical))) else transpose
    )
    return scheduler.schedule(problem, scheduler.default(problem.typical))
