"""The sweeps that the shipped defaults are learned from: many programs, at random sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from autotune.workloads import everyday, programs, projections, quantized
from autotune.workloads import normalizations as norms
from autotune.workloads.matmuls import LAYOUTS, matmul
from autotune.workloads.sizes import Draw
from autotune.workloads.workload import Workload, dense
from compiler.frontend.fuse import trace
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType

_Call: TypeAlias = tuple[Any, ...]  # a program and its arguments
_Calls: TypeAlias = Callable[[Draw], Iterator[_Call]]

_FLOAT, _BOOL = DataType.Float, DataType.Bool
_FEWEST_MULTIPLICATIONS, _MOST_IN_A_MATRIX = 2**22, 2**26
_WORDS, _LARGE = 8192, 2**23


def _pointwise(d: Draw) -> Iterator[_Call]:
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


def _everyday_pointwise(d: Draw) -> Iterator[_Call]:
    x, wide, size = d.matrix(), d.matrix(128, 2**13), d.width(32, 256, 0)
    (rows, width), heads, tokens = wide.shape, d.width(4, 32, 0), d.width(16, 1024)
    batch = d.count(heads * tokens * size)
    yield everyday.add, x, x
    yield everyday.narrowed, dense(*x.shape, dtype=_FLOAT)
    yield everyday.silu_gate_backward, x, x, x
    yield everyday.packed_gate, d.array(rows, width // 2 * 2)
    yield everyday.masked_fill, x, dense(x.shape[1], dtype=_BOOL)
    yield everyday.merged_heads, d.array(batch, heads, tokens, size)
    yield everyday.repeated_heads, d.array(batch, heads // 4, tokens, size), (4,)
    yield everyday.embedded, d.array(_WORDS, width), dense(rows, dtype=DataType.Int), wide
    yield everyday.dropout, x, 0.1


def _padded_images(d: Draw) -> Iterator[_Call]:
    yield programs.pad, d.images(may_be_channels_last=False, least=_LARGE), (d.between(1, 3),) * 4


def _transpose(d: Draw) -> Iterator[_Call]:
    x = d.matrix(8)
    across = d.array(*reversed(x.shape))
    yield programs.transposing_add, x, across
    yield programs.transposing_add, across, x
    yield programs.to_channels_last, d.images(may_be_channels_last=False)
    yield programs.transposed, d.choice([x, across])


def _everyday_transpose(d: Draw) -> Iterator[_Call]:
    x, images = d.matrix(8), d.images(may_be_channels_last=False)
    (batch, channels, *sides), size = images.shape, d.width(32, 256, 0)
    tokens = d.width(32, 4096)
    yield everyday.to_channels_first, d.array(batch, *sides, channels), d.array(channels)
    yield everyday.tokens_onto_image, d.array(batch, sides[0] * sides[1], channels), images
    yield everyday.narrowed_and_transposed, dense(*x.shape, dtype=_FLOAT)
    yield everyday.transposed_keys, d.array(d.count(tokens * size), tokens, size), 0.125
    yield everyday.transposed_gate, x, x


def _reduction(d: Draw) -> Iterator[_Call]:
    x, wide, logits = d.matrix(4, 2**18), d.matrix(256), d.matrix(256, 2**18)
    yield norms.total, x, (1,)
    yield norms.total, d.matrix(8), (0,)
    yield norms.total, x, (0, 1)
    yield norms.total, d.images(), d.choice([(2, 3), (0, 2, 3)])
    yield norms.variance, x, (1,)
    yield norms.variance, d.images(), (0, 2, 3)
    yield norms.cross_entropy, logits, dense(logits.shape[0], dtype=DataType.Int)
    yield norms.bias_gelu_backward, wide, wide, d.array(wide.shape[1])


def _everyday_reduction(d: Draw) -> Iterator[_Call]:
    x, wide = d.matrix(4, 2**18), d.matrix(32)
    width, tokens, experts = d.width(128, 4096), d.width(16, 1024), d.choice([2, 4, 6, 8])
    batch, routed = d.count(tokens * width), d.count(experts * width)
    yield everyday.peak, x, (d.choice([0, 1, 1]),)
    yield everyday.squared_norm, wide
    yield everyday.mean_squared_error, wide, wide
    yield everyday.dot, x, x, (1,)
    yield everyday.dot, wide, wide, (0,)
    yield everyday.masked_mean, d.array(batch, tokens, width), dense(batch, tokens, dtype=_BOOL)
    yield everyday.logsumexp, d.matrix(16, 2**18)
    yield everyday.mixed_experts, d.array(routed, experts, width), d.array(routed, experts)


def _normalization(d: Draw) -> Iterator[_Call]:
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


def _everyday_normalization(d: Draw) -> Iterator[_Call]:
    x, long, images = d.matrix(32, 2**14), d.matrix(16, 2**18), d.images()
    weight, channels = d.array(x.shape[1]), d.array(images.shape[1])
    width, tokens = d.width(128, 4096), d.width(32, 1024)
    batch, table = d.count(tokens * width), d.array(_WORDS, width)
    scores = d.array(d.count(4 * tokens**2), 4, tokens, tokens)
    ids = dense(batch * tokens, dtype=DataType.Int)
    yield everyday.unit_length, x
    yield everyday.log_softmax, long
    yield everyday.log_softmax_backward, long, long
    yield everyday.modulated_norm, d.array(batch, tokens, width), *[d.array(batch, 1, width)] * 2
    yield everyday.add_layer_norm, x, x, weight, weight
    yield everyday.channel_norm, images, channels, channels
    yield everyday.scaled_to_its_peak, x
    yield everyday.instance_norm, images, channels, channels
    yield everyday.biased_softmax, scores, d.array(4, tokens, tokens), 0.125
    yield everyday.embedded_norm, table, ids, *[d.array(width)] * 2
    yield everyday.gated_rms_norm, x, x, weight


def _large_normalization(d: Draw) -> Iterator[_Call]:
    """Normalizations that the other sets seldom draw at a size that fills the GPU."""
    width, images = d.width(2**12, 2**15, 0), d.images(least=_LARGE)
    x, channels = d.array(d.count(width, _LARGE), width), dense(images.shape[1], dtype=_FLOAT)
    saved = dense(x.shape[0], 1, dtype=_FLOAT)
    yield norms.layer_norm_backward, x, x, d.array(width), saved, saved
    yield norms.rms_norm_backward, x, x, d.array(width), saved
    yield norms.batch_norm, images, channels, channels
    yield norms.batch_norm_backward, images, images, channels, channels, channels


def _grouped_normalization(d: Draw) -> Iterator[_Call]:
    channels, side = 32 * d.width(2, 32, 0), d.choice([14, 16, 28, 32, 32, 56, 64])
    x = d.array(min(d.count(channels * side * side, _LARGE // 4), 256), channels, side, side)
    weight, saved = d.array(channels), dense(x.shape[0], 32, dtype=_FLOAT)
    yield norms.group_norm_silu_backward, x, x, weight, weight, saved, saved


def _matmul(d: Draw) -> Iterator[_Call]:
    """Bare matmuls, and matmuls with an epilogue.

    All are in bfloat16, which is as fast as float16, so that there are fewer mainloops to build.
    """
    m, n, k = _matmul_sizes(lambda: (d.width(1, 2**15), *_layer(d)))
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
    yield matmul, x, _columns_first(dense(k, n))
    for layout in LAYOUTS:
        m, n, k = _matmul_sizes(lambda: (8 * d.width(1, 2**13, 0.5) for _ in range(3)))
        if d.random() < 0.5:
            m, n, k = _matmul_sizes(lambda: (*_layer(d), d.width(128, 2**15, 0)))
            m, k = (m, k) if layout == "NT" else (k, m)
        count = d.between(2, 128)
        batch = [count] if m * n * k < 2**28 and d.random() < 0.5 else []
        a, b = dense(*batch, m, k), dense(*batch, k, n)
        a, b = (e if t == "T" else _columns_first(e) for e, t in zip((a, b), layout, strict=True))
        yield matmul, a, b


def _everyday_matmul(d: Draw) -> Iterator[_Call]:
    m, n, k = _matmul_sizes(lambda: (d.width(1, 2**15), *_layer(d)))
    x, w, bias = dense(m, k), dense(n, k), dense(n)
    tokens, size = 8 * d.width(8, 128), d.choice([64, 80, 128])
    heads = dense(max(d.count(tokens**2), 2), tokens, size)
    yield everyday.linear_relu, x, w, bias
    yield projections.scaled_residual, x, w, dense(m, n), bias, bias
    yield everyday.wide_logits, x, w
    yield everyday.attention_scores, heads, heads, 0.125


def _prologue_matmul(d: Draw) -> Iterator[_Call]:
    """Matmuls with a prologue: int8 weights at few tokens, and other kinds at small sizes."""
    m, n, k = _matmul_sizes(lambda: (d.width(1, 128), *(128 * d.width(2, 128) for _ in range(2))))
    x, weights, group = dense(m, k), dense(n, k, dtype=DataType.Int8), d.choice([32, 64, 128])
    yield quantized.per_channel, x, weights, dense(n)
    yield quantized.per_group, x, weights, dense(n, k // group)
    across = dense(k, n, dtype=DataType.Int8)
    yield quantized.scaled_after, x, d.choice([across, _columns_first(across)]), dense(n)
    m, n, k = _matmul_sizes(lambda: (d.width(1, 2**10), *_layer(d)), most=2**28)
    x, w = dense(m, k), dense(n, k)
    yield d.choice(
        [
            (everyday.shifted_linear, x, w, dense(k), dense(k)),
            (everyday.gated_linear, x, x, w),
            (everyday.narrowed_linear, x, dense(n, k, dtype=_FLOAT)),
        ]
    )


def _odd_matmul(d: Draw) -> Iterator[_Call]:
    m, n, k = _matmul_sizes(lambda: (d.width(1, 2**13), *_layer(d)))
    n, k = d.choice([(n + 1, k), (n, k + 1), (n + 2, k + 4), (n - 3, k - 1)])
    x = dense(m, k)
    yield everyday.logits, x, dense(n, k)
    yield everyday.times_rows, d.choice([x, _columns_first(x)]), dense(k, n)
    yield everyday.added_logits, x, dense(n, k), dense(m, n)


def _layer(d: Draw) -> tuple[int, int]:
    return d.width(128, 2**14, 0), d.width(128, 2**14, 0)


def _matmul_sizes(draw: Callable[[], Iterable[int]], most: int = 2**36) -> tuple[int, int, int]:
    while True:
        m, n, k = draw()
        if (
            _FEWEST_MULTIPLICATIONS <= m * n * k <= most
            and max(m * n, m * k, n * k) <= _MOST_IN_A_MATRIX
        ):
            return m, n, k


def _columns_first(x: ArraySpec) -> ArraySpec:
    return replace(x, strides=(*x.strides[:-2], 1, x.shape[-2]))


# For each scheduler, its sets of programs, with the number of workloads from each.
SWEEPS: dict[str, dict[_Calls, int]] = {
    "sweep_pointwise": {_pointwise: 75, _everyday_pointwise: 36, _padded_images: 8},
    "sweep_transpose": {_transpose: 95, _everyday_transpose: 20},
    "sweep_reduction": {_reduction: 280, _everyday_reduction: 100},
    "sweep_normalization": {
        _normalization: 810,
        _everyday_normalization: 190,
        _large_normalization: 48,
        _grouped_normalization: 20,
    },
    "sweep_matmul": {_matmul: 600, _everyday_matmul: 80, _prologue_matmul: 120, _odd_matmul: 75},
}


@functools.cache
def sweep(name: str, seed: int = 0) -> list[Workload]:
    """The workloads of one sweep.

    The programs of each set take turns, each at sizes of its own. Raising a set's count adds
    workloads, and leaves the earlier ones as they were.
    """
    workloads: dict[str, Workload] = {}
    for place, (calls_of, count) in enumerate(SWEEPS[name].items()):
        draw = Draw(f"{name} {seed}" + "+" * place)
        for number in range(count):
            draw.start()
            calls = list(calls_of(draw))
            function, *arguments = calls[number % len(calls)]
            fusion = trace(function, arguments).fusion
            label = f"{name}_{number}_{function.__name__}"
            label += f"_{place}" * (label in workloads)
            workloads[label] = Workload(label, fusion, tuple(arguments), function)
    return list(workloads.values())
