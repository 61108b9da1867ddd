"""Decides how an operand reaches the tensor cores, and where its prologue runs."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.matmul.dataflow import follows_a_reduction
from compiler.codegen.matmul.epilogue import coordinate, paired, size_of
from compiler.codegen.matmul.loads import Loads
from compiler.codegen.matmul.operands import MatmulOperands, Matrix
from compiler.codegen.stages import Loop, Stage
from compiler.codegen.transfer import Place
from compiler.ir.domain import Axes, LoopDomain, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, as_tensor
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.replay import as_input
from compiler.ir.sizes import dynamic
from compiler.ir.solver import Solution, unflatten

ALL_OF_K = 0
_CHUNKS = (128, 64, 32, 16)


class Route(enum.IntEnum):
    """How an operand gets from global memory to registers. Tuning records store these numbers.

    `BYTES` widens an 8-bit operand only after both loads, so weights cross shared memory at one
    byte each, and many stages ahead. Any other prologue runs before shared memory, so that it runs
    once for a block and not once for each warp. One with a reduction needs whole rows, so the
    operand is `RESIDENT`: each block first computes all of it into shared memory.
    """

    COPIED = 0  # by cp.async, and then by ldmatrix
    BYTES = 1  # by cp.async, and then by ordinary loads, with the prologue after them
    COMPUTED = 2  # by ordinary loads, with any prologue after them, and then by ldmatrix
    RESIDENT = 3  # as `COMPUTED`, but from shared memory, where the prologue has left it

    @property
    def is_asynchronous(self) -> bool:
        """Whether its first load is by cp.async, some stages ahead."""
        return self in (Route.COPIED, Route.BYTES)

    def stage_bytes(self, elements: int, stages: int) -> int:
        """The shared memory for all the pipeline stages of a panel with this many elements."""
        return elements * (2 * stages, stages, 2 * 2, 2 * 2)[self]


@dataclass(frozen=True)
class OperandWalk:
    """One vector of an operand, with the steps that compute it.

    The C++ variables `member` (of the batch), `line` and `vector` locate it, and `v0` is the lane.
    """

    stage: Stage
    own: Index  # along M or N
    summed: Index  # along K
    own_size: int  # M or N
    depth: int  # K

    @property
    def lane(self) -> Variable:
        return self.stage.loops[-1].variable

    @property
    def reads(self) -> list[Element]:
        return [step.element for step in self.stage.steps if step.is_read]

    @property
    def result(self) -> Element:
        return self.stage.stores[0]


@dataclass(frozen=True)
class Feed:
    """One operand of a matmul, and the route by which it reaches the tensor cores."""

    operation: Operation  # the matmul
    matrix: Matrix
    is_tall: bool
    route: Route = Route.COMPUTED
    # The tensor that cp.async copies, or an input that stands for the resident operand.
    source: Tensor | None = None
    # For `Route.BYTES`: the length of K over which the prologue's other reads, such as a scale, are
    # constant.
    chunk: int = ALL_OF_K
    # If the matmul's columns are paired: their distance, and half of a tile's side along them. The
    # two halves of a tile then load the two members of each pair.
    fold: tuple[int, int] | None = None

    @property
    def resident(self) -> Tensor | None:
        return self.source if self.route is Route.RESIDENT else None

    def walk(self, lanes: int, along_k: bool | None = None) -> OperandWalk:
        """A vector of the operand. Its lanes follow memory order, unless `along_k` is given."""
        matrix, tensor = self.matrix, self.resident or self.matrix.tensor
        along_k = not matrix.is_transposed if along_k is None else along_k
        batch, lane = as_tensor(self.operation.output).axes[:-2], Variable("v0", lanes, True)
        has_batch_rows = self.is_tall and matrix.place == 0
        rows: Axes = (*(batch if has_batch_rows else ()), tensor.axes[matrix.own])
        depth = (tensor.axes[matrix.summed],)

        across = coordinate("line", rows if along_k else depth)
        along = coordinate("vector", depth if along_k else rows, lanes) + Index.of(lane)
        own, summed = (across, along) if along_k else (along, across)
        if self.fold:
            (distance, half), width = self.fold, size_of(rows)
            tile, within = divmod(own, 2 * half)
            member, place = divmod(within, half)
            # A column past the last pair belongs to no output, so it may load any line.
            own = paired(tile * half + place, 0, distance, width) + member * dynamic(distance)
        *members, row = unflatten(own, rows)
        if not has_batch_rows:
            member = ZERO if self.is_tall else coordinate("member", batch)
            members = unflatten(member, batch)
        index = [*members, ZERO, ZERO][-tensor.rank :]
        index[matrix.own], index[matrix.summed] = row, summed
        index = [ZERO if size == 1 else i for size, i in zip(tensor.shape, index, strict=True)]

        sizes = size_of(rows), size_of(depth)
        predicates = {
            Predicate.below(own, sizes[0]): rows[-1],
            Predicate.below(summed, sizes[1]): depth[0],
        }
        solution, result = Solution({}, predicates), Element(tensor, tuple(index))
        stage = Stage(
            LoopDomain.over(()),
            {tensor: solution},
            [Loop(lane, ParallelType.vectorize)],
            steps=plan_elements([result], solution),
            stores=[result],
        )
        return OperandWalk(stage, own, summed, *sizes)

    def copied(self) -> tuple[OperandWalk, list[Element]]:
        """A 16-byte vector of the operand, and what it copies: one element for each piece."""
        assert self.source is not None
        walk = self.walk(MAX_ALIGNMENT // self.source.dtype.itemsize)
        return walk, [
            e for e in walk.reads if self.route is Route.COPIED or e.tensor is self.source
        ]

    @property
    def sources(self) -> list[Tensor]:
        """The inputs that its asynchronous copies read."""
        return list(dict.fromkeys(each.tensor for each in self.copied()[1]))

    def insert_loads(self) -> None:
        """Puts the operand's two loads into the graph, so that the printed IR shows them."""
        matrix = self.matrix
        first = "cp.async" if self.route.is_asynchronous else "ordinary loads"
        if self.route is Route.BYTES:
            walk, (element,) = self.copied()
            (reader, place), loads = _reader(walk, element), _loads_of_bytes(walk, element)
            assert loads is not None
            loads.insert(reader, place, first, "ordinary loads")
        else:
            loads = Loads.of(matrix.tensor, matrix.own, matrix.summed)
            loads.insert(
                self.operation, matrix.place, first, "ldmatrix" + ".trans" * loads.is_transposed
            )


