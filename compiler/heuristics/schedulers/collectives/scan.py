"""The scheduler for scans, with the elementwise work and the reductions along the same rows.

A block takes one tile, in which each of a row's `threads` has `unroll` vectors in registers. A
longer row is shared by as many blocks as it takes, so few long rows still fill the GPU. Each posts
its totals on a board, which a small launch first clears, and so the data is read only once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler.codegen.kernel import Order, generate
from compiler.codegen.limits import MAX_THREADS, SCRATCH_BYTES
from compiler.codegen.scans import state_bytes
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.collectives import frames
from compiler.heuristics.schedulers.reduction import rules
from compiler.heuristics.schedulers.reduction.kernels import give_loops, persist
from compiler.heuristics.schedulers.reduction.placement import place, position_of, untiled
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import TILING_KNOBS, Loops, Nest, Tiling, units
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.domain import LoopDomain, ParallelType, real_axes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, MemoryType, Operation, Scalar, Tensor, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.scans import is_reversed
from compiler.ir.replay import as_input, extract
from compiler.ir.sizes import capacity, ceil_div, ceil_power, clamp, dynamic
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program

NAME, KERNEL = "scan", None
VERSION = 1
KNOBS = (*TILING_KNOBS[:3], Knob("unroll", (1, 2, 4, 8, 16, 32)))

_MOST_TERMS = 128  # for one thread
_LONGEST_REDUCED = {True: 2**14, False: 2**8}  # a row with a reduction, by whether it is inner
_MANY_TERMS = 2**23  # for a whole scan
_MOST_ALONG_Y = 2**15  # blocks of one row; any more go along z


@dataclass(frozen=True)
class _Scans:
    """A copy of a segment, in which each scan is a staged tensor in its accumulators' type."""

    fusion: Fusion
    scans: list[Tensor]
    rows: Rows

    @staticmethod
    def of(problem: Problem) -> _Scans:
        frames.own_operations(problem, lambda op: op.is_scan, "scan")
        fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
        scans = [_staged(op) for op in fusion.operations() if op.is_scan]
        operations = [op for each in scans if (op := each.definition)]
        leads = [frames.stand_in(op.tensor_inputs[0], op.dims[0]) for op in operations]
        rows = frames.rows_of(fusion, leads[0], [*leads, *scans, *fusion.outputs])
        if len(set(map(is_reversed, operations))) > 1:
            raise ScheduleError("the segment's scans run in opposite directions")
        (along,) = (axis for axis in leads[0].logical if axis.is_reduction())
        if along not in rows.runs.axes:  # its parts would be walked in their order in memory
            rows = replace(rows, is_as_written=True)
        reads = place(rows).reads
        for scan, op in zip(scans, operations, strict=True):
            aligned, own = rows.align(scan), position_of(rows, scan, untiled(rows))
            if not aligned or aligned[1].get(along) is not scan.axes[op.dims[0]]:
                raise ScheduleError("the segment's scans are not along the same axis")
            if not own or not reads.are_only_at(scan, own):
                raise ScheduleError("a scan is computed at one position and read at another")
        return _Scans(fusion, scans, rows)

    @property
    def is_reduced(self) -> bool:
        """Whether the kernel also reduces its rows, which one block must then hold."""
        return len(self.rows.reductions) > len(self.scans)

    def tiles(self, tiling: Tiling) -> int:
        """How many blocks share a row."""
        return ceil_div(units(self.rows, tiling.vector)[1], tiling.threads * tiling.unroll)


def _staged(op: Operation) -> Tensor:
    """Makes a scan's result a cast of a wide scan in registers, and returns that."""
    result = as_tensor(op.output)
    wide = allocated(
        apply_to_tensors(op.name, op.inputs, result.dtype.widened, op.dims, op.amounts)
    )
    result.definition = Operation(OPS["cast"], (wide,), (result,))
    wide.memory = MemoryType.local
    return wide


