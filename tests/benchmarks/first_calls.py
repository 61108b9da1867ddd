"""Times a first call, and the least that one can cost. A new process imports this too."""

import os
import random
import statistics
import time
from types import SimpleNamespace

import torch

from autotune.measure.data import random_array
from autotune.workloads import llama_layer
from compiler import counters, fuse, ops
from compiler.runtime.arrays import PyTorch
from compiler.runtime.build.recipes import cubin_recipe, library_recipe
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


def layer_arguments(name):
    return [random_array(each, PyTorch(0)) for each in llama_layer.LAYERS[name].arguments()]


def first_layer_in_this_process(name, home):
    """From its first defining call to its results. It also loads the compiler and cuBLAS."""
    os.environ["FUSETUNE_HOME"], arguments = str(home), layer_arguments(name)

    def first():
        llama_layer.define(llama_layer.LAYERS[name]).execute(arguments)
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return microseconds(first), empty_build("cuda")
