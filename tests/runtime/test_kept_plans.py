import numpy as np
import pytest
import torch

from compiler import FusionDefinition, FusionError, fuse, ops
from compiler.heuristics import tuned
from compiler.heuristics.problem import HOST, Problem
from compiler.heuristics.schedulers import pointwise


def scaled_softmax(x, scale):
    return ops.softmax(x * scale, 1)


def assert_right(fused, x, scale):
    torch.testing.assert_close(fused(x, scale), (x * scale).softmax(1))


def test_a_function_is_planned_once_for_any_value_of_its_numbers(device, warm_start):
    for scale in (2.0, 3.0):
        assert_right(fuse(scaled_softmax), torch.randn(5, 12, device=device), scale)
    assert len(warm_start) == 1


def test_other_sizes_strides_and_constants_are_planned_anew(warm_start):
    x = torch.randn(12, 12)
    for each in (x, x[:5], x.t(), x.double()):
        assert_right(fuse(scaled_softmax), each, 2.0)
    for power in (2, 3):
        torch.testing.assert_close(fuse(lambda x, n=power: x**n)(x), x**power)
    assert len(warm_start) == 6


def test_each_buckets_variant_is_kept(device, warm_start):
    for lengths in ([10, 101, 1001], [10, 999, 103]):
        fused = fuse(scaled_softmax)
        for length in lengths:
            assert_right(fused, torch.randn(5, length, device=device), 2.0)
    assert len(warm_start) == 3


def test_a_call_borrows_a_kept_variant_and_does_not_plan_its_own(warm_start, monkeypatch):
    monkeypatch.setenv("FUSETUNE_BACKGROUND_BUILDS", "1")
    for lengths in ([10, 5001], [10, 51]):
        negated = fuse(lambda x: -x)
        for length in lengths:
            torch.testing.assert_close(negated(x := torch.randn(length)), -x)
    assert len(warm_start) == 2


def test_deterministic_algorithms_take_only_the_variant_that_they_would_plan(warm_start):
    def run(length):
        total = fuse(lambda x: ops.sum(x, 0))
        for x in (torch.ones(10), torch.ones(length)):
            assert total(x) == len(x)

    run(101)
    torch.use_deterministic_algorithms(True)
    try:
        run(101), run(103)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [dict(each.guards.examples) for each in warm_start] == [{}, {"s0": 101}, {"s0": 103}]


def test_a_definition_is_kept_and_another_one_still_checks_its_sizes(warm_start):
    def negation(shape):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.define_tensor(shape)))
        return fd

    x = np.arange(6, dtype=np.float32)
    for _ in range(2):
        np.testing.assert_array_equal(negation([-1]).execute([x])[0], -x)
    assert len(warm_start) == 1
    with pytest.raises(FusionError):
        negation([4]).execute([x])


def test_parameters_that_are_tuned_or_set_by_hand_are_in_the_key(warm_start):
    def negated(x):
        return -x

    x = torch.randn(4096)
    fuse(negated)(x)
    (segment,), (choice,) = warm_start[0].segments, warm_start[0].choices
    winner = tuned.Tuned(choice.scheduler, pointwise.VERSION, {**choice.params, "unroll": 2})
    tuned.save(Problem(segment.fusion, HOST), winner)
    for each in (fuse(negated), fuse(negated), fuse(negated).with_params({0: {"unroll": 4}})):
        torch.testing.assert_close(each(x), -x)
    assert [each.choices[0].origin for each in warm_start] == ["rule", "tuned", "manual"]


def test_a_kept_plan_calls_the_library_and_computes_scalars(device, warm_start):
    def program(x, step):
        return ops.cumsum(x * (step + 1), 0) @ x

    x = torch.randn(6, 6, device=device)
    for step in (1, 4):
        torch.testing.assert_close(fuse(program)(x, step), (x * (step + 1)).cumsum(0) @ x)
    assert len(warm_start) == 1
