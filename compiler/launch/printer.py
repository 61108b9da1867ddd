"""A launch program as text, with a line for each step."""

from __future__ import annotations

from compiler.codegen.kernel import Kernel
from compiler.ir.graph import Operation
from compiler.ir.ops.imported import LibraryCall
from compiler.launch.cublas import CublasMatmul
from compiler.launch.program import (
    Allocate,
    Argument,
    Callee,
    Extern,
    Free,
    Launch,
    Launchable,
    Program,
    Routine,
    ScalarArithmetic,
    Slot,
    Step,
    View,
)
from compiler.nested import Verbatim, map_leaves


def format_program(program: Program) -> str:
    """For example: `v2 = allocate float32[8, 64]`, then `launch fused_add(v0, v1) -> v2`."""
    names: dict[Slot, Verbatim] = {}

    def name(slot: Slot) -> Verbatim:
        return names.setdefault(slot, Verbatim(f"v{len(names)}"))

    def listed(arguments: Argument) -> str:
        return ", ".join(map(repr, map_leaves(list(arguments), Slot, name)))

    def line(step: Step) -> str:
        match step:
            case Allocate(result, reused):
                where = f" in the memory of {name(reused)}" if reused else ""
                return f"{name(result)} = allocate {_array(result)}{where}"
            case View(result, base, offset):
                return f"{name(result)} = view {_array(result)} of {name(base)} at {offset!r}"
            case Launch(kernel, inputs, outputs):
                return f"launch {_kernel_name(kernel)}({listed(inputs)}) -> {listed(outputs)}"
            case Free(slots):
                return f"free {listed(slots)}"
            case Extern(callee, args, results, kwargs):
                arguments = [*args, kwargs] if kwargs else args
                call = f"extern {_callee_name(callee)}({listed(arguments)})"
                return f"{listed(results)} = {call}" if results else call

    heading = f"program({listed(program.inputs)}):"
    return "\n  ".join([heading, *map(line, program.steps), f"return {listed(program.outputs)}"])


def step_name(step: Step) -> str:
    """The name of the kernel or the call that a step runs."""
    assert isinstance(step, Launch | Extern)
    return _kernel_name(step.kernel) if isinstance(step, Launch) else _callee_name(step.callee)


def _array(slot: Slot) -> str:
    assert slot.spec is not None
    return f"{slot.spec.dtype.value}{list(slot.spec.shape)} strides={list(slot.spec.strides)}"


def _kernel_name(kernel: Launchable) -> str:
    return kernel.name if isinstance(kernel, Kernel) else kernel.mainloop.name


def _callee_name(callee: Callee) -> str:
    if isinstance(callee, Routine):
        return str(callee.value)
    if isinstance(callee, Operation | LibraryCall):
        return callee.name
    if isinstance(callee, CublasMatmul):
        return "cublaslt_matmul"
    if isinstance(callee, ScalarArithmetic):
        return "scalar_arithmetic"
    return getattr(callee, "__name__", None) or repr(callee).removeprefix("operator.")
