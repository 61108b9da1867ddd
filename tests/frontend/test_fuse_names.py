"""A fused function means what its Python means, whatever outside values it names."""

import contextvars
import enum
import functools
import itertools
import math
import os
import random
import sys
import time
from collections.abc import Iterable, Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from compiler import FusionError, counters, fuse, ops
from compiler.frontend.fuse import guards

X = np.arange(1.0, 7.0, dtype=np.float32)
RATE = 0.5


@dataclass
class Config:
    rate: float = 0.5

    @property
    def doubled(self):
        return 2 * self.rate

    def apply(self, x):
        return x * self.rate

    def __call__(self, x):
        return x + self.rate + RATE


class Derived(Config):
    def apply(self, x):
        return super().apply(x) + 1


class Mode(enum.Enum):
    SLOW = 1

    def rate(self):
        return RATE


class Slotted:
    __slots__ = ("_rate",)


@functools.singledispatch
def rate_for(_):
    return 1.0


rate_for.register(str, lambda _: RATE)


def by_the_global(x):
    return x * RATE


def by_a_config(x, config):
    return x * config.rate


@pytest.fixture
def world(monkeypatch):
    """Holders of all kinds, and the function that gives each the same new rate."""
    w = SimpleNamespace(config=Derived(), table={}, rates=[], module=ModuleType("settings"))
    w.layers = torch.nn.ModuleList([torch.nn.Dropout()])
    w.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    w.arrays = [np.zeros(1), torch.zeros(1)]
    w.slotted, w.variable, w.key = Slotted(), contextvars.ContextVar("rate"), "RATE"
    w.with_default = lambda x, rate=0: x * rate
    w.module.inner = ModuleType("settings.inner")
    monkeypatch.setitem(sys.modules, "settings", w.module)
    monkeypatch.setitem(sys.modules, "settings.inner", w.module.inner)

    def set_rate(rate):
        monkeypatch.setitem(globals(), "RATE", rate)
        monkeypatch.setenv("RATE", str(rate))
        w.config.rate = w.table["rate"] = w.module.rate = w.layers[0].p = rate
        w.optimizer.param_groups[0]["lr"] = w.arrays[0][0] = w.arrays[1].data[0] = rate
        w.module.inner.rate = w.slotted._rate = rate
        w.with_default.__defaults__ = (rate,)
        w.variable.set(rate)
        w.rates[:] = [rate, rate]

    w.set_rate = set_rate
    return w


def aliased(w):
    def function(x):
        config = w.config
        return x * config.rate

    return function


def imported(x):
    from settings import rate

    return x * rate


def imported_with_a_dot(x):
    import settings.inner

    return x * settings.inner.rate


def nested(_):
    inner = fuse(by_the_global)
    return lambda x: inner(x) + 1


