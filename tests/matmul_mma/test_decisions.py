"""Which work becomes a prologue, and which kernels are chosen and searched."""

import pytest
import torch

from autotune.workloads import quantized
from autotune.workloads.workload import dense
from compiler import DataType, counters, fuse, ops, pipeline
from compiler.errors import ScheduleError
from compiler.frontend.fuse import trace
from compiler.heuristics.choose import by_name, by_rule, choose
from compiler.heuristics.problem import H100, HOST, Problem
from compiler.heuristics.schedulers.matmul import cutlass, library, matvec, mma
from compiler.ir.array_spec import ArraySpec
from compiler.launch.program import Routine
from tests.matmul_cutlass.running import SMALL, assert_exact, product_of
from tests.matmul_cutlass.running import dense as tensor
from tests.matmul_mma.running import A100
from tests.tensors import problems_for


def int8_linear(tokens, target=H100):
    specs = dense(tokens, 4096), dense(4096, 4096, dtype=DataType.Int8), dense(4096)
    return problems_for(quantized.per_channel, specs, target)


def schedulers(problems):
    return [by_rule(each).scheduler for each in problems]


def kernels(points):
    return {point["kernel"] for point in points}


@pytest.mark.parametrize("target", [H100, A100], ids=lambda each: each.name)
def test_weights_are_dequantized_in_the_kernel_for_few_tokens_and_once_for_many(target):
    for tokens in (1, 64):
        (only,) = int8_linear(tokens, target)
        assert choose(only, None, lambda _: True).params["kernel"] == "mma"
    assert schedulers(int8_linear(8192, target)) == ["pointwise", "expr_eval"]


def test_a_long_prologue_of_the_tokens_runs_once_while_that_of_the_weights_is_fused():
    def program(x, w, scales):
        return quantized.per_channel(ops.sin(x), w, scales)

    specs = dense(64, 4096), dense(14336, 4096, dtype=DataType.Int8), dense(14336)
    tokens, product = problems_for(program, specs)
    assert schedulers([tokens, product]) == ["pointwise", "matmul"]
    assert tokens.fusion.outputs[0].shape == (64, 4096)


def test_only_the_tuner_may_put_a_prologue_into_memory():
    (only,) = int8_linear(4)
    spaces = [each.space(only) for each in (cutlass, library, matvec, mma)]
    assert kernels(point for each in spaces for point in each.points()) == {"mma"}
    baselines = (point for each in spaces for point in each.baselines())
    assert kernels(baselines) == {"library", "cutlass", "reduction"}


def test_work_that_can_join_an_earlier_kernel_is_no_prologue():
    def block(x, up, down):
        normed = x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True))
        return ops.relu(normed @ up) @ down

    problems = problems_for(block, [dense(1024, 64), dense(64, 64), dense(64, 64)], HOST)
    assert schedulers(problems) == ["normalization", "matmul", "expr_eval"]


def test_an_operand_that_is_returned_or_set_apart_is_no_prologue():
    specs = [dense(16, 64), dense(64, 64)]
    for program in (lambda x, w: (y := x + 1, y @ w), lambda x, w: ops.segment_set(x + 1) @ w):
        assert schedulers(problems_for(program, specs, HOST)) == ["pointwise", "expr_eval"]


def test_the_host_leaves_a_large_product_to_its_library_and_says_why():
    a, b = torch.empty(1024, 512, dtype=torch.half), torch.empty(512, 520, dtype=torch.half)
    before, product, _ = fuse(lambda a, b: ops.relu((a + 1) @ b)).explain(a, b).segments
    assert "no matmul's prologue" in before.fallback
    assert "at most 2^28 multiplications" in product.refusals["matmul"]


def test_odd_rows_are_padded_for_a_large_product_and_read_in_place_for_a_small_one():
    def rule(m, target=H100):
        specs = [dense(m, 4097), dense(4096, 4097)]
        (only,) = problems_for(lambda x, w: ops.relu(ops.linear(x, w)), specs, target)
        return by_rule(only)

    assert rule(16).params["kernel"] == "mma"
    labels = [part.multiplier or "copy" for part in rule(4096).program.kernels]
    assert [label.split()[0] for label in labels] == ["copy", "copy", "CUTLASS"]
    assert rule(4096, A100).params["kernel"] == "library"


