"""The loop domain of an epilogue: what one iteration takes of the accumulators, and what it does.

Its rows are the matmul's. Its columns are too, unless they are paired. Then each iteration takes
two accumulators that lie `distance` apart, and there are half as many columns to count:

    the matmul's columns   0 1 2 3 4 5 6 7      with a distance of 2
    the domain's           0 1 0 1 2 3 2 3

A gate pairs the two halves of all the columns, and RoPE those of each head. The domain's columns
are divided into sections that have different outputs, such as the queries, keys and values.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.codegen.matmul.columns import Columns
from compiler.codegen.matmul.homes import Homes, follow, terms_of
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.solver import Solution, flatten

_VECTOR = 8  # columns, which no slice may part
_MOST_SECTIONS = 4  # each is a copy of the epilogue's loops
_MOST_CUT = 2**20  # columns, each of which is tried


class Reduced(enum.IntEnum):
    """The side of a matmul that its epilogue reduces. Tuning records store these numbers."""

    NEITHER = 0
    N = 1
    M = 2


@dataclass(frozen=True)
class Domain:
    along_m: bool = False  # whether the last stored output is contiguous along M, and not along N
    distance: int = 0  # between paired columns, or 0 if they are not paired
    # Each section's first column and its end, or nothing if no op cuts the columns.
    sections: tuple[tuple[int, int], ...] = ()
    reduced: Reduced = Reduced.NEITHER

    @property
    def members(self) -> int:
        """The accumulators that one iteration takes."""
        return 2 if self.distance else 1


def domain_of(fusion: Fusion, result: Tensor, is_tall: bool) -> Domain:
    """The domain of the epilogue after `result`. Raises `UnsupportedError` if it has none.

    Any reductions must be outputs. With `is_tall`, the batch axes are merged into M.
    """
    counters = [Variable(str(n), axis.known_size) for n, axis in enumerate(result.axes)]
    homes = follow(fusion, result, tuple(map(Index.of, counters)))
    stored = [each for each in fusion.outputs if not each.is_reduction]
    stores = [element for each in stored for element in homes.of[terms_of(each)]]
    _check_updates(fusion, result, stores)
    steps = [_steps(each, *counters[-2:]) for each in stores]
    along_m = bool(steps) and steps[-1][0] == 1 != steps[-1][1]
    sides = {_side_of(each, homes, result, is_tall) for each in fusion.outputs if each.is_reduction}
    if len(sides) > 1:
        raise UnsupportedError("reductions go along both the rows and the columns")
    if not homes.cuts_columns:
        return Domain(along_m, reduced=next(iter(sides), Reduced.NEITHER))
    if sides:
        raise UnsupportedError("the matmul is both sliced and reduced")
    if (width := result.shape[-1]) > _MOST_CUT or width % _VECTOR:
        raise UnsupportedError("its columns are sliced, and are over 2^20 or no multiple of 8")
    columns = Columns({counters[-1]: np.arange(width)})
    distance = _distance(stores, result, columns, counters[-1])
    sections = _sections(stores, columns, distance)
    if not all(1 in each for each in steps):
        raise UnsupportedError(
            "pieces of the matmul are interleaved, so no store would be a vector"
        )
    return Domain(along_m, distance, sections)


def _check_updates(fusion: Fusion, result: Tensor, stores: Sequence[Element]) -> None:
    for update, target in fusion.updates().items():
        written = {each.address for each in stores if each.tensor is update}
        others = [each for each in stores if each.tensor is not result]
        if update.is_collective and any(target in op.read_inputs for op in fusion.operations()):
            raise UnsupportedError("a scatter's target is read while it is being written")
        for step in plan_elements(others, Solution({}), buffered=[result]):
            if step.element.tensor is target and {step.element.address} != written:
                raise UnsupportedError("an input is updated in place, and read by another thread")


def _steps(store: Element, row: Variable, column: Variable) -> tuple[int, int]:
    """How far a store's address moves from one row of the matmul to the next, and one column."""
    corner = Columns({row: np.array([0, 1, 0]), column: np.array([0, 0, 1])})
    first, below, beside = corner.values(store.address).tolist()
    return below - first, beside - first


def _distance(stores: Sequence[Element], result: Tensor, columns: Columns, own: Variable) -> int:
    """How far apart the accumulators are that one element needs, or 0 if each needs only one."""
    others = [
        each for each in stores if each.tensor is not result and columns.where(each.mask).any()
    ]
    steps = plan_elements(others, Solution({}), buffered=[result], undecided=columns.undecided)
    numbers, distances = columns.counters[own], set[int]()
    reads = [step.element for step in steps if step.element.tensor is result]
    gaps = [(columns.values(each.index[-1]) - numbers, columns.where(each.mask)) for each in reads]
    for gap, is_read in gaps:
        distances.update(np.abs(gap[is_read]).tolist())
    if not (distance := max(distances, default=0)):
        return 0
    member = numbers // distance % 2
    are_pairs = all(
        {*gap[is_read & (member == half)].tolist()} in (set(), {0}, {distance * (1 - 2 * half)})
        for (gap, is_read), half in itertools.product(gaps, (0, 1))
    )
    if not are_pairs or distance % _VECTOR or len(numbers) % (2 * distance):
        raise UnsupportedError(
            "an element needs several of the matmul's columns, and those are not in pairs from the "
            f"two halves of equal groups, of a multiple of {2 * _VECTOR} columns"
        )
    return distance


def _sections(
    stores: Sequence[Element], columns: Columns, distance: int
) -> tuple[tuple[int, int], ...]:
    """Cuts the domain's columns where some output begins or ends, unless that is too often.

    Within a section, each store has a mask for any columns that are not its own.
    """
    spans = set[tuple[int, int]]()
    for each in stores:
        is_stored = columns.where(each.mask)
        if (is_stored.reshape(-1, _VECTOR) != is_stored[::_VECTOR, None]).any():
            raise UnsupportedError(f"a slice of its columns is not at a multiple of {_VECTOR}")
        if distance:
            is_stored = is_stored.reshape(-1, 2, distance).any(1).ravel()
        if is_stored.any():
            first, last = np.flatnonzero(is_stored)[[0, -1]].tolist()
            spans.add((first, last + 1))
    between = itertools.pairwise(sorted({end for each in spans for end in each}))
    sections = tuple((a, b) for a, b in between if any(s <= a and b <= e for s, e in spans))
    return sections if len(sections) <= _MOST_SECTIONS else ((sections[0][0], sections[-1][1]),)


def _side_of(reduction: Tensor, homes: Homes, result: Tensor, is_tall: bool) -> Reduced:
    """The side that a reduction goes along. It may keep the other, and with it any batch axes."""
    assert reduction.definition is not None
    (term, *others), (accumulator,) = homes.of[terms_of(reduction)], homes.of[result]

    def flat(element: Element, dims: Sequence[int]) -> Index:
        return flatten([element.index[n] for n in dims], [element.tensor.axes[n] for n in dims])

    dims = reduction.definition.dims
    kept = flat(term, [n for n in range(term.tensor.rank) if n not in dims])
    *batch, m, n = range(result.rank)
    forms = [(Reduced.N, [*batch, m]), (Reduced.M, [n]), (Reduced.N, [])]
    forms += [] if is_tall else [(Reduced.N, [m]), (Reduced.M, [*batch, n])]
    for side, own in forms:
        if not others and kept == (flat(accumulator, own) if own else ZERO):
            return side
    raise UnsupportedError("a reduction takes neither whole rows nor whole columns of the matmul")
