"""The values of fused epilogues: of each kernel. Without a GPU, CUTLASS has a stand-in."""

import itertools

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch.nn import functional

from compiler import DataType, FusionDefinition, counters, fuse, ops
from tests.matmul_cutlass.running import (
    SMALL,
    WAYS,
    assert_exact,
    dense,
    matrix,
    product_of,
    run_fused,
)
from tests.programs import epilogues
from tests.tensors import laid_out, randn

each_way = pytest.mark.parametrize("params", WAYS.values(), ids=WAYS)
_SOME = ["small", "swapped_split", "mma", "mma_cluster"]
some_ways = pytest.mark.parametrize("params", [WAYS[name] for name in _SOME], ids=_SOME)


@each_way
def test_a_bias_scales_a_residual_and_a_scalar(params, hopper):
    def program(x, w, bias, by_row, by_column, residual, scale):
        return residual + ops.linear(x, w, bias) * by_row * by_column * scale

    shapes = [(3, 91, 456), (264, 456), (264,), (3, 91, 1), (264,), (3, 91, 264)]
    x, w, bias, *others = (dense(*shape, device=hopper) for shape in shapes)
    by_row, by_column, residual = (each.double() for each in others)
    for scale in (0.5, -4.0):
        result = run_fused(program, x, w, bias, *others, scale, params=params)
        assert_exact(result, residual + product_of(x, w.T, bias) * by_row * by_column * scale)


@each_way
def test_training_keeps_the_pre_activation(params, hopper):
    def program(x, w):
        before = x @ w.T
        return ops.relu(before), before

    x, w = matrix(300, 392, device=hopper), matrix(392, 392, device=hopper)
    after, before = run_fused(program, x, w, params=params)
    assert_exact(before, product_of(x, w.T))
    assert_exact(after, product_of(x, w.T).relu())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.gelu, functional.gelu),
        (lambda x: ops.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
        (ops.silu, functional.silu),
        (ops.sin, torch.sin),  # whose slow path has a table, and an array on the stack
    ],
    ids=["gelu", "gelu_tanh", "silu", "sin"],
)
def test_activations(ours, theirs, hopper):
    x, w, bias = (
        dense(70, 64, device=hopper) / 8,
        dense(72, 64, device=hopper) / 16,
        dense(72, device=hopper) / 4,
    )
    result = run_fused(lambda x, w, bias: ours(ops.linear(x, w, bias)), x, w, bias)
    expected = theirs(product_of(x, w.T, bias))
    torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=1e-6)


@some_ways
def test_outputs_of_other_dtypes(params, hopper):
    def program(a, b, mask):
        c = a @ b.T
        return (
            ops.cast(c, DataType.Float) + 0.5,
            c > 0,
            ops.cast(ops.where(mask, c, 1), DataType.Int32),
        )

    a, b = matrix(67, 392, device=hopper), matrix(80, 392, device=hopper)
    mask, c = randn(67, 80, device=hopper) > 0, product_of(a, b.T)
    results = run_fused(program, a, b, mask, params=params)
    assert [each.dtype for each in results] == [torch.float32, torch.bool, torch.int32]
    for result, expected in zip(results, (c + 0.5, c > 0, torch.where(mask, c, 1)), strict=True):
        assert_exact(result, expected)


@some_ways
def test_a_float32_sum_of_16_bit_products_is_not_rounded(params, hopper):
    def program(a, b):
        wide_a, wide_b = (ops.cast(each, DataType.Float) for each in (a, b))
        return ops.sum(wide_a[:, None, :] * wide_b[None, :, :], [2])

    a, b = matrix(72, 520, device=hopper), matrix(40, 520, device=hopper)
    result = run_fused(program, a, b, params=params)
    assert result.dtype == torch.float32
    assert_exact(result, a.double() @ b.double().T)


@some_ways
@pytest.mark.parametrize(("m", "n"), [(1, 8), (5, 1), (33, 131), (70, 70)])
def test_rows_of_any_length_and_a_misaligned_residual(m, n, params, hopper):
    a, b = matrix(m, 260, padding=4, device=hopper), matrix(n, 260, padding=4, device=hopper)
    residual = matrix(m, n, padding=3, offset=1, device=hopper)
    result = run_fused(lambda a, b, r: a @ b.T - r, a, b, residual, params=params)
    assert_exact(result, product_of(a, b.T) - residual.double())


@some_ways
def test_heads_are_split_off_and_written_in_their_order(params, hopper):
    def program(x, w, by_head):
        heads = ops.reshape(ops.linear(x, w), [2, 37, 3, 24]) * by_head
        return ops.stride_order(ops.permute(heads, [0, 2, 1, 3]), [3, 2, 1, 0])

    x, w, by_head = (dense(*shape, device=hopper) for shape in [(2, 37, 392), (72, 392), (3, 1)])
    result = run_fused(program, x, w, by_head, params=params)
    assert result.is_contiguous()
    assert_exact(result, (product_of(x, w.T).view(2, 37, 3, 24) * by_head).permute(0, 2, 1, 3))