def _analyzed(problem: Problem) -> _Scans:
    found = _Scans.of(problem)
    length, longest = found.rows.length, _LONGEST_REDUCED[found.rows.is_inner]
    if found.is_reduced and (capacity(length) > longest or length > longest):
        raise ScheduleError(f"a block cannot both scan and reduce a row of over {longest:,}")
    return found


_accepted = frames.Survey(_analyzed)
why_declined = _accepted.why_declined


def _tiling(params: Params) -> Tiling:
    return Tiling.of({**params, "hold": "registers"})


def space(problem: Problem) -> Space:
    found = _accepted(problem)

    def why_invalid(params: Params) -> str | None:
        tiling = _tiling(params)
        if tiling.block > MAX_THREADS:
            return "threads times rows is over the 1,024 that a block may have"
        if tiling.unroll * tiling.vector > _MOST_TERMS:
            return f"a thread would keep over {_MOST_TERMS} terms in registers"
        runs, sharers = tiling.unroll, tiling.threads % 32 == 0 and tiling.block % 32 == 0
        if not found.rows.is_inner:
            runs, sharers = tiling.vector, False
        states = max(state_bytes(each.definition) for each in found.scans if each.definition)
        if runs * states * tiling.block // (32 if sharers else 1) > 2 * SCRATCH_BYTES:
            return "the totals of a block's threads do not fit in its shared memory"
        tiles = found.tiles(tiling)
        if found.is_reduced and (capacity(tiles) > 1 or tiles > 1):
            return "a row that is also reduced must fit in one block's registers"
        return None

    def shortlist() -> list[Params]:
        rule, scales = _rule(found), (1, 0.5, 2)
        tilings = (
            Tiling(int(rule.threads * a), int(rule.rows * b), rule.vector, int(rule.unroll * c))
            for a in scales
            for b in scales
            for c in scales
        )
        return [each.params(KNOBS) for each in tilings if 64 <= each.block <= 512]

    return Space(KNOBS, why_invalid, shortlist)


def default(problem: Problem) -> Params:
    return _rule(_accepted(problem)).params(KNOBS)


