"""Random programs that take arrays of any sizes, since they compute with `x.shape`.

Values are small whole numbers and no op rounds them, so results are exact.
"""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from compiler import ops

AXES = ["a", "b", "a", "b", "a+1", "2*b", 1, 3, 8, 64]


def _reduced(name):
    return lambda x, others, dim, n: getattr(ops, name)(x, dim, True).to(x.dtype)


def _along(dim, part):
    return (slice(None),) * dim + (part,)


def _small(x):
    return ops.clamp(x, -2, 2)


def _flattened(x, others, dim, n):
    return x.reshape(*x.shape[: max(dim - 1, 0)], -1, *x.shape[dim + 1 :])


def _halves(x, others, dim, n):
    half = x.shape[dim] // 2
    return ops.cat([-x[_along(dim, slice(half, None))], x[_along(dim, slice(half))]], dim)


def _padded(x, others, dim, n):
    return ops.pad(x, [0, 0] * (x.ndim - 1 - dim) + [n, -x.shape[dim] % (n + 4)], 1)


def _counted(x, others, dim, n):
    steps = ops.iota(x.shape[dim]) % 3 + x.shape[dim] % 2
    return x + steps.reshape(-1, *[1] * (x.ndim - 1 - dim)).to(x.dtype)


def _looked_up(x, others, dim, n):
    return ops.index_select(x, ops.iota(x.shape[-1] + n) * 7 % x.shape[dim], dim)


def _with_another(x, others, dim, n):
    def fits(y):
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        return all(a == b or a == 1 or b == 1 for a, b in pairs)

    return x + next(y for y in (*others[n:], x) if fits(y))


def _multiplied(x, others, dim, n):
    x = _small(x if x.ndim > 1 else x[None])
    return _small([x @ x.mT, x.mT @ x][n % 2])


def _both_ways(x, others, dim, n):
    centred = _small(x - ops.max(x, -1, True))
    return centred, _small(ops.sum(centred * x, 0))


def _scattered(x, others, dim, n):
    places = ops.iota(x.shape[dim]) * 7 % [x.shape[dim], 2][n % 2]
    return _small(ops.index_add(_small(x), dim, places, _small(x)))


def _windowed(x, others, dim, n):
    rows = x.reshape(1, -1, x.shape[-1])
    if n == 0:
        rows = ops.max_pool1d(rows, 3, 1, 1)
    elif n == 1:
        rows = _small(ops.avg_pool1d(_small(rows), 2, 2, 1) * 2)
    else:
        rows = ops.interpolate(rows, None, 2) if n == 2 else ops.adaptive_max_pool1d(rows, 3)
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


STEPS = {
    "top": lambda x, others, dim, n: ops.topk(x, 1 + n % 2, dim, n < 2)[0],
    "scatter": _scattered,
    "window": _windowed,
    "roll": lambda x, others, dim, n: ops.flip(ops.roll(x, n - 1, dim), dim),
    "negate": lambda x, others, dim, n: 1 - x,
    "add": _with_another,
    "add again": _with_another,
    "transpose": lambda x, others, dim, n: x.permute(*range(dim, x.ndim), *range(dim)),
    "copy": lambda x, others, dim, n: x.contiguous(),
    "flatten": _flattened,
    "repeat": lambda x, others, dim, n: (
        ops.expand(x[..., None], [*x.shape, n + 2]) if x.ndim < 4 else x
    ),
    "crop": lambda x, others, dim, n: x[_along(dim, [slice(1, None), slice(-1), slice(9)][n % 3])],
    "stride": lambda x, others, dim, n: x[_along(dim, slice(n % 2, None, 2))],
    "last": lambda x, others, dim, n: x[_along(dim, -1)] if x.ndim > 1 else x,
    "halves": _halves,
    "pad": _padded,
    "join": lambda x, others, dim, n: ops.cat([x * x, -x * x], dim),
    "count": _counted,
    "look up": _looked_up,
    "sum": lambda x, others, dim, n: _small(ops.sum(_small(x), dim, True)),
    "max": _reduced("max"),
    "centre": lambda x, others, dim, n: x - ops.max(x, dim, True),
    "normalize": lambda x, others, dim, n: (
        x + _small(ops.sum(x - ops.min(x, dim, True), dim, True))
    ),
    "argmax": lambda x, others, dim, n: (ops.argmax(x, dim, True) % 5).to(x.dtype) + x,
    "both ways": _both_ways,
    "matmul": _multiplied,
    "scan": lambda x, others, dim, n: _small(ops.cumsum(_small(x).to(torch.int32), dim)).to(
        x.dtype
    ),
    "sort": lambda x, others, dim, n: ops.take_along_axis(x, ops.argsort(x, dim), dim),
}


@dataclass(frozen=True)
class Input:
    axes: tuple
    order: tuple  # of the axes in memory
    gap: int  # after each row

    def array(self, a, b, dtype, device):
        shape = [eval(str(each), {"a": a, "b": b}) for each in self.axes]
        stored = [shape[axis] for axis in self.order]
        memory = torch.empty([*stored[:-1], stored[-1] + self.gap], dtype=dtype, device=device)
        if device != "meta":
            seeded = torch.Generator().manual_seed(a + b + len(shape) + self.gap)
            memory.copy_(torch.randint(-2, 3, memory.shape, generator=seeded))
        return memory[..., : stored[-1]].permute([*map(self.order.index, range(len(shape)))])


@dataclass(frozen=True)
class SizedProgram:
    dtype: torch.dtype
    inputs: tuple
    steps: tuple  # each a name, an axis and a small number

    def arguments(self, a, b, device):
        return [each.array(a, b, self.dtype, device) for each in self.inputs]

    def function(self):
        steps = self.steps

        def function(x, *others):
            results = []
            for name, dim, n in steps:
                x = STEPS[name](x, others, dim % x.ndim, n)
                x, *more = x if isinstance(x, tuple) else [x]
                others, results = (*others, x), results + more
            return [x, *results]

        return function


@st.composite
def sized_programs(draw, names=tuple(STEPS), dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    axes = draw(st.lists(st.sampled_from(AXES), min_size=1, max_size=2))
    axes.insert(draw(st.integers(0, len(axes))), "a")

    def some_input(own):
        order = st.just(range(len(own))) | st.permutations(range(len(own)))
        return Input(tuple(own), tuple(draw(order)), draw(st.sampled_from([0, 0, 0, 1, 8])))

    others = draw(
        st.lists(st.sampled_from([axes, axes[1:], axes[::-1], [*axes[:-1], 1]]), max_size=2)
    )
    step = st.tuples(st.sampled_from(names), st.integers(0, 5), st.integers(0, 3))
    steps = draw(st.lists(step, min_size=1, max_size=5))
    inputs = tuple(map(some_input, (axes, *others)))
    return SizedProgram(draw(st.sampled_from(dtypes)), inputs, tuple(steps))
