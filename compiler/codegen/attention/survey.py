"""Writes the closure that bounds the mask over a tile, so that a masked tile is never loaded.

It follows the mask's ops by interval arithmetic. Positions need only the tile's corners, so a
causal mask or a sliding window costs no memory. For anything that is read, the closure goes through
the tile's few values if that is quick, and else through a table of their extremes over 64 rows and
64 columns, which an earlier launch makes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compiler.codegen.attention.chains import Chain, granule
from compiler.codegen.attention.masks import Condition, conditions_of
from compiler.codegen.attention.tiling import Tiling
from compiler.codegen.attention.values import ClosureValues
from compiler.codegen.expressions import literal
from compiler.codegen.writer import Writer
from compiler.ir.building import moved, padded, pointwise, reshaped
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, needed_for, plan_elements
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.index import Index, Quotient, Variable
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.reductions import highest, lowest
from compiler.ir.sizes import ceil_div, is_symbolic, typical
from compiler.ir.solver import UNSOLVED

_SIDE = 64  # of the squares that a table has an entry for
_FEW = 8  # values in a tile, which need no table
_NEVER = 2**30  # the step of a variable that changes nothing
_EXACT = (DataType.Bool, DataType.Int32, DataType.Int)
_ORDERED = ("lt", "le", "gt", "ge", "eq", "ne", "minimum", "maximum", "where")
_ON_INTEGERS = {
    name: name for name in (*_ORDERED, "add", "sub", "mul", "neg", "abs", "floor_divide")
}
_ON_BOOLS = {name: name for name in _ORDERED} | {
    f"{family}_{name}": own
    for family in ("logical", "bitwise")
    for name, own in (("and", "minimum"), ("or", "maximum"), ("not", "invert"))
}


@dataclass
class Tables:
    """The extremes of some tensors' values over squares, which all of an op's kernels share."""

    made: dict[tuple[Tensor, tuple[int, ...], bool], list[Tensor]] = field(default_factory=dict)

    def of(self, tensor: Tensor, dims: tuple[int, ...], tests_lowest: bool) -> list[Tensor]:
        if (key := (tensor, dims, tests_lowest)) not in self.made:
            if tests_lowest:
                tensor = pointwise("ne", cast_tensor(tensor, tensor.dtype.widened), -math.inf)
            self.made[key] = [allocated(_extremes(name, tensor, dims)) for name in ("min", "max")]
        return self.made[key]


def _extremes(name: str, tensor: Tensor, dims: Sequence[int]) -> Tensor:
    shape, reduced = list[int](), []
    for dim, size in enumerate(tensor.shape):
        if dim in dims and size > _SIDE and (spare := ceil_div(size, _SIDE) * _SIDE - size):
            neutral = (highest if name == "min" else lowest)(tensor.dtype)
            tensor = padded(tensor, dim, 0, spare, neutral)
        shape += [ceil_div(size, _SIDE), _SIDE if size > _SIDE else size] if dim in dims else [size]
        reduced += [len(shape) - 1] * (dim in dims)
    return moved(name, reshaped(tensor, shape), reduced)


class Mask:
    """A kernel's mask, at the variables `member`, `row` and `column`."""

    def __init__(self, chain: Chain, packing: int = 1) -> None:
        self.chain = chain
        self.member = Variable("member", chain.products[0].shape[0] // packing)
        self.row, self.column = (
            Variable("row", chain.rows * packing),
            Variable("column", chain.columns),
        )
        self.position = Index.of(self.row) // packing
        index = Index.of(self.member) * packing, self.position, Index.of(self.column)
        results = chain.elements(filter(None, chain.weighed), *index)
        steps = plan_elements(results, UNSOLVED, is_persistent=lambda e: e.tensor in chain.products)
        self.steps = {step.element: step for step in steps}
        found = conditions_of(results, steps, chain.softmax is not None)
        bounded = (each for each in found if not self._needs_scores(each))
        self.conditions = [c for c in bounded if c.wanted is not None or self._is_shared(c)]

    @property
    def assumed(self) -> dict[Tensor, bool]:
        """The tensors that have one known value throughout a tile that is not masked at all."""
        tensors = [each.tensor for each in self.steps]
        known = (each for each in self.conditions if tensors.count(each.element.tensor) == 1)
        return {each.element.tensor: each.wanted for each in known if each.wanted is not None}

    def behind(self, element: Element) -> list[Step]:
        """The steps that an element needs, in order."""
        return needed_for([element], [*self.steps.values()])

    def varies(self, element: Element) -> list[int]:
        """The granules of an element's value along the rows and the columns."""
        return [granule(self.behind(element), each) for each in (self.row, self.column)]

    def _needs_scores(self, condition: Condition) -> bool:
        return any(s.element.tensor in self.chain.products for s in self.behind(condition.element))

    def _is_shared(self, condition: Condition) -> bool:
        """Whether heads share a float tensor, so that it is likely a mask and cheap to survey."""
        steps = self.behind(condition.element)
        keys = self.row if self.chain.is_transposed else self.column
        return granule(steps, self.member) != 1 and granule(steps, keys) != 0


class SurveyWriter:
    """Writes the closure's body. `tables_read` then has the tables that the kernel needs."""

    def __init__(
        self, writer: Writer, names: dict[Value, str], mask: Mask, tiling: Tiling, tables: Tables
    ) -> None:
        self._writer, self._names, self._mask, self._tiling, self._tables = (
            writer,
            names,
            mask,
            tiling,
            tables,
        )
        self._ranges: dict[Element, str] = {}
        self.tables_read: list[Tensor] = []
        reads = (s.element for c in mask.conditions for s in mask.behind(c.element) if s.is_read)
        # A mask that lists its blocks has told us all that tables could.
        self._has_blocks = any(min(map(typical, mask.varies(each))) >= _SIDE // 2 for each in reads)

    def write(self) -> None:
        self._writer.line("ft::Interval passes = {1, 1};")
        for condition in self._mask.conditions:
            if condition.wanted is None:
                own = f"{{1, {self._leaf(condition.element, tests_lowest=True)}.high}}"
            else:
                own = self._range(condition.element)
                own = own if condition.wanted else f"ft::Interval::invert({own})"
            self._writer.line(f"passes = ft::Interval::minimum(passes, {own});")
        self._writer.line("return passes;")

    def _range(self, operand: Element | Scalar) -> str:
        if isinstance(operand, Scalar):
            value = operand.constant
            own = self._names[operand] if value is None else literal(value, operand.dtype)
            return f"{{{own}, {own}}}"
        if operand not in self._ranges:
            self._ranges[operand] = self._by_rule(operand) or self._leaf(operand)
        return self._ranges[operand]

    def _declared(self, value: str) -> str:
        self._writer.line(f"const ft::Interval {(name := self._writer.fresh('range'))} = {value};")
        return name

    def _moved_from(self, element: Element) -> list[Element]:
        """An element, and then those that it only moves."""
        op = element.tensor.definition
        if op and (op.may_view or op.name == "set"):
            source = self._mask.steps[element].operands[0]
            return [element, *(self._moved_from(source) if isinstance(source, Element) else ())]
        return [element]

    def _by_rule(self, element: Element) -> str | None:
        step = self._mask.steps[self._moved_from(element)[-1]]
        op = step.element.tensor.definition
        if op is None or step.is_read or not any(self._mask.varies(element)):
            return None
        if op.name == "iota":
            return self._corners(step.element)
        dtypes = [each.dtype for each in (*op.inputs, op.output)]
        if not {*dtypes} <= {*_EXACT}:
            return None
        if op.name == "cast" and DataType.Bool is not op.output.dtype:
            own = self._range(step.operands[0])
            if dtypes[0].itemsize < dtypes[1].itemsize:
                return own
            return self._declared(f"ft::Interval::checked({own}, {own}, {own})")
        if op.name == "cast":
            return self._declared(f"ft::Interval::ne({self._range(step.operands[0])}, {{0, 0}})")
        rule = (_ON_BOOLS if op.inputs[-1].dtype is DataType.Bool else _ON_INTEGERS).get(op.name)
        return rule and self._declared(
            f"ft::Interval::{rule}({', '.join(map(self._range, step.operands))})"
        )

    def _corners(self, iota: Element) -> str | None:
        """The range of a position that never falls from one row or column to the next."""
        if not all(_rises(index, {self._mask.row, self._mask.column}) for index in iota.index):
            return None
        at = self._closure([iota], self._mask.behind(iota), "{0}")
        return self._declared(f"{{{at}(rows.low, columns.low), {at}(rows.high, columns.high)}}")

    def _leaf(self, element: Element, tests_lowest: bool = False) -> str:
        """The range of a value that no rule bounds, or of whether it is not -inf."""
        mask, tiling, steps = self._mask, self._tiling, self._mask.behind(element)
        granules = mask.varies(element)
        counts = [
            ceil_div(min(side, typical(variable.extent)), typical(n)) if n else 1
            for n, side, variable in zip(
                granules, (tiling.rows, tiling.columns), (mask.row, mask.column), strict=True
            )
        ]
        # With one query, as in decoding, a launch would take longer than a tile's row does.
        if math.prod(counts) <= _FEW or (mask.chain.rows == 1 and not mask.chain.is_transposed):
            own = (
                f"(float({{0}}) != {literal(-math.inf, DataType.Float)})" if tests_lowest else "{0}"
            )
            return self._over(granules, [element], steps, f"ft::Interval{{{{{own}, {own}}}}}")
        regular = [(e, dims) for e in self._moved_from(element) if (dims := self._tiled_dims(e))]
        is_one_tile = typical(mask.column.extent) <= tiling.columns
        if self._has_blocks or is_one_tile or not regular:
            is_bool = tests_lowest or element.tensor.dtype is DataType.Bool
            return "ft::Interval{0, 1}" if is_bool else "ft::Interval::unknown()"
        source, dims = regular[-1]
        tables = self._tables.of(source.tensor, dims, tests_lowest)
        for table in (each for each in tables if each not in self.tables_read):
            self._names[table] = f"table{len(self.tables_read)}"
            self.tables_read.append(table)
        index = [each // _SIDE if dim in dims else each for dim, each in enumerate(source.index)]
        entries = [Element(table, tuple(index)) for table in tables]
        steps = [Step(each, is_read=True) for each in entries]
        granules = [granule(steps, each) for each in (mask.row, mask.column)]
        return self._over(granules, entries, steps, "ft::Interval{{{0}, {1}}}")

    def _tiled_dims(self, element: Element) -> tuple[int, ...]:
        """An element's axes that are plainly the rows and the columns, or none if any is not."""
        mask = self._mask
        dims = [
            n for n, each in enumerate(element.index) if {mask.row, mask.column} & each.variables
        ]
        plain = (mask.position, Index.of(mask.column))
        is_plain = not element.mask and all(element.index[dim] in plain for dim in dims)
        return tuple(dims) if is_plain else ()

    def _over(
        self, granules: Sequence[int], results: Sequence[Element], steps: Sequence[Step], form: str
    ) -> str:
        row_step, column_step = (self._writer.integer(each or _NEVER) for each in granules)
        at = self._closure(results, steps, form)
        return self._declared(f"ft::Interval::over(rows, {row_step}, columns, {column_step}, {at})")

    def _closure(self, results: Sequence[Element], steps: Sequence[Step], form: str) -> str:
        """Declares a closure from a row and a column to `form` of the results. Gives its name."""
        writer, name = self._writer, self._writer.fresh("at")
        with writer.block(f"const auto {name} = [=](index_t row, index_t column)", "};"):
            values = ClosureValues(writer, self._names, steps, (), ())
            values.load(steps)
            found: Mapping[Element, str] = values.compute(steps, ())
            writer.line(f"return {form.format(*map(found.__getitem__, results))};")
        return name


def _rises(index: Index, variables: set[Variable]) -> bool:
    moving = ((a, c) for a, c in index.terms.items() if variables & Index.of(a).variables)
    return all(
        not is_symbolic(factor)
        and factor > 0
        and (
            isinstance(atom, Variable)
            or (isinstance(atom, Quotient) and _rises(atom.dividend, variables))
        )
        for atom, factor in moving
    )
