"""Writes the reductions of one nest, from each thread's first term to their results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from compiler.codegen.elements import Element
from compiler.codegen.exchange import exchange_totals
from compiler.codegen.expressions import convert, literal
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.tiles import extents, iterations, offset_terms, subscripts
from compiler.codegen.totals import Total, plan_total
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, CLUSTER, ParallelType
from compiler.ir.graph import Scalar, Tensor, Value


class Totals:
    def __init__(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        dimensions: Mapping[ParallelType, int],
        stage: Stage,
    ) -> None:
        self._writer, self._dimensions = writer, dimensions
        self.of: dict[Tensor, Total] = {}
        shared: dict[object, Total] = {}
        totals = {tensor: plan_total(tensor, names[tensor], stage) for tensor in stage.reductions}
        for tensor, total in sorted(totals.items(), key=lambda item: not item[1].state):
            state = "Exponentials" if total.operation == "max" else total.state
            key = (state, total.term, total.kept, total.shared_by)
            is_field = total.state or key in shared  # a maximum may be a state's peak
            self.of[tensor] = shared.setdefault(key if is_field else tensor, total)
        self._all = list(shared.values())

    def start(self, depth: int) -> None:
        for total in (total for total in self._all if total.depth == depth):
            self._declare(total, "total", total.kept)
            if total.shared_by:
                operands = f"{total.kind} a, {total.kind} b"
                body = f"return {total.combined('a', 'b')};"
                self._writer.line(f"const auto {total.combiner} = []({operands}) {{ {body} }};")
            if total.turn is not None and not total.state:
                self._writer.line(f"{total.kind} {total.name}_lost{extents(total.kept)} = {{}};")

    def start_turn(self) -> None:
        for total in self._all:
            if total.batch is not None:
                kind = f"ft::Exponents<{iterations(total.batch)}, {total.dtype.cuda}>"
                self._writer.line(f"{kind} {total.name}_turn{extents(total.turn or ())};")
            elif total.turn is not None:
                self._declare(total, "turn", total.turn)

    @contextmanager
    def vector(self) -> Iterator[None]:
        """Around a loop over lanes. Summing them first costs nothing, and rounds less often."""
        totals = [total for total in self._all if total.sums_lanes]
        for total in totals:
            self._writer.line(f"{total.kind} {total.name}_lanes = -0.0f;")
        yield
        for total in totals:
            self._writer.line(f"{total.turn_value} += {total.name}_lanes;")

    def accumulate(self, values: Mapping[Element, str]) -> None:
        for total in self._all:
            term = convert(values[total.term], total.term.tensor.dtype, total.dtype)
            value = f"{total.name}_lanes" if total.sums_lanes else total.turn_value
            new = f"ft::take({value}, {term})" if total.state else total.combined(value, term)
            if total.factors:
                new = f"fma({', '.join(_spelled(each, values) for each in total.factors)}, {value})"
            if total.batch is not None:
                value, new = f"{value}.terms[{' + '.join(offset_terms(total.batch, 1)) or 0}]", term
            self._writer.line(f"{value} = {new};")

    def finish_turn(self) -> None:
        for total in self._all:
            if total.turn is None:
                continue
            with self._writer.loops(total.turn):
                if total.state:
                    line = f"{total.value} = {total.combined(total.value, total.turn_value)};"
                else:
                    lost = f"{total.name}_lost{subscripts(total.kept)}"
                    line = f"ft::add_compensated({total.value}, {lost}, {total.turn_value});"
                self._writer.line(line)

    def finish(self, depth: int) -> dict[Tensor, str]:
        """Combine the totals that end here, and give each reduction's value in its kept loops."""
        ending = [total for total in self._all if total.depth == depth]
        for parallel in (*BLOCK, CLUSTER):
            if totals := [total for total in ending if parallel in total.shared_by]:
                exchange_totals(self._writer, self._dimensions, totals, parallel)
        results = {}
        for tensor, total in self.of.items():
            if total in ending:
                assert tensor.definition is not None
                name = tensor.definition.name
                field = f".{'peak' if name == 'max' else name}" if total.state else ""
                results[tensor] = convert(total.value + field, total.dtype, tensor.dtype)
        return results

    def _declare(self, total: Total, role: str, loops: Sequence[Loop]) -> None:
        name = f"{total.name}_{role}"
        if not loops:
            self._writer.line(f"{total.kind} {name} = {total.identity};")
            return
        self._writer.line(f"{total.kind} {name}{extents(loops)};")
        with self._writer.loops(loops):
            self._writer.line(f"{name}{subscripts(loops)} = {total.identity};")


def _spelled(factor: Element | Scalar, values: Mapping[Element, str]) -> str:
    if isinstance(factor, Element):
        return values[factor]
    assert factor.constant is not None, "only a rescaling has a scalar factor"
    return literal(factor.constant, factor.dtype)
