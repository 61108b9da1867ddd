"""A running process takes up CUTLASS's mainloops as they are built."""

import fcntl
import pickle
import time
from concurrent.futures import Future

import pytest
import torch

from compiler import FusionDefinition, fuse, ops
from compiler.frontend.torch_backend import summary
from compiler.heuristics.schedulers.matmul.cutlass_tiles import PLAIN
from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime import variants
from compiler.runtime.build import background, planning
from compiler.runtime.build.threads import Loader
from tests.matmul_cutlass.running import assert_exact, dense, product_of

on_host = pytest.mark.parametrize("device", ["cpu"])


class Machine:
    """Stands in for the build queue and the planning process, which finish when a test says so."""

    def __init__(self):
        self.built, self.losses, self.orders = set(), {}, []

    def ask(self, mainloop, lost_us=0):
        self.losses[mainloop] = self.losses.get(mainloop, 0) + lost_us

    def order(self, requests, sizes):
        self.orders.append((pickle.loads(pickle.dumps(requests)), sizes, Future()))
        return self.orders[-1][-1]

    def build(self):
        self.built.update(self.losses)

    def deliver(self):
        while self.orders:
            requests, sizes, result = self.orders.pop()
            plans = [each.plan(sizes, self.built.__contains__) for each in requests]
            result.set_result(pickle.dumps(plans))


@pytest.fixture
def launched(monkeypatch):
    """The mainloops of the CUTLASS kernels that have been launched."""
    found, load = [], Loader.load

    def watching(loader, kernel):
        launch = load(loader, kernel)
        if isinstance(kernel, Gemm):
            return lambda *given: found.append(kernel.mainloop) or launch(*given)
        return launch

    torch.compiler.reset()
    monkeypatch.setenv(background.SETTING, "1")
    monkeypatch.setenv("FUSETUNE_CUDA_GRAPHS", "0")
    monkeypatch.setattr(variants, "SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(Loader, "load", watching)
    return found


@pytest.fixture
def machine(hopper, launched, monkeypatch):
    own = Machine()
    monkeypatch.setattr(background, "is_cached", own.built.__contains__)
    monkeypatch.setattr(background, "start", own.ask)
    monkeypatch.setattr(background, "wait_for", own.built.update)
    monkeypatch.setattr(planning.BackgroundPlanner, "start", own.order)
    return own


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def fused():
    return fuse(lambda a, b: ops.relu(a @ b))


def defined():
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], dtype=DataType.BFloat16) for _ in range(2))
        fd.add_output(fd.ops.cast(fd.ops.relu(fd.ops.matmul(a, b)), DataType.BFloat16))
    return lambda *operands: fd.execute(operands)[0]


def compiled():
    return torch.compile(lambda a, b: (a @ b).relu(), backend="fusetune", options={"strict": True})


def call(function, rows=40, device="cpu"):
    a, b = dense(rows, 64, device=device), dense(64, 48, device=device)
    assert_exact(function(a, b), product_of(a, b).relu())


@on_host
@pytest.mark.parametrize("sizes", [[40], [24, 40]], ids=["fixed", "varying"])
@pytest.mark.parametrize("frontend", [fused, defined, compiled])
def test_calls_go_on_until_the_better_plan_is_ready(frontend, sizes, machine, launched):
    function = frontend()
    for rows in (*sizes, 40):
        call(function, rows)
    assert machine.losses
    assert not machine.orders

    machine.build()
    call(function), call(function)
    assert (len(machine.orders), launched) == (1, [])

    machine.deliver()
    call(function)
    assert len(launched) == 1


@on_host
@pytest.mark.parametrize("sizes", [[40], [24, 40]], ids=["fixed", "varying"])
def test_once_nothing_is_awaited_a_call_looks_at_nothing(sizes, machine, launched, monkeypatch):
    function = fused()
    for step in (lambda: [call(function, n) for n in sizes], machine.build, machine.deliver):
        step()
        call(function)
    monkeypatch.setattr(variants, "time", None)
    monkeypatch.setattr(variants.Variants, "_find", None)
    call(function)
    assert len(launched) == 2


def two_matmuls(a, b, c):
    return ops.relu(a @ b), ops.relu(ops.linear(a, c))


@on_host
def test_the_largest_loss_is_asked_for_first_and_the_rest_is_adopted_later(machine, launched):
    a, b, c = dense(40, 64), dense(64, 48), dense(480, 64)
    function = fuse(two_matmuls)
    function(a, b, c)
    larger, smaller = machine.losses
    assert (larger.layout, smaller.layout) == ("TN", "TT")
    assert machine.losses[larger] == pytest.approx(10 * machine.losses[smaller])

    for mainloop in (larger, smaller):
        machine.built.add(mainloop)
        function(a, b, c)
        machine.deliver()
        launched.clear()
        results = function(a, b, c)
        assert set(launched) == machine.built
        assert_exact(results[0], product_of(a, b).relu())
        assert_exact(results[1], product_of(a, c.T).relu())


@on_host
def test_a_loss_grows_with_the_calls(machine):
    call(function := fused())
    machine.losses.clear(), call(function)
    (once,) = machine.losses.values()
    for _ in range(9):
        call(function)
    assert [*machine.losses.values()] == [pytest.approx(10 * once)]


