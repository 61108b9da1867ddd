"""The suites of reductions and normalizations. A name gives its model, or else its rows' sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from autotune.workloads import liger
from autotune.workloads import normalizations as norms
from autotune.workloads.workload import Workload, dense
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType

_FLOAT, _BOOL = DataType.Float, DataType.Bool


def reduction() -> list[Workload]:
    return [
        _of("bias_gradient", norms.total, dense(16384, 3072), (0,)),
        _of("row_sums", norms.total, dense(8192, 4096, dtype=_FLOAT), (1,)),
        _of("whole_sum", norms.total, dense(4096, 8192), (0, 1)),
        _of("channel_variance", norms.variance, dense(64, 128, 56, 56), (0, 2, 3)),
        *(
            _of(f"{model}_cross_entropy", norms.cross_entropy, *_logits(tokens, words))
            for model, tokens, words in _VOCABULARIES
        ),
    ]


def normalization() -> list[Workload]:
    tokens, heads = dense(8192, 4096), dense(8, 16, 512, 512)
    return [
        _layer_norm("gpt2_layer_norm", 32768, 768),
        _layer_norm("gpt3_layer_norm", 2048, 12288),
        _layer_norm("layer_norm_65536x32", 65536, 32),
        _layer_norm("layer_norm_4096x4099", 4096, 4099),
        _layer_norm("layer_norm_48x8192", 48, 8192),
        _of("llama_rms_norm", norms.rms_norm, tokens, dense(4096)),
        _of("llama_decode_rms_norm", norms.rms_norm, dense(1, 4096), dense(4096)),
        _of("qwen_head_rms_norm", norms.rms_norm, dense(65536, 128), dense(128)),
        _of("llama_add_rms_norm", norms.add_rms_norm, *[dense(4096, 5120)] * 2, dense(5120)),
        _of(
            "bert_dropout_add_layer_norm",
            norms.dropout_add_layer_norm,
            *[dense(16384, 1024)] * 2,
            *[dense(1024)] * 2,
            0.1,
        ),
        _of("softmax_8192x4096", norms.softmax, tokens, (-1,)),
        _of("vit_softmax", norms.softmax, dense(65536, 197), (-1,)),
        _of("softmax_128x262144", norms.softmax, dense(128, 262144), (-1,)),
        _of("softmax_1x262144", norms.softmax, dense(1, 262144, dtype=_FLOAT), (-1,)),
        _of(
            "bert_masked_softmax",
            norms.masked_softmax,
            heads,
            dense(8, 1, 1, 512, dtype=_BOOL),
            0.125,
        ),
        replace(_of("outer_softmax", norms.softmax, dense(4096, 8192), (0,)), liger=None),
        _of("resnet_batch_norm", norms.batch_norm, dense(*_IMAGES), *_per_channel(2)),
        _of("resnet_batch_norm_channels_last", norms.batch_norm, _CHANNELS_LAST, *_per_channel(2)),
        _of(
            "unet_group_norm_silu",
            norms.group_norm_silu,
            dense(*_LATENTS),
            *[dense(320)] * 2,
            (32,),
        ),
    ]


def backward() -> list[Workload]:
    tokens, wide, hidden = dense(8192, 4096), dense(4096, 5120), dense(16384, 1024)
    images, latents, groups = dense(*_IMAGES), dense(*_LATENTS), dense(16, 32, dtype=_FLOAT)
    return [
        _of("gpt2_layer_norm_backward", norms.layer_norm_backward, *_saved(32768, 768, 2)),
        _of("gpt3_layer_norm_backward", norms.layer_norm_backward, *_saved(2048, 12288, 2)),
        _of("layer_norm_backward_256x1024", norms.layer_norm_backward, *_saved(256, 1024, 2)),
        _of("llama_rms_norm_backward", norms.rms_norm_backward, *_saved(8192, 4096, 1)),
        _of(
            "llama_add_rms_norm_backward", norms.add_rms_norm_backward, wide, *_saved(4096, 5120, 1)
        ),
        _of(
            "bert_dropout_add_layer_norm_backward",
            norms.dropout_add_layer_norm_backward,
            hidden,
            dense(16384, 1024, dtype=_BOOL),
            0.1,
            *_saved(16384, 1024, 2)[1:],
        ),
        _of("softmax_backward_8192x4096", norms.softmax_backward, tokens, tokens, (-1,)),
        replace(
            _of("outer_softmax_backward", norms.softmax_backward, wide, wide, (0,)), liger=None
        ),
        *(
            _of(
                f"{model}_cross_entropy_backward",
                norms.cross_entropy_with_gradient,
                *_logits(*sizes),
            )
            for model, *sizes in _VOCABULARIES
        ),
        _of(
            "resnet_batch_norm_backward",
            norms.batch_norm_backward,
            images,
            images,
            *_per_channel(3),
        ),
        _of(
            "resnet_batch_norm_channels_last_backward",
            norms.batch_norm_backward,
            _CHANNELS_LAST,
            _CHANNELS_LAST,
            *_per_channel(3),
        ),
        _of(
            "unet_group_norm_silu_backward",
            norms.group_norm_silu_backward,
            latents,
            latents,
            dense(320),
            dense(320),
            groups,
            groups,
        ),
        _of(
            "bert_bias_gelu_backward",
            norms.bias_gelu_backward,
            *[dense(8192, 3072)] * 2,
            dense(3072),
        ),
    ]


def awkward() -> list[Workload]:
    """The same programs on odd rows, on short ones, on small images and on large groups."""

    def images(name: str, *shape: int) -> Workload:
        per_channel = [dense(shape[1], dtype=_FLOAT)] * 2
        return _of(f"batch_norm_{name}", norms.batch_norm, dense(*shape), *per_channel)

    def groups(name: str, *shape: int) -> Workload:
        tensors, statistics = [dense(*shape), dense(shape[1])], dense(shape[0], 32, dtype=_FLOAT)
        twice = (each for one in (*tensors, statistics) for each in (one, one))
        return _of(f"group_norm_backward_{name}", norms.group_norm_silu_backward, *twice)

    short = [(2**25 // width, width) for width in (7, 30, 49, 77)]
    return [
        _of("odd_column_sums", norms.total, dense(16384, 3071), (0,)),
        _of("odd_layer_norm_backward", norms.layer_norm_backward, *_saved(8192, 4099, 2)),
        *(_of(f"softmax_of_{n}", norms.softmax, dense(rows, n), (-1,)) for rows, n in short),
        *(_layer_norm(f"layer_norm_of_{n}", rows, n) for rows, n in short),
        images("14x14", 128, 1024, 14, 14),
        images("7x7", 256, 2048, 7, 7),
        replace(_of("odd_outer_softmax", norms.softmax, dense(4096, 8191), (0,)), liger=None),
        groups("7x7", 256, 2048, 7, 7),
        groups("14x14", 128, 1024, 14, 14),
        groups("56x56", 32, 256, 56, 56),
        groups("128x128", 12, 128, 128, 128),
        groups("256x256", 4, 128, 256, 256),
    ]


_VOCABULARIES = (("llama", 1024, 32000), ("gpt2", 1024, 50257), ("qwen", 256, 152064))
_IMAGES, _LATENTS = (64, 512, 28, 28), (16, 320, 64, 64)
_CHANNELS_LAST = replace(dense(*_IMAGES), strides=(28 * 28 * 512, 1, 28 * 512, 512))


def _of(name: str, program: Callable[..., object], *arguments: object) -> Workload:
    workload = Workload.of(name, program, *arguments)
    return replace(workload, liger=getattr(liger, program.__name__, None))


def _layer_norm(name: str, rows: int, width: int) -> Workload:
    return _of(name, norms.layer_norm, dense(rows, width), dense(width), dense(width))


def _saved(rows: int, width: int, statistics: int) -> list[ArraySpec]:
    """A backward pass's arguments: a gradient, the input, the weight and each row's statistics."""
    return [*[dense(rows, width)] * 2, dense(width), *[dense(rows, 1, dtype=_FLOAT)] * statistics]


def _logits(tokens: int, words: int) -> list[ArraySpec]:
    return [dense(tokens, words), dense(tokens, dtype=DataType.Int)]


def _per_channel(count: int) -> list[ArraySpec]:
    return [dense(_IMAGES[1], dtype=_FLOAT)] * count
