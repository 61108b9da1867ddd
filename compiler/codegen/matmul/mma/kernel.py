"""Generates a matmul's kernel from fixed templates, and closures written from the graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from compiler.codegen.kernel import Kernel, Parameter, preamble, signature
from compiler.codegen.matmul.epilogue import Orientation
from compiler.codegen.matmul.mma.closures import write_operand
from compiler.codegen.matmul.mma.feeds import Feed, Route
from compiler.codegen.matmul.mma.finish import write_finish
from compiler.codegen.matmul.mma.resident import declare_resident, write_resident
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.codegen.matmul.operands import Grouped, MatmulOperands
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.printer import fusion_label, value_names
from compiler.ir.sizes import dynamic, smaller

_HEADERS = ("tiling", "panels", "fragments", "mainloop", "finish")
_PREFETCHED_BYTES, _PREFETCHED_SCALES = 2**14, 2**20
_IS_SETTLED = Parameter("index_t", "weights_are_settled")


@dataclass(frozen=True)
class WeightStream:
    """How a matmul of few rows streams its weights, under dependent launch."""

    place: int  # of the weights, among the matmul's inputs
    is_one_wave: bool  # if so, the next kernel may start at once, to fill its own pipeline
    least_shared_bytes: int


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
    stream: WeightStream | None = None

    @property
    def grid(self) -> tuple[int, int, int]:
        matmul, tile = self.matmul, self.tile
        tiles = matmul.most_tiles(matmul.a, tile.tile_m) * matmul.most_tiles(matmul.b, tile.tile_n)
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
    tile, after, stream = mma.tile, mma.after, mma.stream
    routes = [feed.route for feed in mma.feeds]
    writer = Writer(sum(panel_bytes(tile, *routes)))
    widened = Fusion(mma.fusion.inputs, [f.walker.tensor for f in mma.feeds if not f.resident])
    names, own = value_names(widened) | value_names(mma.fusion), _epilogue_names(mma)
    of_a_thread = max(each.run for each in routes), *(each.height for each in routes)
    sizes = ", ".join(map(str, (*vars(tile).values(), mma.cluster, *of_a_thread)))
    writer.line(f"using Tiles = ft::Tiling<{sizes}>;")
    _write_work(writer, mma, names)
    for operand in filter(None, (each.resident for each in mma.feeds)):
        names |= declare_resident(writer, operand)
    weights = next((f for f in mma.feeds if stream and f.matrix.place == stream.place), None)
    left, right = (
        write_operand(writer, names, feed, tile, feed is mma.feeds[0], start)
        for feed, start in zip(mma.feeds, (0, panel_bytes(tile, *routes)[0]), strict=True)
    )
    _write_start(writer, mma, (left, right), weights)
    is_bfloat = str(mma.feeds[0].walker.tensor.dtype is DataType.BFloat16).lower()
    writer.line(f"const auto acc = ft::multiply<Tiles, {is_bfloat}>(work, {left}, {right});")
    if mma.is_dependent_launch and not (stream and stream.is_one_wave):
        writer.line("ft::launch_dependents();")
    write_finish(writer, own, after, mma.orientation, tile, mma.cluster)

    launched = Fusion(after.inputs[:-1], after.outputs)
    parameters, integers = signature(launched, own, writer, mma.is_dependent_launch)
    if weights:
        parameters, integers = (*parameters, _IS_SETTLED), (*integers, 0)
    headers = _headers(any(each.is_packed for each in routes), bool(mma.matmul.grouped))
    body = "\n".join(writer.lines)
    return Kernel(
        fusion=arguments,
        name=f"fused_{fusion_label(mma.fusion)}",
        preamble=preamble(writer, headers + body, parameters) + headers,
        parameters=parameters,
        body=body,
        grid=mma.grid,
        block=(tile.threads, 1, 1),
        integers=integers,
        shared_bytes=max(
            writer.arena_bytes, tile.accumulator_bytes, stream.least_shared_bytes if stream else 0
        ),
        cluster=mma.cluster,
        is_dependent_launch=mma.is_dependent_launch,
        early_inputs=tuple(map(mma.fusion.inputs.index, weights.sources if weights else ())),
        multiplier=f"mma.sync {tile}{mma.orientation.words(mma.splits * mma.cluster)}",
    )


def _write_work(writer: Writer, mma: Mma, names: Mapping[Value, str]) -> None:
    """Declares the block's `work`, and the variables that say which matrices and group it is in."""
    matmul, (m, n, k, splits) = mma.matmul, map(writer.integer, _sizes(mma))
    if (offsets := matmul.offsets) is None:
        writer.line(f"const ft::Work work = Tiles::work({m}, {n}, {k}, {splits});")
        writer.line(f"const index_t matrix = work.matrix, member = matrix / {splits};")
        return
    numbers = offsets.layout.offset, offsets.size, matmul.grouped_size
    start, count, limit = (writer.integer(each and dynamic(each)) for each in numbers)
    if mma.is_dependent_launch:
        writer.line("ft::wait_for_prior_launch();")
    ends = f"{names[viewed(offsets)]} + {start}"
    writer.line(f"const ft::Groups groups{{{ends}, int({count}), int({limit})}};")
    if matmul.grouped is Grouped.DEPTH:
        find = f"ft::work_along_k<Tiles>(groups, {m}, {n}, {splits})"
    else:
        is_swapped, width = ("true", m) if mma.orientation.is_swapped else ("false", n)
        find = f"ft::work_in_rows<Tiles, {is_swapped}>(groups, {width}, {k}, {splits})"
    writer.line(f"const ft::GroupedWork work = {find};")
    writer.line("if (work.member < 0) return;")
    writer.line("const index_t matrix = work.matrix, member = work.member;")
    writer.line("const index_t group_start = work.group.start, group_end = work.group.end;")


