"""Weights of 4 and 8 bits, which stay packed up to the registers, held to PyTorch's results."""

import random

import pytest
import torch

from compiler import fuse, ops
from compiler.errors import ScheduleError
from compiler.frontend.traced import Traced
from tests.matmul_mma.running import SLICED, SQUARE, explained, favour_packed, run_mma, tile

ROWS, DEPTH, GROUP = 48, 256, 64
WAYS = {
    "square": SQUARE,
    "sliced": SLICED,
    "long": tile((16, 8, 512), (16, 8, 256), 2, swap_operands=1),
    "odd": tile((16, 48, 64), (16, 24, 64), 2),
}


def like(x):
    return ops if isinstance(x, Traced) else torch


def counting(x, count, step):
    if isinstance(x, Traced):
        return ops.iota(count, 0, step, torch.int32)
    return torch.arange(0, count * step, step, dtype=torch.int32, device=x.device)


def interleaved(low, high):
    return like(low).cat([low[..., None], high[..., None]], -1).reshape(low.shape[0], -1)


def words(w):
    return ((w[..., None] >> counting(w, 8, 4)) & 15).reshape(w.shape[0], -1)


def words_down(w):
    """GPTQ's layout, in which a word has eight of a column's elements."""
    return ((w[:, None] >> counting(w, 8, 4)[:, None]) & 15).reshape(-1, w.shape[1]).T


