"""`fd.fusion`: a definition's graph, for people to look into."""

from __future__ import annotations

from compiler.errors import ProgramError
from compiler.frontend.nvfuser.handles import Val, handle_for
from compiler.frontend.nvfuser.interface import Interface
from compiler.frontend.nvfuser.script import Script
from compiler.heuristics.problem import HOST
from compiler.heuristics.scheduling import AS_SCHEDULED
from compiler.ir.printer import format_fusion
from compiler.pipeline import plan_whole
from compiler.runtime.explanation import explain

_EXAMPLE_SIZE = 64


class Graph:
    """nvFuser's `Fusion`: a view of a definition's inputs, outputs and values."""

    def __init__(self, script: Script, interface: Interface) -> None:
        self._script, self._interface = script, interface

    def __str__(self) -> str:
        return format_fusion(self._script.fusion)

    def inputs(self) -> list[Val]:
        return [handle_for(self._script, value) for value in self._script.fusion.inputs]

    def outputs(self) -> list[Val]:
        return [handle_for(self._script, value) for value in self._script.fusion.outputs]

    def vals(self) -> list[Val]:
        computed = (each for op in self._script.fusion.operations() for each in op.outputs)
        return [*self.inputs(), *(handle_for(self._script, value) for value in computed)]

    def print_math(self) -> str:
        return str(self)

    def print_kernel(self) -> str:
        """The source of the manual schedule's kernel, with 64 for each size that is left open."""
        fusion, declared = self._interface.fusion, self._interface.declarations
        arguments = [
            declared[each].example(_EXAMPLE_SIZE) if each in declared else _EXAMPLE_SIZE
            for each in fusion.inputs
        ]
        try:
            plan = plan_whole(fusion, arguments, HOST, AS_SCHEDULED, {})
        except ProgramError as error:
            return f"// no single kernel, so see fd.explain(inputs): {error.cause}\n{self}"
        return "".join(each.source or "" for each in explain(plan).segments) or "// no work\n"
