import collections
import enum
import itertools
import math
import operator

import numpy as np
import pytest
import torch

from compiler import DataType, FusionError, counters, fuse, ops
from compiler.frontend.fuse import trace
from compiler.runtime.arguments import describe_call
from tests.tensors import randn

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_result_dtypes_are_pytorchs():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(2,), ()]]

    def program(a, b, where):
        return a + b, b / a, a < b, where(a > 0, a, b), where(a > 0, 1.0, 2)

    for a, b in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        described = describe_call([a, b]).arguments
        outputs = trace(lambda a, b: program(a, b, ops.where), described).fusion.outputs
        expected = [str(each.dtype) for each in program(a, b, torch.where)]
        assert [f"torch.{each.dtype.value}" for each in outputs] == expected, (a, b)


def test_python_operators(device):
    def program(x, n):
        floats = -x, +x, abs(x), 1 - x, 2 / x, x // 0.7, x % -2, x**2, 2**x, (x > 0) & (x <= 1)
        return *floats, n // 2, n % -3, n / 2, ~n, n ^ 5, 1 | n, n << 2, n >> 1, n**2, n != 0

    x, n = randn(40, device=device), torch.arange(-20, 20, device=device)
    torch.testing.assert_close(fuse(program)(x, n), program(x, n))


def test_composite_ops(device):
    x, y = randn(3, 9, device=device), randn(9, device=device)
    x[0, 0] = math.nan

    @fuse
    def program(x, y):
        return ops.clamp(x, -0.5, 0.5), ops.threshold(x, 0.1, 9.0), ops.addcmul(x, x, y, 0.5)

    expected = x.clamp(-0.5, 0.5), torch.threshold(x, 0.1, 9.0), torch.addcmul(x, x, y, value=0.5)
    torch.testing.assert_close(program(x, y), expected, equal_nan=True)


def test_changing_a_number_compiles_nothing(device):
    scale, x = fuse(lambda x, rate, step: x * (rate**step / 3)), randn(8, device=device)
    scale(x, 0.5, 1)
    before = counters().compiles
    for rate, step in [(0.9, 2), (0.9, 3), (np.float32(2), 3), (0.0, 1), (-0.0, 1), (1e300, 1)]:
        result, expected = scale(x, rate, step), x * (float(rate) ** step / 3)
        torch.testing.assert_close(result, expected)
        assert torch.equal(result.signbit(), expected.signbit())
    assert counters().compiles == before


def test_a_python_float_brings_no_float64_into_a_float32_kernel():
    source = fuse(lambda x, s: ops.gelu(x * s + 0.1)).explain(randn(8), 2.5).segments[0].source
    assert "double" not in source


def test_an_explicit_cast_rounds_and_an_intermediate_need_not(device):
    x = torch.tensor([1.0], dtype=torch.bfloat16, device=device)
    kept, rounded = fuse(lambda x: ((x + 0.001) - x, (x + 0.001).to(x.dtype) - x))(x)
    assert kept.item() == pytest.approx(0.001, rel=0.01)
    assert rounded.item() == 0


def test_a_half_tensor_is_compared_with_a_half_scalar():
    assert fuse(lambda x: x == 0.1)(torch.tensor([0.1]).half()).item()


@pytest.mark.parametrize("function", [lambda x, s: x / s, lambda x, s: x * 1e-4 == 0.1])
def test_half_precision_is_rounded_for_a_comparison_but_not_for_a_scale(function):
    x, scale = torch.tensor([1000.0]).half(), torch.tensor(65536.0)
    torch.testing.assert_close(fuse(function)(x, scale), function(x, scale))


def test_a_power_of_a_half_is_a_root():
    x = torch.tensor([-math.inf, -0.0, 4])
    roots = fuse(lambda x: (x**0.5, x**-0.5))(x)
    torch.testing.assert_close(roots, (x**0.5, x**-0.5), equal_nan=True)


def test_an_intermediate_changes_in_place_under_all_its_names():
    def program(x, y):
        total = alias = x * 2
        total += y
        return alias

    x, y = torch.ones(2).half(), torch.ones(2)
    torch.testing.assert_close(fuse(program)(x, y), program(x, y))


def test_a_trace_sees_dtypes_and_enums():
    mode = enum.IntEnum("Mode", "ADD SUB")

    @fuse
    def program(x, how, dtype):
        step = 10 if x.dtype in (torch.float32, np.float64) else 1
        return (x + step if how is mode.ADD else x - step).to(dtype)

    assert program(torch.zeros(1), mode.ADD, torch.int8).tolist() == [10]
    assert program(torch.zeros(1), mode.SUB, torch.int8).tolist() == [-10]
    assert program(np.zeros(1), mode.ADD, np.int8).tolist() == [10]
    assert program(np.zeros(1, np.half), mode.ADD, np.dtype("i2")).tolist() == [1]


