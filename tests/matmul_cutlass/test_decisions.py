"""What is fused into a product on an H100, and which tiles are chosen and searched."""

import pytest

from autotune.workloads.workload import dense
from compiler import DataType, fuse, ops
from compiler.frontend.fuse import trace
from compiler.heuristics.choose import by_rule, choose, schedule
from compiler.heuristics.problem import H100, Problem, Target
from compiler.heuristics.registry import candidates
from compiler.heuristics.schedulers.matmul import cutlass
from compiler.ir.tf32 import Tf32
from tests import tensors
from tests.matmul_cutlass.running import assert_exact, product_of, run_fused
from tests.matmul_cutlass.running import dense as tensor

X, W, BIAS = dense(2048, 1024), dense(1024, 1024), dense(1024)


def segments_of(function, *specs, target=H100, allows_tf32=Tf32.NOWHERE):
    return tensors.segments_of(trace(function, specs).fusion, specs, target, allows_tf32)


def decisions(function, *specs, target=H100, allows_tf32=Tf32.NOWHERE):
    segments = segments_of(function, *specs, target=target, allows_tf32=allows_tf32)
    return [by_rule(Problem(each.fusion, target)) for each in segments]


def schedulers(function, *specs, **options):
    return [choice.scheduler for choice in decisions(function, *specs, **options)]


def linear_gelu(x, w):
    return ops.gelu(ops.linear(x, w))


def test_a_lone_product_goes_to_the_library_and_one_with_an_epilogue_to_cutlass():
    assert schedulers(lambda x, w, bias: ops.linear(x, w, bias), X, W, BIAS) == ["expr_eval"]
    assert schedulers(linear_gelu, X, W) == ["matmul"]


def test_a_lone_product_that_is_predicted_to_gain_runs_another_kernel_until_its_build():
    (only,) = segments_of(lambda x, w: ops.linear(x, w), dense(96, 6000), dense(80, 6000))
    problem = Problem(only.fusion, H100)
    ready, waiting = (choose(problem, None, lambda _, built=built: built) for built in (1, 0))
    assert (ready.origin, ready.scheduler, ready.params["split_k"] > 1) == (
        "learned",
        "matmul",
        True,
    )
    assert not waiting.program.mainloops
    assert [waiting.awaits] == ready.program.mainloops


def test_a_transformers_feed_forward_block_is_a_norm_and_its_products():
    def block(x, gate, up, down):
        normed = x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True))
        return x + ops.linear(ops.silu(ops.linear(normed, gate)) * ops.linear(normed, up), down)

    assert schedulers(block, X, W, W, W) == ["normalization", "matmul", "matmul"]


def test_a_residual_that_is_kept_is_fused_and_the_norm_after_it_is_not():
    def program(x, w):
        hidden = x + x @ w
        return hidden, ops.softmax(hidden.to(DataType.Float), 1)

    assert schedulers(program, X, W) == ["matmul", "normalization"]


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda c: c + c.T, "add takes two different elements of the matmul"),
        (lambda c: c[:512] * c[512:], "slice goes along the matmul's rows"),
        (lambda c: c[:, :, None] * ops.iota(3), "mul does not make one element of each"),
    ],
)
def test_what_is_no_epilogue_says_why(after, reason):
    product, rest = segments_of(lambda w: after(w @ w), W)
    assert [op.name for op in product.fusion.operations()] == ["matmul"]
    assert reason in rest.fallback


def test_a_gpu_before_sm_80_keeps_the_library_and_a_kernel():
    volta = Target("V100", "sm_70", has_mma=False)
    assert schedulers(linear_gelu, X, W, target=volta) == ["expr_eval", "pointwise"]


def test_float32_needs_leave_and_is_tuned_apart():
    x, w = dense(2048, 1024, dtype=DataType.Float), dense(1024, 1024, dtype=DataType.Float)
    assert schedulers(linear_gelu, x, w) == ["expr_eval", "pointwise"]
    (choice,) = decisions(linear_gelu, x, w, allows_tf32=Tf32.MATMULS)
    assert "float, cutlass::layout::RowMajor, 4" in choice.program.kernels[0].source

    exact, approximate = (
        Problem(segments_of(lambda x, w: x @ w, x, w, allows_tf32=leave)[0].fusion, H100)
        for leave in (Tf32.CONVOLUTIONS, Tf32.MATMULS)
    )
    assert exact.key != approximate.key
    assert "TF32 needs TN" in cutlass.why_declined(approximate)


def rule_for(m, n, k):
    return decisions(linear_gelu, dense(m, k), dense(n, k))[0].params


def test_few_rows_swap_the_operands_and_a_long_k_is_split():
    few, long, large = (
        rule_for(8, 14336, 4096),
        rule_for(128, 128, 65536),
        rule_for(8192, 4096, 4096),
    )
    assert (few["swap_operands"], few["split_k"]) == (1, 1)
    assert few["tile_n"] <= 32
    assert long["split_k"] >= 16
    assert (large["swap_operands"], large["split_k"]) == (0, 1)
    assert large["tile_m"] * large["tile_n"] >= 128 * 192


def test_a_tile_is_chosen_to_fill_the_last_wave():
    params = rule_for(3072, 768, 8192)  # 128x256 would keep 72 of the 132 multiprocessors busy
    tiles = -(-3072 // params["tile_m"]) * -(-768 // params["tile_n"]) * params["split_k"]
    assert 0.9 < tiles / 132 <= 1


def test_the_search_has_the_library_and_needs_few_mainloops():
    problem = Problem(segments_of(linear_gelu, X, W)[0].fusion, H100)
    points = candidates(problem)
    assert [point.kernel for point in points].count("library") == 1
    needed = {loop for point in points for loop in schedule(problem, point).mainloops}
    assert 2 <= len(needed) <= 6


def test_a_missing_mainloop_gives_way_to_the_next_that_is_built():
    problem = Problem(segments_of(linear_gelu, X, W)[0].fusion, H100)
    (best,) = choose(problem, None, lambda _: True).program.mainloops
    second = choose(problem, None, lambda mainloop: mainloop != best)
    assert (second.params["kernel"], second.awaits) == ("cutlass", best)
    assert best not in second.program.mainloops


@pytest.mark.parametrize("device", ["cpu"])
def test_a_call_does_not_wait_for_a_mainloop(hopper, empty_home):
    a, b = tensor(40, 64), tensor(64, 48)
    fused = fuse(lambda a, b: ops.relu(a @ b))
    (only,) = fused.explain(a, b).segments
    assert (only.scheduler, only.params["kernel"]) == ("matmul", "mma")
    assert "is not built" in only.fallback
    assert "FUSETUNE_BACKGROUND_BUILDS turns background builds off" in only.fallback
    assert_exact(fused(a, b), product_of(a, b).relu())
    assert not list(empty_home.rglob("*.ptx"))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_vector_operand_takes_an_epilogue_and_alone_goes_to_the_library(hopper):
    x, w = tensor(64), tensor(48, 64)
    (alone,) = fuse(ops.linear).explain(x, w).segments
    assert "a vector" in alone.refusals["matmul"]
    result = run_fused(lambda x, w: ops.relu(ops.linear(x, w)), x, w)
    assert_exact(result, product_of(x, w.T).relu())
