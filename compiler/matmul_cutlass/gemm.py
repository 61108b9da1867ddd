"""A matmul bound to a mainloop and an epilogue, with the numbers to launch them with."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.matmul.epilogue import Orientation
from compiler.codegen.matmul.operands import Grouped, MatmulOperands, Matrix
from compiler.codegen.writer import multiplier_for, shift_for
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.guards import current_guards
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import MOST_PIECES
from compiler.ir.ops.scaled import BLOCK, is_by_blocks
from compiler.ir.sizes import ceil_div, common_divisor, larger, plain, smaller
from compiler.ir.symbols import applied
from compiler.lazy import cached_property
from compiler.matmul_cutlass.epilogue import Epilogue, generate_epilogue
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.matmul_cutlass.tiles import Tile
from compiler.matmul_cutlass.tma import MOST_BATCH_AXES

RASTERS = ("auto", "along_m", "along_n")
_SETTINGS_FIELDS = 32  # the mainloop's parameters leave 128 bytes for them
_NO_PIECE = 2**31 - 1


@dataclass(frozen=True)
class Im2col:
    """Where the windows' first taps lie in an image, along each axis from the innermost."""

    lower: tuple[int, ...]  # the first one's position
    upper: tuple[int, ...]  # how far past the last pixel they may go, which is often negative
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """What TMA needs to know of a matmul operand.

    A matrix's three axes are the contiguous one, its other one, and the batch. Those of some
    images are the channels, the sizes from the innermost, and the batch.
    """

    argument: int  # the place among the launch's arguments of the tensor that it views
    offset: int  # in bytes, from that tensor's start
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the first axis
    shares: int  # the parts that its tile is loaded in: by a cluster's blocks, or if it is folded
    im2col: Im2col | None = None
    side: int = 0  # 0 for A, and 1 for B
    piece: int = 0  # its number, if the operand is joined from several

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.offset, *self.sizes, *self.strides


def divisor_fields(divisors: Iterable[int]) -> list[int]:
    """The fields of work.cuh's `Divisor`, for each of these."""
    return [n for d in divisors for n in (d, applied(multiplier_for, d), applied(shift_for, d))]


def _scale_layout(matrix: Matrix) -> list[int]:
    """The fields of scales.cuh's `ScaleLayout`."""
    if (scales := matrix.scales) is None:
        return [0] * 5
    lines, blocks = scales.shape[matrix.own], scales.shape[matrix.summed]
    line_stride = 0 if lines == 1 else scales.strides[matrix.own]
    shift = (BLOCK.bit_length() - 1) * is_by_blocks(lines, matrix.size)
    return [line_stride, shift, matrix.size - 1, scales.strides[matrix.summed], blocks - 1]


