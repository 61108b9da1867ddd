"""The inputs that the tuner makes up."""

import numpy as np
import pytest

from autotune.errors import RunError
from autotune.measure.data import Inputs
from autotune.workloads.workload import Workload, dense
from compiler import DataType, ops
from compiler.frontend.fuse import trace
from compiler.ir.array_spec import ArraySpec
from compiler.runtime.arrays import NumPy, PyTorch


@pytest.mark.parametrize(
    ("library", "strides"), [(NumPy(None), (-1, 9)), (NumPy(None), (0, 2)), (PyTorch(None), (1, 9))]
)
def test_made_up_inputs_have_the_problems_strides_and_alignment(library, strides):
    spec = ArraySpec(DataType.BFloat16, (4, 6), strides, alignment=4)
    (array,) = Inputs(trace(lambda x: -x, [spec]).fusion, [spec]).on(library)
    assert library.describe(array) == spec


def drawn(function):
    specs = dense(100, 4), dense(500, dtype=DataType.Int)
    return Inputs(Workload.of("", function, *specs).concretized(), specs).on(NumPy(None))


def test_indices_stay_in_range_whatever_the_program_adds_to_them():
    assert drawn(lambda table, i: table[ops.where(i == -100, 0, i)])[1].max() == 99
    assert drawn(lambda table, i: table[i + 2])[1].max() == 49
    assert drawn(lambda table, i: table[i * 50])[1].max() == 0
    with pytest.raises(RunError, match="out of range"):
        drawn(lambda table, i: table[i + 1000])


def test_integer_divisors_are_not_zero():
    assert np.all(drawn(lambda table, i: 1000 // i)[1])
