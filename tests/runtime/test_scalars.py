import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from compiler import DataType, FusionDefinition, FusionError, fuse, ops


def arithmetic(a, b, sqrt):
    return a + b, a - b, a * b, a / b, -a, a**b, sqrt(a), (a + 1) * (a + 1) - b


@fuse
def as_tensors(one, a, b):
    return [one * each for each in arithmetic(a, b, ops.sqrt)]


@given(st.floats(), st.floats())
@example(1.0, 0.0)
@example(-8.0, 0.5)
@example(1e200, 2.0)
@example(0.0, -1.0)
@example(0.9, 10.0)
def test_float_arithmetic_is_ieee_where_python_would_raise(a, b):
    with np.errstate(all="ignore"):
        expected = arithmetic(np.float64(a), np.float64(b), np.sqrt)
    np.testing.assert_allclose(np.concatenate(as_tensors(np.ones(1), a, b)), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("function", "n"),
    [
        (lambda n: n * -4 - n, 3),
        (lambda n: 2**-n, 3),
        (lambda n: 1 / (10**n + 1), 19),
        (lambda n: -(n**-2) // 0.1, 2),
        (lambda n: (n > 1) + (n > 0), 2),
        (lambda n: n - 2**60, 2**60 + 1),
    ],
)
def test_arithmetic_on_an_int_argument_is_pythons(function, n):
    assert fuse(lambda one, n: one * function(n))(np.ones(1), n).item() == function(n)


@pytest.mark.parametrize(
    "function",
    [lambda n: n * 2**62, lambda n: 2**-n, lambda n: 1 << 20 * n, lambda n: 1 // (n - 4)],
)
def test_an_int_that_int64_cannot_hold_is_refused(function):
    with pytest.raises(FusionError, match=r"test_scalars.py:\d+: .* gives no int64"):
        fuse(lambda one, n: one * function(n))(np.ones(1, np.int64), 4)


@pytest.mark.parametrize(("number", "expected"), [(2.0**24, 0), (3.0, 1), (1e39, np.nan)])
def test_a_float32_scalar_rounds_at_each_step(number, expected):
    with FusionDefinition() as fd:
        one, s = fd.define_tensor([-1]), fd.define_scalar(DataType.Float)
        step = fd.ops.sub(fd.ops.add(s, fd.define_scalar(1.0, DataType.Float)), s)
        fd.add_output(fd.ops.mul(one, step))
    np.testing.assert_equal(fd.execute([np.ones(1, np.float32), number])[0], [expected])