@on_host
def test_a_backward_pass_reads_what_an_earlier_or_a_later_forward_variant_saved(machine, launched):
    def loss(x, up, down):
        return ((x @ up).relu() @ down).relu().float().sum()

    inputs = [dense(*shape).sign().requires_grad_() for shape in [(40, 64), (64, 50), (50, 48)]]
    expected = torch.autograd.grad(loss(*inputs), inputs)
    step = torch.compile(loss, backend="fusetune", options={"strict": True})
    early = step(*inputs)
    for stage in (list, machine.build, machine.deliver, machine.build, machine.deliver):
        stage()
        for total in (step(*inputs), early):
            found = torch.autograd.grad(total, inputs, retain_graph=True)
            torch.testing.assert_close(found, expected)
    assert launched
    assert not any("not built" in why for each in summary().graphs for why in each.fallbacks)


@on_host
def test_nothing_is_adopted_during_a_capture(machine, launched, monkeypatch):
    call(function := fused())
    machine.build(), call(function), machine.deliver()
    with monkeypatch.context() as patch:
        patch.setattr(variants, "is_capturing", lambda _: True)
        call(function)
    assert not launched
    call(function)
    assert launched


@on_host
def test_a_call_plans_for_itself_if_the_other_process_failed(machine, launched):
    call(function := fused())
    machine.build(), call(function)
    machine.orders.pop()[-1].set_result(None)
    call(function)
    assert launched


@on_host
def test_without_background_builds_a_plan_stays_as_it_is(machine, launched, monkeypatch):
    monkeypatch.setenv(background.SETTING, "0")
    call(function := fused())
    machine.build(), call(function), call(function)
    assert (machine.orders, launched) == ([], [])


@on_host
@pytest.mark.parametrize("earlier", [[], [40], [24, 40]], ids=["first", "fixed", "varying"])
@pytest.mark.parametrize("frontend", [fused, compiled])
def test_deterministic_algorithms_wait(frontend, earlier, machine, launched, deterministic):
    function = frontend()
    for rows in earlier:
        call(function, rows)
    deterministic()
    call(function)
    assert (len(launched), machine.orders) == (1, [])


@on_host
@pytest.mark.parametrize("frontend", [fused, compiled])
def test_a_kept_plan_serves_while_the_same_mainloops_are_built(
    frontend, machine, launched, warm_start
):
    def start():
        torch.compiler.reset(), warm_start.clear(), launched.clear()
        call(frontend())
        return len(warm_start), len(launched)

    assert [start(), start()] == [(1, 0), (0, 0)]
    machine.build()
    assert [start(), start()] == [(1, 1), (0, 1)]
    machine.built.clear()
    assert start() == (1, 0)


@on_host
@pytest.mark.parametrize("frontend", [fused, compiled])
def test_a_warm_start_adopts_too_and_keeps_the_result(frontend, machine, launched, warm_start):
    call(frontend())
    torch.compiler.reset(), machine.losses.clear()
    call(function := frontend())
    machine.build(), call(function), machine.deliver(), call(function)
    torch.compiler.reset(), warm_start.clear()
    call(frontend())
    assert (len(launched), warm_start) == (2, [])


def test_the_queue_builds_the_largest_loss_first(empty_home, monkeypatch):
    def build(request):
        order.append(names[request.stem])
        request.unlink()

    monkeypatch.setenv(background.SETTING, "1")
    monkeypatch.setattr(background, "_build", build)
    monkeypatch.setattr(background, "_builds_at_once", lambda: 1)
    mainloops = {n: Mainloop(DataType.Half, n, PLAIN.tuned[0]) for n in ("NN", "NT", "TN")}
    names = {background._log_path(each).stem: name for name, each in mainloops.items()}
    background._queue().mkdir(parents=True)
    with (background._queue() / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as the building process holds it
        for name, lost_us in [("NN", 5), ("NT", 30), ("TN", 20), ("NN", 20)]:
            background.start(mainloops[name], lost_us)
        order = []
        background._build_all()
        background.start(mainloops["NN"], 99)
    assert order == ["NT", "NN", "TN"]
    assert not list(background._queue().glob("*.json"))


def call_until_adopted(function, launched, device):
    deadline = time.monotonic() + 600
    while not launched:
        assert time.monotonic() < deadline
        call(function, device=device)
        time.sleep(0.2)


def test_from_an_empty_cache_a_real_build_is_adopted(hopper, launched, empty_home):
    call(function := compiled(), device=hopper)
    assert not launched
    assert "later calls adopt it" in str(summary())
    call_until_adopted(function, launched, hopper)
    assert summary().graphs[0].fallbacks == {}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_users_graph_outlives_the_kernels_that_it_captured(hopper, launched, empty_home):
    a, b = dense(40, 64, device=hopper), dense(64, 48, device=hopper)
    function, graphs, deadline = fused(), [], time.monotonic() + 600
    function(a, b)
    while not launched:
        assert time.monotonic() < deadline
        time.sleep(1)  # so that a capture is the first to meet each finished build and plan
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, function(a, b)))
        assert not launched
        function(a, b)
    a.neg_()
    for graph, result in graphs:
        graph.replay()
        assert_exact(result, product_of(a, b).relu())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_deterministic_bits_are_those_of_a_full_cache(hopper, launched, empty_home, deterministic):
    a, b = (torch.randn(n, device=hopper, dtype=torch.bfloat16) for n in [(40, 64), (64, 48)])
    deterministic()
    first, second = fused()(a, b), fused()(a, b)
    assert len(launched) == 2
    assert torch.equal(first, second)
