import numpy as np
import pytest

from autotune.measure.check import Checker
from autotune.measure.data import Inputs
from autotune.workloads.workload import dense
from compiler import DataType, ops
from compiler.frontend.fuse import trace
from compiler.passes.concretize import ArraySpec
from compiler.runtime.libraries import NumPy, PyTorch, as_dtype
from compiler.runtime.pipeline import prepare

RIGHT = np.concatenate([np.linspace(-3, 3, 9997), [np.inf, np.nan, 1e30]]).astype(np.float32)


def changed(place, value):
    result = RIGHT.copy()
    result[place] = value
    return [result]


def checker(expected=RIGHT, function=lambda x: -x, dtype=None, allows_tf32=False):
    specs = [dense(8, 8, dtype=dtype or as_dtype(expected.dtype))]
    fusion = prepare(trace(function, specs).fusion, specs, allows_tf32)
    return Checker(fusion, [expected] * len(fusion.outputs), NumPy(None))


def test_rounding_errors_pass():
    assert checker().why_wrong([RIGHT * np.float32(1 + 1e-6) + np.float32(1e-6)]) is None


def test_one_unwritten_element_or_many_wrong_ones_fail():
    assert (
        checker().why_wrong(changed(7, np.nan)) == "1 of the 10,000 elements of output 0 are wrong"
    )
    assert "100 of" in checker().why_wrong(changed(slice(100), 0))


@pytest.mark.parametrize("place", [7, -3, -2])
def test_later_results_must_match_the_first_in_every_element(place):
    strict = checker()
    assert strict.why_wrong([RIGHT]) is None
    assert strict.why_wrong(changed(place, 5)) is not None


def test_the_librarys_few_outliers_pass_in_any_order_and_are_held_against_no_kernel():
    mixed = checker()
    for _ in range(2):
        assert mixed.why_wrong(changed(7, 5), by_library=True) is None
        assert mixed.why_wrong([RIGHT]) is None
    assert mixed.why_wrong(changed(7, 5)) is not None
    assert mixed.why_wrong(changed(slice(100), 0), by_library=True) is not None


@pytest.mark.parametrize(
    ("library", "strides"), [(NumPy(None), (-1, 9)), (NumPy(None), (0, 2)), (PyTorch(None), (1, 9))]
)
def test_made_up_inputs_have_the_problems_strides_and_alignment(library, strides):
    spec = ArraySpec(DataType.BFloat16, (4, 6), strides, alignment=4)
    (array,) = Inputs(trace(lambda x: -x, [spec]).fusion, [spec]).on(library)
    assert library.describe(array) == spec


def test_one_step_among_float16s_subnormals_is_no_error():
    expected = np.full(100, 12 * 2.0**-24, np.float16)
    half = checker(expected)
    assert half.why_wrong([expected]) is None
    assert half.why_wrong([expected + np.float16(2**-24)]) is None
    assert half.why_wrong([expected + np.float16(2**-23)]) is not None


def wide(x):
    return x.to(DataType.Float)


@pytest.mark.parametrize(
    ("function", "dtype", "allows_tf32", "is_coarse"),
    [
        (lambda x: wide(x @ x), DataType.BFloat16, False, True),
        (lambda x: wide(ops.sum(x, 0).to(DataType.BFloat16)) * 2, DataType.Float, False, True),
        (lambda x: x @ x, DataType.Float, True, True),
        (lambda x: x @ x, DataType.Float, False, False),
        (lambda x: wide(ops.max(x, 0)), DataType.BFloat16, False, False),
        (lambda x: ops.sum(wide(x), 0), DataType.BFloat16, False, False),
        (lambda x: ops.sum(wide(x.to(DataType.BFloat16)), 0), DataType.Float, False, False),
        (lambda x: (wide(x @ x), wide(x) + 1), DataType.BFloat16, False, False),
    ],
)
def test_a_wide_output_is_only_as_exact_as_a_sum_that_was_rounded_on_its_way(
    function, dtype, allows_tf32, is_coarse
):
    def is_accepted(error):
        check = checker(RIGHT, function, dtype, allows_tf32)
        outputs = trace(function, [dense(8, 8, dtype=dtype)]).fusion.outputs
        return check.why_wrong([RIGHT * np.float32(1 + error)] * len(outputs)) is None

    assert [is_accepted(error) for error in (1e-6, 2**-8, 0.1)] == [True, is_coarse, False]
