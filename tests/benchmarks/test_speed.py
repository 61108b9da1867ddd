"""Device time of the built-in workloads, and the cost of a first and of a warm call.

Run `pytest tests/benchmarks`. They use the shipped defaults, and not what the user has tuned.
"""

import itertools
import random
import subprocess
import sys

import pytest
import torch

from autotune.bench import checked_inputs
from autotune.measure import timing
from autotune.placement import place
from autotune.workloads.suites import suites
from autotune.workloads.workload import least_bytes
from compiler import FusionDefinition, counters, fuse, ops
from compiler.runtime.libraries import PyTorch
from tests.matmul_cutlass.running import PINGPONG, dense
from tests.tensors import randn


class Clock:
    """Stands in for pytest-benchmark's timer, and moves only by what a measurement reports."""

    seconds = 0.0

    @staticmethod
    def read():
        return Clock.seconds

    @staticmethod
    def record(benchmark, sample_microseconds, rounds):
        def advance():
            Clock.seconds += sample_microseconds() * 1e-6

        benchmark.pedantic(advance, rounds=rounds, iterations=1)


WORKLOADS = [
    pytest.param(workload, id=workload.name, marks=[] if name == "demo" else pytest.mark.gpu)
    for name, suite in suites().items()
    for workload in suite
]


@pytest.mark.benchmark(group="device time", timer=Clock.read)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_device_time(benchmark, workload):
    target, fusion = place(workload, None).device.target, workload.concretized()
    library, fused = PyTorch(0 if target.arch else None), fuse(workload.function)
    inputs = checked_inputs(workload, library, seed=0)
    rotation = inputs.rotation(library, least_bytes(fusion), target.cache_bytes)
    benchmark.extra_info.update(device=target.name, bytes=least_bytes(fusion))
    Clock.record(benchmark, timing.device_timer(library, fused, rotation), rounds=15)


@pytest.mark.gpu
@pytest.mark.benchmark(group="host time of a warm call", timer=Clock.read)
@pytest.mark.parametrize("caller", ["fuse", "FusionDefinition", "eager"])
def test_warm_call(benchmark, caller):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1, -1]), fd.define_tensor([-1])))
    add = {
        "fuse": fuse(lambda x, bias: x + bias),
        "FusionDefinition": lambda x, bias: fd.execute([x, bias])[0],
        "eager": torch.add,
    }[caller]
    x, bias = randn(64, 256, device="cuda"), randn(256, device="cuda")
    torch.testing.assert_close(add(x, bias), x + bias)
    Clock.record(benchmark, lambda: timing.host_microseconds(PyTorch(0), add, (x, bias)), rounds=15)


@pytest.mark.benchmark(group="first call")
def test_first_call_of_a_new_fusion(benchmark, device, empty_home):
    x, bias = (randn(*shape, dtype=torch.bfloat16, device=device) for shape in [(64, 256), (256,)])
    scales = itertools.count(2)

    def first_call():
        scale, before = next(scales), counters().compiles
        fuse(lambda x, bias: ops.gelu(x + bias) * scale)(x, bias).cpu()
        return counters().compiles - before

    assert benchmark.pedantic(first_call, rounds=9) == 1


@pytest.mark.gpu
@pytest.mark.benchmark(group="first call")
def test_first_call_of_a_new_epilogue(benchmark):
    """On the largest tile, whose mainloop is built."""
    x, w, bias = (dense(*shape, device="cuda") for shape in [(512, 64), (384, 64), (384,)])

    def first_call():
        scale, before = random.random(), counters().compiles
        layer = fuse(lambda x, w, bias: ops.gelu(ops.linear(x, w, bias)) * scale)
        layer.with_params({0: PINGPONG})(x, w, bias).cpu()
        return counters().compiles - before

    first_call()
    assert benchmark.pedantic(first_call, rounds=5) == 1


FIRST_IN_A_PROCESS = """
import time, torch
from compiler import counters, fuse, ops
x = torch.ones(64, 256, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
fuse(lambda x, bias: ops.gelu(x + bias) * {scale})(x, x[0])
torch.cuda.synchronize()
print((time.perf_counter() - start) * 1e6, counters().compiles)
"""


@pytest.mark.gpu
@pytest.mark.benchmark(group="first call", timer=Clock.read)
def test_first_call_in_a_new_process(benchmark, empty_home):
    """This one also loads NVRTC."""

    def sample():
        program = FIRST_IN_A_PROCESS.format(scale=random.random())
        microseconds, compiles = subprocess.check_output([sys.executable, "-c", program]).split()
        assert int(compiles) == 1
        return float(microseconds)

    Clock.record(benchmark, sample, rounds=3)


LINKS = {
    "pointwise": lambda x: ops.tanh(x) * 2 + 1 - x,
    "movement": lambda x: ops.pad(x.T[1:], [0, 0, 0, 1]) + 1,
    "reductions": lambda x: x - ops.sum(x, 1, True) * 2,
}


@pytest.mark.benchmark(group="planning a chain")
@pytest.mark.parametrize("length", [500, 5000])
@pytest.mark.parametrize("kind", LINKS)
def test_planning_time(benchmark, kind, length):
    """From the trace to the source, with no build. Each link has four ops."""
    if benchmark.disabled and length > 500:
        pytest.skip("only its time differs from the shorter chain's")

    def chain(x):
        for _ in range(length // 4):
            x = LINKS[kind](x)
        return x

    x = randn(64, 64)
    explanation = benchmark.pedantic(lambda: fuse(chain).explain(x), rounds=3)
    assert sum(len(segment.ops) for segment in explanation.segments) >= length
