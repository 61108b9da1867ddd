"""The CUTLASS tiles that the rule and the tuner choose among. Any valid one can be set by hand."""

from __future__ import annotations

from typing import NamedTuple

from compiler.codegen.matmul.operands import Grouped
from compiler.matmul_cutlass.tiles import COOPERATIVE, PINGPONG, Tile


class Tiles(NamedTuple):
    by_rule: tuple[Tile, ...]
    others: tuple[Tile, ...] = ()

    @property
    def tuned(self) -> tuple[Tile, ...]:
        return self.by_rule + self.others


_THIN = (
    Tile(64, 128, 64, 1, 1, PINGPONG),
    Tile(64, 64, 128, 1, 1, PINGPONG),
    Tile(64, 32, 128, 1, 1, PINGPONG),
    Tile(64, 16, 256, 1, 1, PINGPONG),
)
PLAIN = Tiles(
    (
        Tile(128, 256, 64, 2, 1, COOPERATIVE),
        Tile(128, 192, 64, 2, 1, PINGPONG),
        Tile(192, 128, 64, 1, 2, PINGPONG),
        Tile(192, 96, 64, 1, 2, PINGPONG),
        Tile(128, 128, 64, 1, 1, COOPERATIVE),
        *_THIN,
    ),
    (
        Tile(128, 256, 64, 1, 1, COOPERATIVE),
        Tile(128, 224, 64, 2, 1, COOPERATIVE),
        Tile(128, 128, 64, 2, 1, PINGPONG),
        Tile(128, 96, 64, 2, 1, PINGPONG),
        Tile(128, 96, 64, 1, 1, COOPERATIVE),
        Tile(128, 96, 64, 1, 2, COOPERATIVE),
        Tile(64, 96, 128, 1, 1, PINGPONG),
    ),
)
# While one warpgroup promotes its sums, only the other one can keep the tensor cores busy.
_PROMOTING = Tiles(
    (Tile(256, 128, 64, 1, 2, COOPERATIVE), Tile(128, 128, 64, 2, 1, COOPERATIVE), *_THIN),
    (Tile(128, 192, 64, 2, 1, COOPERATIVE),),
)
# A cluster along M would have to take its rows from one group.
_ROWS = Tiles(
    (
        Tile(128, 256, 64, 1, 1, COOPERATIVE),
        Tile(128, 192, 64, 1, 1, PINGPONG),
        Tile(192, 128, 64, 1, 2, PINGPONG),
        Tile(64, 256, 64, 1, 1, PINGPONG),
        *_THIN[:2],
    ),
    (Tile(128, 192, 64, 1, 2, PINGPONG),),
)
_DEPTH = Tiles((*PLAIN.by_rule[:3], Tile(256, 128, 64, 1, 2, COOPERATIVE), _THIN[0]))


def tiles_for(grouped: Grouped, promotes: bool) -> Tiles:
    if promotes:
        return Tiles((Tile(128, 128, 64, 1, 1, COOPERATIVE), *_THIN[:2])) if grouped else _PROMOTING
    return (PLAIN, _ROWS, _DEPTH)[grouped]
