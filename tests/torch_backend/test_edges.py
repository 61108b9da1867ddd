"""Programs on which a compiled graph easily parts from eager PyTorch without a word."""

import pytest
import torch
from torch._functorch import config
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

from compiler.frontend.torch_backend import own_ops, summary
from tests.tensors import randn
from tests.torch_backend.comparing import assert_like_eager, strict

aten = torch.ops.aten


def test_a_float32_head_inside_autocast_has_float32_gradients(device):
    def loss(x, head):
        with torch.autocast(device, enabled=False):
            return x @ head

    gradients = []
    for function in (strict(loss), loss):
        x, head = (randn(*shape, device=device).requires_grad_() for shape in [(4, 8), (8, 3)])
        with torch.autocast(device, torch.float16):
            y = function(x, head)
        gradients.append(torch.autograd.grad(y.sum() * 65536, (x, head)))
    torch.testing.assert_close(*gradients)


NOISES = {
    "dropout": lambda h: F.dropout(h),
    "rand_like": lambda h: h * (torch.rand_like(h) > 0.5),
    "bernoulli": lambda h: h * torch.bernoulli(torch.full_like(h, 0.5)),
}


def assert_one_mask(step, size, device):
    """With ones and an identity, the result is the mask, and so is the gradient."""
    x, w = torch.ones(size, 64, device=device), torch.eye(64, device=device)
    y = step(x.requires_grad_(), w.requires_grad_())
    grad_x, grad_w = torch.autograd.grad(y.sum(), (x, w))
    assert 0.4 < y.eq(0).float().mean() < 0.6
    assert torch.equal(grad_x, y)
    assert torch.equal(grad_w, y.sum(0)[:, None] + y.sum(0))
    return y.detach()


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("budget", [0.0, 0.1, 0.5])
def test_both_passes_see_one_mask_under_a_memory_budget(noise, budget, device):
    with config.patch(activation_memory_budget=budget):
        step = strict(lambda x, w: NOISES[noise](x @ w) @ w)
        assert not torch.equal(*(assert_one_mask(step, 64, device) for _ in range(2)))


def checkpointed(noise):
    return strict(lambda *xw: checkpoint(lambda x, w: noise(x @ w) @ w, *xw, use_reentrant=False))


def test_checkpointed_dropout_saves_a_seed_and_no_mask(device):
    step, saved = checkpointed(NOISES["dropout"]), []
    for size in (64, 48, 80):
        assert_one_mask(step, size, device)
    x, w = torch.ones(80, 64, device=device), torch.eye(64, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step(x.requires_grad_(), w.requires_grad_())
    assert sum(each.numel() for each in saved) == x.numel() + w.numel() + 1
    assert "fusetune.seeded_dropout" in summary().graphs[-1].fused


def test_pytorch_runs_a_seeded_dropout_with_our_kernels_numbers(device):
    x, seed = randn(7, 33, device=device).T, torch.tensor(2**62 + 5, device=device)
    assert_like_eager(lambda x, seed: own_ops.seeded_dropout(x, 0.3, seed), x, seed)


def captured(step):
    """A CUDA graph of a step that has been warmed up, and the results that each replay rewrites."""
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return graph, results


@pytest.mark.gpu
@pytest.mark.parametrize("noise", NOISES)
def test_checkpointed_noise_is_captured_in_a_cuda_graph(noise):
    step = checkpointed(NOISES[noise])
    x, w = torch.ones(64, 64, device="cuda"), torch.eye(64, device="cuda")

    def train():
        y = step(own := x.detach().requires_grad_(), w)
        return y.detach(), *torch.autograd.grad(y.sum(), own)

    graph, (y, grad) = captured(train)
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(y, grad)
        masks.append(y.clone())
    assert not torch.equal(*masks)


@pytest.mark.gpu
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_checkpointed_attention_is_captured_in_a_cuda_graph(p):
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=p) * 2

    step = strict(lambda q, v: checkpoint(attend, q, v, use_reentrant=False))
    q, v = (randn(2, 2, 64, n, device="cuda").half()[..., :64].contiguous() for n in (64, 65))

    def train():
        y = step(q, own := v.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sum(), own)

    graph, (y, grad) = captured(train)
    graph.replay()  # y is linear in v, so one mask in both passes makes these sums equal
    torch.testing.assert_close(y.float().sum(), (grad.float() * v).sum(), rtol=0, atol=1)


def test_a_decomposition_rounds_neither_side_of_a_difference(device):
    logits = randn(8, 16384, device=device)
    p, q = (each.softmax(1).bfloat16() for each in (logits, logits + 0.1 * logits.roll(1, 1)))

    def divergence(p, q):
        return F.kl_div(p.log(), q, reduction="batchmean")

    exact = divergence(p.double(), q.double())
    torch.testing.assert_close(strict(divergence)(p, q).double(), exact, rtol=2**-7, atol=0)


def test_a_cast_that_the_user_wrote_still_rounds(device):
    assert_like_eager(lambda x: x.bfloat16().float() - x, randn(64, device=device), rtol=0, atol=0)


@pytest.mark.parametrize("op", [aten._softmax_backward_data, aten._log_softmax_backward_data])
def test_softmaxs_gradient_has_the_dtype_of_its_real_kernel(op):
    grad, shares = randn(4, 8).half(), randn(4, 8).softmax(1).half()
    assert_like_eager(lambda *a: op(*a, 1, torch.float32) * 2, grad, shares, atol=0.01, rtol=0.01)


def test_a_zero_tensor_may_be_a_gradient_or_a_result(device):
    x = randn(8, device=device).requires_grad_()
    compiled = strict(torch.sin)
    compiled(x).sum().backward()
    for _ in range(2):
        compiled(x).sgn().sum().backward()
        strict(lambda x: x.sin().sgn() * x.detach().exp())(x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
