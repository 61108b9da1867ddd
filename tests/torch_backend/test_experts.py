"""Layers of experts as people spell them, held to a float64 loop over the experts."""

import pytest
import torch
from torch.nn import functional

from compiler.errors import OutOfRangeError
from compiler.frontend.torch_backend import summary
from tests.matmul_cutlass.running import assert_exact
from tests.matmul_cutlass.test_float8 import E4M3
from tests.torch_backend.comparing import assert_gradients_like_eager, left_to_pytorch, strict

TOKENS, HIDDEN, INNER, EXPERTS, CHOSEN = 37, 32, 16, 6, 2


def by_copy(rows, order, shares):
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(*shares.shape, -1) * shares[..., None]).sum(1)


def by_inverse(rows, order, shares):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return (rows * shares.flatten()[order][:, None])[inverse].view(*shares.shape, -1).sum(1)


def by_adding(rows, order, shares):
    total = rows.new_zeros(len(shares), rows.shape[1])
    return total.index_add(0, order // CHOSEN, rows * shares.flatten()[order][:, None])


def layer_of(combine):
    def layer(x, scores, up, down):
        shares, experts = scores.topk(CHOSEN)
        experts, order = experts.flatten().sort(stable=True)
        ends = (experts[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0).int()
        gate, values = torch._grouped_mm(x[order // CHOSEN], up.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * values, down.mT, ends)
        return combine(rows, order, shares)

    return layer


def one_by_one(x, scores, up, down):
    shares, experts = scores.topk(CHOSEN)
    gate, values = torch.einsum("th,tcih->tci", x, up[experts]).chunk(2, -1)
    return torch.einsum("tci,tchi,tc->th", functional.silu(gate) * values, down[experts], shares)


def assert_like_the_loop(compiled, tokens, device, is_skewed=False):
    scores = torch.rand(tokens, EXPERTS).argsort(1) / EXPERTS
    scores[:, :CHOSEN] += 2 * is_skewed
    shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    given = torch.randn(tokens, HIDDEN), scores, *(torch.randn(each) / 5 for each in shapes)
    gradient, outcomes = torch.randn(tokens, HIDDEN).to(device, torch.bfloat16), []
    for function, dtype in ((compiled, torch.bfloat16), (one_by_one, torch.float64)):
        own = [each.bfloat16().to(device, dtype).requires_grad_() for each in given]
        result = function(*own)
        outcomes.append([result, *torch.autograd.grad(result, own, gradient.to(dtype))])
    for found, expected in zip(*outcomes, strict=True):
        assert (found - expected).norm() < 0.015 * expected.norm()
        assert (found[expected == 0] == 0).all()


@pytest.mark.parametrize("combine", [by_copy, by_inverse, by_adding])
def test_results_and_gradients(combine, hopper):
    compiled = strict(layer_of(combine), fullgraph=True)
    assert_like_the_loop(compiled, TOKENS, hopper)
    assert_like_the_loop(compiled, TOKENS, hopper, is_skewed=True)


def test_many_tokens_are_sorted_by_our_kernels_as_their_number_varies(device):
    compiled = strict(layer_of(by_copy), fullgraph=True)
    for tokens in (2100, 2304, 2207):
        assert_like_the_loop(compiled, tokens, device)
    assert len(summary().graphs) == 4


@pytest.mark.parametrize("count", [5000, 70_000])
def test_chosen_experts_sort_stably_and_are_counted(count, device):
    def route(scores):
        experts, order = scores.topk(2)[1].flatten().sort(stable=True)
        return experts, order, torch.histc(experts.float(), 20, 0, 19)

    scores = torch.rand(count, 20, device=device).argsort(1).float()
    torch.testing.assert_close(strict(route)(scores), route(scores), rtol=0, atol=0)


def test_only_a_permutation_lets_a_gradient_skip_its_sums():
    def gathers(x, keys):
        order = keys.sort(stable=True)[1]
        numbers, partial = torch.arange(len(keys)), torch.zeros_like(order)
        partial[order[:5]] = numbers[:5]
        halved = torch.zeros_like(order).index_put((order,), numbers // 2)
        return x[order], x[partial], x[halved], x[order // 2], x[keys.sort()[0]]

    assert_gradients_like_eager(gathers, torch.randn(40, 8), torch.randperm(40) // 3)


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_tokens_may_be_written_over_as_in_eager(is_inside):
    tokens, ends = torch.randint(6, (12,)), torch.tensor([5, 12]).int()

    def experts(h, w):
        return torch._grouped_mm(h[tokens], w.mT, ends).view(6, 2, 32).sum(1)

    def with_residual(layer):
        return lambda h, w: h.add_(layer(h, w))

    compiled = strict(with_residual(experts)) if is_inside else with_residual(strict(experts))
    x, w = (torch.randint(-1, 2, shape).bfloat16() for shape in ((6, 32), (2, 32, 32)))
    assert_gradients_like_eager(
        lambda x, w: with_residual(experts)(x * 1, w),
        x,
        w,
        compiled=lambda x, w: compiled(x * 1, w),
        atol=0.2,
        rtol=0.05,
    )


@pytest.mark.parametrize(("rows", "count"), [(1, 3), (16, 1), (1, 1), (32, 3)])
def test_8_bit_floats_in_groups(rows, count, device):
    a, b = (torch.randint(-2, 3, each).double() for each in ((rows, 32), (count, 16, 32)))
    of_a, of_b = (2.0 ** torch.randint(-2, 2, each) for each in ((rows,), (count, 16)))
    given = a.to(E4M3), b.to(E4M3).mT, of_a, of_b, torch.full((count,), rows).int()
    compiled = strict(lambda *own: torch._scaled_grouped_mm(*own, out_dtype=torch.bfloat16))
    assert_exact(
        compiled(*(each.to(device) for each in given)).cpu(), a @ b[0].T * of_a[:, None] * of_b[0]
    )


def test_offsets_that_pass_the_end_are_an_error():
    a, b = torch.ones(8, 16).bfloat16(), torch.ones(2, 16, 16).bfloat16()
    with pytest.raises(OutOfRangeError, match="offsets decrease"):
        strict(torch._grouped_mm)(a, b, torch.tensor([4, 9]).int())


def test_transformers_experts_train(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, experts_implementation="grouped_mm")
    experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    for each in experts.to(device, torch.bfloat16).parameters():
        torch.nn.init.normal_(each, std=0.2)
    x = torch.randn(50, 32).to(device, torch.bfloat16).requires_grad_()
    shares, chosen = torch.rand(50, 4, device=device).topk(2)
    wanted = [x, shares.requires_grad_(), *experts.parameters()]
    found, expected = (
        [result := each(x, chosen, shares), *torch.autograd.grad(result.sin().sum(), wanted)]
        for each in (torch.compile(experts, backend="fusetune", fullgraph=True), experts)
    )
    assert not left_to_pytorch(2)
    for ours, eager in zip(found, expected, strict=True):
        assert (ours - eager).norm() < 0.02 * eager.norm()
