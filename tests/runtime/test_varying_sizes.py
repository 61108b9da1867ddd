"""Sizes that change between calls become symbols, and one plan then serves them."""

import math

import numpy as np
import pytest
import torch

from compiler import DataType, FusionDefinition, counters, fuse, ops
from compiler.errors import ShapeError
from compiler.heuristics.schedulers.matmul import support
from compiler.runtime import variants
from compiler.runtime.build import planning


@pytest.fixture
def in_background(monkeypatch):
    """Allows other processes to plan, and gives a function that waits for them."""
    monkeypatch.setenv("FUSETUNE_BACKGROUND_BUILDS", "1")
    results, start = [], planning.BackgroundPlanner.start
    monkeypatch.setattr(
        planning.BackgroundPlanner, "start", lambda *a: results.append(start(*a)) or results[-1]
    )
    return lambda: [each.result(timeout=120) for each in results]


def whole(*shape, device="cpu", dtype=torch.float32):
    seeded = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=seeded).to(device, dtype)


def test_the_first_sizes_get_their_own_plan_and_one_more_serves_a_bucket(device, planned):
    centred = fuse(lambda x: x - ops.sum(x, 1, keepdim=True) / x.shape[1])
    for rows, length in [(5, 10), (5, 101), (5, 97), (5, 128), (5, 10), (5, 120)]:
        x = whole(rows, length, device=device)
        torch.testing.assert_close(centred(x), x - x.mean(1, keepdim=True))
    assert [dict(each.guards.examples) for each in planned] == [{}, {"s0": 101}]
    assert centred.explain(whole(5, 10, device=device)).symbols == {}
    assert centred.explain(whole(5, 99, device=device)).symbols == {"s0": 99}


def test_a_length_costs_a_few_kernels_whatever_its_alignment(device, empty_home):
    softmax, before = fuse(lambda x: ops.softmax(x, 1)), counters().compiles
    for length in range(700, 1025, 3):
        x = whole(100, length, device=device)
        torch.testing.assert_close(softmax(x), x.softmax(1))
    assert counters().compiles - before <= 5  # the first, and two buckets with or without alignment


def test_sizes_that_were_equal_by_chance_come_apart(device, planned):
    outer = fuse(lambda a, b: a[:, None] * b)
    for m, n in [(3, 3), (20, 20), (21, 21), (21, 22), (22, 22), (23, 21)]:
        a, b = whole(m, device=device), whole(n, device=device)
        torch.testing.assert_close(outer(a, b), a[:, None] * b)
    assert [len(each.guards.examples) for each in planned] == [0, 1, 2]


def test_an_axis_that_comes_to_one_broadcasts_and_a_mismatch_gives_its_sizes(device):
    add = fuse(lambda a, b: a[1:] + b)
    for m, n in [(5, 4), (8, 7), (2, 7), (7, 6), (7, 1), (1, 1)]:
        a, b = whole(m, device=device), whole(n, device=device)
        torch.testing.assert_close(add(a, b), a[1:] + b)
    with pytest.raises(ShapeError, match=r"sizes \(7,\) and \(9,\)"):
        add(whole(8, device=device), whole(9, device=device))


def test_a_definitions_axes_and_scalar_sizes_are_symbols(device, planned):
    with FusionDefinition() as fd:
        x, width = fd.define_tensor([-1, 4]), fd.define_scalar(dtype=DataType.Int)
        rows = fd.ops.add(fd.ops.mul(fd.ops.size(x, 0), 2), width)
        padded = fd.ops.pad(fd.ops.reshape(x, [-1, 2]), [0, 0, 0, width])
        fd.add_output(fd.ops.add(padded, fd.ops.full([rows, 2], 1.0, DataType.Float)))
    for length, extra in [(9, 5), (25, 17), (27, 19), (32, 24), (26, 18)]:
        given = whole(length, 4, device=device)
        expected = torch.nn.functional.pad(given.reshape(-1, 2), [0, 0, 0, extra]) + 1
        torch.testing.assert_close(fd.execute([given, extra])[0], expected)
    assert len(planned) == 2


