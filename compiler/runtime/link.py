"""Builds a plan's kernels, and strings them into one straight-line Python function.

    def run(v0, v1):
        stream = current_stream()
        v2 = allocate3()
        launch4(stream, address(v0), address(v1), address(v2))
        totals.launches += 1
        return finish5([v2])

A loop over steps would cost a warm call more than its launch does. The text holds only our own
numbered names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from compiler.codegen.kernel import Kernel
from compiler.heuristics.scheduler import Implementation, LibraryCall
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.operations import PRODUCTS
from compiler.matmul_cutlass.gemm import Gemm
from compiler.passes.concretize import ArraySpec
from compiler.passes.segment import Segment
from compiler.runtime.counters import TOTALS
from compiler.runtime.libraries import Allocator, Array, Library
from compiler.runtime.library_call import library_call
from compiler.runtime.pipeline import Plan
from compiler.runtime.scalars import ScalarProgram

Finish = Callable[[list[Array]], Array]  # arranges the outputs as the caller expects them


def link(
    plan: Plan, library: Library, finish: Finish, allocator: Allocator | None = None
) -> Callable[..., Array]:
    linker = _Linker(plan, library, allocator or library.allocator)
    linker.scalars()
    last_reader = {value: step for step, _ in plan.steps for value in step.inputs}
    for segment, choice in plan.steps:
        linker.step(segment, choice.implementation)
        linker.free(
            value
            for value in segment.inputs
            if last_reader[value] is segment and value not in plan.fusion.outputs
        )
    return linker.function(finish)


class _Linker:
    def __init__(self, plan: Plan, library: Library, allocator: Allocator) -> None:
        self.plan, self.library, self.allocator = plan, library, allocator
        self.names = {value: f"v{place}" for place, value in enumerate(plan.fusion.inputs)}
        self.lines = ["stream = current_stream()"]
        self.launches = 0
        self.scope: dict[str, object] = {
            "__name__": __name__,  # so that an error looks past this frame for the user's line
            "address": library.address_reader(),
            "current_stream": library.stream_reader(),
            "totals": TOTALS,
        }

    def spell(self, values: Iterable[Value]) -> str:
        return ", ".join(self.names.setdefault(v, f"v{len(self.names)}") for v in values)

    def bind(self, role: str, function: object) -> str:
        name = f"{role}{len(self.scope)}"
        self.scope[name] = function
        return name

    def scalars(self) -> None:
        read = dict.fromkeys(value for segment, _ in self.plan.steps for value in segment.inputs)
        results = [value for value in read if isinstance(value, Scalar)]
        if results:
            program = ScalarProgram(results)
            call = f"{self.bind('scalars', program.run)}({self.spell(program.inputs)})"
            self.lines.append(f"{self.spell(results)}, = {call}")

    def step(self, segment: Segment, implementation: Implementation) -> None:
        if isinstance(implementation, LibraryCall):
            call = self.bind("library", library_call(segment.fusion, self.library, self.allocator))
            self.lines.append(
                f"{self.spell(segment.outputs)} = {call}({self.spell(segment.inputs)})"
            )
            self.launches += segment.fusion.operations()[-1].name in PRODUCTS
            return
        for output in segment.outputs:
            allocate = self.bind("allocate", self.allocator(ArraySpec.of(output)))
            self.lines.append(f"{self.spell([output])} = {allocate}()")
        if isinstance(implementation, Kernel | Gemm):
            arguments = [
                f"address({self.names[value]})" if isinstance(value, Tensor) else self.names[value]
                for value in (*segment.inputs, *segment.outputs)
            ]
            launch = self.bind("launch", self.plan.device.load(implementation))
            self.lines.append(f"{launch}(stream, {', '.join(arguments)})")
            self.launches += 1

    def free(self, values: Iterable[Value]) -> None:
        temporaries = [value for value in values if isinstance(value, Tensor) and value.definition]
        if temporaries:
            self.lines.append(f"del {self.spell(temporaries)}")

    def function(self, finish: Finish) -> Callable[..., Array]:
        fusion = self.plan.fusion
        lines = [
            f"def run({self.spell(fusion.inputs)}):",
            *self.lines,
            f"totals.launches += {self.launches}",
            f"return {self.bind('finish', finish)}([{self.spell(fusion.outputs)}])",
        ]
        exec(compile("\n    ".join(lines), "<fusetune plan>", "exec"), self.scope)
        run = self.scope["run"]
        assert callable(run)
        return run
