"""Against float64, each form of a normalization errs by at most twice as much as eager PyTorch."""

import math

import pytest
import torch
from torch.nn import functional

from compiler import fuse, ops
from tests.tensors import randn

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMS = {
    "registers": {"hold": "registers", "threads": 64, "rows": 2, "cluster": 1},
    "cluster": {"hold": "registers", "threads": 32, "rows": 1, "cluster": 4},
    "shared": {"hold": "shared", "threads": 32, "rows": 2, "cluster": 2, "unroll": 2},
    "online": {"hold": "nothing", "threads": 16, "rows": 4, "cluster": 1, "unroll": 4},
    "split": {"hold": "nothing", "threads": 32, "rows": 2, "cluster": 1, "split": 8},
}
every_form = pytest.mark.parametrize("form", FORMS)


def run(function, form, *arguments):
    return fuse(function).with_params({0: {"split": 0} | FORMS[form]})(*arguments)


def assert_as_good_as_eager(result, reference, x):
    exact = reference(x.double())
    errors = [(each.double() - exact).abs().max().item() for each in (result, reference(x))]
    assert errors[0] <= 2 * errors[1]


def standardized(x):
    variance, mean = ops.var_mean(x, [-1], 0, True)
    return (x - mean) * ops.rsqrt(variance + 1e-5)


def standardized_by_hand(x):
    centred = x - ops.sum(x.to(torch.float32), -1, True) / x.shape[-1]
    return (centred * ops.rsqrt(ops.sum(centred**2, -1, True) / x.shape[-1] + 1e-5)).to(x.dtype)


@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_norm_also_with_a_large_mean(form, dtype, device):
    plain = randn(24, 3000, device=device)
    for x in (plain, plain * (1 if dtype == torch.float32 else 100) + 10_000):
        result = run(standardized, form, x.to(dtype))
        assert_as_good_as_eager(result, lambda x: functional.layer_norm(x, [3000]), x.to(dtype))


@every_form
def test_an_outlier_in_the_first_place_does_not_spoil_the_running_centre(form, device):
    x = randn(24, 3000, device=device)
    x[:, 0] = 3000
    expected = functional.layer_norm(x.double(), [3000])
    torch.testing.assert_close(run(standardized, form, x).double(), expected, rtol=1e-5, atol=1e-6)


@every_form
def test_a_variance_written_by_hand_survives_a_large_mean(form, device):
    x = randn(8, 3000, device=device) + 10_000
    expected = functional.layer_norm(x.double(), [3000])
    assert (run(standardized_by_hand, form, x) - expected).abs().max() < 4e-3  # 4 ulp of the mean


@every_form
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softmax_also_with_huge_logits_and_masked_elements(form, dtype, device):
    plain = randn(24, 3000, device=device) * 3
    huge = plain * (1e3 if dtype == torch.float16 else 1e14)
    for x in (plain, huge, plain.masked_fill(plain < 1, -INF)):
        result = run(lambda x: ops.softmax(x, 1), form, x.to(dtype))
        assert_as_good_as_eager(result, lambda x: x.softmax(1), x.to(dtype))


@every_form
def test_scaled_logits_of_ten_to_the_fourteenth_do_not_overflow(form, device):
    x = randn(4, 3000, device=device) * 1e14
    result = run(lambda x, scale: ops.softmax(x * scale, 1), form, x, 0.37)
    assert torch.equal(result, (x * 0.37).softmax(1))


def special_rows(device):
    lowest, x = torch.finfo(torch.float32).min, randn(9, 1200, device=device)
    x[0], x[1], x[2, 1:], x[3, :-1] = -INF, lowest, -INF, lowest
    x[4, 700], x[5, 5], x[6, 100:102], x[7] = NAN, INF, INF, 0.1
    return x


@every_form
def test_masked_rows_infinities_and_nan_are_as_in_pytorch(form, device):
    x = special_rows(device)
    result = run(lambda x: ops.softmax(x, 1), form, x)
    torch.testing.assert_close(result, x.softmax(1), equal_nan=True)
    x = x[[0, 2, 4, 5, 6, 8]]
    result = run(standardized, form, x)
    torch.testing.assert_close(result, functional.layer_norm(x, [1200]), equal_nan=True)


@pytest.mark.parametrize("split", [0, 8])
def test_a_maximum_is_exact_where_it_is_the_peak_of_a_running_sum(split, device):
    def program(x):
        peak = ops.max(x, 1, True)
        return peak, ops.sum(ops.exp(x - peak), 1)

    x = special_rows(device)
    peak, total = fuse(program).with_params({0: {"threads": 32, "split": split}})(x)
    torch.testing.assert_close(peak, x.amax(1, True), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(total, (x - x.amax(1, True)).exp().sum(1), equal_nan=True)


@pytest.mark.parametrize("split", [0, 8])
def test_a_variance_that_overflows_is_infinite_and_a_constant_has_none(split, device):
    x = randn(3, 1200, device=device)
    x[0, 7], x[1] = 3e30, 12345.678
    variance = fuse(lambda x: ops.var(x, 1)).with_params({0: {"threads": 32, "split": split}})(x)
    assert variance[0] == INF
    assert 0 <= variance[1] < 1e-9
    torch.testing.assert_close(variance[2], x[2].var())


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_constant_of_any_size_has_no_variance(form, dtype, device):
    top = torch.finfo(dtype).max
    constants = torch.tensor([1.1e25, -7.3e30, top / 3, -top / 1.1, top**0.7], dtype=dtype)
    x = constants[:, None].repeat(1, 2999).to(device)

    def moments(x):
        variance, mean = ops.var_mean(x, [1], 0, True)
        return variance, x - mean

    for result in run(moments, form, x):
        assert not result.any()
    assert not fuse(lambda x: ops.var(x.T, 0))(x).any()
    assert not fuse(lambda x: ops.var(x, 0))(x.T.contiguous()).any()


@every_form
def test_a_spread_about_a_huge_mean_is_measured(form, device):
    x = 4e20 + randn(4, 3000, device=device) * 1e17
    expected = functional.layer_norm(x.double(), [3000])
    assert (run(standardized, form, x) - expected).abs().max() < 2e-3  # 4 ulp of the mean


@every_form
def test_every_run_gives_the_same_bits(form, device):
    x = randn(24, 3000, device=device)
    first, *others = (run(standardized, form, x) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dims", [[0], [1], [0, 1]], ids=str)
def test_sums_of_many_terms(dims, dtype, device):
    x = (randn(3000, 400, device=device) * 0.01 + 0.03).to(dtype)
    result = fuse(lambda x: ops.sum(x, dims))(x)
    exact = x.double().sum(dims)
    rounding = exact.abs().max() * torch.finfo(dtype).eps / 2  # eager may be nearer, by luck
    eager = (x.sum(dims) - exact).abs().max()
    assert (result - exact).abs().max() <= 2 * max(eager, rounding)
