"""The suites of matmuls. A name gives the model, the projection, and the tokens."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from autotune.workloads import grouped, projections, quantized
from autotune.workloads.matmuls import LAYOUTS, matmul_workload, matrix
from autotune.workloads.workload import Workload, dense
from compiler.ir.dtypes import DataType

_LONG_K = ((280, 480, 11256), (136, 1312, 52624))
_GENERAL_SEED, _GENERAL_COUNT = 0, 24
_MOST_OPERATIONS, _MOST_ELEMENTS = 2**38, 2**28  # of a general problem, and of one of its matrices


@dataclass(frozen=True)
class _Model:
    name: str
    width: int
    qkv: int
    hidden: int
    approximate: str | None  # of its GELU; None for SwiGLU, and then it has no biases
    few_tokens: tuple[int, ...]
    many_tokens: tuple[int, ...]
    has_layer_scale: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each projection's outputs and inputs."""
        return {
            "qkv": (self.qkv, self.width),
            "out": (self.width, self.width),
            "up": (self.hidden, self.width),
            "down": (self.width, self.hidden),
        }


# GPT-2 small, BERT large, ViT-B/16 with LayerScale on images of 197 tokens, and Llama-3-8B.
_MODELS = (
    _Model("gpt2", 768, 2304, 3072, "tanh", (1,), (2048, 8192)),
    _Model("bert", 1024, 3072, 4096, "none", (128,), (16384,)),
    _Model("vit", 768, 2304, 3072, "none", (197,), (12608,), has_layer_scale=True),
    _Model("llama", 4096, 6144, 14336, None, (1, 32, 512), (2048,)),
)


def epilogue() -> list[Workload]:
    """The models' projections with their epilogues, at many tokens."""
    gpt2, bert = _MODELS[:2]
    grad, down, before = dense(8192, 768), dense(768, 3072), dense(8192, 3072)
    return [
        *(each for m in _MODELS for tokens in m.many_tokens for each in _forward(m, tokens)),
        _up(gpt2, 8192, projections.training_gelu, "up_training"),
        _up(bert, 16384, projections.training_gelu, "up_training"),
        Workload.of("gpt2_down_gelu_grad_8192", projections.gelu_gradient, grad, down, before),
        Workload.of("gpt2_down_gelu_backward_8192", projections.gelu_backward, grad, down, before),
    ]


def few_tokens() -> list[Workload]:
    """The models' projections with their epilogues, at few tokens."""
    return [each for m in _MODELS for tokens in m.few_tokens for each in _forward(m, tokens)]


def bare() -> list[Workload]:
    """Matmuls with no prologue or epilogue."""
    return [
        *(matmul_workload(4096, 4096, 4096, each, name=f"square_{each}") for each in LAYOUTS),
        matmul_workload(8192, 3072, 768, "TN", name="gpt2_mlp_up"),
        matmul_workload(8192, 768, 3072, "TT", name="gpt2_mlp_up_input_grad"),
        matmul_workload(3072, 768, 8192, "NT", name="gpt2_mlp_up_weight_grad"),
        matmul_workload(16, 4096, 4096, "TN", name="llama_decode_projection"),
        *(
            matmul_workload(tokens, 6144, 4096, name=f"llama_qkv_{tokens}")
            for tokens in (1, 32, 512, 2048, 16384)
        ),
    ]


def gradients() -> list[Workload]:
    """Each projection's two backward matmuls."""
    return [
        matmul_workload(*sizes, layout, name=f"{model.name}_{name}_{of}_grad_{tokens}")
        for model in _MODELS
        for tokens in model.many_tokens[:1]
        for name, (n, k) in model.shapes.items()
        for of, sizes, layout in (("input", (tokens, k, n), "TT"), ("weight", (n, k, tokens), "NT"))
    ]


def general() -> list[Workload]:
    """Matmuls of log-uniform random sizes. In every third one, K is over 8 times M and N."""
    rng, found = random.Random(_GENERAL_SEED), list[Workload]()
    while (number := len(found)) < _GENERAL_COUNT:
        m, n, k = (8 * round(math.exp(rng.random() * math.log(200_000 / 8))) for _ in range(3))
        fits = 2 * m * n * k <= _MOST_OPERATIONS and max(m * n, m * k, n * k) <= _MOST_ELEMENTS
        if fits and (k > 8 * max(m, n)) == (number % 3 == 0):
            layout = LAYOUTS[number % len(LAYOUTS)]
            found.append(_named("general", m, n, k, layout))
    return found


