"""The rewrites that join matmuls, and that move factors past them."""

import pytest
import torch

from compiler import DataType, fuse, ops
from compiler.runtime.arguments import describe_call
from tests.matmul_cutlass.running import WAYS, assert_exact, dense, matrix, product_of
from tests.tensors import problems_for, randn

each_way = pytest.mark.parametrize("way", WAYS)
JOINABLE = [name for name in WAYS if "wide" not in name and name != "pingpong"]


def run_as_one_segment(function, way, *arguments):
    fused = fuse(function).with_params({0: WAYS[way]})
    (only,) = fused.explain(*arguments).segments
    assert "join" in only.ops
    return fused(*arguments)


@pytest.mark.parametrize("way", JOINABLE)
def test_projections_of_one_input_are_one_launch(way, hopper, fewest_segments):
    def program(x, weights, biases):
        return [ops.linear(x, w, bias) for w, bias in zip(weights, biases, strict=True)]

    x = dense(2, 35, 392, device=hopper)
    weights = [matrix(n, 392, device=hopper, padding=8 * n % 3 * 8) for n in (192, 64, 128)]
    biases = [dense(len(each), device=hopper) for each in weights]
    found = run_as_one_segment(program, way, x, weights, biases)
    for result, w, bias in zip(found, weights, biases, strict=True):
        assert result.is_contiguous()
        assert_exact(result, product_of(x, w.T, bias))


@pytest.mark.parametrize("way", ["wide", "pingpong", *JOINABLE])
@pytest.mark.parametrize("layout", "TN")
def test_a_gate_from_two_weights(layout, way, hopper, fewest_segments):
    width = 384 if layout == "T" else 192
    x, gate, up = (
        matrix(*s, device=hopper) for s in [(45, 392), (392, width, layout), (392, width, layout)]
    )
    found = run_as_one_segment(lambda x, a, b: ops.relu(x @ a) * (x @ b), way, x, gate, up)
    assert_exact(found, product_of(x, gate).relu() * product_of(x, up))


@pytest.mark.parametrize("way", ["swapped_wide", "small", "mma", "library"])
def test_the_gradients_of_weights_that_share_an_input(way, hopper, fewest_segments):
    x, *grads = (matrix(264, n, device=hopper) for n in (72, 256, 128))
    found = run_as_one_segment(lambda x, a, b: (a.T @ x, b.T @ x), way, x, *grads)
    for result, grad in zip(found, grads, strict=True):
        assert result.is_contiguous()
        assert_exact(result, product_of(grad.T, x))


@each_way
def test_added_matmuls_share_an_accumulator(way, hopper, fewest_segments):
    def program(residual, xs, ws):
        return xs[0] @ ws[0] + residual + xs[1] @ ws[1] + xs[2] @ ws[2]

    xs = [dense(2, 37, k, device=hopper).sign() for k in (264, 8, 136)]
    ws = [matrix(x.shape[-1], 88, device=hopper).sign() for x in xs]
    residual = dense(2, 37, 88, device=hopper)
    found = run_as_one_segment(program, way, residual, xs, ws)
    assert_exact(found, program(residual.double(), *([t.double() for t in ts] for ts in (xs, ws))))


@pytest.mark.parametrize("odd", ["rows_of_a", "rows_of_b", "layout_of_b"])
def test_added_matmuls_of_which_cutlass_cannot_read_one_piece(odd, hopper, fewest_segments):
    depth, letter = (64, "N") if odd == "layout_of_b" else (12, "T")
    x, w = matrix(70, 64, device=hopper).sign(), matrix(64, 72, device=hopper).sign()
    y = matrix(70, depth, device=hopper, padding=4 * (odd == "rows_of_b"))
    v = matrix(depth, 72, letter, device=hopper, padding=odd == "rows_of_b")
    found = run_as_one_segment(lambda x, w, y, v: x @ w + y @ v, "small", x, w, y, v)
    assert_exact(found, x.double() @ w.double() + y.double() @ v.double())


@pytest.mark.parametrize(
    ("program", "dtype", "value"),
    [
        (lambda x, w: (x @ w).to(torch.float32) + (w @ x).to(torch.float32), torch.half, 625),
        (lambda x, w: (x * 1e-30) @ w, torch.bfloat16, 1e37),
    ],
    ids=["a_sum", "a_factor"],
)
def test_no_rewrite_overflows_where_eager_does_not(program, dtype, value, fewest_segments):
    x, w = torch.full((64, 64), value, dtype=dtype), torch.ones(64, 64, dtype=dtype)
    torch.testing.assert_close(fuse(program)(x, w), program(x, w))


