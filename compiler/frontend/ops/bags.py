"""The bags of an embedding, each of which is a range of its indices."""

from __future__ import annotations

from compiler.frontend.ops import lengths as n
from compiler.ir.building import along, counting, padded, pointwise, sliced
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.reductions import REDUCTIONS


class Bags:
    """Some indices, with where each bag starts and ends. An offset past them is an error."""

    def __init__(
        self, index: Tensor, offsets: Tensor, has_last_offset: bool, padding: Amount | None = None
    ) -> None:
        self.index, length = index, n.length_of(index, 0)
        count = n.minus(n.length_of(offsets, 0), int(has_last_offset))
        bounds = offsets if has_last_offset else padded(offsets, 0, 0, 1, n.as_scalar(length))
        bounds = apply_to_tensors(
            "take_along_axis", [counting(n.plus(length, 1)), bounds], DataType.Int32, [0]
        )
        assert bounds.definition is not None
        bounds.definition.counts_from_end = False
        self.starts, self.ends = (
            sliced(bounds, 0, first, n.plus(count, first)) for first in (0, 1)
        )
        self._is_kept = None if padding is None else pointwise("ne", index, n.as_scalar(padding))

    def folded(self, combine: str, terms: Tensor) -> Tensor:
        """The fold of each bag's terms by a pointwise op, without those of the padding index."""
        fold = REDUCTIONS[combine]
        if self._is_kept:
            is_kept = along(self._is_kept, 0, terms.rank)
            terms = pointwise("where", is_kept, terms, fold.identity(terms.dtype))
        return apply_to_tensors(
            f"ragged_{fold.name}", [terms, self.starts, self.ends], terms.dtype, [0]
        )

    def sizes(self) -> Tensor:
        if self._is_kept:
            return self.folded("add", cast_tensor(self._is_kept, DataType.Int32))
        return pointwise("maximum", pointwise("sub", self.ends, self.starts), 0)

    def pooled(self, rows: Tensor, mode: str, weights: Tensor | None) -> Tensor:
        """The sum, mean or max of each bag's rows. That of an empty bag is 0."""
        sizes = along(self.sizes(), 0, 2)
        if mode == "max":
            return pointwise("where", pointwise("gt", sizes, 0), self.folded("maximum", rows), 0)
        total = self.folded(
            "add", pointwise("mul", rows, along(weights, 0, 2)) if weights else rows
        )
        if mode == "sum":
            return total
        return pointwise("truediv", total, cast_tensor(pointwise("maximum", sizes, 1), rows.dtype))