def _write_start(writer: Writer, mma: Mma, operands: Sequence[str], weights: Feed | None) -> None:
    """Writes all that comes before the main loop: the wait, the first copies and any norm."""
    if weights:
        _prefetch_others(writer, mma, weights)
        name = operands[mma.feeds.index(weights)]
        writer.line(f"if ({_IS_SETTLED.name}) ft::copy_early<Tiles>(work, {name});")
        writer.line(f"else ft::prefetch_early<Tiles>(work, {name});")
    if mma.is_dependent_launch:
        writer.line("ft::wait_for_prior_launch();")
    if mma.stream and mma.stream.is_one_wave:
        writer.line("ft::launch_dependents();")
    writer.line(f"ft::start_copies<Tiles>(work, {', '.join(operands)});")
    if mma.norm:
        write_resident(writer, mma.norm)


def _prefetch_others(writer: Writer, mma: Mma, weights: Feed) -> None:
    """Starts to bring the weights' scales, and the beginning of each other input, to L2.

    The weights that went by since the last step have pushed out a norm's scale or RoPE's angles.
    Unlike a load, a prefetch is right even while an earlier kernel still writes them.
    """
    names, streamed = value_names(mma.fusion), weights.sources
    scales = {each for op in operations_for([weights.matrix.tensor]) for each in op.inputs}
    for tensor in (v for v in mma.fusion.inputs if isinstance(v, Tensor) and v not in streamed):
        most = _PREFETCHED_SCALES if tensor in scales else _PREFETCHED_BYTES
        size = smaller(tensor.layout.span[1] * tensor.dtype.itemsize, most)
        writer.line(f"ft::prefetch_by_grid({names[tensor]}, {writer.integer(dynamic(size))});")


def _sizes(mma: Mma) -> list[int]:
    """M, N, K and the splits of K, as launch arguments so that other values share the kernel.

    Only an unsplit K is a constant, 1.
    """
    matmul = mma.matmul
    splits = dynamic(mma.splits) if mma.splits > 1 else 1
    return [*map(dynamic, (matmul.m, matmul.n, matmul.k)), splits]


@functools.cache
def _headers(is_packed: bool, is_grouped: bool) -> str:
    names = *_HEADERS, *["pairs"] * is_packed, *["grouped"] * is_grouped
    return "".join(f"{Path(__file__).with_name(f'{n}.cuh').read_text()}\n" for n in names)


def _epilogue_names(mma: Mma) -> dict[Value, str]:
    """The C++ names of the epilogue's values. Outputs that are whole keep their IR names."""
    printed, names = value_names(mma.fusion), value_names(mma.after)
    if mma.splits == 1 and not mma.orientation.domain.reduced:
        names.update(
            zip(mma.after.outputs, map(printed.__getitem__, mma.fusion.outputs), strict=True)
        )
    return names