@some_ways
def test_the_other_operands_may_be_gathered_padded_or_transposed(params, hopper):
    def program(a, b, table, rows, short, flipped):
        return a @ b.T + ops.index_select(table, rows, 0) + ops.pad(short, [3, 5]) + flipped.T

    shapes = [(70, 392), (48, 392), (9, 48), (70, 40), (48, 70)]
    a, b, table, short, flipped = (dense(*shape, device=hopper) for shape in shapes)
    rows = torch.arange(70, device=hopper) * 5 % 9
    result = run_fused(program, a, b, table, rows, short, flipped, params=params)
    others = table[rows].double() + functional.pad(short, (3, 5)) + flipped.T
    assert_exact(result, product_of(a, b.T) + others)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_each_stride_order_is_written_directly(order, hopper):
    a, b = (
        dense(2, 3, 40, 16, device=hopper),
        laid_out((2, 3, 16, 24), [0, 1, 3, 2], dtype=torch.bfloat16, device=hopper),
    )
    result = run_fused(lambda a, b: ops.stride_order(a @ b, order), a, b)
    assert tuple(sorted(result.stride()).index(each) for each in result.stride()) == order
    assert_exact(result, product_of(a, b))


@pytest.mark.parametrize("way", ["wide", "swapped_wide", "swapped", "split", "library"])
def test_a_column_major_output_of_a_tall_product(way, hopper):
    x, w, bias = (dense(*shape, device=hopper) for shape in [(3, 44, 392), (72, 392), (72,)])
    program = lambda x, w, bias: ops.stride_order(ops.linear(x, w, bias), [1, 0, 2])  # noqa: E731
    result = run_fused(program, x, w, bias, params=WAYS[way])
    assert result.stride() == (44, 1, 132)
    assert_exact(result, product_of(x, w.T, bias))


def test_swiglu_is_its_two_products_and_no_more(hopper):
    fused = fuse(lambda x, gate, up: ops.silu(ops.linear(x, gate)) * ops.linear(x, up))
    fused = fused.with_params({0: SMALL, 1: SMALL})
    x, gate, up = (
        dense(70, 64, device=hopper) / 8,
        dense(72, 64, device=hopper) / 16,
        dense(72, 64, offset=8, device=hopper),
    )
    before = counters().launches
    result = fused(x, gate, up)
    assert counters().launches == before + 2
    expected = functional.silu(product_of(x, gate.T)) * product_of(x, up.T)
    torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("way", ["small", "split", "library"])
def test_a_gradient_is_accumulated_in_place(way, hopper):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], dtype=DataType.BFloat16) for _ in range(2))
        total = fd.define_tensor([-1, -1], dtype=DataType.Float)
        fd.add_output(fd.ops.add(total, fd.ops.matmul(a, b)), total)
    a, b = matrix(72, 456, device=hopper), matrix(456, 88, "N", device=hopper)
    total = matrix(72, 88, dtype=torch.float32, device=hopper)
    expected = total.double() + product_of(a, b)
    assert len(fd.explain([a, b, total]).segments) == 1
    fd.execute([a, b, total], params={0: WAYS[way]})
    assert_exact(total, expected)


def test_an_update_waits_if_another_thread_reads_the_old_value(hopper):
    with FusionDefinition() as fd:
        a, b, old = (fd.define_tensor([-1, -1], dtype=DataType.BFloat16) for _ in range(3))
        c = fd.ops.matmul(a, b)
        fd.add_output(fd.ops.add(c, old))
        fd.add_output(fd.ops.permute(c, [1, 0]), old)
    a, b, old = (
        matrix(136, 136, letter, offset=n, device=hopper)
        for n, letter in [(0, "T"), (8, "N"), (16, "T")]
    )
    c, before = product_of(a, b), old.double()
    assert "update" not in fd.explain([a, b, old]).segments[0].ops
    (total,) = fd.execute([a, b, old], params={0: SMALL})
    assert_exact(total, c + before)
    assert_exact(old, c.T)


def test_dropout_draws_the_same_numbers_as_a_pointwise_kernel(hopper):
    def program(a, b):
        c = a @ b.T
        return ops.where(ops.rand_like(c) < 0.25, 0, c)

    a, b, results = matrix(70, 64, device=hopper), matrix(72, 64, device=hopper), []
    for params in (SMALL, WAYS["library"]):
        torch.manual_seed(3)
        results.append(run_fused(program, a, b, params=params))
    assert_exact(*results)
    kept = results[0] != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert_exact(results[0][kept], product_of(a, b.T)[kept])


@given(data=st.data())
def test_a_random_program_after_a_product(data, hopper):
    program = data.draw(epilogues(hopper))
    (fd, handles), arguments = program.definition(), program.arguments()
    way = data.draw(
        st.sampled_from([name for name in WAYS if "wide" not in name and name != "pingpong"])
    )
    segments = enumerate(fd.explain(arguments).segments)
    params = {n: WAYS[way] for n, each in segments if "matmul" not in each.refusals}
    note(params)
    for result, expected in zip(
        fd.execute(arguments, params=params), program.returned(handles), strict=True
    ):
        assert_exact(result.cpu(), expected)
    inputs = [number for number, step in enumerate(program.steps) if not step]
    for target, new in program.updates.items():
        assert_exact(arguments[inputs.index(target.number)].cpu(), program[new])
