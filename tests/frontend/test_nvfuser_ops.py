"""A definition's other ops, in each dtype and layout, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from compiler import DataType, FusionDefinition, FusionError, counters, fuse, ops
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
from tests.tensors import randn

D = DataType
MATRICES = [name for name in LAYOUTS if name != "0-d"]


def matrix(dtype, device, layout):
    """Rows of 6, of which the first has only small whole numbers. Complex ones are all finite."""
    values = widened(special_values(dtype))
    values = values[values.isfinite()] if dtype in COMPLEX else values
    picks = torch.randint(len(values), (5, 6), generator=torch.Generator().manual_seed(0))
    x = values[picks]
    x[0] = torch.tensor([2, 1, 1, 4, 2, 1])
    return on(device, x.to(dtype), LAYOUTS[layout])


def check(cases, x, *others):
    """Each case is our op, and what PyTorch makes of the widened operands, before any rounding."""
    fd = define(lambda ops, *all: [ours(ops, *all) for ours, _ in cases.values()], x, *others)
    wide = [widened(each.cpu()).clone() for each in (x, *others)]
    for (name, (_, theirs)), actual in zip(cases.items(), fd.execute([x, *others]), strict=True):
        expected = theirs(*wide)
        if x.dtype in NARROW and expected.dtype is torch.float32 and "wide" not in name:
            expected = narrowed(expected, x.dtype)
        assert_same(actual.cpu(), expected, name)


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_agree_with_pytorch(dtype, layout, device):
    dims, rank = ([1], 2) if layout != "0-d" else ([], 0)
    cases = {
        "sum": (lambda ops, x: ops.sum(x, dims), lambda x: x.sum(dims)),
        "prod": (lambda ops, x: ops.prod(x, dims), lambda x: x.prod(*dims)),
    }
    if dtype not in COMPLEX:
        cases["max"] = (lambda ops, x: ops.max(x, dims, True), lambda x: x.amax(dims, True))
        cases["min"] = (lambda ops, x: ops.min(x, dims), lambda x: x.amin(dims))
    x = matrix(dtype, device, layout)
    if dtype not in (torch.bool, *INTEGERS):
        count = 6 if rank else 1
        cases |= {
            "wide var": (lambda ops, x: ops.var(x, dims, 0), lambda x: x.var(dims, correction=0)),
            "wide mean": (lambda ops, x: ops.welford(x, dims)[0], lambda x: x.mean(dims)),
            "wide squares": (
                lambda ops, x: ops.welford(x, dims)[1],
                lambda x: x.var(dims, correction=0) * count,
            ),
            "count": (
                lambda ops, x: ops.welford(x, dims)[2],
                lambda x: torch.full(x.shape[:1], count),
            ),
        }
    check(cases, x)


@pytest.mark.parametrize("layout", MATRICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scans_and_sorts_agree_with_pytorch(dtype, layout, device):
    def running(name):
        if dtype is torch.bool:
            return lambda x: getattr(x.long(), name)(1).bool()
        return lambda x: getattr(x, name)(1, dtype=x.dtype)

    def in_order(x, descending=False):
        return x.to(torch.uint8 if dtype is torch.bool else x.dtype).argsort(
            dim=1, descending=descending, stable=True
        )

    cases = {
        "cumsum": (lambda ops, x: ops.cumsum(x, 1), running("cumsum")),
        "cumprod": (lambda ops, x: ops.cumprod(x, -1), running("cumprod")),
    }
    if dtype not in COMPLEX:
        cases |= {
            "cummax": (lambda ops, x: ops.cummax(x, 1), lambda x: x.cummax(1).values),
            "cummin": (lambda ops, x: ops.cummin(x, 0), lambda x: x.cummin(0).values),
            "argsort": (lambda ops, x: ops.argsort(x, 1), in_order),
            "descending": (lambda ops, x: ops.argsort(x, -1, True), lambda x: in_order(x, True)),
            "topk": (
                lambda ops, x: ops.topk(x, 2)[0],
                lambda x: x.gather(1, in_order(x, True)[:, :2]),
            ),
            "least": (lambda ops, x: ops.topk(x, 3, 1, False)[1], lambda x: in_order(x)[:, :3]),
        }
    check(cases, matrix(dtype, device, layout))


@pytest.mark.parametrize("layout", MATRICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_data_movement_agrees_with_pytorch(dtype, layout, device):
    x = matrix(dtype, device, layout)
    rows = len(x)
    index = (torch.arange(rows)[:, None] + torch.tensor([4, 0, 2])).remainder(6).to(device)
    cases = {
        "transpose": (
            lambda ops, x, i: ops.stride_order(ops.permute(x, [1, 0]), [1, 0]),
            lambda x, i: x.T,
        ),
        "reshape": (lambda ops, x, i: ops.reshape(x, [rows * 3, 2]), lambda x, i: x.reshape(-1, 2)),
        "cat": (
            lambda ops, x, i: ops.cat([ops.slice(x, [0, 1], [9, 4]), ops.pad(x, [1, -2], 1)], -1),
            lambda x, i: torch.cat([x[:, 1:4], functional.pad(x, [1, -2], value=1)], 1),
        ),
        "gather": (lambda ops, x, i: ops.gather(x, i, 1), lambda x, i: x.gather(1, i)),
        "scatter": (lambda ops, x, i: ops.scatter(x, i, x, 1), lambda x, i: x.scatter(1, i, x)),
        "fill": (lambda ops, x, i: ops.scatter(x, i, True, 1), lambda x, i: x.scatter(1, i, 1)),
        "triu": (lambda ops, x, i: ops.triu(x, 1), lambda x, i: x.triu(1)),
        "full": (
            lambda ops, x, i: ops.full(x.shape(), 2, x.dtype()),
            lambda x, i: torch.full_like(x, 2),
        ),
    }
    if dtype is torch.bool:
        cases.pop("cat")
    check(cases, x, index)


@pytest.mark.parametrize("dtype", [*BYTES[:2], *COMPLEX], ids=str)
def test_products_keep_their_dtype(dtype, device):
    unit = 1 + 2j if dtype in COMPLEX else 1
    a, b, bias = (
        on(device, (randn(*shape).round() * unit).to(dtype)) for shape in [(2, 5, 7), (3, 7), (3,)]
    )
    cases = {
        "linear": (lambda ops, *all: ops.linear(*all), functional.linear),
        "matmul": (
            lambda ops, a, b, _: ops.matmul(a, ops.permute(b, [1, 0])),
            lambda a, b, _: a @ b.T,
        ),
        "einsum": (lambda ops, a, b, _: ops.einsum("bmk,nk->bmn", a, b), lambda a, b, _: a @ b.T),
    }
    check(cases, a, b, bias)


@pytest.mark.parametrize("dtype", [BYTES[0], *COMPLEX], ids=str)
def test_the_widest_and_narrowest_elements_cross_tiles_vectors_and_blocks(dtype, device):
    re, im = randn(67, 1031).round(), randn(1031, 67).T.round()
    x = on(device, (torch.complex(re, im) if dtype in COMPLEX else re).to(dtype).contiguous())
    for ours, theirs in [
        (lambda ops, x: ops.stride_order(ops.permute(x, [1, 0]), [1, 0]), lambda x: x.T),
        (lambda ops, x: ops.set(ops.slice(x, [1, 3], [60, 1030])), lambda x: x[1:60, 3:1030]),
        (lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0)),
        (lambda ops, x: ops.sum(x), lambda x: x.sum()),
        (
            lambda ops, x: ops.cast(ops.sub(x, ops.sum(x, [1], True)), x.dtype()),
            lambda x: x - narrowed(x.sum(1, True), dtype).to(x.dtype),
        ),
    ]:
        check({"": (ours, theirs)}, x)


def test_a_scan_starts_from_init_and_keeps_small_terms(device):
    x = torch.tensor([[3, 1, 4], [-1, 5, 9]], dtype=torch.int32, device=device)
    names = ["cumsum", "cumprod", "cummax", "cummin"]
    results = run(lambda ops, x, n: [getattr(ops, name)(x, 1, n) for name in names], x, 2)
    assert [each[1].tolist() for each in results] == [
        [1, 6, 15],
        [-2, -10, -90],
        [2, 5, 9],
        [-1] * 3,
    ]
    ones = torch.ones(1000, dtype=torch.bfloat16, device=device)
    assert run(lambda ops, x: ops.cumsum(x, 0), ones)[0][-1] == 1000


def test_fuse_widens_a_running_sum_as_pytorch_does(device):
    x = torch.full((3,), 2**30, dtype=torch.int32, device=device)
    results = fuse(lambda x: (ops.cumsum(x, 0), ops.cumsum(x > 0, 0), ops.cummax(x, 0)))(x)
    torch.testing.assert_close(results, (x.cumsum(0), (x > 0).cumsum(0), x))


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.uint64])
def test_numpy_and_cupy_compute_the_same(xp, dtype):
    x = np.array([[3, 1, 3, 0, 7], [2, 2, 9, 2, 1]]).astype(dtype)
    x[0, 3] = np.nan if x.dtype.kind == "f" else np.iinfo(dtype).max
    index = np.array([[4, 0], [1, 1]])

    def program(x, index):
        scans = [getattr(ops, name)(x, 1) for name in ("cummax", "cummin")]
        return *scans, ops.cumsum(x[1], 0), ops.topk(x, 3)[1], ops.scatter(x, index, x, 1)

    results = fuse(program)(xp.asarray(x[::-1])[::-1], xp.asarray(index))
    written = x.copy()
    written[0, 4], written[0, 0] = 3, 1
    scans = np.maximum.accumulate(x, 1), np.minimum.accumulate(x, 1), [2, 4, 13, 15, 16]
    for result, expected in zip(results, (*scans, [[3, 4, 0], [2, 0, 1]], written), strict=True):
        assert isinstance(result, xp.ndarray)
        np.testing.assert_array_equal(result.tolist(), np.asarray(expected).tolist())


@pytest.mark.gpu
def test_cupy_says_that_it_holds_no_8_bit_floats():
    with pytest.raises(FusionError, match="CuPy cannot hold float8_e5m2"):
        fuse(lambda x: x.to(D.Float8_e5m2))(pytest.importorskip("cupy").ones(3, "f4"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [5, 6000])
def test_a_nan_of_either_sign_sorts_last_and_zeros_tie(dtype, length, device):
    x = torch.ones(length, dtype=dtype)
    x[:4] = torch.tensor([torch.nan, 0.0, -0.0, -torch.inf])
    x[0] = x[0].copysign(-x[4])
    (order,) = run(lambda ops, x: ops.argsort(x, 0), x.to(device))
    assert order.tolist() == [3, 1, 2, *range(4, length), 0]


def test_explain_shows_what_the_library_computes(device):
    x = randn(2, 20_000, device=device)
    fd = define(lambda ops, x: ops.neg(ops.argsort(ops.neg(x), 1)), x)
    torch.testing.assert_close(fd.validate([x]), [-(-x).argsort(dim=1, stable=True)])
    segments = fd.explain([x]).segments
    assert [each.scheduler for each in segments] == ["pointwise", "expr_eval", "pointwise"]
    assert "argsort has no generated kernel" in segments[1].fallback
    with pytest.raises(FusionError, match="cannot hold a scan"):
        fd.manual_explain([x])


def test_topk_takes_its_count_at_run_time(device):
    x = randn(3, 50, device=device)
    fd = define(lambda ops, x, k: ops.topk(x, k, sorted=True), x, 1)
    for k in (5, 0, 1, 50):
        torch.testing.assert_close(fd.validate([x, k]), x.topk(k))
    for k in (51, -1):
        with pytest.raises(FusionError, match=f"topk cannot take {k} along axis 1"):
            fd.execute([x, k])


def test_a_0d_tensor_sorts_gathers_and_scatters(device):
    def build(ops, x, i):
        return ops.argsort(x, 0), *ops.topk(x, 1), ops.gather(x, i, 0), ops.scatter(x, i, 7, 0)

    results = run(build, torch.tensor(2.5, device=device), torch.tensor(0, device=device))
    assert [each.tolist() for each in results] == [0, 2.5, 0, 2.5, 7]


def test_scatter_keeps_the_last_write(device):
    x, source = torch.zeros(3, 4, device=device), torch.arange(1.0, 19, device=device).view(3, 6)
    index = torch.tensor([[1, 1, 1, -1, 1], [-4, 0, 0, 2, 2]], dtype=torch.int32, device=device)
    fd = define(lambda ops, *all: ops.scatter(*all, 1), x, index, source)
    (result,) = fd.validate([x, index, source])
    assert result.tolist() == [[0, 5, 0, 4], [9, 0, 11, 0], [0] * 4]
    torch.testing.assert_close(
        fd.execute([x, index[:, :0].contiguous(), source[:, :0].contiguous()]), [x]
    )
    with pytest.raises(FusionError, match=r"index of size \(2, 5\) is larger than its source"):
        fd.execute([x, index, source[:, :4].contiguous()])
    with pytest.raises(FusionError, match=r"larger than its target of size .* on axis 0"):
        fd.execute([x[:1], index, source])


def test_a_scatter_of_one_element_a_row_is_one_kernel(device):
    x, index = randn(6, 40, device=device), torch.tensor([[3], [39], [0], [7], [7], [-1]])
    fd = define(lambda ops, x, i, s: ops.scatter(x, i, s, 1), x, index, x)
    before = counters().launches
    expected = x.scatter(1, index.to(device) % 40, x)
    torch.testing.assert_close(fd.execute([x, index.to(device), x]), [expected])
    assert counters().launches == before + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("cumsum(lone, 0)", RuntimeError, "needs a tensor with an axis"),
        ("cumsum(x, 2)", RuntimeError, "axis 2 is out of range"),
        ("cumsum(x, 1.0)", TypeError, "must be an int"),
        ("cummax(z, 0)", RuntimeError, "has no order"),
        ("argsort(z, 0)", RuntimeError, "has no order"),
        ("max(z, [0])", RuntimeError, "has no order"),
        ("max(x, [0], False, D.Float)", RuntimeError, "keeps its operand's dtype"),
        ("topk(x, 5)", RuntimeError, "topk cannot take 5"),
        ("scatter(x, x, x, 0)", RuntimeError, "an index must be int64 or int32"),
        ("scatter(x, index, index, 0)", RuntimeError, "cannot write int64 into float32"),
        ("scatter(z, index, z, 0)", RuntimeError, "of one rank"),
        ("scatter(x, index, x, 1)", RuntimeError, "larger than its source"),
        ("triu(z)", RuntimeError, "2 or more axes"),
        ("triu(x, 1.5)", TypeError, "must be an int"),
        ("imag(x)", RuntimeError, "takes a complex operand"),
        ("complex(x, ops.cast(x, D.Double))", RuntimeError, "two floats of one dtype"),
        ("nextafter(index, index)", RuntimeError, "takes floating operands"),
        ("var_mean(x, 1)", TypeError, "a list of axes"),
        ("welford(x, [0, -2])", RuntimeError, "one axis twice"),
        ("pad(x, [1, 1], scalar(1))", RuntimeError, "int64 value cannot pad"),
        ("pad(z, [1, 1], scalar(1.0))", RuntimeError, "float64 value cannot pad"),
        ("iota(scalar(2.0))", RuntimeError, "length must be an integer"),
        ("iota(3, scalar(1), None, D.Float)", RuntimeError, "start is int64"),
        ("iota(3, dtype=D.ComplexFloat)", RuntimeError, "not in complex64"),
        ("uniform(0, 1, [2], dtype=D.ComplexFloat)", RuntimeError, "makes floats"),
        ("cast(x, D.Null)", RuntimeError, "is not supported"),
        ("cast(x, None)", TypeError, "expected a dtype"),
        ("sum(x, [2**64])", TypeError, "an int of 64 bits"),
        ("add(x, 2**63)", TypeError, "does not fit in int64"),
        ("add(x, b=x)", TypeError, "keyword"),
        ("sum(x, axis=0)", TypeError, "keyword"),
    ],
)
def test_a_mistake_is_raised_by_the_call_that_makes_it(call, error, message):
    with FusionDefinition() as fd:
        scope = {
            "x": fd.define_tensor([3, 4]),
            "lone": fd.define_tensor([]),
            "index": fd.define_tensor([5, 2], dtype=D.Int),
            "z": fd.define_tensor([-1], dtype=D.ComplexFloat),
        }
        with pytest.raises(error, match=message):
            eval(f"ops.{call}", scope | {"ops": fd.ops, "scalar": fd.define_scalar, "D": D})
