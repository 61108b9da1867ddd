"""The suites of scans, selections, scatters, windows and optimizers, at round and odd sizes."""

from __future__ import annotations

from dataclasses import replace

from autotune.workloads import images, orderings, programs
from autotune.workloads.workload import Workload, dense
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType

of = Workload.of


def floats(*shape: int) -> ArraySpec:
    return dense(*shape, dtype=DataType.Float)


def indices(*shape: int) -> ArraySpec:
    return dense(*shape, dtype=DataType.Int)


def channels_last(batch: int, channels: int, height: int, width: int) -> ArraySpec:
    strides = (height * width * channels, 1, width * channels, channels)
    return replace(dense(batch, channels, height, width), strides=strides)


def scans() -> list[Workload]:
    return [
        of("gated_cumsum", orderings.gated_cumsum, *[dense(4096, 4096)] * 2, (1,)),
        of("odd_gated_cumsum", orderings.gated_cumsum, *[dense(4099, 4101)] * 2, (1,)),
        of("long_gated_cumsum", orderings.gated_cumsum, *[dense(24, 1_000_000)] * 2, (1,)),
        of("flat_cumsum", orderings.cumsum, floats(2**24 + 3), (0,)),
        of("token_cumsum", orderings.cumsum, dense(8, 4096, 1024), (1,)),
        of("odd_token_cumsum", orderings.cumsum, floats(8, 2049, 1023), (1,)),
        of("vocabulary_cumsum", orderings.cumsum, floats(64, 128256), (1,)),
        of("reversed_cumsum", orderings.returns, floats(8192, 2048)),
        of("nerf_cumprod", orderings.ray_weights, floats(131072, 96)),
        of("drawdown_cummax", orderings.drawdown, floats(2000, 5001)),
        of("logcumsumexp", orderings.log_partitions, floats(4096, 4096)),
        of("softmax_cumsum", orderings.distribution, floats(16384, 1000)),
    ]


def selections() -> list[Workload]:
    return [
        of("qwen_router_top8", orderings.routed, dense(131072, 128), (8,)),
        of("odd_router_top6", orderings.routed, floats(150001, 60), (6,)),
        of("llama_top50", orderings.likeliest, floats(64, 128256), (50,)),
        of("gpt2_top50", orderings.likeliest, dense(512, 50257), (50,)),
        of("nearest_16", orderings.nearest, floats(4096, 4096), (16,)),
        of("sorted_rows", orderings.sorted_rows, floats(8192, 1024)),
        of("odd_sorted_rows", orderings.sorted_rows, dense(20001, 777)),
    ]


def scatters() -> list[Workload]:
    def graph(name: str, nodes: int, width: int, edges: int) -> Workload:
        return of(
            name, orderings.messages, floats(nodes, width), *[indices(edges)] * 2, floats(edges)
        )

    gradient, tokens = dense(16384, 768), indices(16384)
    experts = dense(8192, 2048), dense(16384, 2048), tokens, dense(16384)
    return [
        graph("graph_messages", 100_000, 128, 1_000_000),
        graph("odd_graph_messages", 50_021, 75, 700_001),
        of("gpt2_embedding_gradient", orderings.embedding_gradient, gradient, tokens, (50257,)),
        of("padded_embedding_gradient", orderings.padded_gradient, gradient, tokens, (50257,)),
        of("position_embedding_gradient", orderings.embedding_gradient, gradient, tokens, (512,)),
        of("experts_combined", orderings.combined, *experts),
        of(
            "row_scatter_add",
            orderings.scatter_add,
            floats(4096, 512),
            indices(4096, 2048),
            floats(4096, 2048),
        ),
        of(
            "flat_scatter_add",
            orderings.scatter_add,
            floats(100_003),
            indices(3_000_001),
            floats(3_000_001),
        ),
        of(
            "graph_maxima",
            orderings.largest_messages,
            floats(50_000, 64),
            indices(500_000),
            floats(500_000, 64),
        ),
        of(
            "replaced_rows",
            orderings.replaced_rows,
            dense(16384, 2048),
            indices(4096),
            dense(4096, 2048),
        ),
        of("histogram", orderings.histogram, floats(4096, 4096), (100,)),
        of("dlrm_bags", orderings.bags, floats(1_000_000, 128), indices(8192 * 32), (32,)),
    ]


