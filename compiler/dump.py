"""Prints the IR after each pass of the pipeline, if `FUSETUNE_DUMP_IR` is set."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar

from compiler.heuristics.choose import Choice
from compiler.heuristics.space import format_params
from compiler.ir.graph import Fusion
from compiler.ir.model import Model
from compiler.ir.printer import format_fusion, value_names
from compiler.launch.printer import format_program
from compiler.launch.program import Program
from compiler.passes.materialize import Materialization
from compiler.passes.model.partition import Partition
from compiler.passes.model.region import Region
from compiler.passes.segments import Segment

SETTING = "FUSETUNE_DUMP_IR"
_IR: TypeAlias = (
    Model | Partition | Fusion | Materialization | Program | Sequence[Segment] | Sequence[Choice]
)
IR = TypeVar("IR", bound=_IR)


class Dump(Protocol):
    def __call__(self, name: str, ir: IR, /) -> IR:
        """Is shown the IR after a pass, as `dump` is, and returns it."""


def is_on() -> bool:
    return os.environ.get(SETTING, "0") not in ("", "0")


def dump(name: str, ir: IR) -> IR:
    """Prints the IR that the pass `name` gave, if dumps are on, and returns it unchanged."""
    if is_on():
        print(f"=== after {name} ===\n{_format(ir)}\n", file=sys.stderr)
    return ir


def _format(ir: _IR | Segment | Choice) -> str:
    match ir:
        case Fusion() | Model():
            return format_fusion(ir)
        case Partition():
            return _format_partition(ir)
        case Materialization():
            names = value_names(ir.fusion)
            stored = ", ".join(names[each] for each in ir.tensors)
            return f"{format_fusion(ir.fusion)}\nmaterialized: {stored}"
        case Program():
            return format_program(ir)
        case Segment():
            return format_fusion(ir.fusion)
        case Choice():
            heading = f"{ir.scheduler} ({ir.origin}): {format_params(ir.params)}"
            kernels = (format_fusion(kernel.fusion) for kernel in ir.program.kernels)
            return "\n".join([heading, *kernels])
    parts: Sequence[Segment | Choice] = ir
    return "\n\n".join(f"segment {n}:\n{_format(each)}" for n, each in enumerate(parts))


def _format_partition(partition: Partition) -> str:
    """A line for each part, such as `T5 = region[aten.linear, aten.gelu](T0, T1)`."""
    names, lines = value_names(partition.model), []
    for part in partition.parts:
        callee = (
            f"region[{', '.join(op.name for op in part.operations)}]"
            if isinstance(part, Region)
            else f"extern {part.name}"
        )
        inputs, outputs = (", ".join(names[v] for v in vs) for vs in (part.inputs, part.outputs))
        lines.append(f"{outputs or '_'} = {callee}({inputs})")
    return "\n".join(lines)
