"""Each pointwise op of a definition, in each dtype, against PyTorch under nvFuser's type rules."""

import contextlib

import numpy as np
import pytest
import torch

from compiler import DataType, FusionDefinition, FusionError, fuse, ops
from compiler.heuristics.problem import H100, Problem
from compiler.heuristics.schedulers import pointwise
from compiler.ir.evaluate import evaluate
from compiler.pipeline import prepare
from compiler.runtime.arguments import describe_call
from compiler.runtime.arrays import PyTorch
from compiler.runtime.build.recipes import cubin_recipe
from tests.frontend.nvfuser_rules import (
    BYTES,
    COMPLEX,
    DTYPES,
    INTEGERS,
    LAYOUTS,
    NARROW,
    assert_same,
    define,
    narrowed,
    on,
    run,
    special_values,
    widened,
)

D = DataType
ANALYTIC = "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2"
ANALYTIC += " reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"
ANY = "isfinite isinf isnan isreal logical_not abs real set segment_set"
ORDERED = "erf erfc erfcinv erfinv lgamma isneginf isposinf signbit"
# For each kind of dtype, the names of the ops with one, two and three tensor operands.
EVERY = f"{ANALYTIC} {ANY}", "add mul truediv eq ne logical_and logical_or", "where"
REAL = ORDERED, "minimum maximum atan2 lt le gt ge", ""
NUMERIC = "neg", "sub div pow", "addcmul"
SIGNED = "ceil floor relu round sign trunc frac clamp threshold", "mod fmod remainder", ""
BITS = "bitwise_not", "bitwise_and bitwise_or bitwise_xor", ""
WHOLE = "", "bitwise_left_shift bitwise_right_shift logical_right_shift gcd", ""
FLOATING = "silu", "nextafter complex", "lerp"
KEEPING = f"{ANY} {SIGNED[0]} silu where".split()
DIVIDING = ("div", "mod", "fmod", "remainder", "gcd")


def shift_in_zeros(a, b):
    bits = 8 * a.element_size()
    pairs = zip(a.flatten().tolist(), b.flatten().tolist(), strict=True)
    shifted = [(x % 2**bits) >> n if 0 < n < bits else x if n == 0 else 0 for x, n in pairs]
    return torch.tensor(shifted, dtype=a.dtype).reshape(a.shape)


def exactly(rest):
    """PyTorch's float32 forms give NaN where the quotient overflows."""
    return lambda a, b: rest(a.double(), b).float() if a.dtype is torch.float32 else rest(a, b)


IN_TORCH = {
    "set": torch.clone,
    "segment_set": torch.clone,
    "erfcinv": lambda x: (-torch.special.ndtri(x.double() / 2) / 2**0.5).to(x.erf().dtype),
    "abs": lambda x: x if x.dtype is torch.bool else x.abs(),
    "frac": lambda x: x.frac() if x.is_floating_point() else torch.zeros_like(x),
    "silu": lambda x: x * x.sigmoid(),
    "truediv": torch.true_divide,
    "div": lambda a, b: torch.div(a, b, rounding_mode="trunc" if a.dtype in INTEGERS else None),
    "mod": exactly(torch.fmod),
    "fmod": exactly(torch.fmod),
    "remainder": exactly(torch.remainder),
    "logical_right_shift": shift_in_zeros,
    "clamp": lambda x: x.clamp(-1, 2),
    "threshold": lambda x: torch.where(x <= 1, 4, x),
    "where": lambda a, b, c: torch.where(a.bool(), b, c),
    "addcmul": lambda a, b, c: torch.addcmul(a, b, c, value=2),
}
IN_NUMPY = {
    **{name: getattr(np, name) for name in ANALYTIC.split() if hasattr(np, name)},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    **dict.fromkeys(("div", "truediv"), np.divide),
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "silu": lambda z: z * (1 / (1 + np.exp(-z))),
}
OURS = {
    "clamp": lambda ops, x: ops.clamp(x, -1, 2),
    "threshold": lambda ops, x: ops.threshold(x, 1, 4),
    "where": lambda ops, a, b, c: ops.where(ops.cast(a, D.Bool), b, c),
    "addcmul": lambda ops, a, b, c: ops.addcmul(a, b, c, 2),
}


