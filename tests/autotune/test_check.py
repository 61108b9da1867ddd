import numpy as np
import pytest

from autotune.measure.check import Checker
from autotune.measure.data import Inputs
from compiler import DataType
from compiler.frontend.fuse import trace
from compiler.passes.concretize import ArraySpec
from compiler.runtime.libraries import NumPy, PyTorch

RIGHT = np.concatenate([np.linspace(-3, 3, 9997), [np.inf, np.nan, 1e30]]).astype(np.float32)


def changed(place, value):
    result = RIGHT.copy()
    result[place] = value
    return [result]


def checker():
    return Checker([RIGHT], NumPy(None))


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


@pytest.mark.parametrize(
    ("library", "strides"), [(NumPy(None), (-1, 9)), (NumPy(None), (0, 2)), (PyTorch(None), (1, 9))]
)
def test_made_up_inputs_have_the_problems_strides_and_alignment(library, strides):
    spec = ArraySpec(DataType.BFloat16, (4, 6), strides, alignment=4)
    (array,) = Inputs(trace(lambda x: -x, [spec]).fusion, [spec]).on(library)
    assert library.describe(array) == spec


def test_one_step_among_float16s_subnormals_is_no_error():
    expected = np.full(100, 12 * 2.0**-24, np.float16)
    checker = Checker([expected], NumPy(None))
    assert checker.why_wrong([expected]) is None
    assert checker.why_wrong([expected + np.float16(2**-24)]) is None
    assert checker.why_wrong([expected + np.float16(2**-23)]) is not None