def _rule(found: _Scans) -> Tiling:
    """About 32 terms for a thread along a row, and 128 contiguous bytes for a block across rows."""
    rows, vector = found.rows, rules.persistent_vector(found.rows)
    count, length = units(rows, vector)
    if not rows.is_inner:
        across = min(ceil_power(count), 8 * rows.vector // vector if vector > 1 else 64, 64)
        unroll = min(ceil_power(length), clamp(64 // vector, 8, 32))
        threads = min(ceil_power(ceil_div(length, unroll)), 256 // across)
        return rules.filled(Tiling(threads, across, vector, unroll), count, 256)
    unroll = clamp(4 * rows.vector // vector, 4, 16 if vector > 1 else 32)
    if found.is_reduced and length > 512 * unroll:
        return Tiling(512, 1, vector, ceil_power(ceil_div(length, 512)))
    if length > 512 * unroll:
        if count * length * vector <= _MANY_TERMS:
            return Tiling(256, 1, vector, unroll)
        # Larger tiles make the chain of blocks that wait for each other shorter.
        return (
            Tiling(512, 1, vector, unroll)
            if count > 1
            else Tiling(256, 1, vector, min(2 * unroll, 32))
        )
    threads = rules.fitting(
        max(ceil_div(length, unroll), min(length, 8 * rows.vector // vector, 32))
    )
    tiling = Tiling(threads, 1, vector, ceil_power(ceil_div(length, threads)))
    return rules.filled(tiling, count, 128)


def schedule(problem: Problem, params: Params) -> Program:
    found, tiling = _Scans.of(problem), _tiling(params)
    fusion, rows, tiles = found.fusion, found.rows, found.tiles(tiling)
    is_shared = capacity(tiles) > 1 or tiles > 1
    loops = _loops(rows, tiling, is_shared)
    give_loops(rows, loops)
    inputs = (each for each in fusion.inputs if isinstance(each, Tensor))
    persist(rows, list(filter(rows.is_streamed, inputs)), tiling, loops)

    builder, overlaps = ProgramBuilder(fusion.inputs), problem.target.has_dependent_launch
    boards = [_board(each, loops.domain, tiling, rows) for each in found.scans if is_shared]
    if boards:
        clearing = Problem(extract([], boards), problem.target)
        flat = pointwise.scheduled(clearing.fusion, pointwise.default(clearing.typical))
        builder.launch(generate(flat, "_0", Order(overlaps, overlaps)), [], boards)
    for scan, board in zip(found.scans, boards, strict=False):
        scan.board = as_tensor(as_input(board))
    own = Fusion(
        [*fusion.inputs, *(each.board for each in found.scans if each.board)], fusion.outputs
    )
    assert found.scans[0].definition is not None
    order = Order(overlaps, mirrors_grid=is_reversed(found.scans[0].definition))
    builder.launch(generate(own, order=order), [*fusion.inputs, *boards], fusion.outputs)
    return builder.finish(fusion.outputs)


def _loops(rows: Rows, tiling: Tiling, is_shared: bool) -> Loops:
    """A tile's loops. Across rows, a thread's terms are adjacent, and so have one total."""
    nest, near, far = Nest(rows, tiling.vector), ParallelType.block_x, ParallelType.block_y
    (rest,) = nest.along
    parts = [(tiling.threads, near), (tiling.unroll, ParallelType.unroll)]
    if not rows.is_inner:
        parts = [parts[1], (tiling.threads, far)]
    rest = nest.take(rest, *parts[0])
    if is_shared:
        rest, kind = nest.take(rest, *parts[1]), ParallelType.grid_y
        if capacity(rest.known_size) > _MOST_ALONG_Y or rest.known_size > _MOST_ALONG_Y:
            rest, kind = nest.take(rest, _MOST_ALONG_Y, kind), ParallelType.grid_z
    else:
        rest, kind = nest.with_capacity(rest), parts[1][1]
        if not rows.is_inner:  # all of the row's threads, so that whole warps can shuffle
            rest = nest.widened(rest, tiling.threads)
    rest.parallel = kind
    nest.made.append(rest)
    if nest.kept:
        rest = nest.take(
            nest.loop.merge_axes(nest.kept), tiling.rows, far if rows.is_inner else near
        )
        rest.parallel = ParallelType.grid_x
        nest.made.append(rest)
    nest.loop.axes = nest.made[::-1]
    return Loops(nest.loop, None, False)


def _board(scan: Tensor, loops: LoopDomain, tiling: Tiling, rows: Rows) -> Tensor:
    """The zeros on which a scan's blocks post their totals, as `ft::look_back` lays them out."""
    assert scan.definition is not None
    sizes = {axis.parallel: axis.known_size for axis in real_axes(loops.axes)}
    tiles = sizes.get(ParallelType.grid_y, 1) * sizes.get(ParallelType.grid_z, 1)
    words = ceil_div((1 if rows.is_inner else tiling.vector) * state_bytes(scan.definition), 4)
    cells = sizes.get(ParallelType.grid_x, 1) * (tiles + tiles // 16 + 8) * words * tiling.rows
    zero = Scalar(DataType.Int, 0)
    return allocated(apply_to_tensors("full", [zero], zero.dtype, (), [dynamic(cells)]))


def features(problem: Problem) -> Features:
    return frames.features(_accepted(problem).rows)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    tiling = _tiling(params)
    along = tiling.threads * tiling.unroll * (tiling.vector if features["is_inner"] else 1)
    return {
        "block": tiling.block,
        "thread_terms": tiling.unroll * tiling.vector,
        "blocks_in_a_row": ceil_div(features["row"], along),
    }
