"""Runs a program as one generated tensor-core kernel."""

from compiler import counters, fuse
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import Target
from compiler.heuristics.schedulers.matmul.analysis import analyze

A100 = Target("A100", "sm_80", 108, 40 * 2**20, 163 * 1024, has_clusters=False)


def tile(block, warp, stages=3, **others):
    names = ("tile_m", "tile_n", "tile_k", "warp_m", "warp_n", "warp_k")
    sizes = dict(zip(names, (*block, *warp), strict=True))
    return {"kernel": "mma", **sizes, "stages": stages, **others}


SQUARE = tile((64, 64, 32), (32, 32, 32))
SLICED = tile((32, 16, 128), (16, 16, 32), 4, swap_operands=1)
# Between them, they have each swizzle, an odd number of 8-column blocks, and idle loading threads.
TILES = [
    SQUARE,
    SLICED,
    tile((16, 8, 16), (16, 8, 16), 2),
    tile((48, 48, 64), (16, 24, 64), 2),
    tile((32, 80, 32), (32, 40, 16), 5),
    tile((128, 32, 64), (64, 16, 32), swap_operands=1),
    tile((16, 16, 256), (16, 8, 128), 2),
]


def favour_packed(monkeypatch):
    """Has any rewrite that keeps weights packed seem to gain, however small they are."""

    def microseconds(rules, fusion):
        is_matmul = any(op.is_matmul for op in fusion.operations())
        return 100 if is_matmul and not any(f.packing for f in analyze(fusion).feeds) else 1

    monkeypatch.setattr(SchedulerRules, "microseconds", microseconds)


def explained(function, *arguments, params=SQUARE):
    (only,) = fuse(function).with_params({0: params}).explain(*arguments).segments
    return only


def run_mma(function, *arguments, params=SQUARE):
    """One launch leaves no room for a copy or a prologue in memory. A split K takes a second."""
    fused, before = fuse(function).with_params({0: params}), counters().launches
    result = fused(*arguments)
    assert counters().launches == before + 1 + (params.get("split_k", 1) > 1)
    return result
