"""The records of a model's ops. An importer makes them from the calls that it meets.

A record holds all of a call but its operands. So two operations with the same record and the same
operands compute the same values.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from compiler.ir.ops.record import Extern, OpDef
from compiler.nested import Nested, Verbatim, leaves, map_leaves

if TYPE_CHECKING:
    from compiler.ir.array_spec import ArraySpec
    from compiler.ir.graph import Operation
    from compiler.ir.operand import Operand


class Family(enum.Enum):
    """What sort of work an op is, which decides how a model is partitioned around it."""

    VIEW = enum.auto()  # of its first operand
    SOURCE = enum.auto()  # made from numbers alone, so each kernel that needs it makes it again
    POINTWISE = enum.auto()
    MOVEMENT = enum.auto()
    RANDOM = enum.auto()  # its last operand is its seed
    REDUCTION = enum.auto()  # or a scan, a sort, a scatter or a pool, which also fold many elements
    NORMALIZATION = enum.auto()
    MATMUL = enum.auto()
    FUSION = enum.auto()  # matmuls and the work between them, which must be a region by itself
    UPDATE = enum.auto()  # of its first operand, which is an input, in place
    STORE = enum.auto()  # a scatter into its first operand, which later ops may read as its result
    EXTERN = enum.auto()

    @property
    def is_pure(self) -> bool:
        """Whether the family's ops are known to do nothing but compute from their operands."""
        return self not in (Family.RANDOM, Family.UPDATE, Family.STORE, Family.EXTERN)


SHARING = (Family.VIEW, Family.UPDATE, Family.STORE)  # whose results have no memory of their own


@dataclass(frozen=True)
class Hole:
    """The place of an operand among a call's arguments."""


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with a `Hole` for each operand."""

    args: tuple[Nested, ...]
    kwargs: Mapping[str, Nested]

    @staticmethod
    def around(
        kind: Any, args: tuple[Nested, ...], kwargs: Mapping[str, Nested]
    ) -> tuple[Arguments, list[Any]]:
        """Takes the operands, which are the instances of `kind`, out of some arguments."""
        given = (args, dict(kwargs))
        return Arguments(*map_leaves(given, kind, lambda _: Hole())), leaves(given, kind)

    def filled(self, operands: Iterable[object]) -> tuple[tuple[Nested, ...], dict[str, Nested]]:
        """The positional and keyword arguments, with these operands in the holes."""
        remaining = iter(operands)
        args, kwargs = map_leaves((self.args, self.kwargs), Hole, lambda _: next(remaining))
        return args, kwargs

    def spelled(self, operands: Iterable[str]) -> list[str]:
        """Each argument as Python, with these texts in the holes."""
        args, kwargs = self.filled(map(Verbatim, operands))
        return [*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())]


@dataclass(frozen=True, eq=False, kw_only=True)
class Composite(OpDef, ABC):
    """An op that stands for several of ours, such as a LayerNorm's backward pass.

    It stays whole while a model is partitioned, and is then expanded once for all equal layers.
    """

    family: Family
    arguments: Arguments
    primitive: str | None = None  # the one op of ours that it is, for the few that passes look for
    has_two_steps: bool = False  # whether `expand` can put its sums in a segment of their own

    @abstractmethod
    def expand(
        self, op: Operation, operands: Sequence[Operand], in_two_steps: bool
    ) -> Sequence[Operand | None]:
        """Adds our ops for `op`, on these operands, and returns a result for each of its own."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryCall(Extern, ABC):
    """An extern op that is any function of the array library, with what is known of its effects."""

    function: Callable[..., Any]
    arguments: Arguments
    returns_sequence: bool = False
    is_pure: bool = False  # whether it may be dropped if nothing reads its results
    writes: tuple[int, ...] = ()  # the positions of the operands that it changes in place
    aliases: int | None = None  # the position of an operand whose memory its results share
    is_fresh: bool = False  # whether its results surely have memory that nothing else has
    may_keep_operands: bool = False  # whether it may read them again after it has returned
    # If it is a convolution or a gradient of one. Such a call takes its images with their channels
    # first or last, and gives its results so too.
    groups: int | None = None
    why_not_captured: str | None = None  # why a CUDA graph must not hold it

    @abstractmethod
    def conformer(self, promised: ArraySpec) -> Callable[..., Any]:
        """A function from a result, and its promised shape and strides, to one that has those.

        Our kernels are built for the promised layout, which the real call need not give.
        """
