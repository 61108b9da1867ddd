"""A thread's share of a tile of scores: two adjacent rows, and eight columns in every 32."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.codegen.attention.chains import Chain
from compiler.codegen.attention.tiling import Tiling
from compiler.codegen.stages import Loop
from compiler.codegen.tiles import hold_somewhere
from compiler.codegen.transfer import Place
from compiler.ir.domain import ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import Tensor
from compiler.ir.index import Index, Predicate, Variable
from compiler.ir.sizes import ceil_div, dynamic, known_divisor

SLOT = "ft::slot(u0, r, v0)"


class Share:
    """The variables that the closures have in C++."""

    def __init__(self, chain: Chain, tiling: Tiling, is_masked: bool) -> None:
        """An item that is wholly masked, or a split with no columns, takes a step beyond them."""
        self.chain, self.tiling, rows = chain, tiling, dynamic(chain.rows) * tiling.packing
        self.member = Variable("member", chain.products[0].shape[0] // tiling.packing)
        self.pair = Variable("pair", ceil_div(rows, tiling.rows) * (tiling.rows // 2))
        self.tile = Variable("tile", ceil_div(chain.columns, tiling.columns) + 1)
        self.rows = Loop(Variable("r", 2, is_lane=chain.is_transposed), ParallelType.unroll)
        self.vectors = Loop(Variable("u0", tiling.columns // 32), ParallelType.unroll)
        self.lanes = Loop(Variable("v0", 8, is_lane=True), ParallelType.vectorize)
        self.row = Index.of(self.pair) * 2 + Index.of(self.rows.variable)
        self.within = self.place(self.vectors.variable)
        self.column = Index.of(self.tile) * tiling.columns + self.within
        # The predicates for a row and for a column, which sizes of whole tiles need fewer of.
        self.has_row = [] if rows % tiling.rows == 0 else [Predicate.below(self.row, rows)]
        self.has_column = [Predicate.below(self.column, dynamic(chain.columns))]
        if chain.columns % tiling.columns == 0:
            tiles = dynamic(chain.columns // tiling.columns)
            self.has_column = [Predicate(Index.of(self.tile), tiles)] * (
                is_masked or tiling.splits > 1
            )
        self.inside = [*self.has_row, *self.has_column]

    def place(self, vector: Variable) -> Index:
        """A column within a tile, or an element within a row of the results."""
        first = Index.of(vector) * 32 + Index.of(Variable("quad", 4)) * 8
        return first + Index.of(self.lanes.variable)

    def unpacked(self, member: Index, row: Index) -> tuple[Index, Index]:
        """The member of the batch and its own row, for a row among those of packed heads."""
        position, head = divmod(row, self.tiling.packing)
        return member * self.tiling.packing + head, position

    def elements(self, tensors: Sequence[Tensor]) -> list[Element]:
        return self.chain.elements(
            tensors, *self.unpacked(Index.of(self.member), self.row), self.column
        )

    @property
    def vector_lanes(self) -> list[Variable]:
        return [each.variable for each in (self.lanes, self.rows) if each.variable.is_lane]

    def wanted(self, element: Element) -> list[Predicate]:
        """The predicates for a load. A vector that lies within its tensor's row is loaded whole."""
        last, length = element.index[-1], element.tensor.shape[-1]
        for lane in self.vector_lanes:
            is_along = last in (self.row, self.column) and last.slope(lane) == 1
            if is_along and known_divisor(length, lane.extent) == lane.extent:
                return hold_somewhere(self.inside, lane)
        return self.inside

    def is_in_vectors(self, element: Element) -> bool:
        tested = {each for predicate in self.wanted(element) for each in predicate.index.variables}
        lanes = (each for each in self.vector_lanes if each not in tested)
        return any(Place.of(element, "").aligned_width(lane) == lane.extent for lane in lanes)

    def has_rows(self, element: Element) -> bool:
        return any(
            self.rows.variable in each.variables or self.pair in each.variables
            for each in element.expressions
        )

    def has_columns(self, element: Element) -> bool:
        return self.tile in element.variables
