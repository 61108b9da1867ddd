"""Quantized results are transposed in place of their operands, beside those that are not."""

import random

import pytest
import torch

from compiler import fuse, ops

E4M3 = torch.float8_e4m3fn


def quantized(x, y, of_rows, of_columns):
    by_rows, by_columns = ((x * y * each).to(E4M3) for each in (of_rows[:, None], of_columns))
    return by_rows, ops.stride_order(by_columns, [0, 1]), ops.stride_order(by_rows, [0, 1])


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes_and_tiles(seed, device):
    rng = random.Random(seed)
    rows, columns = (rng.choice([16, 48, 144, 272] + [67, 130] * (seed % 2)) for _ in range(2))
    x, y = (torch.randn(rows, columns).to(device, torch.bfloat16) for _ in range(2))
    scales = [2.0 ** torch.randint(-3, 3, (each,), device=device) for each in (rows, columns)]
    sides = {name: rng.choice([16, 64]) for name in ("tile_in", "tile_out")}
    vectors = {name: rng.choice([1, 8]) for name in ("vector_in", "vector_out")}
    fused = fuse(quantized).with_params({0: sides | vectors})
    by_rows, by_columns = ((x.float() * y * s).to(E4M3) for s in (scales[0][:, None], scales[1]))
    results = fused(x, y, *scales)
    for found, expected in zip(results, (by_rows, by_columns, by_rows), strict=True):
        assert torch.equal(found.float(), expected.float())
    assert [each.stride(0) for each in results] == [columns, 1, 1]


def test_operands_are_read_once_for_both_layouts():
    x, scales = torch.ones(2048, 2048, dtype=torch.bfloat16), torch.ones(2048)
    (only,) = fuse(quantized).explain(x, x.clone(), scales, scales.clone()).segments
    assert "T0_tile" in (parts := only.source.split("__syncthreads();"))[-2]
    assert "T0_tile" not in parts[-1]
    assert "ft::store<8>(T9 " in parts[-2]


def test_matmuls_get_each_layout_from_the_kernel_that_quantizes(hopper):
    def gradients(x, w, other):
        q = (x * 2).to(E4M3)
        return (q @ w).to(torch.bfloat16), (q.T @ other).to(torch.bfloat16)

    x = torch.randint(-2, 3, (640, 768)).to(hopper, torch.bfloat16)
    w, other = (torch.randint(-1, 2, (576, k)).to(hopper, E4M3).T for k in (768, 640))
    segments = fuse(gradients).explain(x, w, other).segments
    assert [each.scheduler for each in segments] == ["transpose", "matmul", "matmul"]
    wanted = 2 * x.double() @ w.double(), 2 * x.double().T @ other.double()
    for found, expected in zip(fuse(gradients)(x, w, other), wanted, strict=True):
        assert torch.equal(found, expected.bfloat16())
