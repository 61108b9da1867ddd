"""Writes the generated kernel's epilogue, as the closures that finish.cuh calls."""

from __future__ import annotations

from collections.abc import Mapping

from compiler.codegen.matmul.epilogue import (
    Orientation,
    TileStage,
    aligned_lanes,
    instruction_count,
    take_accumulators,
    vector_stages,
    write_vectors,
)
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.matmul.partials import accumulators_for, write_partials
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Value
from compiler.ir.sizes import ceil_div, clamp

# Limits on the epilogue's vectors whose loads are started together.
_BATCHED_INSTRUCTIONS, _MOST_BATCHED = 120, 4


def write_finish(
    writer: Writer,
    names: Mapping[Value, str],
    after: Fusion,
    orientation: Orientation,
    tile: Tile,
    cluster: int,
) -> None:
    """Writes the call that takes a tile's accumulators, `acc`, through the epilogue `after`."""
    members, threads = orientation.domain.members, tile.threads * cluster
    area, stored = (
        tile.tile_m * tile.tile_n // members,
        [t for t in after.outputs if not t.is_reduction],
    )
    lanes = MAX_ALIGNMENT // max([2, *(each.dtype.itemsize for each in stored)])
    while lanes > 2 and area < lanes * threads:
        lanes //= 2
    lanes = aligned_lanes(after, orientation, lanes)
    stages = vector_stages(after, orientation, lanes)
    shape = f"Tiles, {str(orientation.is_transposed).lower()}, {lanes}"

    def values_of(stage: TileStage) -> TileValues:
        values = TileValues(writer, names, stage, stage.loops, list(stage.solution.predicates))
        take_accumulators(stage, values, lambda n: f"sums[{f'{lanes} + ' * n}v0]")
        values.start_loads(stage.steps)
        return values

    def compute(stage: TileStage, values: TileValues) -> None:
        values.finish_loads()
        write_vectors(stage, values, accumulators, writer)

    accumulators = accumulators_for(stages[0], orientation, names, writer)
    if orientation.domain.reduced:
        (stage,), is_down = stages, str(orientation.reduces_down).lower()
        strip = f"const ft::StripOf<{shape}, {is_down}>& strip"  # NVRTC refuses `auto` here
        opening = f"ft::finish_in_strips<{shape}, {is_down}>(work, acc, [=]({strip})"
        with writer.block(opening, "});"):
            accumulators.start(0)
            with writer.block(
                "strip.each([&](index_t row, index_t vector, const float* sums)", "});"
            ):
                compute(stage, values_of(stage))
            span = orientation.reduced_side(tile.tile_m, tile.tile_n)
            write_partials(accumulators, after, orientation, names, writer, span, "strip.reduce(")
        return

    work = lanes * (instruction_count(after.operations()) + tile.slices * cluster)
    most = min(ceil_div(area, lanes * threads), _MOST_BATCHED)
    opening = f"ft::finish<{shape}, {members}, {clamp(_BATCHED_INSTRUCTIONS // work, 1, most)}>"
    with writer.block(f"{opening}(work, acc, [=](index_t row, index_t vector)", "});"):
        started = list(map(values_of, stages))
        with writer.block("return [=](const float* sums) mutable", "};"):
            for stage, values in zip(stages, started, strict=True):
                with writer.predicated(stage.solution.predicates if len(stages) > 1 else ()):
                    compute(stage, values)