def pools() -> list[Workload]:
    first, last, odd = (
        dense(64, 64, 112, 112),
        channels_last(64, 64, 112, 112),
        dense(48, 96, 111, 113),
    )
    halving, overlapping, sliding = (2, 2, 0), (3, 2, 1), (3, 1, 1)
    average, backward = images.relu_average_pool, images.relu_average_pool_backward
    return [
        of("average_pool", average, first, halving),
        of("average_pool_channels_last", average, last, halving),
        of("odd_average_pool", average, odd, overlapping),
        of("inception_average_pool", average, dense(64, 288, 35, 35), sliding),
        of("video_average_pool", average, dense(8, 64, 16, 56, 56), halving),
        of("resnet_max_pool", images.max_pool, first, overlapping),
        of("resnet_max_pool_channels_last", images.max_pool, last, overlapping),
        of("odd_max_pool", images.max_pool, odd, (3, 2, 0)),
        of("adaptive_pool", images.adaptive_pool, channels_last(64, 512, 30, 30), (7, 7)),
        of("average_pool_backward", backward, dense(64, 64, 56, 56), first, halving),
        of(
            "odd_average_pool_backward",
            backward,
            channels_last(48, 96, 56, 57),
            channels_last(48, 96, 111, 113),
            overlapping,
        ),
    ]


def resamplings() -> list[Workload]:
    first, last = dense(16, 256, 64, 64), channels_last(16, 256, 64, 64)
    large, large_last = dense(16, 256, 128, 128), channels_last(16, 256, 128, 128)
    forward, backward, nearest, linear = (
        images.resized,
        images.resized_backward,
        ("nearest", None),
        ("bilinear", False),
    )
    return [
        of("nearest", forward, first, (128, 128), *nearest),
        of("nearest_channels_last", forward, last, (128, 128), *nearest),
        of("bilinear", forward, first, (128, 128), *linear),
        of("bilinear_channels_last", forward, last, (128, 128), *linear),
        of("unet_bilinear", forward, last, (128, 128), "bilinear", True),
        of("odd_bilinear", forward, floats(16, 96, 75, 75), (129, 131), *linear),
        of("nearest_backward", backward, large, (64, 64), *nearest),
        of("bilinear_backward", backward, large, (64, 64), *linear),
        of("unet_bilinear_backward", backward, large_last, (64, 64), "bilinear", True),
        of("odd_bilinear_backward", backward, floats(16, 96, 129, 131), (75, 75), *linear),
    ]


def depthwise() -> list[Workload]:
    def causal(name: str, x: ArraySpec) -> Workload:
        return of(name, images.causal_convolution, x, dense(x.shape[1], 1, 4), dense(x.shape[1]))

    def forward(name: str, x: ArraySpec, taps: int = 3, stride: int = 1) -> Workload:
        weight, bias = dense(x.shape[1], 1, taps, taps), dense(x.shape[1])
        return of(name, images.depthwise_relu, x, weight, bias, (taps, stride, taps // 2))

    def backward(name: str, x: ArraySpec, of_weight: bool) -> Workload:
        return of(
            name, images.depthwise_backward, x, x, dense(x.shape[1], 1, 3, 3), (3, 1, 1), of_weight
        )

    first, last = dense(64, 144, 56, 56), channels_last(64, 144, 56, 56)
    return [
        causal("mamba_convolution", dense(8, 2048, 2048)),
        causal(
            "mamba_convolution_by_tokens", replace(dense(8, 2048, 2048), strides=(2**22, 1, 2048))
        ),
        causal("odd_mamba_convolution", dense(8, 1536, 2047)),
        forward("mobilenet_depthwise", first),
        forward("mobilenet_depthwise_channels_last", last),
        forward("strided_depthwise", channels_last(64, 96, 112, 112), stride=2),
        forward("odd_depthwise", dense(64, 120, 55, 57)),
        forward("convnext_depthwise", channels_last(64, 96, 56, 56), taps=7),
        backward("depthwise_input_gradient", last, False),
        backward("depthwise_weight_gradient", first, True),
        backward("depthwise_weight_gradient_channels_last", last, True),
    ]


def rearrangements() -> list[Workload]:
    return [
        of("swin_roll", images.rolled, dense(64, 56, 56, 128), (-3, -3)),
        of("odd_roll", images.rolled, dense(256, 255, 257), (5, -7)),
        of("mirrored", images.mirrored, dense(64, 64, 64, 64)),
        of("reflection_pad", images.reflected, dense(16, 64, 128, 128), (1, 1, 1, 1)),
        of("odd_reflection_pad", images.reflected, channels_last(16, 64, 127, 129), (3, 3, 3, 3)),
        of("pixel_shuffle", images.shuffled, dense(16, 256, 64, 64), (2,)),
        of("odd_pixel_shuffle", images.shuffled, dense(16, 243, 63, 65), (3,)),
    ]


def optimizers() -> list[Workload]:
    layer = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
    round_ = [floats(*shape) for shape in layer * 2]
    odd = [floats(*shape) for n in range(1, 17) for shape in [(61 * n, 37 * n, 3), (61 * n,)]]
    return [
        of(
            "gpt2_adam_steps", programs.adam_steps, 1e-3, 10, *(a for a in round_ for _ in range(4))
        ),
        of("odd_adam_steps", programs.adam_steps, 1e-3, 10, *(a for a in odd for _ in range(4))),
        of("gpt2_clipping", programs.clipped, *round_),
        of("odd_clipping", programs.clipped, *odd),
    ]