def int8_weights() -> list[Workload]:
    """Llama's projections, with a scale for each channel, and for each group of 128."""
    return [
        quantized.int8_linear(f"llama_{name}_{kind}_{tokens}", tokens, n, k, group)
        for kind, group in (("int8", None), ("int8_groups", 128))
        for tokens in (1, 16, 64)
        for name, (n, k) in _MODELS[-1].shapes.items()
    ]


def int4_weights() -> list[Workload]:
    """Llama's projections with two weights in each byte, and then the widest in other formats."""
    shapes, formats = _MODELS[-1].shapes, {"awq": quantized.awq_linear, "nf4": quantized.nf4_linear}
    return [
        quantized.int4_linear(f"llama_{name}_int4_{tokens}", tokens, n, k)
        for tokens in (1, 4, 16, 64)
        for name, (n, k) in shapes.items()
    ] + [
        linear(f"llama_up_{name}_{tokens}", tokens, *shapes["up"])
        for name, linear in formats.items()
        for tokens in (1, 16)
    ]


def float8() -> list[Workload]:
    """Bare matmuls of 8-bit floats: Llama's widest projection, with each kind of scale."""
    (n, k), kind = _MODELS[-1].shapes["up"], DataType.Float8_e4m3fn
    ways = ("tensors", False), ("rows", False), ("rows", True), ("blocks", False)
    return [
        quantized.float8_matmul(
            f"llama_up_float8_{scaling}{'_fast' * is_fast}_{tokens}",
            matrix(tokens, k, "T", kind),
            matrix(k, n, "N", kind),
            scaling,
            is_fast,
        )
        for tokens in (16, 4096)
        for scaling, is_fast in ways
    ]


def groups() -> list[Workload]:
    """The experts of Granite 3 1B-A400M and of Qwen3 30B-A3B, of which each token takes 8."""
    return [
        each
        for name, *sizes in (("granite", 1024, 512, 32), ("qwen", 2048, 768, 128))
        for tokens in (16, 8192)
        for each in grouped.layer(name, tokens, 8 * tokens, *sizes)[: 2 + (tokens > 16)]
    ]


def awkward() -> list[Workload]:
    """Small outputs with a long K, and then rows of odd length, as for GPT-2's vocabulary."""
    problems = [
        *((*sizes, "TN") for sizes in _LONG_K),
        *((tokens, 50257, 768, layout) for tokens in (16, 2048) for layout in ("TN", "TT")),
        (2048, 768, 50257, "TT"),
        *((tokens, 4096, 4097, "TN") for tokens in (16, 512, 4096)),
    ]
    return [_named("awkward", *each) for each in problems]


def generated() -> list[Workload]:
    """The generated kernel at its best tile, on matmuls that CUTLASS would otherwise take."""
    squares = [((4096, 4096, 4096, layout), dict[str, int]()) for layout in LAYOUTS]
    long = [
        ((*sizes, "TN"), {"tile_m": 144, "tile_n": 128, "split_k": splits, "cluster_k": 2})
        for sizes, splits in zip(_LONG_K, (8, 6), strict=True)
    ]
    return [
        replace(_named("mma", *problem), params={0: {"kernel": "mma", **params}})
        for problem, params in (*squares, *long)
    ]


def _named(prefix: str, m: int, n: int, k: int, layout: str) -> Workload:
    return matmul_workload(m, n, k, layout, name=f"{prefix}_{m}x{n}x{k}_{layout}")


def _forward(model: _Model, tokens: int) -> Iterator[Workload]:
    for name, (n, k) in model.shapes.items():
        label, x, w, vector = (
            f"{model.name}_{name}_{tokens}",
            dense(tokens, k),
            dense(n, k),
            dense(n),
        )
        biases = [vector] if model.approximate else []
        if name == "qkv":
            if biases:  # else it is bare
                yield Workload.of(label, projections.biased, x, w, *biases)
        elif name == "up" and model.approximate:
            yield replace(
                _up(model, tokens, projections.gelu, name), cublaslt=projections.cublaslt_gelu
            )
        elif name == "up":
            yield Workload.of(label, projections.swiglu, x, w, w)
        elif model.has_layer_scale:
            yield Workload.of(
                label, projections.scaled_residual, x, w, dense(tokens, n), vector, vector
            )
        else:
            yield Workload.of(label, projections.residual, x, w, dense(tokens, n), *biases)


def _up(model: _Model, tokens: int, program: Callable[..., object], name: str) -> Workload:
    arrays = dense(tokens, model.width), dense(model.hidden, model.width), dense(model.hidden)
    return Workload.of(f"{model.name}_{name}_{tokens}", program, *arrays, model.approximate)
