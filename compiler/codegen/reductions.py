"""Writes the reductions of one nest, from each thread's first term to their results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from compiler.codegen.accumulators import Accumulator, plan_accumulators
from compiler.codegen.all_reduce import write_all_reduce
from compiler.codegen.expressions import convert, literal
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.tiles import extents, iterations, offset_terms, subscripts
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, CLUSTER, ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import Scalar, Tensor, Value


class Accumulators:
    """Writes the code for a stage's accumulators, as `NestWriter` goes through the nest."""

    def __init__(
        self,
        writer: Writer,
        dimensions: Mapping[ParallelType, int],
        accumulators: Mapping[Tensor, Accumulator],
    ) -> None:
        self._writer, self._dimensions = writer, dimensions
        self.of: dict[Tensor, Accumulator] = {}
        shared: dict[object, Accumulator] = {}
        for tensor, acc in sorted(accumulators.items(), key=lambda item: not item[1].state):
            state = "Exponentials" if acc.op.name == "max" else acc.state
            key = (state, acc.term, acc.kept, acc.shared_by)
            is_field = acc.state or key in shared  # a maximum may be a state's peak
            self.of[tensor] = shared.setdefault(key if is_field else tensor, acc)
        self.distinct = list(shared.values())

    @staticmethod
    def of_nest(
        writer: Writer,
        names: Mapping[Value, str],
        dimensions: Mapping[ParallelType, int],
        stage: Stage,
    ) -> Accumulators:
        return Accumulators(writer, dimensions, plan_accumulators(names, stage))

    def start(self, depth: int) -> None:
        """Declares the accumulators that start at this loop depth."""
        for acc in (acc for acc in self.distinct if acc.depth == depth):
            self._declare(acc, "acc", acc.kept)
            if acc.shared_by:
                operands = f"{acc.kind} a, {acc.kind} b"
                body = f"return {acc.combined('a', 'b')};"
                self._writer.line(f"const auto {acc.combiner} = []({operands}) {{ {body} }};")
            if acc.iteration is not None and not acc.state:
                self._writer.line(f"{acc.kind} {acc.name}_lost{extents(acc.kept)} = {{}};")

    def clear(self) -> None:
        """Sets all the accumulators back to their identities."""
        for acc in self.distinct:
            with self._writer.loops(acc.kept):
                self._writer.line(f"{acc.value} = {acc.identity};")

    def start_iteration(self) -> None:
        """Declares the accumulators that last for only one serial iteration."""
        for acc in self.distinct:
            if acc.batch is not None:
                kind = f"ft::Exponents<{iterations(acc.batch)}, {acc.dtype.cuda}>"
                self._writer.line(f"{kind} {acc.name}_iteration{extents(acc.iteration or ())};")
            elif acc.iteration is not None:
                self._declare(acc, "iteration", acc.iteration)

    @contextmanager
    def vector(self) -> Iterator[None]:
        """Encloses a loop over lanes, and adds each sum of lanes to its accumulator afterward.

        Summing the lanes first costs nothing, and makes fewer roundings of the larger sum.
        """
        accumulators = [acc for acc in self.distinct if acc.sums_lanes]
        for acc in accumulators:
            self._writer.line(f"{acc.kind} {acc.name}_lanes = -0.0f;")
        yield
        for acc in accumulators:
            self._writer.line(f"{acc.iteration_value} += {acc.name}_lanes;")

    def accumulate(self, values: Mapping[Element, str]) -> None:
        """Folds one term into each accumulator. `values` has the C++ for each element."""
        for acc in self.distinct:
            term = convert(values[acc.term], acc.term.tensor.dtype, acc.dtype)
            value = f"{acc.name}_lanes" if acc.sums_lanes else acc.iteration_value
            new = f"ft::take({value}, {term})" if acc.state else acc.combined(value, term)
            if acc.factors:
                new = f"fma({', '.join(_spelled(each, values) for each in acc.factors)}, {value})"
            if acc.batch is not None:
                value, new = (f"{value}.terms[{' + '.join(offset_terms(acc.batch, 1)) or 0}]", term)
            self._writer.line(f"{value} = {new};")

    def finish_iteration(self) -> None:
        """Folds each iteration's accumulator into the main one. A sum does so by Kahan's method."""
        for acc in self.distinct:
            if acc.iteration is None:
                continue
            with self._writer.loops(acc.iteration):
                if acc.state:
                    line = f"{acc.value} = {acc.combined(acc.value, acc.iteration_value)};"
                else:
                    lost = f"{acc.name}_lost{subscripts(acc.kept)}"
                    line = f"ft::add_compensated({acc.value}, {lost}, {acc.iteration_value});"
                self._writer.line(line)

    def finish(self, depth: int) -> dict[Tensor, str]:
        """All-reduces the accumulators that end at this depth, and returns each result's C++.

        That C++ is valid inside the accumulator's kept loops.
        """
        ending = [acc for acc in self.distinct if acc.depth == depth]
        for parallel in (*BLOCK, CLUSTER):
            if accumulators := [acc for acc in ending if parallel in acc.shared_by]:
                write_all_reduce(self._writer, self._dimensions, accumulators, parallel)
        results = {}
        for tensor, acc in self.of.items():
            if acc in ending:
                value = acc.value + field_of(tensor, acc)
                results[tensor] = convert(value, acc.dtype, tensor.dtype)
        return results

    def _declare(self, acc: Accumulator, role: str, loops: Sequence[Loop]) -> None:
        name = f"{acc.name}_{role}"
        if not loops:
            self._writer.line(f"{acc.kind} {name} = {acc.identity};")
            return
        self._writer.line(f"{acc.kind} {name}{extents(loops)};")
        with self._writer.loops(loops):
            self._writer.line(f"{name}{subscripts(loops)} = {acc.identity};")


def field_of(tensor: Tensor, acc: Accumulator) -> str:
    """The C++ that takes a reduction's result from its accumulator, if that is a running state."""
    assert tensor.definition is not None
    name = tensor.definition.name
    return f".{'peak' if name == 'max' else name}" if acc.state else ""


def _spelled(factor: Element | Scalar, values: Mapping[Element, str]) -> str:
    if isinstance(factor, Element):
        return values[factor]
    assert factor.constant is not None, "only a rescaling has a scalar factor"
    return literal(factor.constant, factor.dtype)
