"""A linear with its cross-entropy, taken in chunks."""

import pytest
import torch
from torch.nn import functional

from compiler.frontend.torch_backend import summary
from compiler.frontend.torch_backend.loss import chunk, chunks
from tests.tensors import randn
from tests.torch_backend.comparing import assert_gradients_like_eager, strict


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """A chunk is 16 rows."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 0)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 16)
    monkeypatch.setattr(chunks, "_ROWS", 8)
    calls, op = [], chunks.loss_chunk
    monkeypatch.setattr(
        chunks, "loss_chunk", lambda *given: calls.append(given[0].shape) or op(*given)
    )
    return calls


def operands(classes=40, tokens=19, device="cpu", dtype=torch.float32):
    x, weight, bias = (
        randn(*s, device=device).to(dtype) for s in [(2, tokens, 32), (classes, 32), (classes,)]
    )
    labels = torch.randint(classes, (2, tokens), device=device)
    labels[:, 3::5] = -100
    return x, weight / 4, bias, labels


def plain(x, weight, bias, labels):
    return functional.cross_entropy(
        functional.linear(x, weight).float().flatten(0, 1), labels.view(-1)
    )


def shifted_and_capped(x, weight, bias, labels):
    logits = 3.0 * torch.tanh(functional.linear(x, weight, bias) / 3.0)
    logits = logits[..., :-1, :].contiguous().view(-1, len(weight))
    return functional.cross_entropy(logits, labels[:, 1:].reshape(-1), reduction="sum") / 7


def weighted_and_smoothed(x, weight, bias, labels):
    weights = torch.arange(len(weight), device=x.device) / 10 + 0.5
    logits = (x @ weight.T * 0.5).transpose(1, 2)
    return functional.cross_entropy(
        logits, labels.clamp_min(2), weights, ignore_index=2, label_smoothing=0.2
    )


@pytest.mark.parametrize(
    ("loss", "classes"), [(plain, 40), (shifted_and_capped, 37), (weighted_and_smoothed, 43)]
)
def test_the_loss_and_its_gradients_are_eagers(loss, classes, small_chunks, device):
    assert_gradients_like_eager(loss, *operands(classes, device=device), atol=1e-5, rtol=1e-4)
    assert max(rows for rows, _ in small_chunks) == 16
    assert not any(graph.left for graph in summary().graphs)


@pytest.mark.parametrize("tokens", [32, 100], ids=["narrow_total", "wide_total"])
def test_in_bfloat16_the_error_is_within_twice_eagers(tokens, hopper):
    *floats, labels = operands(72, tokens, hopper, torch.bfloat16)

    def outcome(function, dtype):
        x, weight, bias = (each.to(dtype).detach().requires_grad_() for each in floats)
        return torch.autograd.grad(function(x, weight, bias, labels) * 3, (x, weight))

    exact, eager = outcome(plain, torch.float64), outcome(plain, torch.bfloat16)
    for ours, theirs, right in zip(
        outcome(strict(plain), torch.bfloat16), eager, exact, strict=True
    ):
        assert (ours - right).norm() <= 2 * (theirs - right).norm()


def test_with_every_label_ignored_the_mean_is_nan_and_the_gradients_zero():
    x, weight, bias, labels = operands()
    loss = strict(plain)(x.requires_grad_(), weight, bias, torch.full_like(labels, -100))
    assert loss.isnan()
    assert not torch.autograd.grad(loss, x)[0].any()


def test_a_label_out_of_range_is_an_error():
    x, weight, bias, labels = operands()
    with pytest.raises(IndexError):
        strict(plain)(x, weight, bias, labels.clamp_min(40))


def test_lengths_that_vary_are_traced_again_only_to_add_chunks(small_chunks):
    compiled = strict(plain, dynamic=None)
    for tokens in (19, 21, 30, 9, 40):
        assert_gradients_like_eager(
            plain, *operands(tokens=tokens), compiled=compiled, atol=1e-5, rtol=1e-4
        )
    assert [graph.role for graph in summary().graphs].count("forward") == 3


def test_a_write_between_the_linear_and_the_loss_is_not_seen():
    def loss(x, weight, bias, labels):
        logits = functional.linear(hidden := x * 2, weight)
        hidden.zero_()
        return functional.cross_entropy(logits.flatten(0, 1), labels.view(-1))

    given = operands()
    torch.testing.assert_close(strict(loss)(*given), loss(*given))


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: (functional.cross_entropy(logits, labels), logits),
        lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none"),
        lambda logits, labels: functional.cross_entropy(logits[:, :30], labels.clamp_max(29)),
        lambda logits, labels: functional.cross_entropy(logits[:, :35, ...], labels.clamp_max(29)),
    ],
    ids=["returned_logits", "a_loss_for_each_row", "some_classes", "some_before_an_ellipsis"],
)
def test_other_losses_stay_whole(loss, small_chunks):
    def function(x, weight, bias, labels):
        return loss(functional.linear(x.flatten(0, 1), weight), labels.view(-1))

    given = operands()
    torch.testing.assert_close(strict(function)(*given), function(*given))
    assert not small_chunks


def test_a_bias_of_one_element_is_broadcast():
    x, weight, bias, labels = operands(37)
    given = x, weight, bias[:1], labels
    torch.testing.assert_close(strict(shifted_and_capped)(*given), shifted_and_capped(*given))


def test_pytorchs_form_of_a_chunk_is_the_gradient_of_its_loss():
    x, weight, bias, labels = operands(43)
    x, labels, weights = x[0].requires_grad_(), labels[0].clamp_min(0), randn(40).abs()
    logits = 2 * torch.tanh(
        0.3 * functional.linear(x, weight.requires_grad_(), bias.requires_grad_())
    )
    loss = functional.cross_entropy(
        logits[:, :40], labels % 40, weights, reduction="sum", label_smoothing=0.2
    )
    by_row = labels % 40, 0.8 * weights[labels % 40], torch.full((19,), 0.2 / 40)
    with torch.no_grad():
        losses, *found = chunk.loss_chunk(
            x, weight, bias, *by_row, weights, None, 0.3, 2.0, False, [True] * 3
        )
    expected = loss, *torch.autograd.grad(loss, (x, weight, bias))
    torch.testing.assert_close((losses.sum(), *found), expected)
