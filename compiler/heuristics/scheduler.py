"""What every scheduler provides. The tuner knows nothing else about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from compiler.codegen.kernel import Kernel
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Params, Space
from compiler.ir.graph import Fusion, Tensor, Value
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop


@dataclass(frozen=True)
class LibraryCall:
    """The caller's array library evaluates the segment, op by op."""

    fusion: Fusion


@dataclass(frozen=True)
class NoWork:
    """The outputs are empty, or a later link writes them, so they are only allocated."""

    fusion: Fusion


@dataclass(frozen=True)
class Link:
    """One launch of a chain, with the values of the chain's fusion that it reads and writes."""

    kernel: Implementation
    inputs: tuple[Value, ...]
    outputs: tuple[Tensor, ...]  # a view is written in the memory of the output that it views


@dataclass(frozen=True)
class Chain:
    """Launches that run in order, and pass on partial results in memory that lasts for one call."""

    fusion: Fusion
    links: tuple[Link, ...]

    @property
    def source(self) -> str:
        """Each is built alone."""
        sources = (part.source for part in built_parts(self))
        return "\n".join(f"namespace launch{n} {{\n{text}}}\n" for n, text in enumerate(sources))


Implementation: TypeAlias = Kernel | Chain | Gemm | LibraryCall | NoWork


def built_parts(implementation: Implementation) -> list[Kernel | Gemm]:
    """What a compiler must build before it can run."""
    if isinstance(implementation, Chain):
        return [part for link in implementation.links for part in built_parts(link.kernel)]
    return [implementation] if isinstance(implementation, Kernel | Gemm) else []


def calls_library(implementation: Implementation) -> bool:
    if isinstance(implementation, Chain):
        return any(calls_library(link.kernel) for link in implementation.links)
    return isinstance(implementation, LibraryCall)


def mainloops(implementation: Implementation) -> list[Mainloop]:
    """Those of its parts that are too slow to build for a call to wait."""
    return [part.mainloop for part in built_parts(implementation) if isinstance(part, Gemm)]


Features: TypeAlias = Mapping[str, int]
CandidateFeatures: TypeAlias = Mapping[str, float]
NEEDS_BUILD = "needs_mainloop"  # the trait of a candidate that an empty cache rules out


class Scheduler(Protocol):
    """A module with these names."""

    NAME: str
    VERSION: int  # raise it when the same parameters no longer mean the same speed

    def why_declined(self, problem: Problem) -> str | None: ...

    def space(self, problem: Problem) -> Space: ...

    def default(self, problem: Problem) -> Params: ...

    def schedule(self, problem: Problem, params: Params) -> Implementation: ...

    def features(self, problem: Problem) -> Features:
        """The counts, none negative, that the best parameters depend on."""

    def candidate_features(self, features: Features, params: Params) -> CandidateFeatures:
        """What the parameters come to on such a problem, such as the share of idle threads."""
