"""A segment, the part of a fusion that one scheduler implements, and how one is cut out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from compiler.errors import ScheduleError
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, operations_for
from compiler.ir.layout import copy_of, make_dense
from compiler.ir.operations import viewed
from compiler.ir.replay import extract


@dataclass(frozen=True)
class Segment:
    """A part of a fusion that one scheduler implements, and its place in the whole graph."""

    fusion: Fusion  # a copy, which stands alone
    inputs: list[Value]  # the same values in the whole graph
    outputs: list[Tensor]
    fallback: str | None = None  # why its work is not part of another segment's
    prologues: tuple[Tensor, ...] = ()  # outputs that a matmul's kernel could compute for itself
    # For a matmul whose epilogue was moved away until its kernel is built: the segment with that
    # epilogue.
    once_built: Fusion | None = None

    @property
    def has_matmul(self) -> bool:
        return any(op.is_matmul for op in self.fusion.operations())


class FusionRules(Protocol):
    """What the passes that make segments need to know of the schedulers and of the device."""

    def fits(self, fusion: Fusion) -> bool:
        """Whether some scheduler accepts this fusion as one segment."""

    def microseconds(self, fusion: Fusion) -> float:
        """The estimated time of a fusion that fits in one segment."""

    def why_no_matmul_kernel(self, fusion: Fusion) -> str | None:
        """Why no kernel computes this matmul together with the work before and after it."""

    def why_no_attention_kernel(self, fusion: Fusion) -> str | None:
        """Why no kernel computes this lone attention op."""

    def is_tuned(self, fusion: Fusion) -> bool:
        """Whether the user has tuned parameters for this very segment."""

    def prologue_gain(self, fusion: Fusion) -> float:
        """The microseconds that a matmul saves by computing its operands, which may be negative."""


def cut_out(
    outputs: Sequence[Tensor], is_stored: Callable[[Tensor], bool], keep_schedule: bool = False
) -> Segment:
    """The segment that computes `outputs` from stored tensors and run-time scalars."""

    def is_input(value: Value) -> bool:
        return value.constant is None if isinstance(value, Scalar) else is_stored(value)

    read = (value for op in operations_for(outputs, is_input) for value in op.inputs)
    inputs = list(dict.fromkeys(value for value in read if is_input(value)))
    return Segment(extract(inputs, outputs, keep_schedule), inputs, list(outputs))


def single_segment(fusion: Fusion, keep_schedule: bool) -> list[Segment]:
    """The whole fusion as one segment, or as none if its outputs are inputs."""
    for operation in fusion.operations():
        if operation.generic:
            raise ScheduleError(f"only execute can schedule {operation.generic.name}")
        if operation.is_window:
            raise ScheduleError("only execute can schedule a window")
        is_unschedulable = operation.is_collective and not operation.is_reduction
        if keep_schedule and (operation.is_extern or is_unschedulable):
            raise ScheduleError(
                "a manual schedule cannot hold a scan, sort or scatter: use execute"
            )
        if keep_schedule and operation.is_matmul:
            raise ScheduleError(f"a manual schedule cannot hold a {operation.name}: use execute")
    copy_old_values(fusion)
    outputs = [output for output in dict.fromkeys(fusion.outputs) if output.definition]
    for output in (output for output in outputs if output.is_view):
        make_dense(output)
    if not outputs:
        return []
    return [cut_out(outputs, lambda value: value.definition is None, keep_schedule)]


def copy_old_values(fusion: Fusion) -> None:
    """Replaces each output that aliases an updated input with a copy of the old values."""
    targets = set(fusion.updates().values())
    copies = {output: copy_of(output) for output in fusion.outputs if viewed(output) in targets}
    fusion.outputs = [copies.get(output, output) for output in fusion.outputs]