def arities(dtype):
    if dtype in COMPLEX:
        groups = EVERY, NUMERIC, ("imag silu", "", "lerp")
    elif dtype in INTEGERS:
        groups = EVERY, REAL, NUMERIC, SIGNED, BITS, WHOLE
    else:
        groups = (EVERY, REAL, *((BITS,) if dtype is torch.bool else (NUMERIC, SIGNED, FLOATING)))
    return {
        name: n for group in groups for n, names in enumerate(group, 1) for name in names.split()
    }


def every_op(dtype):
    def build(ops, *operands):
        calls = {name: getattr(ops, name) for name in arities(dtype)}
        calls |= {name: OURS[name].__get__(ops) for name in OURS}
        return [calls[name](*operands[:arity]) for name, arity in arities(dtype).items()]

    return build


def operands(dtype, device, layout="dense"):
    values = special_values(dtype)
    places = torch.arange(len(values))
    grids = torch.meshgrid(places[:: 1 + 2 * (dtype in COMPLEX)], places, indexing="ij")
    bits = values.view(torch.uint8) if dtype in BYTES else values
    picked = (bits[each].view(dtype) for each in (grids[1], grids[0], grids[1].roll(5, 1)))
    return [on(device, each, LAYOUTS[layout]) for each in picked]


def is_settled(name, expected, operands):
    """Where PyTorch's answer is one that can be held to."""
    first, settled = operands[0], torch.ones_like(expected, dtype=torch.bool)
    is_finite = torch.stack([each.isfinite() for each in operands]).all(0)
    if name in ("lerp", "addcmul"):  # which infinity or NaN comes out depends on fused operations
        return is_finite
    if first.is_complex() and name in IN_NUMPY:  # at poles and infinities, libraries disagree
        with np.errstate(all="ignore"):
            theirs = torch.as_tensor(IN_NUMPY[name](*(each.numpy() for each in operands)))
        parts = (torch.view_as_real(each.to(first.dtype)) for each in (theirs, expected))
        settled = torch.isclose(*parts, 1e-4, 1e-5, equal_nan=True).all(-1)
        if name in ("pow", "expm1"):  # and C says nothing of these
            settled &= is_finite & expected.isfinite()
    return settled


def assert_as_in_torch(results, inputs):
    dtype = inputs[0].dtype
    for (name, arity), actual in zip(arities(dtype).items(), results, strict=True):
        given = [widened(each.cpu()).contiguous() for each in inputs[:arity]]
        if dtype in INTEGERS and name in DIVIDING:  # these kill PyTorch's process
            is_safe = (given[1] != 0) & (torch.stack(given) != torch.iinfo(dtype).min).all(0)
            actual, given = actual[is_safe], [each[is_safe] for each in given]
        expected = (IN_TORCH.get(name) or getattr(torch, name))(*given)
        settled = is_settled(name, expected, given)
        if name == "signbit" and dtype in NARROW:  # widening may drop a NaN's sign, in PyTorch too
            settled = ~given[0].isnan()
        if dtype in NARROW and name in KEEPING and expected.is_floating_point():
            expected = narrowed(expected, dtype)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        actual, expected = widened(actual)[settled], widened(expected)[settled]
        if expected.is_complex():  # or one NaN part would hide the other part
            size = expected.abs().nan_to_num(1, 1).clamp(min=1)[:, None]
            actual, expected = (torch.view_as_real(each) / size for each in (actual, expected))
        is_single = expected.dtype is torch.float32 and name != "nextafter"
        slack = {"rtol": 1e-5 if dtype not in NARROW[:2] or name != "silu" else 2**-7, "atol": 2e-6}
        exact = {"rtol": 0, "atol": 0} if name == "nextafter" else {}
        assert_same(actual, expected, name, **(slack if is_single else exact))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_agree_with_pytorch(dtype, layout, device):
    inputs = operands(dtype, device, layout)
    fd = define(every_op(dtype), *inputs)
    if dtype in INTEGERS and device == "cpu":  # where a division by zero is an error
        inputs[1].masked_fill_(inputs[1] == 0, 3)
    params = None if layout == "empty" else {0: {"vector": 1, "unroll": 1}}  # quick to build
    assert_as_in_torch([each.cpu() for each in fd.execute(inputs, params=params)], inputs)


