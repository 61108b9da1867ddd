import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compiler import counters, fuse
from compiler.heuristics import pointwise
from compiler.runtime.toolchains import cubin_recipe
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
    return fuse(function).explain(*arguments).segments[0].source.partition("using index_t")[2]


def test_contiguous_operands_move_16_bytes_at_a_time_with_no_division():
    text = kernel_text(lambda x, y: x + y, *[randn(6, 5, 8, dtype=torch.bfloat16)] * 2)
    assert (text.count("ft::load<8>"), text.count("ft::store<8>")) == (2, 1)
    assert "divide" not in text


def test_one_misaligned_operand_leaves_the_others_vectorized():
    text = kernel_text(lambda x, y: x + y, randn(1024), randn(1025)[1:])
    assert "ft::load<4>(T0_tile" in text
    assert "ft::load<4>(T1_tile" not in text
    assert "ft::store<4>" in text


def test_a_later_call_that_changes_only_the_alignment_is_right(device):
    double, memory = fuse(lambda x: x * 2), randn(200, device=device)
    for start in (0, 1, 2, 4):
        torch.testing.assert_close(double(memory[start : start + 128]), memory[start:][:128] * 2)


def test_negative_strides():
    x = np.arange(96, dtype=np.float32).reshape(4, 24)
    for view in (x[::-1], x[:, ::-1], x[::-2, 20:2:-3].T):
        np.testing.assert_array_equal(fuse(lambda x: x + 1)(view), view + 1)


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
    assert counters().compiles == before + 1


def test_indices_are_64_bit_only_when_the_addresses_need_it():
    memory = np.zeros(2**31 + 64, np.int8)  # pages that are never touched take no memory
    memory[-1] = 5
    far = np.lib.stride_tricks.as_strided(memory, (2, 64), (2**31, 1))
    assert kernel_text(lambda x: x + 1, far).startswith(" = long long;")
    assert kernel_text(lambda x: x + 1, memory[: 2**30]).startswith(" = int;")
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
    kernel = pointwise.schedule(problem, {"vector": 8, "unroll": 2, "block": 64, "grid": grid})
    assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(1500):
            x = x + 1
        return x

    x = np.arange(3, dtype=np.float64)
    np.testing.assert_array_equal(fuse(chain)(x), x + 1500)
