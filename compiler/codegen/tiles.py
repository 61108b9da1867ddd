"""Reasons about a tile: the unrolled and vectorized loops at the heart of a nest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from compiler.codegen.stages import Loop
from compiler.ir.index import Guard, Index, Variable


def split_lanes(loops: Sequence[Loop]) -> tuple[Sequence[Loop], Sequence[Loop]]:
    """The loops outside a vector, and the innermost if it is vectorized."""
    return (loops[:-1], loops[-1:]) if loops and loops[-1].variable.is_lane else (loops, ())


def split_guards(guards: Sequence[Guard], loops: Sequence[Loop]) -> tuple[list[Guard], list[Guard]]:
    """The guards that are the same in every iteration of these loops, and the others."""
    varying = [g for g in guards if any(loop.variable in g.index.variables for loop in loops)]
    return [guard for guard in guards if guard not in varying], varying


def hold_throughout(guards: Sequence[Guard], loops: Sequence[Loop]) -> list[Guard] | None:
    """Guards that hold if these do in every iteration, or None if that cannot be told at once."""
    for loop in loops:
        if not _are_linear(guards, loop.variable):
            return None
        guards = [_at_extreme(guard, loop.variable, highest=True) for guard in guards]
    return list(guards)


def hold_somewhere(guards: Iterable[Guard], variable: Variable) -> list[Guard]:
    """Guards that hold if these do in any iteration. Those that cannot be told are left out."""
    return [_at_extreme(g, variable, highest=False) for g in guards if _are_linear([g], variable)]


def loops_that_matter(
    address: Index, guards: Sequence[Guard], loops: Sequence[Loop]
) -> tuple[list[Loop], list[Guard]]:
    """Leave out the loops along which a load would repeat, as a bias's does down the rows."""
    kept = []
    for loop in loops:
        if address.slope(loop.variable) == 0 and _are_linear(guards, loop.variable):
            guards = hold_somewhere(guards, loop.variable)
        else:
            kept.append(loop)
    return kept, list(guards)


def _are_linear(guards: Sequence[Guard], variable: Variable) -> bool:
    return all(guard.index.slope(variable) is not None for guard in guards)


def _at_extreme(guard: Guard, variable: Variable, highest: bool) -> Guard:
    rises = (guard.index.slope(variable) or 0) > 0
    return Guard(guard.index.at(variable, variable.maximum * (rises == highest)), guard.limit)


def subscripts(loops: Sequence[Loop]) -> str:
    return "".join(f"[{loop.variable.name}]" for loop in loops)


def extents(loops: Sequence[Loop]) -> str:
    return "".join(f"[{max(int(loop.variable.extent), 1)}]" for loop in loops)
