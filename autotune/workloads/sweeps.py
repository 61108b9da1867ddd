"""The sweeps that the shipped defaults are learned from: the suites' programs at random sizes.

Sizes are spread evenly in their logarithms, since a default must serve small problems as well as
large ones. Most widths are those that models have, and the others are any number.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from autotune.workloads import normalizations as norms
from autotune.workloads import programs, projections
from autotune.workloads.matmuls import LAYOUTS, product
from autotune.workloads.workload import Workload, dense
from compiler.frontend.fuse import trace
from compiler.ir.dtypes import DataType
from compiler.passes.concretize import ArraySpec

_Call: TypeAlias = tuple[Any, ...]  # a program and its arguments

_FLOAT, _BOOL = DataType.Float, DataType.Bool
_ELEMENTS = (2**15, 2**26)
_MULTIPLICATIONS, _MOST_IN_A_MATRIX = (2**22, 2**36), 2**26


class _Draw(random.Random):
    """Draws sizes, and for each problem one dtype."""

    def start(self) -> None:
        self.dtype = self.choice([DataType.BFloat16] * 5 + [DataType.Half] + [_FLOAT] * 3)

    def array(self, *shape: int) -> ArraySpec:
        return dense(*shape, dtype=self.dtype)

    def between(self, low: float, high: float) -> int:
        return round(low * math.pow(high / low, self.random()))

    def width(self, low: int, high: int, odd_share: float = 0.2) -> int:
        size = self.between(low, high)
        if self.random() < odd_share:
            return size
        unit = max(2 ** (size.bit_length() - self.choice([1, 2, 3, 4])), min(low, 8))
        return max(size // unit, 1) * unit

    def count(self, each: int) -> int:
        """Of things of so many elements."""
        wanted = self.between(max(_ELEMENTS[0], each), max(_ELEMENTS[1], each)) // each
        return wanted if self.random() < 0.5 else 2 ** (wanted.bit_length() - 1)

    def matrix(self, low: int = 16, high: int = 2**15) -> ArraySpec:
        width = self.width(low, high)
        return self.array(self.count(width), width)

    def images(self, may_be_channels_last: bool = True) -> ArraySpec:
        channels = 32 * self.width(1, 32, 0)
        side = self.choice([7, 8, 13, 14, 16, 28, 32, 55, 56, 64, 112])
        x = self.array(min(self.count(channels * side * side), 256), channels, side, side)
        if may_be_channels_last and self.random() < 0.5:
            return replace(x, strides=(side * side * channels, 1, side * channels, channels))
        return x


def _pointwise(d: _Draw) -> Iterator[_Call]:
    x, images, heads = d.matrix(), d.images(), d.width(32, 256, 0)
    (rows, width), channels = x.shape, d.array(images.shape[1])
    yield programs.bias_gelu, x, d.array(width), d.choice(["none", "tanh"])
    yield programs.silu_gate, x, x
    yield programs.residual_scale_shift, x, x, d.array(rows, 1), d.array(width)
    yield programs.bias_dropout_add, x, d.array(width), dense(*x.shape, dtype=_BOOL), x, 0.1
    yield programs.scale_shift_relu, images, channels, channels
    yield programs.logit_softcap, x, 30.0
    yield programs.adam_step, *[dense(rows, width // 2, dtype=_FLOAT)] * 4, 1e-3, 10
    yield programs.rope, d.array(16, n := d.count(16 * heads), heads), *[d.array(n, heads)] * 2
    yield programs.pad, x, (d.choice([0, 1, 8]), d.between(1, 64))
    yield programs.cat, x, *[d.array(rows, d.width(4, width))] * 2


def _transpose(d: _Draw) -> Iterator[_Call]:
    x = d.matrix(8)
    across = d.array(*reversed(x.shape))
    yield programs.transposing_add, x, across
    yield programs.transposing_add, across, x
    yield programs.to_channels_last, d.images(may_be_channels_last=False)
    yield programs.transposed, d.choice([x, across])


def _reduction(d: _Draw) -> Iterator[_Call]:
    x, wide, logits = d.matrix(4, 2**18), d.matrix(256), d.matrix(256, 2**18)
    yield norms.total, x, (1,)
    yield norms.total, d.matrix(8), (0,)
    yield norms.total, x, (0, 1)
    yield norms.total, d.images(), d.choice([(2, 3), (0, 2, 3)])
    yield norms.variance, x, (1,)
    yield norms.variance, d.images(), (0, 2, 3)
    yield norms.cross_entropy, logits, dense(logits.shape[0], dtype=DataType.Int)
    yield norms.bias_gelu_backward, wide, wide, d.array(wide.shape[1])


def _normalization(d: _Draw) -> Iterator[_Call]:
    x, long, logits = d.matrix(32, 2**14), d.matrix(16, 2**18), d.matrix(256, 2**18)
    weight, saved = d.array(x.shape[1]), dense(x.shape[0], 1, dtype=_FLOAT)
    images, latents, tokens = d.images(), d.images(may_be_channels_last=False), d.width(32, 1024)
    channels = dense(images.shape[1], dtype=_FLOAT)
    scores = d.array(d.count(4 * tokens**2), 4, tokens, tokens)
    yield norms.layer_norm, x, weight, weight
    yield norms.rms_norm, x, weight
    yield norms.add_rms_norm, x, x, weight
    yield norms.dropout_add_layer_norm, x, x, weight, weight, 0.1
    yield norms.softmax, long, (-1,)
    yield norms.softmax, x, (d.choice([0, -1]),)
    yield norms.masked_softmax, scores, dense(scores.shape[0], 1, 1, tokens, dtype=_BOOL), 0.125
    yield norms.batch_norm, images, channels, channels
    yield norms.group_norm_silu, latents, *[d.array(latents.shape[1])] * 2, (32,)
    yield norms.layer_norm_backward, x, x, weight, saved, saved
    yield norms.rms_norm_backward, x, x, weight, saved
    yield norms.softmax_backward, long, long, (d.choice([0, -1, -1, -1]),)
    yield norms.cross_entropy_with_gradient, logits, dense(logits.shape[0], dtype=DataType.Int)
    yield norms.batch_norm_backward, images, images, channels, channels, channels


def _matmul(d: _Draw) -> Iterator[_Call]:
    """All in bfloat16, which is as fast as float16, so that there are fewer mainloops to build."""
    m, n, k = _product_sizes(lambda: (d.width(1, 2**15), *_layer(d)))
    x, w, hidden, bias = dense(m, k), dense(n, k), dense(m, n), dense(n)
    yield projections.biased, x, w, bias
    yield projections.gelu, x, w, bias, d.choice(["none", "tanh"])
    yield projections.residual, x, w, hidden, bias
    yield d.choice(
        [
            (projections.training_gelu, x, w, bias, "tanh"),
            (projections.gelu_gradient, x, dense(k, n), hidden),
        ]
    )
    yield product, x, _columns_first(dense(k, n))
    for layout in LAYOUTS:
        m, n, k = _product_sizes(lambda: (8 * d.width(1, 2**13, 0.5) for _ in range(3)))
        if d.random() < 0.5:
            m, n, k = _product_sizes(lambda: (*_layer(d), d.width(128, 2**15, 0)))
            m, k = (m, k) if layout == "NT" else (k, m)
        batch = [d.between(2, 128)] * (m * n * k < 2**28 and d.random() < 0.5)
        a, b = dense(*batch, m, k), dense(*batch, k, n)
        a, b = (e if t == "T" else _columns_first(e) for e, t in zip((a, b), layout, strict=True))
        yield product, a, b


def _layer(d: _Draw) -> tuple[int, int]:
    return d.width(128, 2**14, 0), d.width(128, 2**14, 0)


def _product_sizes(draw: Callable[[], Iterable[int]]) -> tuple[int, int, int]:
    low, high = _MULTIPLICATIONS
    while True:
        m, n, k = draw()
        if low <= m * n * k <= high and max(m * n, m * k, n * k) <= _MOST_IN_A_MATRIX:
            return m, n, k


def _columns_first(x: ArraySpec) -> ArraySpec:
    return replace(x, strides=(*x.strides[:-2], 1, x.shape[-2]))


# For each scheduler, its programs and the number of workloads.
SWEEPS: dict[str, tuple[Callable[[_Draw], Iterator[_Call]], int]] = {
    "sweep_pointwise": (_pointwise, 60),
    "sweep_transpose": (_transpose, 85),
    "sweep_reduction": (_reduction, 160),
    "sweep_normalization": (_normalization, 503),
    "sweep_matmul": (_matmul, 306),
}


@functools.cache
def sweep(name: str, seed: int = 0) -> list[Workload]:
    """Its programs take turns, each at sizes of its own."""
    (calls_of, count), draw, workloads = SWEEPS[name], _Draw(f"{name} {seed}"), []
    for number in range(count):
        draw.start()
        calls = list(calls_of(draw))
        function, *arguments = calls[number % len(calls)]
        fusion = trace(function, arguments).fusion
        label = f"{name}_{number}_{function.__name__}"
        workloads.append(Workload(label, fusion, tuple(arguments), function))
    return workloads
