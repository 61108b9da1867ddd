"""Generates what a mainloop does with each finished tile, as a pointwise nest over its vectors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from compiler.codegen.kernel import fusion_parameters
from compiler.codegen.matmul.epilogue import (
    Orientation,
    aligned_lanes,
    epilogue_stage,
    instruction_count,
    take_accumulators,
    write_vectors,
)
from compiler.codegen.prelude import prelude
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import Fusion, as_tensor
from compiler.ir.index import Index, Variable
from compiler.ir.printer import value_names
from compiler.ir.sizes import dynamic
from compiler.matmul_cutlass.tiles import COOPERATIVE, WARP_SCRATCH_BYTES, Tile

# Instructions for each element; unrolling a longer epilogue would overflow the instruction cache,
# and be slow to link.
_MOST_UNROLLED = 20
_REGISTERS = 192  # for accumulators and loads, which leaves 40 for the arithmetic
_LINE_BYTES = 128
# Any call, such as an assert's, would make ptxas run the mainloop's multiplications one at a time.
_NO_CALLS = "#define FT_NO_CALLS\n"


@dataclass(frozen=True)
class Epilogue:
    """An epilogue's source, which defines the two functions that are spliced into a mainloop.

    `prepare` prefetches a tile's inputs, and `finish` computes and stores its outputs. Both take
    the inputs, the outputs and `integers`.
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
    headers = _NO_CALLS + prelude(f"ft::arena ft::Vector {text}")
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
        is_wide = any(output.dtype.itemsize > 2 for output in fusion.outputs)
        lanes = 4 if self.is_transposed or is_wide or tile.tile_n % 32 else 8
        self.across = 4 if self.is_transposed else math.gcd(tile.tile_n // lanes, 8)  # threads
        rows = math.gcd(tile.tile_n // 8, 4)
        if aligned_lanes(fusion, orientation, lanes) <= 2:
            lanes, self.across, rows = 1, 16 if self.is_transposed else math.gcd(tile.tile_n, 32), 8
        rows = rows if self.is_transposed else self.across // 2
        self.down, self.lane = Variable("u0", rows), Variable("v1", lanes, is_lane=True)
        self.loops = [Loop(self.down, ParallelType.unroll), Loop(self.lane, ParallelType.vectorize)]

    @property
    def fragments(self) -> str:
        """The C++ type that holds a thread's accumulators, from fragments.cuh."""
        tile, groups = self.tile, 1 + (self.tile.schedule == COOPERATIVE)
        return (
            f"ft::Fragments<{self.accumulators.dtype.cuda}, {tile.tile_m}, {tile.tile_n}, "
            f"{groups}, {str(self.is_transposed).lower()}, {self.lane.extent}, {self.across}, "
            f"{self.down.extent}, {WARP_SCRATCH_BYTES}>"
        )

    def prefetches(self) -> None:
        """Writes `prepare`, in which the loading warp prefetches the epilogue's inputs to L2."""
        writer, stage = self.writer, self._stage("")
        for element in self._loads(stage):
            place = Place.of(element, self.names[element.tensor])
            if element.mask or place.address.lookups or place.address.slope(self.lane) != 1:
                continue
            has_rows = str(self.down in place.address.variables).lower()
            step = _LINE_BYTES // (self.lane.extent * place.dtype.itemsize)
            visit = "[&](index_t row, index_t vector)"
            with writer.block(f"Fragments::sample<{has_rows}, {step}>({visit}", "});"):
                writer.line("const index_t matrix = ft::hook_matrix(), u0 = 0, v1 = 0;")
                with writer.predicated(stage.solution.predicates):
                    writer.line(f"ft::prefetch<2>({place.pointer} + ({place.offset(writer)}));")

    def parts(self) -> None:
        """Writes `finish`, which loads, computes and stores each part of a thread's share."""
        writer, elements = self.writer, self.down.extent * self.lane.extent
        writer.line("Fragments tile;")
        if (bias := self.orientation.bias) is None:
            writer.line("tile.read();")
        else:
            pointer, offset = self.names[self.fusion.inputs[bias[0]]], bias[1] and dynamic(bias[1])
            size = writer.integer(self.accumulators.axes[-1].known_size)
            writer.line(f"tile.read<true>({pointer} + {writer.integer(offset)}, {size});")
        loads = self._loads(self._stage(""))
        if self.accumulators.dtype.is_narrow and any(
            self.down in each.address.variables for each in loads
        ):
            # Otherwise ptxas would move loads ahead of the rounding that frees their registers.
            writer.line("tile.fence();")
        writer.line("const index_t matrix = ft::hook_matrix();")

        count = self.tile.accumulators // elements
        unrolled = count if instruction_count(self.fusion.operations()) <= _MOST_UNROLLED else 1
        sizes = (elements if self.down in e.address.variables else self.lane.extent for e in loads)
        loaded = sum(
            size * each.tensor.dtype.itemsize for size, each in zip(sizes, loads, strict=True)
        )
        started: list[tuple[Stage, TileValues]] = []
        writer.line("#pragma unroll 1")
        with writer.block(f"for (int first = 0; first < {count}; first += {unrolled})"):
            # With only two warps for each warp scheduler, nothing hides a load's latency. So each
            # part's loads start as early as there are registers for them.
            for part in range(unrolled):
                spare = (
                    4 * _REGISTERS - (count - part) * elements * self.accumulators.dtype.itemsize
                )
                ahead = min(part + max(spare // max(loaded, 1), 1), unrolled)
                started += map(self._load, range(len(started), ahead))
                self._finish(part, *started[part])

    def _load(self, part: int) -> tuple[Stage, TileValues]:
        stage, writer = self._stage(str(part)), self.writer
        for name in ("row", "vector"):
            writer.line(f"const index_t {name}{part} = tile.{name}(first + {part});")
        values = TileValues(writer, self.names, stage, self.loops, list(stage.solution.predicates))
        take_accumulators(self.fusion, stage, values, f"sums{part}[u0 * {self.lane.extent} + v1]")
        values.load(stage.steps)
        return stage, values

    def _finish(self, part: int, stage: Stage, values: TileValues) -> None:
        self.writer.line(f"auto sums{part} = tile.take(first + {part});")
        write_vectors(stage, values, self.writer)

    def _loads(self, stage: Stage) -> list[Element]:
        read = (step.element for step in stage.steps if step.is_read)
        return [element for element in read if element.tensor is not self.accumulators]

    def _stage(self, suffix: str) -> Stage:
        """The loop nest of one part, which starts at `row{suffix}` and `vector{suffix}`."""
        down = Index.of(self.down) * (32 // self.across)
        return epilogue_stage(self.fusion, self.orientation, self.loops, down, suffix)