USES = {
    "arithmetic": (lambda x, n: x[: n // 2] * (2 * n - 1) + n % 3 + abs(-n) ** 2, 1),
    "floats": (lambda x, n: x * n**-0.5 + 1 / n - (n * 0.25 + 1) / 2, 1),
    "a branch": (lambda x, n: x + 1 if n > 26 else x - 1, 2),
    "an equality": (lambda x, n: x + 1 if n == 27 else x - 1, 3),
    "its type": (lambda x, n: x + isinstance(n, int) + isinstance(n / 2, float), 1),
    "a loop": (lambda x, n: x + sum(range(n)), 4),
    "math": (lambda x, n: x * math.sqrt(n) + float(np.log(n)) + math.ceil(n / 4), 4),
    "a key": (lambda x, n: x + {25: 1.0, 27: 2.0}.get(n, 3.0) + len(f"{n:3}") + n.bit_count(), 4),
}


@pytest.mark.parametrize("use", USES)
def test_a_size_stays_symbolic_in_arithmetic_and_any_other_use_is_guarded(use, planned):
    function, plans = USES[use]
    fused = fuse(lambda x: function(x, x.shape[0]))
    for n in (3, 25, 26, 27, 29, 26, 25):
        x = whole(n)
        torch.testing.assert_close(fused(x), function(x, n))
    assert len(planned) == 1 + plans


def test_an_update_in_place_and_overlapping_arguments_follow_the_sizes(device):
    @fuse
    def shift(a, b):
        a += b

    for n in (4, 20, 23, 21):
        memory = whole(2 * n, device=device)
        for start in (n, 1):
            expected = memory[:n] + memory[start : start + n]
            shift(memory[:n], memory[start : start + n])
            torch.testing.assert_close(memory[:n], expected)


def test_an_offset_past_32_bits_gets_another_variant(planned):
    memory = np.zeros(2**31 + 2**20, np.int8)  # of which only the pages below are touched
    double = fuse(lambda x: x * 2)
    for stride in (100, 2**29 + 1, 2**30 - 99, 2**30 + 3):
        rows = np.lib.stride_tricks.as_strided(memory, (3, 5), (stride, 1))
        rows[:] = np.arange(15).reshape(3, 5)
        np.testing.assert_array_equal(double(rows), 2 * np.arange(15).reshape(3, 5))
    wide = ["index_t = long long" in each.program.kernels[0].source for each in planned]
    assert wide == [False, False, True]


@pytest.mark.parametrize("params", [{}, {"split_k": 2}, {"raster": "along_m", "swizzle": 2}])
def test_one_cutlass_kernel_serves_matmuls_whose_sizes_all_vary(hopper, params, planned):
    tile = {"kernel": "cutlass", "tile_m": 128, "tile_n": 128, "schedule": "cooperative"}
    linear = fuse(lambda x, w, bias: ops.relu(x @ w.mT + bias)).with_params({0: tile | params})
    sizes = [(2, 8, 8, 128), (5, 390, 400, 392), (6, 385, 512, 512), (5, 512, 392, 448)]
    for batch, m, n, k in sizes:
        shapes = (batch, m, k), (batch, n, k), (n,)
        x, w, bias = (whole(*each, device=hopper, dtype=torch.float16) for each in shapes)
        expected = (x.float() @ w.float().mT + bias).relu().half()
        torch.testing.assert_close(linear(x, w, bias), expected, rtol=0, atol=0)
    assert len(planned) == 2


def test_a_new_bucket_borrows_a_variant_until_its_own_arrives(device, planned, in_background):
    total, built = fuse(lambda x: ops.sum(x, 0)), []
    for length in (10, 5001, *[50] * variants.CALLS_TO_ORDER, 51):
        x = whole(length, 40, device=device)
        torch.testing.assert_close(total(x), x.sum(0))
    assert len(planned) == 2
    assert all(in_background())
    assert len(in_background()) == 1

    add, before = variants.Variants._add, counters().compiles
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variants.Variants, "_add", lambda *a: built.append(a[1].scope) or add(*a))
        for length in (53, 60):
            x = whole(length, 40, device=device)
            torch.testing.assert_close(total(x), x.sum(0))
    assert [each.example for each in built] == [{"s0": 50}]
    assert (len(planned), counters().compiles) == (2, before)


def test_a_bucket_gets_a_variant_only_for_many_calls_or_for_large_ones(in_background):
    negated = fuse(lambda x: -x)
    for length in (10, 501, *[50] * (variants.CALLS_TO_ORDER - 1), 1001, 1002):
        torch.testing.assert_close(negated(x := whole(length)), -x)
    assert in_background() == []
    torch.testing.assert_close(negated(x := whole(20_001)), -x)
    assert len(in_background()) == 1


def test_a_row_beyond_every_capacity_finds_a_variant_in_reserve(device, planned, in_background):
    softmax = fuse(lambda x: ops.softmax(x, 1))
    for length in (10, 101, 901):
        x = whole(7, length, device=device)
        torch.testing.assert_close(softmax(x), x.softmax(1))
        assert all(in_background())
    assert len(planned) == 2


def test_deterministic_algorithms_wait_for_each_buckets_own_variant(planned, in_background):
    total = fuse(lambda x: ops.sum(x, 0))
    torch.use_deterministic_algorithms(True)
    try:
        for length in (10, 5001, 50, 51):
            torch.testing.assert_close(total(x := whole(length, 40)), x.sum(0))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (len(planned), in_background()) == (3, [])


def test_a_call_plans_for_itself_if_the_other_process_failed(planned, in_background, monkeypatch):
    monkeypatch.setattr(planning, "module_command", lambda _: ["false"])
    negated = fuse(lambda x: -x)
    for length in (10, 5001, *[50] * variants.CALLS_TO_ORDER, 51):
        torch.testing.assert_close(negated(x := whole(length)), -x)
        assert not any(in_background())
    assert [dict(each.guards.examples) for each in planned[1:]] == [{"s0": 5001}, {"s0": 51}]


def test_a_row_that_shrinks_as_its_symbol_grows_has_room_throughout_the_bucket(planned):
    softmax, x = fuse(lambda x, start: ops.softmax(x[:, start:], 1)), whole(3, 4000)
    for start in range(3072, 2048, -200):
        torch.testing.assert_close(softmax(x, start), x[:, start:].softmax(1))
    assert len(planned) == 1


def test_a_call_within_a_kernels_limit_runs_though_most_of_its_bucket_is_beyond(monkeypatch):
    monkeypatch.setenv("FUSETUNE_BACKGROUND_BUILDS", "0")
    monkeypatch.setattr(support, "MOST_ON_HOST", 131 * 16 * 16)
    fused, w = fuse(lambda x, w: ops.relu(x @ w)), torch.randint(-2, 3, (16, 16)).bfloat16()
    for rows in (11, 129, 131, 132, 130, 191):
        x = torch.randint(-2, 3, (rows, 16)).bfloat16()
        torch.testing.assert_close(fused(x, w), (x @ w).relu(), rtol=0, atol=0)