def feed_of(operation: Operation, matmul: MatmulOperands, matrix: Matrix) -> Feed:
    """Chooses an operand's route: an asynchronous copy if its layout and prologue allow one."""
    plain = Feed(operation, matrix, matmul.is_tall)
    if not matrix.has_prologue:
        walk = plain.walk(MAX_ALIGNMENT // matrix.tensor.dtype.itemsize)
        if all(_is_one_copy(walk, each) for each in walk.reads):
            return Feed(operation, matrix, matmul.is_tall, Route.COPIED, walk.reads[0].tensor)
    elif follows_a_reduction(matrix.tensor):
        copy = as_tensor(as_input(matrix.dense_copy()))
        return Feed(operation, matrix, matmul.is_tall, Route.RESIDENT, copy)
    elif found := _bytes(plain):
        return Feed(operation, matrix, matmul.is_tall, Route.BYTES, *found)
    return plain


def _is_one_copy(walk: OperandWalk, element: Element) -> bool:
    """Whether cp.async can take each vector: whole, from an aligned address."""
    address, lane = element.address, walk.lane
    if any(lane in each.index.variables for each in element.mask):
        return False
    if lane not in address.variables and _inner_size(walk) == 1:
        address += Index.of(lane)  # only the first lane is ever read
    place = Place("", address, element.tensor.dtype, element.tensor.layout.alignment, (0, 0))
    return place.aligned_width(lane) == lane.extent


def _inner_size(walk: OperandWalk) -> int:
    return walk.depth if walk.lane in walk.summed.variables else walk.own_size


def _bytes(plain: Feed) -> tuple[Tensor, int] | None:
    """The 8-bit source and the chunk of K for `Route.BYTES`, or None if that route cannot work.

    Within a chunk, the source must be the prologue's only read that varies along K.
    """
    walk = plain.walk(MAX_ALIGNMENT)
    if not all(map(_needs_no_index, walk.stage.steps)):
        return None
    copies = (e for e in walk.reads if e.tensor.dtype in (DataType.Int8, DataType.UInt8))
    element = max(copies, key=lambda each: each.tensor.distinct_bytes, default=None)
    if element is None or not _is_one_copy(walk, element):
        return None
    loads = _loads_of_bytes(walk, element)
    if loads is None or loads.is_transposed != plain.matrix.is_transposed:
        return None
    if sum(each.tensor is element.tensor for each in walk.reads) > 1:
        return None
    for chunk in _CHUNKS:
        along = plain.walk(chunk, along_k=True)
        others = [each.address for each in along.reads if each.tensor is not element.tensor]
        if not any(along.lane in address.variables for address in others):
            varies = any(address.variables & along.summed.variables for address in others)
            return element.tensor, chunk if varies else ALL_OF_K
    return None


def _needs_no_index(step: Step) -> bool:
    """Whether a step's value is independent of its index, unlike a pad, a gather or an iota."""
    operation = step.element.tensor.definition
    return not any(step.conditions) and not (operation and operation.name in ("iota", "philox"))


def _loads_of_bytes(walk: OperandWalk, element: Element) -> Loads | None:
    """The two loads of an 8-bit source, or None if it lacks an axis along M or N, or along K.

    A reshape may have given it other axes than the operand's, so this takes the last axis that each
    of the two indices moves.
    """

    def last_moved_by(index: Index) -> Sequence[int]:
        return [n for n, each in enumerate(element.index) if each.variables & index.variables][-1:]

    places = [*last_moved_by(walk.own), *last_moved_by(walk.summed)]
    return Loads.of(element.tensor, *places) if len(places) == 2 else None


def _reader(walk: OperandWalk, element: Element) -> tuple[Operation, int]:
    found = next(step.reader for step in walk.stage.steps if step.element == element)
    assert found is not None
    assert found[0].tensor.definition is not None
    return found[0].tensor.definition, found[1]