SPELLINGS = {
    "a global": lambda w: lambda x: x - RATE,
    "a helper's global": lambda w: lambda x: by_the_global(x),
    "another fused function": nested,
    "attributes": lambda w: lambda x: x * w.config.rate,
    "a property": lambda w: lambda x: x * w.config.doubled,
    "a method": lambda w: lambda x: w.config.apply(x),
    "a bound method": lambda w: w.config.apply,
    "a callable object": lambda w: w.config,
    "a local alias": aliased,
    "an object that is passed on": lambda w: lambda x: by_a_config(x, w.config),
    "a partial": lambda w: functools.partial(by_a_config, config=w.config),
    "a default": lambda w: lambda x, config=w.config: x * config.rate,
    "a decorated helper": lambda w: torch.no_grad()(by_the_global),
    "a choice": lambda w: lambda x: x * (w.config if x.ndim else w.module).rate,
    "getattr": lambda w: lambda x, name="rate": x * getattr(w.config, name),
    "asdict": lambda w: lambda x: x * asdict(w.config)["rate"],
    "an item": lambda w: lambda x: x * w.table["rate"],
    "get": lambda w: lambda x: x * w.table.get("rate", 1.0),
    "a dict's values": lambda w: lambda x: x * sum(w.table.values()),
    "a comprehension": lambda w: lambda x: sum([x * rate for rate in w.rates]),
    "modules in a loop": lambda w: lambda x: sum(x * each.p for each in w.layers),
    "an optimizer": lambda w: lambda x: x * w.optimizer.param_groups[0]["lr"],
    "a module": lambda w: lambda x: x * w.module.rate,
    "an import": lambda w: imported,
    "an import with a dot": lambda w: imported_with_a_dot,
    "a changed default": lambda w: w.with_default,
    "a context variable": lambda w: lambda x: x * w.variable.get(),
    "getattr of a library's object": lambda w: lambda x: x * getattr(w.layers[0], "p", 1),
    "getattr of a slot": lambda w: lambda x, name="rate": x * getattr(w.slotted, "_" + name),
    "an enum's method": lambda w: lambda x, mode=Mode.SLOW: x * mode.rate(),
    "singledispatch": lambda w: lambda x: x * rate_for("a"),
    "a variable's name in a variable": lambda w: lambda x: x * float(os.getenv(w.key)),
    "the type of a global": lambda w: lambda x: x * (RATE if type(RATE) is float else 1),
    "the environment": lambda w: lambda x: x * float(os.getenv("RATE")),
    "arrays in a list": lambda w: lambda x: x * sum(float(each[0]) for each in w.arrays),
    "math": lambda w: lambda x: x * math.sqrt(1 - RATE**2),
    "a branch": lambda w: lambda x: x + 1 if RATE > 0.3 else x * 3,
    "a size": lambda w: lambda x: x[: int(RATE * 8)] * 2,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_changed_value_is_seen_by_the_next_call(spelling, world):
    function = SPELLINGS[spelling](world)
    fused = fuse(function)
    for rate in (0.5, 0.5, 0.25, 0.75, 0.5):
        world.set_rate(rate)
        np.testing.assert_allclose(fused(X), function(X), rtol=1e-6)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_guard_holds_while_nothing_changes(spelling, world):
    world.set_rate(0.5)
    assert guards.guard_for(SPELLINGS[spelling](world)).holds()


def test_a_decaying_rate_compiles_nothing_at_any_size(device, empty_home):
    rate, step = 1.0, 1
    update = fuse(lambda p: p - rate * p / math.sqrt(1 - 0.9**step))
    for step in range(1, 12):
        rate *= 0.9
        if step == 5:  # the first kernels had constants, or fixed sizes
            before = counters().compiles
        p = torch.ones(64 * (1 + step % 3), device=device)
        torch.testing.assert_close(update(p), p - rate * p / math.sqrt(1 - 0.9**step))
    assert counters().compiles == before
    assert str(rate)[:5] not in update.explain(p).segments[0].source


def test_a_constant_that_follows_only_the_sizes_stays_a_constant():
    scaled = fuse(lambda x: x * math.sqrt(x.shape[0]))
    scaled(np.ones(16))
    assert "* 8.0" in scaled.explain(np.ones(64)).segments[0].source


def test_equal_numbers_of_other_types_and_signs_are_told_apart():
    number = 0
    times = fuse(lambda x: x * number)
    for number in (1, 1.0, 0.0, -0.0):
        result, expected = times(torch.arange(3)), torch.arange(3) * number
        assert result.dtype == expected.dtype
        assert result.signbit().tolist() == expected.signbit().tolist()


def test_a_function_that_is_replaced_and_an_attribute_that_appears_are_seen():
    config, activation = SimpleNamespace(), ops.relu
    fused = fuse(lambda x: activation(x) * getattr(config, "scale", 1))
    assert fused(-X).tolist() == [0] * 6
    activation = abs
    assert fused(-X).tolist() == X.tolist()
    config.scale = 2
    assert fused(-X).tolist() == (2 * X).tolist()


def test_a_function_that_changes_what_it_reads_runs_at_each_call():
    count = 0

    @fuse
    def counting(x):
        nonlocal count
        count += 1
        return x * count

    assert [counting(X)[0] for _ in range(4)] == [1, 2, 3, 4]


def test_an_unrelated_change_traces_nothing(world):
    traces, state = [], {"rate": 0.5, "step": 0}

    @fuse
    def scaled(x):
        traces.append(1)
        return x * state["rate"]

    for state["step"] in range(3):
        scaled(X)
    assert len(traces) == 1


def test_an_outside_arrays_shape_may_be_read():
    table, bias = np.ones((2, 3)), None
    fused = fuse(lambda x: x * table.shape[1] * len(table) * (1 if bias is None else 2))
    assert fused(X)[0] == 6
    table, bias = np.ones((4, 5)), X
    assert fused(X)[0] == 40


TENSOR, NUMBERS, GENERATOR = torch.ones(1), iter([1, 2]), np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * X, "an array"),
        (lambda x: x * X[0], "an array"),
        (lambda x: x * TENSOR.item(), "an array"),
        (lambda x: x * next(NUMBERS), "an iterator"),
        (lambda x: x * random.random(), "random"),
        (lambda x: x * np.random.rand(), "random"),
        (lambda x: x * GENERATOR.normal(), "random"),
        (lambda x: x * torch.rand(1).item(), "torch.rand"),
        (lambda x: x * time.time(), "time.time"),
        (lambda x: x if type(x) is np.ndarray else -x, "use isinstance"),
        (lambda x: x * {np.ndarray: 2}.get(type(x), 3), "use isinstance"),
        (lambda *xs: xs[0] * len([type(x) for x in xs]), "use isinstance"),
        (lambda x: x * globals()["RATE"], "globals"),
        (lambda x: x * torch.empty(1).uniform_().item(), "uniform_"),
        (lambda x: x * torch.distributions.Beta(1, 1).sample().item(), "torch.distributions"),
        (lambda x: x * len(Path(__file__).read_text()), "read_text"),
        (lambda x: x * 2 if hasattr(x, "strides") else x, r"ndarray\.strides"),
    ],
)
def test_what_cannot_be_guarded_is_refused_at_its_line(function, cause):
    line = function.__code__.co_firstlineno
    with pytest.raises(FusionError, match=f"test_fuse_names.py:{line}: .*{cause}"):
        fuse(function)(X)


