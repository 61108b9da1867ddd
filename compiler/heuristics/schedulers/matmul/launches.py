"""The launches around a matmul's own: copies of its operands before, and the work after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from compiler.codegen.kernel import Order, generate
from compiler.codegen.matmul.dataflow import follows_a_reduction, only_matmul
from compiler.codegen.matmul.operands import Matrix
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.schedulers import pointwise, transpose
from compiler.heuristics.schedulers.matmul.analysis import Analysis
from compiler.heuristics.schedulers.reduction import normalization, reduction
from compiler.heuristics.schedulers.scatter import indexed_store
from compiler.heuristics.space import Params
from compiler.ir.graph import Fusion, Tensor, as_tensor
from compiler.ir.layout import copy_of
from compiler.ir.replay import extract
from compiler.ir.sizes import typical
from compiler.ir.strides import padded_length
from compiler.launch.builder import ProgramBuilder, single_launch
from compiler.launch.program import Launchable, Program
from compiler.passes import matmul_rewrites
from compiler.passes.partials import Divided

# Makes a matmul's kernel from its epilogue, and from a fusion that has the launch's arguments.
MakeKernel: TypeAlias = Callable[[Fusion, Fusion], Launchable]

BYTES_A_US = 2.7e6  # the bytes that a pointwise kernel moves in a microsecond on an H100
_GROWTH = 2  # the most by which an output of a finishing launch is larger than a reduction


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
            builder.include(by_rule(Problem(extract(inputs, [copy]), target)), inputs, [copy])
        builder.include(rest, [*inputs, *self.copies], self.fusion.outputs)
        return builder.finish(self.fusion.outputs)


def padded(matrix: Matrix) -> Tensor:
    """A copy of an operand, in the same axis order, with its inner axis padded for TMA."""
    if follows_a_reduction(matrix.tensor):  # its kernel cannot pad, and its rows are aligned
        return matrix.dense_copy()
    length = matrix.tensor.axes[matrix.inner].known_size
    return matrix.dense_copy(padded_length(length, matrix.tensor.dtype.itemsize) - length)


def after_matmul(problem: Problem) -> Problem:
    """The epilogue as a problem of its own, whose last input is the matmul's result."""
    fusion, results = problem.fusion, _results(problem.fusion)
    outputs = [output for output in fusion.outputs if output not in results]
    return Problem(extract([*fusion.inputs, *results], outputs), problem.target)


def _results(fusion: Fusion) -> list[Tensor]:
    return [as_tensor(op.output) for op in fusion.operations() if op.is_matmul]


def with_epilogue_apart(
    fusion: Fusion, multiply: Callable[[Fusion], Program], target: Target
) -> Program:
    """A program that stores each matmul's result by `multiply`, and then runs the epilogue."""
    builder, results = ProgramBuilder(fusion.inputs), _results(fusion)
    for result in results:
        builder.include(multiply(extract(fusion.inputs, [result])), fusion.inputs, [result])
    if others := [output for output in fusion.outputs if output not in results]:
        epilogue = by_rule(after_matmul(Problem(fusion, target)))
        builder.include(epilogue, [*fusion.inputs, *results], others)
    return builder.finish(fusion.outputs)


def in_tiles(
    analysis: Analysis,
    accumulators: Tensor,
    are_bare: bool,
    span: int,
    kernel: MakeKernel,
    target: Target,
) -> Program:
    """The launch of a matmul's kernel with its epilogue, and of any that finishes what it leaves.

    That is partial sums if `accumulators` has an axis for the splits of K, or else partial results
    of reductions, one for each `span` rows or columns.
    """
    fusion, divided = analysis.fusion, Divided.of(analysis.fusion)
    own, inputs = divided.in_tiles, divided.fusion.inputs
    after = matmul_rewrites.after_accumulators(own, only_matmul(own)[0], accumulators, are_bare)
    if accumulators.rank > analysis.result.rank:
        storing = extract([*inputs, accumulators], [copy_of(accumulators)])
        return _adding_splits(
            fusion, kernel(storing, Fusion(inputs, storing.outputs)), after, target
        )
    if not divided.reductions:
        return single_launch(kernel(after, fusion))
    sizes = analysis.orientation(1, False).partial_sizes(accumulators, span)
    finishing = divided.finishing(math.prod(sizes))
    partials = list(map(as_tensor, finishing.inputs[len(inputs) :]))
    first, builder = Fusion(inputs, [*partials, *divided.stored]), ProgramBuilder(inputs)
    builder.launch(kernel(after, first), inputs, first.outputs)
    builder.include(by_rule(Problem(finishing, target)), [*inputs, *partials], divided.finished)
    return builder.finish(divided.fusion.outputs)


