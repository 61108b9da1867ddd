"""Every kind of kernel builds for each GPU that is supported, and within that GPU's limits."""

from dataclasses import replace

import pytest

from autotune.workloads.workload import Workload, dense
from compiler import DataType, ops
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import H100, Target
from compiler.heuristics.registry import candidates
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Typing
from compiler.runtime.build.recipes import cubin_recipe

MB, KB = 2**20, 1024
GPUS = [
    Target("T4", "sm_75", 40, 4 * MB, 64 * KB, has_clusters=False, has_mma=False),
    Target("A100", "sm_80", 108, 40 * MB, 163 * KB, has_clusters=False),
    Target("RTX 3090", "sm_86", 82, 6 * MB, 99 * KB, has_clusters=False),
    Target("RTX 4090", "sm_89", 128, 72 * MB, 99 * KB, has_clusters=False),
    H100,
    Target("B200", "sm_100", 148, 126 * MB, 227 * KB),
    Target("RTX 5090", "sm_120", 170, 96 * MB, 99 * KB),
]
FLOAT, INDEX = DataType.Float, DataType.Int
BYTES = (DataType.Float8_e4m3fn, DataType.Float8_e5m2, DataType.Float8_e8m0fnu)


def every_dtype(x, integers):
    halves = x.to(DataType.Half)
    approximate = ops.tanh(x), ops.gelu(x), ops.silu(x), ops.gelu_tanh(x) / x[:, :1]
    narrow = [(x * 2).to(each) for each in BYTES]
    widened = sum(each.to(FLOAT) for each in (*narrow, halves))
    return (
        *approximate,
        *narrow,
        halves,
        widened,
        ops.exp(ops.complex(widened, widened)),
        7 // integers,
    )


def every_op(x):
    rows = (row for row in POINTWISE.values() if row.typing is Typing.FLOATING)
    return sum(getattr(ops, row.name)(*[x] * row.arity) for row in rows) + ops.rand_like(x)


def layer_norm(x, weight):
    variance, mean = ops.var_mean(x, [-1], 0, True)
    return (x - mean) * ops.rsqrt(variance + 1e-5) * weight


def norm_backward(grad, x):
    return grad - x * ops.sum(grad * x, -1, True), ops.sum(grad * x, 0)


def gelu_linear(x, w):
    return ops.gelu(ops.linear(x, w.to(x.dtype)))


# Each with the parameters that make it a kind of kernel that the rule might not choose.
SAMPLE = [
    (every_dtype, [dense(64, 256), dense(64, 256, dtype=INDEX)], {"unroll": 1}),
    (every_op, [dense(999, dtype=FLOAT)], {"vector": 1, "unroll": 1}),
    (lambda x: ops.pad(x[:, 1:] * 2, [3, 0]), [dense(512, 1001)], {"grid": "peeled"}),
    (lambda w, i: w[i] * 2, [dense(1000, 256), dense(64, dtype=INDEX)], None),
    (lambda x, y: x + y.T, [dense(512, 512)] * 2, {"tile_in": 64}),
    (lambda x: (ops.max(x), ops.var(x, None)), [dense(2**22)], None),
    (lambda x: ops.sum(x, 0), [dense(8192, 512)], None),
    (lambda x: ops.argmax(x, 1), [dense(8, 50257)], None),
    (layer_norm, [dense(4096, 768), dense(768)], None),
    (layer_norm, [dense(4096, 8192), dense(8192)], {"hold": "shared"}),
    (lambda x: ops.softmax(x, 1), [dense(64, 2**17)], None),
    (lambda x: ops.softmax(x, 1), [dense(64, 9001)], {"hold": "nothing"}),
    (norm_backward, [dense(4096, 2048)] * 2, None),
    (gelu_linear, [dense(1, 512), dense(512, 512)], {"kernel": "reduction"}),
    (gelu_linear, [dense(256, 512), dense(512, 512)], {"kernel": "mma"}),
    (gelu_linear, [dense(16, 4096), dense(512, 4096, dtype=DataType.Int8)], {"kernel": "mma"}),
    (lambda a, b: ops.sin(a).T @ b, [dense(77, 33), dense(77, 45)], {"kernel": "mma"}),
]


def problems_of(function, arguments, gpu):
    return [job.problem for job in Workload.of("", function, *arguments).jobs(gpu)]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_a_sample_of_every_kind_of_kernel_builds(gpu):
    schedulers = set()
    for function, arguments, params in SAMPLE:
        params = None if params and "kernel" in params and not gpu.has_mma else params
        for problem in problems_of(function, arguments, gpu):
            choice = choose(problem, params, lambda _: False)
            schedulers.add(choice.scheduler)
            for kernel in choice.program.kernels:
                assert cubin_recipe(kernel, gpu.arch).build().startswith(b"\x7fELF")
                assert kernel.shared_bytes <= gpu.shared_bytes
                assert kernel.cluster <= gpu.cluster_limit
    multiplier = "matmul" if gpu.has_mma else "expr_eval"
    assert schedulers == {"pointwise", "transpose", "reduction", "normalization", multiplier}


@pytest.mark.parametrize("largest", [2, 3, 8])
def test_no_candidate_has_a_larger_cluster_than_the_device_allows(largest):
    small = replace(H100, name="a MIG slice", multiprocessors=16, largest_cluster=largest)
    problems = [
        *problems_of(lambda x: ops.softmax(x, 1), [dense(2, 2**18)], small),
        *problems_of(gelu_linear, [dense(16, 8192), dense(16, 8192, dtype=DataType.Int8)], small),
    ]
    choices = [each for problem in problems for each in candidates(problem)]
    choices += [choose(problem, None, lambda _: False) for problem in problems]
    sizes = {each.params.get(name, 1) for each in choices for name in ("cluster", "cluster_k")}
    assert largest // 2 < max(sizes) <= largest


def attention_and_gradients(grad, q, k, v):
    output, logsumexp, *stream = ops.sdpfa_fwd(q, k, v, is_causal=True)
    return ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, None, True, *stream, None)


@pytest.mark.parametrize(
    ("gpu", "width", "dtype"),
    [
        (GPUS[1], 128, DataType.Half),
        (GPUS[2], 256, DataType.BFloat16),
        (GPUS[3], 64, FLOAT),
        (H100, 64, DataType.BFloat16),
        (H100, 256, DataType.Half),
        (H100, 256, FLOAT),
        (GPUS[6], 64, DataType.BFloat16),
    ],
    ids=lambda each: getattr(each, "arch", None),
)
def test_attention_builds_at_the_widths_that_the_backend_counts_on(gpu, width, dtype):
    arguments = [dense(8, 16, 2048, width, dtype=dtype)] * 4
    choices = [choose(p, None, bool) for p in problems_of(attention_and_gradients, arguments, gpu)]
    own = [each for each in choices if each.scheduler == "attention"]
    assert len(own) == 2
    for kernel in (kernel for each in own for kernel in each.program.kernels):
        assert cubin_recipe(kernel, gpu.arch).build().startswith(b"\x7fELF")
        assert kernel.shared_bytes <= gpu.shared_bytes
