"""Writes a scan. Its nest leaves each thread's terms in registers, where they are scanned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from compiler.codegen.all_reduce import declare_team
from compiler.codegen.expressions import combiner, literal
from compiler.codegen.stages import Stage, spread_axes
from compiler.codegen.tiles import iterations, split_lanes
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, IterDomain, ParallelType
from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.ops.record import Scan
from compiler.ir.ops.scans import is_reversed


def state_bytes(scan: Operation) -> int:
    """The size of a scan's running state. That of `logcumsumexp` is a peak and a sum."""
    return scan.output.dtype.widened.itemsize * (2 if scan.name == "logcumsumexp" else 1)


@contextmanager
def write_scan(
    writer: Writer, names: Mapping[Value, str], dimensions: Mapping[ParallelType, int], stage: Stage
) -> Iterator[None]:
    """Encloses the nest that computes a scan's terms, whose loops are all unrolled."""
    tensor, (buffer,) = stage.tensor, stage.keeps.values()
    op, kind = tensor.definition, tensor.dtype.cuda
    assert op is not None
    assert isinstance(op.kind, Scan)
    identity = literal(op.kind.identity(tensor.dtype), tensor.dtype)
    writer.line(f"ft::fill({buffer.name}, {identity});  // for the terms that are out of bounds")
    yield

    along = _axes_along(tensor, op.dims[0])
    threads = (a.parallel for a in spread_axes(tensor.loop) if a in along and a.parallel in BLOCK)
    team = declare_team(writer, dimensions, next(threads, None))
    outer, lanes = split_lanes(stage.loops)
    is_inner = any(axis.parallel is ParallelType.vectorize for axis in along)
    fold = writer.fresh(f"{names[tensor]}_fold")
    if op.name == "logcumsumexp":
        writer.line(f"const ft::LogSums<{kind}> {fold};")
    else:
        join = combiner(op.kind.combine, tensor.dtype)
        writer.line(f"const auto {fold} = ft::folding({identity}, {join});")
    groups = iterations(outer if is_inner else lanes)
    slots = writer.scratch(groups * team.block // team.lanes * state_bytes(op))
    board = names[tensor.board] if tensor.board else "nullptr"
    shape = f"{iterations(outer)}, {iterations(lanes)}, {str(is_inner).lower()}"
    settings = (
        f"{shape}, {str(is_reversed(op)).lower()}, {team.block}, {str(bool(tensor.board)).lower()}"
    )
    writer.line(f"ft::scan<{settings}>({buffer.name}, {fold}, {team.name}, {slots}, {board});")


def _axes_along(tensor: Tensor, dim: int) -> set[IterDomain]:
    """The axes of a tensor's loop domain that were made from its axis `dim`."""
    along = {tensor.axes[dim]}
    for step in tensor.loop.steps:
        if along.issuperset(step.sources):
            along.update(step.results)
    return along
