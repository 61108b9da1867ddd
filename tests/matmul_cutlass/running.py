"""Runs a program on a given tile, and holds it to PyTorch's float64 result."""

import torch

from compiler import counters, fuse
from tests.matmul_mma.running import SLICED, SQUARE
from tests.tensors import laid_out


def tile(m, n, k, cluster_m, cluster_n, schedule, stages=0):
    sizes = {"tile_m": m, "tile_n": n, "tile_k": k, "cluster_m": cluster_m, "cluster_n": cluster_n}
    return sizes | {"schedule": schedule, "stages": stages}


WIDE = tile(128, 256, 64, 2, 1, "cooperative")
PINGPONG = tile(128, 192, 64, 2, 1, "pingpong")
SMALL = tile(64, 64, 128, 1, 1, "pingpong")
NARROW = tile(64, 16, 256, 1, 1, "pingpong")
WAYS = {
    "wide": WIDE,
    "pingpong": PINGPONG,
    "small": SMALL,
    "narrow": NARROW,
    "swapped": NARROW | {"swap_operands": 1},
    "swapped_wide": WIDE | {"swap_operands": 1},
    "split": SMALL | {"split_k": 3},
    "swapped_split": NARROW | {"swap_operands": 1, "split_k": 2},
    "library": {"kernel": "library"},
    "mma": SQUARE,
    "mma_cluster": SLICED | {"cluster_k": 2},
    "mma_split": SLICED | {"split_k": 2},
}


def matrix(rows, columns, letter="T", dtype=torch.bfloat16, **options):
    return laid_out((rows, columns), [0, 1] if letter == "T" else [1, 0], dtype=dtype, **options)


def dense(*shape, dtype=torch.bfloat16, **options):
    return laid_out(shape, range(len(shape)), dtype=dtype, **options)


def run_fused(function, *arguments, params=SMALL):
    """As one segment, which is one launch unless K is split or the library multiplies."""
    fused = fuse(function).with_params({0: params})
    segments = fused.explain(*arguments).segments
    assert [each.scheduler for each in segments if each.source] in (["matmul"], [])
    before = counters().launches
    result = fused(*arguments)
    is_one_kernel = params.get("split_k", 1) == 1 and params.get("kernel") != "library"
    assert counters().launches == before + (1 if is_one_kernel else 2)
    return result


def assert_exact(result, expected):
    """Products of small whole numbers are exact in float32, so only the last rounding is left."""
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


def product_of(a, b, bias=None):
    """Rounded once, to the operands' dtype."""
    exact = a.double() @ b.double()
    return (exact if bias is None else exact + bias.double()).to(a.dtype).double()
