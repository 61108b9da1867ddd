"""The `models` suite: whole models with random weights, for `torch.compile`.

    python -m autotune.workloads.models NAME DEVICE

That runs one step with the backend, which is how the other commands find a model's fusions.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias

from autotune.errors import UsageError

if TYPE_CHECKING:  # a second process's clock must count the import of `compiler`
    from compiler.runtime.arrays import Array

SUITE = "models"
_LOSS_ALONE = "_loss"

Module: TypeAlias = Any  # a torch.nn.Module, compiled or not


@dataclass(frozen=True)
class Instance:
    """A model that has been built, with its inputs."""

    module: Module
    forward: Callable[[Module], Array]  # calls a module for its logits, or in training its loss
    rewind: Callable[[], object] = lambda: None  # undoes what steps have added to a cache

    def step(self, module: Module) -> list[Array]:
        """Runs one step of `module`, which is this instance's own or a compiled form of it.

        Returns the logits, or in training the gradients.
        """
        import torch

        if not self.module.training:
            with torch.no_grad():
                return [self.forward(module)]
        self.module.zero_grad()
        self.forward(module).backward()
        return [each.grad for each in self.module.parameters() if each.grad is not None]


@dataclass(frozen=True)
class Model:
    """A workload of the `models` suite: an architecture, a mode and the size of its inputs."""

    family: str
    mode: str  # "training", or some kind of inference
    batch: int
    length: int  # in tokens, or an image's side
    suffix: str = ""  # tells apart the workloads of one model and mode

    @property
    def name(self) -> str:
        return f"{self.family}_{self.mode}{self.suffix}"

    @property
    def package(self) -> str:
        return "timm" if self.family in ("vit", "resnet50") else "transformers"

    @property
    def summary(self) -> str:
        if self.package == "timm":
            return f"{self.batch} image{'s' * (self.batch > 1)} of {self.length}x{self.length}"
        return f"{self.batch} x {'1 token after ' * (self.mode == 'decode')}{self.length} tokens"

    def require(self) -> None:
        require_packages(self.name, self.package)

    def make(self, device: str, dtype: str = "bfloat16", is_small: bool = False) -> Instance:
        """Builds the model, with the same weights and inputs each time.

        A small one has a few thin layers and small inputs.
        """
        import torch

        torch.manual_seed(0)
        library = importlib.import_module(self.package)
        with torch.device(device):
            module = _FAMILIES[self.family](library, is_small)
            module.to(getattr(torch, dtype)).train(self.mode == "training")
            batch, length = (4, 64) if is_small else (self.batch, self.length)
            if self.package == "timm":
                images = torch.randn(batch, 3, length, length, dtype=getattr(torch, dtype))
                return _classifier(module, images, torch.randint(module.num_classes, (batch,)))
            tokens = torch.randint(module.config.vocab_size, (batch, length))
        if self.mode == "decode":
            return _decoder(module, tokens, library.StaticCache(module.config, 2 * length))
        # Compiled without a mask, BERT makes one that sends its attention down the slowest path.
        options = {"attention_mask": torch.ones_like(tokens)} if self.family == "bert" else {}
        if self.suffix == _LOSS_ALONE:
            return Instance(_loss_alone(module), lambda called: called(tokens))
        if self.mode == "training":
            return Instance(module, lambda called: called(tokens, labels=tokens, **options).loss)
        options |= {"use_cache": True, "logits_to_keep": 1} if self.mode == "prefill" else {}
        return Instance(module, lambda called: called(tokens, **options).logits)


def require_packages(workload: str, library: str) -> None:
    """Raises unless PyTorch and a workload's library of models are installed."""
    for package in ("torch", library):
        if not find_spec(package):
            raise UsageError(f"{workload} needs {package}: run `pip install {package}`")


def _classifier(module: Module, images: Array, labels: Array) -> Instance:
    from torch.nn.functional import cross_entropy

    if module.training:
        return Instance(module, lambda called: cross_entropy(called(images), labels))
    return Instance(module, lambda called: called(images))


def _loss_alone(model: Module) -> Module:
    """A language model that returns only its loss, so that no compiler need keep the logits."""
    import torch

    class LossAlone(torch.nn.Module):  # type: ignore[misc]
        def forward(self, tokens: Array) -> Array:
            return self.model(tokens, labels=tokens).loss

    (wrapper := LossAlone()).model = model
    return wrapper


