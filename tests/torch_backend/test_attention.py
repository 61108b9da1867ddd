"""Attention in PyTorch's spellings: its values and gradients, and that no scores are stored."""

import functools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from compiler.frontend.torch_backend import summary
from compiler.frontend.torch_backend.summaries import programs
from compiler.heuristics.schedulers.attention import rules
from tests.attention.references import assert_near, operands, wide
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    left_to_pytorch,
    strict,
)

ROUGHLY = {"atol": 0.03, "rtol": 0.03}
attend = F.scaled_dot_product_attention


def fused_passes():
    """Whether each graph has an attention kernel."""
    names = ([getattr(kernel, "name", "") for kernel in each.kernels] for each in programs())
    return [any(name.startswith("fused_attention") for name in each) for each in names]


def assert_fused_and_right(function, *arguments, reference=None, compiled=None):
    """The result and all gradients are near float64's, and come from attention kernels alone."""
    outcomes = []
    for each, given in (
        (compiled or strict(function), arguments),
        (reference or function, wide(arguments)),
    ):
        own = [a.detach().requires_grad_(a.is_floating_point()) for a in given]
        result = each(*own)
        grad = (
            torch.arange(result.numel(), device=result.device).sin().bfloat16().view(result.shape)
        )
        wanted = [a for a in own if a.requires_grad]
        outcomes.append([result, *torch.autograd.grad(result, wanted, grad.to(result.dtype))])
    for found, expected in zip(*outcomes, strict=True):
        assert_near(found, expected, slack=1.5)
    assert fused_passes() == [True, True]
    assert [(each.library_products, each.left) for each in summary().graphs] == [(0, {})] * 2


def window(q, k):
    rows, columns = (torch.arange(each.shape[2], device=q.device) for each in (q, k))
    return (rows[:, None] - columns).abs() < 25


def capped(q, k, v):
    """As Gemma 2 is written."""
    k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
    scores = (torch.tanh(q @ k.mT * 0.2 / 5) * 5).masked_fill(~window(q, k), -math.inf)
    weights = F.softmax(scores, -1, dtype=torch.promote_types(q.dtype, torch.float)).to(q.dtype)
    return (weights @ v).transpose(1, 2).contiguous()


def by_einsum(q, k, v):
    weights = torch.einsum("bhqd,bhkd->bqkh", q * 0.2, k).softmax(2)
    return torch.einsum("bqkh,bhkd->bqhd", weights, v)


def shifted(q, k, v):
    scores = q @ k.mT * 0.2
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def biased(q, k, v, bias):
    return torch.softmax(q @ k.mT * 0.2 + bias, -1) @ v


def windowed(q, k, v):
    return attend(q, k, v, window(q, k), scale=0.3, enable_gqa=True)


def checkpointed(*qkv):
    return checkpoint(windowed, *qkv, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "heads"),
    [(capped, 4), (by_einsum, 2), (shifted, 2), (windowed, 4), (checkpointed, 2)],
)
def test_each_spelling_trains_with_no_stored_scores(function, heads, device):
    assert_fused_and_right(function, *operands(device, heads=heads))


@pytest.mark.parametrize("shape", [(2, 70, 90), (2, 1, 1, 90)])
def test_a_bias_gets_its_gradient(shape, device):
    qkv = operands(device, dtype=torch.float32)
    assert_fused_and_right(biased, *qkv, torch.randn(shape, device=device))


@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_bias_that_many_windows_share_is_laid_out_once(is_gathered, device, monkeypatch):
    """As in Swin and in T5. Its gradient has few tiles, so the windows are split among blocks."""

    def function(q, k, v, table):
        return biased(q, k, v, (table[places] if is_gathered else table).permute(2, 0, 1))

    real = rules.preferred
    monkeypatch.setattr(rules, "preferred", lambda n, t: real(n, replace(t, multiprocessors=64)))
    places = torch.randint(50, (21, 21), device=device)
    table = torch.randn((50, 2) if is_gathered else (21, 21, 2), device=device)
    assert_fused_and_right(function, *torch.randn(3, 19, 2, 21, 16, device=device), table)
    kernels = [each for each in programs()[0].kernels if each.name == "fused_attention"]
    assert [(2, 21, 24) in (t.shape for t in k.fusion.tensors()) for k in kernels] == [True]
    assert (4, 2, 21, 21) in (t.shape for k in programs()[1].kernels for t in k.fusion.outputs)


