import ctypes
import functools
import math
import mmap
import operator
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compiler import counters, fuse, ops
from compiler.heuristics.schedulers import pointwise
from compiler.runtime.build.recipes import cubin_recipe
from tests.tensors import laid_out, problem_for, randn

SIZES = st.sampled_from([1, 2, 3, 8, 12, 16, 33])
DTYPES = st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.float64])


@st.composite
def operands(draw, shape, device):
    own = [draw(st.sampled_from([size, size, size, 1])) for size in shape]
    own = own[draw(st.sampled_from([0, 0, len(shape) // 2])) :]
    order = draw(st.just(range(len(own))) | st.permutations(range(len(own))))
    padding, offset = draw(st.sampled_from([0, 0, 1, 16])), draw(st.sampled_from([0, 0, 1, 4]))
    step = draw(st.sampled_from([1, 1, 1, 2]))
    tensor = laid_out(own, order, padding, offset, step, draw(DTYPES), device)
    return tensor.expand(shape) if draw(st.integers(0, 4)) == 0 else tensor


def program(a, b, c):
    return a * b + c, c - a


@given(data=st.data())
def test_any_layout_with_any_parameters(device, data):
    shape = data.draw(st.lists(SIZES, max_size=4).filter(lambda shape: math.prod(shape) < 50_000))
    inputs = [data.draw(operands(shape, device)) for _ in range(3)]
    space = pointwise.space(problem_for(lambda x: -x, inputs[0]))
    params = {knob.name: data.draw(st.sampled_from(knob.values)) for knob in space.knobs}
    results = fuse(program).with_params({0: params})(*inputs)
    for result, expected in zip(results, program(*inputs), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def kernel_text(function, *arguments):
    return fuse(function).explain(*arguments).segments[0].source.partition('extern "C"')[2]


def index_type(function, *arguments):
    source = fuse(function).explain(*arguments).segments[0].source
    return re.match("using index_t = (.*);", source)[1]


def test_contiguous_operands_move_16_bytes_at_a_time_with_no_division():
    text = kernel_text(lambda x, y: x + y, *[randn(6, 5, 8, dtype=torch.bfloat16)] * 2)
    inside, _, _ = text.partition("else")  # the threads that do not hold the tail
    assert (inside.count("ft::load<8>"), inside.count("ft::store<8>")) == (2, 1)
    assert "divide" not in text


def test_one_misaligned_operand_leaves_the_others_vectorized():
    text = kernel_text(lambda x, y: x + y, randn(1024), randn(1025)[1:])
    assert "ft::load<4>(T0 " in text
    assert "ft::Window<4, float, -1> T1_tile" in text
    assert "ft::store<4>" in text


def test_a_later_call_that_changes_only_the_alignment_is_right(device):
    double, memory = fuse(lambda x: x * 2), randn(200, device=device)
    for start in (0, 1, 2, 4):
        torch.testing.assert_close(double(memory[start : start + 128]), memory[start:][:128] * 2)


def test_negative_and_overlapping_strides():
    x = np.arange(96, dtype=np.float32).reshape(4, 24)
    windows = np.lib.stride_tricks.sliding_window_view(x[1], 9)
    for view in (x[::-1], x[:, ::-1], x[::-2, 20:2:-3].T, windows):
        np.testing.assert_array_equal(fuse(lambda x: x + 1)(view), view + 1)
        moved = fuse(lambda x: (ops.pad(x[1:].T.reshape(-1), [3, 0]), ops.sum(x, 0)))(view)
        np.testing.assert_array_equal(moved[0], np.pad(view[1:].T.ravel(), (3, 0)))
        np.testing.assert_array_equal(moved[1], view.sum(0))


def test_a_tensor_read_at_two_indices(device):
    x = randn(24, 24, device=device)
    torch.testing.assert_close(fuse(lambda x: (x * 2) - (x * 2).T + x.T)(x), x * 2 - x.T)


def test_the_result_is_laid_out_like_its_operand(device):
    x = randn(2, 6, 5, 4, device=device).contiguous(memory_format=torch.channels_last)
    assert fuse(lambda x: x + 1)(x).stride() == (x + 1).stride()


def test_new_sizes_share_a_kernel(empty_home):
    add, before = fuse(lambda x, bias: x + bias), counters().compiles
    for rows, columns in [(3, 8), (100, 64), (64, 64), (7, 2048), (1000, 24)]:
        x, bias = randn(rows, columns), randn(columns)
        torch.testing.assert_close(add(x, bias), x + bias)
    assert counters().compiles == before + 2  # for the first sizes, and for any


def test_indices_are_64_bit_only_when_the_addresses_need_it():
    memory = np.zeros(2**31 + 64, np.int8)  # pages that are never touched take no memory
    memory[-1] = 5
    far = np.lib.stride_tricks.as_strided(memory, (2, 64), (2**31, 1))
    assert index_type(lambda x: x + 1, far) == "long long"
    assert index_type(lambda x: x + 1, memory[: 2**30]) == "int"
    wide = memory[: 2**30].reshape(2**15, 2**15)
    assert index_type(lambda x: x + x.T, wide) == "int"
    assert index_type(lambda x: x.T.reshape(-1)[1:].reshape(-1, 3) + 1, wide) == "int"
    np.testing.assert_array_equal(fuse(lambda x: x + 1)(far), far + 1)


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    x = torch.randint(-9, 9, (2**16 + 1, 2**15 + 16), dtype=torch.int8, device="cuda")
    bias = x[5].clone()
    for grid in ("flat", "rows"):
        add = fuse(lambda x, bias: x + bias).with_params({0: {"grid": grid}})
        assert torch.equal(add(x, bias), x + bias)


@pytest.mark.parametrize("grid", ["flat", "rows"])
def test_kernels_with_tails_and_broadcasts_compile_for_sm_90a(grid):
    problem = problem_for(lambda x, b: x + b, randn(9, 1001, dtype=torch.half), randn(9, 1))
    (kernel,) = pointwise.schedule(
        problem, {"vector": 8, "unroll": 2, "block": 64, "grid": grid}
    ).kernels
    assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


@pytest.mark.parametrize("width", [4099, 4104])
@pytest.mark.parametrize("dtype", [torch.int8, torch.half, torch.float64], ids=str)
def test_large_tensors_with_shifted_rows(width, dtype, device):
    """These are large enough for peeled rows, and for shifts that are part of the source."""

    def program(x, cat):
        return cat([x[:, 3:], x[:, :3]], 1) + x, cat([x, x[:, :5]], 1), cat([x[:, :9]] * 31, 1)

    x = laid_out((1030, width), [0, 1], dtype=dtype, device=device)
    for number, expected in enumerate(program(x, torch.cat)):
        assert torch.equal(fuse(lambda x, n=number: program(x, ops.cat)[n])(x), expected)


def test_no_load_strays_past_either_end_of_a_tensor():
    """Its memory lies between two pages that cannot be read."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 3 * page), np.float16)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    middle = pages[page // 2 : page]
    middle[:] = np.arange(len(middle))
    for x in (middle[:603].reshape(9, 67), middle[-603:].reshape(9, 67)):
        for grid in ("flat", "peeled"):
            padded = fuse(lambda x: ops.pad(x, [19, 30, 1, 1])).with_params({0: {"grid": grid}})
            np.testing.assert_array_equal(padded(x), np.pad(x, [(1, 1), (19, 30)]))
        np.testing.assert_array_equal(fuse(lambda x: x.T.contiguous())(x), x.T)


@pytest.mark.gpu
def test_movement_and_reductions_over_two_billion_elements():
    x = torch.randint(-9, 9, (2**16 + 1, 2**15 + 3), dtype=torch.int8, device="cuda")
    assert torch.equal(fuse(lambda x: x.T.contiguous())(x), x.T)
    assert torch.equal(fuse(lambda x: ops.pad(x, [1, 2]))(x), torch.nn.functional.pad(x, [1, 2]))
    assert torch.equal(fuse(lambda x: ops.max(x, 1))(x), x.amax(1))
    rows = torch.tensor([2**16, 0, -1], device="cuda")
    assert torch.equal(fuse(lambda x, rows: ops.index_select(x, rows, 0))(x, rows), x[rows])


def test_a_chain_of_5000_ops_needs_no_recursion():
    def chain(x):
        for _ in range(1000):
            x = (x.T + 1).reshape(3, 2)[::1, :] * 1 - 0
        return x

    x = np.arange(6, dtype=np.float64).reshape(3, 2)
    assert len(fuse(chain).explain(x).segments) > 1
    additions = fuse(lambda x: functools.reduce(operator.add, [1] * 5000, x))
    np.testing.assert_array_equal(additions(x), x + 5000)
