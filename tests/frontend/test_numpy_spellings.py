"""Functions in NumPy's and CuPy's own spellings give NumPy's values and dtypes."""

import numpy as np
import pytest

from compiler import FusionError, fuse
from compiler.frontend.spellings.numpy_ufuncs import UFUNCS
from tests.everyday import array_functions


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return pytest.importorskip(request.param)


def uniform(shape, dtype=np.float32, seed=0):
    values = np.random.default_rng(seed).uniform(0.05, 0.95, shape)
    return (values if np.dtype(dtype).kind == "f" else values * 9 + 1).astype(dtype)


def assert_like_numpy(xp, fused, plain, arguments):
    """Compares the results, and what each call leaves in its arguments."""
    ours, theirs = [xp.array(e) for e in arguments], [e.copy() for e in arguments]
    results = [fused(*ours), plain(*theirs)]
    found, expected = (e if isinstance(e, list | tuple) else [e] for e in results)
    for n, (a, b) in enumerate(zip([*found, *ours], [*expected, *theirs], strict=True)):
        a, b = a if xp is np else a.get(), np.asarray(b)
        tolerance = {2: 4e-3, 4: 2e-5}.get(b.real.itemsize, 1e-11)
        scale = np.abs(b[np.isfinite(b)].astype(complex)).max(initial=1)
        np.testing.assert_allclose(a, b, tolerance, tolerance * scale, err_msg=f"{n}", strict=True)


@pytest.mark.parametrize("name", [each.__name__ for each in array_functions(np)])
def test_an_everyday_function_runs_unchanged(name, xp):
    (function, shapes), (plain, _) = (
        next(e for e in array_functions(module).items() if e[0].__name__ == name)
        for module in (xp, np)
    )
    fused = fuse(function)
    for n, dtype in ((24, np.float32), (41, np.float32), (17, np.float64)):
        arguments = [uniform(shape, dtype, seed) for seed, shape in enumerate(shapes(n))]
        assert_like_numpy(xp, fused, plain, arguments)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtypes", ["ff", "id", "bi", "ee"])
def test_ufuncs_have_numpys_values_and_dtypes(dtypes, xp):
    arguments = [uniform((3, 3), dtype, seed) for seed, dtype in enumerate(dtypes)]
    arguments[0][0] *= -1

    def takes(name):
        if (name, dtypes) == ("nextafter", "ee"):  # which is refused
            return False
        try:
            return getattr(np, name)(*arguments[: getattr(xp, name).nin]) is not None
        except (AttributeError, TypeError):
            return False

    def calls(module):
        ufuncs = tuple(getattr(module, name) for name in filter(takes, UFUNCS))
        return lambda *given: [each(*given[: each.nin]) for each in ufuncs]

    assert sum(map(takes, UFUNCS)) > 50
    assert_like_numpy(xp, fuse(calls(xp)), calls(np), arguments)


def totals(xp, x, y):
    return [
        *(x.sum(), xp.sum(x, axis=(0, 1), keepdims=True), x.prod(0), x.mean(axis=1), x.var(ddof=1)),
        *(xp.std(x, 0), x.max(1), xp.amin(x), xp.ptp(x, axis=0), x.argmax(), xp.argmin(x, axis=1)),
        *((x > y).any(0), xp.all(x > 0), xp.count_nonzero(x > y, axis=1), xp.nansum(x, axis=0)),
        *(xp.average(x, 1, y[0]), xp.linalg.norm(x, 1, axis=1), xp.add.reduce(x), xp.nanmean(x)),
    ]


def scans_and_products(xp, x, y):
    return [
        *(x.cumsum(), xp.cumprod(x, axis=0), xp.sort(x), xp.median(x, axis=1), xp.diff(x, 2)),
        *(xp.dot(x, y.T), xp.matmul(x.T, y), xp.einsum("ij,ij->i", x, y), xp.outer(x[0], y[1])),
        *(xp.tensordot(x, y, 2), xp.inner(x, y), xp.multiply.outer(x[0], y[0])),
    ]


