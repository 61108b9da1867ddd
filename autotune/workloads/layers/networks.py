"""Whole image networks with random weights, in bfloat16, on images with their channels first."""

from __future__ import annotations

import importlib
import itertools

import torch
from torch import nn

from autotune.errors import UsageError
from autotune.workloads.layers import Subject

_BATCH, _UNET_BATCH = 128, 16


def make(name: str, is_training: bool, device: str, is_small: bool) -> Subject:
    """Builds `unet`, `timm/NAME` or `torchvision/NAME`, with images of its usual size."""
    package, _, architecture = name.partition("/")
    if package == "unet":
        module, batch, side = UNet(8 if is_small else 64), _UNET_BATCH, 256
    else:
        module, batch = _from_library(package, architecture), _BATCH
        side = getattr(module, "pretrained_cfg", {}).get("input_size", [224])[-1]
    batch, side = (2, 64) if is_small else (batch, side)
    for norm in module.modules():
        # A block's last scale often starts at 0, which would make most gradients 0.
        if isinstance(norm, nn.BatchNorm2d) and norm.affine and not norm.weight.any():
            nn.init.constant_(norm.weight, 0.1)
    module.to(device, torch.bfloat16).train(is_training)
    images = torch.randn(batch, 3, side, side, dtype=torch.bfloat16, device=device)
    return Subject(module, images, is_training, f"{batch} images of {side}x{side}", is_large=True)


def _from_library(package: str, architecture: str) -> nn.Module:
    library = importlib.import_module("timm" if package == "timm" else "torchvision.models")
    if architecture not in library.list_models():
        raise UsageError(f"{package} has no model named {architecture}")
    return (library.create_model if package == "timm" else library.get_model)(architecture)


class UNet(nn.Module):  # type: ignore[misc]
    """The U-Net of Ronneberger et al., with padding and BatchNorm as it is now usually written."""

    def __init__(self, width: int, depth: int = 4, classes: int = 2) -> None:
        super().__init__()
        steps = list(itertools.pairwise(width << level for level in range(depth + 1)))
        self.stem, self.head = _two_convolutions(3, width), nn.Conv2d(width, classes, 1)
        self.down = nn.ModuleList(_two_convolutions(thin, wide) for thin, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, thin, 2, 2) for thin, wide in steps[::-1])
        self.merge = nn.ModuleList(_two_convolutions(wide, thin) for thin, wide in steps[::-1])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def _two_convolutions(given: int, made: int) -> nn.Sequential:
    layers = []
    for channels in (given, made):
        layers += [nn.Conv2d(channels, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()]
    return nn.Sequential(*layers)
