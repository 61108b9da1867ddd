"""Generates a matmul's kernel from fixed templates, and closures written from the graph."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from compiler.codegen.kernel import Kernel, preamble, signature
from compiler.codegen.matmul.epilogue import Orientation
from compiler.codegen.matmul.mma.closures import write_operand
from compiler.codegen.matmul.mma.feeds import Feed, Route
from compiler.codegen.matmul.mma.finish import write_finish
from compiler.codegen.matmul.mma.resident import declare_resident, write_resident
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.matmul.operands import MatmulOperands
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Value
from compiler.ir.printer import fusion_label, value_names
from compiler.ir.sizes import ceil_div, dynamic, typical

_HEADERS = ("tiling", "panels", "fragments", "mainloop", "finish")
# A matmul with so few rows only streams its weights, and starts on these before it waits.
_FEW_ROWS, _PREFETCHED_BYTES = 64, 2**23


@dataclass(frozen=True)
class Mma:
    """All that a kernel is generated from."""

    fusion: Fusion  # its inputs are the first arguments, and its loads are in the graph
    matmul: MatmulOperands  # as the kernel sees it, after any swap
    feeds: tuple[Feed, Feed]  # in the same order
    after: Fusion  # the epilogue, whose last input is the accumulators
    orientation: Orientation
    tile: Tile
    splits: int
    cluster: int
    is_dependent_launch: bool
    norm: Fusion | None = None  # scheduled for a block's threads: computes a resident operand

    @property
    def grid(self) -> tuple[int, int, int]:
        matmul, tile = self.matmul, self.tile
        tiles = ceil_div(matmul.m, tile.tile_m) * ceil_div(matmul.n, tile.tile_n)
        return tiles * matmul.batch * self.splits, self.cluster, 1


def panel_bytes(tile: Tile, left: Route, right: Route) -> tuple[int, int]:
    """The shared memory for all the pipeline stages of the left operand, and of the right one."""
    return (
        left.stage_bytes(tile.tile_m * tile.tile_k, tile.stages),
        right.stage_bytes(tile.tile_n * tile.tile_k, tile.stages),
    )


def shared_bytes(tile: Tile, left: Route, right: Route, resident_bytes: int = 0) -> int:
    """A block's shared memory, which holds the operands first and then the accumulators."""
    return max(sum(panel_bytes(tile, left, right)) + resident_bytes, tile.accumulator_bytes)


def generate_mma(mma: Mma, arguments: Fusion) -> Kernel:
    """Generates the kernel.

    It is launched with the inputs and outputs of `arguments`, which correspond by position to those
    of `mma.after`, less the accumulators.
    """
    tile, after, matmul = mma.tile, mma.after, mma.matmul
    routes = [feed.route for feed in mma.feeds]
    writer = Writer(sum(panel_bytes(tile, *routes)))
    names, own = value_names(mma.fusion), _epilogue_names(mma)
    sizes = ", ".join(map(str, (*vars(tile).values(), mma.cluster)))
    m, n, k, splits = (writer.integer(size) for size in _sizes(mma))
    writer.line(f"using Tiles = ft::Tiling<{sizes}>;")
    writer.line(f"const ft::Work work = Tiles::work({m}, {n}, {k}, {splits});")
    writer.line(f"const index_t matrix = work.matrix, member = matrix / {splits};")
    for operand in filter(None, (each.resident for each in mma.feeds)):
        names |= declare_resident(writer, operand)
    left = write_operand(writer, names, mma.feeds[0], tile, True, 0)
    right = write_operand(writer, names, mma.feeds[1], tile, False, panel_bytes(tile, *routes)[0])
    if mma.is_dependent_launch:
        if weights := _weights(mma):
            name = (left, right)[mma.feeds.index(weights)]
            writer.line(f"ft::prefetch_steps(work, {name}, {_PREFETCHED_BYTES});")
        writer.line("ft::wait_for_prior_launch();")
    writer.line(f"ft::start_copies<Tiles>(work, {left}, {right});")
    if mma.norm:
        write_resident(writer, mma.norm)
    is_bfloat = str(matmul.dtype is DataType.BFloat16).lower()
    writer.line(f"const auto acc = ft::multiply<Tiles, {is_bfloat}>(work, {left}, {right});")
    if mma.is_dependent_launch:
        writer.line("ft::launch_dependents();")
    write_finish(writer, own, after, mma.orientation, tile, mma.cluster)

    launched = Fusion(after.inputs[:-1], after.outputs)
    parameters, integers = signature(launched, own, writer, mma.is_dependent_launch)
    body = "\n".join(writer.lines)
    return Kernel(
        fusion=arguments,
        name=f"fused_{fusion_label(mma.fusion)}",
        preamble=preamble(writer, _headers() + body, parameters) + _headers(),
        parameters=parameters,
        body=body,
        grid=mma.grid,
        block=(tile.threads, 1, 1),
        integers=integers,
        shared_bytes=max(writer.arena_bytes, tile.accumulator_bytes),
        cluster=mma.cluster,
        is_dependent_launch=mma.is_dependent_launch,
        multiplier=f"mma.sync {tile}{mma.orientation.words(mma.splits * mma.cluster)}",
    )


def _weights(mma: Mma) -> Feed | None:
    """The large operand of a matmul with few rows, if its addresses depend on no other tensor."""
    few, many = sorted(mma.feeds, key=lambda each: typical(each.matrix.size))
    is_thin = typical(few.matrix.size) <= _FEW_ROWS < typical(many.matrix.size)
    if not is_thin or not many.route.is_asynchronous:
        return None
    return None if any(each.address.lookups for each in many.copied()[1]) else many


def _sizes(mma: Mma) -> list[int]:
    """M, N, K and the splits of K, as launch arguments so that other values share the kernel.

    Only an unsplit K is a constant, 1.
    """
    matmul = mma.matmul
    splits = dynamic(mma.splits) if mma.splits > 1 else 1
    return [*map(dynamic, (matmul.m, matmul.n, matmul.k)), splits]


@functools.cache
def _headers() -> str:
    return "".join(f"{Path(__file__).with_name(f'{n}.cuh').read_text()}\n" for n in _HEADERS)


def _epilogue_names(mma: Mma) -> dict[Value, str]:
    """The C++ names of the epilogue's values. Outputs that are whole keep their IR names."""
    printed, names = value_names(mma.fusion), value_names(mma.after)
    if mma.splits == 1 and not mma.orientation.domain.reduced:
        names.update(
            zip(mma.after.outputs, map(printed.__getitem__, mma.fusion.outputs), strict=True)
        )
    return names