@dataclass(frozen=True, eq=False)
class Gemm:
    """A CUTLASS kernel for one matmul, which a launch program runs as it does a `Kernel`."""

    fusion: Fusion  # its inputs and outputs are the launch's arguments
    matmul: MatmulOperands  # as the mainloop sees it, after any swap
    after: Fusion  # the epilogue, whose last input is the accumulators
    orientation: Orientation
    tile: Tile
    splits: int
    raster: str
    swizzle: int
    multiprocessors: int
    may_overwrite: tuple[tuple[int, int], ...] = ()  # as for a `Kernel`

    def __post_init__(self) -> None:
        if current_guards().examples:  # writing the epilogue adds guards, so it cannot be put off
            _ = self.numbers

    def overwriting(self, _: tuple[tuple[int, int], ...]) -> Gemm:
        """The same kernel, since none of an epilogue's pointers is `__restrict__`."""
        return self

    @property
    def mainloop(self) -> Mainloop:
        return Mainloop.of(self.matmul, self.tile)

    @property
    def multiplier(self) -> str:
        """How it computes the matmul, in words, for reports."""
        return f"CUTLASS {self.tile}{self.orientation.words(self.splits)}"

    @cached_property
    def epilogue(self) -> Epilogue:
        return generate_epilogue(self.after, self.tile, self.orientation)

    @property
    def source(self) -> str:
        return f"{self.mainloop.source}\n// The epilogue is built apart.\n\n{self.epilogue.source}"

    @cached_property
    def operands(self) -> list[Operand]:
        (a, b), tile = (self.matmul.a, self.matmul.b), self.tile
        is_halved = tile.is_folded(self.orientation.domain.distance) and not b.is_transposed
        shares = tile.cluster_n, 2 if is_halved else tile.cluster_m
        return [
            replace(self._operand(piece, shares[side]), side=side, piece=number)
            for side, matrix in enumerate((a, b))
            for number, piece in enumerate(() if matrix.table else matrix.pieces)
        ]

    @property
    def arrays(self) -> list[tuple[int, int] | None]:
        """Where each of orders.cuh's `Arrays` starts, if the mainloop has that one."""
        matmul, gathered = self.matmul, self.matmul.gathered
        table = gathered.table.tensor if gathered and gathered.table else None
        positions = gathered.positions if gathered else None
        tensors = matmul.offsets, positions, table, matmul.a.scales, matmul.b.scales
        return [self.start(each) if each else None for each in tensors]

    @property
    def grid(self) -> tuple[int, int, int]:
        """The persistent grid: one cluster along x and y, and along z as many as run at once."""
        tile = self.tile
        room = max(self.multiprocessors // (tile.cluster_m * tile.cluster_n), 1)
        return tile.cluster_m, tile.cluster_n, smaller(self._work, room)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """All that a launch needs to know of the sizes, in the order that `divider` takes apart."""
        own = (*self.grid, self.tile.shared_bytes, *self.epilogue.integers)
        operands = (n for each in self.operands for n in each.numbers)
        starts = (each[1] if each else 0 for each in self.arrays)
        return tuple(map(plain, (*own, *operands, *starts, *self.settings, *self.schedule)))

    def divider(self) -> Callable[[Sequence[int]], tuple[Sequence[int], ...]]:
        """What cuts `numbers` into a `Kernel`'s, each operand's, the arrays' and the rest."""
        lengths = 4 + len(self.epilogue.integers), *(len(each.numbers) for each in self.operands)
        bounds = itertools.pairwise([0, *itertools.accumulate([*lengths, len(self.arrays)]), None])
        return operator.itemgetter(*itertools.starmap(slice, bounds))

    @property
    def settings(self) -> list[int]:
        """The last fields of the mainloop's own parameters, which the schedule follows."""
        return [*self._loader_fields, *[0] * _SETTINGS_FIELDS][:_SETTINGS_FIELDS]

    @property
    def _loader_fields(self) -> list[int]:
        """What follows the arrays in tiled.cuh's `Params`, by fields."""
        matmul, table = self.matmul, self.matmul.gathered and self.matmul.gathered.table
        groups = math.prod(matmul.batches), matmul.grouped_size, self._clusters[1]
        lines = (table.leading_stride, table.tensor.shape[table.inner]) if table else (0, 0)
        return [
            *self._pieces,
            *(groups if matmul.grouped else (0, 0, 0)),
            *(each * matmul.dtype.itemsize for each in lines),
            *(n for each in (matmul.a, matmul.b) for n in _scale_layout(each)),
        ]

    @property
    def _pieces(self) -> list[int]:
        """pieces.cuh's `Pieces`, by fields."""
        (a, b), distance = (self.matmul.a, self.matmul.b), self.orientation.domain.distance
        steps = list(itertools.accumulate(self._steps_of_pieces[:-1]))
        starts = (a.starts_along(a.own), b.starts_along(b.own), steps)
        fields = [
            n for each in starts for n in [*each, *[_NO_PIECE] * MOST_PIECES][: MOST_PIECES - 1]
        ]
        return [*fields, int(self.tile.is_folded(distance)), *divisor_fields([distance or 1])]

    @property
    def steps(self) -> int:
        """The mainloop's iterations along all of K."""
        return sum(self._steps_of_pieces)

    @property
    def _steps_of_pieces(self) -> list[int]:
        """The iterations for each piece of K. TMA fills out the last one of each with zeros."""
        matmul = self.matmul
        a, b = (each.starts_along(each.summed) for each in (matmul.a, matmul.b))
        assert a == b, "both operands have the same pieces along K"
        ends = [0, *a, matmul.k]
        lengths = (end - start for start, end in itertools.pairwise(ends))
        return [self.tile.steps(each * matmul.dtype.itemsize) for each in lengths]

    @property
    def schedule(self) -> list[int]:
        """The kernel argument that gives the order of tiles: work.cuh's `Schedule`, by fields."""
        matmul, (rows, columns) = self.matmul, self._clusters
        along_m = int(self.raster == "along_m")
        length, breadth = (rows, columns) if along_m else (columns, rows)
        if self.raster == "auto":
            along_m = applied(operator.lt, rows, columns)
            length, breadth = smaller(rows, columns), larger(rows, columns)
        width = smaller(self.swizzle, breadth)

        def innermost_first(values: tuple[int, ...], fill: int) -> list[int]:
            return [*values[::-1], *[fill] * MOST_BATCH_AXES][:MOST_BATCH_AXES]

        divisors = [rows * columns, width * length, width, (breadth - 1) % width + 1, self.splits]
        divisors += innermost_first(matmul.batches, 1)
        fields = [self._work, along_m, breadth // width]
        # A K that varies may have fewer steps than splits. TMA gives zeros for those beyond it.
        steps = larger(self.steps, self.splits)
        fields += [steps // self.splits, steps % self.splits, *divisor_fields(divisors), length]
        for strides in (matmul.a.batch_strides, matmul.b.batch_strides):
            fields += (
                each // (common_divisor(*strides) or 1) for each in innermost_first(strides, 0)
            )
        return fields

    @property
    def _clusters(self) -> tuple[int, int]:
        """How many clusters cover one result matrix at most, along M and along N."""
        matmul, tile = self.matmul, self.tile
        return (
            matmul.most_tiles(matmul.a, tile.tile_m * tile.cluster_m),
            ceil_div(matmul.n, tile.tile_n * tile.cluster_n),
        )

    @property
    def _work(self) -> int:
        """The number of work items: cluster-sized tiles, over all splits and batches."""
        return math.prod(self._clusters) * self.splits * self.matmul.batch

    def start(self, tensor: Tensor) -> tuple[int, int]:
        """The number of the argument that a tensor views, and its offset there in bytes."""
        offset = tensor.layout.offset * tensor.dtype.itemsize
        return self.fusion.inputs.index(viewed(tensor)), offset

    def _operand(self, matrix: Matrix, shares: int) -> Operand:
        """Describes an operand to TMA.

        The tensor map has one batch axis, whose stride is the GCD of the operand's batch strides.
        """
        k, itemsize = matrix.tensor.shape[matrix.summed], self.matmul.dtype.itemsize
        if self.matmul.grouped is Grouped.DEPTH:  # see `Stretch` in orders.cuh
            sizes, stride = (matrix.size, self.mainloop.step, k), matrix.leading_stride * itemsize
            return Operand(*self.start(matrix.tensor), sizes, (stride, stride), shares)
        step = common_divisor(*matrix.batch_strides) or matrix.leading_stride
        pairs = zip(self.matmul.batches, matrix.batch_strides, strict=True)
        count = sum((size - 1) * stride for size, stride in pairs) // step + 1
        return Operand(
            *self.start(matrix.tensor),
            (matrix.size, k, count) if matrix.is_transposed else (k, matrix.size, count),
            (matrix.leading_stride * itemsize, step * itemsize),
            shares,
        )
