"""The `models` suite's small configurations, and two pretrained models."""

import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch
import transformers

from autotune.workloads.models import LARGE_BATCHES, MODELS
from compiler.frontend.torch_backend import summary
from compiler.frontend.torch_backend.summaries import programs
from tests.torch_backend.comparing import strict

_VISION = "datasets models models.feature_extraction ops ops.misc transforms transforms.functional"


@pytest.fixture(scope="module", autouse=True)
def _timm_without_torchvision():
    """timm imports torchvision, which its models do not use and a CPU build may not have."""
    if importlib.util.find_spec("torchvision") or "timm" in sys.modules:
        return
    names = ["torchvision", *(f"torchvision.{each}" for each in _VISION.split())]
    sys.modules.update({name: mock.MagicMock(FrozenBatchNorm2d=type("", (), {})) for name in names})
    try:
        importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]


def small(name, device, dtype):
    """Dropout draws other masks than eager's."""
    instance = MODELS[name].make(device, dtype, is_small=True)
    for each in instance.module.modules():
        if isinstance(each, torch.nn.Dropout):
            each.p = 0.0
    return instance


def outcomes(instance, module):
    """The logits or the loss, any gradients, and the buffers."""
    seen = []
    forward = instance.forward
    recording = type(instance)(instance.module, lambda m: seen.append(forward(m)) or seen[0])
    return [*recording.step(module), seen[0], *instance.module.buffers()]


@pytest.mark.parametrize("name", [each.name for each in LARGE_BATCHES])
def test_a_small_model_gives_eagers_outputs_and_gradients(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    ours, theirs = (small(name, device, "float32") for _ in range(2))
    compiled = strict(ours.module)
    for _ in range(2):  # the second step sees the first one's statistics, or its cache
        found, expected = outcomes(ours, compiled), outcomes(theirs, theirs.module)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_stride=True)
    assert summary().fused_share >= 0.95


@pytest.mark.parametrize("name", ["gpt2_training", "llama_decode", "resnet50_inference"])
def test_a_small_model_in_bfloat16_is_as_near_to_float32_as_eager_is(name, device):
    ours, theirs, finer = (small(name, device, "bfloat16") for _ in range(3))
    exact = torch.cat([each.flatten().float() for each in _in_float32(finer)])
    errors = [
        (torch.cat([each.flatten() for each in instance.step(module)]) - exact).norm()
        for instance, module in ((ours, strict(ours.module)), (theirs, theirs.module))
    ]
    assert errors[0] < 1.5 * errors[1]


def _in_float32(instance):
    """The same rounded weights and inputs."""

    def widen(_, args, kwargs):
        for layer in getattr(kwargs.get("past_key_values"), "layers", ()):
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return tuple(each.float() if each.is_floating_point() else each for each in args), kwargs

    instance.module.float().register_forward_pre_hook(widen, with_kwargs=True)
    return instance.step(instance.module)


def attention_kernels_after_generating(kind, name, text, count):
    """Checks the tokens against eager's, and counts the kernels of the last token's step."""
    try:
        model = kind.from_pretrained(name)
        prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    except OSError as error:
        if os.environ.get("FUSETUNE_TEST_HUB") == "required":
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    expected = model.generate(**prompt, **settings, pad_token_id=0)
    for each in model.parameters():  # the file is mapped as it is, at odd addresses
        each.data = each.data.clone()
    for each in (model, model.get_encoder())[: 1 + model.config.is_encoder_decoder]:
        each.forward = strict(each.forward)
    assert model.generate(**prompt, **settings, pad_token_id=0).tolist() == expected.tolist()
    return sum(each.name == "fused_attention" for each in programs()[-1].kernels)


def test_pretrained_distilgpt2_generates_eagers_tokens():
    kind = transformers.AutoModelForCausalLM
    assert attention_kernels_after_generating(kind, "distilbert/distilgpt2", "A GPU is", 16) == 6
    assert summary().graphs[-1].fused["aten.native_layer_norm"] == 13


def test_pretrained_t5_generates_eagers_tokens():
    kind, text = transformers.AutoModelForSeq2SeqLM, "translate English to German: A GPU is fast."
    assert attention_kernels_after_generating(kind, "google-t5/t5-small", text, 10) == 12
