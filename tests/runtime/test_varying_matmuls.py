"""Matmuls whose sizes vary: on cuBLASLt with an algorithm for each range, and on CUTLASS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import linear

from compiler import DataType, fuse, ops, pipeline
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import H100
from compiler.ir.array_spec import ArraySpec
from compiler.ir.symbols import Formula, Symbol
from compiler.launch.cublas import CublasMatmul, Extents, Form
from compiler.launch.program import Routine
from compiler.runtime import cublas
from tests.matmul_cutlass.running import SMALL, assert_exact

TOKENS = Formula.of(Symbol("s0"))
LENGTHS = (40, 301, 302, 257, 383, 19, 2, 1001, 1023)


def whole(shape, device, dtype=torch.bfloat16):
    seeded = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=seeded).to(device, dtype)


def by_library(function):
    return fuse(function).with_params({0: {"kernel": "library"}})


def uses_cublas(fused, *arguments):
    return "cuBLASLt" in str(fused.explain(*arguments))


# Each has a function of any library's arrays, and its arguments' shapes for a length.
MATMULS = {
    "rows": (lambda a, b: a @ b, lambda n: [(n, 64), (64, 48)]),
    "rows, by a transposed weight": (lambda a, b: a @ b.T, lambda n: [(n, 64), (48, 64)]),
    "rows of a batch": (lambda a, b: a @ b, lambda n: [(3, n, 64), (64, 48)]),
    "a weight's gradient": (lambda a, b: a.T @ b, lambda n: [(n, 64), (n, 48)]),
    "both transposed": (lambda a, b: a.T @ b.T, lambda n: [(64, 8 * n), (48, 64)]),
    "columns": (lambda a, b: a @ b.T, lambda n: [(24, 64), (8 * n, 64)]),
    "batches": (lambda a, b: a @ b.mT, lambda n: [(n, 24, 32), (n, 16, 32)]),
    "rows in batches": (lambda a, b: a @ b, lambda n: [(2, 3, n, 32), (2, 3, 32, 16)]),
    "one matrix by a batch": (lambda a, b: a @ b, lambda n: [(n, 32), (3, 32, 16)]),
    "slices": (lambda a, b: a[:, 8:37] @ b[3:32, 16:], lambda n: [(n, 64), (64, 48)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MATMULS)
def test_cublas_multiplies_at_any_length(hopper, name, dtype):
    function, shapes = MATMULS[name]
    fused = by_library(function)
    for length in LENGTHS:
        a, b = (whole(shape, hopper, dtype) for shape in shapes(length))
        assert_exact(fused(a, b), function(a.double(), b.double()))
    assert uses_cublas(fused, a, b)


def test_equal_layers_add_their_own_biases(hopper):
    fused = by_library(ops.linear)
    weight, biases = whole((48, 64), hopper), whole((2, 48), hopper)
    for length in LENGTHS:
        for bias in biases:
            x = whole((2, length, 64), hopper)
            assert_exact(fused(x, weight, bias), linear(x.double(), weight.double(), bias.double()))
    assert uses_cublas(fused, x, weight, bias)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b.T, lambda n: [(24, 64), (n, 64)]),
        (lambda a, b: a[:, 1:33] @ b, lambda n: [(n, 64), (32, 48)]),
        (lambda a, b: a @ b[:, ::2], lambda n: [(n, 64), (64, 48)]),
        (lambda a, b: a @ b, lambda n: [(2, 1, n, 32), (3, 32, 16)]),
    ],
    ids=["odd columns", "an unaligned start", "gaps", "two batch axes"],
)
def test_the_array_library_keeps_other_operands(hopper, function, shapes):
    fused = by_library(function)
    for length in (40, 301, 303):
        a, b = (whole(shape, hopper) for shape in shapes(length))
        assert_exact(fused(a, b), function(a.double(), b.double()))
    assert not uses_cublas(fused, a, b)


def weights_gradient(tokens, width, is_built):
    specs = [ArraySpec(DataType.BFloat16, (tokens, width), (width, 1))] * 2
    request = pipeline.PlanRequest(trace(lambda g, x: g.T @ x, specs).fusion, specs, H100)
    return request.plan({"s0": 16384}, lambda _: is_built)


def test_fixed_sizes_stay_with_the_array_library():
    (fixed,), (varying,) = (
        weights_gradient(tokens, 1024, False).program.library_calls for tokens in (16384, TOKENS)
    )
    assert (fixed.callee, varying.callee.extents.k) == (Routine.MATMUL, TOKENS)


def test_a_range_ends_at_sizes_with_the_same_alignment():
    def end(m, k, by_columns):
        form = Form(DataType.Half, DataType.Half, by_columns, False, False)
        matmul = CublasMatmul(form, Extents(1, TOKENS, 50, TOKENS, 0, 0, 0, 0))
        return cublas.range_end(matmul, Extents(1, m, 50, k, 4096, 4096, 0, 0))[1:4]

    assert end(1025, 1001, by_columns=False) == (1152, 50, 1023)
    assert end(1026, 1001, by_columns=True) == (1150, 50, 1024)
    assert end(1024, 520, by_columns=False) == (1024, 50, 768)
    assert end(3, 4, by_columns=False) == (8, 50, 4)


def test_a_light_matmul_has_wide_ranges_of_rows():
    def ends(width):
        form = Form(DataType.Half, DataType.Half, False, True, False)
        matmul = CublasMatmul(form, Extents(1, TOKENS, *[width] * 4, 0, 0))
        calls = (matmul.extents._replace(m=rows) for rows in (2, 100, 1025, 9000))
        return [cublas.range_end(matmul, each).m for each in calls]

    assert ends(16384) == [8, 104, 1152, 9216]
    assert ends(1024) == [1024, 1024, 2048, 9216]
    assert ends(64) == [4096, 4096, 4096, 12288]


def test_splits_of_k_serve_a_length_with_fewer_steps_than_splits(hopper, monkeypatch):
    fused = fuse(lambda g, x: g.T @ x).with_params({0: SMALL | {"split_k": 4}})
    monkeypatch.setenv("FUSETUNE_BACKGROUND_BUILDS", "1")  # so that the short lengths borrow
    for length in (900, 1001, 300, 17, 2):
        g, x = whole((length, 64), hopper), whole((length, 72), hopper)
        assert_exact(fused(g, x), g.double().T @ x.double())


@pytest.mark.gpu
def test_a_long_sum_is_rounded_once_and_can_be_captured_on_any_stream():
    fused = by_library(lambda g, x: g.T @ x)
    for length in (9000, 20001, 20002):
        g, x = whole((length, 64), "cuda"), whole((length, 128), "cuda")
        assert_exact(fused(g, x), g.double().T @ x.double())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused(g, x)
    g.neg_()
    graph.replay()
    assert_exact(result, g.double().T @ x.double())


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(512, 512), (2048, 512), (256, 8192), (1024, 32000)])
def test_an_algorithm_is_exact_throughout_its_range(n, k):
    fused, weight, bias = by_library(ops.linear), whole((n, k), "cuda"), whole((n,), "cuda")
    for length in (4000, 4097, 2, 3, 9, 65, 129, 513, 1025, 2049):
        x = whole((length, k), "cuda")
        assert_exact(fused(x, weight, bias), linear(x.double(), weight.double(), bias.double()))


@pytest.mark.gpu
def test_threads_multiply_at_different_lengths():
    fused, weight = by_library(lambda a, b: a @ b), whole((64, 48), "cuda")
    inputs = [whole((length, 64), "cuda") for length in range(257, 384)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: fused(x, weight), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_exact(result, x.double() @ weight.double())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_is_rounded_only_where_tf32_is_allowed(precision):
    fused, weight = fuse(lambda a, b: a @ b), torch.randn(256, 512, device="cuda")
    torch.set_float32_matmul_precision(precision)
    try:
        for length in (40, 301, 302):
            x = torch.randn(length, 256, device="cuda")
            miss = (fused(x, weight) - (exact := x.double() @ weight.double())).norm()
            assert miss / exact.norm() < {"highest": 1e-6, "high": 1e-3}[precision]
        assert uses_cublas(fused, x, weight) == (precision == "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_cupy_arrays_are_multiplied_too():
    cupy, fused = pytest.importorskip("cupy"), by_library(lambda g, x: g.T @ x)
    for length in (9000, 20001, 20002):
        g, x = (whole((length, width), "cuda", torch.float16) for width in (64, 128))
        result = fused(cupy.asarray(g), cupy.asarray(x))
        assert_exact(torch.as_tensor(result, device="cuda"), g.double().T @ x.double())
