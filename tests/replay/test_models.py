"""The suite's models give the same bits with replay as without."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from autotune.workloads.models import MODELS
from compiler.frontend.torch_backend import summary


@pytest.mark.parametrize("name", ["bert_training", "llama_decode", "resnet50_training"])
def test_a_model_is_unchanged(name, device, replays, monkeypatch):
    pytest.importorskip(MODELS[name].package)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    results = {}
    for cudagraphs in (False, True):
        instance = MODELS[name].make(device, is_small=True)
        options = {"strict": True, "cudagraphs": cudagraphs}
        compiled = torch.compile(instance.module, backend="fusetune", options=options)
        steps = ([each.cpu().clone() for each in instance.step(compiled)] for _ in range(8))
        results[cudagraphs] = [*steps, *instance.module.buffers()]
    torch.testing.assert_close(results[True], results[False], rtol=0, atol=0)
    assert replays
    assert all(each.replay.graphs for each in summary().graphs[-1:])
    assert "capturing it failed" not in str(summary())


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_kernel_of_attention_is_unchanged_and_only_dropout_splits(kernel, dropout, replays):
    def loss(x, weights):
        for each in weights:
            q, k, v = (x @ each).softmax(-1).mul(99).chunk(3, -1)
            x = torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
            x = (x @ each[:, :64]).softmax(-1) * 9
        return x.float().square().sum()

    like = {"device": "cuda", "dtype": torch.bfloat16}
    x, results = torch.randn(2, 2, 48, 64, **like), {}
    weights = [torch.randn(64, 192, **like).div(8).requires_grad_() for _ in range(2)]
    for cudagraphs in (False, True):
        compiled = torch.compile(loss, backend="fusetune", options={"cudagraphs": cudagraphs})
        torch.manual_seed(0)
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            steps = (torch.autograd.grad(compiled(x, weights), weights) for _ in range(20))
            results[cudagraphs] = [[each.cpu() for each in step] for step in steps]
    torch.testing.assert_close(results[True], results[False], rtol=0, atol=0)
    forward, backward = (each.replay for each in summary().graphs[-2:])
    assert replays
    assert forward.why_not is backward.why_not is None
    assert bool(forward.splits) == bool(dropout)
    assert bool(backward.splits) == bool(dropout and kernel == "EFFICIENT_ATTENTION")
