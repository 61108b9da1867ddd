"""Carries indices through a loop domain's steps: from loops to logical axes, and back."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compiler.ir.domain import IterDomain, LoopDomain, Merge, Peel, Resize, Split, Step
from compiler.ir.index import ZERO, Index, Predicate
from compiler.ir.sizes import is_one, is_static, plain

# The known splits: maps (index, outer size, inner size) to the outer and the inner index. Looking
# an index up here saves dividing it.
Parts = Mapping[tuple[Index, int, int], tuple[Index, Index]]


@dataclass(frozen=True)
class Solution:
    """The index of every axis in one iteration of a loop domain, and its predicates."""

    indices: dict[IterDomain, Index]  # of every axis, from the loops to the roots
    # These all hold unless the iteration is out of bounds. Each maps to the axis that it bounds.
    predicates: dict[Predicate, IterDomain] = field(default_factory=dict)
    parts: dict[tuple[Index, int, int], tuple[Index, Index]] = field(default_factory=dict)


UNSOLVED = Solution({})


def flatten(index: Sequence[Index], axes: Sequence[IterDomain]) -> Index:
    """An element's number in row-major order."""
    flat = ZERO
    for each, axis in zip(index, axes, strict=True):
        flat = flat * max(axis.known_size, 1) + each
    return flat


def unflatten(flat: Index, axes: Sequence[IterDomain], known: Solution = UNSOLVED) -> list[Index]:
    """The index of the element with this row-major number. What is `known` may save divisions."""
    index: list[Index] = []
    whole, inside = flat, 1  # `flat` is `whole // inside`
    for place in reversed(range(len(axes))):
        size, outer = max(axes[place].known_size, 1), axes[:place]
        if all(axis.is_unit for axis in outer):
            return [ZERO] * place + [flat, *index]
        count, inside = math.prod(axis.known_size for axis in outer), inside * size
        if split := known.parts.get((whole, count, inside)):
            quotient = whole = split[0]
            inside = 1
        elif (exact := _without_remainder(flat, size, known)) is not None:
            quotient = exact
        else:
            quotient, _ = flat.divide(size, plain(count * size))
        index.insert(0, flat + quotient * -size)
        flat = quotient
    return index


def _without_remainder(flat: Index, size: int, known: Solution) -> Index | None:
    """`flat // size`, if the remainder is plainly the index of a known axis of that size.

    That undoes a reshape which merged that axis, as InstanceNorm does the batch and the channels.
    """
    for axis, own in () if is_static(size) else known.indices.items():
        is_part = own.terms and axis.size == size and own.terms.items() <= flat.terms.items()
        if is_part and (rest := flat + own * -1).is_multiple_of(size):
            terms = {atom: 1 if c == size else c // size for atom, c in rest.terms.items()}
            return Index(terms) + rest.constant // size
    return None


def solve_from_loops(domain: LoopDomain, loops: Mapping[IterDomain, Index]) -> Solution:
    """Carries the loops' indices back to the logical axes, by undoing the domain's steps."""
    solution = Solution({root: ZERO for root in domain.roots if root.is_unit} | dict(loops))
    pending = deque(reversed(domain.steps))
    while pending:
        step = pending.popleft()
        needed = [*step.results, *(dict(step.strides) if isinstance(step, Peel) else ())]
        if all(axis in solution.indices for axis in needed):
            _undo(step, solution)
        else:
            pending.append(step)  # a peel waits for the other axes
    return solution


def _undo(step: Step, solution: Solution) -> None:
    """Adds to `solution` the indices of a step's sources, and the predicates that they need."""
    indices, predicates, source = solution.indices, solution.predicates, step.sources[0]
    index = flatten([indices[axis] for axis in step.results], step.results)
    if isinstance(step, Split):
        outer, inner = step.results
        key = (index, outer.known_size, max(inner.known_size, 1))
        # If sizes coincide, two splits have one key. The one nearer to the loops has plainer parts.
        solution.parts.setdefault(key, (indices[outer], indices[inner]))
        # Each inexact split needs its own predicate. Testing only the roots would let an inner axis
        # overshoot onto a valid element, which a sum would then count twice.
        if not step.is_exact:
            if outer.kind is source.kind:  # not so for the loops that rfactor keeps
                implied = Predicate.below(indices[outer], outer.known_size)
                if predicates.get(implied) is outer:
                    del predicates[implied]
            predicates[Predicate.below(index, source.known_size)] = source
        elif is_one(inner.size) and outer.kind is source.kind:  # so a later split can imply it
            predicates.update({each: source for each, axis in predicates.items() if axis is outer})
    elif isinstance(step, Resize):
        index += -step.offset
        if step.offset:
            predicates[Predicate.not_negative(index)] = source
        if step.offset + source.known_size != step.results[0].size:
            predicates[Predicate.below(index, source.known_size)] = source
    elif isinstance(step, Peel):
        address = sum((indices[axis] * stride for axis, stride in step.strides), ZERO)
        # The two predicates that are added below imply this one.
        predicates.pop(Predicate.below(index, step.results[0].known_size), None)
        index += divmod(address, step.width)[1] * -1
        predicates[Predicate.not_negative(index)] = predicates[
            Predicate.below(index, source.known_size)
        ] = source
    elif isinstance(step, Merge) and not source.is_unit:
        # Divide without a bound, so that an out-of-bounds iteration gets an out-of-range quotient.
        indices.update(_divided(index, step.sources, solution.parts))
        return
    indices.update(zip(step.sources, unflatten(index, step.sources), strict=True))


def solve_for_loops(
    domain: LoopDomain, element: Mapping[IterDomain, Index], parts: Parts
) -> dict[IterDomain, Index]:
    """The iteration of `domain` that computes an element, on the loops that the element decides.

    Where the reader split the same index in the same way, its own loop variables come back from
    its `parts`, which shows that one thread both computes the element and reads it.
    """
    indices = dict.fromkeys(domain.extras, ZERO) | dict(element)
    for step in domain.steps:
        if not all(axis in indices for axis in step.sources):
            continue
        assert not isinstance(step, Peel), "only outputs and reduced axes are peeled"
        index = flatten([indices[axis] for axis in step.sources], step.sources)
        if isinstance(step, Split):
            indices.update(_divided(index, step.results, parts))
        else:
            index += step.offset if isinstance(step, Resize) else 0
            own = unflatten(index, step.results, Solution({}, parts=dict(parts)))
            indices.update(zip(step.results, own, strict=True))
    return {axis: indices[axis] for axis in domain.axes if axis in indices}


def _divided(index: Index, axes: Sequence[IterDomain], parts: Parts) -> dict[IterDomain, Index]:
    """Divides an index between an outer and an inner axis, or finds that split in `parts`."""
    outer, inner = axes
    size = max(inner.known_size, 1)
    quotient, remainder = parts.get((index, outer.known_size, size)) or divmod(index, size)
    return {outer: quotient, inner: remainder}
