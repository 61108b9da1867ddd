"""Device time of every built-in workload, with the shipped defaults and nothing that is tuned."""

import pytest
import torch

from autotune.measure.data import Draw, follow_tf32
from autotune.workloads.suites import suites
from compiler import fuse
from compiler.runtime.arrays import PyTorch
from compiler.runtime.checking import Checker

WORKLOADS = {workload.name: workload for suite in suites().values() for workload in suite}
NAMES = [
    pytest.param(
        workload.name,
        marks=[pytest.mark.benchmark(group=suite), *[pytest.mark.gpu] * (suite != "demo")],
    )
    for suite, workloads in suites().items()
    for workload in workloads
]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def by_pytorch(workload, arguments):
    """In float32, so that only our own rounding is left. 8-bit floats are exact as they are.

    Images are row-major, since PyTorch 2.11 on a GPU gives a padded average pool a wrong gradient
    if its channels are last.
    """
    wide = [
        e.float() if getattr(e, "dtype", None) in (torch.half, torch.bfloat16) else e
        for e in arguments
    ]
    wide = [e.contiguous() if torch.is_tensor(e) and e.ndim == 4 else e for e in wide]
    return listed(workload.peer(*wide))


@pytest.mark.parametrize("name", NAMES)
def test_device_time(fusion_benchmark, name, device):
    workload = WORKLOADS[name]
    fusion, fused = workload.concretized(), fuse(workload.function).with_params(workload.params)
    library = PyTorch(0 if device == "cuda" else None)
    follow_tf32(fusion, library)
    for positive in (False, True):  # a root of signed values is half NaN
        arguments = Draw(fusion, workload.arguments, 0, positive).on(library)
        # PyTorch draws other random numbers, so a dropout is checked at a rate of 0.
        checked = [0.0 if fusion.seed and isinstance(each, float) else each for each in arguments]
        expected = by_pytorch(workload, checked)
        if all(each.isfinite().all() for each in expected):
            break
    results = fusion_benchmark(fused, *arguments)
    results = listed(fused(*checked) if fusion.seed else results)
    expected = [e.to(result.dtype) for e, result in zip(expected, results, strict=True)]

    def inputs():
        drawn = Draw(fusion, workload.arguments, 0, positive).for_the_evaluator()
        return [0.0 if fusion.seed and isinstance(each, float) else each for each in drawn]

    assert Checker(fusion, expected, library, inputs).why_wrong(results) is None
