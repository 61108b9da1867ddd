"""The suites of PyTorch modules, for `torch.compile`: `layers`, `networks` and those below.

A module's name says all that is needed to make it again:

| name | is |
| --- | --- |
| `layers_7_42` | chain number 42 of seed 7 |
| `timm/NAME/MODE`, `torchvision/NAME/MODE` | that library's model, in `inference` or `training` |
| `unet/MODE` | a U-Net |
| `blocks/KIND_SIZE/MODE` | a part of a transformer, such as `swiglu_8b` |
| `attention/KIND_LENGTH/MODE` | attention by itself, such as `alibi_2048` |
| `float8/RECIPE_SIZE/MODE` | an MLP block in 8-bit floats, such as `rowwise_8b` |
| `experts/COUNT/MODE` | a layer of so many experts |

Only the modules that build them import PyTorch.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from autotune.errors import UsageError

SUITE, NETWORKS_SUITE, BLOCKS_SUITE = "layers", "networks", "blocks"
ATTENTION_SUITE, FLOAT8_SUITE, EXPERTS_SUITE = "attention", "float8", "experts"
CHAINS = 150  # of each seed
MODES = ("inference", "training")
NETWORKS = (
    "timm/resnet50",
    "timm/mobilenetv3_large_100",
    "timm/efficientnet_b0",
    "timm/convnext_tiny",
    "timm/densenet121",
    "unet",
)
BLOCKS = tuple(
    f"{BLOCKS_SUITE}/{kind}_{size}"
    for kind in ("swiglu", "rope", "mlp", "lora", "loss")
    for size in ("1b", "8b")
)
FLEX_KINDS = ("bias", "cap", "window", "alibi", "documents")  # the others are SDPA's
ATTENTION = tuple(
    f"{ATTENTION_SUITE}/{kind}_{length}"
    for kind in (*FLEX_KINDS, "plain", "causal", "padded")
    for length in (512, 2048, 4096, 8192)
)
FLOAT8 = tuple(
    f"{FLOAT8_SUITE}/{recipe}_{size}"
    for recipe in ("rowwise", "tensorwise")
    for size in ("1b", "8b")
)
EXPERTS = tuple(f"{EXPERTS_SUITE}/{count}" for count in (32, 64, 128))
MODULES = {  # by suite
    NETWORKS_SUITE: NETWORKS,
    BLOCKS_SUITE: BLOCKS,
    ATTENTION_SUITE: ATTENTION,
    FLOAT8_SUITE: FLOAT8,
    EXPERTS_SUITE: EXPERTS,
}
_CHAIN = re.compile(r"layers_([0-9]{1,10})_([0-9]{1,6})")
OURS = BLOCKS + ATTENTION + FLOAT8 + EXPERTS
_NETWORK = re.compile(
    rf"(unet|{'|'.join(OURS)}|(?:timm|torchvision)/[\w.]+)(?:/({'|'.join(MODES)}))?"
)


@dataclass(frozen=True)
class Subject:
    """A module that has been built, with its one input."""

    module: Any
    input: Any  # which needs a gradient in training, unless it is a network's image
    is_training: bool  # whether a step takes the gradients too
    description: str
    is_large: bool = False  # whether only one may be checked at a time, for want of memory
    by_liger: Callable[[Any, Any], Any] | None = None  # a module's forward, by Liger-Kernel
    uncompiled: Any = None  # a module with the same results, if eager code would use another
    has_sdpa: bool = False  # whether that is a call of `scaled_dot_product_attention`

    @property
    def eager(self) -> Any:
        return self.module if self.uncompiled is None else self.uncompiled

    def step(self, module: Any, input: Any, *gradients: Any) -> list[Any]:
        """Calls this subject's module, or a form of it. Returns the outputs, then any gradients."""
        import torch

        with torch.set_grad_enabled(self.is_training):
            outputs = as_list(module(input))
        if not self.is_training:
            return outputs
        given = gradients or list(map(torch.ones_like, outputs))
        wanted = [each for each in (input, *module.parameters()) if each.requires_grad]
        found = torch.autograd.grad(outputs, wanted, given, materialize_grads=True)
        return [*(each.detach() for each in outputs), *found]


def as_list(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def subjects_named(word: str, seed: int) -> list[str]:
    """The full names that a word of the command line stands for, if it is one of these suites'."""
    if word == SUITE:
        return [f"{SUITE}_{seed}_{number}" for number in range(CHAINS)]
    if names := MODULES.get(word):
        return [f"{name}/{mode}" for name in names for mode in MODES]
    if found := _NETWORK.fullmatch(word):
        return [word] if found[2] else [f"{word}/{mode}" for mode in MODES]
    return [word] if _CHAIN.fullmatch(word) else []


def require(name: str) -> None:
    """Raises unless the packages that a subject needs are installed."""
    libraries = [each for each in name.split("/")[:-2] if each not in MODULES]
    for package in ("torch", *libraries, *["torchao"] * name.startswith(FLOAT8_SUITE)):
        if not find_spec(package):
            raise UsageError(f"{name} needs {package}: run `pip install {package}`")


def make(name: str, device: str, is_small: bool) -> Subject:
    """Builds a subject, with the same weights and input each time. A small one suits the CPU."""
    import torch

    from autotune.workloads.layers import attention, blocks, chains, experts, networks

    torch.manual_seed(0)
    if found := _CHAIN.fullmatch(name):
        return chains.draw(int(found[1]), int(found[2]), device, is_small)
    network, _, mode = name.rpartition("/")
    kind, _, size = network.partition("/")[2].partition("_")
    step = mode == "training", device, is_small
    if network in BLOCKS:
        return blocks.make(kind, size, *step)
    if network in ATTENTION:
        return attention.make(kind, int(size), *step)
    if network in FLOAT8:
        from autotune.workloads.layers import float8  # which imports torchao

        return float8.make(kind, size, *step)
    return experts.make(kind, *step) if network in EXPERTS else networks.make(network, *step)