@pytest.mark.parametrize("dtype", [*BYTES, *COMPLEX], ids=str)
def test_the_evaluator_agrees_with_pytorch_and_each_op_compiles_for_sm_90a(dtype):
    inputs = operands(dtype, "cpu")
    fusion = prepare(define(every_op(dtype), *inputs)._fusion, describe_call(inputs).arguments)
    results = evaluate(fusion, list(map(PyTorch(None).download, inputs)))
    wide = (each.astype(np.float32) if D.named(each.dtype).is_narrow else each for each in results)
    dtypes = (getattr(torch, each.dtype.value) for each in fusion.outputs)
    assert_as_in_torch([torch.tensor(x).to(t) for x, t in zip(wide, dtypes, strict=True)], inputs)
    (kernel,) = pointwise.schedule(
        Problem(fusion, H100), {"vector": 1, "unroll": 1, "block": 128, "grid": "flat"}
    ).kernels
    assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_functions_are_accurate_from_tiny_to_huge(dtype, device):
    rng, names = np.random.default_rng(0), [n for n in ANALYTIC.split() if n in IN_NUMPY]
    parts = rng.standard_normal((2, 4000)) * 10 ** rng.uniform(-12, 1.2, (2, 4000))
    parts[:, :500] *= 1e25
    z = torch.complex(*torch.tensor(parts)).to(dtype)
    results = run(lambda ops, z: [getattr(ops, name)(z) for name in names], z.to(device))
    for name, result in zip(names, results, strict=True):
        expected = getattr(torch, name)(z.to(torch.complex128))
        usable = z.abs() < (50 if name[:3] in ("exp", "sin", "cos", "tan", "sig") else 1e30)
        error = ((result - expected).abs() / expected.abs())[usable]
        assert error.max() < 150 * torch.finfo(dtype).eps, name


@pytest.mark.parametrize("dtype", BYTES, ids=str)
def test_eight_bit_floats_convert_exactly(dtype, device):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    wide = every.float()
    ties = wide[:-1] / 2 + wide[1:] / 2
    nearby = [wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), wide * 1.1, -wide]
    nearby = torch.cat([*nearby, torch.tensor([0, 464, 465, 61439, 61440, 3e38, torch.inf])])
    narrow = D.named(dtype)
    fd = define(lambda ops, a, b: [ops.cast(a, D.Float), ops.cast(b, narrow)], every, nearby)
    results = fd.validate([on(device, every), nearby.to(device)])
    for result, expected in zip(results, (wide, narrowed(nearby, dtype)), strict=True):
        assert_same(result.cpu(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_agree_with_pytorch(source, device):
    x = torch.tensor([0, 1, 0.3 - 2j, 2.75, 100.6 + 1j, 3j, 127]).to(source)
    results = run(lambda ops, x: [ops.cast(x, D.named(each)) for each in DTYPES], on(device, x))
    for dtype, result in zip(DTYPES, results, strict=True):
        assert_same(result, widened(x).to(dtype), dtype, rtol=0, atol=0)


TENSORS = {
    "bool": D.Bool,
    "whole": D.Int32,
    "byte": D.Float8_e4m3fn,
    "other_byte": D.Float8_e5m2,
    "half": D.Half,
    "double": D.Double,
    "z": D.ComplexFloat,
}


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("add(byte, byte)", D.Float),
        ("relu(byte)", D.Float8_e4m3fn),
        ("where(bool, byte, 0.5)", D.Float8_e4m3fn),
        ("where(bool, byte, other_byte)", D.Float),
        ("where(bool, byte, half)", D.Float),
        ("where(bool, scalar(3.0, D.Float), scalar(5.0, D.Float))", D.Float),
        ("mul(z, double)", D.ComplexDouble),
        ("mul(z, lone(D.Double))", D.ComplexFloat),
        ("mul(double, lone(D.ComplexFloat))", D.ComplexDouble),
        ("mul(half, 1j)", D.ComplexFloat),
        ("mul(whole, 1j)", D.ComplexDouble),
        ("mul(whole, lone(D.ComplexFloat))", D.ComplexFloat),
        ("mul(scalar(2.0, D.Double), scalar(1j, D.ComplexFloat))", D.ComplexDouble),
        ("abs(z)", D.Float),
        ("var(z, [0])", D.Float),
        ("var(half, [0])", D.Float),
        ("complex(double, double)", D.ComplexDouble),
        ("nextafter(half, half)", D.Float),
        ("addcmul(half, whole, whole, 0.5)", D.Float),
        ("addcmul(whole, whole, whole, 0.5)", D.Double),
        ("clamp(whole, 0.5, None)", D.Int32),
        ("add(half, lone(D.Double))", D.Float),
        ("add(half, sum(double, [0]))", D.Double),
        ("sum(half, D.Null)", D.Half),
        ("max(whole, [0], False, D.Null)", D.Int32),
        ("cumsum(whole, 0)", D.Int32),
        ("welford(half, [0])[2]", D.Index),
    ],
)
def test_result_dtypes_are_nvfusers(source, dtype):
    with FusionDefinition() as fd:
        scope = {name: getattr(fd.ops, name) for name in dir(fd.ops) if name[0] != "_"}
        scope |= {name: fd.define_tensor([-1], dtype=each) for name, each in TENSORS.items()}
        scope |= {"scalar": fd.define_scalar, "lone": lambda t: fd.define_tensor([], dtype=t)}
        assert eval(source, scope | {"D": D}).dtype() is dtype


