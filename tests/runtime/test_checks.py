"""An index out of range and a division by zero are reported, and only where they really occur."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional as F  # noqa: N812

from compiler import DataType, FusionDefinition, FusionError, counters, fuse, ops
from tests.manual import ROOT
from tests.tensors import randn
from tests.torch_backend.comparing import strict

LOOKUPS = {
    "brackets": lambda table, index: table[index],
    "index_select": lambda table, index: ops.index_select(table, index, 0),
    "embedding_fwd": lambda table, index: ops.embedding_fwd(index, table),
    "take_along_axis": lambda table, index: ops.take_along_axis(table, index[:, None], 0),
    "gather": lambda table, index: ops.gather(table, ops.expand(index[:, None], [3, 16]), 0),
    "before a sum": lambda table, index: ops.sum(table[index][:, :, None], 2),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_index_out_of_range_is_an_error_from_the_one_kernel_that_gathers(name, dtype):
    table, look_up, limits = randn(4, 16).numpy(), fuse(LOOKUPS[name]), np.iinfo(dtype)
    for wrong in (4, -5, limits.max, limits.min, limits.max // 2 + 2):
        with pytest.raises(IndexError, match=r"out of range .* size 4 .*test_checks.py:\d+"):
            look_up(table, np.array([1, wrong, 0], dtype))
    before, index = counters().launches, np.array([3, -4, -1], dtype)
    np.testing.assert_array_equal(look_up(table, index), table[index])
    assert counters().launches == before + 1


@pytest.mark.parametrize("count", [1, 3])
def test_a_definitions_scatter_checks_its_index(count):
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1], dtype=DataType.Int)
        fd.add_output(fd.ops.scatter(x, index, 1.0, 1))
    for run in (fd.execute, fd.validate):
        with pytest.raises(FusionError, match="out of range"):
            run([torch.zeros(2, 4), torch.full((2, count), 4)])


def test_an_index_that_no_element_uses_is_no_error(device):
    """The kernel has lanes past the end and under the pad, whose index would be -1,000."""
    table, index = randn(4, 3, device=device), torch.tensor([1003, 1000, 1001], device=device)
    result = fuse(lambda table, index: ops.pad(table[index - 1000], [0, 0, 2, 2]))(table, index)
    torch.testing.assert_close(result, F.pad(table[index - 1000], [0, 0, 2, 2]))


@pytest.mark.parametrize(
    ("look_up", "wrong_ones"),
    [
        (F.embedding, [4, -1]),
        (lambda i, x: x.index_select(0, i), [4, -1]),
        (lambda i, x: x.gather(0, i[:, None]), [4, -1]),
        (lambda i, x: x[i], [4, -5, -8]),
        (lambda i, x: x[i * 0, i], [3, -4]),
        (lambda i, x: F.cross_entropy(x[:2], i), [3, -1]),
    ],
)
def test_the_backend_refuses_the_indices_that_pytorch_does(look_up, wrong_ones):
    compiled, x = strict(look_up), randn(4, 3)
    torch.testing.assert_close(compiled(torch.tensor([1, 0]), x), look_up(torch.tensor([1, 0]), x))
    for wrong in wrong_ones:
        with pytest.raises((IndexError, RuntimeError)):
            look_up(torch.tensor([1, wrong]), x)
        with pytest.raises(IndexError, match="out of range"):
            compiled(torch.tensor([1, wrong]), x)


ON_A_GPU = """
import {library} as xp
from compiler import counters, fuse
import compiler.frontend.torch_backend
{setup}
table, index = make([[1.0, 2.0], [3.0, 4.0]]), make([1, 2])
run(table, index - 1)
before = counters().launches
result = run(table, index)
print("returned after", counters().launches - before, flush=True)
result.tolist()
"""
TENSORS = "make = lambda values: xp.tensor(values, device='cuda')\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "setup"),
    [
        ("cupy", "make, run = xp.array, fuse(lambda w, i: w[i])"),
        ("torch", TENSORS + "run = fuse(lambda w, i: w[i])"),
        ("torch", TENSORS + "run = xp.compile(lambda w, i: w[i], backend='fusetune')"),
    ],
    ids=["cupy", "torch", "backend"],
)
def test_a_gpu_stops_with_a_device_side_assert_and_the_call_does_not_wait(library, setup):
    pytest.importorskip(library)
    script = ON_A_GPU.format(library=library, setup=setup)
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "returned after 1" in ended.stdout
    assert "device-side assert" in ended.stderr
    assert "an index is out of range" in ended.stdout + ended.stderr


DIVISIONS = [lambda a, b: a // b, lambda a, b: a % b, lambda a, b: ops.fmod(a, b)]


@pytest.mark.parametrize("divide", DIVISIONS)
def test_pytorchs_integers_cannot_be_divided_by_zero(divide, device):
    x, fused = torch.arange(1, 6, device=device), fuse(divide)
    assert fused(x, 1).shape == fused(x, x).shape == (5,)
    calls = [lambda: fused(x, 0), lambda: fuse(lambda a: divide(a, 0))(x)]
    for call in calls + [lambda: fused(x, x - 3)] * (device == "cpu"):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            call()


def test_the_backend_cannot_divide_integers_by_zero_either():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        strict(lambda a, b: a // b + 1)(torch.arange(5), torch.arange(5))


@pytest.mark.parametrize("divisor", [0, np.array([2, 0, 1])])
def test_numpys_integers_give_zero_and_follow_errstate(divisor):
    x, fused = np.array([7, 8, 9]), fuse(DIVISIONS[0])
    with np.errstate(divide="ignore"):
        expected = x // divisor
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        np.testing.assert_array_equal(fused(x, divisor), expected)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fused(x, divisor)


@pytest.mark.parametrize("length", [1, 7, 130, 1027])
def test_the_zeros_in_surplus_lanes_are_no_divisors(length):
    @fuse
    def shares(a, b):
        quotients = a // b
        return ops.pad(quotients, [3, 1]), quotients - ops.max(quotients, 1, True)

    a, b = np.arange(3 * length).reshape(3, length), np.full((3, length), 3)
    with warnings.catch_warnings(action="error"):
        padded, centred = shares(a, b)
    np.testing.assert_array_equal(padded, np.pad(a // b, [(0, 0), (3, 1)]))
    np.testing.assert_array_equal(centred, a // b - (a // b).max(1, keepdims=True))
