"""A program at one set of sizes, and the problems that it breaks into."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.errors import UsageError
from compiler.frontend.fuse import trace
from compiler.frontend.fuse.pickling import PickledOriginal
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Fusion, Scalar, Tensor, Value
from compiler.ir.tf32 import Tf32
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.passes.bundles import find_waves
from compiler.pipeline import Plan, plan, prepare, segments_of
from compiler.runtime.arrays import Array, Library
from compiler.runtime.build.background import is_cached
from compiler.runtime.device import Device

MAX_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Workload:
    """A fusion with the arguments of one call, and the same program for its peers."""

    name: str
    fusion: Fusion
    arguments: tuple[object, ...]  # with an ArraySpec for each array
    function: Callable[..., object] | None = None  # what was traced, if it is ours
    peer: Callable[..., Array] | None = None  # the same, as a PyTorch user would write it
    library: Library | None = None  # the arrays that a script ran it on
    liger: Callable[..., Array] | None = None  # the same, by Liger-Kernel
    cublaslt: Callable[..., Array] | None = None  # the same, as one call of cuBLASLt
    allows_tf32: Tf32 = Tf32.NOWHERE
    params: SegmentParams = field(default_factory=dict)  # set by hand, so tuning changes nothing
    uses: int = 0  # in each step of a compiled model, if it is part of one
    original: PickledOriginal | str | None = None  # a script's own function, or why that is missing

    @staticmethod
    def of(name: str, function: Callable[..., object], *arguments: object) -> Workload:
        """Traces a function into a workload.

        The peer of `f` is `torch_f` in the same module, or else `f` itself.
        """
        peer = getattr(sys.modules[function.__module__], f"torch_{function.__name__}", function)
        return Workload(name, trace(function, arguments).fusion, arguments, function, peer)

    @property
    def summary(self) -> str:
        arrays = [each for each in self.arguments if isinstance(each, ArraySpec)]
        named = [f"{array.dtype.value}{list(array.shape)}" for array in arrays]
        return ", ".join(named if len(named) <= 8 else [*named[:2], f"and {len(named) - 2} more"])

    def concretized(self) -> Fusion:
        """The fusion, prepared for these arguments. Raises if it is too large to measure."""
        fusion = prepare(self.fusion, self.arguments, self.allows_tf32)
        if (size := least_bytes(fusion)) > MAX_BYTES:
            raise UsageError(
                f"{self.name} reads and writes {size / 2**30:,.0f} GiB, and at most "
                f"{MAX_BYTES // 2**30} GiB can be measured"
            )
        return fusion

    def planned(self, device: Device, is_built: Callable[[Mainloop], bool] = is_cached) -> Plan:
        return plan(
            self.fusion, self.arguments, device.target, self.params, is_built, self.allows_tf32
        )

    def jobs(self, target: Target) -> list[Job]:
        """Segments the workload for a target, and returns a job for each segment."""
        fusion, rules = self.concretized(), SchedulerRules(target)
        numbers: dict[Value, Number] = {
            value: argument
            for value, argument in zip(fusion.inputs, self.arguments, strict=True)
            if isinstance(argument, Number)
        }

        if find_waves(fusion):  # its segments are those of copies, whose scalars have no source
            segments = plan(self.fusion, self.arguments, target, {}, is_cached).segments
            numbers |= {v: 1 for s in segments for v in s.inputs if isinstance(v, Scalar)}
        else:
            segments = segments_of(fusion, rules)

        def argument_for(value: Value, own: Value) -> object:
            if isinstance(own, Tensor):
                return ArraySpec.of(own)
            return evaluate_values([value], numbers)[0].item()

        return [
            Job(
                self.name,
                Problem(each.fusion, target),
                tuple(map(argument_for, each.inputs, each.fusion.inputs)),
            )
            for each in segments
        ]


@dataclass(frozen=True)
class Job:
    """One segment of a workload, with the arguments that it would be called with."""

    workload: str
    problem: Problem
    arguments: tuple[object, ...]


def least_bytes(fusion: Fusion) -> int:
    """The least memory traffic of a fusion, in bytes.

    Each input is read once, as far as it is needed, and each output is written once.
    """
    needed: Counter[Value] = Counter({output: output.size for output in fusion.outputs})
    for op in reversed(fusion.operations()):
        for operand in (value for value in op.read_inputs if isinstance(value, Tensor)):
            reads_all = op.is_opaque or op.is_collective or op.is_window
            # A slice takes only a part.
            wanted = operand.size if reads_all else needed[op.outputs[0]]
            needed[operand] = min(needed[operand] + wanted, operand.size)
    inputs = [value for value in fusion.inputs if isinstance(value, Tensor)]
    read = sum(min(each.distinct_bytes, needed[each] * each.dtype.itemsize) for each in inputs)
    return read + sum(output.distinct_bytes for output in {*fusion.outputs} - {*inputs})


def dense(*shape: int, dtype: DataType = DataType.BFloat16) -> ArraySpec:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return ArraySpec(dtype, shape, tuple(strides))
