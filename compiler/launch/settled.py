"""Finds the kernels that may load their weights before they wait for the kernel before them.

Under dependent launch, earlier kernels may still run when one starts. An array is settled if none
of those can be writing it: the program never does, and all that came before the program has ended.
That is known once one of its own kernels has waited, and has only then let the next one start.
"""

from __future__ import annotations

from dataclasses import replace

from compiler.codegen.kernel import Kernel
from compiler.launch.program import Extern, Launch, Program, Step, View


def with_early_loads(program: Program) -> Program:
    """The program with each kernel told if its `early_inputs` are settled."""
    unchanged = {each for n, each in enumerate(program.inputs) if n not in program.updated}
    unchanged.update(program.constants)
    steps, has_waited = list[Step](), False
    for step in program.steps:
        match step:
            case View(result, base) | Extern(is_view=True, results=(result,), args=(base, *_)):
                unchanged.update([result] if base in unchanged else [])
            case Extern(is_on_host=False):  # a library's kernel may write more than it says
                has_waited = False
            case Launch(Kernel() as kernel, inputs):
                early = [inputs[place] for place in kernel.early_inputs]
                if early and has_waited and unchanged.issuperset(early):
                    step = replace(step, kernel=kernel.loading_early)
                has_waited |= not kernel.launches_dependents_first
        steps.append(step)
    return replace(program, steps=tuple(steps))