def why_unfinished(problem: Problem, analysis: Analysis) -> str | None:
    """Why no kernel can finish the partial results of an epilogue's reductions, or None."""
    divided = Divided.of(analysis.fusion)
    if any(
        typical(t.size) > _GROWTH * typical(divided.reductions[0].size) for t in divided.finished
    ):
        return "an output is far larger than the reduction that it follows"
    finishing = divided.finishing(2 * divided.reductions[0].size)
    return why_no_rule(Problem(finishing, problem.target))


def _adding_splits(fusion: Fusion, first: Launchable, after: Fusion, target: Target) -> Program:
    """The two launches of a split-K matmul.

    `first` leaves a partial sum for each split of K, and a pointwise kernel for `after` adds those
    and applies the epilogue. Unlike atomics, this adds in a fixed order, so every run gives the
    same bits, and it needs no counter to be cleared.
    """
    (partials,) = first.fusion.outputs
    builder = ProgramBuilder(fusion.inputs)
    builder.launch(first, fusion.inputs, [partials])
    if any(each.is_collective for each in after.outputs):
        builder.include(by_rule(Problem(after, target)), [*fusion.inputs, partials], fusion.outputs)
        return builder.finish(fusion.outputs)
    vector = 4 if typical(partials.size) >= 2**16 * partials.shape[0] else 1
    params: Params = {"vector": vector, "unroll": 1, "block": 128, "grid": "flat"}
    order = Order(is_dependent_launch=target.has_dependent_launch, launches_dependents=True)
    second = generate(pointwise.scheduled(after, params), order=order)
    builder.launch(second, [*fusion.inputs, partials], fusion.outputs)
    return builder.finish(fusion.outputs)


def by_rule(problem: Problem) -> Program:
    """The program of a prologue or an epilogue by itself, as the rule would schedule it."""
    fusion = problem.fusion
    if not any(op.is_collective for op in fusion.operations()):
        return elementwise(problem)
    builder = ProgramBuilder(fusion.inputs)
    for scheduler, outputs in _kernels(problem):
        own = Problem(extract(fusion.inputs, outputs), problem.target)
        params = scheduler.default(own.typical)
        if scheduler.space(own).why_invalid(params):
            params = scheduler.default(own)  # which fixes the sizes that it reads
        builder.include(scheduler.schedule(own, params), fusion.inputs, outputs)
    return builder.finish(fusion.outputs)


def why_no_rule(problem: Problem) -> str | None:
    """Why `by_rule` cannot run an epilogue, or None."""
    reasons = (
        scheduler.why_declined(Problem(extract(problem.fusion.inputs, outputs), problem.target))
        for scheduler, outputs in _kernels(problem)
    )
    return next(filter(None, reasons), None)


def _kernels(problem: Problem) -> Iterator[tuple[Scheduler, list[Tensor]]]:
    """Yields the schedulers for an epilogue, each with its outputs. A scatter has one to itself."""
    outputs = problem.fusion.outputs
    if any(op.is_reduction for op in problem.fusion.operations()):
        yield normalization if reduction.why_declined(problem) else reduction, outputs
        return
    yield from ((indexed_store, [each]) for each in outputs if each.is_collective)
    if others := [each for each in outputs if not each.is_collective]:
        yield pointwise, others


def elementwise(problem: Problem) -> Program:
    """The program of an elementwise segment, with the rule's scheduler and parameters."""
    scheduler: Scheduler = (
        pointwise if any(map(transpose.why_declined, (problem, problem.typical))) else transpose
    )
    return scheduler.schedule(problem, scheduler.default(problem.typical))