def test_untuned_a_result_with_odd_rows_is_not_left_to_cublas_whole():
    def choices(m, n, k):
        (only,) = problems_for(ops.linear, [dense(m, k), dense(n, k)])
        return (choose(only, None, lambda _, has=has: has) for has in (True, False))

    built, unbuilt = choices(2175, 833, 1792)
    assert (built.scheduler, unbuilt.params["kernel"]) == ("matmul", "mma")
    built, unbuilt = choices(1024, 32001, 4096)
    (call,) = unbuilt.program.library_calls
    assert (built.params["kernel"], call.callee) == ("cutlass", Routine.MATMUL_IN_PIECES)


def test_untuned_an_operand_that_only_padding_aligns_is_not_left_to_cublas():
    gradient = ArraySpec(DataType.BFloat16, (30522, 16384), (1, 30528))
    (only,) = problems_for(ops.matmul, [gradient, dense(16384, 768)])
    assert choose(only, None, lambda _: True).params["kernel"] == "cutlass"


@pytest.mark.parametrize("params", [SMALL | {"kernel": "cutlass"}, {"kernel": "library"}], ids=str)
def test_copies_let_other_kernels_take_prologues_and_odd_rows(params, hopper):
    def program(x, w, bias):
        return ops.relu(ops.linear(x + 1, w.T, bias * 2))

    x, w, bias = (tensor(*shape, device=hopper) for shape in [(3, 11, 133), (133, 43), (43,)])
    fused = fuse(program).with_params({0: params})
    assert len(fused.explain(x, w, bias).segments) == 1
    assert_exact(fused(x, w, bias), product_of(x + 1, w, bias * 2).relu())


def test_explain_says_why_cutlass_cannot_read_an_operand(hopper):
    a, b = tensor(8, 64, device=hopper), tensor(64, 501, device=hopper)
    (only,) = fuse(lambda a, b: ops.relu(a @ b)).explain(a, b).segments
    assert "B's rows are 1,002 bytes apart" in only.fallback


@pytest.mark.parametrize("tokens", [1, 8])
def test_a_reduction_can_multiply_a_few_rows(tokens, device):
    def program(x, w, scales, bias):
        return ops.relu(ops.linear(x, w.to(x.dtype) * scales[:, None], bias))

    x, w = tensor(tokens, 200, device=device), tensor(72, 200, dtype=torch.int8, device=device)
    scales, bias = tensor(72, device=device), tensor(72, offset=1, device=device)
    result = fuse(program).with_params({0: {"kernel": "reduction"}})(x, w, scales, bias)
    assert_exact(result, product_of(x, (w * scales[:, None]).T, bias).relu())


@pytest.mark.parametrize("params", [{0: {"grid": "flat"}}, {2: {"block": 64}}], ids=str)
def test_parameters_that_fit_no_segment_get_a_list_of_the_segments(params):
    fused = fuse(lambda a, b: ops.relu((a + 1) @ b)).with_params(params)
    with pytest.raises(ScheduleError, match=r"segment 0 \(matmul\): cast, add, matmul, relu"):
        fused(tensor(40, 25), tensor(25, 16))


def test_asking_for_the_generated_kernel_fuses_a_prologue():
    specs = dense(8192, 4096), dense(4096, 4096, dtype=DataType.Int8), dense(4096)
    fusion = trace(quantized.per_channel, specs).fusion
    apart, fused = (
        pipeline.plan(fusion, specs, H100, params, lambda _: False).choices
        for params in ({}, {0: {"kernel": "mma"}})
    )
    assert (len(apart), [each.params["kernel"] for each in fused]) == (2, ["mma"])


@pytest.mark.gpu
def test_the_generated_kernel_takes_a_large_products_prologue_if_it_is_asked_for():
    x, w = tensor(4096, 2048, device="cuda"), tensor(2048, 2048, dtype=torch.int8, device="cuda")
    fused = fuse(lambda x, w: x @ w.to(x.dtype))
    assert "large enough" in fused.explain(x, w).segments[0].fallback
    before = counters().launches
    assert_exact(fused.with_params({0: {"kernel": "mma"}})(x, w), product_of(x, w))
    assert counters().launches == before + 1


def test_a_tile_without_a_kernels_name_is_cutlass_on_hopper_and_generated_elsewhere():
    (problem,) = problems_for(lambda a, b: a @ b, [dense(256, 256), dense(256, 256)])
    manual = {"tile_m": 128, "tile_n": 128}
    found = [by_name(Problem(problem.fusion, t), "matmul", manual).params for t in (H100, A100)]
    assert [each["kernel"] for each in found] == ["cutlass", "mma"]
