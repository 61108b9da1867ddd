"""Carries indices through a loop domain's steps: from loops to logical axes, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.ir.domain import IterDomain, LoopDomain, Split
from compiler.ir.index import ZERO, Guard, Index


@dataclass(frozen=True)
class Solution:
    """Where one iteration of a loop domain stands."""

    indices: Mapping[IterDomain, Index]  # of every axis, from the loops to the roots
    guards: Mapping[IterDomain, Guard]  # all hold unless the iteration is a surplus one
    # For an index and the two sizes that it was split into: what divmod gives, where they hold.
    parts: Mapping[tuple[Index, int, int], tuple[Index, Index]]


def solve_from_loops(domain: LoopDomain, loops: Mapping[IterDomain, Index]) -> Solution:
    indices = dict(loops)
    guards: dict[IterDomain, Guard] = {}
    parts = {}
    for step in reversed(domain.steps):
        inner_size = max(step.inner.known_size, 1)
        if isinstance(step, Split):
            outer, inner = indices[step.outer], indices[step.inner]
            whole = indices[step.whole] = outer * inner_size + inner
            parts[whole, step.outer.known_size, inner_size] = (outer, inner)
            # Roots alone are not enough: an inner axis that overshoots lands on a valid element,
            # which a sum would then count twice.
            if not step.is_exact:
                size = step.whole.known_size
                guards[step.whole] = Guard(whole.without_lane(size), size)
                if step.outer.kind is step.whole.kind:  # not so for the loops that rfactor keeps
                    guards.pop(step.outer, None)  # if it overshoots, so does the whole
        elif step.outer.is_unit:
            indices[step.outer], indices[step.inner] = ZERO, indices[step.whole]
        else:
            indices[step.outer], indices[step.inner] = divmod(indices[step.whole], inner_size)
    return Solution(indices, guards, parts)


def solve_for_loops(
    domain: LoopDomain, element: Mapping[IterDomain, Index], reader: Solution
) -> dict[IterDomain, Index]:
    """The iteration of `domain` that computes an element, on the loops that the element decides.

    Where the reader split the same index in the same way, its own loop variables come back, which
    shows that one thread both computes the element and reads it.
    """
    indices = dict(element)
    for step in domain.steps:
        inner_size = max(step.inner.known_size, 1)
        if isinstance(step, Split):
            if step.whole in indices:
                whole = indices[step.whole]
                parts = reader.parts.get((whole, step.outer.known_size, inner_size))
                indices[step.outer], indices[step.inner] = parts or divmod(whole, inner_size)
        elif step.outer in indices and step.inner in indices:
            indices[step.whole] = indices[step.outer] * inner_size + indices[step.inner]
    return {axis: indices[axis] for axis in domain.axes if axis in indices}