def test_a_row_under_float16s_lowest_mask_is_the_average_as_in_eager(device):
    mask = torch.zeros(70, 90, dtype=torch.half, device=device)
    mask[3] = mask[:, 50:] = torch.finfo(torch.half).min
    qkv = operands(device, dtype=torch.half)
    assert_gradients_like_eager(lambda *own: biased(*own, mask), *qkv, atol=5e-3, rtol=5e-3)
    assert fused_passes() == [True, True]


def test_a_wholly_masked_row_that_is_zeroed_stays_zero_through_later_factors(device):
    def function(q, k, v, hidden, gate):
        weights = (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1)
        return (weights.masked_fill(hidden, 0) * gate) @ v

    hidden, gate = torch.rand(70, 90, device=device) < 0.3, torch.rand(90, device=device)
    hidden[3] = True
    qkv = operands(device, dtype=torch.float32)
    assert_gradients_like_eager(function, *qkv, hidden, gate, atol=1e-4, rtol=1e-4)
    assert fused_passes() == [True, True]


class Rescaled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, grad: grad * -3)


NEARLY_ATTENTION = {
    "a gradient of its own": lambda s: Rescaled.apply(s.softmax(-1)),
    "a softmax over the queries": lambda s: s.softmax(-2),
    "a softmax over the heads": lambda s: s.softmax(1),
    "two softmaxes": lambda s: (s.softmax(-1) * 9).softmax(-1),
    "a peak with a gradient": lambda s: (s / s.amax(-1, True)).softmax(-1),
    "a shift with a gradient": lambda s: (s - s.max(-1, True)[0]).softmax(-1),
    "a shift by each column's peak": lambda s: (s - s.amax(-2, True).detach()).softmax(-1),
    "a mask by the scores": lambda s: s.masked_fill(s < -1, -math.inf).softmax(-1),
    "the top scores": lambda s: s.masked_fill(s < s.topk(5)[0][..., -1:], -math.inf).softmax(-1),
    "a gate by the scores": lambda s: s.sigmoid() * s.softmax(-1),
    "a mask by the scores afterward": lambda s: s.softmax(-1).masked_fill(s > 1, 0),
}


@pytest.mark.parametrize("name", NEARLY_ATTENTION)
def test_what_only_looks_like_attention_has_eagers_gradients(name, device):
    def function(q, k, v):
        return NEARLY_ATTENTION[name](q @ k.mT / 4) @ v

    qkv = torch.randn(3, 2, 16, 16, 16, device=device)
    assert_gradients_like_eager(function, *qkv, atol=1e-4, rtol=1e-3)


def test_one_head_whose_weights_lie_column_by_column(device):
    """Autograd multiplies the other way round for these."""

    def function(q, k, v):
        return (k @ q.T / 4).softmax(0).T @ v

    assert_fused_and_right(function, *torch.randn(3, 16, 16, device=device))


def test_a_finite_fill_by_a_stored_mask_with_all_sizes_symbolic(device):
    def function(q, k, v, mask):
        return attend(q, k, v, mask[0]) + torch.where(mask, q @ k.mT, -1e4).softmax(-1) @ v

    qkv, mask = torch.randn(3, 2, 2, 2, 32, 8, device=device), torch.rand(2, 32, 32) < 0.8
    compiled = strict(function, dynamic=True)
    assert_like_eager(function, *qkv, mask.to(device), compiled=compiled, atol=1e-4, rtol=1e-4)


def test_dropout_under_checkpointing_drops_the_same_weights_again(device):
    def dropped(q, k, v):
        return checkpoint(attend, q, k, v, window(q, k), 0.5, use_reentrant=False)

    q, k, v = operands(device, dtype=torch.float32)
    (result := strict(dropped)(q, k, v.requires_grad_())).sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), result.sum(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("shape", "is_fused"), [((2, 2, 70, 90), True), ((-1,), False)])
def test_a_dropout_before_the_softmax_drops_the_same_scores_in_both_passes(shape, is_fused, device):
    """The result is linear in the values, so it is the product of those and their gradient."""

    def dropped(q, k, v):
        return F.dropout((q @ k.mT / 4).view(shape), 0.5).view(2, 2, 70, 90).softmax(-1) @ v

    q, k, v = operands(device, dtype=torch.float32)
    (result := strict(dropped)(q, k, v.requires_grad_())).backward(grad := torch.randn_like(q))
    torch.testing.assert_close((v.grad * v).sum(), (result * grad).sum(), atol=1e-3, rtol=1e-4)
    assert all(fused_passes()) == is_fused


