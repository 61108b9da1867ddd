"""Writes the closures that turn a thread's scores into weights, by the pointwise generator.

A closure gets what it reads as early as it can:

| what it reads | is loaded |
| --- | --- |
| the same along a row | once for a run, and so is whatever is computed from only that |
| the same down a column, of 4 or 8 bytes | to shared memory, with the streamed tiles |
| any other small operand, such as a bias | to registers, before the scores are multiplied |
| a mask, or anything that is gathered | where it is used |
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from compiler.codegen.attention.share import SLOT, Share
from compiler.codegen.attention.values import ClosureValues, small_integers
from compiler.codegen.expressions import literal
from compiler.codegen.transfer import Place, load
from compiler.codegen.values import in_memory_order
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, Tensor, Value
from compiler.ir.index import Index
from compiler.ir.sizes import dynamic
from compiler.ir.solver import UNSOLVED

_MOST_EARLY_BYTES = 4  # for each score
_REGISTERS = ("first", "second")
_ON_SCORES = "bool is_whole, const char* staged, float* first, float* second"


class Closure:
    """The closure that computes `results` from the tensors in `sources`, over the same registers.

    In a tile that is not masked at all, each tensor in `assumed` has its value there. Beyond the
    last column the results are `fill`.
    """

    def __init__(
        self,
        share: Share,
        sources: Sequence[Tensor],
        results: Sequence[Tensor | None],
        assumed: Mapping[Tensor, bool],
        fill: float,
    ) -> None:
        self._share, self._sources, self._assumed, self._fill = share, sources, assumed, fill
        self._targets = [name for name, each in zip(_REGISTERS, results, strict=False) if each]
        self._results = share.elements([*filter(None, results)])
        steps = self._steps(())
        self._small = small_integers(steps)
        operands = (each for s in steps if share.has_columns(s.element) for each in s.operands)
        read = (e for e in dict.fromkeys(operands) if isinstance(e, Element))
        self._by_row = [e for e in read if not share.has_columns(e) and e.tensor not in sources]
        reads, whole = (self._reads(self._steps(self._by_row, each)) for each in (False, True))
        self.staged = [
            e for e in reads if not share.has_rows(e) and e.tensor.dtype.itemsize in (4, 8)
        ]
        wanted = (e for e in whole if e not in self.staged and e.tensor not in assumed)
        self._early, self.early_bytes = list[Element](), 0.0
        for element in sorted(wanted, key=lambda each: not share.has_rows(each)):
            if (total := self.early_bytes + self._bytes(element)) <= _MOST_EARLY_BYTES:
                self._early, self.early_bytes = [*self._early, element], total

    def _steps(self, given: Collection[Element], is_whole: bool = False) -> list[Step]:
        known = {*self._sources, *(self._assumed if is_whole else ())}
        return plan_elements(
            self._results, UNSOLVED, is_persistent=lambda e: e.tensor in known or e in given
        )

    def _reads(self, steps: Sequence[Step]) -> list[Element]:
        """The plain loads among some steps that differ from one tile to the next."""
        reads = (s.element for s in steps if s.element.tensor.definition is None and s.is_read)
        plain = (e for e in reads if not e.mask and not any(each.lookups for each in e.index))
        return [e for e in plain if self._share.has_columns(e)]

    def _bytes(self, element: Element) -> float:
        """The bytes of registers that an early load takes, for each score."""
        share, size = self._share, element.tensor.dtype.itemsize
        if not share.is_in_vectors(element):  # but in single words, or in windows of three vectors
            size = 4 if share.chain.is_transposed else 3 * size
        return size if share.has_rows(element) else size / 2

    def write(
        self, writer: Writer, names: Mapping[Value, str], name: str, staged: Mapping[Element, int]
    ) -> None:
        """Declares the closure. `staged` has each staged element's offset in a column's bytes."""
        share = self._share
        with writer.block(f"const auto {name} = [=](index_t member, index_t pair)", "};"):
            given = self._write_rows(writer, names)
            # GCC 12 crashes if a closure captures an array whose element type it had not completed.
            for dtype in dict.fromkeys(each.tensor.dtype.cuda for each in self._early):
                sizes = (f"sizeof(ft::Vector<{n.extent}, {dtype}>)" for n in share.vector_lanes)
                writer.line(f"static_assert({' + '.join(sizes)} > 0);")
            places = {each: self._rebased(writer, names, each) for each in self._early}
            with writer.block("return [=](index_t tile) mutable", "};"):
                loops = [share.vectors, share.rows, share.lanes]
                early = {
                    e: load(writer, p, in_memory_order(loops, p), share.wanted(e))
                    for e, p in places.items()
                }
                with writer.block(f"return [=]({_ON_SCORES}) mutable", "};"):
                    for outer, line in filter(None, (each.unfinished for each in early.values())):
                        with writer.loops(outer):
                            writer.line(line)
                    given |= {element: each.value for element, each in early.items()}
                    with writer.predicated((), "is_whole" if self._assumed else ""):
                        self._write_scores(writer, names, given, staged, is_whole=True)
                    if self._assumed:
                        with writer.block("else"):
                            self._write_scores(writer, names, given, staged, is_whole=False)
                    if share.has_column:
                        self._write_fill(writer)

    def _rebased(self, writer: Writer, names: Mapping[Value, str], element: Element) -> Place:
        """An element's place. For aligned vectors, a run computes most of the address once."""
        share, place = self._share, Place.of(element, names[element.tensor])
        moving = {share.tile, *(each.variable for each in (share.vectors, share.rows, share.lanes))}
        if moving & place.address.nonlinear or not share.is_in_vectors(element):
            return place
        own = Index({atom: n for atom, n in place.address.terms.items() if atom in moving})
        first = replace(place, address=place.address + own * -1)
        name = writer.fresh(f"{place.pointer}_rows")
        writer.line(
            f"const {place.dtype.cuda}* const {name} = {place.pointer} + ({first.offset(writer)});"
        )
        return replace(place, pointer=name, address=own)

    def _write_rows(self, writer: Writer, names: Mapping[Value, str]) -> dict[Element, str]:
        share, steps = self._share, plan_elements(self._by_row, UNSOLVED)
        arrays = {each: writer.fresh(f"{names[each.tensor]}_row") for each in self._by_row}
        for element, array in arrays.items():
            writer.line(f"{element.tensor.dtype.cuda} {array}[2];")
        if arrays:
            values = ClosureValues(writer, names, steps, [share.rows], share.has_row)
            values.load(steps)
            with writer.loops([share.rows]):
                found = values.compute(steps, share.has_row)
                for element, array in arrays.items():
                    writer.line(f"{array}[r] = {found[element]};")
        return {element: f"{array}[r]" for element, array in arrays.items()}

    def _write_scores(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        given: Mapping[Element, str],
        staged: Mapping[Element, int],
        is_whole: bool,
    ) -> None:
        share, steps, given = self._share, self._steps(self._by_row, is_whole), dict(given)
        loops, predicates = [share.rows, share.lanes], share.inside
        with writer.loops([share.vectors]):
            for element in (step.element for step in steps if step.is_read):
                tensor = element.tensor
                if tensor in self._sources:
                    given[element] = f"{_REGISTERS[self._sources.index(tensor)]}[{SLOT}]"
                elif is_whole and tensor in self._assumed:
                    given[element] = literal(self._assumed[tensor], DataType.Bool)
                elif element in staged:
                    place = staged_place(writer, names, share, element, staged[element], "const ")
                    given[element] = load(writer, place, [share.lanes], []).value
            values = ClosureValues(writer, names, steps, loops, predicates, given)
            values.small |= self._small
            values.load(steps)
            with writer.loops(loops):
                found = [*map(values.compute(steps, predicates).__getitem__, self._results)]
                results = [writer.fresh(f"{name}_result") for name in self._targets]
                for name, value in zip(results, found, strict=True):
                    writer.line(f"const float {name} = {value};")
                for target, name in zip(self._targets, results, strict=True):
                    writer.line(f"{target}[{SLOT}] = {name};")

    def _write_fill(self, writer: Writer) -> None:
        share, fill = self._share, literal(self._fill, DataType.Float)
        whole_tiles = writer.integer(dynamic(share.chain.columns) // share.tiling.columns)
        loops = [share.vectors, share.rows, share.lanes]
        with writer.block(f"if (__builtin_expect(tile >= {whole_tiles}, 0))"), writer.loops(loops):
            for target in self._targets:
                test = writer.condition(share.has_column)
                writer.line(f"if (!({test})) {target}[{SLOT}] = {fill};")


def staged_place(
    writer: Writer,
    names: Mapping[Value, str],
    share: Share,
    element: Element,
    offset: int,
    qualifier: str = "",
) -> Place:
    """Declares the array in shared memory that has an element for each of a tile's columns."""
    name = writer.fresh(f"{names[element.tensor]}_staged")
    kind = qualifier + element.tensor.dtype.cuda
    writer.line(f"{kind}* const {name} = ({kind}*)(staged + {offset * share.tiling.columns});")
    return Place(name, share.within, element.tensor.dtype, MAX_ALIGNMENT, (0, share.tiling.columns))


def closures_of(share: Share, assumed: Mapping[Tensor, bool]) -> dict[str, Closure]:
    """A kernel's closures by name: one for the scores, and one for any work after the softmax."""
    chain = share.chain
    fill = -math.inf if chain.softmax else 0.0
    closures = {"weigh": Closure(share, chain.products, chain.weighed, assumed, fill)}
    if chain.softmax and chain.lead.weights is not chain.softmax.terms:
        closures["drop"] = Closure(share, [chain.softmax.terms], [chain.lead.weights], {}, 0.0)
    return closures


def staged_offsets(closures: Mapping[str, Closure]) -> tuple[dict[Element, int], int]:
    """Each staged element's offset in a column's bytes, and the number of those."""
    offsets, size = dict[Element, int](), 0
    for element in dict.fromkeys(each for closure in closures.values() for each in closure.staged):
        offsets[element], size = size, size + element.tensor.dtype.itemsize
    return offsets, size
