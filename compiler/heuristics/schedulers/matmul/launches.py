"""The launches around a matmul's own: copies of its operands before, and pointwise work after."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.codegen.kernel import Order, generate
from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.operands import Matrix
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import Chain, Implementation, LibraryCall, Link, Scheduler
from compiler.heuristics.schedulers import pointwise, transpose
from compiler.heuristics.space import Params
from compiler.ir.graph import Allocation, Fusion, Scalar, Tensor, as_tensor
from compiler.ir.layout import allocated, copy_of
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.replay import as_input, extract
from compiler.ir.sizes import round_up

BYTES_A_US = 2.7e6  # that such a launch moves on an H100
_LINE_BYTES = 128


@dataclass(frozen=True)
class Staging:
    """A segment, some of whose matmul's inputs are first written to memory."""

    fusion: Fusion
    copies: tuple[Tensor, ...]
    rest: Fusion  # which takes those as its last inputs

    @staticmethod
    def of(fusion: Fusion, copies: Mapping[int, Tensor]) -> Staging:
        """The copies are by their places among the matmul's inputs, and may have been padded."""
        rest = extract(fusion.inputs, fusion.outputs) if copies else fusion
        matmul, _ = only_matmul(rest)
        inputs = list(matmul.tensor_inputs)
        for place, copy in copies.items():
            rest.inputs.append(stored := as_tensor(as_input(copy)))
            bounds = [each for axis in inputs[place].axes for each in (0, axis.known_size, 1)]
            if stored.shape != inputs[place].shape:
                stored = allocated(apply_to_tensors("slice", [stored], stored.dtype, (), bounds))
            inputs[place] = stored
        matmul.inputs = tuple(inputs)
        return Staging(fusion, tuple(copies.values()), rest)

    def before(self, implementation: Implementation, target: Target) -> Implementation:
        """With the copies' kernels ahead of an implementation of the rest."""
        if not self.copies:
            return implementation
        inputs = tuple(self.fusion.inputs)
        links = [
            Link(_elementwise(Problem(extract(inputs, [copy]), target)), inputs, (copy,))
            for copy in self.copies
        ]
        links.append(Link(implementation, (*inputs, *self.copies), tuple(self.fusion.outputs)))
        return Chain(self.fusion, tuple(links))


def padded(matrix: Matrix) -> Tensor:
    """A copy in the same order, each of whose lines starts on a line of the cache."""
    tensor, outer = matrix.tensor, matrix.own + matrix.summed - matrix.inner
    length, widths = tensor.axes[matrix.inner].known_size, [0] * (2 * tensor.rank)
    widths[2 * matrix.inner + 1] = round_up(length, _LINE_BYTES // tensor.dtype.itemsize) - length
    copy = copy_of(tensor)
    if any(widths):
        copy = apply_to_tensors(
            "pad", [tensor, Scalar(tensor.dtype, 0.0)], tensor.dtype, (), widths
        )
    copy.allocation = Allocation.dense([*copy.axes[:-2], copy.axes[outer], copy.axes[matrix.inner]])
    return copy


def by_library(problem: Problem) -> Implementation:
    inputs = only_matmul(problem.fusion)[0].tensor_inputs
    computed = {
        place: copy_of(each) for place, each in enumerate(inputs) if viewed(each).definition
    }
    staging = Staging.of(problem.fusion, computed)
    fusion, (_, result) = staging.rest, only_matmul(staging.rest)
    links = [Link(LibraryCall(extract(fusion.inputs, [result])), tuple(fusion.inputs), (result,))]
    if others := tuple(output for output in fusion.outputs if output is not result):
        rest = _elementwise(after_matmul(Problem(fusion, problem.target)))
        links.append(Link(rest, (*fusion.inputs, result), others))
    return staging.before(Chain(fusion, tuple(links)), problem.target)


def after_matmul(problem: Problem) -> Problem:
    """What is left to do once the matmul is in memory."""
    _, result = only_matmul(problem.fusion)
    outputs = [output for output in problem.fusion.outputs if output is not result]
    return Problem(extract([*problem.fusion.inputs, result], outputs), problem.target)


def storing(fusion: Fusion, accumulators: Tensor) -> Fusion:
    """The epilogue of a kernel that leaves partial sums."""
    return extract([*fusion.inputs, accumulators], [copy_of(accumulators)])


def adding_splits(fusion: Fusion, first: Implementation, after: Fusion, target: Target) -> Chain:
    """The splits are added in one order, so that every run gives the same bits."""
    (partials,) = first.fusion.outputs
    vector = 4 if partials.size >= 2**16 * partials.shape[0] else 1
    walk: Params = {"vector": vector, "unroll": 1, "block": 128, "grid": "flat"}
    # Both came with Hopper.
    order = Order(is_dependent_launch=target.has_clusters, launches_dependents=True)
    second = generate(pointwise.scheduled(after, walk), order=order)
    links = (
        Link(first, tuple(fusion.inputs), (partials,)),
        Link(second, (*fusion.inputs, partials), tuple(fusion.outputs)),
    )
    return Chain(fusion, links)


def _elementwise(problem: Problem) -> Implementation:
    walker: Scheduler = pointwise if transpose.why_declined(problem) else transpose
    return walker.schedule(problem, walker.default(problem))