def test_symbolic_lengths_share_both_graphs(device):
    def padded(q, k, v, mask):
        return attend(q, k, v, mask)

    compiled = strict(padded, fullgraph=True, dynamic=True)
    for length in (19, 77, 140):
        mask = torch.rand(2, 1, 1, length + 2, device=device) < 0.8
        qkv = operands(device, length, length + 2, heads=3, groups=3)
        assert_fused_and_right(padded, *qkv, mask, compiled=compiled)


WRITABLE = {
    "by hand": lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
    "one head": lambda q, k, v: (q[0, 0] @ k[0, 0].T / 4).softmax(-1) @ v[0, 0],
    "merged heads": lambda *qkv: biased(*qkv, 0).transpose(1, 2).flatten(2),
    "SDPA that eager runs as plain ops": lambda q, k, v: attend(q[0], k[0], v[0]),
}


@pytest.mark.parametrize("name", WRITABLE)
def test_the_caller_may_write_over_the_result_where_eager_allows_it(name, device):
    def function(*qkv, attention=WRITABLE[name]):
        return attention(*qkv).mul_(3)

    compiled = functools.partial(function, attention=strict(WRITABLE[name]))
    qkv = operands(device, dtype=torch.float32)
    assert_gradients_like_eager(function, *qkv, compiled=compiled, atol=1e-3, rtol=1e-3)
    assert fused_passes() == [True, True]


def test_a_result_that_pytorchs_kernel_would_save_is_not_copied(device):
    qkv = [each.requires_grad_() for each in operands(device, queries=16)]
    strict(lambda *own: attend(*own))(*(each.contiguous() for each in qkv))
    assert [each.name for each in programs()[0].kernels] == ["fused_attention"]


def test_saved_memory_is_linear_in_the_length(device):
    sizes, qkv = [], [each.requires_grad_() for each in operands(device, 150, 160, 8, heads=4)]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        strict(capped)(*qkv)
    assert max(sizes) == qkv[0].numel()


def test_flex_attention_runs_its_two_functions_in_the_kernel(device):
    slopes = torch.tensor([0.1, 0.02], device=device)
    documents = torch.arange(200, device=device) // 75

    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i)

    def mask_mod(b, h, i, j):
        return (i >= j) & (documents[i] == documents[j])

    def reference(q, k, v):
        h, j = torch.arange(2, device=device)[:, None, None], torch.arange(200, device=device)
        bias = score_mod(0, 0, h, j[:, None], j).double()
        return attend(*wide((q, k, v)), bias.masked_fill(~mask_mod(0, h, j[:, None], j), -math.inf))

    def function(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks)

    blocks, qkv = (
        create_block_mask(mask_mod, None, None, 200, 200, device),
        operands(device, 200, 200),
    )
    if device == "cpu":  # where PyTorch refuses its gradients
        assert_near(strict(function)(*qkv), reference(*qkv))
        assert fused_passes() == [True]
    else:
        assert_fused_and_right(function, *qkv, reference=reference)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_functions_may_work_on_whole_captured_tensors(device):
    table, layer = torch.rand(3, 2, device=device), torch.tensor(1, device=device)

    def score_mod(score, b, h, i, j):
        return score + (table[layer] / table.sum())[h] * (j - i)

    def function(q, k, v):
        return flex_attention(q, k, v, score_mod)

    assert_like_eager(function, *operands(device), **ROUGHLY)
    assert fused_passes() == [True]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("bias", [lambda row, h: row.sum(), lambda row, h: row[1:][h]])
def test_a_flex_attention_that_stays_pytorchs_is_warned_of(bias):
    table = torch.randn(90, 3)

    def function(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias(table[j], h))

    with pytest.warns(UserWarning, match="stores all its scores, because its functions use"):
        assert_like_eager(function, *operands("cpu"), **ROUGHLY)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_drops_the_same_weights_in_both_passes(dynamic, device):
    def dropped(q, k, v):
        return F.dropout((q @ k.mT / 8).softmax(-1), 0.25) @ v

    q, k, _ = operands(device, 96, 64, 64, heads=3, groups=3, dtype=torch.float32)
    qkv = [
        each.requires_grad_() for each in (q, k, torch.eye(64, device=device).repeat(2, 3, 1, 1))
    ]
    weights, grad = strict(dropped, dynamic=dynamic)(*qkv), torch.randn_like(q)
    assert (weights != 0).float().mean().item() == pytest.approx(0.75, abs=0.015)
    q, k, v = exact = wide(qkv)
    expected = ((q @ k.mT / 8).softmax(-1) * (weights != 0) / 0.75) @ v
    found = torch.autograd.grad(weights, qkv, grad)
    for own, other in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_near(own, other)
    assert fused_passes() == [True, True]


