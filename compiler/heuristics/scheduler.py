"""What every scheduler provides. The tuner knows nothing else about them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from compiler.codegen.kernel import Kernel
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Params, Space
from compiler.ir.graph import Fusion
from compiler.matmul_cutlass.gemm import Gemm


@dataclass(frozen=True)
class LibraryCall:
    """The caller's array library evaluates the segment, op by op."""

    fusion: Fusion


@dataclass(frozen=True)
class NoWork:
    """The outputs are empty, so allocating them is all there is to do."""

    fusion: Fusion


Implementation: TypeAlias = Kernel | Gemm | LibraryCall | NoWork


class Scheduler(Protocol):
    """A module with these names."""

    NAME: str
    VERSION: int  # raise it when the same parameters no longer mean the same speed

    def why_declined(self, problem: Problem) -> str | None: ...

    def space(self, problem: Problem) -> Space: ...

    def default(self, problem: Problem) -> Params: ...

    def schedule(self, problem: Problem, params: Params) -> Implementation: ...