def elementwise(xp, x, y):
    return [
        *(xp.where(x > y, x, 0.5), xp.where(x > y, 1, 0), x.clip(0.2, 4), xp.round(x, 1)),
        *(xp.select([x > y, x < y / 2], [x, y]), xp.isclose(x, y), xp.sinc(x), xp.nan_to_num(x)),
        *(x.astype(xp.int16), xp.exp(x), xp.maximum(x, 0.5), xp.add(x, 1, dtype=xp.float64)),
    ]


def shapes(xp, x, y):
    return [
        *(x.reshape(2, -1), x.ravel(), x.flatten(), x.transpose(), x.swapaxes(0, 1), xp.flip(x)),
        *(xp.concatenate([x, y], axis=1), xp.stack([x, y], -1), xp.vstack([x, y[0]]), xp.tril(x)),
        *(*xp.split(x, 2, axis=1), *xp.array_split(x, 3), xp.expand_dims(x, (0, 2)).squeeze(0)),
        *(xp.tile(x, (2, 1, 2)), xp.repeat(x, 2, 1), xp.roll(x, 3), xp.moveaxis(x[None], 0, -1)),
        *(xp.pad(x, (1, 2), mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")),
        *(xp.broadcast_to(x[0], (2, 6)), *xp.meshgrid(x[0], y[:, 0]), xp.zeros_like(x)),
    ]


def indexing(xp, x, y):
    rows = xp.arange(x.shape[0])
    return [
        *(x[::-1], x[3:0:-2, ::-3], x[..., None, -1], x[rows, rows + 1], x[[2, 0]], x[:, -rows]),
        *(xp.take(x, rows, axis=1), xp.take_along_axis(x, xp.argsort(y, axis=1), 1)),
        xp.lib.stride_tricks.sliding_window_view(x, 3, axis=1).sum(-1),
    ]


def writes(xp, x, y):
    made = xp.zeros((4, 6), dtype=x.dtype)
    made[1:, ::2] = x[:-1, 1::2]
    made[::-1, 1] += x[:, 0]
    row = x[2]
    x[2, 1:] = x[2, :-1]
    x[x > y] = 0
    x[[0, 3], 2] = 7
    xp.multiply(y, 2, out=y)
    xp.sum(y, axis=0, out=y[1])
    y.sum(1, None, y[:, :1], True)
    xp.add.at(y, xp.arange(4) // 2, 1)
    return made, row * 2


@pytest.mark.parametrize("dtypes", ["ff", "id"])
@pytest.mark.parametrize(
    "function", [totals, scans_and_products, elementwise, shapes, indexing, writes]
)
def test_functions_and_methods_have_numpys_values_and_dtypes(function, dtypes, xp):
    arguments = [uniform((4, 6), dtype, seed) for seed, dtype in enumerate(dtypes)]
    fused = fuse(lambda x, y: function(xp, x, y))
    assert_like_numpy(xp, fused, lambda x, y: function(np, x, y), arguments)


def test_a_cache_is_written_at_a_position_that_changes(xp, planned):
    @fuse
    def store(cache, position, new):
        cache[:, position] = new

    cache, expected = xp.zeros((2, 9, 4), "f"), np.zeros((2, 9, 4), "f")
    for position in (0, 5, 8, 3, -2, 6):
        expected[:, position] = new = uniform((2, 4), seed=abs(position))
        store(cache, position, xp.array(new))
    assert cache.tolist() == expected.tolist()
    assert len(planned) < 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.unique(x), "numpy.unique: .*use sort"),
        (lambda x: np.nanstd(x), "numpy.nanstd: the nearest that it can is std"),
        (lambda x: x.nonzero(), "ndarray.nonzero: .*use where"),
        (lambda x: np.linalg.inv(x), "numpy.linalg.inv"),
        (lambda x: np.sum(x, initial=3), "numpy.sum: .*initial"),
        (lambda x: np.exp(x, out=np.eye(2)), "array of constants"),
    ],
)
def test_what_is_not_supported_is_named_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(FusionError, match=f"test_numpy_spellings.py:{line}: .*{message}"):
        fuse(function)(uniform((2, 2)))
