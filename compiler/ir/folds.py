"""The gradient of folding terms into results, which reductions and scatters share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term


@dataclass(frozen=True)
class Fold:
    """Which terms go into which result. There may be several tensors of terms."""

    # From a pointwise op's name and tensors like the terms, to a tensor like the results.
    fold: Callable[[str, Sequence[Term]], Term]
    # From a tensor like the results, to the value that each term's own result has there.
    spread: Callable[[Term], Sequence[Term]]

    def gradients(self, combine: str, g: Term, y: Term, *terms: Term) -> Sequence[Term | Masked]:
        """The terms' gradients, if they were folded by the op `combine`."""
        if combine == "add":
            return self.spread(g)
        if combine == "mul":
            return self._of_product(g, terms)
        return self._of_extreme(g, y, terms)

    def _of_product(self, g: Term, terms: Sequence[Term]) -> list[Masked]:
        """Each term gets the product of the others, which takes no division by a zero."""
        zeros = [each.eq(0) for each in terms]
        factors = [zero.where(1, each) for zero, each in zip(zeros, terms, strict=True)]
        products = self.spread(g * self.fold("mul", factors))
        counts = self.spread(self.fold("add", [each.to(g.dtype.widened.real) for each in zeros]))
        return [
            (product / factor).only_where(count <= zero)
            for product, factor, count, zero in zip(products, factors, counts, zeros, strict=True)
        ]

    def _of_extreme(self, g: Term, y: Term, terms: Sequence[Term]) -> list[Masked]:
        """The terms that tie for the extreme share its gradient evenly."""
        pairs = zip(terms, self.spread(y), strict=True)
        hits = [term.to(y.dtype).eq(extreme) for term, extreme in pairs]
        shares = self.spread(g / self.fold("add", [each.to(g.dtype.widened) for each in hits]))
        return [share.only_where(hit) for share, hit in zip(shares, hits, strict=True)]
