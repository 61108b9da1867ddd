"""Analyzes a tile, which is a nest's innermost unrolled and vector loops, and its predicates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from compiler.codegen.stages import Loop
from compiler.ir.index import Index, Predicate, Quotient, Variable
from compiler.ir.sizes import is_static
from compiler.ir.symbols import Formula


def split_lanes(loops: Sequence[Loop]) -> tuple[Sequence[Loop], Sequence[Loop]]:
    """Splits loops into the outer ones, and a list of the innermost if that is vectorized."""
    return (loops[:-1], loops[-1:]) if loops and loops[-1].variable.is_lane else (loops, ())


def split_predicates(
    predicates: Sequence[Predicate], loops: Sequence[Loop]
) -> tuple[list[Predicate], list[Predicate]]:
    """The predicates that are the same in every iteration of these loops, and the others."""
    varying = [g for g in predicates if any(loop.variable in g.index.variables for loop in loops)]
    return [predicate for predicate in predicates if predicate not in varying], varying


def hold_throughout(
    predicates: Sequence[Predicate], loops: Sequence[Loop]
) -> list[Predicate] | None:
    """Predicates that hold only if the given ones hold in every iteration of `loops`.

    Returns None if one of those is not linear in the loops.
    """
    for loop in loops:
        if not _are_linear(predicates, loop.variable):
            return None
        predicates = [
            _at_extreme(predicate, loop.variable, highest=True) for predicate in predicates
        ]
    return list(predicates)


def hold_somewhere(predicates: Iterable[Predicate], variable: Variable) -> list[Predicate]:
    """Predicates that hold if the given ones hold for any value of `variable`.

    A predicate that is not linear in the variable is dropped.
    """
    return [
        _at_extreme(g, variable, highest=False) for g in predicates if _are_linear([g], variable)
    ]


def split_at_vectors(
    predicates: Sequence[Predicate], lanes: Sequence[Loop]
) -> tuple[list[Predicate], list[Predicate]]:
    """The predicates that leave out whole vectors, and those that each lane must still test."""
    whole, by_lane = split_predicates(predicates, lanes)
    return whole + (hold_somewhere(by_lane, lanes[0].variable) if lanes else []), by_lane


def safe_iterations(predicate: Predicate, variable: Variable) -> list[int]:
    """The first or last values of a variable, at which a predicate holds in every thread."""
    index = predicate.index
    for atom, factor in predicate.index.terms.items():
        if isinstance(atom, Quotient) and is_static(factor) and abs(factor) == atom.divisor:
            remainder = atom.dividend + Index.of(atom) * -atom.divisor  # as a peel subtracts
            index += remainder if factor > 0 else remainder * -1 + (atom.divisor - 1)
    is_fixed = is_static(index.constant) and all(
        isinstance(atom, Variable) and is_static(atom.extent * factor)
        for atom, factor in index.terms.items()
    )
    slope = index.slope(variable)
    if not slope or not is_fixed or isinstance(predicate.limit, Formula):
        return []
    highest = index.at(variable, 0).maximum + min(index.constant, 0)
    safe = [n for n in range(variable.extent) if highest + slope * n < predicate.limit]
    # An aligned row keeps its predicate on all loads or on none. If only the last load had one, the
    # compiler would start it after the others have ended.
    return safe if len(safe) == variable.extent or index != predicate.index else []


def loops_that_matter(
    address: Index, predicates: Sequence[Predicate], loops: Sequence[Loop]
) -> tuple[list[Loop], list[Predicate]]:
    """The loops along which a load varies, and its predicates relaxed over the other loops.

    A bias, for example, need not be loaded again for each row.
    """
    kept = []
    for loop in loops:
        if address.slope(loop.variable) == 0 and _are_linear(predicates, loop.variable):
            predicates = hold_somewhere(predicates, loop.variable)
        else:
            kept.append(loop)
    return kept, list(predicates)


def _are_linear(predicates: Sequence[Predicate], variable: Variable) -> bool:
    return all(predicate.index.slope(variable) is not None for predicate in predicates)


def _at_extreme(predicate: Predicate, variable: Variable, highest: bool) -> Predicate:
    """A predicate at the value of `variable` that makes its index highest, or else lowest."""
    rises = (predicate.index.slope(variable) or 0) > 0
    return Predicate(
        predicate.index.at(variable, variable.maximum * (rises == highest)), predicate.limit
    )


def subscripts(loops: Sequence[Loop]) -> str:
    """The C++ that indexes an array by these loops' counters, such as `[u0][v1]`."""
    return "".join(f"[{loop.variable.name}]" for loop in loops)


def extents(loops: Sequence[Loop]) -> str:
    """The C++ dimensions of an array with an element for each iteration, such as `[4][8]`."""
    return "".join(f"[{max(int(loop.variable.extent), 1)}]" for loop in loops)


def offset_terms(loops: Sequence[Loop], size: int) -> list[str]:
    """The C++ terms of an iteration's row-major offset, where each iteration takes `size`."""
    return [
        f"{loop.variable.name} * {size * iterations(loops[place + 1 :])}"
        for place, loop in enumerate(loops)
    ]


def iterations(loops: Sequence[Loop]) -> int:
    return math.prod(max(int(loop.variable.extent), 1) for loop in loops)
