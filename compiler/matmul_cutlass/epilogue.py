"""Generates what a mainloop does with each finished tile, as a pointwise nest over its vectors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compiler.codegen.kernel import fusion_parameters
from compiler.codegen.matmul.dataflow import Term
from compiler.codegen.matmul.epilogue import (
    Orientation,
    TileStage,
    aligned_lanes,
    epilogue_stages,
    instruction_count,
    paired,
    take_accumulators,
    write_vectors,
)
from compiler.codegen.matmul.partials import accumulators_for, write_partials
from compiler.codegen.prelude import prelude
from compiler.codegen.reductions import Accumulators
from compiler.codegen.stages import Loop
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import Fusion, as_tensor
from compiler.ir.index import Index, Variable
from compiler.ir.printer import value_names
from compiler.ir.sizes import ceil_div, dynamic, typical
from compiler.matmul_cutlass.tiles import WARP_SCRATCH_BYTES, Tile

# The most instructions in an epilogue that is unrolled whole, and in a loop over pairs of parts.
# More would overflow the instruction cache or spill registers, and be slow to link.
_MOST_UNROLLED, _MOST_IN_A_LOOP = 2800, 1300
_REDUCING = 4  # instructions for each element
_REGISTERS = 192  # for accumulators and loads, which leaves 40 for the arithmetic
_LINE_BYTES = 128
_REUSES = 4  # a tensor that is read so many times, as RoPE's angles are, stays in the cache
# Any call, such as an assert's, would make ptxas run the mainloop's multiplications one at a time.
_NO_CALLS = "#define FT_NO_CALLS\n"


@dataclass(frozen=True)
class Epilogue:
    """An epilogue's source, which defines the two functions that are spliced into a mainloop.

    `prepare` prefetches the inputs of a block's last tile, and `finish` computes and stores any
    tile's outputs. Both take the inputs, the outputs and `integers`.
    """

    source: str
    integers: tuple[int, ...]


def generate_epilogue(fusion: Fusion, tile: Tile, orientation: Orientation) -> Epilogue:
    """Generates the epilogue that computes `fusion` from a tile of accumulators.

    The fusion's last input stands for the accumulators, and so is not a kernel argument.
    """
    generator = _Generator(fusion, tile, orientation)
    writer, bodies = generator.writer, {}
    for name, write in (("prepare", generator.prefetches), ("finish", generator.parts)):
        writer.lines = []
        write()
        bodies[name] = "\n".join(writer.lines)
    integers = writer.parameters()
    arguments = Fusion(fusion.inputs[:-1], fusion.outputs)
    pointers = fusion_parameters(arguments, generator.names, is_dependent_launch=True)
    parameters = ",\n    ".join([*map(str, pointers), *map(" ".join, integers)])
    text = f"using Fragments = {generator.fragments};\n" + "".join(
        f'\nextern "C" __global__ void {name}(\n    {parameters}) {{\n{body}\n}}\n'
        for name, body in bodies.items()
    )
    fragments = Path(__file__).with_name("fragments.cuh").read_text()
    headers = _NO_CALLS + prelude(f"ft::arena ft::Vector {fragments}{text}")
    source = f"using index_t = {writer.index_type};\n\n{headers}{fragments}\n{text}"
    return Epilogue(source, tuple(integers.values()))


class _Generator:
    """Writes an epilogue's two functions.

    A thread takes its share of a tile in parts, each of a few vectors from different output rows.
    """

    def __init__(self, fusion: Fusion, tile: Tile, orientation: Orientation) -> None:
        self.fusion, self.tile, self.orientation = fusion, tile, orientation
        self.accumulators, self.names = as_tensor(fusion.inputs[-1]), value_names(fusion)
        self.writer = Writer()
        self.is_transposed = orientation.is_transposed
        is_wide = any(each.dtype.itemsize > 2 for each in fusion.outputs if not each.is_reduction)
        self.members = orientation.domain.members
        columns = tile.tile_n // self.members
        lanes = 4 if self.is_transposed or is_wide or columns % 32 else 8
        self.across = 4 if self.is_transposed else math.gcd(columns // lanes, 8)  # threads
        rows = math.gcd(columns // 8, 4)
        if aligned_lanes(fusion, orientation, lanes) <= 2:
            lanes, self.across, rows = 1, 16 if self.is_transposed else math.gcd(columns, 32), 8
        rows = rows if self.is_transposed else self.across // 2
        self.down, self.lane = Variable("u0", rows), Variable("v1", lanes, is_lane=True)
        self._stages = functools.cache(self._plan)
        self.loops = [Loop(self.down, ParallelType.unroll), Loop(self.lane, ParallelType.vectorize)]

    @property
    def fragments(self) -> str:
        """The C++ type that holds a thread's accumulators, from fragments.cuh."""
        tile, distance = self.tile, self.tile.apart(self.orientation.domain.distance)
        return (
            f"ft::Fragments<{self.accumulators.dtype.cuda}, {tile.tile_m}, {tile.tile_n}, "
            f"{tile.groups}, {str(self.is_transposed).lower()}, {distance}, {self.lane.extent}, "
            f"{self.across}, {self.down.extent}, {WARP_SCRATCH_BYTES}>"
        )

    @property
    def _hooks(self) -> str:
        """The C++ that declares which matrix a tile lies in, and which group of rows."""
        group = ", group_start = ft::hook_start(), group_end = ft::hook_end()"
        return "matrix = ft::hook_matrix()" + group * self.orientation.is_grouped

    def prefetches(self) -> None:
        """Writes `prepare`, in which the loading warp prefetches the epilogue's inputs to L2."""
        writer = self.writer
        for stage, element in ((s, each) for s in self._stages("") for each in self._loads(s)):
            place = Place.of(element, self.names[element.tensor])
            if element.mask or place.address.lookups or place.address.slope(self.lane) != 1:
                continue
            has_rows, count = self.down in place.address.variables, typical(self.accumulators.size)
            if has_rows and _REUSES * element.tensor.distinct_bytes <= count * place.dtype.itemsize:
                continue
            step = _LINE_BYTES // (self.lane.extent * place.dtype.itemsize)
            visit = "[&](index_t row, index_t vector)"
            with writer.block(f"Fragments::sample<{str(has_rows).lower()}, {step}>({visit}", "});"):
                writer.line(f"const index_t {self._hooks}, u0 = 0, v1 = 0;")
                with writer.predicated(stage.solution.predicates):
                    writer.line(f"ft::prefetch<2>({place.pointer} + ({place.offset(writer)}));")

    def parts(self) -> None:
        """Writes `finish`, which loads, computes and stores each part of a thread's share."""
        writer, stages = self.writer, self._stages("")
        writer.line("Fragments tile;")
        terms = "".join(map(self._term, itertools.count(), self.orientation.terms))
        writer.line(f"tile.read([&](float sum, int place) {{ return sum{terms}; }});")
        if self.accumulators.dtype.is_narrow:
            # Otherwise ptxas would move loads and addresses ahead of the rounding that frees their
            # registers.
            writer.line("tile.fence();")
        writer.line(f"const index_t {self._hooks};")
        if not self.orientation.domain.sections:
            self._section(0, stages[0])
        for number, opening in enumerate(self._openings()):
            with writer.block(opening):
                self._section(number, stages[number])

    def _term(self, number: int, term: Term) -> str:
        """Writes the loads of a scale or a bias, and returns the C++ that applies it to a sum."""
        writer, tile, distance = self.writer, self.tile, self.orientation.domain.distance
        offset = writer.integer(term.offset and dynamic(term.offset))
        pointer, (m, n) = f"{self.names[self.fusion.inputs[term.place]]} + {offset}", self._sizes
        if term.axis is None:
            writer.line(f"const float term{number} = *({pointer});")
            return f" {term.operator} term{number}"
        load = f"of_rows({pointer}, {writer.integer(m)})"
        if term.axis == 1:
            half = tile.tile_n // 2
            across = Index.of(Variable("ft::hook_column()", dynamic(ceil_div(n, half) + 2)))
            halves = [across * tile.tile_n + each for each in (0, half)]
            if tile.is_folded(distance):
                halves = [paired(across * half, member, distance, n) for member in (0, 1)]
            left, right = map(writer.index, halves)
            load = f"of_columns({pointer}, {writer.integer(n)}, {left}, {right})"
        writer.line(f"auto term{number} = tile.{load};")
        return f" {term.operator} term{number}[place]"

    @property
    def _sizes(self) -> list[int]:
        return [axis.known_size for axis in self.accumulators.axes[-2:]]

    def _openings(self) -> Iterator[str]:
        """For each section, the C++ that starts a block if some of the tile's columns lie in it."""
        sections, is_swapped = self.orientation.domain.sections, self.orientation.is_swapped
        width = self.tile.tile_m if is_swapped else self.tile.tile_n // self.members
        own = f"ft::hook_{'row' if is_swapped else 'column'}()"
        # If no tile has two sections, each can free the accumulators' registers as it goes.
        are_apart = all(first % width == 0 for first, _ in sections[1:])
        for number, (first, end) in enumerate(sections):
            low, high = (
                self.writer.integer(dynamic(n)) for n in (first // width, ceil_div(end, width))
            )
            yield f"{'else ' * (are_apart and number > 0)}if ({own} >= {low} && {own} < {high})"

    def _section(self, number: int, stage: TileStage) -> None:
        writer, elements = self.writer, self.down.extent * self.lane.extent
        count = self.tile.accumulators // (elements * self.members)
        unrolled = self._unrolled(stage, count)
        loaded = sum(
            (elements if self.down in each.address.variables else self.lane.extent)
            * each.tensor.dtype.itemsize
            for each in self._loads(stage)
        )
        part_bytes = elements * self.members * self.accumulators.dtype.itemsize
        started: list[tuple[TileStage, TileValues]] = []
        if not self.orientation.reduces_down:
            self._accumulators(stage).start(0)
        writer.line("#pragma unroll 1")
        with writer.block(f"for (int first = 0; first < {count}; first += {unrolled})"):
            # With only two warps for each warp scheduler, nothing hides a load's latency. So each
            # part's loads start as early as there are registers for them.
            for part in range(unrolled):
                freed = part if unrolled == count else 0
                spare = 4 * _REGISTERS - (count - freed) * part_bytes
                ahead = min(part + max(spare // max(loaded, 1), 1), unrolled)
                started += (self._load(number, each) for each in range(len(started), ahead))
                if loaded and unrolled == 1:  # or ptxas would wait for a few loads at a time
                    writer.line("tile.fence();")
                self._finish(part, *started[part])

    def _unrolled(self, stage: TileStage, count: int) -> int:
        """How many of a thread's `count` parts each iteration of its loop takes."""
        operations = filter(None, (step.element.tensor.definition for step in stage.steps))
        each = instruction_count(operations) + _REDUCING * bool(stage.terms)
        part = each * self.down.extent * self.lane.extent
        if count * part <= _MOST_UNROLLED:
            return count
        return 2 if count % 2 == 0 and 2 * part <= _MOST_IN_A_LOOP else 1

    def _load(self, section: int, part: int) -> tuple[TileStage, TileValues]:
        stage, writer = self._stages(str(part))[section], self.writer
        for name in ("row", "vector"):
            writer.line(f"const index_t {name}{part} = tile.{name}(first + {part});")
        values = TileValues(writer, self.names, stage, self.loops, list(stage.solution.predicates))
        take_accumulators(stage, values, lambda n: f"sums{n}[u0 * {self.lane.extent} + v1]")
        values.load(stage.steps)
        return stage, values

    def _finish(self, part: int, stage: TileStage, values: TileValues) -> None:
        writer, accumulators, own = self.writer, self._accumulators(stage), f"first + {part}"
        with writer.block(f"/* part {part} */"):
            for member in sorted(set(stage.members.values())):
                writer.line(f"auto sums{member} = tile.take({own}, {member});")
            if is_down := self.orientation.reduces_down:
                accumulators.start(0)
            write_vectors(stage, values, accumulators, writer)
            given = accumulators, self.fusion, self.orientation, self.names, writer
            if stage.terms and is_down:
                write_partials(*given, self.tile.slab, f"tile.reduce_columns({own}, ")
            elif stage.terms:
                with writer.block(f"if (tile.ends_slab({own}))"):
                    write_partials(*given, self.tile.tile_n, f"tile.reduce_rows({own}, ")
                    accumulators.clear()

    def _accumulators(self, stage: TileStage) -> Accumulators:
        return accumulators_for(stage, self.orientation, self.names, self.writer)

    def _loads(self, stage: TileStage) -> list[Element]:
        read = (step.element for step in stage.steps if step.is_read)
        return [element for element in read if element.tensor is not self.accumulators]

    def _plan(self, suffix: str) -> list[TileStage]:
        """The loop nests of one part, which starts at `row{suffix}` and `vector{suffix}`."""
        down = Index.of(self.down) * (32 // self.across)
        return epilogue_stages(self.fusion, self.orientation, self.loops, down, suffix)