def test_probabilities_that_are_kept_are_right_and_explained(device):
    def kept(q, k, v):
        return (weights := (q @ k.mT / 6).softmax(-1)) @ v, weights

    assert_gradients_like_eager(
        kept, *operands(device, 20, 24, dtype=torch.float32), atol=1e-4, rtol=1e-4
    )
    assert fused_passes() == [False, False]
    assert "the program keeps its probabilities" in str(summary())


def test_a_softmax_that_is_spelled_out_in_training_is_right_and_explained(device):
    def spelled(q, k, v):
        scores = q @ k.mT / 6
        terms = (scores - scores.amax(-1, keepdim=True)).exp()
        return (terms / terms.sum(-1, keepdim=True)) @ v

    qkv = operands(device, 20, 24, dtype=torch.float32)
    assert_gradients_like_eager(spelled, *qkv, atol=1e-4, rtol=1e-4)
    assert "unless one plain call of softmax is all that reduces its scores" in str(summary())


@pytest.mark.parametrize("needs_weights", [False, True])
def test_multi_head_attention_trains_under_autocast(needs_weights, device):
    layer = nn.MultiheadAttention(64, 4, batch_first=True).to(device)

    def function(x):
        with torch.autocast(device, torch.half):
            return layer(x, x, x, key_padding_mask=x[..., 0] > 1, need_weights=needs_weights)[0]

    assert_gradients_like_eager(function, torch.randn(2, 37, 64, device=device), **ROUGHLY)
    assert fused_passes() == [True, True]


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_modules_fast_path_for_inference_is_opened(is_alone, device):
    layer = nn.TransformerEncoderLayer(64, 4, 96, 0, "gelu", batch_first=True, norm_first=True)
    layer = layer.to(device, torch.half).eval()
    has_fake = torch.ops.aten._transformer_encoder_layer_fwd.default in torch._decomp.meta_table
    if not is_alone and not has_fake:
        pytest.skip("this PyTorch breaks the graph at an encoder layer's fast path")

    def function(x):
        return layer.self_attn(x, x, x)[0].contiguous() if is_alone else layer(x)

    with torch.no_grad():
        assert_like_eager(function, torch.randn(2, 37, 64, device=device).half(), **ROUGHLY)
    assert fused_passes() == [True]


def test_the_result_has_the_strides_that_pytorch_gives(device):
    assert_like_eager(windowed, *operands(device), **ROUGHLY)


@pytest.mark.parametrize("shape", [(70, 90), (90,), ()])
def test_a_mask_that_needs_a_gradient_gives_the_layout_of_pytorchs_choice(shape, device):
    """PyTorch's kernel for the CPU takes no such mask, and its plain ops give a dense result."""

    qkv, mask = operands(device, dtype=torch.float32), torch.randn(shape, device=device)
    if device != "cpu" and len(shape) < 2:
        pytest.skip("PyTorch's kernels for a GPU need a mask with two axes")
    assert_like_eager(lambda *own: attend(*own), *qkv, mask.requires_grad_(), atol=1e-4, rtol=1e-4)


def test_one_sequence_of_queries_over_an_empty_batch_of_keys(device):
    q, k, v = operands(device)
    assert_like_eager(lambda *qkv: attend(*qkv), q[:1], k[:0], v[:0])


def test_a_branch_has_its_attention_fused(device):
    def branch(q, k, v):
        return torch.cond(q.abs().sum() > 0, lambda: windowed(q, k, v) * 2, lambda: q * 2)

    qkv = [each.contiguous() for each in operands(device)]
    assert_near(strict(branch, fullgraph=True)(*qkv), windowed(*wide(qkv)) * 2)
    assert any(fused_passes())


def test_the_users_choice_of_kernel_is_respected(device):
    def chosen(*qkv):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return attend(*qkv)

    assert_like_eager(chosen, *operands(device), **ROUGHLY)
    assert ["flash" in name for name in left_to_pytorch()] == [True]


def test_tracing_leaves_pytorchs_op_as_it_was():
    op = torch.ops.aten.scaled_dot_product_attention.default
    before = dict(op.py_kernels)
    strict(windowed)(*operands("cpu"))
    assert before == op.py_kernels


def test_one_head_of_keys_that_is_expanded_from_a_cache_just_written(device):
    def program(q, new, cache):
        keys = cache.expand(-1, 4, -1, -1)
        cache[:, :, 5:6] = new
        return attend(q, keys, keys)

    shapes = (2, 4, 2, 32), (2, 1, 1, 32), (2, 1, 40, 32)
    assert_like_eager(program, *(torch.randn(each, device=device) for each in shapes))
    assert fused_passes() == [True]
