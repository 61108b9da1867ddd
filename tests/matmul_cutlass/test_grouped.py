"""Grouped matmuls, held to a float64 matmul for each group."""

import itertools
import random

import numpy as np
import pytest
import torch

from compiler import FusionDefinition, counters, fuse, ops
from compiler.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from tests.matmul_cutlass.running import assert_exact, dense, matrix, tile
from tests.matmul_mma.running import SLICED, SQUARE

WAYS = {
    "wide": tile(128, 256, 64, 1, 1, "cooperative"),
    "pingpong": tile(128, 192, 64, 1, 2, "pingpong"),
    "small": tile(64, 64, 128, 1, 1, "pingpong"),
    "clustered": tile(128, 256, 64, 2, 1, "cooperative"),
    "mma": SQUARE,
    "mma_swapped": SLICED | {"split_k": 2},
}
ROWS, N, K = 330, 80, 72
SIZES = {
    "uneven": [1, 0, 130, 64, 0, 0, 135],
    "all_to_one": [0, 0, ROWS, 0],
    "rows_left_over": [70, 3],
    "none": [0, 0],
    "many": [n % 7 for n in range(70)],
}


def offsets_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0).int()


def groups(offsets):
    return [slice(*each) for each in itertools.pairwise([0, *offsets.tolist()])]


def by_rows(a, b, offsets):
    result = a.new_zeros(len(a), b.shape[-1], dtype=torch.float64)
    for own, each in zip(groups(offsets), b, strict=True):
        result[own] = a[own].double() @ each.double()
    return result


def along_k(a, b, offsets):
    return torch.stack([a[:, own].double() @ b[own].double() for own in groups(offsets)])


def run(function, *arguments, way):
    """With the given parameters for the one matmul, and no copy of its operands."""
    segments = fuse(function).explain(*arguments).segments
    (number,) = (n for n, each in enumerate(segments) if each.scheduler == "matmul")
    fused, before = fuse(function).with_params({number: WAYS[way]}), counters().launches
    result = fused(*arguments)
    assert counters().launches - before == len(segments) + ("split_k" in WAYS[way])
    return result


def grouped(a, b, offsets):
    return ops.grouped_mm(a, b, offsets)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("letter", "TN")
def test_groups_of_rows(letter, way, hopper):
    for sizes in SIZES.values():
        a, offsets = matrix(ROWS, K, device=hopper), offsets_of(sizes, hopper)
        b = dense(len(sizes), K, N, device=hopper)
        b = b if letter == "T" else b.mT.contiguous().mT
        assert_exact(run(grouped, a, b, offsets, way=way), by_rows(a, b, offsets))


