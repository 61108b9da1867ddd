import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from compiler import DataType, FusionDefinition, fuse, ops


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


@pytest.mark.parametrize(("a", "b", "expected"), [(3, -4, -15), (2**62, 4, -(2**62))])
def test_integer_arithmetic_wraps(a, b, expected):
    result = fuse(lambda one, a, b: one * (a * b - a))(np.ones(1, np.int64), a, b)
    assert result.tolist() == [expected]


@pytest.mark.parametrize(("number", "expected"), [(2.0**24, 0), (3.0, 1), (1e39, np.nan)])
def test_a_float32_scalar_rounds_at_each_step(number, expected):
    with FusionDefinition() as fd:
        one, s = fd.define_tensor([-1]), fd.define_scalar(DataType.Float)
        step = fd.ops.sub(fd.ops.add(s, fd.define_scalar(1.0, DataType.Float)), s)
        fd.add_output(fd.ops.mul(one, step))
    np.testing.assert_equal(fd.execute([np.ones(1, np.float32), number])[0], [expected])
