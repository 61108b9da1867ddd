"""What paired columns, reductions, joined operands, groups and 8-bit floats ask of a tile.

Where a tile cannot do an epilogue, its kernel stores the matmul's result, and the epilogue runs
apart, as a launch of its own. The cost models charge for that.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, fields, replace

from compiler.codegen.matmul.domain import Reduced
from compiler.codegen.matmul.mma import tiles as mma
from compiler.codegen.matmul.mma.feeds import Route
from compiler.codegen.matmul.operands import Grouped
from compiler.heuristics.scheduler import Features
from compiler.heuristics.schedulers.matmul.analysis import Analysis
from compiler.ir.sizes import typical
from compiler.launch.costs import BYTES_A_US
from compiler.matmul_cutlass import tiles as cutlass

_LAUNCH_NS = 2000
# The terms in a typical partial result, along N and along M.
_SPANS = {Reduced.N: 192, Reduced.M: 64}


@dataclass(frozen=True)
class Demands:
    """These are features, so they also work on records. An ordinary matmul has none of them."""

    distance: int = 0  # between paired columns
    reduced: int = 0  # a `Reduced`
    piece_columns: int = 0  # each piece of a B that is joined along N starts at a multiple of this
    scatters: int = 0  # each of which is a launch, unless the matmul's own kernel does it
    along_m: int = 0
    folds_by: int = 0  # if not 0, half of a folded CUTLASS tile must be a multiple of this
    is_one_group: int = 0  # whether the pairs are from the two halves of all the columns
    apart_ns: int = 0  # what it costs to run the epilogue apart
    finish_ns: int = 0  # and else, to store and finish the partial results of its reductions
    grouped: int = 0  # a `Grouped`
    gathered: int = 0  # 1 for A, or 2 for B
    summing: int = 0  # the `Summing` of a CUTLASS mainloop
    swapped_summing: int = 0  # and of one whose operands are swapped

    @staticmethod
    def of(analysis: Analysis) -> Demands:
        domain, matmul = analysis.domain, analysis.matmul
        starts = matmul.b.starts_along(matmul.b.own)
        scatters = sum(op.is_scatter for op in analysis.fusion.operations())
        of_loads = Demands(
            grouped=int(matmul.grouped),
            gathered=matmul.gathered.place + 1 if matmul.gathered else 0,
            summing=int(cutlass.Summing.of(matmul)),
            swapped_summing=int(cutlass.Summing.of(matmul.swapped())),
        )
        if not (domain.distance or domain.reduced or starts or scatters):
            return of_loads
        moved = 2 * typical(analysis.result.size) * analysis.result.dtype.itemsize
        count = analysis.reduction_count
        partials = 2 * 4 * count * typical(analysis.result.size) / _SPANS.get(domain.reduced, 1)
        return replace(
            of_loads,
            distance=domain.distance,
            reduced=int(domain.reduced),
            piece_columns=math.gcd(*map(int, starts)),
            scatters=scatters,
            along_m=int(domain.along_m),
            # TMA loads a transposed operand 64 columns at a time, and a convolution's never folds.
            folds_by=0 if matmul.slides else 64 if matmul.b.is_transposed else 8,
            is_one_group=int(2 * domain.distance == matmul.n and matmul.b.scales is None),
            apart_ns=_LAUNCH_NS + round(1000 * moved / BYTES_A_US),
            finish_ns=count and _LAUNCH_NS + round(1000 * partials / BYTES_A_US),
        )

    @staticmethod
    def among(features: Features) -> Demands:
        return Demands(*(features.get(each.name, 0) for each in fields(Demands)))

    @property
    def features(self) -> Features:
        return {name: value for name, value in asdict(self).items() if value}

    def microseconds(self, is_apart: bool, splits: int) -> float:
        """The time of the launches after the matmul's, other than one that adds splits of K."""
        scattering = _LAUNCH_NS * self.scatters * (is_apart or splits > 1)
        return (scattering + (self.apart_ns if is_apart else self.finish_ns)) / 1000

    def is_apart_in_cutlass(self, tile: cutlass.Tile, is_swapped: bool, splits: int) -> bool:
        if self.reduced:
            return splits > 1 or is_swapped != bool(self.along_m)
        if not self.distance or splits > 1:  # the launch that adds the splits does any pairs
            return False
        if is_swapped or self.along_m or tile.tile_n % 32:
            return True
        half = tile.tile_n // 2
        is_whole = self.is_one_group or self.distance % half == 0
        may_fold = self.folds_by and half % self.folds_by == 0 and is_whole
        return tile.is_folded(self.distance) and not may_fold

    def summing_of(self, is_swapped: bool) -> cutlass.Summing:
        return cutlass.Summing(self.swapped_summing if is_swapped else self.summing)

    def why_no_cutlass_tile(self, tile: cutlass.Tile, is_swapped: bool, splits: int) -> str | None:
        if self.grouped and (is_swapped or splits > 1):
            return "CUTLASS neither swaps the operands of a grouped matmul, nor splits its K"
        side = tile.tile_m if self.gathered == 1 else tile.tile_n
        if self.gathered and self.grouped == Grouped.DEPTH and side % 64:
            return f"a gathered operand is loaded 64 columns at a time, and this tile has {side}"
        reason = tile.why_invalid(self.summing_of(is_swapped))
        return reason or self._why_across_pieces(tile, is_swapped, splits)

    def _why_across_pieces(self, tile: cutlass.Tile, is_swapped: bool, splits: int) -> str | None:
        """Why a CUTLASS tile cannot be loaded from one piece of a joined B, or None."""
        side, starts = tile.tile_m if is_swapped else tile.tile_n, self.piece_columns
        is_paired = splits == 1 and not self.is_apart_in_cutlass(tile, is_swapped, splits)
        if is_paired and tile.is_folded(self.distance):
            fits = starts % self.distance == 0 or math.gcd(starts, self.distance) % (side // 2) == 0
        else:
            fits = starts % side == 0
        return (
            None
            if fits
            else f"B is joined every {starts} columns, and a tile of {side} would cross a joint"
        )

    def is_apart_in_mma(
        self, tile: mma.Tile, is_swapped: bool, splits: int, cluster: int, route: int
    ) -> bool:
        """`route` is that of B."""
        if self.reduced:
            return splits * cluster > 1
        half = (tile.tile_m if is_swapped else tile.tile_n) // 2
        lanes = 32 if route == Route.NIBBLES_ACROSS else 16 if Route(route).is_packed else 8
        is_unfit = self.along_m or math.gcd(half, self.distance) % lanes
        return bool(self.distance and splits == 1 and is_unfit)
