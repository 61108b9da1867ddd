"""A scheduled fusion as one CUDA kernel: its source, and how to launch it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from compiler.codegen.all_reduce import put_off_the_final_wait
from compiler.codegen.limits import MAX_ARGUMENTS
from compiler.codegen.lowering import lower
from compiler.codegen.nests import NestWriter
from compiler.codegen.prelude import prelude
from compiler.codegen.stages import COORDINATES
from compiler.codegen.writer import Writer
from compiler.errors import ScheduleError
from compiler.ir.domain import BLOCK, GRID
from compiler.ir.graph import Fusion, Scalar, Value
from compiler.ir.printer import fusion_label, value_names

_RESTRICTED = "* __restrict__"


@dataclass(frozen=True)
class Kernel:
    """Its arguments are the fusion's inputs, then its outputs, then `integers`."""

    fusion: Fusion
    name: str
    source: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    integers: tuple[int, ...]
    shared_bytes: int = 0  # of dynamic shared memory
    cluster: int = 1  # its blocks along y
    is_dependent_launch: bool = (
        False  # before the last launch has ended, which it then waits for itself
    )
    multiplier: str | None = None  # how it computes a matmul on tensor cores, in words
    overwrites: Mapping[int, int] = field(default_factory=dict)  # an input, by an output's place

    def overwriting(self, inputs: Mapping[int, int]) -> Kernel:
        """With some outputs in their inputs' memory, whose pointers are then not restricted."""
        fusion, source, names = self.fusion, self.source, value_names(self.fusion)
        for output, place in inputs.items():
            for value in (fusion.outputs[output], fusion.inputs[place]):
                source = re.sub(rf"{re.escape(_RESTRICTED)}(?= {names[value]}\b)", "*", source)
        return replace(self, source=source, overwrites=inputs)


@dataclass(frozen=True)
class Order:
    """How a kernel fits among the launches around it."""

    is_dependent_launch: bool = False
    launches_dependents: bool = False  # by a launch that may start as soon as there is room
    goes_backward: bool = False  # in its serial loops, to begin with what the last one left in L2


def declarations(
    fusion: Fusion, names: Mapping[Value, str], is_dependent_launch: bool
) -> list[str]:
    """The parameters for a fusion's inputs and outputs."""
    aliased = {tensor for pair in fusion.updates().items() for tensor in pair}

    def declare(value: Value, qualifier: str) -> str:
        if isinstance(value, Scalar):
            return f"{value.dtype.cuda} {names[value]}"
        # A compiler may move the loads of what it takes for constant ahead of any wait.
        pointer = "*" if value in aliased or is_dependent_launch else _RESTRICTED
        return f"{qualifier}{value.dtype.cuda}{pointer} {names[value]}"

    inputs = [declare(value, "const ") for value in fusion.inputs]
    return inputs + [declare(output, "") for output in fusion.outputs]


def signature(
    fusion: Fusion, names: Mapping[Value, str], writer: Writer, is_dependent_launch: bool
) -> tuple[str, tuple[int, ...]]:
    """All of a written kernel's parameters, and the values of those that are sizes."""
    integers = writer.parameters()
    parameters = [*declarations(fusion, names, is_dependent_launch), *integers]
    if len(parameters) > MAX_ARGUMENTS:
        raise ScheduleError(
            f"one kernel would take {len(parameters)} tensors, scalars and sizes, and at most "
            f"{MAX_ARGUMENTS} fit: divide the fusion"
        )
    return ",\n".join(f"    {each}" for each in parameters), tuple(integers.values())


def heading(name: str, threads: int, cluster: int, parameters: str) -> str:
    attributes = f"__launch_bounds__({threads})"
    if cluster > 1:
        attributes += f" __cluster_dims__(1, {cluster}, 1)"
    return f'extern "C" __global__ void {attributes} {name}(\n{parameters})'


def generate(fusion: Fusion, suffix: str = "", order: Order | None = None) -> Kernel:
    lowered, order = lower(fusion), order or Order()
    assert not (order.goes_backward and lowered.persistent_bytes), "shared memory is filled forward"
    writer, names = Writer(lowered.persistent_bytes, order.goes_backward), value_names(fusion)
    NestWriter(names, lowered, writer).write()
    put_off_the_final_wait(writer)
    body = "\n".join(writer.lines)

    parameters, sizes = signature(fusion, names, writer, order.is_dependent_launch)
    grid = tuple(lowered.dimensions[parallel] for parallel in GRID)
    block = tuple(lowered.dimensions[parallel] for parallel in BLOCK)
    name = f"fused_{fusion_label(fusion)}{suffix}"
    lines = [
        f"{heading(name, math.prod(block), lowered.cluster, parameters)} {{",
        *(
            f"  const index_t {coordinate} = {parallel.value};"
            for parallel, coordinate in COORDINATES.items()
            if re.search(rf"\b{coordinate}\b", body)
        ),
    ]
    if order.launches_dependents:
        lines.append("  ft::launch_dependents();")
    if order.is_dependent_launch:
        lines.append("  ft::wait_for_prior_launch();")
    text = "\n".join([*lines, body, "}\n"])
    source = f"using index_t = {writer.index_type};\n\n{prelude(text)}{text}"
    shared_bytes = int(writer.arena_bytes)
    return Kernel(
        fusion,
        name,
        source,
        grid,
        block,
        sizes,
        shared_bytes,
        lowered.cluster,
        order.is_dependent_launch,
    )
