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
from compiler.heuristics.space import (
    Params,
)
from compiler.ir.graph import Allocation, Fusion, Scalar, Tensor
from compiler.ir.layout import copy_of
from compiler.ir.operations import apply_to_tensors
from compiler.ir.replay import extract
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Launchable, Program
from compiler.matmul_cutlass import tma
from compiler.passes import matmul_rewrites

BYTES_A_US = 2.7e6  # that such a launch moves on an H100


@dataclass(frozen=True)
class Staging:
    """A segment, some of whose matmul's operands are first written to memory."""

    fusion: Fusion
    copies: tuple[Tensor, ...]
    rest: Fusion  # which takes those as its last inputs

    @staticmethod
    def of(fusion: Fusion, copies: Mapping[int, Tensor]) -> Staging:
        """The copies are by their places among the matmul's operands."""
        rest = matmul_rewrites.with_stored_operands(fusion, copies) if copies else fusion
        return Staging(fusion, tuple(copies.values()), rest)

    def before(self, rest: Program, target: Target) -> Program:
        """The copies' kernels, and then the program of the rest."""
        inputs, builder = self.fusion.inputs, ProgramBuilder(self.fusion.inputs)
        for copy in self.copies:
            builder.include(elementwise(Problem(extract(inputs, [copy]), target)), inputs, [copy])
        builder.include(rest, [*inputs, *self.copies], self.fusion.outputs)
        return builder.finish(self.fusion.outputs)


def padded(matrix: Matrix) -> Tensor:
    """A copy in the same order, each of whose lines starts on a line of the cache."""
    tensor, outer = matrix.tensor, matrix.own + matrix.summed - matrix.inner
    length, widths = tensor.axes[matrix.inner].known_size, [0] * (2 * tensor.rank)
    widths[2 * matrix.inner + 1] = tma.padded_length(length, tensor.dtype.itemsize) - length
    copy = copy_of(tensor)
    if any(widths):
        copy = apply_to_tensors(
            "pad", [tensor, Scalar(tensor.dtype, 0.0)], tensor.dtype, (), widths
        )
    copy.allocation = Allocation.dense([*copy.axes[:-2], copy.axes[outer], copy.axes[matrix.inner]])
    return copy


def after_matmul(problem: Problem) -> Problem:
    """What is left to do once the matmul is in memory."""
    _, result = only_matmul(problem.fusion)
    outputs = [output for output in problem.fusion.outputs if output is not result]
    return Problem(extract([*problem.fusion.inputs, result], outputs), problem.target)


def storing(fusion: Fusion, accumulators: Tensor) -> Fusion:
    """The epilogue of a kernel that leaves partial sums."""
    return extract([*fusion.inputs, accumulators], [copy_of(accumulators)])


def adding_splits(fusion: Fusion, first: Launchable, after: Fusion, target: Target) -> Program:
    """A kernel that leaves a partial sum for each split of K, and one that adds and finishes them.

    They are added in one order, so every run gives the same bits, and no counter needs clearing.
    """
    (partials,) = first.fusion.outputs
    vector = 4 if partials.size >= 2**16 * partials.shape[0] else 1
    walk: Params = {"vector": vector, "unroll": 1, "block": 128, "grid": "flat"}
    # Both came with Hopper.
    order = Order(is_dependent_launch=target.has_clusters, launches_dependents=True)
    second = generate(pointwise.scheduled(after, walk), order=order)
    builder = ProgramBuilder(fusion.inputs)
    builder.launch(first, fusion.inputs, [partials])
    builder.launch(second, [*fusion.inputs, partials], fusion.outputs)
    return builder.finish(fusion.outputs)


def elementwise(problem: Problem) -> Program:
    """A segment with no reduction, as the rule runs it."""
    scheduler: Scheduler = pointwise if transpose.why_declined(problem) else transpose
    return scheduler.schedule(problem, scheduler.default(problem))
