"""What is replayed, what stays outside the graphs, and the bounds on what they hold."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from compiler import counters, fuse, ops
from compiler.frontend.torch_backend import summary
from compiler.ir.dtypes import DataType
from compiler.launch import stretches
from compiler.runtime.arrays import CuPy, PyTorch
from compiler.runtime.replay import SETTING, pools, store, stretch

STEPS = 6  # enough for a call to be recorded and replayed, even if its addresses alternate


def layers(x, weight):
    """Six launches."""
    for _ in range(3):
        x = (x @ weight).softmax(-1).sqrt()  # which is no attention
    return x


def fused_layers(x, weight):
    for _ in range(3):
        x = ops.sqrt(ops.softmax(ops.matmul(x, weight), -1))
    return x


def compiled(function, **settings):
    return torch.compile(function, backend="fusetune", **settings)


@pytest.fixture
def x(device):
    return torch.randn(4, 16, device=device)


@pytest.fixture
def weight(device):
    return torch.randn(16, 16, device=device)


def repeat(function, eager, *arguments, steps=STEPS):
    for _ in range(steps):
        torch.testing.assert_close(function(*arguments), eager(*arguments))


def splits():
    return dict(summary().graphs[-1].replay.splits.keys())


@pytest.mark.parametrize("make", [lambda: compiled(layers), lambda: fuse(fused_layers)])
def test_a_small_step_replays_and_counts_its_launches(make, x, weight, replays):
    function, counts = make(), []
    for _ in range(STEPS):
        before = counters().launches
        x.normal_()
        torch.testing.assert_close(function(x, weight), layers(x, weight))
        counts.append(counters().launches - before)
    assert len(replays) >= STEPS - 3
    assert counts == [6] * STEPS


def test_the_summary_counts_the_graphs(x, weight):
    repeat(compiled(layers), layers, x, weight)
    assert "replays as 1 CUDA graph\n" in str(summary())


def test_an_option_turns_replay_off(x, weight, replays):
    repeat(compiled(layers, options={"cudagraphs": False}), layers, x, weight)
    assert not replays
    assert "does not replay, because an option turns replay off" in str(summary())


def test_a_variable_turns_replay_off(x, weight, replays, monkeypatch):
    monkeypatch.setenv(SETTING, "0")
    repeat(fuse(fused_layers), layers, x, weight)
    assert not replays


def test_a_step_that_is_bound_by_its_kernels_does_not_replay(x, weight, replays, monkeypatch):
    monkeypatch.setattr("compiler.launch.costs.BYTES_A_US", 1)
    repeat(compiled(layers), layers, x, weight)
    assert not replays
    assert summary().graphs[0].replay.why_not == "its kernels outlast its launches"


def test_arrays_that_keep_moving_are_staged_and_no_result_is_overwritten(x, weight, replays):
    function, inputs = compiled(layers), [torch.randn_like(x) for _ in range(20)]
    results = [function(each, weight) for each in inputs]
    torch.testing.assert_close(results, [layers(each, weight) for each in inputs])
    assert len(replays) > 8
    assert len(set(replays)) == 1


def test_staged_arrays_may_be_misaligned_strided_and_many(device, weight, replays, monkeypatch):
    monkeypatch.setattr(stretch, "_HORIZON", 1)

    def total(parts):
        return layers(sum(parts), weight), [each.cumsum(0) for each in parts[:2]]

    function = compiled(total)
    calls = [[torch.randn(300, 19, device=device)[:, 1:17] for _ in range(70)] for _ in range(6)]
    results = [function(each) for each in calls]
    torch.testing.assert_close(results, [total(each) for each in calls], atol=1e-3, rtol=1e-3)
    assert replays


def test_an_update_of_a_strided_input_leaves_its_neighbours(device, weight, replays, monkeypatch):
    monkeypatch.setattr(stretch, "_HORIZON", 1)

    def update(x):
        x.add_(layers(x, weight))

    function, wholes = compiled(update), torch.randn(8, 4, 32, device=device)
    expected = wholes.clone()
    for place in [*range(8)] * 3:
        function(wholes[place, :, :16])
        update(expected[place, :, :16])
    torch.testing.assert_close(wholes, expected)
    assert len(set(replays)) == 8  # it cannot be staged, so each has its own


def test_two_column_blocks_of_any_width_are_both_updated(x, weight, replays):
    def update(keys, values, x, weight):
        total = layers(x, weight).square().sum(1, keepdim=True)
        keys.add_(total)
        values.sub_(total)

    def blocks(whole):
        return whole[:, :11].detach(), whole[:, 13:24].detach()

    function, wholes = compiled(update, dynamic=True), [x.new_zeros(4, 27) for _ in range(12)]
    apart = blocks(x.new_zeros(4, 27))[0], blocks(x.new_zeros(4, 27))[1]
    function(*apart, x, weight)  # so that the trace has two inputs, and not their base
    expected = [each.clone() for each in wholes]
    for place in [*range(12)] * 3:
        function(*blocks(wholes[place]), x, weight)
        update(*blocks(expected[place]), x, weight)
    torch.testing.assert_close(wholes, expected)
    assert replays


def test_a_thin_slice_of_a_large_array_is_not_staged(device, weight, replays):
    function = fuse(lambda x, weight: fused_layers(x * 2, weight))
    series = torch.empty(4, 2**19, 16, device=device)  # a copy of one time would span 96 MiB
    for time in range(20):
        x = series[:, time].normal_()
        torch.testing.assert_close(function(x, weight), layers(x * 2, weight))
    assert not replays


seen = []


@torch.library.custom_op("replay_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    seen.append(float(x.sum()))
    return x * 2


noted.register_fake(torch.empty_like)


def test_a_custom_op_splits_the_graph_and_runs_at_each_step(x, weight, replays):
    def step(x):
        return layers(noted(layers(x, weight)), weight)

    seen.clear()
    repeat(compiled(step), step, x, steps=20)
    assert len(seen) == 40
    assert len(replays) > 10
    assert summary().graphs[0].replay.graphs == 2
    assert "not in a graph: 1 replay_tests.noted, because it is not one of ATen's" in str(summary())


@torch.library.custom_op("replay_tests::in_either_order", mutates_args=())
def in_either_order(x: torch.Tensor) -> torch.Tensor:
    allocate = PyTorch.holding(x).sized_allocator(DataType.Float)  # whose addresses come again
    return allocate((4, 16), (16, 1) if x[0, 0] > 0 else (1, 4)).copy_(x)


in_either_order.register_fake(torch.empty_like)


def test_a_custom_ops_result_may_change_its_strides_between_steps(x, weight, replays):
    def step(x):
        return layers(in_either_order(x).cummax(0).values, weight)

    function = compiled(step)
    for sign in [1, -1, -1] * 10:
        x.normal_()[0, 0] = sign
        torch.testing.assert_close(function(x), step(x))
    assert replays


def test_an_offset_into_a_storage_counts_from_the_callers(device, weight, replays):
    def step(x):
        return layers(torch.as_strided_scatter(x, weight[:1] * 2, (1, 16), (16, 1), 32), weight)

    function = compiled(step)
    for x in [torch.randn(8, 16, device=device)[1:5].detach() for _ in range(3)] * 20:
        repeat(function, step, x, steps=1)
    assert splits() == {"aten.as_strided_scatter": "it addresses its operand's whole storage"}
    assert replays


def test_pytorchs_random_ops_stay_outside_and_follow_the_seed(x, weight, replays):
    function = compiled(lambda x: layers(torch.poisson(layers(x, weight) * 99), weight / 50))
    torch.manual_seed(1)
    first = [function(x).tolist() for _ in range(20)]
    torch.manual_seed(1)
    assert [function(x).tolist() for _ in range(20)] == first
    assert first[-1] != first[-2]
    assert splits() == {"aten.poisson": "it draws from PyTorch's generator"}
    assert replays


@pytest.mark.gpu
def test_a_call_that_fails_to_be_captured_is_left_out_from_then_on(replays):
    def step(x, weight, mask):
        y = layers(x, weight)
        return layers(y.index_put((mask,), y[0]), weight)  # which counts the mask's rows

    x, weight = torch.randn(4, 16, device="cuda"), torch.randn(16, 16, device="cuda")
    repeat(compiled(step), step, x, weight, x[:, 0] > x[0, 0] - 1, steps=20)
    assert "capturing it failed" in splits()["aten.index_put"]
    assert replays


def test_a_number_that_keeps_changing_splits_the_graph(x, weight, replays):
    function = fuse(lambda x, w, scale: fused_layers(fused_layers(x, w) * scale, w))
    for scale in [-0.0, 0.0] * 2 + [step / 7 for step in range(30)]:
        expected = layers(layers(x, weight) * scale, weight)
        torch.testing.assert_close(function(x, weight, scale), expected)
    assert len(replays) > 10


def test_each_size_gets_its_own_graph(device, weight, replays):
    function = compiled(layers, dynamic=True)
    for rows in [9, 10, 11] * STEPS:
        repeat(function, layers, torch.randn(rows, 16, device=device), weight, steps=1)
    assert len(set(replays)) >= 3


def test_where_only_a_cache_grows_the_rest_replays_at_every_length(x, weight, replays):
    def decode(x, cache):
        cache = torch.cat([cache, layers(x, weight)])
        return layers(x + cache.mean(0), weight), cache

    function, cache = compiled(decode), x.new_ones(260, 16)
    torch._dynamo.mark_dynamic(cache, 0)
    for _ in range(30):
        expected, (y, cache) = decode(x, cache), function(x, cache)
        torch.testing.assert_close((y, cache), expected)
    assert len(replays) > 15
    assert set(splits().values()) == {"its sizes vary, and those of most launches do not"}


def test_a_backward_pass_is_cut_so_that_it_frees_as_it_goes(device, replays, monkeypatch):
    monkeypatch.setattr(stretches, "_LEAST_SLACK", 8192)
    weights = [torch.randn(16, 16, device=device).double().requires_grad_() for _ in range(12)]

    def loss(x):
        for each in weights:
            x = (x @ each).softmax(-1) * 4
        return x.square().sum()

    function, x = compiled(loss), torch.randn(16, 16, device=device).double()
    repeat(*(lambda x, f=f: torch.autograd.grad(f(x), weights) for f in (function, loss)), x)
    forward, backward = (each.replay.graphs for each in summary().graphs)
    assert forward == 1
    assert backward > 2


def test_a_mode_that_observes_pytorch_sees_each_call(x, weight, replays):
    function = fuse(fused_layers)
    repeat(function, layers, x, weight)
    assert replays
    with FlopCounterMode(display=False) as counter:
        function(x, weight)
    assert counter.get_total_flops() == 3 * 2 * 4 * 16 * 16


def test_the_graphs_hold_a_bounded_number_of_launches(device, weight, replays, monkeypatch):
    monkeypatch.setattr(store, "MOST_LAUNCHES", 12)
    monkeypatch.setattr(store, "_ADMITTED_WHEN_FULL", 3)
    function = compiled(layers, dynamic=True)
    for rows in range(9, 13):
        repeat(function, layers, torch.randn(rows, 16, device=device), weight, steps=10)
        assert sum(map(len, store._tables.values())) <= 2
        assert any(rows in key[1] for t in store._tables.values() for key in t)


def test_a_pool_that_outgrows_its_bound_is_dropped(x, weight, replays, monkeypatch):
    monkeypatch.setattr(store, "MOST_POOL_BYTES", 8)
    repeat(compiled(layers), layers, x, weight)
    assert not replays
    assert not store._lanes
    assert "would hold over" in summary().graphs[0].replay.why_not


def test_threads_share_a_function(device, weight, replays):
    function = fuse(fused_layers)

    def work(seed):
        stream = torch.cuda.Stream() if device == "cuda" and seed % 2 else None
        with torch.cuda.stream(stream):
            for _ in range(40):
                repeat(function, layers, torch.randn(4, 16, device=device), weight, steps=1)
                if device == "cuda":
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert replays


@pytest.mark.gpu
def test_the_users_own_capture_gets_the_kernels(replays):
    function = compiled(lambda x, weight: layers(functional.dropout(x), weight))
    x, weight = torch.randn(4, 16, device="cuda"), torch.randn(16, 16, device="cuda")
    for _ in range(STEPS):
        function(x, weight)
    graph = torch.cuda.CUDAGraph()
    doomed = fuse(fused_layers)
    repeat(doomed, layers, x, weight)
    with torch.cuda.graph(graph):
        count = len(replays)
        del doomed
        gc.collect()  # which destroys a graph of ours
        y = function(x, weight)
    assert len(replays) == count > 0
    results = []
    for _ in range(2):
        graph.replay()
        results.append(y.tolist())
    assert results[0] != results[1]
    x.zero_()
    graph.replay()
    torch.testing.assert_close(y, layers(x, weight))


@pytest.mark.gpu
def test_a_change_of_cudnns_precision_takes_effect(replays, monkeypatch):
    def step(x, weight):
        return functional.conv2d(functional.conv2d(x.relu(), weight).relu(), weight)

    function = compiled(step)
    x, weight = torch.randn(2, 64, 32, 32).cuda(), torch.randn(64, 64, 3, 3).cuda() / 24
    for allows in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows)
        for _ in range(STEPS):
            y = function(x, weight).cpu()
    exact = step(x.double(), weight.double()).float().cpu()
    torch.testing.assert_close(y, exact, atol=2e-5, rtol=0)
    assert replays


@pytest.mark.gpu
def test_the_pool_goes_with_the_last_graph(replays):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x, weight = torch.randn(8192, 128, device="cuda"), torch.randn(128, 128, device="cuda") / 9
    levels = []
    for _ in range(3):
        function = fuse(lambda *arguments: fused_layers(*arguments))
        repeat(function, layers, x, weight)
        held = reserved()
        del function
        levels.append(reserved())
    assert replays
    assert levels[1] == levels[2] < held


@pytest.mark.gpu
def test_cupys_arrays_replay_in_threads(replays):
    cupy = pytest.importorskip("cupy")

    def centred(x, sum):
        for axis in (0, 1, 0, 1):
            x = x - sum(x * x, axis) / 1000
        return x

    function = fuse(lambda x: centred(x, lambda y, axis: ops.sum(y, axis, keepdim=True)))

    def work(seed):
        with cupy.cuda.Stream(null=not seed % 2):
            inputs = [cupy.random.rand(300, 500, dtype="float32") for _ in range(60)]
            results = [(function(x), cupy.cuda.Device().synchronize())[0] for x in inputs]
            for x, y in zip(inputs, results, strict=True):
                expected = centred(x.get(), lambda y, axis: y.sum(axis, keepdims=True))
                cupy.testing.assert_allclose(y, expected, atol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert replays


@pytest.mark.gpu
def test_cupys_pool_keeps_its_idle_blocks_when_memory_runs_short(monkeypatch):
    cupy = pytest.importorskip("cupy")
    library = CuPy.holding(cupy.empty(1))  # which starts the default pool, with no limit
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(4 * 2**20))
    side = cupy.cuda.Stream(non_blocking=True)
    pool = pools.pool_for(library, side.ptr)
    with pool.in_use():
        first, second = (cupy.empty(size * 2**20, "uint8").data.ptr for size in (2, 3))
    assert first + 2 * 2**20 <= second or second + 3 * 2**20 <= first
    assert pool.held_bytes() == 5 * 2**20