def test_special_constants(device):
    constants = [math.inf, -math.inf, math.nan, -0.0, 1e-45, 2**62, -(2**63)]
    for x in (torch.ones(2, device=device), torch.ones(2, dtype=torch.int64, device=device)):
        results = fuse(lambda x: [x * constant for constant in constants])(x)
        torch.testing.assert_close(results, [x * each for each in constants], equal_nan=True)


def test_keywords_flags_nesting_and_structured_results():
    Pair = collections.namedtuple("Pair", "low high")
    shift = fuse(lambda x, by=1: x + by)

    @fuse
    def program(x, *, negate=False, by=2.0):
        x = -x if negate else x
        return {"pair": Pair(shift(x), shift(x, by=by)), "outer": [x[:, None] * x[None]]}

    x = np.array([1.0, 2.0])
    for options, low, high in [({}, [2, 3], [3, 4]), ({"by": 5, "negate": True}, [0, -1], [4, 3])]:
        result = program(x, **options)
        assert (result["pair"].low.tolist(), result["pair"].high.tolist()) == (low, high)
        assert result["outer"][0].tolist() == [[1, 2], [2, 4]]


def test_a_shape_read_in_the_trace_follows_the_call():
    mean = fuse(lambda x: ops.sum(x, -1) / x.shape[-1])
    assert [mean(np.ones((1, size))).item() for size in (2, 5)] == [1, 1]


def test_zero_d_arrays_come_back_as_arrays():
    result = fuse(lambda x: ops.cast(x, DataType.Int) + 1)(np.array(2.5))
    assert isinstance(result, np.ndarray)
    assert (result.shape, result.item()) == ((), 3)


def test_an_error_gives_the_users_line():
    def mismatched(a, b):
        return a * b

    line = mismatched.__code__.co_firstlineno + 1
    message = rf"test_fuse.py:{line}: mul cannot combine sizes \(5, 6\) and \(4, 6\): axis 0 is 5"
    with pytest.raises(FusionError, match=message):
        fuse(mismatched)(randn(5, 6), randn(4, 6))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: x if x > 0 else -x, [randn(1)], "cannot branch on them"),
        (lambda x: np.ones(1) + x, [randn(1)], "pass every array as an argument"),
        (lambda x: None, [randn(1)], "must return tensors"),
        (lambda x, y: x + y, [randn(1), np.ones(1)], "torch on the CPU, and argument 1 is numpy"),
        (lambda x, ys: x, [randn(1), iter([randn(1)])], "cannot take this list_iterator"),
        (lambda n: n, [2.0], "not a number"),
        (lambda x, n: x + n, [randn(1), 2**70], "does not fit in int64"),
        (lambda x: x + 1, [torch.tensor([1j]).conj().imag], "resolve_neg"),
        (
            lambda x: ops.clamp(x, 0, 300),
            [np.ones(1, np.uint8)],
            "300, which does not fit in uint8",
        ),
        (lambda x: operator.iadd(x.reshape(-1), 1), [randn(2, 2)], "cannot be changed in place"),
        (lambda x: operator.iadd(x > 0, 1.5), [randn(1)], "in place cannot store"),
        (lambda x: x + 1, [np.ones(1, np.uint16)], "uint16 is not supported"),
        (lambda x: x + 1, [np.ones(1, ">f4")], ">f4 is not supported"),
        (lambda x: x + 1, [np.ma.ones(2)], "mask"),
        (lambda x: x + 1, [torch.ones(1, device="meta")], "tensors on meta"),
        (lambda x: x + 1, [torch.ones(2).to_sparse()], "sparse"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(function, arguments, message):
    with pytest.raises(FusionError, match=rf"^test_fuse.py:\d+: .*{message}"):
        fuse(function)(*arguments)


def test_a_class_may_hold_a_fused_function_or_a_fused_method():
    class Layer:
        double = fuse(lambda x: x * 2)

        @fuse
        def method(self, x):
            return x * 2

    np.testing.assert_array_equal(Layer().double(np.ones(2)), [2, 2])
    np.testing.assert_array_equal(Layer().method(np.ones(2)), [2, 2])


def test_a_branch_on_a_number_argument_follows_its_value():
    signed = fuse(lambda x, n: x if n > 0 else -x)
    assert [signed(np.ones(1), n).item() for n in (3, -1, 2, 3, -1)] == [1, -1, 1, 1, -1]
