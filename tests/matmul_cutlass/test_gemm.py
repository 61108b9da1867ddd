import pytest
import torch

from compiler import counters, fuse, ops
from compiler.errors import ScheduleError
from compiler.heuristics import matmul
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import Target
from compiler.runtime.cuda import cuda_device
from compiler.runtime.toolchains import cutlass_recipe
from tests.tensors import laid_out, problem_for

LAYOUTS = ["TN", "TT", "NT", "NN"]
WIDE = {"tile_m": 128, "tile_n": 256, "tile_k": 64, "cluster_m": 2, "schedule": "cooperative"}
WIDE |= {"cluster_n": 1, "stages": 0}


def product(a, b):
    return a @ b


def matrix(rows, columns, letter="T", dtype=torch.bfloat16, **options):
    return laid_out((rows, columns), [0, 1] if letter == "T" else [1, 0], dtype=dtype, **options)


def gemm_for(function, *arguments):
    problem = problem_for(function, *arguments)
    assert matmul.why_declined(problem) is None
    return matmul.schedule(problem, matmul.default(problem))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_come_from_the_allocation_domains(layout):
    gemm = gemm_for(product, matrix(16, 24, layout[0], padding=8), matrix(24, 40, layout[1]))
    assert gemm.product.layout == layout
    assert gemm.product.a.leading_stride == {"T": 32, "N": 24}[layout[0]]
    tags = [f"cutlass::layout::{'Row' if letter == 'T' else 'Column'}Major, 8" for letter in layout]
    assert f"{tags[0]},\n    cutlass::bfloat16_t, {tags[1]},\n    float" in gemm.source


def test_a_logical_transpose_of_a_column_major_tensor_is_row_major():
    gemm = gemm_for(lambda a, b: a.T @ b.T, matrix(24, 16, "N"), matrix(40, 24, "T"))
    assert gemm.product.layout == "TN"


def test_the_batches_of_a_linear_become_rows():
    x = laid_out((3, 5, 16), range(3), dtype=torch.half)
    made = gemm_for(lambda x, w: ops.linear(x, w), x, matrix(8, 16, dtype=torch.half)).product
    assert (made.m, made.n, made.k, made.batch, made.layout) == (15, 8, 16, 1, "TN")


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (matrix(8, 8), matrix(8, 8, padding=493), "B's rows are 1,002 bytes apart"),
        (matrix(8, 8), matrix(8, 2, "N"), "the output's rows are 4 bytes apart"),
        (matrix(8, 8, offset=1), matrix(8, 8), "A does not start on the 16-byte boundary"),
        (matrix(8, 8, step=2), matrix(8, 8), "neither the rows nor the columns of A"),
        (matrix(1, 8).expand(8, 8), matrix(8, 8), "A's rows overlap"),
        (matrix(8, 8).float(), matrix(8, 8).float(), "float32, not float16 or bfloat16"),
        (matrix(8, 8)[0], matrix(8, 8), "an operand is a vector"),
    ],
)
def test_what_cutlass_cannot_read_is_declined_with_the_reason(a, b, reason):
    assert reason in matmul.why_declined(problem_for(product, a, b))


def test_other_gpus_are_declined():
    problem = problem_for(product, matrix(8, 8), matrix(8, 8), target=Target("A100", "sm_80"))
    assert "need a Hopper GPU" in matmul.why_declined(problem)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tile_m": 64}, "at least 128"),
        ({"stages": 5}, "holds 4 stages"),
        ({"tile_m": 256}, "256 accumulators"),
    ],
)
def test_a_tile_that_cannot_work_is_refused_before_any_build(change, reason):
    with pytest.raises(ScheduleError, match=reason):
        choose(problem_for(product, matrix(8, 8), matrix(8, 8)), WIDE | change, lambda _: False)


def test_an_instantiation_builds_with_nvcc():
    library = cutlass_recipe(gemm_for(product, matrix(16, 64), matrix(64, 32, "N"))).build()
    assert library.startswith(b"\x7fELF")
    assert b"fusetune_cutlass_gemm" in library


def run_on_cutlass(function, *arguments):
    if cuda_device(0).target.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    fused = fuse(function).with_params({0: WIDE})
    assert [each.scheduler for each in fused.explain(*arguments).segments] == ["matmul"]
    before = counters().launches
    result = fused(*arguments)
    assert counters().launches == before + 1
    return result


def assert_exact(result, expected):
    """Products of small whole numbers are exact in float32, so only the last rounding is left."""
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 8), (520, 264, 200)])
def test_each_layout_is_read_without_a_copy(m, n, k, layout, dtype):
    a = matrix(m, k, layout[0], dtype, padding=8, device="cuda")
    b = matrix(k, n, layout[1], dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    result = run_on_cutlass(product, a, b)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_exact(result, a.double() @ b.double())


@pytest.mark.gpu
def test_linear_with_a_bias_and_an_odd_number_of_rows():
    x = laid_out((3, 37, 72), range(3), dtype=torch.bfloat16, device="cuda")
    w, bias = matrix(264, 72, device="cuda"), matrix(1, 264, device="cuda")[0]
    result = run_on_cutlass(lambda bias, w, x: ops.linear(x, w, bias), bias, w, x)
    assert_exact(result, x.double() @ w.double().T + bias.double())


@pytest.mark.gpu
def test_slices_and_reshapes_are_read_where_they_lie():
    def program(x, w, bias, linear):
        return linear(x[3:, 8:72], w.reshape(80, 64)[16:], bias[8:72])

    x, w, bias = (matrix(*shape, device="cuda") for shape in [(40, 96), (40, 128), (1, 80)])
    result = run_on_cutlass(lambda *tensors: program(*tensors, ops.linear), x, w, bias[0])
    assert_exact(
        result, program(x.double(), w.double(), bias[0].double(), torch.nn.functional.linear)
    )


@pytest.mark.gpu
def test_batches_that_are_shared_or_interleaved():
    def batch(shape, order):
        return laid_out(shape, order, dtype=torch.bfloat16, device="cuda")

    lefts = [batch((3, 40, 24), [1, 0, 2]), batch((40, 24), [0, 1]), batch((3, 1, 24), [0, 1, 2])]
    for a in lefts:
        for b in [batch((3, 24, 16), [0, 2, 1]), batch((1, 24, 16), [0, 1, 2])]:
            assert_exact(run_on_cutlass(product, a, b), a.double() @ b.double())
    square = batch((64, 64), [0, 1])
    assert_exact(run_on_cutlass(lambda x: x @ x.T, square), square.double() @ square.double().T)


@pytest.mark.gpu
@pytest.mark.parametrize("equation", ["bkm,bkn->bmn", "bkm,bnk->bmn", "bkm,bkn->bnm"])
def test_an_einsum_runs_on_cutlass(equation):
    sizes = {"b": 3, "m": 136, "n": 264, "k": 72}
    a, b = (
        laid_out([sizes[label] for label in term], range(3), dtype=torch.bfloat16, device="cuda")
        for term in equation.partition("->")[0].split(",")
    )
    result = run_on_cutlass(lambda a, b: ops.einsum(equation, a, b), a, b)
    assert_exact(result, torch.einsum(equation, a.double(), b.double()))
