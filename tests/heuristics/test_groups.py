"""Reductions of a few rows' results that go back over those rows, as in GroupNorm's gradients."""

import functools

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch.nn import functional

from autotune.workloads import normalizations as norms
from autotune.workloads.workload import dense
from compiler import FusionError, fuse
from compiler.heuristics.schedulers.reduction import normalization
from compiler.runtime.arguments import describe_call
from tests.heuristics.test_normalization import OLDER, Ours, Theirs, draw_point
from tests.tensors import H100, laid_out, problems_for, randn, target_of


def gradients(on, x, y, w):
    each, level = on.sum(x * y, [3], True), on.sum(y, [3], True)
    along, mean = (on.sum(total * w, [2], True) * 0.01 for total in (each, level))
    return y * w - mean - x * along, on.sum(each, [0]), level


def by_channel(on, x, y, w):
    """As PyTorch decomposes it, with the groups split off after the first sums."""
    images, groups, members, pixels = x.shape
    totals = on.sum((x * y).reshape(images, groups * members, pixels), [2])
    along = on.sum(totals.reshape(images, groups, members) * w[..., 0], [2]) * 0.01
    return ((y - x * along[..., None, None]).reshape(images, groups * members, pixels),)


def in_steps(on, x, y, w):
    peak = on.max(on.max(x, [3], True), [2], True)
    powers = on.exp(x - peak)
    return powers / on.sum(on.sum(powers, [3], True), [2], True), peak * 2


def over_images(on, x, y, w):
    """These rows are no neighbours, so they need kernels of their own."""
    return (x - on.sum(on.sum(y, [3], True), [0], True) * 0.01,)


def across_a_flip(on, x, y, w):
    totals = on.sum(on.sum(y, [3], True), [2], True) * 0.01
    return (x - totals.reshape(x.shape[1], x.shape[0], 1, 1).permute(1, 0, 2, 3),)


def widened(program, *arguments):
    return program(Ours, *(each.to(torch.float32) for each in arguments))


@given(data=st.data())
def test_any_tiling_of_groups_gives_pytorchs_values(device, data):
    draw = data.draw
    program = draw(st.sampled_from([gradients, by_channel, in_steps, over_images, across_a_flip]))
    sizes = ([2, 1, 3], [3, 1, 2], [10, 2, 3, 4, 1], [256, 523, 64, 49, 1024])
    shape = [draw(st.sampled_from(each)) for each in sizes]
    order = draw(st.just(range(4)) | st.just(range(4)) | st.permutations(range(4)))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16]))
    x = laid_out(shape, order, draw(st.sampled_from([0, 0, 1])), dtype=dtype, device=device)
    arguments = x, randn(*shape, device=device), randn(*shape[1:3], 1, device=device)
    function, params = functools.partial(widened, program), {}
    problems = problems_for(function, describe_call(arguments).arguments, target_of(device))
    if normalization.why_declined(problems[0]) is None:
        space = normalization.space(problems[0])
        point = draw_point(draw, space) | {"rows": shape[2], "split": 0}
        params = {} if space.why_invalid(point) else {0: point}
    note((shape, x.stride(), params))

    expected = program(Theirs, *(each.double() for each in arguments))
    for result, wanted in zip(
        fuse(function).with_params(params)(*arguments), expected, strict=True
    ):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=1e-4)


@given(data=st.data())
def test_every_candidate_for_a_group_fits_an_h100_and_an_older_gpu(data):
    members = data.draw(st.sampled_from([2, 3, 10, 40, 80, 128]))
    pixels = data.draw(st.sampled_from([49, 64, 256, 1023, 4096, 2**16]))
    x, target = dense(4, 32, members, pixels), data.draw(st.sampled_from([H100, OLDER]))
    function = functools.partial(widened, gradients)
    problem = problems_for(function, [x, x, dense(32, members, 1)], target)[0]
    is_fused = normalization.why_declined(problem) is None
    assert is_fused == (2**9 <= members * pixels <= 2**17)
    if is_fused:
        space, rule = normalization.space(problem), normalization.default(problem)
        assert space.why_invalid(rule) is None
        point = data.draw(st.sampled_from([rule, *space.points()]))
        (kernel,) = normalization.schedule(problem, point).kernels
        assert kernel.shared_bytes <= target.shared_bytes
        assert kernel.cluster == 1 or target.has_clusters


def test_group_norms_gradients_read_their_inputs_in_one_kernel(device):
    x, grad = (randn(2, 20, 16, 16, device=device) + shift for shift in (1, 0))
    weight, bias = randn(2, 20, device=device)
    variance, mean = torch.var_mean(x.view(2, 2, -1), 2, correction=0)
    arguments = grad, x, weight, bias, mean, (variance + norms.EPSILON).rsqrt()
    leaves = [each.double().requires_grad_() for each in (x, weight, bias)]
    output = functional.silu(functional.group_norm(leaves[0], 2, *leaves[1:]))
    expected = [each.float() for each in torch.autograd.grad(output, leaves, grad.double())]

    backward = fuse(norms.group_norm_silu_backward)
    torch.testing.assert_close(list(backward(*arguments)), expected, rtol=1e-4, atol=1e-4)
    schedulers = [each.scheduler for each in backward.explain(*arguments).segments]
    assert schedulers == ["normalization", "reduction"]  # the second adds up the images' sums
    with pytest.raises(FusionError, match=r"rows must be one of \[10\]"):
        backward.with_params({0: {"rows": 4, "hold": "shared"}}).explain(*arguments)


@pytest.mark.parametrize("program", [by_channel, in_steps])
def test_other_spellings_of_a_group_are_one_kernel_too(program):
    x, w = randn(2, 3, 10, 64), randn(3, 10, 1)
    assert len(fuse(functools.partial(widened, program)).explain(x, x, w).segments) == 1
