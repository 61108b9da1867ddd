"""Every row of the op table, in every dtype, against PyTorch: the kernels and the evaluator."""

import math

import numpy as np
import pytest
import torch

from compiler import DataType, FusionError, fuse, ops
from compiler.frontend.fuse import trace
from compiler.heuristics.schedulers import pointwise
from compiler.ir.evaluate import evaluate
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Typing
from compiler.runtime.arguments import describe_call
from compiler.runtime.build.recipes import cubin_recipe
from tests.tensors import problem_for

F = torch.nn.functional
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
DIVISIONS = ("floor_divide", "mod", "fmod", "remainder")


def shift_in_zeros(a, b):
    bits = 8 * a.element_size()
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    shifted = [(x % 2**bits) >> n if 0 < n < bits else x if n == 0 else 0 for x, n in pairs]
    return torch.tensor(shifted, dtype=a.dtype)


def in_float(function):
    return lambda *xs: function(*(x if x.is_floating_point() else x.float() for x in xs))


def unless_integer(function, otherwise):
    return lambda x: function(x) if x.is_floating_point() else otherwise(x)


def gelu(x):  # PyTorch's own gives NaN for +inf on some CPUs, and inf on GPUs
    return x * torch.special.ndtr(x.double()).to(x.dtype)


def derivative_of_gelu(form):
    return in_float(lambda x: torch.ops.aten.gelu_backward(x * 0 + 1, x, approximate=form))


IN_TORCH = {
    "segment_set": torch.clone,
    "erfcinv": in_float(lambda x: (-torch.special.ndtri(x.double() / 2) / 2**0.5).to(x.dtype)),
    "gelu": in_float(gelu),
    "gelu_tanh": in_float(lambda x: F.gelu(x, approximate="tanh")),
    "gelu_derivative": derivative_of_gelu("none"),
    "gelu_tanh_derivative": derivative_of_gelu("tanh"),
    "lerp": in_float(torch.lerp),
    "silu": F.silu,
    "silu_derivative": in_float(lambda x: torch.ops.aten.silu_backward(x * 0 + 1, x)),
    "set": torch.clone,
    "truediv": torch.true_divide,
    "mod": torch.fmod,
    "logical_right_shift": shift_in_zeros,
    "frac": unless_integer(torch.frac, torch.zeros_like),
    "where": lambda a, b, c: torch.where(a > 0, b, c),
}


def names_for(dtype):
    refused = [Typing.BITWISE, Typing.INTEGER] if dtype.is_floating_point else [Typing.FLOAT_ONLY]
    if dtype is torch.bool:
        refused += [Typing.NUMERIC, Typing.INTEGER, Typing.SAME]
    names = [name for name, row in POINTWISE.items() if row.typing not in (*refused, Typing.PARTS)]
    return [name for name in names if name != "nextafter" or dtype.itemsize > 2]


def operands(dtype):
    """Every pair of some ordinary and some special values, and a third that varies."""
    if dtype is torch.bool:
        values = [False, True]
    elif dtype.is_floating_point:
        values = [0.0, -0.0, 0.1, 0.5, -0.5, 0.9, 1, -1, 1.5, 2, 2.5, 3, -3.25, -7, 20, -60]
        values += [math.inf, -math.inf, math.nan]
    else:
        limits = torch.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 12, 33, 100, limits.max]
        values += [-1, -2, -7, -100, limits.min] if limits.min else []
    a, b = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()
    return a, b, b.roll(5)


def all_ops(a, b, c, names):
    def call(name):
        if name == "where":
            return ops.where(a > 0, b, c)
        return getattr(ops, name)(*(a, b, c)[: POINTWISE[name].arity])

    return [call(name) for name in names]


def assert_as_in_torch(name, actual, a, b, c):
    usable = torch.ones_like(a, dtype=torch.bool)
    if not a.is_floating_point() and (name in DIVISIONS or name == "gcd"):
        # These kill PyTorch's process, or are undefined there. Another test covers them.
        least = torch.iinfo(a.dtype).min or None
        usable = (b != 0) & (a != least) & (b != least) if least else b != 0
    if name == "lerp":  # which infinity or NaN comes out depends on fused multiply-adds
        usable = a.isfinite() & b.isfinite() & c.isfinite()
    arguments = [x[usable] for x in (a, b, c)][: POINTWISE[name].arity]
    narrow = a.dtype in (torch.float16, torch.bfloat16)
    assert name in IN_TORCH or hasattr(torch, name), f"add {name}'s PyTorch twin to IN_TORCH"
    expected = (IN_TORCH.get(name) or getattr(torch, name))(
        *(x.float() if narrow else x for x in arguments)
    )
    if narrow and expected.is_floating_point():
        expected = expected.to(a.dtype)
    tolerance = {"rtol": 1e-5, "atol": 2e-6} if expected.dtype is torch.float32 else {}
    torch.testing.assert_close(
        actual[usable], expected, equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerance
    )


