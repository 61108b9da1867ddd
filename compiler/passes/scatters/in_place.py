"""Makes a scatter into a few places of an input touch only those, as a KV cache's update must.

Of the entries for one place, one is chosen to store the result, and the others are skipped.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.ir.building import along, counting, looked_up, padded, pointwise, sliced
from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.record import Scatter
from compiler.ir.ops.reductions import REDUCTIONS
from compiler.ir.sizes import dynamic, typical
from compiler.passes.scatters import folds
from compiler.passes.scatters.entries import Entries, joined, leading
from compiler.passes.scatters.lowering import last_entries
from compiler.passes.scatters.runs import Runs


def scatters_in_place(
    operations: Sequence[Operation], uses: Mapping[Value, int]
) -> dict[Tensor, Tensor]:
    """Maps each update that only stores a small scatter into its own target to that scatter."""
    found = {}
    for update in (op for op in operations if op.name == "update"):
        new, target = update.tensor_inputs
        scatter = new.definition
        if not (scatter and isinstance(scatter.kind, Scatter)) or uses[new] > 1:
            continue
        values, old, *_ = scatter.tensor_inputs
        is_small = values.size and 2 * typical(values.size) <= typical(target.size)
        if is_small and leading(old, values, scatter.dims) is target:
            whole = joined(Entries.of(scatter))
            is_foldable = folds.suits_comparisons(whole, whole.count) or not whole.batch_axes
            if scatter.kind.combine is None or is_foldable:
                found[as_tensor(update.output)] = new
    return found


def lower_update(update: Operation, new: Tensor) -> Tensor:
    """The `write_at` that replaces an update with the scatter `new`."""
    scatter, target = new.definition, update.tensor_inputs[1]
    assert scatter is not None
    assert isinstance(scatter.kind, Scatter)
    parts, combine = [each.checked() for each in Entries.of(scatter)], scatter.kind.combine
    whole, positions = joined(parts), [each.positions for each in parts]
    values, is_chosen = whole.values, None
    if combine and not folds.suits_comparisons(whole, whole.count):
        runs = Runs.of(whole, is_sparse=True)
        is_first = _starts_a_run(runs)
        starts = counting(whole.count)
        ends = pointwise("where", is_first, runs.bounds, starts)
        values = runs.folded(REDUCTIONS[combine], starts, ends)
        positions = [looked_up(each, runs.order, whole.dim) for each in positions]
        is_chosen = along(is_first, whole.dim, values.rank)
    elif whole.count != 1:
        is_chosen = _is_last(whole)
        if combine:
            values = folds.by_comparison(whole, REDUCTIONS[combine], whole.positions)
    if combine:
        old = target
        for dim, own in zip(scatter.dims, positions, strict=True):
            old = looked_up(old, own, dim)
        total = cast_tensor(
            pointwise(combine, cast_tensor(old, values.dtype), values), target.dtype
        )
        values = apply_to_tensors("segment_set", [total], total.dtype)
    if is_chosen:
        positions[0] = pointwise("where", is_chosen, positions[0], dynamic(parts[0].size))
    return apply_to_tensors("write_at", [values, target, *positions], target.dtype, scatter.dims)


def _is_last(entries: Entries) -> Tensor:
    """Whether each entry is the last for its position."""
    numbered = entries.numbered()
    if folds.suits_comparisons(numbered, entries.count):
        last = folds.by_comparison(numbered, REDUCTIONS["maximum"], entries.positions)
    else:
        last = looked_up(last_entries(entries), entries.positions, entries.dim)
    return pointwise("eq", last, numbered.values)


def _starts_a_run(runs: Runs) -> Tensor:
    count = runs.positions.shape[0]
    before = sliced(padded(runs.positions, 0, 1, 0, -1), 0, 0, count)
    return pointwise("ne", before, runs.positions)
