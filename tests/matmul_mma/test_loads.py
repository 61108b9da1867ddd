"""Each operand has two loads, and its allocation domain says which instructions they are."""

import itertools
import re

import pytest
import torch

from compiler import DataType, FusionDefinition, ops
from tests.matmul_cutlass.running import assert_exact, dense, matrix, product_of
from tests.matmul_mma.running import SLICED, SQUARE, explained, run_mma
from tests.tensors import laid_out

STRAIGHT, TRANSPOSING = ("cp.async", "ldmatrix"), ("cp.async", "ldmatrix.trans")


def product(a, b):
    return a @ b


def loads(function, *arguments, params=SQUARE):
    """For A and then B: the instructions that `explain` shows."""
    text = str(explained(function, *arguments, params=params))
    found = re.findall(r"= set\(T\d+\)  memory=(\w+)  allocation=\[.*\]  \((.*)\)", text)
    assert [memory for memory, _ in found] == ["shared", "local"] * 2
    return (found[0][1], found[1][1]), (found[2][1], found[3][1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("TN", (STRAIGHT, STRAIGHT)),
        ("TT", (STRAIGHT, TRANSPOSING)),
        ("NT", (TRANSPOSING, TRANSPOSING)),
        ("NN", (TRANSPOSING, STRAIGHT)),
    ],
)
def test_a_load_is_transposed_exactly_when_k_is_not_innermost(layout, expected, dtype, device):
    a = matrix(72, 88, layout[0], dtype, padding=8, device=device)
    b = matrix(88, 40, layout[1], dtype, device=device)
    assert loads(product, a, b) == loads(product, a, b, params=SLICED) == expected
    source = explained(product, a, b).source
    assert (".trans" in source) == (layout != "TN")
    assert "mma.sync" in source
    assert_exact(run_mma(product, a, b), product_of(a, b))


def test_the_first_load_inherits_the_allocation_domain_and_the_second_does_not():
    text = str(explained(product, matrix(16, 24, "N"), matrix(24, 8, "N")))
    assert "T2: bfloat16[i16, i24] = set(T0)  memory=shared  allocation=[1, 0]" in text
    assert "T3: bfloat16[i16, i24] = set(T2)  memory=local  allocation=[0, 1]" in text
    assert "T6: bfloat16[i16, i8] = matmul(T3, T5)" in text


def test_a_logical_transpose_of_a_column_major_tensor_is_row_major():
    found = loads(lambda a, b: a.T @ b.T, matrix(24, 16, "N"), matrix(40, 24, "T"))
    assert found == (STRAIGHT, STRAIGHT)


@pytest.mark.parametrize(
    "awkward",
    [{"padding": 1}, {"offset": 3}, {"step": 2}],
    ids=["odd rows", "a misaligned start", "gaps"],
)
def test_rows_that_cp_async_cannot_copy_take_ordinary_loads(awkward, device):
    a, b = matrix(40, 56, device=device, **awkward), matrix(56, 24, device=device, **awkward)
    ordinary = ("ordinary loads", "ldmatrix"), ("ordinary loads", "ldmatrix.trans")
    assert loads(product, a, b) == ordinary
    assert_exact(run_mma(product, a, b), product_of(a, b))


@pytest.mark.parametrize("letter", "TN")
def test_8_bit_elements_are_copied_and_are_never_transposed_by_a_load(letter, device):
    def program(a, w):
        return a @ w.to(DataType.BFloat16)

    a, w = matrix(8, 64, device=device), matrix(64, 48, letter, torch.int8, device=device)
    second = "ordinary loads" if letter == "T" else "ldmatrix"
    assert set(loads(program, a, w)) == {STRAIGHT, ("cp.async", second)}
    assert ".trans" not in explained(program, a, w).source
    assert_exact(run_mma(program, a, w), product_of(a, w))


@pytest.mark.parametrize("letter", "TN")
def test_what_lies_beyond_a_ragged_row_is_not_multiplied(letter, device):
    a, b = (torch.full((48, 48), torch.nan, dtype=torch.half, device=device) for _ in range(2))
    a, b = (a[:21, :35], b[:35, :19]) if letter == "T" else (a.T[:21, :35], b.T[:35, :19])
    a.copy_(dense(21, 35)), b.copy_(dense(35, 19))
    assert loads(product, a, b)[0][0] == "cp.async"
    assert_exact(run_mma(product, a, b), product_of(a, b))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_batched_operands_and_the_result_in_every_stride_order(order, device):
    a, b = (
        laid_out(shape, order, dtype=torch.bfloat16, device=device)
        for shape in [(2, 3, 40, 24), (2, 3, 24, 16)]
    )
    rows_first = order.index(2) < order.index(3)
    assert [each[1].endswith(".trans") for each in loads(product, a, b)] == [
        not rows_first,
        rows_first,
    ]
    with FusionDefinition() as fd:
        result = fd.ops.matmul(fd.from_pytorch(a), fd.from_pytorch(b))
        fd.add_output(fd.ops.stride_order(result, [3 - order.index(axis) for axis in range(4)]))
    assert len(fd.explain([a, b], params={0: SQUARE}).segments) == 1
    (c,) = fd.execute([a, b], params={0: SQUARE})
    assert c.stride() == laid_out(c.shape, order).stride()
    assert_exact(c, product_of(a, b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40, 24), (3, 24, 16)),
        ((3, 5, 24), (24, 16)),
        ((3, 1, 24), (1, 24, 16)),
        ((2, 1, 2, 1, 9, 8), (2, 1, 2, 8, 8)),
        ((40, 1), (1, 24)),
        ((40, 24), (24, 1)),
        ((1, 1), (1, 1)),
    ],
    ids=str,
)
def test_broadcast_batches_and_axes_of_size_1(left, right, device):
    a, b = dense(*left, device=device), dense(*right, offset=8, device=device)
    assert_exact(run_mma(product, a, b), product_of(a, b))
    stretched = a.expand(2, *[1] * max(b.ndim - a.ndim, 0), *a.shape)  # a batch stride of 0
    assert_exact(run_mma(product, stretched, b, params=SLICED), product_of(stretched, b))


def test_an_expanded_row_and_a_backward_stride():
    a, b = dense(1, 24, dtype=torch.half).expand(9, 24), dense(24, 16, dtype=torch.half)
    result = run_mma(product, a.numpy(), b.numpy()[::-1, ::-1])
    assert_exact(torch.from_numpy(result), product_of(a, b.flip(0, 1)))


@pytest.mark.parametrize(("left", "right"), [((24,), (3, 24, 16)), ((3, 40, 24), (24,))], ids=str)
def test_a_vector_operand_with_other_work(left, right, device):
    a, b = dense(*left, device=device), dense(*right, device=device)
    assert_exact(run_mma(lambda a, b: ops.relu((a + 1) @ b), a, b), product_of(a + 1, b).relu())
