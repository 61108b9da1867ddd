"""Activations through the backend, and the work of the layers before them that they take on."""

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from compiler.frontend.torch_backend import activations, summaries
from tests.tensors import randn
from tests.torch_backend.comparing import strict


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_mish_and_its_gradient_hold_over_the_whole_range(dtype, device):
    ends = [-3e38, -200.0, -80.0, -1e-20, 0.0, 1e-20, 19.0, 25.0, 90.0, 1e30]
    x = torch.cat([torch.linspace(-30, 30, 601), torch.tensor(ends)]).to(device, dtype)
    exact = x.double().requires_grad_()
    expected = exact * functional.softplus(exact, threshold=700).tanh()
    result = strict(functional.mish)(x.requires_grad_())
    step = 8 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2**-8
    torch.testing.assert_close(result.double(), expected, rtol=step, atol=1e-36)
    (slope,), (wanted,) = (
        torch.autograd.grad(y.sum(), v) for y, v in ((result, x), (expected, exact))
    )
    torch.testing.assert_close(slope.double(), wanted, rtol=step, atol=step)


def test_a_norms_result_is_not_saved_for_an_activations_gradient(device):
    block = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.SiLU()).to(device)
    x, saved = randn(4, 8, 6, 6, device=device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = strict(block)(x)
    assert [each.data_ptr() for each in saved if each.numel() == x.numel()] == [x.data_ptr()]
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (result, block(x)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_kernel_after_a_float32_linear_adds_its_bias(device):
    def layer(x, w, b):
        return functional.silu(functional.linear(x, w, b))

    arguments = [randn(*shape, device=device) for shape in ((3, 70, 90), (80, 90), (80,))]
    torch.testing.assert_close(strict(layer)(*arguments), layer(*arguments), rtol=1e-4, atol=1e-4)
    (program,) = summaries.programs()
    assert "add" in {op.name for op in program.kernels[-1].fusion.operations()}


def gated(x, first, second, down):
    return functional.linear(functional.silu(x @ first.T) * (x @ second.T), down)


def merged(x, first, second, down):
    gate, up = functional.linear(x, torch.cat([first, second])).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, down)


def plain(x, first, second, down):
    return functional.linear(functional.gelu(functional.linear(x, first, second[:, 0])), down)


def returned(x, first, second, down):
    hidden = functional.gelu(x @ first.T)
    return functional.linear(hidden, down), hidden


@pytest.mark.parametrize(
    ("mlp", "width", "count"),
    [
        (gated, 32, 2),
        (merged, 32, 2),
        (plain, 32, 1),
        (returned, 32, 2),
        (gated, 24, 3),
    ],
)
def test_a_wide_mlp_saves_only_what_its_activations_gradient_reads(
    mlp, width, count, monkeypatch, device
):
    monkeypatch.setattr(activations, "LEAST_WIDTH", 32)
    shapes = (2, 7, width), (80, width), (80, width), (width, 80)
    arguments = [(randn(*s, device=device) / 4).bfloat16().requires_grad_() for s in shapes]
    saved = {}

    def keep(tensor):
        if tensor.ndim > 1 and tensor.shape[:-1].numel() == 14 and tensor.shape[-1] >= 80:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        result = strict(mlp)(*arguments)
    assert sum(saved.values()) == count * 14 * 80 * 2

    exact = [each.detach().double().requires_grad_() for each in arguments]
    found, expected = (
        torch.autograd.grad(tree_leaves(y)[0].square().sum(), own, materialize_grads=True)
        for y, own in ((result, arguments), (mlp(*exact), exact))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()
