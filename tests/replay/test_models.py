"""The suite's models give the same bits with replay as without."""

import pytest
import torch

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