def to_numpy(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.float().numpy().astype(DataType.BFloat16.numpy)
    return tensor.numpy()


def to_torch(array):
    if array.dtype == DataType.BFloat16.numpy:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_agree_with_pytorch(dtype, device):
    inputs, names = operands(dtype), names_for(dtype)
    if device == "cpu" and not dtype.is_floating_point and dtype is not torch.bool:
        inputs[1].masked_fill_(inputs[1] == 0, 3)  # there, a division by zero is an error
    scalar_lanes = fuse(all_ops).with_params({0: {"vector": 1}})
    results = scalar_lanes(*(x.to(device) for x in inputs), names)
    for name, result in zip(names, results, strict=True):
        assert_as_in_torch(name, result.cpu(), *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_evaluator_agrees_with_pytorch(dtype):
    inputs, names = operands(dtype), names_for(dtype)
    fusion = trace(all_ops, describe_call([*inputs, names]).arguments).fusion
    results = evaluate(fusion, [*map(to_numpy, inputs), None])
    for name, result in zip(names, results, strict=True):
        assert_as_in_torch(name, to_torch(result), *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_compiles_for_sm_90a(dtype):
    problem = problem_for(all_ops, *operands(dtype), names_for(dtype))
    (kernel,) = pointwise.schedule(problem, {**pointwise.default(problem), "vector": 1}).kernels
    assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_agree_with_pytorch(source, device):
    x = torch.tensor([0, 1, -1, 0.3, -2.75, 100.6, 127, -128, 300, 2049, 1e-6]).double().to(source)
    results = fuse(lambda x: [x.to(dtype) for dtype in DTYPES])(x.to(device))
    for dtype, result in zip(DTYPES, results, strict=True):
        torch.testing.assert_close(result.cpu(), x.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats_convert_exactly(dtype, device):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every.float()
    ties = (wide[:-1] + wide[1:]) / 2
    nearby = torch.cat([wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), wide * 1.1])
    convert = fuse(lambda x, dtype: x.to(dtype))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(convert(every.to(device), DataType.Float).cpu(), wide, **exactly)
    narrow = DataType.Half if dtype is torch.float16 else DataType.BFloat16
    torch.testing.assert_close(
        convert(nearby.to(device), narrow).cpu(), nearby.to(dtype), **exactly
    )


def test_fast_activations_are_as_accurate_as_float32_allows(device):
    x = torch.linspace(-12, 12, 200_001)
    results = fuse(lambda x: (ops.gelu(x), ops.gelu(x, "tanh"), ops.sigmoid(x)))(x.to(device))
    exact = F.gelu(x.double()), F.gelu(x.double(), approximate="tanh"), x.double().sigmoid()
    for result, expected in zip(results, exact, strict=True):
        assert ((result.cpu() - expected).abs() <= 3e-7 * x.abs().clamp(min=1)).all()


@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_expm1_and_log1p_are_within_their_stated_error(name, device):
    sizes = torch.cat([torch.logspace(-44, 38, 50_001), torch.linspace(0, 4, 200_001)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    result = fuse(lambda x: getattr(ops, name)(x))(x.to(device)).cpu()
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(result, expected, rtol=4 * 2**-23, atol=2**-149, equal_nan=True)
    assert torch.equal(result[x == 0].signbit(), x[x == 0].signbit())


def test_division_by_a_scalar_rounds_as_true_division_does(device):
    rng, divide = np.random.default_rng(0), fuse(lambda x, b: x / b)
    any_bits = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([any_bits, np.arange(1000), [-0.0, np.inf, -np.inf]], dtype=np.float32)
    for b in [3, 49, -0.1, 2**0.5, 2 - 2**-23, 1e-44, 1e-29, 3e38, 0, -0.0, np.inf, np.nan]:
        with np.errstate(all="ignore"):
            expected = x / np.float32(b)
        result = divide(torch.from_numpy(x).to(device), float(b)).cpu().numpy()
        is_tiny = [(abs(each) > 0) & (abs(each) < 1e-30) for each in (x, expected)]
        exact = ~(is_tiny[0] | is_tiny[1] | np.isnan(expected))
        np.testing.assert_array_equal(result[exact].view(np.int32), expected[exact].view(np.int32))
        np.testing.assert_allclose(result, expected, rtol=2**-22, atol=2**-149)


def test_integer_division_never_kills_the_process(device):
    least = -(2**31)
    a = torch.tensor([7, -7, least], dtype=torch.int32, device=device)
    b = torch.tensor([0, 0, -1], dtype=torch.int32, device=device)
    a, b = (each.numpy() if device == "cpu" else each for each in (a, b))
    with np.errstate(divide="ignore"):
        quotient, remainder = fuse(lambda a, b: (a // b, a % b))(a, b)
    assert quotient.tolist() == [0, 0, least]
    assert remainder.tolist() == [0, 0, 0]


def test_uint64_uses_all_its_bits():
    x = np.array([0, 5, 2**63, 2**64 - 1], np.uint64)
    results = fuse(lambda x: (x + 1, x // 3, x >> 60, x > 6))(x)
    for result, expected in zip(results, (x + 1, x // 3, x >> 60, x > 6), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_an_op_refuses_a_dtype_that_it_has_no_meaning_for():
    with pytest.raises(
        FusionError, match="bitwise_and takes bool or integer operands, not float32"
    ):
        fuse(lambda x: x & x)(torch.ones(3))


def test_a_record_autocasts_if_pytorch_widens_that_op():
    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    theirs = {each.removeprefix("aten::").partition(".")[0] for each in registered}
    only_promoted = {"addcmul", "atan2"}  # to their widest operand, as they are without autocast
    ours = {name for name, record in POINTWISE.items() if record.autocasts}
    assert ours == theirs.intersection(POINTWISE) - only_promoted


def test_a_keyword_is_refused_with_the_ops_name_and_the_users_line():
    with pytest.raises(FusionError, match=r"test_pointwise.py:\d+: exp takes no keywords.* base"):
        fuse(lambda x: ops.exp(x, base=2))(torch.ones(4))
