"""Functions in PyTorch's own spellings give its values, dtypes and gradients."""

import pytest
import torch
from torch.nn import functional

from compiler import FusionError, fuse, ops
from tests.everyday import TORCH_FUNCTIONS
from tests.frontend.test_gradients import assert_like_eager, leaf
from tests.tensors import randn


@pytest.mark.parametrize("function", TORCH_FUNCTIONS)
def test_an_everyday_function_runs_unchanged_with_its_gradients(function, device):
    fused = fuse(function)
    for n in (10, 23):
        arguments = [
            torch.arange(shape, device=device) * 2
            if isinstance(shape, int)
            else leaf(*shape, low=0.05, high=0.95, dtype=torch.float32, device=device, seed=seed)
            for seed, shape in enumerate(TORCH_FUNCTIONS[function](n))
        ]
        assert_like_eager(function, *arguments, fused=fused, rtol=1e-4, atol=2e-5)


def test_a_float_argument_of_pytorchs_functions_is_a_run_time_value(device, planned):
    def function(x, alpha, low):
        return torch.add(x, x.sin(), alpha=alpha).clamp(min=low) * alpha

    fused, x = fuse(function), randn(7, device=device)
    for numbers in ((0.5, 0.1), (1.5, -0.3), (2.5, 0.7)):
        torch.testing.assert_close(fused(x, *numbers), function(x, *numbers))
    assert len(planned) == 1


def test_methods_that_write_and_out_change_the_arguments(device):
    def step(p, m, g, out):
        m.lerp_(g, 0.1)
        p.addcdiv_(m, g.abs().add_(1), value=-0.5)
        p[0].zero_()
        p[:, 1].masked_fill_(g[:, 1] > 0, 3)
        torch.sum(p, 0, out=out)

    ours, theirs = (
        [*(randn(4, 5, device=device) + n for n in range(3)), randn(5, device=device)]
        for _ in range(2)
    )
    fuse(step)(*ours)
    step(*theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_dtypes_are_pytorchs(dtype, device):
    def function(x):
        made = torch.ones(3, device=x.device), x.new_zeros(2), torch.full_like(x, 2)
        return x.sum(0), x.div(2), torch.exp(x), x.type_as(made[0]), *x.max(1), x.cumsum(0), *made

    x = torch.arange(6, device=device).view(2, 3).to(dtype)
    torch.testing.assert_close(fuse(function)(x), function(x))


def test_ops_has_the_everyday_reductions_and_joins(device):
    def function(m, x):
        parts = m.split(x, 2, 1)
        sums = m.mean(x, 1), m.std(x, 0), m.logsumexp(x, 1, True)
        return *sums, m.any(x > 1, 0), m.all(x > -1, 1), m.stack([x, -x], 1), *parts

    x = randn(4, 5, device=device)
    torch.testing.assert_close(fuse(lambda x: function(ops, x))(x), function(torch, x))


OUTSIDE = torch.ones(2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.nonzero(), "nonzero: .*use where"),
        (lambda x: torch.linalg.cholesky(x), "cannot use .*cholesky"),
        (lambda x: x.as_strided([2], [1]), "as_strided: .*use slices"),
        (lambda x: x * x.sum().item(), "not known while its function is traced"),
        (lambda x: functional.linear(x, OUTSIDE), "pass every array as an argument"),
    ],
)
def test_what_is_not_supported_is_named_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(FusionError, match=f"test_torch_spellings.py:{line}: .*{message}"):
        fuse(function)(randn(2, 2))
