"""Times a first call, and the least that one can cost. A new process imports this too."""

import random
import statistics
import time
from types import SimpleNamespace

import torch

from compiler import counters, fuse, ops
from compiler.runtime.toolchains import cubin_recipe, library_recipe
from tests.tensors import randn, target_of


def microseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e6


def new_fusion():
    scale = random.SystemRandom().random()
    return fuse(lambda x, bias: ops.gelu(x + bias) * scale)


def small_arguments(device):
    return [randn(*shape, dtype=torch.bfloat16, device=device) for shape in [(64, 256), (256,)]]


def first_call(fused, arguments):
    before = counters().compiles
    took = microseconds(lambda: fused(*arguments).cpu())
    assert counters().compiles == before + 1
    return took


def empty_build(device):
    if device == "cpu":
        return microseconds(library_recipe("").build)
    kernel = SimpleNamespace(name="empty", source='extern "C" __global__ void empty() {}')
    build = cubin_recipe(kernel, target_of(device).arch).build
    return statistics.median(microseconds(build) for _ in range(3))


def first_in_this_process(device):
    """Which also loads the compiler."""
    return first_call(new_fusion(), small_arguments(device)), empty_build(device)
