"""Moves a block's rows between global and shared memory as one slab, in whole vectors.

A thread that has a short row to itself needs no all-reduce, but its warp's accesses are then a row
apart. Shared memory does not mind that, and global memory does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from compiler.codegen.stages import Slab, Stage, coordinate, thread_number
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Tensor, Value
from compiler.ir.index import ZERO, Index, Predicate
from compiler.ir.sizes import plain
from compiler.ir.strides import is_dense


def plan_slabs(
    stages: Sequence[Stage],
    updates: Mapping[Tensor, Tensor],
    dimensions: Mapping[ParallelType, int],
    start: int,
) -> list[Slab]:
    """Gives the stages a slab for each tensor of which every block touches only its own rows.

    The slabs lie in shared memory from the byte `start` on.
    """
    persistences = (stage.tensor.persistence for stage in stages)
    if not (length := next((each.slab_row for each in persistences if each), 0)):
        return []
    rows, blocks = (dimensions[each] for each in (ParallelType.block_y, ParallelType.grid_x))
    block = coordinate(ParallelType.grid_x, blocks) if blocks != 1 else ZERO
    row = block * rows + (coordinate(ParallelType.block_y, rows) if rows > 1 else ZERO)
    is_own = dict.fromkeys([*updates, *updates.values()], False)
    for stage in stages:
        for element in _accesses(stage):
            is_inside = _is_in_row(element, element.address + row * -length, length, stage)
            is_own[element.tensor] = is_own.get(element.tensor, True) and is_inside
    slabs = []
    for tensor in (each for each, own in is_own.items() if own):
        size = plain(rows * length) * tensor.dtype.itemsize
        is_aligned = tensor.layout.alignment == MAX_ALIGNMENT and not size % MAX_ALIGNMENT
        if is_aligned and is_dense(tensor.shape, tensor.strides):
            slabs.append(Slab(tensor, start, rows * length, block * (rows * length)))
            start += size
    for stage in stages:
        stage.slabs = {each.tensor: each for each in slabs}
    return slabs


def _accesses(stage: Stage) -> Iterator[Element]:
    """The elements that a stage loads from global memory, and those that it stores there."""
    read = (step.element for step in stage.steps if step.is_read)
    yield from (each for each in read if each.tensor.definition is None)
    yield from stage.stores


def _is_in_row(element: Element, column: Index, length: int, stage: Stage) -> bool:
    """Whether an offset from the start of a thread's row is surely within that row."""
    if element.mask or element.taps or column.nonlinear:
        return False
    if any(each < 0 for each in (column.constant, *column.terms.values())):
        return False
    return Predicate.below(column, length) in stage.solution.predicates or column.maximum < length


@contextmanager
def through_slabs(
    writer: Writer,
    names: Mapping[Value, str],
    slabs: Sequence[Slab],
    dimensions: Mapping[ParallelType, int],
) -> Iterator[None]:
    """Encloses a kernel's nests. It loads the inputs' slabs first, and stores the others last."""
    threads = math.prod(dimensions[each] for each in BLOCK)

    def copy(function: str, slab: Slab) -> None:
        name, first, size = names[slab.tensor], writer.index(slab.first), writer.integer(slab.size)
        left = writer.index(slab.first * -1 + slab.tensor.layout.span[1])
        arguments = f"{name} + ({first}), {left} < {size} ? {left} : {size}"
        thread = writer.index(thread_number(dimensions))
        writer.line(f"ft::{function}<{threads}>({name}_slab, {arguments}, {thread});")

    for slab in slabs:
        name, kind = names[slab.tensor], slab.tensor.dtype.cuda
        writer.line(f"{kind}* const {name}_slab = ({kind}*)({writer.arena(slab.start)});")
    loaded = [each for each in slabs if each.tensor.definition is None]
    for slab in loaded:
        copy("load_slab", slab)
    if loaded:
        writer.line("ft::end_copies(), ft::wait_for_copies<0>(), __syncthreads();")
    yield
    if stored := [each for each in slabs if each not in loaded]:
        writer.line("__syncthreads();")
    for slab in stored:
        copy("store_slab", slab)
