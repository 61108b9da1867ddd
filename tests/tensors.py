"""Test inputs, and the device that tests can plan for without having it."""

from types import SimpleNamespace

import torch

from compiler import pipeline
from compiler.frontend.fuse import trace
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import H100, Problem
from compiler.ir.tf32 import Tf32
from compiler.pipeline import prepare
from compiler.runtime.arguments import describe_call, device_of
from compiler.runtime.build.recipes import cubin_recipe


def randn(*shape, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(device)


def laid_out(shape, order, padding=0, offset=0, step=1, dtype=torch.float32, device="cpu"):
    """Small whole numbers, with axes in `order` (outermost first) and gaps between the rows."""
    strides, stride = [0] * len(shape), step
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * max(shape[axis], 1) + padding
    generator = torch.Generator().manual_seed(stride + offset)
    memory = torch.randint(-9, 10, (stride + offset,), generator=generator)
    memory = memory + 1j * memory.flip(0) if dtype.is_complex else memory
    return memory.to(dtype).to(device).as_strided(shape, strides, offset)


def segments_of(fusion, described, target=H100, allows_tf32=Tf32.NOWHERE):
    rules = SchedulerRules(target)
    return pipeline.segments_of(prepare(fusion, described, allows_tf32), rules)


def problems_for(function, described, target=H100):
    segments = segments_of(trace(function, described).fusion, described, target)
    return [Problem(each.fusion, target) for each in segments]


def cubin_of(source):
    """Builds the text that `explain` shows for a segment."""
    return cubin_recipe(SimpleNamespace(source=source, name="whole"), "sm_90a").build()


def problem_for(function, *arguments, target=H100):
    (only,) = problems_for(function, describe_call(arguments).arguments, target)
    return only


def target_of(device):
    return device_of(describe_call([torch.empty(1, device=device)]).library).target
