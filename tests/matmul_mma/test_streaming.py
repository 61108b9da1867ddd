"""A matmul of few rows starts on its weights while the last kernel runs, where that is safe."""

import pytest
import torch

from autotune.workloads.workload import dense as spec
from compiler import fuse, ops, pipeline
from compiler.frontend.fuse import trace
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import H100
from compiler.launch.program import Extern, Launch, Program
from compiler.launch.settled import with_early_loads
from tests.matmul_cutlass.running import assert_exact, dense, product_of
from tests.matmul_mma.running import A100, SLICED, TILES
from tests.tensors import problems_for


def layer(x, w):
    return ops.relu(ops.linear(x, w))


def two_layers(x, first, second):
    return layer(layer(x, first), second)


def program_of(function, *specs, target=H100):
    return pipeline.plan(trace(function, specs).fusion, specs, target, {}, lambda _: True).program


def early_loads(program):
    """For each kernel that could load its weights before it waits, whether it does."""
    return [bool(each.integers[-1]) for each in program.kernels if each.early_inputs]


SQUARES = spec(2, 2048), spec(2048, 2048), spec(2048, 2048)


def test_only_the_first_kernel_waits_before_it_loads_its_weights():
    assert early_loads(program_of(two_layers, *SQUARES)) == [False, True]


def test_a_gpu_without_dependent_launch_loads_nothing_early():
    assert early_loads(program_of(two_layers, *SQUARES, target=A100)) == []


def test_weights_that_the_program_computes_are_not_loaded_early():
    def program(x, first, second):
        return layer(layer(x, first), ops.segment_set(second * 2))

    assert early_loads(program_of(program, *SQUARES))[-1] is False


def test_weights_that_the_program_updates_are_not_loaded_early():
    def program(x, first, second):
        result = two_layers(x, first, second)
        second *= 2
        return result

    assert early_loads(program_of(program, *SQUARES))[-1] is False


def test_weights_are_not_loaded_early_after_a_call_that_may_write_them():
    plan = pipeline.plan(trace(two_layers, SQUARES).fusion, SQUARES, H100, {}, lambda _: True)
    *before, last = plan.assembled.steps
    assert isinstance(last, Launch)
    steps = (*before, Extern(print, ()), last)
    assert early_loads(with_early_loads(Program(plan.assembled.inputs, steps, ()))) == [False] * 2


@pytest.mark.parametrize("params", TILES, ids=str)
def test_weights_that_are_loaded_early_give_the_same_result(params, device):
    x, w = dense(3, 300 * 8, device=device), dense(136, 300 * 8, device=device)
    fused = fuse(lambda x, w: layer(ops.segment_set(-x), w)).with_params({1: params})
    assert_exact(fused(x, w), product_of(-x, w.T).relu())


def test_weights_that_the_last_call_wrote_are_seen(device):
    @fuse
    def negate(w):
        w *= -1

    size = 2048 if device == "cuda" else 128
    fused = fuse(lambda x, w: layer(ops.segment_set(-x), w)).with_params({1: SLICED})
    x, w, results = dense(1, size, device=device), dense(size, size, device=device), []
    expected = [product_of(sign * x, w.T).relu() for sign in (1, -1)]
    for _ in range(50):
        negate(w)
        results.append(fused(x, w))
    assert_exact(torch.stack(results), torch.stack(expected * 25))


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("columns", [896, 2048, 3072, 5120, 8192, 11008, 16384, 22016, 28672])
def test_the_rule_gives_most_multiprocessors_one_block_each(rows, columns):
    (problem,) = problems_for(layer, [spec(rows, 4096), spec(columns, 4096)])
    (kernel,) = choose(problem, None, lambda _: True).program.kernels
    assert 84 <= kernel.grid[0] * kernel.grid[1] <= H100.multiprocessors
    is_short = columns * 4096 * 2 <= 2**16 * kernel.grid[0] * kernel.grid[1]
    assert is_short or 2 * kernel.shared_bytes > H100.shared_bytes
