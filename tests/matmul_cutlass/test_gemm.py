"""Operands are read where they lie, on any tile."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import counters, fuse, ops
from compiler.errors import ScheduleError
from compiler.heuristics.choose import by_name
from compiler.heuristics.schedulers.matmul import support
from compiler.heuristics.schedulers.matmul.cutlass_tiles import PLAIN
from compiler.matmul_cutlass.gemm import RASTERS
from tests.matmul_cutlass.running import (
    PINGPONG,
    SMALL,
    WIDE,
    assert_exact,
    dense,
    matrix,
    product_of,
    run_fused,
)
from tests.tensors import laid_out, problem_for, randn

LAYOUTS = ["TN", "TT", "NT", "NN"]


def product(a, b):
    return a @ b


def gemm_for(function, *arguments):
    return by_name(problem_for(function, *arguments), "matmul", WIDE).program.kernels[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_come_from_the_allocation_domains(layout):
    gemm = gemm_for(product, matrix(16, 24, layout[0], padding=8), matrix(24, 40, layout[1]))
    a, b = gemm.matmul.a, gemm.matmul.b
    assert a.leading_stride == {"T": 32, "N": 24}[layout[0]]
    assert (a.is_transposed, b.is_transposed) == (layout[0] == "N", layout[1] == "T")
    tags = [f"cutlass::layout::{'Row' if letter == 'T' else 'Column'}Major, 8" for letter in layout]
    assert f"{tags[0]},\n    cutlass::bfloat16_t, {tags[1]},\n    float" in gemm.source


def test_a_logical_transpose_of_a_column_major_tensor_is_row_major():
    gemm = gemm_for(lambda a, b: a.T @ b.T, matrix(24, 16, "N"), matrix(40, 24, "T"))
    assert gemm.matmul.layout == "TN"


def test_the_batches_of_a_linear_become_rows():
    x, w = dense(3, 5, 16, dtype=torch.half), matrix(8, 16, dtype=torch.half)
    made = gemm_for(lambda x, w: ops.linear(x, w), x, w).matmul
    assert (made.m, made.n, made.k, made.batch, made.layout) == (15, 8, 16, 1, "TN")


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (matrix(8, 8), matrix(8, 8, padding=493), "B's rows are 1,002 bytes apart"),
        (matrix(8, 8, offset=1), matrix(8, 8), "A does not start on the 16-byte boundary"),
        (matrix(8, 8, step=2), matrix(8, 8), "neither the rows nor the columns of A"),
        (matrix(1, 8).expand(8, 8), matrix(8, 8), "A's rows overlap"),
        (matrix(8, 8).float(), matrix(8, 8).float(), "only as TF32, which is not allowed"),
        (matrix(8, 8).double(), matrix(8, 8).double(), "the operands are float64"),
        (matrix(8, 8)[0], matrix(8, 8), "an operand is a vector"),
        (dense(2, 1, 2, 1, 8, 8), dense(2, 1, 2, 8, 8), "4 batch axes do not merge"),
    ],
)
def test_what_cutlass_cannot_read_is_told_with_the_reason(a, b, reason):
    problem = problem_for(product, a, b)
    assert reason in (support.why_no_kernel(problem) or support.fallback(problem))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tile_m": 64}, "a multiple of 128"),
        ({"stages": 5}, "holds 4 stages"),
        ({"tile_m": 256}, "256 accumulators"),
        ({"split_k": 4}, "K is 3 steps of this tile"),
    ],
)
def test_a_tile_that_cannot_work_is_refused_before_any_build(change, reason):
    with pytest.raises(ScheduleError, match=reason):
        by_name(problem_for(product, matrix(8, 136), matrix(136, 8)), "matmul", WIDE | change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 8), (520, 264, 200)])
def test_each_layout(m, n, k, layout, dtype, hopper):
    a = matrix(m, k, layout[0], dtype, padding=8, device=hopper)
    b = matrix(k, n, layout[1], dtype, device=hopper)
    assert_exact(run_fused(product, a, b, params=WIDE), product_of(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_profile_shows_one_kernel_and_no_copy(layout, hopper):
    a, b = matrix(520, 200, layout[0], device=hopper), matrix(200, 264, layout[1], device=hopper)
    bias, residual = dense(264, device=hopper), dense(520, 264, device=hopper)
    fused = fuse(lambda a, b, bias, r: r + ops.relu(a @ b + bias)).with_params({0: PINGPONG})
    fused(a, b, bias, residual)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = fused(a, b, bias, residual)
        torch.cuda.synchronize()
    on_gpu = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
    assert on_gpu == ["fusetune_cutlass_gemm"]
    assert_exact(result, residual + (product_of(a, b) + bias).relu())


@pytest.mark.parametrize("offset", [8, 3], ids=["aligned bias", "misaligned bias"])
def test_slices_and_reshapes_are_read_where_they_lie(offset, hopper):
    def views(x, w, bias):
        return x[3:, 8:72], w.reshape(80, 64)[16:], bias[offset : offset + 64]

    arguments = [dense(*shape, device=hopper) for shape in [(40, 96), (40, 128), (80,)]]
    x, w, bias = views(*arguments)
    result = run_fused(lambda *tensors: ops.linear(*views(*tensors)), *arguments)
    assert_exact(result, product_of(x, w.T, bias))


def test_one_tensor_is_both_operands_and_the_residual(hopper):
    x = dense(64, 64, device=hopper)
    assert_exact(run_fused(lambda x: x @ x.T + x, x), product_of(x, x.T) + x)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_batched_operands_in_every_stride_order(order, hopper):
    a, b = (
        laid_out(shape, order, dtype=torch.bfloat16, device=hopper)
        for shape in [(2, 3, 40, 24), (2, 3, 24, 16)]
    )
    if order[-1] < 2:  # TMA needs a matrix's own axis innermost
        assert "are contiguous" in support.fallback(problem_for(product, a, b))
        assert_exact(fuse(product).with_params({0: SMALL})(a, b), product_of(a, b))
    else:
        assert_exact(run_fused(product, a, b), product_of(a, b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40, 24), (3, 24, 16)),
        ((3, 1, 24), (1, 24, 16)),
        ((2, 1, 40, 24), (3, 24, 16)),
        ((2, 1, 2, 40, 24), (3, 1, 24, 16)),
        ((3, 40, 8), (3, 8, 8)),
    ],
    ids=str,
)
def test_broadcast_batches(left, right, hopper):
    a, b = dense(*left, device=hopper), dense(*right, offset=8, device=hopper)
    assert_exact(run_fused(product, a, b), product_of(a, b))
    stretched = a.expand(2, *a.shape) if a.ndim == 2 else a  # a batch stride of 0
    assert_exact(run_fused(product, stretched, b[:1]), product_of(stretched, b[:1]))


def test_an_innermost_axis_of_size_1(hopper):
    column, row = matrix(40, 1, padding=7, device=hopper), matrix(1, 24, device=hopper)
    assert_exact(run_fused(product, column, row), product_of(column, row))
    a, b = matrix(40, 24, device=hopper), matrix(24, 1, device=hopper)
    assert_exact(run_fused(product, a, b), product_of(a, b))


@pytest.mark.parametrize("equation", ["bkm,bkn->bmn", "bkm,bnk->bmn", "bkm,bkn->bnm"])
def test_an_einsum_runs_on_cutlass(equation, hopper):
    sizes = {"b": 3, "m": 136, "n": 264, "k": 72}
    terms = equation.partition("->")[0].split(",")
    a, b = (dense(*(sizes[label] for label in term), device=hopper) for term in terms)
    result = run_fused(lambda a, b: ops.einsum(equation, a, b), a, b, params=WIDE)
    assert_exact(result, torch.einsum(equation, a.double(), b.double()))


def test_a_prologue_gives_the_same_before_and_after_a_transpose(hopper):
    a, b = dense(40, 24, device=hopper), dense(16, 24, device=hopper)
    programs = (lambda a, b: a @ ops.sin(b).T, lambda a, b: a @ ops.sin(b.T))
    first, second = (
        fuse(each).with_params({0: SMALL | {"kernel": "cutlass"}})(a, b) for each in programs
    )
    assert_exact(first, second)
    expected = a.double() @ b.float().sin().bfloat16().double().T
    torch.testing.assert_close(first.double(), expected, rtol=2**-7, atol=1e-4)


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_any_tile_order_and_split_computes_each_element(data, hopper):
    def draw(values):
        return data.draw(st.sampled_from(values))

    m, n = (8 * data.draw(st.integers(1, 90)) for _ in range(2))
    tile, splits, layout, batch = draw(PLAIN.tuned), draw([1, 1, 2, 3]), draw(LAYOUTS), draw([1, 2])
    k = 8 * data.draw(st.integers(1 + (splits - 1) * tile.tile_k // 8, 70))
    params = vars(tile) | {"split_k": splits, "swap_operands": draw([0, 1])}
    params |= {"raster": draw(RASTERS), "swizzle": draw([1, 2, 4, 8])}
    order = [0, 1, 2] if layout[0] == "T" else [0, 2, 1]
    a = laid_out((batch, m, k), order, dtype=torch.bfloat16, device=hopper)
    b = matrix(k, n, layout[1], device=hopper)
    bias, residual = dense(n, device=hopper), dense(batch, m, n, device=hopper)
    result = run_fused(
        lambda a, b, bias, r: ops.linear(a, b.T, bias) + r, a, b, bias, residual, params=params
    )
    assert_exact(result, product_of(a, b, bias) + residual)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("params", [WIDE, PINGPONG, SMALL | {"split_k": 4}], ids=str)
def test_layers_that_start_early_wait_for_their_operands(params, hopper):
    """Many tiles a block, each launch reading the last one's result, and then in a CUDA graph."""
    x, order = dense(9000, 1024, device=hopper), torch.randperm(1024, device=hopper)
    shuffle = torch.eye(1024, dtype=torch.bfloat16, device=hopper)[order]
    layer = fuse(lambda x, w: ops.linear(x, w) * 2 - x[:1] * 0).with_params({0: params})

    def layers(x, step):
        for _ in range(6):
            x = step(x, shuffle)
        return x

    expected = layers(x, lambda x, _: x[:, order] * 2)
    assert_exact(layers(x, layer), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layers(x, layer)
    x.neg_()
    graph.replay()
    assert_exact(result, -expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_cupy_arrays(hopper):
    cupy = pytest.importorskip("cupy")
    a, b = (dense(*shape, dtype=torch.half).numpy() for shape in [(136, 72), (264, 72)])
    fused = fuse(lambda a, b: ops.relu(a @ b.T)).with_params({0: WIDE})
    expected = np.maximum(a.astype(np.float64) @ b.T, 0).astype(np.float16)
    np.testing.assert_array_equal(fused(cupy.asarray(a), cupy.asarray(b)).get(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_tf32_is_used_only_while_it_is_allowed(hopper, monkeypatch):
    a, b = randn(520, 264, device=hopper), randn(200, 264, device=hopper)
    expected = (a.double() @ b.double().T).relu()
    fused = fuse(lambda a, b: ops.relu(a @ b.T))
    for is_allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", is_allowed)
        for each in (fused, fused.with_params({0: WIDE}))[: 1 + is_allowed]:
            error = (each(a, b) - expected).abs().max().item()
            assert 1e-3 < error < 0.05 if is_allowed else error < 1e-3
        assert len(fused.explain(a, b).segments) == 2 - is_allowed
    before = counters().launches
    fused(a, b)
    assert counters().launches == before + 2
