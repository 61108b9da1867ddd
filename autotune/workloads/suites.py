"""The built-in suites. The sizes are those of the models that the names give."""

from __future__ import annotations

import functools

from autotune.workloads import matmul_suites, memory_bound_suites, normalization_suites, programs
from autotune.workloads.matmuls import matmul_workload
from autotune.workloads.workload import Workload, dense
from compiler.ir.dtypes import DataType


@functools.cache
def suites() -> dict[str, list[Workload]]:
    return {
        "demo": _demo(),
        "pointwise": _pointwise(),
        "movement": _movement(),
        "reduction": normalization_suites.reduction(),
        "normalization": normalization_suites.normalization(),
        "backward": normalization_suites.backward(),
        "awkward": normalization_suites.awkward(),
        "scan": memory_bound_suites.scans(),
        "selection": memory_bound_suites.selections(),
        "scatter": memory_bound_suites.scatters(),
        "pool": memory_bound_suites.pools(),
        "resampling": memory_bound_suites.resamplings(),
        "depthwise": memory_bound_suites.depthwise(),
        "rearrangement": memory_bound_suites.rearrangements(),
        "optimizer": memory_bound_suites.optimizers(),
        "matmul": matmul_suites.bare(),
        "matmul_backward": matmul_suites.gradients(),
        "matmul_general": matmul_suites.general(),
        "matmul_awkward": matmul_suites.awkward(),
        "matmul_generated": matmul_suites.generated(),
        "matmul_int8": matmul_suites.int8_weights(),
        "matmul_int4": matmul_suites.int4_weights(),
        "matmul_float8": matmul_suites.float8(),
        "matmul_grouped": matmul_suites.groups(),
        "epilogue": matmul_suites.epilogue(),
        "epilogue_few_tokens": matmul_suites.few_tokens(),
    }


def _demo() -> list[Workload]:
    return [
        _bias_gelu("demo_bias_gelu", 1024, 1024, "none"),
        _silu_gate("demo_silu_gate", 1024, 1024),
        _adam_step("demo_adam_step", 512, 1024),
        matmul_workload(64, 128, 256, name="demo_matmul"),
    ]


def _pointwise() -> list[Workload]:
    tokens, images = dense(32, 256, 1152), dense(64, 256, 56, 56, dtype=DataType.Half)
    per_image, per_channel = dense(32, 1, 1152), dense(256, dtype=DataType.Half)
    hidden = dense(8192, 768)
    return [
        _bias_gelu("bert_bias_gelu", 16384, 3072, "none"),
        _bias_gelu("gpt2_bias_gelu", 8192, 3072, "tanh"),
        _silu_gate("llama_silu_gate", 4096, 14336),
        Workload.of(
            "dit_residual_scale_shift",
            programs.residual_scale_shift,
            tokens,
            tokens,
            per_image,
            per_image,
        ),
        Workload.of(
            "bert_bias_dropout_add",
            programs.bias_dropout_add,
            hidden,
            dense(768),
            dense(8192, 768, dtype=DataType.Bool),
            hidden,
            0.1,
        ),
        Workload.of(
            "resnet_scale_shift_relu", programs.scale_shift_relu, images, per_channel, per_channel
        ),
        Workload.of("gemma_logit_softcap", programs.logit_softcap, dense(128, 256000), 30.0),
        _adam_step("llama_adam_step", 4096, 4096),
    ]


def _movement() -> list[Workload]:
    """Each program at a model's sizes, and again with rows whose lengths are odd."""
    return [
        _rope("llama_rope", 2, 32, 4096, 128),
        _rope("odd_rope", 2, 32, 4096, 126),  # each half is odd
        _transposing_add("transposing_add", 8192, 4096),
        _transposing_add("odd_transposing_add", 8191, 4099),
        _to_channels_last("resnet_to_channels_last", 64, 256, 56, 56),
        _to_channels_last("odd_to_channels_last", 64, 255, 55, 55),
        _pad("resnet_pad", (1, 1, 1, 1), 64, 64, 112, 112),
        _pad("gpt2_vocabulary_pad", (0, 47), 1024, 50257),
        _pad("odd_pad", (3, 5, 1, 1), 8191, 4099),
        _cat("llama_qkv_cat", 8192, 4096, 1024, 1024),
        _cat("odd_cat", 8192, 4097, 1023, 1021),
    ]


def _bias_gelu(name: str, tokens: int, width: int, approximate: str) -> Workload:
    arguments = (dense(tokens, width), dense(width), approximate)
    return Workload.of(name, programs.bias_gelu, *arguments)


def _silu_gate(name: str, tokens: int, width: int) -> Workload:
    half = dense(tokens, width)
    return Workload.of(name, programs.silu_gate, half, half)


def _adam_step(name: str, rows: int, columns: int) -> Workload:
    state = [dense(rows, columns, dtype=DataType.Float)] * 4
    return Workload.of(name, programs.adam_step, *state, 1e-3, 10)


def _rope(name: str, batch: int, heads: int, tokens: int, width: int) -> Workload:
    x, table = dense(batch, heads, tokens, width), dense(tokens, width)
    return Workload.of(name, programs.rope, x, table, table)


def _transposing_add(name: str, rows: int, columns: int) -> Workload:
    arguments = dense(rows, columns), dense(columns, rows)
    return Workload.of(name, programs.transposing_add, *arguments)


def _to_channels_last(name: str, *shape: int) -> Workload:
    return Workload.of(name, programs.to_channels_last, dense(*shape))


def _pad(name: str, widths: tuple[int, ...], *shape: int) -> Workload:
    return Workload.of(name, programs.pad, dense(*shape), widths)


def _cat(name: str, rows: int, *widths: int) -> Workload:
    parts = (dense(rows, width) for width in widths)
    return Workload.of(name, programs.cat, *parts)
