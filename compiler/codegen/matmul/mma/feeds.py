"""Decides how an operand reaches the tensor cores, and where its prologue runs."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from compiler.codegen.matmul.dataflow import follows_a_reduction
from compiler.codegen.matmul.loads import Loads
from compiler.codegen.matmul.mma.packing import Packing, is_one_copy, packing_of
from compiler.codegen.matmul.mma.walks import OperandWalk, Walker
from compiler.codegen.matmul.operands import Grouped, MatmulOperands, Matrix
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, as_tensor, operations_for
from compiler.ir.index import Index
from compiler.ir.layout import allocated
from compiler.ir.replay import as_input
from compiler.ir.scaling import widened_factor

LANES = MAX_ALIGNMENT // 2  # of a 16-bit vector


class Route(enum.IntEnum):
    """How an operand gets from global memory to registers. Tuning records store these numbers.

    The packed routes unpack an operand only after both loads, so weights cross shared memory at 8
    or 4 bits each, and many stages ahead. Any other prologue runs before shared memory, so that it
    runs once for a block and not once for each warp. One with a reduction needs whole rows, so the
    operand is `RESIDENT`: each block first computes all of it into shared memory.
    """

    COPIED = 0  # by cp.async, and then by ldmatrix
    BYTES = 1  # by cp.async, and then as words, with the prologue after that
    COMPUTED = 2  # by ordinary loads, with any prologue after them, and then by ldmatrix
    RESIDENT = 3  # as `COMPUTED`, but from shared memory, where the prologue has left it
    NIBBLES = 4  # as `BYTES`
    NIBBLES_ACROSS = 5  # the same, where a word's fields follow each other along M or N

    @staticmethod
    def of(packing: Packing) -> Route:
        if packing.is_across:
            return Route.NIBBLES_ACROSS
        return Route.BYTES if packing.word.depth == 4 else Route.NIBBLES

    @property
    def bits(self) -> int:
        """The size of an element in shared memory."""
        return (16, 8, 16, 16, 4, 4)[self]

    @property
    def is_packed(self) -> bool:
        return self.bits < 16

    @property
    def is_asynchronous(self) -> bool:
        """Whether its first load is by cp.async, some stages ahead."""
        return self is Route.COPIED or self.is_packed

    @property
    def run(self) -> int:
        """The adjacent elements along K that its second load gives a thread together."""
        return (2, 4, 2, 2, 8, 2)[self]

    @property
    def height(self) -> int:
        """The same along M or N."""
        return 8 if self is Route.NIBBLES_ACROSS else 1

    def stage_bytes(self, elements: int, stages: int) -> int:
        """The shared memory for all the pipeline stages of a panel with this many elements."""
        return elements * self.bits // 8 * (stages if self.is_asynchronous else 2)


@dataclass(frozen=True)
class Feed:
    """One operand of a matmul, and the route by which it reaches the tensor cores."""

    operation: Operation  # the matmul
    walker: Walker
    route: Route = Route.COMPUTED
    packing: Packing | None = None

    @property
    def matrix(self) -> Matrix:
        return self.walker.matrix

    @property
    def resident(self) -> Tensor | None:
        """An input that stands for the operand, if that is computed into shared memory."""
        return self.walker.tensor if self.route is Route.RESIDENT else None

    def folded(self, distance: int, half: int) -> Feed:
        return replace(self, walker=replace(self.walker, fold=(distance, half)))

    def copied(self) -> tuple[OperandWalk, list[Element]]:
        """A 16-byte vector that cp.async copies, and its reads: one for each piece."""
        if self.packing:
            return self.packing.copied(self.walker)
        walk = self.walker.vector(LANES)
        return walk, walk.reads

    @property
    def sources(self) -> list[Tensor]:
        """The inputs that its asynchronous copies read."""
        return list(dict.fromkeys(each.tensor for each in self.copied()[1]))

    def insert_loads(self) -> None:
        """Puts the operand's two loads into the graph, so that the printed IR shows them."""
        matrix, readers = self.matrix, [self.operation]
        first = "cp.async" if self.route.is_asynchronous else "ordinary loads"
        loads = Loads.of(matrix.tensor, matrix.own, matrix.summed)
        second = "ldmatrix" + ".trans" * loads.is_transposed
        if self.packing and (own := self._loads_of_words()):
            loads, second = own, "ordinary loads" if matrix.is_transposed else "ldmatrix"
            readers += operations_for([matrix.tensor])
        for reader in readers:
            for place, operand in enumerate(reader.inputs):
                if operand is loads.source and (
                    reader is not self.operation or place == matrix.place
                ):
                    loads.insert(reader, place, first, second)

    def _loads_of_words(self) -> Loads | None:
        """The two loads of a packed source, or None if it lacks an axis along M or N, or along K.

        A reshape may have given it other axes than the operand's, so this takes the last axis that
        each of the two indices moves.
        """
        walk, (element,) = self.copied()

        def last_moved_by(index: Index) -> list[int]:
            return [n for n, own in enumerate(element.index) if own.variables & index.variables][
                -1:
            ]

        places = [*last_moved_by(walk.own), *last_moved_by(walk.summed)]
        return Loads.of(element.tensor, *places) if len(places) == 2 else None


def feeds_of(operation: Operation, matmul: MatmulOperands) -> tuple[Feed, Feed]:
    """The feeds of A and B. Both must take K in one order, so only equal packings are both kept."""
    a, b = (_feed_of(operation, matmul, each) for each in (matmul.a, matmul.b))
    if a.packing and b.packing and a.route is not b.route:
        kept = max(a.route, b.route)
        a, b = (each if each.route is kept else Feed(operation, each.walker) for each in (a, b))
    return a, b


def _feed_of(operation: Operation, matmul: MatmulOperands, matrix: Matrix) -> Feed:
    """Chooses an operand's route: an asynchronous copy if its layout and prologue allow one."""
    tensor, batch = matrix.tensor, as_tensor(operation.output).axes[:-2]
    if matmul.dtype.is_float8:  # float16 holds both kinds exactly, but not the range of scales
        dtype = DataType.Half if matrix.scales is None else DataType.BFloat16
        tensor = allocated(widened_factor(operation, matrix.place, dtype))
    walker = Walker(matmul, matrix, tensor, tensor.axes[:-2] if matmul.grouped else batch)
    if not matrix.has_prologue and tensor is matrix.tensor:
        walk = walker.vector(LANES)
        if all(is_one_copy(walk, each) for each in walk.reads):
            return Feed(operation, walker, Route.COPIED)
    elif follows_a_reduction(tensor):
        copy = as_tensor(as_input(matrix.dense_copy()))
        return Feed(operation, replace(walker, tensor=copy), Route.RESIDENT)
    elif matmul.grouped is not Grouped.DEPTH and (packing := packing_of(walker)):
        walker = replace(walker, matrix=replace(matrix, is_transposed=packing.is_transposed))
        return Feed(operation, walker, Route.of(packing), packing)
    return Feed(operation, walker)
