from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from compiler import FusionDefinition, FusionError, fuse, ops
from tests.autotune.runs import wait_for
from tests.tensors import randn

pytestmark = pytest.mark.gpu

scale = fuse(lambda x, factor: x * factor)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_work_goes_on_the_callers_stream():
    x = torch.zeros(1024, device="cuda")
    scale(x, 2.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        result = scale(x, 2.0)
        assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert result.unique().tolist() == [6]


def test_a_call_can_be_captured_in_a_graph():
    x = torch.ones(1024, device="cuda")
    scale(x, 2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = scale(x, 2.0)
    x.fill_(4)
    graph.replay()
    assert result.unique().tolist() == [8]


def test_threads_do_not_mix_up_their_arguments():
    x = torch.ones(64, device="cuda")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda factor: scale(x, factor), range(2000)))
    assert torch.stack(results)[:, 0].tolist() == list(range(2000))


def test_mixed_devices_are_refused():
    with pytest.raises(
        FusionError, match="argument 0 is torch on cuda:0, and argument 1 is torch on the CPU"
    ):
        scale(randn(4, device="cuda"), randn(4))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_cupy_arrays_in_and_out(cupy, dtype):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.integers(-3, 4, shape) for shape in [(3, 5, 16), (8, 16), (8,)])

    @fuse
    def program(x, w, bias):
        return ops.relu(ops.linear(x, w, bias)), x @ x.mT, w.T + 1

    with cupy.cuda.Stream(non_blocking=True):
        results = program(*(cupy.asarray(each.astype(dtype)) for each in (x, w, bias)))
        assert all(isinstance(each, cupy.ndarray) and each.dtype == dtype for each in results)
        results = [each.get().tolist() for each in results]
    expected = np.maximum(x @ w.T + bias, 0), x @ x.mT, w.T + 1
    assert results == [each.tolist() for each in expected]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("k", [0, 6])
def test_cupy_multiplies_all_of_numpys_shapes(cupy, dtype, k):
    rng, matmul = np.random.default_rng(0), fuse(lambda a, b: a @ b)
    for left in [(k,), (4, k), (1, k), (3, 4, k), (2, 1, 4, k)]:
        for right in [(k,), (k, 5), (k, 1), (3, k, 5)]:
            a, b = rng.integers(-3, 4, left), rng.integers(-3, 4, right)
            result = matmul(cupy.asarray(a.astype(dtype)), cupy.asarray(b.astype(dtype)))
            assert result.dtype == dtype
            assert result.get().tolist() == (a @ b).tolist()


def test_cupy_arrays_are_viewed_updated_validated_and_seeded(cupy):
    @fuse
    def program(x):
        x += ops.pad(x[:, 1:], [0, 1])
        return ops.expand(x[1, None, ::2], [3, -1]), ops.rand_like(x)

    values, draws = np.arange(24, dtype=np.float32).reshape(4, 6), []
    expected = values + np.pad(values[:, 1:], [(0, 0), (0, 1)])
    for seed in (1, 2, 1):
        cupy.random.seed(seed)
        view, noise = program(x := cupy.asarray(values))
        draws.append(noise.tolist())
        assert (x.tolist(), view.tolist()) == (expected.tolist(), [expected[1, ::2].tolist()] * 3)
    assert draws[0] == draws[2] != draws[1]
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.randn_like(fd.define_tensor([-1, -1])))
    assert fd.validate([x])[0].shape == (4, 6)


@pytest.mark.parametrize(("given", "wanted"), [("float16", "float32"), ("int32", "int32")])
def test_cupy_arrays_are_contracted_into_their_outputs_dtype(given, wanted):
    cupy = pytest.importorskip("cupy")
    maps = [
        lambda b, m, n, k: (b, k, m),
        lambda b, m, n, k: (b, k, n),
        lambda b, m, n, k: (b, m, n),
    ]
    kinds = ["parallel"] * 3 + ["reduction"]

    @fuse
    def gram(x, out):
        return ops.generic([x, x], out, maps, kinds, lambda x, y, acc: acc + x * y)

    x = np.arange(2 * 30 * 4).reshape(2, 30, 4)  # the sums are past float16's range
    result = gram(cupy.asarray(x.astype(given)), cupy.ones((2, 4, 4), wanted))
    np.testing.assert_array_equal(result.get(), (x.swapaxes(1, 2) @ x + 1).astype(wanted))


def captured(cupy, function, *arguments):
    """A graph of one warm call, and the call's result."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        function(*arguments)
        stream.synchronize()
        stream.begin_capture()
        try:
            result = function(*arguments)
        finally:
            graph = stream.end_capture()
    return graph, result, stream


def test_a_captured_cupy_call_keeps_its_temporaries_for_as_long_as_its_graph(cupy):
    pool, x = cupy.get_default_memory_pool(), cupy.ones(2**20, "f4")
    cupy.cuda.Device().synchronize()
    before, two_steps = pool.used_bytes(), fuse(lambda x: ops.segment_set(x + 1) * 2)
    graph, result, stream = captured(cupy, two_steps, x)
    with stream:
        others = [cupy.full(2**20, 7, "f4") for _ in range(4)]
        graph.launch(stream)
        assert [(each.min(), each.max()) for each in (result, *others)] == [(4, 4), *[(7, 7)] * 4]
    del graph, result, others
    wait_for(lambda: two_steps(x[:8]).nbytes and pool.used_bytes() < before + 2**20)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x @ x, "cuBLAS"),
        (lambda x: ops.rand_like(x), "random seed"),
        (lambda x: ops.argsort(x.reshape(-1), 0), "sort"),
    ],
)
def test_what_cupy_cannot_capture_is_refused_with_the_reason(cupy, function, cause):
    with pytest.raises(FusionError, match=f"cannot be captured in a CUDA graph: .*{cause}"):
        captured(cupy, fuse(function), cupy.ones((128, 128), "f4"))


def test_cupy_captures_scans_and_scatters(cupy):
    x, index = cupy.ones((8, 8), "f4"), cupy.zeros((8, 2), "i8")
    cupy.cuda.Device().synchronize()
    program = fuse(lambda x, i: ops.scatter(ops.cummax(ops.cumsum(x, 1), 1), i, 9.0, 1))
    graph, result, stream = captured(cupy, program, x, index)
    with stream:
        x += 1
        graph.launch(stream)
        assert result.tolist() == [[9, 4, 6, 8, 10, 12, 14, 16]] * 8


def test_a_random_op_on_cupy_arrays_does_not_wait_for_the_gpu(cupy):
    noise, x = fuse(lambda x: ops.rand_like(x)), cupy.ones(64, "f4")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        first = noise(x)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(1_000_000_000)
        second = noise(x)
        assert not stream.done
        assert (first != second).any()


def test_nvidias_override_turns_tf32_off(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, fused = randn(1024, 1024, device="cuda"), fuse(lambda x: ops.relu(x @ x.T))
    assert len(fused.explain(x).segments) == 1
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert [each.scheduler for each in fused.explain(x).segments] == ["expr_eval", "pointwise"]