@pytest.mark.parametrize("way", WAYS)
def test_groups_along_k_do_not_see_each_other(way, hopper):
    for sizes in SIZES.values():
        a, b = matrix(K, ROWS, "N", device=hopper), matrix(ROWS, N, device=hopper)
        offsets, last = offsets_of(sizes, hopper), max(sum(sizes) - 1, 0)
        a[:, last:], b[last:] = torch.nan, torch.inf
        result, expected = run(grouped, a, b, offsets, way=way), along_k(a, b, offsets)
        torch.testing.assert_close(result, expected.to(result), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
def test_tokens_are_gathered_in_the_load_and_gated_and_weighted_in_the_epilogue(way, hopper):
    def expert(x, order, w, shares, offsets):
        both = ops.grouped_mm(x[order // 3], w, offsets)
        return ops.relu(both[:, :64]) * both[:, 64:] * shares[order][:, None]

    offsets, order = offsets_of(SIZES["uneven"], hopper), torch.randperm(ROWS, device=hopper)
    x, w = matrix(ROWS // 3, K, device=hopper), dense(len(offsets), 128, K, device=hopper).mT
    shares = (2.0 ** torch.randint(-3, 1, (ROWS,))).to(x)
    both = by_rows(x[order // 3], w, offsets).bfloat16().double()
    expected = both[:, :64].relu() * both[:, 64:] * shares[order][:, None]
    assert len(fuse(expert).explain(x, order, w, shares, offsets).segments) == 2
    assert_exact(run(expert, x, order, w, shares, offsets, way=way), expected)


@pytest.mark.parametrize("way", ["wide", "pingpong", "small", "mma"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_weights_gradient_gathers_too(side, way, hopper):
    def gradient(x, rows, other, offsets):
        a, b = (other, x[rows]) if side else (x[rows], other)
        return ops.grouped_mm(a.T, b, offsets)

    offsets, rows = offsets_of(SIZES["uneven"], hopper), torch.randint(-50, 50, (ROWS,)).to(hopper)
    x, other = matrix(50, K, device=hopper), matrix(ROWS, N, device=hopper)
    a, b = (other, x[rows]) if side else (x[rows], other)
    assert_exact(run(gradient, x, rows, other, offsets, way=way), along_k(a.T, b, offsets))


@pytest.mark.parametrize("way", ["wide", "mma"])
def test_each_row_is_reduced_in_the_epilogue(way, hopper, fewest_segments):
    def dotted(a, b, offsets, other):
        return ops.sum((ops.grouped_mm(a, b, offsets) * other).to(torch.float32), 1)

    offsets = offsets_of(SIZES["rows_left_over"], hopper)
    a, b, other = matrix(ROWS, K, device=hopper), dense(2, K, N, device=hopper), torch.ones(ROWS, N)
    other = other.to(hopper)
    fused = fuse(dotted).with_params({1: WAYS[way]})
    assert len(fused.explain(a, b, offsets, other).segments) == 2
    assert_exact(fused(a, b, offsets, other), by_rows(a, b, offsets).bfloat16().double().sum(1))


@pytest.mark.parametrize("seed", range(10))
def test_random_layouts_and_sizes(seed, hopper):
    rng = random.Random(seed)
    m, n, k, count = (rng.choice([1, 3, 24, 65, 136]) for _ in range(4))
    dtype, form = rng.choice([torch.half, torch.bfloat16]), seed % 3
    ends = sorted(rng.randint(0, (m, k, n)[form]) for _ in range(count))
    a, b = (
        dense(*[count] * has_batch, *shape, dtype=dtype, device=hopper)
        for has_batch, shape in ((form == 2, (m, k)), (form == 0, (k, n)))
    )
    a, b = (rng.choice([each, each.mT.contiguous().mT]) for each in (a, b))
    offsets = torch.tensor(ends, device=hopper)
    expected = (
        by_rows(b.T, a.mT, offsets).T if form == 2 else (by_rows, along_k)[form](a, b, offsets)
    )
    for way in ("small", "mma"):
        result = fuse(grouped).with_params({1: WAYS[way]})(a, b, offsets)
        assert result.is_contiguous()
        assert_exact(result, expected)


@pytest.mark.parametrize("way", ["small", "mma"])
def test_rows_that_vary(way, hopper):
    fused, b = fuse(grouped).with_params({1: WAYS[way]}), dense(3, K, N, device=hopper)
    for rows in (200, 211, 231, 203, 217):
        a, offsets = matrix(rows, K, device=hopper), offsets_of([50, 0, rows - 50], hopper)
        assert_exact(fused(a, b, offsets), by_rows(a, b, offsets))


@pytest.mark.parametrize("way", ["small", "mma"])
@pytest.mark.parametrize("is_along_k", [False, True])
def test_8_bit_floats_with_scales(is_along_k, way, hopper):
    if is_along_k and way == "small":
        pytest.skip("only the generated kernel takes 8-bit floats in groups along K")
    offsets, kind = offsets_of([16, 0, 80], hopper), torch.float8_e4m3fn
    a = torch.randint(-2, 3, (96, 96)).to(hopper, kind)
    b = torch.randint(-2, 3, (*[3] * (not is_along_k), N, 96)).to(hopper, kind).mT
    of_a, of_b = (2.0 ** torch.randint(-2, 2, (3, n), device=hopper) for n in (96, N))
    if is_along_k:
        expected = along_k(a, b, offsets) * of_a[..., None] * of_b[:, None]
    else:
        expected = by_rows(a, b.double() * of_b[:, None], offsets) * (of_a := of_a[0])[:, None]
    result = run(lambda *given: ops.grouped_mm(*given)[0], a, b, offsets, of_a, of_b, way=way)
    assert_exact(result, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_floats_go_to_the_library_and_say_so(dtype):
    a, b, offsets = matrix(ROWS, K).double(), dense(2, K, N).double(), offsets_of([70, 3], "cpu")
    arguments = a.numpy().astype(dtype), b.numpy().astype(dtype), offsets.numpy()
    assert "after waiting for the offsets" in str(fuse(grouped).explain(*arguments))
    assert_exact(torch.from_numpy(fuse(grouped)(*arguments)), by_rows(a, b, offsets))


def test_a_definition(device):
    a, b = matrix(ROWS, K, device=device), dense(7, K, N, device=device)
    arguments = [a, b, offsets_of(SIZES["uneven"], device)]
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.grouped_mm(*map(fd.from_pytorch, arguments)))
    assert_exact(fd.execute(arguments)[0], by_rows(*arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("ends", [[5, 4, 9], [-1, 4, 9], [5, 9, ROWS + 1], [5, 9, 2**32 + 9]])
def test_offsets_that_decrease_or_pass_the_end_are_an_error(ends, dtype):
    a, b = matrix(ROWS, K, dtype=dtype), dense(3, K, N, dtype=dtype)
    with pytest.raises(OutOfRangeError, match="offsets decrease, or lie outside"):
        fuse(grouped)(a, b, torch.tensor(ends))


def test_a_token_out_of_range_is_an_error():
    x, b, offsets = matrix(5, K), dense(1, K, N), torch.tensor([3])
    with pytest.raises(OutOfRangeError, match="an axis of size 5"):
        fuse(lambda x, rows, *rest: grouped(x[rows], *rest))(x, torch.tensor([0, 5, 1]), b, offsets)


def test_bad_operands_are_refused():
    a, b, offsets = matrix(ROWS, K), dense(3, K, N), torch.tensor([1, 2, 3])
    with pytest.raises(ShapeError, match="one offset for each of its 3 matrices"):
        fuse(grouped)(a, b, offsets[:2])
    with pytest.raises(ShapeError, match="use matmul for two batches"):
        fuse(grouped)(b.mT, b, offsets)
    with pytest.raises(ArgumentTypeError, match="both scales"):
        fuse(lambda *given: ops.grouped_mm(*given))(a, b, offsets, offsets.float())
