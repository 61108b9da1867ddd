"""The suites: their problems, and their programs at small sizes beside their peers."""

from dataclasses import replace

import pytest
import torch

from autotune.measure.data import Inputs
from autotune.workloads.suites import suites
from autotune.workloads.workload import dense
from compiler import fuse
from compiler.frontend.fuse import trace
from compiler.heuristics.registry import accepting
from compiler.ir.array_spec import ArraySpec
from compiler.passes.concretize import concretize
from compiler.runtime.arrays import PyTorch
from compiler.runtime.build.recipes import cubin_recipe
from tests.tensors import H100

WORKLOADS = [each for name in ("reduction", "normalization", "backward") for each in suites()[name]]
PROGRAMS = {(each.function, each.arguments[0].strides[-1]): each for each in WORKLOADS}.values()


def shrunk(argument):
    if not isinstance(argument, ArraySpec):
        return argument
    shape = [
        size if size in (1, 32) else 64 if size == 320 else 3 + size % 11 for size in argument.shape
    ]
    small = dense(*shape, dtype=argument.dtype)
    if argument.strides[-1] == 1:
        return small
    _, channels, height, width = shape
    return replace(small, strides=(height * width * channels, 1, width * channels, channels))


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("workload", PROGRAMS, ids=lambda workload: workload.name)
def test_a_program_computes_what_its_peer_does(workload, device):
    specs = [shrunk(each) for each in workload.arguments]
    fusion = concretize(trace(workload.function, specs).fusion, specs)
    arguments = Inputs(fusion, specs).on(PyTorch(0 if device == "cuda" else None))
    if fusion.seed:  # two generators never agree, unless nothing is dropped
        arguments[-1] = 0.0
    results = as_list(fuse(workload.function)(*arguments))
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    for result, expected in zip(results, as_list(workload.peer(*wide)), strict=True):
        typical = expected.double().abs().mean().item()
        torch.testing.assert_close(
            result.double(), expected.double(), rtol=0.02, atol=0.02 * typical
        )


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_workload_builds_for_an_h100_and_keeps_no_copy_of_its_input(workload):
    jobs = workload.jobs(H100)
    assert len(jobs) == (2 if workload.name == "unet_group_norm_silu_backward" else 1)
    for problem in (job.problem for job in jobs):
        scheduler = accepting(problem)[0]
        for kernel in scheduler.schedule(problem, scheduler.default(problem)).kernels:
            assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")
            threads = kernel.grid[0] * kernel.grid[1] * kernel.grid[2] * kernel.block[0]
            partials = [output for output in kernel.fusion.outputs if output.is_partial]
            assert all(partial.size <= 16 * threads for partial in partials)


def test_the_general_problems_are_spread_over_sizes_and_layouts():
    problems = suites()["matmul_general"]
    sizes = [(*each.arguments[0].shape, each.arguments[1].shape[1]) for each in problems]
    assert all(size % 8 == 0 and 8 <= size <= 200_000 for each in sizes for size in each)
    assert sum(k > 8 * max(m, n) for m, k, n in sizes) * 3 == len(problems)
    assert len({tuple(x.strides[1] == 1 for x in each.arguments) for each in problems}) == 4