# Each is a dtype, whether it is stored transposed, its fields, and what unpacks it.
LAYOUTS = {
    "low_first": (torch.uint8, False, 2, lambda w: interleaved(w & 15, w >> 4)),
    "high_first": (torch.uint8, False, 2, lambda w: interleaved((w & 0xF0) >> 4, w & 0x0F)),
    "divided": (torch.uint8, False, 2, lambda w: interleaved(w % 16, w // 16)),
    "signed": (torch.int8, False, 2, lambda w: interleaved((w << 4) >> 4, w >> 4)),
    "flipped": (torch.int8, False, 2, lambda w: (interleaved(w & 15, (w >> 4) & 15) ^ 8) - 8),
    "selected": (torch.int8, False, 2, lambda w: (q := interleaved(w & 15, w >> 4)) - 16 * (q > 7)),
    "words": (torch.int32, False, 8, words),
    "words_down": (torch.int32, True, 8, words_down),
    "bytes_down": (torch.uint8, True, 2, lambda w: interleaved(w.T & 15, w.T >> 4)),
    "int8": (torch.int8, False, 1, lambda w: w),
    "uint8": (torch.uint8, False, 1, lambda w: w),
    "int8_down": (torch.int8, True, 1, lambda w: w.T),
    "int8_in_words": (
        torch.int32,
        False,
        4,
        lambda w: ((w[..., None] >> counting(w, 4, 8)) & 255).reshape(w.shape[0], -1),
    ),
}
FORMS = {
    "bare": lambda q, s, z: q.to(s.dtype),
    "symmetric": lambda q, s, z: (q.to(s.dtype) - 8) * s,
    "zero": lambda q, s, z: (q.to(s.dtype) - z) * s,
    "offset": lambda q, s, z: (q.to(s.dtype) - 8) * s + z,
    "integers": lambda q, s, z: (q.to(torch.int32) - z.to(torch.int8)).to(s.dtype) * s,
    "wrapping": lambda q, s, z: (
        (q.to(torch.uint8) - z.to(torch.int8).to(torch.uint8)).to(s.dtype) * s
    ),
    "float32": lambda q, s, z: ((q.to(torch.float32) - z) * (s.to(torch.float32) * 0.5)).to(
        s.dtype
    ),
}


def operands(layout, device, dtype, tokens=5, rows=ROWS, depth=DEPTH, group=GROUP):
    """Scales are powers of two, and all else is small whole numbers, so every sum is exact."""
    kind, is_transposed, fields, _ = LAYOUTS[layout]
    info, shape = torch.iinfo(kind), (rows, depth // fields)
    w = torch.randint(info.min, info.max + 1, shape[::-1] if is_transposed else shape).to(kind)
    x, groups = torch.randint(-2, 3, (tokens, depth)), (rows, depth // group, 1)
    scales, zeros = 2.0 ** torch.randint(-2, 1, groups), torch.randint(0, 16, groups)
    return x.to(device, dtype), w.to(device), scales.to(device, dtype), zeros.to(device, dtype)


def linear_of(layout, form):
    unpack, dequantize = LAYOUTS[layout][-1], FORMS[form]

    def weight(w, scales, zeros):
        q = unpack(w)
        return dequantize(q.reshape(*scales.shape[:2], -1), scales, zeros).reshape(q.shape)

    def expected(x, *others):
        return (x.double() @ weight(*others).double().T).to(x.dtype)

    return lambda x, *others: ops.linear(x, weight(*others)), expected


def check(layout, form, arguments, params):
    linear, expected = linear_of(layout, form)
    assert "ft::packed<" in explained(linear, *arguments, params=params).source
    result = run_mma(linear, *arguments, params=params)
    torch.testing.assert_close(result, expected(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["square", "sliced"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_stays_packed(layout, way, device):
    check(layout, "zero", operands(layout, device, torch.bfloat16), WAYS[way])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["low_first", "int8"])
@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_dequantize(form, layout, dtype, device):
    check(layout, form, operands(layout, device, dtype), WAYS["long"])


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_groups_and_tiles(seed, device):
    draw = random.Random(seed).choice
    layout, group, way = draw([*LAYOUTS]), draw([32, 96, 128, 384]), draw([*WAYS])
    sizes = draw([1, 9, 33]), draw([16, 80]), group * draw([1, 3, 4]), group
    x, *others = operands(layout, device, draw([torch.bfloat16, torch.float16]), *sizes)
    x = draw([x, x.T.contiguous().T])
    check(layout, draw(["symmetric", "zero"]), (x, *others), WAYS[way] | {"split_k": draw([1, 2])})


@pytest.mark.parametrize("form", ["symmetric", "zero", "offset", "integers"])
def test_the_usual_forms_take_pairs_of_16_bit_floats(form):
    arguments = operands("words", "cpu", torch.bfloat16)
    body = explained(linear_of("words", form)[0], *arguments).source.partition("__global__")[2]
    assert body.count("of_fields<4") == 4
    assert "field_as_float" not in body


def in_awq_order(w):
    fields = [(w[..., None] >> 4 * place) & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)]
    return like(w).cat(fields, -1).reshape(w.shape[0], -1)


# Each is a dtype, and what unpacks it to K by N.
ACROSS = {
    "words": (torch.int32, words),
    "awq": (torch.int32, in_awq_order),
    "bytes": (torch.uint8, lambda w: interleaved(w >> 4, w & 15)),
    "signed": (torch.int8, lambda w: interleaved((w << 4) >> 4, w >> 4)),
}
WAYS_ACROSS = [
    tile((64, 8, 128), (64, 8, 32), swap_operands=1),
    tile((128, 16, 64), (128, 16, 64), 2, swap_operands=1),
    tile((256, 8, 32), (64, 8, 16), swap_operands=1),
    tile((16, 128, 64), (16, 64, 64), 2),
]


def operands_across(layout, device, dtype, tokens=5, rows=128, depth=DEPTH, group=GROUP):
    """The tokens, the weights, their scales, and zero points that are packed as the weights are."""
    kind, groups = ACROSS[layout][0], -(-depth // group)
    info, width = torch.iinfo(kind), rows * 4 // torch.iinfo(kind).bits
    w, zeros = (torch.randint(info.min, info.max + 1, (n, width)) for n in (depth, groups))
    x, scales = torch.randint(-2, 3, (tokens, depth)), 2.0 ** torch.randint(-2, 1, (groups, rows))
    return x.to(device, dtype), w.to(device, kind), scales.to(device, dtype), zeros.to(device, kind)


def weight_across(layout, form, w, scales, zeros):
    unpack, (groups, rows) = ACROSS[layout][1], scales.shape
    q, z = unpack(w).reshape(groups, -1, rows), unpack(zeros).to(scales.dtype)
    return FORMS[form](q, scales[:, None], z[:, None]).reshape(-1, rows)


@pytest.mark.parametrize("seed", range(16))
def test_fields_that_follow_each_other_along_n_stay_packed(seed, device):
    draw, layout = random.Random(seed).choice, [*ACROSS][seed % 4]
    form, group = draw([*FORMS]), draw([16, 48, 128])
    sizes = draw([1, 9, 33]), draw([32, 160, 256]), group * draw([1, 3, 4]), group
    x, *others = operands_across(layout, device, draw([torch.bfloat16, torch.float16]), *sizes)
    params = WAYS_ACROSS[seed // 4] | {"split_k": draw([1, 2])}

    def linear(x, *others):
        return x @ weight_across(layout, form, *others)

    assert "ft::packed<" in explained(linear, x, *others, params=params).source
    expected = (x.double() @ weight_across(layout, form, *others).double()).to(x.dtype)
    assert torch.equal(run_mma(linear, x, *others, params=params), expected)


@pytest.mark.parametrize("params", [WAYS_ACROSS[0], WAYS_ACROSS[-1]])
def test_a_gate_fuses_with_fields_along_n(params, device):
    def gated(x, *others):
        both = x @ weight_across("awq", "integers", *others)
        return both[:, :96] * both[:, 96:]

    arguments = operands_across("awq", device, torch.bfloat16, rows=192)
    assert "ft::packed<" in explained(gated, *arguments, params=params).source
    result = run_mma(gated, *arguments, params=params)
    torch.testing.assert_close(result, gated(*arguments), rtol=2**-6, atol=0)


def test_a_warp_that_is_too_short_for_fields_along_n_is_refused():
    x, *others = operands_across("awq", "cpu", torch.float16)
    linear = fuse(lambda x, *others: x @ weight_across("awq", "zero", *others))
    with pytest.raises(ScheduleError, match="warp_m must be a multiple of 64"):
        linear.with_params({0: SLICED})(x, *others)


@pytest.mark.parametrize("layout", ["low_first", "words_down", "int8"])
def test_one_function_keeps_weights_of_several_shapes_packed(layout, device):
    linear, expected = linear_of(layout, "zero")
    fused = fuse(linear).with_params({0: SLICED})
    for sizes in ((5, 48, 256), (3, 80, 256), (7, 32, 384), (2, 64, 128), (6, 32, 384)):
        arguments = operands(layout, device, torch.bfloat16, *sizes)
        assert torch.equal(fused(*arguments), expected(*arguments))
        assert "ft::packed<" in fused.explain(*arguments).segments[0].source


def test_a_quantized_table_that_grows_is_not_planned_again(device, planned):
    linear, expected = linear_of("int8", "zero")
    fused = fuse(linear).with_params({0: SLICED})
    for rows in (400, 392, 408, 416, 424):
        arguments = operands("int8", device, torch.bfloat16, rows=rows)
        assert torch.equal(fused(*arguments), expected(*arguments))
    assert len(planned) == 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", ["high_first", "words_down", "uint8"])
def test_fields_that_index_a_table_stay_packed(layout, way, device):
    def weight(w, table, scales):
        places = LAYOUTS[layout][-1](w).to(torch.int64)
        return (table[places].reshape(ROWS, -1, GROUP) * scales).reshape(ROWS, -1)

    def linear(x, *others):
        return ops.linear(x, weight(*others))

    x, w, scales, _ = operands(layout, device, torch.bfloat16, depth=5 * GROUP)
    others = w, torch.randint(-9, 9, (256 if layout == "uint8" else 16,)).to(x), scales
    assert "ft::packed<" in explained(linear, x, *others, params=WAYS[way]).source
    expected = (x.double() @ weight(*others).double().T).to(x.dtype)
    assert torch.equal(run_mma(linear, x, *others, params=WAYS[way]), expected)


def test_only_a_real_field_must_lie_within_its_table():
    """What pads a tile is unpacked too, and here would index beyond the table."""

    def linear(x, w, table):
        return ops.linear(x, table[20 - w.to(torch.int64)])

    x, table = torch.ones(3, 96).bfloat16(), torch.arange(16).bfloat16()
    w = torch.full((40, 96), 18, dtype=torch.uint8)
    assert "ft::packed<" in explained(linear, x, w, table, params=SLICED).source
    assert run_mma(linear, x, w, table, params=SLICED).unique().tolist() == [2 * 96]
    w[39, 95] = 4
    with pytest.raises(IndexError, match="out of range"):
        run_mma(linear, x, w, table, params=SLICED)


@pytest.mark.parametrize("params", [WAYS_ACROSS[0], WAYS_ACROSS[-1]])
def test_fields_that_a_gather_puts_in_order_stay_packed(params, device):
    def weight(w, scales, order):
        fields = ((w[..., None] >> counting(w, 8, 4)) & 15)[:, :, order].reshape(-1, GROUP, 128)
        return ((fields.to(scales.dtype) - 8) * scales[:, None]).reshape(DEPTH, -1)

    x, w, scales, _ = operands_across("words", device, torch.float16)
    others = w, scales, torch.tensor([0, 4, 1, 5, 2, -2, 3, 3], device=device)

    def linear(x, *others):
        return x @ weight(*others)

    assert "ft::packed<" in explained(linear, x, *others, params=params).source
    expected = (x.double() @ weight(*others).double()).half()
    assert torch.equal(run_mma(linear, x, *others, params=params), expected)


def test_a_float32_scale_is_not_rounded(device):
    def linear(x, w, scales):
        return ops.linear(x, ((words(w) - 8) * scales).to(x.dtype))

    x, w, *_ = operands("words", device, torch.bfloat16)
    x, scales = torch.eye(DEPTH).to(x), torch.rand(ROWS, 1, device=device)
    expected = ((words(w) - 8) * scales).to(x.dtype).T
    torch.testing.assert_close(run_mma(linear, x, w, scales), expected, rtol=0, atol=0)


def test_shifts_that_are_a_tensor_and_zero_points_that_are_packed_too(device):
    def weight(w, shifts, scales, zeros):
        q = ((w[:, None] >> shifts[:, None]) & 15).reshape(-1, GROUP, ROWS)
        z = ((zeros[..., None] >> shifts) & 15).reshape(-1, 1, ROWS) + 1
        return ((q - z) * scales[:, None]).reshape(DEPTH, ROWS)

    x, w, scales, _ = operands("words_down", device, torch.float16)
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device=device)
    others = w, shifts, scales[..., 0].T.contiguous(), w[: DEPTH // GROUP, : ROWS // 8].clone()

    def linear(x, *others):
        return x @ weight(*others)

    assert "ft::packed<" in explained(linear, x, *others, params=SLICED).source
    expected = (x.double() @ weight(*others).double()).half()
    torch.testing.assert_close(run_mma(linear, x, *others, params=SLICED), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_finite_8_bit_float_is_widened_exactly(kind, dtype, device):
    w = torch.arange(256, dtype=torch.uint8).view(kind).float().nan_to_num(0, 0, 0)
    w, x = w.reshape(8, 32).to(device, kind), torch.eye(32, dtype=dtype, device=device)
    result = run_mma(lambda x, w: ops.linear(x, w.to(x.dtype)), x, w)
    torch.testing.assert_close(result, w.to(dtype).T, rtol=0, atol=0)


HALVES = {
    "along_k": lambda w: like(w).cat([w & 15, w >> 4], 1),
    "in_each_group": lambda w: (
        g := w.reshape(ROWS, -1, GROUP // 2),
        like(w).cat([g >> 4, g & 15], 2),
    )[1],
    "along_n": lambda w: (h := w.reshape(ROWS // 2, -1), like(w).cat([h >> 4, h & 15], 0))[1],
}


@pytest.mark.parametrize("form", ["symmetric", "zero", "integers"])
@pytest.mark.parametrize("halves", HALVES)
def test_fields_that_are_unpacked_into_two_halves(halves, form, device, monkeypatch):
    def weight(w, scales, zeros):
        fields = HALVES[halves](w).reshape(ROWS, -1, GROUP)
        return FORMS[form](fields, scales, zeros).reshape(ROWS, -1)

    def linear(x, bias, *others):
        return ops.linear(x, weight(*others), bias)

    favour_packed(monkeypatch)
    x, *others = operands("low_first", device, torch.bfloat16)
    x, bias = x.expand(2, *x.shape), torch.randint(-3, 3, (ROWS,)).to(x)
    segments = fuse(linear).explain(x, bias, *others).segments
    assert {"ft::packed<" in each.source for each in segments if each.scheduler == "matmul"} == {
        True
    }
    expected = x.double() @ weight(*others).double().T + bias
    assert torch.equal(fuse(linear)(x, bias, *others), expected.to(x.dtype))


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda q, near: q + near - (near + 8),
        lambda q, near: (q - 0.5) * (near / 512) - 200,
        lambda q, near: (q + 0.5 - 128) * (near / 512),
        lambda q, near: (q + near) * (near / 512) - near,
    ],
)
def test_sums_that_cancel_are_computed_in_float32(dequantize, device):
    def weight(w, near):
        return dequantize(w.to(torch.float32), near.to(torch.float32)).to(near.dtype)

    w = torch.randint(199, 204, (ROWS, 64), dtype=torch.uint8, device=device)
    x, near = (
        torch.eye(64).to(device, torch.bfloat16),
        torch.full((ROWS, 1), 512.0).to(device, torch.bfloat16),
    )
    result = run_mma(lambda x, *others: ops.linear(x, weight(*others)), x, w, near, params=SQUARE)
    assert torch.equal(result, weight(w, near).T)


def test_a_norm_and_a_gate_fuse_with_packed_weights(device):
    def block(x, w, scales, zeros):
        normed = x * like(x).rsqrt(
            (x * x).sum(-1, True) if like(x) is torch else ops.sum(x * x, -1, True)
        )
        both = (
            normed
            @ FORMS["zero"](words(w).reshape(ROWS, -1, GROUP), scales, zeros).reshape(ROWS, -1).T
        )
        return both[:, : ROWS // 2] * both[:, ROWS // 2 :]

    x, *others = operands("words", device, torch.bfloat16)
    x = torch.where(x > 0, 1.0, -1.0).to(x)  # whose norm is 16
    fused = fuse(block).with_params({0: SLICED})
    assert len(fused.explain(x, *others).segments) == 1
    torch.testing.assert_close(fused(x, *others), block(x, *others), rtol=2**-6, atol=0)
