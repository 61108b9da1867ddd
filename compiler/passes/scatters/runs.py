"""Folds a scatter's values in the order of their sorted positions, so that each place has a run.

One thread folds a run for a few of its columns. No run may keep that thread long, so the sorted
entries are cut into chunks, and a kernel first folds the part of each chunk that belongs to the run
in which it starts. A run is then its entries up to the second chunk that starts inside it, and one
partial result for each chunk from there on. So short runs need none. The partial results are
treated in much the same way, until they are few.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from compiler.ir.building import counting, looked_up, pointwise, reshaped, sliced
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, as_tensor
from compiler.ir.operations import apply_op, apply_to_tensors
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.record import Reduction
from compiler.ir.sizes import as_argument, ceil_div, typical
from compiler.passes.scatters.entries import Entries, joined, merged, unmerged

_CHUNK_BITS = 5
_CHUNK, _LONGEST = 2**_CHUNK_BITS, 64  # and the most terms on the last level


@dataclass(frozen=True)
class Runs:
    """Some entries in the order of their positions, whose runs `group` has found."""

    values: Tensor
    dim: int
    order: Tensor
    positions: Tensor
    bounds: Tensor
    is_sparse: bool  # whether `bounds` has the end of each entry's run, or else each place's start

    @staticmethod
    def of(entries: Entries, is_sparse: bool) -> Runs:
        """Sorts entries that have no batch axes."""
        vector = reshaped(entries.positions, [entries.count])
        amounts = [as_argument(entries.size), int(is_sparse)]
        results = apply_op(OPS["group"], [vector], [DataType.Int32] * 3, (), amounts)
        assert results[0].definition is not None
        results[0].definition.counts_from_end = entries.counts_from_end
        order, positions, bounds = map(as_tensor, results)
        values = looked_up(entries.values, order, entries.dim)
        return Runs(values, entries.dim, order, positions, bounds, is_sparse)

    def folded(self, fold: Reduction, starts: Tensor, ends: Tensor) -> Tensor:
        """The fold of the values from each start to its end, which are those of a run or equal."""

        def ragged(terms: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
            name = f"ragged_{fold.name}"
            return apply_to_tensors(name, [terms, starts, ends], terms.dtype, [self.dim])

        terms, level, parts = self.values, 0, []
        while typical(terms.shape[self.dim]) > _LONGEST:
            later = pointwise("add", _chunks_before(starts, 1), int(level == 0))
            chunk_start = pointwise("bitwise_left_shift", later, _CHUNK_BITS)
            parts.append(ragged(terms, starts, pointwise("minimum", ends, chunk_start)))
            starts, ends = later, _chunks_before(ends, 1)
            terms, level = self._leading(terms, level, ragged), level + 1
        total = ragged(terms, starts, ends)
        for part in reversed(parts):
            total = pointwise(fold.combine, part, total)
        return total

    def _leading(self, terms: Tensor, level: int, ragged: Callable[..., Tensor]) -> Tensor:
        """For each chunk of a level's terms, the fold of those in the run in which it starts."""
        chunks = counting(ceil_div(terms.shape[self.dim], _CHUNK))
        starts = pointwise("bitwise_left_shift", chunks, _CHUNK_BITS)
        entries = pointwise("bitwise_left_shift", starts, _CHUNK_BITS * level)
        positions = looked_up(self.positions, entries)
        places = entries if self.is_sparse else pointwise("add", positions, 1)
        run_ends = _chunks_before(looked_up(self.bounds, places), level)
        if level == 0:  # only a run that has all of the chunk before needs this one folded
            before = looked_up(
                self.positions, pointwise("maximum", pointwise("sub", starts, _CHUNK), 0)
            )
            run_ends = pointwise("where", pointwise("eq", before, positions), run_ends, starts)
        return ragged(
            terms, starts, pointwise("minimum", run_ends, pointwise("add", starts, _CHUNK))
        )


def _chunks_before(entries: Tensor, level: int) -> Tensor:
    """How many chunks of this level start before each of these entries."""
    if level == 0:
        return entries
    lower = pointwise("bitwise_right_shift", pointwise("sub", entries, 1), _CHUNK_BITS * level)
    return pointwise("add", lower, 1)


def by_runs(entries: Entries, fold: Reduction) -> Tensor:
    """The fold for each place."""
    if batch := entries.batch_axes:  # which become the leading digits of the positions
        axes, rank = [*batch, entries.dim], entries.values.rank
        leading = [
            Entries(
                entries.values, counting(entries.shape[n], n, rank), entries.dim, entries.shape[n]
            )
            for n in batch
        ]
        whole = joined([*leading, entries])
        values, positions = (merged(each, axes) for each in (whole.values, whole.positions))
        flat = replace(whole, values=values, positions=positions, dim=0)
        return unmerged(by_runs(flat, fold), axes, entries.shape)
    runs = Runs.of(entries, is_sparse=False)
    starts, ends = (sliced(runs.bounds, 0, n, n + entries.size) for n in (0, 1))
    return runs.folded(fold, starts, ends)
