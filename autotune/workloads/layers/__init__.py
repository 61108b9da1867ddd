"""The suites `layers` and `networks`: PyTorch modules that no scheduler was fitted to.

A module's name says all that is needed to make it again:

| name | is |
| --- | --- |
| `layers_7_42` | chain number 42 of seed 7 |
| `timm/NAME/MODE`, `torchvision/NAME/MODE` | that library's model, in `inference` or `training` |
| `unet/MODE` | a U-Net |

Only `chains.py` and `networks.py` import PyTorch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from autotune.errors import UsageError

SUITE, NETWORKS_SUITE = "layers", "networks"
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
_CHAIN = re.compile(r"layers_([0-9]{1,10})_([0-9]{1,6})")
_NETWORK = re.compile(rf"(unet|(?:timm|torchvision)/[\w.]+)(?:/({'|'.join(MODES)}))?")


@dataclass(frozen=True)
class Subject:
    """A module that has been built, with its one input."""

    module: Any
    input: Any  # which needs a gradient in training, unless it is a network's image
    is_training: bool  # whether a step takes the gradients too
    description: str
    is_network: bool = False

    def step(self, module: Any, input: Any, gradient: Any = None) -> list[Any]:
        """Calls this subject's module, or a form of it. Returns the output, then any gradients."""
        import torch

        with torch.set_grad_enabled(self.is_training):
            output = module(input)
        if not self.is_training:
            return [output]
        gradient = torch.ones_like(output) if gradient is None else gradient
        wanted = [each for each in (input, *module.parameters()) if each.requires_grad]
        gradients = torch.autograd.grad(output, wanted, gradient, materialize_grads=True)
        return [output.detach(), *gradients]


def subjects_named(word: str, seed: int) -> list[str]:
    """The full names that a word of the command line stands for, if it is one of these suites'."""
    if word == SUITE:
        return [f"{SUITE}_{seed}_{number}" for number in range(CHAINS)]
    if word == NETWORKS_SUITE:
        return [f"{network}/{mode}" for network in NETWORKS for mode in MODES]
    if found := _NETWORK.fullmatch(word):
        return [word] if found[2] else [f"{word}/{mode}" for mode in MODES]
    return [word] if _CHAIN.fullmatch(word) else []


def require(name: str) -> None:
    """Raises unless the packages that a subject needs are installed."""
    for package in ("torch", *name.split("/")[:-2]):
        if not find_spec(package):
            raise UsageError(f"{name} needs {package}: run `pip install {package}`")


def make(name: str, device: str, is_small: bool) -> Subject:
    """Builds a subject, with the same weights and input each time. A small one suits the CPU."""
    import torch

    from autotune.workloads.layers import chains, networks

    torch.manual_seed(0)
    if found := _CHAIN.fullmatch(name):
        return chains.draw(int(found[1]), int(found[2]), device, is_small)
    network, _, mode = name.rpartition("/")
    return networks.make(network, mode == "training", device, is_small)
