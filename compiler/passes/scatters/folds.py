"""The ways to fold a scatter's values for each place that need no sort: comparisons, and tables."""

from __future__ import annotations

import math

from compiler.ir.building import counting, moved, operand_of, padded, pointwise, reshaped
from compiler.ir.graph import Tensor
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.record import Reduction
from compiler.ir.ops.scatters import MOST_TABLE_BYTES
from compiler.ir.sizes import as_argument, capacity, ceil_div, ceil_power, is_symbolic, typical
from compiler.passes.scatters.entries import Entries

_FEW = 16  # entries in a row, which each thread then compares itself
_SMALL = 2**22  # comparisons, which take about as long as one more launch
_WARPS, _SHORTEST_PART = 4096, 256  # enough tables to fill the GPU, and the fewest entries for one


def suits_comparisons(entries: Entries, places: int) -> bool:
    """Whether to compare each entry with so many places."""
    count, values = typical(entries.count), typical(entries.values.size)
    is_few = not is_symbolic(entries.count) and count <= (_FEW if entries.width == 1 else 2)
    return is_few or values * typical(places) <= _SMALL


def by_comparison(entries: Entries, fold: Reduction, places: Tensor | None = None) -> Tensor:
    """For each of the `places`, by default all, the fold of the values whose position it is."""
    entries, dim, rank = entries.checked(), entries.dim, entries.values.rank
    places = places or counting(entries.size, dim, rank)
    order = [*range(dim), *range(dim + 1, rank), dim]
    values, positions = (
        moved("broadcast", moved("permute", each, order), [dim])
        for each in (entries.values, entries.positions)
    )
    is_hit = pointwise("eq", positions, moved("broadcast", places, [rank]))
    identity = operand_of(fold.identity(values.dtype), values.dtype)
    terms = pointwise("where", is_hit, values, identity)
    if is_symbolic(entries.count) or entries.count > _FEW or fold.name not in ("sum", "max"):
        return moved(fold.name, terms, [rank])
    operands = [terms, identity] if fold.name == "sum" else [terms]
    return apply_to_tensors(f"window_{fold.name}", operands, terms.dtype, [rank])


def suits_tables(entries: Entries) -> bool:
    most = MOST_TABLE_BYTES // entries.values.dtype.itemsize
    return entries.width == 1 and capacity(entries.size) <= most and 1 < entries.size <= most


def by_tables(entries: Entries, fold: Reduction) -> Tensor:
    """The fold for each place. Few long rows are cut into parts, whose tables are then reduced."""
    entries, dim = entries.checked(), entries.dim
    values, positions, size = entries.values, entries.positions, as_argument(entries.size)

    def tabulate(values: Tensor, positions: Tensor, dim: int) -> Tensor:
        name = f"tabulate_{fold.name}"
        return apply_to_tensors(name, [values, positions], values.dtype, [dim], [size])

    total, count = typical(values.size), typical(entries.count)
    part = ceil_power(max(math.ceil(total / _WARPS), typical(size), _SHORTEST_PART))
    if count <= 2 * part:
        return tabulate(values, positions, dim)
    parts, before, after = (
        ceil_div(entries.count, part),
        values.shape[:dim],
        values.shape[dim + 1 :],
    )
    if surplus := parts * part - entries.count:
        values = padded(values, dim, 0, surplus, fold.identity(values.dtype))
        positions = padded(positions, dim, 0, surplus, 0)
    values, positions = (
        reshaped(each, [*before, parts, part, *after]) for each in (values, positions)
    )
    return moved(fold.name, tabulate(values, positions, dim + 1), [dim])
