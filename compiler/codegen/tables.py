"""Writes the reductions that leave a table for each row in shared memory.

A `rank` leaves the labels of the best keys, in order. A tally leaves the fold of the values for
each position. In both, the nest only collects a tile's terms in registers, since the threads must
then work together, which they cannot do under a predicate.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from compiler.codegen.accumulators import plan_accumulators
from compiler.codegen.all_reduce import Team, declare_team
from compiler.codegen.expressions import combiner, literal
from compiler.codegen.reductions import Accumulators
from compiler.codegen.stages import Stage
from compiler.codegen.tiles import iterations, offset_terms
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value
from compiler.ir.ops.record import Table
from compiler.ir.ops.sorts import RANK, entry_bytes
from compiler.ir.sizes import ceil_power, reserve, round_up

_PACKINGS = {4: "unsigned", 8: "unsigned long long", 16: "ft::LongEntry"}


def _entry_bytes(rank: Operation) -> int:
    return entry_bytes(rank.inputs[0].dtype, rank.numbers[2])


class _Collector(Accumulators):
    """Stands in for the accumulators of a nest whose one reduction is a `Table`."""

    def __init__(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        dimensions: Mapping[ParallelType, int],
        stage: Stage,
    ) -> None:
        super().__init__(writer, dimensions, plan_accumulators(names, stage))
        assert stage.tensor.definition is not None
        self._op, self._stage, self.distinct = stage.tensor.definition, stage, []
        self._name, self._tile = names[stage.tensor], stage.loops[stage.tile_start :]
        self._place = " + ".join(offset_terms(self._tile, 1)) or "0"  # of a term, in the tile

    def _operands(self, values: Mapping[Element, str]) -> list[str]:
        (step,) = (each for each in self._stage.steps if each.element.tensor is self._stage.tensor)
        return [values[each] for each in step.operands if isinstance(each, Element)]

    def _reserve(self, row_bytes: int, while_working: int = 0) -> Team:
        """Declares the row's team, and its table's offset. The tables may first be scratch."""
        writer, (accumulator,) = self._writer, self.of.values()
        team = declare_team(writer, self._dimensions, next(iter(accumulator.shared_by), None))
        size = round_up(row_bytes * team.block // team.extent, MAX_ALIGNMENT)
        self._start = writer.reserve(size, while_working if team.lanes < team.extent else 0)
        offset = f"{self._start} + {team.name}.number() * {row_bytes}"
        writer.line(f"const int {self._name}_offset = {offset};")
        return team


class _Ranking(_Collector):
    """Packs each key with its label, and sorts those. Its nest has no serial loop."""

    def start(self, depth: int) -> None:
        kind, count = _PACKINGS[_entry_bytes(self._op)], ceil_power(iterations(self._tile))
        self._writer.line(f"{kind} {self._name}_entries[{count}] = {{}};  // which rank last")

    def accumulate(self, values: Mapping[Element, str]) -> None:
        key, label = self._operands(values)
        ordered = f"ft::ordered({key}, {str(self._op.numbers[0] > 0).lower()})"
        entry = f"{self._name}_entries[{self._place}]"
        self._writer.line(f"ft::pack_entry({entry}, {ordered}, {label});")

    def finish(self, depth: int) -> dict[Tensor, str]:
        name, count = self._name, ceil_power(iterations(self._tile))
        (accumulator,), block = self.of.values(), math.prod(self._dimensions[n] for n in BLOCK)
        threads = math.prod(self._dimensions[each] for each in accumulator.shared_by)
        best = min(ceil_power(int(reserve(self._op.numbers[1]))), count * threads)
        exchanged = min(best, count) * block * _entry_bytes(self._op)
        team = self._reserve(best * DataType.Int32.itemsize, exchanged)
        memory = f"ft::arena() + {self._start}, (int*)(ft::arena() + {name}_offset)"
        arguments = f"{name}_entries, {team.name}, {memory}"
        self._writer.line(f"ft::rank_entries<{best}, {block}>({arguments});")
        return {self._stage.tensor: f"{name}_offset"}


class _Tally(_Collector):
    """Folds each tile's values into the row's table. One warp takes a row."""

    def start(self, depth: int) -> None:
        if depth:
            return
        writer, name, dtype = self._writer, self._name, self._op.inputs[0].dtype
        assert isinstance(self._op.kind, Table)
        self._size = int(reserve(self._op.numbers[0]))
        self._reserve(self._size * dtype.itemsize)
        kind = dtype.cuda
        writer.line(f"{kind}* const {name}_table = ({kind}*)(ft::arena() + {name}_offset);")
        identity = literal(self._op.kind.identity(dtype), dtype)
        writer.line(f"ft::clear_table<{self._size}>({name}_table, {identity});")

    def start_iteration(self) -> None:
        kind, count = self._op.inputs[0].dtype.cuda, iterations(self._tile)
        self._writer.line(f"ft::Tallied<{self._size}, {kind}> {self._name}_terms[{count}];")

    def accumulate(self, values: Mapping[Element, str]) -> None:
        value, position = self._operands(values)
        self._writer.line(f"{self._name}_terms[{self._place}] = {{{value}, {position}}};")

    def finish_iteration(self) -> None:
        assert isinstance(self._op.kind, Table)
        name, combine, dtype = self._name, self._op.kind.combine, self._op.inputs[0].dtype
        function, join = "tally", combiner(combine, dtype)
        if dtype is DataType.Int32 and combine != "mul":
            function, join = (
                "tally_atomically",
                f"[](int* old, int value) {{ ft::atomic_{combine}(old, value); }}",
            )
        self._writer.line(f"ft::{function}({name}_table, {name}_terms, {join});")

    def finish(self, depth: int) -> dict[Tensor, str]:
        return {} if depth else {self._stage.tensor: f"{self._name}_offset"}


def writer_of_table(op: Operation) -> type[_Collector]:
    return _Ranking if op.kind is RANK else _Tally
