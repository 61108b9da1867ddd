"""The generated kernels' values, for each kind of tile, width and mask."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import DataType, fuse, ops
from tests.attention.references import assert_near, in_attention_kernels, operands, sdpa, wide


def causal(q, k, v):
    return ops.attention(q, k, v, is_causal=True)


def masked(q, k, v, mask):
    return ops.attention(q, k, v, mask)


def trained(grad, q, k, v):
    output, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, is_causal=True)
    return output, *ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, 0.0, True, seed, offset, None)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(20, torch.float16), (72, torch.bfloat16), (256, torch.bfloat16), (36, torch.float32)],
)
def test_both_passes_take_any_width(width, dtype, device):
    q, k, v = operands(device, 70, 45, width, heads=2, groups=1, dtype=dtype)
    grad, exact = torch.randn_like(q), [each.requires_grad_() for each in wide((q, k, v))]
    expected = sdpa(*exact, is_causal=True)
    found = in_attention_kernels(trained, grad, q, k, v, count=2)
    for own, other in zip(
        found, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True
    ):
        assert_near(own, other)
    assert all(map(torch.equal, found, fuse(trained)(grad, q, k, v)))


@pytest.mark.parametrize("tile", [(16, 32, 1), (64, 64, 3), (128, 128, 1), (32, 32, 8)])
def test_any_tile_and_split_gives_the_result(tile, device):
    params = dict(zip(("tile_m", "tile_n", "split_keys"), tile, strict=True))
    qkv = operands(device, 150, 140)
    assert_near(in_attention_kernels(causal, *qkv, params=params), sdpa(*qkv, is_causal=True))


def test_decoding_reads_only_the_live_part_of_the_cache(device):
    def decode(q, k, v, position):
        return ops.attention(q, k, v, (ops.iota(k.shape[2]) <= position)[None])

    q, k, v = operands(device, 1, 1024, heads=8, groups=2)
    for position in (0, 100, 700):
        live = [each[:, :, : position + 1] for each in (k, v)]
        cache = [each.clone() for each in (k, v)]
        for each in cache:  # which any tile that was loaded would carry into the result
            each[:, :, (position // 128 + 1) * 128 :] = math.nan
        found = in_attention_kernels(decode, q, *cache, torch.tensor(position, device=device))
        assert_near(found, sdpa(q, *live))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_wholly_masked_row_gives_what_eager_does(dtype, device):
    def by_hand(q, k, v, mask):
        return ops.softmax((q @ k.mT * 0.2 + mask).to(v.dtype), -1) @ v

    q, k, v = operands(device, dtype=dtype)
    mask = torch.zeros(70, 90, dtype=dtype, device=device)
    mask[:, 40:] = mask[3] = torch.finfo(dtype).min
    mask[5] = -math.inf
    found = in_attention_kernels(by_hand, q, k, v, mask)
    assert_near(found[:, :, 3], v.double().mean(2))
    assert found[:, :, 5].isnan().all()
    assert_near(found[:, :, 6:], sdpa(q[:, :, 6:], k[:, :, :40], v[:, :, :40], scale=0.2), slack=2)
    assert not in_attention_kernels(masked, q, k, v, mask)[:, :, 5].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_score_that_is_no_number_spoils_only_its_row(value, device):
    bias = torch.zeros(70, 90, dtype=torch.bfloat16, device=device)
    bias[7, 80] = value
    found = in_attention_kernels(masked, *operands(device), bias)
    assert torch.equal(found.isnan(), (torch.arange(70) == 7)[:, None].expand_as(found).to(device))


@settings(max_examples=12)
@given(st.integers(0, 2**16), st.integers(-100, 100), st.integers(1, 200), st.integers(1, 150))
def test_no_tile_with_a_live_score_is_skipped(seed, shift, window, prefix):
    """Each kind of bound is here: on positions, on a row's and a column's value, and by a table."""

    def seen(i, j, documents, table, shift, window, prefix):
        is_near = (abs(i - j + shift) < window) | (j < prefix)
        return is_near & (documents[:, None] == documents) & table

    def function(q, k, v, *rest):
        places = ops.iota(q.shape[2], dtype=DataType.Int)
        return ops.attention(q, k, v, seen(places[:, None], places, *rest))

    qkv, places = operands("cpu", 200, 200, 8, heads=1, groups=1), torch.arange(200)
    torch.manual_seed(seed)
    table = (torch.rand(4, 4) < 0.7).repeat_interleave(50, 0).repeat_interleave(50, 1)
    rest = (torch.rand(200) < 0.01).cumsum(0), table, *map(torch.tensor, (shift, window, prefix))
    found = fuse(function)(*qkv, *rest)
    assert_near(found, sdpa(*qkv, seen(places[:, None], places, *rest)))


def test_lengths_that_vary_share_a_plan(device):
    fused = fuse(masked)
    for length in (19, 40, 75, 131, 257):
        qkv = operands(device, length, length + 3)
        lengths = torch.tensor([length, 7], device=device).view(2, 1, 1, 1)
        padding = torch.arange(length + 3, device=device) < lengths
        assert_near(fused(*qkv, padding), sdpa(*qkv, padding))


def test_dropout_keeps_its_share_and_the_same_weights_in_both_passes(device):
    def dropped(grad, q, k, v):
        output, logsumexp, *stream = ops.sdpfa_fwd(q, k, v, dropout_p=0.25)
        return output, ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, 0.25, False, *stream, None)

    q, k, _ = operands(device, 96, 64, 64, dtype=torch.float32)
    v, grad = torch.eye(64, device=device).expand_as(k).contiguous(), torch.randn_like(q)
    weights, found = in_attention_kernels(dropped, grad, q, k, v, count=2)
    kept, exact = weights != 0, [each.requires_grad_() for each in wide((q, k, v))]
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.015)
    assert kept.flatten(0, 2).unique(dim=0).shape[0] == 4 * 96
    expected = ((exact[0] @ exact[1].mT / 8).softmax(-1) * kept / 0.75) @ exact[2]
    assert_near(weights, expected)
    for own, other in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_near(own, other)
    assert not torch.equal(fuse(dropped)(grad, q, k, v)[0], weights)
