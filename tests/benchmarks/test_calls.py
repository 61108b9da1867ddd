"""The CPU's time for a warm call, for a first call, and for planning a long chain."""

import copy
import multiprocessing
import os
import random
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from autotune.measure import timing
from autotune.regression.calls import BuiltCall, bind, work_of
from autotune.regression.saved import Clock
from autotune.regression.takes import Subject, Take
from autotune.workloads.llama_layer import LAYERS, define
from compiler import FusionDefinition, fuse, ops
from compiler.runtime.arrays import PyTorch
from fusetune.pytest_plugin import gate_of
from tests.benchmarks import first_calls
from tests.benchmarks.first_calls import empty_build, first_call, microseconds
from tests.matmul_cutlass.running import PINGPONG, dense
from tests.tensors import randn


@pytest.fixture
def track(request, benchmark):
    """`sample` gives the time of a call, and that of the reference, which is its limit too."""
    gate = gate_of(request.config)

    def run(fused, arguments, reference, sample, rounds=1, takes=5):
        def take():
            times, references = zip(*(sample() for _ in range(rounds)), strict=True)
            return Take(times, references, statistics.median(references))

        if not gate.is_timing():
            return benchmark(sample)
        executor, flat = bind(fused, arguments, {})
        work = work_of(*executor.planned(flat)[:2])
        return gate.track(benchmark, Subject(work, Clock.call, reference, reference, take, takes))

    return run


@pytest.mark.benchmark(group="host time of a warm call")
@pytest.mark.parametrize("caller", ["fuse", "FusionDefinition"])
def test_warm_call(track, caller, device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1, -1]), fd.define_tensor([-1])))
    fused = fuse(lambda x, bias: x + bias) if caller == "fuse" else fd
    add = fused if caller == "fuse" else lambda x, bias: fd.execute([x, bias])[0]
    x, bias = arguments = randn(4, 64, device=device), randn(64, device=device)
    library = PyTorch(0 if device == "cuda" else None)

    def sample():
        return [timing.host_microseconds(library, each, arguments) for each in (add, torch.add)]

    torch.testing.assert_close(add(x, bias), x + bias)
    track(fused, arguments, f"an add by PyTorch {torch.__version__}", sample, rounds=3)


EMPTY_BUILD = "a build of an empty kernel"


def in_a_new_process(function, *arguments):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([first_calls.__name__])
    with ProcessPoolExecutor(1, processes) as process:
        return process.submit(function, *arguments).result()


@pytest.mark.benchmark(group="first call")
def test_first_call_of_a_new_fusion(track, device, empty_home):
    arguments = first_calls.small_arguments(device)

    def sample():
        return first_call(first_calls.new_fusion(), arguments), empty_build(device)

    sample()  # which may load the compiler
    track(first_calls.new_fusion(), arguments, EMPTY_BUILD, sample)


@pytest.mark.gpu
@pytest.mark.benchmark(group="first call")
def test_first_call_in_a_new_process(track, device, empty_home):
    def sample():
        return in_a_new_process(first_calls.first_in_this_process, device)

    arguments = first_calls.small_arguments(device)
    track(first_calls.new_fusion(), arguments, EMPTY_BUILD, sample, takes=3)


@pytest.mark.gpu
@pytest.mark.benchmark(group="first call")
def test_first_call_of_a_new_epilogue(track, device):
    """On the largest tile, whose mainloop is built."""
    arguments = [dense(*shape, device=device) for shape in [(512, 64), (384, 64), (384,)]]

    def new_layer():
        scale = random.random()
        layer = fuse(lambda x, w, bias: ops.gelu(ops.linear(x, w, bias)) * scale)
        return layer.with_params({0: PINGPONG})

    def sample():
        return first_call(new_layer(), arguments), empty_build(device)

    BuiltCall.of(*bind(new_layer(), arguments, {}))
    track(new_layer(), arguments, EMPTY_BUILD, sample, takes=3)


@pytest.mark.gpu
@pytest.mark.benchmark(group="first call")
@pytest.mark.parametrize("name", LAYERS)
def test_first_call_of_a_long_definition(track, name, tmp_path_factory):
    def sample():
        home = tmp_path_factory.mktemp("home")
        return in_a_new_process(first_calls.first_layer_in_this_process, name, home)

    track(define(LAYERS[name]), first_calls.layer_arguments(name), EMPTY_BUILD, sample, takes=3)


LINKS = {
    "pointwise": lambda x: ops.tanh(x) * 2 + 1 - x,
    "movement": lambda x: ops.pad(x.T[1:], [0, 0, 0, 1]) + 1,
    "reductions": lambda x: x - ops.sum(x, 1, True) * 2,
}
LENGTHS = [int(each) for each in os.environ.get("FUSETUNE_TEST_CHAINS", "100").split()]
NESTED = [[{"a": [n, n + 0.5]} for n in range(100)] for _ in range(30)]


def copy_nested():
    return copy.deepcopy(NESTED)


@pytest.mark.benchmark(group="planning a chain")
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", LINKS)
def test_planning_time(track, kind, length, device):
    """From the trace to the source, with no build. Each link has four ops."""

    def chain(x):
        for _ in range(length // 4):
            x = LINKS[kind](x)
        return x

    def plan():
        assert sum(len(segment.ops) for segment in fuse(chain).explain(x).segments) >= length

    def sample():
        return microseconds(plan), min(timeit.repeat(copy_nested, number=1, repeat=3)) * 1e6

    x = randn(64, 64, device=device)
    reference = f"a deep copy by Python {sys.version_info.major}.{sys.version_info.minor}"
    track(fuse(chain), [x], reference, sample, takes=3)