def test_a_function_that_is_reloaded_in_place_is_traced_again():
    def helper(x, scale=2, *, shift=1):
        return x * scale + shift

    def edited(x, scale, *, shift):
        return x * scale - shift

    fused = fuse(lambda x: helper(x))
    np.testing.assert_array_equal(fused(X), X * 2 + 1)
    helper.__code__ = edited.__code__
    np.testing.assert_array_equal(fused(X), X * 2 - 1)
    helper.__kwdefaults__ = {"shift": 3}
    np.testing.assert_array_equal(fused(X), X * 2 - 3)
    helper.__defaults__ = None
    with pytest.raises(TypeError, match="scale"):
        fused(X)


def test_a_line_that_does_not_run_is_not_refused():
    @fuse
    def scaled(x, is_noisy):
        if is_noisy:
            x = x * random.random()
        return x * 2

    assert scaled(X, False).tolist() == (2 * X).tolist()
    with pytest.raises(FusionError, match="random"):
        scaled(X, True)


def test_too_many_outside_values_are_refused(monkeypatch):
    monkeypatch.setattr(guards, "MAX_TESTS", 50)
    configs = [Config() for _ in range(60)]
    with pytest.raises(FusionError, match="over 50 outside values"):
        fuse(lambda x: x * sum(each.rate for each in configs))(X)


def kind(value):
    classes = (torch.nn.Parameter, torch.Tensor, np.ndarray, np.floating, bool, int, float)
    found = next(n for n, each in enumerate(classes) if isinstance(value, each))
    is_sequence = isinstance(value, Iterable) or isinstance(value, Sized)  # noqa: SIM101
    is_typed = isinstance(value, torch.FloatTensor)
    flags = [hasattr(value, "shape"), torch.is_tensor(value), is_sequence, is_typed]
    return found + sum(flag * 10 ** (1 + place) for place, flag in enumerate(flags))


@pytest.mark.parametrize("x", [X, torch.ones(3)], ids=["numpy", "torch"])
def test_isinstance_answers_as_for_the_real_argument(x):
    def function(x, other):
        return x * 0 + kind(other), x * 0 + kind(x * other), x * 0 + kind(-x.shape[0])

    fused = fuse(function)
    parameters = [torch.nn.Parameter(x, requires_grad=False)] if torch.is_tensor(x) else []
    for other in (x, 2, 2.0, np.float32(2), True, *parameters, x):
        for result, expected in zip(fused(x, other), function(x, other), strict=True):
            assert result.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "function", [torch.relu, torch.nn.GELU(), torch.tensor, lambda x: torch.cat([x + 1, x])]
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_pytorchs_own_functions_may_be_outside_values(function):
    x = torch.tensor([-1.0, 2.0])
    torch.testing.assert_close(fuse(lambda x: function(x))(x), function(x))


def test_an_iterator_in_a_container_moves_on():
    counters = [itertools.count(1)]
    fused = fuse(lambda x: x * sum(map(next, counters)))
    assert [fused(X)[0] for _ in range(3)] == [1, 2, 3]


def test_a_modules_new_hook_is_seen():
    layer = torch.nn.Identity()
    fused = fuse(lambda x: layer(x) + 1)
    assert fused(X)[0] == 2
    layer.register_forward_hook(lambda _, __, result: 3 * result)
    assert fused(X)[0] == 4


def test_a_matmul_in_place_changes_numpys_argument_and_is_refused_for_pytorchs():
    @fuse
    def multiply(a, b):
        a @= b
        return a + 1

    a, b = np.arange(4.0).reshape(2, 2), np.full((2, 2), 2.0)
    assert multiply(a, b).tolist() == [[3, 3], [11, 11]]
    assert a.tolist() == [[2, 2], [10, 10]]
    with pytest.raises(FusionError, match="write `a = a @ b`"):
        multiply(torch.eye(2), torch.eye(2))
