"""Draws a chain of three to six ordinary layers, and an input for it.

Each size is as likely to be odd as round. Shapes are followed on PyTorch's `meta` device, and a
layer is drawn again if it does not suit its input or makes too much work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

import torch
from torch import nn
from torch.nn import functional

from autotune.workloads.layers import Subject

Shape: TypeAlias = Sequence[int]

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_ACTIVATIONS = "ReLU GELU SiLU Tanh Sigmoid LeakyReLU Hardswish Mish ELU Softplus Hardtanh"


@dataclass(frozen=True)
class _Scale:
    """How large a chain is. Each pair is the least and the most."""

    inputs: tuple[int, int]  # in elements
    channels: tuple[int, int]
    features: tuple[int, int]
    most_multiplications: int  # in one layer


_LARGE = _Scale((2**20, 2**25), (3, 384), (16, 4096), 2**37)
_SMALL = _Scale((2**9, 2**12), (2, 12), (4, 24), 2**22)


class Function(nn.Module):  # type: ignore[misc]
    """A layer that calls a function on its input, with some more arguments."""

    def __init__(self, function: Callable[..., torch.Tensor], *args: object, **options: object):
        super().__init__()
        self.function, self.args, self.options = function, args, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.args, **self.options)

    def __repr__(self) -> str:
        given = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.options.items())]
        return f"{self.function.__name__}({', '.join(given)})"


class Weighted(nn.Module):  # type: ignore[misc]
    """A layer that adds a parameter to its input, or multiplies by one."""

    def __init__(self, function: Callable[..., torch.Tensor], shape: Shape) -> None:
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.empty(shape))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, self.weight)

    def __repr__(self) -> str:
        return f"{self.function.__name__}(parameter{list(self.weight.shape)})"


class Skip(nn.Module):  # type: ignore[misc]
    """A layer whose result is joined to its own input: added, multiplied or concatenated."""

    def __init__(self, join: Callable[..., torch.Tensor], layer: nn.Module) -> None:
        super().__init__()
        self.join, self.layer = join, layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.join(x, self.layer(x))

    def __repr__(self) -> str:
        return f"{self.join.__name__}(x, {self.layer})"


def cat_channels(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, y], 1)


def cat_last(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, y], -1)


def transposed_copy(x: torch.Tensor, first: int, second: int) -> torch.Tensor:
    return x.transpose(first, second).contiguous()


def draw(seed: int, number: int, device: str, is_small: bool) -> Subject:
    """One chain of a seed. Those with even numbers have a convolution, and the others have none."""
    rng = Random(f"{seed} {number}")
    dtype = rng.choice([torch.bfloat16, torch.float32])
    is_training, has_channels_last = rng.random() < 0.5, rng.random() < 0.5
    with torch.device("meta"):
        shape, layers = _Drawer(rng, _SMALL if is_small else _LARGE).chain(number % 2 == 0)
    module = nn.Sequential(*layers).to_empty(device=device)
    for layer in module.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    # Without gradients, half the chains still use their batch's statistics, as a new module does.
    module.to(dtype).train(is_training or rng.random() < 0.5)
    x = torch.randn(shape, dtype=dtype, device=device)
    words = [f"{str(dtype).removeprefix('torch.')}{list(shape)}"]
    if has_channels_last and (layout := _FORMATS.get(x.ndim)):
        x, words = x.contiguous(memory_format=layout), [*words, "channels last"]
        for weight in (each for each in module.parameters() if each.ndim == x.ndim):
            weight.data = weight.data.contiguous(memory_format=layout)
    words.append("with gradients" if is_training else "train()" if module.training else "eval()")
    description = f"{', '.join(words)}: {' > '.join(map(repr, layers))}"
    return Subject(module, x.requires_grad_(is_training), is_training, description)


class _Drawer:
    """Draws sizes and layers. Each method that takes a shape gives a layer for such an input."""

    def __init__(self, rng: Random, scale: _Scale) -> None:
        self.rng, self.scale = rng, scale

    def chain(self, convolves: bool) -> tuple[Shape, list[nn.Module]]:
        """An input's shape, and the layers for it."""
        shape, count = self._input(convolves), self.rng.randint(3, 6)
        kinds: dict[Callable[[Shape], nn.Module], float] = {
            self.activation: 5,
            self.norm: 4,
            self.convolution: 2 * convolves,
            self.linear: 0.5 if convolves else 2,
            self.pool: 2,
            self.arithmetic: 2,
            self.reduction: 1.5,
            self.rearrangement: 1.5,
            functools.partial(self.skip, convolves): 1.5,
        }
        layers, x = list[nn.Module](), torch.empty(shape)
        first_convolution = self.rng.choice([0, 0, 1]) if convolves else None
        while len(layers) < count:
            is_due = len(layers) == first_convolution
            (kind,) = self.rng.choices([*kinds], [*kinds.values()])
            try:
                result = (layer := (self.convolution if is_due else kind)(x.shape))(x)
            except (AttributeError, RuntimeError, ValueError):  # there is no such layer for x
                continue
            is_last, is_early = len(layers) == count - 1, len(layers) < (first_convolution or 0)
            if self._suits(layer, result, is_last) and not (is_early and result.ndim < 3):
                layers, x = [*layers, layer], result
        return shape, layers

    def _suits(self, layer: nn.Module, result: torch.Tensor, is_last: bool) -> bool:
        """Whether a layer's work is within bounds, and it leaves enough for any further layer."""
        (least, most), size = self.scale.inputs, int(result.numel())
        weights = [each for each in layer.parameters() if each.ndim > 1]
        work = size * max((int(each[0].numel()) for each in weights), default=1)
        is_enough = is_last or (result.ndim > 1 and size >= least // 64)
        is_bounded = 1 < size <= 2 * most and all(each.numel() <= most for each in weights)
        return is_enough and is_bounded and work <= self.scale.most_multiplications

    def _between(self, least: float, most: float) -> float:
        return math.exp(self.rng.uniform(math.log(least), math.log(most)))

    def _size(self, near: float) -> int:
        """A size near this one: odd, or else a power of two or 3 or 7 times one."""
        if self.rng.random() < 0.5:
            return max(round(near) | 1, 3)
        sizes = [each << power for each in (2, 3, 7) for power in range(24)]
        return min((each for each in sizes if each % 2 == 0), key=lambda each: abs(each - near))

    def _input(self, convolves: bool) -> Shape:
        rank = self.rng.choice([3, 4, 4, 4, 4, 5] if convolves else [2, 2, 3, 3, 4, 4, 4, 5])
        elements = self._between(*self.scale.inputs)
        second = self._size(self._between(*(self.scale.channels, self.scale.features)[rank == 2]))
        if rank == 2:
            return self._size(elements / second), second
        images = self._between(2, max(min(256, elements / second / 7 ** (rank - 2)), 2))
        side = (elements / second / images) ** (1 / (rank - 2))
        sides = [self._size(max(side * self._between(0.7, 1.4), 4)) for _ in range(rank - 2)]
        return self._size(images), second, *(sides[:1] * len(sides) if self._either() else sides)

    def _either(self) -> bool:
        return self.rng.random() < 0.5

    def _axis(self, shape: Shape) -> int:
        return self.rng.choice([1, len(shape) - 1, self.rng.randrange(len(shape))])

    def convolution(self, shape: Shape, keeps_shape: bool = False) -> nn.Module:
        rng, given, rank = self.rng, shape[1], len(shape) - 2
        made = given if keeps_shape else self._size(self._between(*self.scale.channels))
        kind = rng.choice(["plain"] * 4 + ["1x1", "1x1", "depthwise", "grouped", "transposed"])
        taps = 1 if kind == "1x1" else rng.choice([3, 3, 3, 5, 7][: 7 - rank])
        stride = 1 if keeps_shape else rng.choice([1, 1, 1, 2])
        dilation, groups = rng.choice([1] * 7 + [2]) if taps > 1 else 1, 1
        if kind == "depthwise":
            made = groups = given
        elif kind == "grouped":
            groups = self._divisor(given, 32)
            made = -(-made // groups) * groups
        elif kind == "transposed" and not keeps_shape:
            taps, stride = rng.choice([(2, 2), (3, 2), (4, 2), (3, 1)])
        padding = dilation * ((taps - 1) // 2) if keeps_shape or rng.random() < 0.7 else 0
        layer = getattr(nn, f"Conv{'Transpose' * (kind == 'transposed')}{rank}d")
        options = {"dilation": dilation, "groups": groups, "bias": rng.random() < 0.7}
        return layer(given, made, taps, stride, padding, **options)

    def _divisor(self, number: int, most: int) -> int:
        return self.rng.choice([n for n in range(2, most + 1) if number % n == 0] or [1])

    def linear(self, shape: Shape, keeps_shape: bool = False) -> nn.Module:
        made = shape[-1] if keeps_shape else self._size(self._between(*self.scale.features))
        return nn.Linear(shape[-1], made, bias=self.rng.random() < 0.8)

    def norm(self, shape: Shape) -> nn.Module:
        channels, rank, axis = shape[1], len(shape) - 2, self._axis(shape)
        kinds: list[Callable[[], nn.Module]] = [
            lambda: getattr(nn, f"BatchNorm{max(rank, 1)}d")(channels),
            lambda: getattr(nn, f"BatchNorm{max(rank, 1)}d")(channels),
            lambda: getattr(nn, f"InstanceNorm{rank}d")(channels, affine=self._either()),
            lambda: nn.GroupNorm(self._divisor(channels, min(channels // 2, 32)), channels),
            lambda: nn.LayerNorm(shape[-1] if self.rng.random() < 0.8 else list(shape[1:])),
            lambda: self.rng.choice(
                [nn.RMSNorm(shape[-1]), Function(functional.normalize, 2, axis)]
            ),
            lambda: self.rng.choice([nn.Softmax, nn.LogSoftmax])(axis),
        ]
        return self.rng.choice(kinds)()

    def pool(self, shape: Shape) -> nn.Module:
        kind, rank = self.rng.choice(["Max", "Avg"]), len(shape) - 2
        if (chance := self.rng.random()) < 0.2:
            return getattr(nn, f"AdaptiveAvgPool{rank}d")(self.rng.choice([1, 1, 4, 7]))
        if chance < 0.3 and rank == 2:
            return nn.Upsample(scale_factor=2, mode=self.rng.choice(["nearest", "bilinear"]))
        window = self.rng.choice([(2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1), (4, 4, 0), (4, 1, 2)])
        return getattr(nn, f"{kind}Pool{rank}d")(*window)

    def activation(self, shape: Shape) -> nn.Module:
        return getattr(nn, self.rng.choice(_ACTIVATIONS.split()))()

    def arithmetic(self, shape: Shape) -> nn.Module:
        function = self.rng.choice([torch.add, torch.mul])
        if self._either():
            return self.rng.choice([Function(function, 0.5), Function(torch.clamp, -1.0, 1.0)])
        channels = [shape[1], *[1] * (len(shape) - 2)]
        return Weighted(function, self.rng.choice([channels, shape[-1:]]))

    def reduction(self, shape: Shape) -> nn.Module:
        kinds = [torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.var]
        is_spatial = len(shape) > 3 and self.rng.random() < 0.25
        axes = tuple(range(2, len(shape))) if is_spatial else self._axis(shape)
        return Function(self.rng.choice(kinds), axes, keepdim=self._either())

    def rearrangement(self, shape: Shape) -> nn.Module:
        if len(shape) > 2 and self.rng.random() < 0.3:
            return nn.Flatten(self.rng.randint(1, len(shape) - 2))
        axes = self.rng.sample(range(len(shape) > 2, len(shape)), 2)
        return Function(self.rng.choice([torch.transpose, transposed_copy]), *axes)

    def skip(self, convolves: bool, shape: Shape) -> nn.Module:
        weighted = self.convolution if convolves else self.linear
        kinds: list[Callable[[Shape], nn.Module]] = [self.activation, self.norm]
        kinds.append(functools.partial(weighted, keeps_shape=True))
        join = self.rng.choice([torch.add, torch.add, torch.mul, cat_channels, cat_last])
        return Skip(join, self.rng.choice(kinds)(shape))
