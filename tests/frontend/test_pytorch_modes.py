"""Fusions beside autograd, autocast, tracers, and tensors that have no memory."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from compiler import FusionDefinition, FusionError, fuse, ops
from tests.tensors import randn


@pytest.fixture(params=["fuse", "definition"])
def square(request):
    if request.param == "fuse":
        return fuse(lambda x: x * x)
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.mul(x, x))
    return lambda x: fd.execute([x])[0]


@fuse
def triple(h):
    h *= 3
    return h


def test_a_warm_call_follows_whether_a_gradient_is_needed(square, device):
    x = torch.full([4], 3.0, device=device)
    assert not square(x).requires_grad
    x.requires_grad_()
    assert torch.autograd.grad((x + square(x)).sum(), x)[0].tolist() == [7] * 4
    with torch.no_grad():
        constant = square(x)
    (x * constant).sum().backward()
    assert x.grad.tolist() == [9] * 4


def test_only_the_results_that_a_gradient_would_pass_through_are_marked(device):
    @fuse
    def several(x, other):
        return (x * 2).T, x.T, other * 2, ops.where(x > 0, other, 0), ops.argmax(x, 0), x @ other

    x, other = randn(3, 3, device=device).requires_grad_(), randn(3, 3, device=device)
    doubled, view, *constants, product = several(x, other)
    assert not any(each.requires_grad for each in constants)
    doubled += 1
    (view + doubled + product).sum().backward()
    torch.testing.assert_close(x.grad, 3 + other.sum(1).expand(3, 3))


@pytest.mark.parametrize(
    ("part", "expected"), [(lambda h: h, [4] * 4), (lambda h: h[1:], [1, 4, 4, 4])]
)
def test_an_updated_argument_takes_the_updates_history(part, expected, device):
    @fuse
    def accumulate(total, x):
        total += x

    x = torch.ones(4, device=device, requires_grad=True)
    h, total = x * 1, torch.zeros(4, device=device)
    triple(part(h))
    accumulate(part(total), part(x))
    (h + total).sum().backward()
    assert (h + total).tolist() == x.grad.tolist() == expected


def test_a_parameter_may_take_a_step_and_is_a_leaf_as_before(device):
    p, other = (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    triple(p)
    (p * p).sum().backward()
    assert p.grad.tolist() == [6] * 4
    with pytest.raises(FusionError, match="no_grad"):
        fuse(lambda p, other: p.__iadd__(other))(p, other)
    assert p.tolist() == [3] * 4


def dual(square, x):
    with forward_ad.dual_level():
        square(forward_ad.make_dual(x, x))


def freed(square, x, start):
    memory = torch.ones(len(x) + start, device=x.device)
    view = memory[start:]
    memory.untyped_storage().resize_(0)
    square(view)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x + 1)(x),
    "before dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x + 1)(x),
    "symbolic": lambda f, x: make_fx(lambda x: f(x), tracing_mode="symbolic")(x[:3])(x),
    "export": lambda f, x: torch.export.export(Module(f), (x + 1,)).module()(x),
    "vmap": lambda f, x: torch.vmap(f)(x[None])[0],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x) * 1.5,
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@pytest.mark.parametrize("case", TRACERS)
def test_a_tracer_sees_a_fusion_cold_and_warm(case, square, device):
    x = torch.full([4], 3.0, device=device)
    for _ in range(2):
        assert TRACERS[case](square, x).tolist() == square(x).tolist() == [9] * 4


def test_a_fake_tensor_gives_a_fake_result_cold_and_warm(square, device):
    x = torch.full([4], 3.0, device=device)
    for _ in range(2):
        with FakeTensorMode(allow_non_fake_inputs=True):
            of_real = square(x)
        for each in (of_real, square(FakeTensorMode().from_tensor(x))):
            assert (type(each), each.shape, each.device) == (FakeTensor, x.shape, x.device)
        assert square(x).tolist() == [9] * 4


UNRUNNABLE = {
    "jit.trace": lambda f, x: torch.jit.trace(Module(f), x),
    "forward mode": dual,
    "a wrapper": lambda f, x: f(TwoTensor(x, x)),
    "a ZeroTensor": lambda f, x: f(torch._efficientzerotensor(4, device=x.device)),
    "a freed storage": lambda f, x: freed(f, x, 0),
    "a view of a freed storage": lambda f, x: freed(f, x, 64),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", UNRUNNABLE)
def test_what_cannot_run_is_refused_cold_and_warm(case, square, device):
    x = torch.full([4], 3.0, device=device)
    for _ in range(2):
        with pytest.raises(FusionError, match=r"tracer|no memory|forward-mode"):
            UNRUNNABLE[case](square, x)
        assert square(x).tolist() == [9] * 4


def test_a_dtensor_is_refused_on_a_warm_call(square):
    from torch.distributed import tensor

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        x = torch.ones(4)
        square(x)
        with pytest.raises(FusionError, match="DTensor has no memory"):
            square(tensor.DTensor.from_local(x, tensor.DeviceMesh("cpu", [0])))
    finally:
        torch.distributed.destroy_process_group()


def test_a_mode_that_only_watches_runs_and_hides_nothing_from_a_tracer(square):
    x = torch.full([4], 3.0)
    with FlopCounterMode(display=False):
        assert square(x).tolist() == [9] * 4
    assert make_fx(lambda x: square(x))(x)(x + 1).tolist() == [16] * 4


def test_a_call_with_no_arrays_is_refused_under_a_tracer():
    ones = fuse(lambda: ops.full([4], 1.0, torch.float32))
    ones()
    with pytest.raises(FusionError, match="tracer"):
        make_fx(lambda: ones())()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "fusetune"])
def test_torch_compile_runs_a_fusion(square, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: square(x + 1) * 2, backend=backend)
    for n in (4, 4, 6, 9):
        x = randn(n, device=device)
        torch.testing.assert_close(compiled(x), (x + 1) ** 2 * 2)


def named(name, *axes):
    return lambda module, a, b: getattr(module, name)(a @ b / 8, *axes)


POINTWISE = ["exp", "log", "rsqrt", "sqrt", "tanh", "tan", "acos", "erfinv", "reciprocal"]
AUTOCAST = {  # each takes `ops` or `torch` first
    "matmul": lambda _, a, b: a @ b,
    "linear": lambda m, a, b: (ops if m is ops else torch.nn.functional).linear(a, b, b[0]),
    "operators": lambda _, a, b: (1 / (c := a @ b), c**2, c**0.5, 2**c),
    "einsum": lambda m, a, b: (m.einsum("ij,jk->ik", a, b), m.einsum("ij,ij->ij", a, b)),
    **{name: named(name) for name in POINTWISE},
    **{name: named(name, 1) for name in ("sum", "prod", "cumsum", "cumprod", "softmax", "var")},
}


@pytest.mark.parametrize("case", AUTOCAST)
def test_autocast_is_followed_from_call_to_call(case, device):
    fused, eager = fuse(partial(AUTOCAST[case], ops)), partial(AUTOCAST[case], torch)
    a, b = torch.linspace(0.1, 1.1, 32, device=device).view(2, 4, 4)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            torch.testing.assert_close(fused(a, b), eager(a, b), rtol=0.05, atol=0.01)


def test_autocast_may_be_turned_off_inside_a_function(device):
    @fuse
    def both(a):
        with torch.autocast(device, enabled=False):
            exact = a @ a
        return exact, a @ a

    with torch.autocast(device, torch.bfloat16):
        results = both(randn(4, 4, device=device))
    assert [each.dtype for each in results] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("is_first_on", [False, True])
def test_a_function_that_switches_gradients_off_gives_a_constant(is_first_on, device):
    constant, tracked = fuse(torch.no_grad()(lambda x: x * x)), fuse(lambda x: x * x)
    x = torch.full((4,), 3.0, device=device, requires_grad=True)
    with torch.set_grad_enabled(is_first_on):
        for _ in range(2):
            constant(x), tracked(x)
    (constant(x) * x).sum().backward()
    assert x.grad.tolist() == [9] * 4
    assert torch.autograd.grad((tracked(x) * x).sum(), x)[0].tolist() == [27] * 4
