"""Completes a loop nest's indices where tensors hold them, for a scatter or a ragged reduction."""

from __future__ import annotations

from compiler.ir.elements import Element, scatter_step
from compiler.ir.graph import Operation, Tensor
from compiler.ir.index import ZERO, Index, Lookup, Predicate
from compiler.ir.solver import Solution


def with_lookups(tensor: Tensor, solution: Solution) -> Solution:
    """The solution of a tensor's loops, with any index that is read from another tensor."""
    op = tensor.definition
    if op is not None and op.is_scatter:
        return _at_positions(op, solution)
    return _within_range(tensor, solution) if op is not None and op.is_ragged else solution


def _at_positions(scatter: Operation, solution: Solution) -> Solution:
    """Adds the index that a scatter stores to. Its loops go over its values."""
    indices = solution.indices | scatter_step(scatter, solution).element.on_axes
    return Solution(indices, solution.predicates, solution.parts)


def _within_range(tensor: Tensor, solution: Solution) -> Solution:
    """Makes a ragged reduction's reduced axis start and end where its range does."""
    along, (start, end) = tensor.logical[-1], bounds_of_range(tensor, solution)
    index = solution.indices[along] + Index.of(start)
    predicates = {p: axis for p, axis in solution.predicates.items() if not axis.is_reduction()}
    predicates[Predicate(index + Index.of(end) * -1, 0)] = along
    return Solution(solution.indices | {along: index}, predicates, solution.parts)


def bounds_of_range(tensor: Tensor, solution: Solution) -> tuple[Lookup, ...]:
    """The start and the end of a ragged reduction's range, or nothing for any other tensor."""
    op = tensor.definition
    if op is None or not op.is_ragged:
        return ()
    row, size = tensor.axes[op.dims[0]], tensor.logical[-1].known_size
    index = (ZERO if row.is_unit else solution.indices[row],)
    return tuple(
        Lookup(Element(bound, index), size, index[0].variables, is_checked=False)
        for bound in op.tensor_inputs[1:]
    )