def test_an_integer_operand_keeps_its_digits(device):
    whole, half = torch.tensor([100_001, 2**60 + 1]), torch.tensor([0.5, 0], dtype=torch.half)
    results = run(
        lambda ops, a, b: [ops.add(a, b), ops.clamp(a, 0.5, torch.inf)],
        *(whole.to(device), half.to(device)),
    )
    assert [each.tolist() for each in results] == [[100_001.5, 2**60], whole.tolist()]


def test_complex_scalars_are_run_time_values(device):
    def build(ops, x, z):
        filled = ops.full([2], ops.mul(z, 2), D.ComplexFloat)
        return ops.mul(x, z), ops.pad(filled, [1, 0], z), ops.add(x, ops.abs(z))

    x = torch.tensor([1.0, -2.0])
    fd = define(build, x, 1j)
    for z in (3 + 4j, -1j, 2.0):
        expected = x * complex(z), torch.tensor([z, 2 * z, 2 * z]).cfloat(), x + abs(z)
        torch.testing.assert_close([e.cpu() for e in fd.execute([x.to(device), z])], expected)


def test_fuse_has_pytorchs_rules_for_complex_numbers(device):
    whole, z = torch.arange(3, device=device), torch.tensor([1j, 2, 3 - 1j], device=device)
    results = fuse(lambda n, z, k: (n * k, ops.exp(z) / z, abs(z)))(whole, z, 2j)
    torch.testing.assert_close(results, (whole * 2j, z.exp() / z, z.abs()))


def test_a_pending_conjugate_is_refused_and_never_read_as_it_lies():
    z = torch.tensor([1j, 2])
    fd = define(lambda ops, z: ops.neg(z), z)
    fd.execute([z])
    with pytest.raises(FusionError, match="resolve_conj"):
        fd.execute([z.conj()])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32, COMPLEX[0]], ids=str)
def test_every_other_pairing_of_an_op_and_a_dtype_is_refused_or_has_a_meaning(dtype):
    """PyTorch refuses these few, but their meaning is plain."""
    lenient = {torch.bool: f"{SIGNED[0]} addcmul lerp", torch.int64: "lerp"}.get(dtype, "").split()
    everything = {name: n for each in DTYPES for name, n in arities(each).items()}
    accepted = set()
    for name, arity in everything.items():
        with FusionDefinition() as fd, contextlib.suppress(FusionError):
            call = OURS[name].__get__(fd.ops) if name in OURS else getattr(fd.ops, name)
            call(*[fd.define_tensor([-1], dtype=D.named(dtype))] * arity)
            accepted.add(name)
    assert accepted == {*arities(dtype), *lenient}