def _decoder(module: Module, prompt: Array, cache: Any) -> Instance:
    import torch

    with torch.no_grad():
        module(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
    token = prompt[:, -1:].contiguous()
    return Instance(
        module,
        lambda called: called(token, past_key_values=cache, use_cache=True).logits,
        lambda: [layer.cumulative_length.fill_(prompt.shape[1]) for layer in cache.layers],
    )


def _gpt2(transformers: Any, is_small: bool) -> Module:
    small = {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 257} if is_small else {}
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **small)
    return transformers.GPT2LMHeadModel(config)


def small_layers(is_small: bool) -> dict[str, int]:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 250}
    return {"num_hidden_layers": 2, "num_attention_heads": 4, **sizes} if is_small else {}


def _bert(transformers: Any, is_small: bool) -> Module:
    return transformers.BertForMaskedLM(transformers.BertConfig(**small_layers(is_small)))


def _llama(transformers: Any, is_small: bool) -> Module:
    """A Llama with the sizes of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    sizes |= {"num_hidden_layers": 16, "num_attention_heads": 32, **small_layers(is_small)}
    config = transformers.LlamaConfig(
        num_key_value_heads=2 if is_small else 8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config)


def _mixtral(transformers: Any, is_small: bool) -> Module:
    """A Mixtral with the sizes of Granite 3 1B-A400M: a token takes 8 of 32 small experts."""
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "vocab_size": 49152}
    sizes |= {"num_hidden_layers": 24, "num_attention_heads": 16, **small_layers(is_small)}
    config = transformers.MixtralConfig(
        num_key_value_heads=2 if is_small else 8,
        num_local_experts=4 if is_small else 32,
        num_experts_per_tok=2 if is_small else 8,
        experts_implementation="grouped_mm",
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    return transformers.MixtralForCausalLM(config)


def _vit(timm: Any, is_small: bool) -> Module:
    small = {"img_size": 64, "depth": 2, "embed_dim": 48, "num_heads": 4, "num_classes": 10}
    return timm.create_model("vit_base_patch16_224", **(small if is_small else {}))


def _resnet50(timm: Any, is_small: bool) -> Module:
    """timm's ResNet-50, with each block's last scale at 0.1: timm's 0 makes most gradients 0."""
    small = {"layers": (2, 1, 1, 1), "channels": (8, 8, 8, 8), "num_classes": 10}
    module = timm.create_model("resnet50", **(small if is_small else {}))
    for name, scale in module.named_parameters():
        if name.endswith("bn3.weight"):
            scale.data.fill_(0.1)
    return module


_FAMILIES = {
    "gpt2": _gpt2,
    "bert": _bert,
    "llama": _llama,
    "mixtral": _mixtral,
    "vit": _vit,
    "resnet50": _resnet50,
}

LARGE_BATCHES = (
    Model("gpt2", "inference", 8, 1024),
    Model("gpt2", "training", 8, 1024),
    Model("bert", "inference", 32, 512),
    Model("bert", "training", 32, 512),
    Model("llama", "prefill", 2, 2048),
    Model("llama", "decode", 8, 512),
    Model("llama", "training", 2, 2048),
    Model("llama", "training", 2, 2048, _LOSS_ALONE),
    Model("mixtral", "training", 2, 2048),
    Model("vit", "inference", 64, 224),
    Model("vit", "training", 64, 224),
    Model("resnet50", "inference", 128, 224),
    Model("resnet50", "training", 128, 224),
)
# The GPU runs these steps faster than the CPU can launch their kernels one by one.
SMALL_BATCHES = (
    Model("vit", "inference", 1, 224, "_single"),
    Model("resnet50", "inference", 1, 224, "_single"),
    Model("bert", "training", 8, 128, "_short"),
    Model("llama", "decode", 1, 512, "_single"),
)
MODELS = {each.name: each for each in (*LARGE_BATCHES, *SMALL_BATCHES)}
# The words for several models. The whole suite also has the jobs of `varying.py`.
GROUPS = {
    SUITE: tuple(MODELS.values()),
    "models_fixed": tuple(MODELS.values()),
    "models_large": LARGE_BATCHES,
    "models_small": SMALL_BATCHES,
}


def models_named(word: str) -> list[Model]:
    """The models that a word of the command line names: a group, one or none."""
    return [MODELS[word]] if word in MODELS else list(GROUPS.get(word, ()))


def _run_once(name: str, device: str) -> None:
    import torch

    from compiler.frontend.torch_backend import backend

    instance = MODELS[name].make(device, is_small=device == "cpu")
    instance.step(torch.compile(instance.module, backend=backend))


if __name__ == "__main__":
    _run_once(*sys.argv[1:])
