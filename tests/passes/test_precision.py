import pytest
import torch

from compiler import fuse, ops
from compiler.ir.ops.pointwise import POINTWISE
from tests.tensors import randn


def approximations(function, dtype=torch.bfloat16):
    segments = fuse(function).explain(randn(8, 64, dtype=dtype)).segments
    bodies = [each.source[each.source.index('extern "C"') :] for each in segments]
    names = ("exp", "tanh", "sigmoid", "divide")
    return {name for name in names if any(f"ft::approx_{name}" in body for body in bodies)}


def test_a_softmax_is_approximate_only_in_16_bits():
    for dtype in (torch.bfloat16, torch.float16):
        assert approximations(lambda x: ops.softmax(x, 1), dtype) == {"exp", "divide"}
    assert approximations(lambda x: ops.softmax(x, 1), torch.float32) == set()


def test_an_approximate_tanh_is_good_enough_for_bfloat16_alone():
    assert approximations(lambda x: ops.tanh(x) * 30) == {"tanh"}
    assert approximations(lambda x: ops.tanh(x) * 30, torch.float16) == set()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.exp(x) - 1,
        lambda x: ops.where(ops.exp(x.to(torch.float32)) > 2, x, 0.0),
        lambda x: ops.floor(ops.exp(x)),
        lambda x: ops.sum(ops.tanh(x), 1),
        lambda x: ops.exp(x.to(torch.float32)),
        lambda x: x / x[::1],
        lambda x: (lambda y: (y.to(x.dtype), y))(ops.exp(x.to(torch.float32))),
    ],
    ids=["cancels", "compared", "floored", "signed sum", "wide", "own divisors", "also wide"],
)
def test_an_error_that_could_show_is_not_made(function):
    assert approximations(function) == set()


EXACT = {
    "silu": torch.nn.functional.silu,
    "silu_derivative": lambda x: torch.ops.aten.silu_backward(x * 0 + 1, x),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "gelu_derivative": lambda x: torch.ops.aten.gelu_backward(x * 0 + 1, x),
    # Where its square overflows float32, this is NaN in PyTorch too.
    "gelu_tanh_derivative": lambda x: torch.ops.aten.gelu_backward(
        x.float().square() * 0 + 1, x, approximate="tanh"
    ),
}


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "reciprocal", *EXACT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_within_the_stated_bound(name, dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    result, limits = fuse(getattr(ops, name))(x).double(), torch.finfo(dtype)
    exact = (EXACT.get(name) or getattr(torch, name))(x.double())
    rounded = exact.to(dtype).double()
    is_finite = rounded.isfinite()
    torch.testing.assert_close(result[~is_finite], rounded[~is_finite], equal_nan=True)
    least = limits.tiny * limits.eps  # the gap between subnormal numbers
    if name in (
        "sigmoid",
        "silu",
        "gelu_tanh",
    ):  # a sigmoid below 2^-126 is 0, in its exact form too
        least = max(least, 2**-126 * 128)
    if name == "gelu":
        least += 2 * 2e-7 * x.double().abs()
    if name.endswith("derivative"):
        least += 2 * 2e-7
    allowed = (
        (rounded - exact).abs() + 2 * POINTWISE[name].approximation.error * exact.abs() + least
    )
    assert ((result - exact).abs() <= allowed)[is_finite].all()


def test_a_sigmoid_that_is_spelled_out_divides_as_sigmoid_does(device):
    def spelled_out(x):
        return 1 / (1 + ops.exp(-x))

    assert approximations(spelled_out, torch.float32) == {"divide"}
    assert approximations(lambda x: 1 / (ops.exp(x) - 1), torch.float32) == set()
    x = torch.cat([torch.linspace(-88, 88, 5001), torch.tensor([-torch.inf, torch.inf, torch.nan])])
    expected = x.double().sigmoid().float()
    result = fuse(spelled_out)(x.to(device)).cpu()
    torch.testing.assert_close(result, expected, rtol=2**-21, atol=2**-147, equal_nan=True)