def lora(library, x, w, a, b):
    return x @ w.T + x @ a.T @ b.T * 0.3


def normed_mlp(library, x, out, residual, scale, gate, up):
    hidden = residual + x @ out.T
    hidden = hidden if x.dtype == torch.float64 else hidden.to(torch.float32)
    squares = library.sum(hidden * hidden, -1, True) / x.shape[-1]
    normal = (hidden * library.rsqrt(squares + 1e-6)).to(x.dtype) * scale
    return (normal @ gate.T) * (normal @ up.T)


SHAPES = {
    lora: lambda t, h: [(t, h), (h, h), (16, h), (h, 16)],
    normed_mlp: lambda t, h: [(t, h), (h, h), (t, h), (h,), (2 * h, h), (2 * h, h)],
}


@pytest.mark.parametrize("program", SHAPES)
def test_a_moved_factor_keeps_the_error_within_twice_eagers(program, hopper, fewest_segments):
    given = [randn(*each, device=hopper).bfloat16() for each in SHAPES[program](200, 128)]
    fused = fuse(lambda *tensors: program(ops, *tensors))
    assert len(fused.explain(*given).segments) == 2
    exact = program(torch, *(each.double() for each in given))
    assert (fused(*given) - exact).norm() <= 2 * (program(torch, *given) - exact).norm()


def planned(function, shapes, dtype=torch.bfloat16):
    """The ops of each segment, on an H100."""
    specs = describe_call([torch.empty(each, dtype=dtype) for each in shapes]).arguments
    return [{op.name for op in each.fusion.operations()} for each in problems_for(function, specs)]


@pytest.mark.parametrize("program", SHAPES)
def test_float16_keeps_its_factors_where_they_are(program, fewest_segments):
    assert (
        len(planned(lambda *given: program(ops, *given), SHAPES[program](300, 128), torch.half))
        == 3
    )


def test_matmuls_stay_apart_where_joined_they_would_lose_their_epilogue():
    def program(x, a, b, c):
        return (x @ a.T) * (x @ b.T) * (x @ c.T)

    segments = planned(program, [(8192, 1024), *[(1024, 1024)] * 3])
    assert all("linear" in each or "matmul" in each for each in segments)


def test_a_matmul_is_not_joined_to_one_that_it_needs(hopper, fewest_segments):
    x, w = matrix(64, 64, device=hopper).sign(), matrix(64, 64, "N", device=hopper).sign()
    found = fuse(lambda x, w: x @ ops.sign(x @ w).T)(x, w)
    assert_exact(found, product_of(x, product_of(x, w).sign().T))


def test_a_sum_stays_apart_if_one_of_its_terms_is_needed_too(fewest_segments):
    segments = planned(lambda x, y, a, b: (x @ a + (own := y @ b), own), [(64, 64)] * 4)
    assert not any("join" in each for each in segments)


def test_a_softmax_keeps_its_own_reductions_since_it_reads_the_rows_anyway():
    _, softmax = planned(lambda x, w: ops.softmax(x @ w, 1), [(8192, 512), (512, 1024)])
    assert {"max", "sum"} <= softmax


def test_a_bias_gradient_joins_the_matmul_that_makes_its_terms():
    def program(grad, w, before):
        grad = ops.cast(ops.where(before > 0, grad @ w, 0), DataType.BFloat16)
        return grad, ops.sum(grad, [0])

    assert len(planned(program, [(8192, 2048), (2048, 4096), (8192, 4096)])) == 1


@pytest.mark.parametrize("is_merged", [False, True])
@each_way
def test_work_on_an_epilogues_operands_joins_it(way, is_merged, hopper, fewest_segments):
    def program(library, grad, w, gate, up):
        change = (grad @ w).reshape(gate.shape)
        halves = [change * up, change * gate]
        return [gate * up, *([library.cat(halves, -1)] if is_merged else halves)]

    given = [dense(*s, device=hopper) for s in [(70, 392), (392, 72), (2, 35, 72), (2, 35, 72)]]
    for each in given[:2]:  # so that the matmul is not rounded
        each.mul_(each.abs() > 5).sign_()
    fused = fuse(lambda *own: program(ops, *own)).with_params({0: WAYS[way]})
    assert [each.scheduler for each in fused.explain(*given).segments] == ["matmul"]
    for pair in zip(fused(*given), program(torch, *(t.double() for t in given)), strict=True):
        assert_exact(*pair)
