"""The record that defines an op, with a subclass for each family of ops.

Everything that the compiler knows of an op is in its record, and passes ask the record rather than
keep lists of names. An `Operation` in a graph is one use of an op, and its `kind` is the record.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from numpy.typing import ArrayLike

from compiler.ir.dtypes import DataType, Number

if TYPE_CHECKING:
    from compiler.ir.access import Access, Read
    from compiler.ir.domain import Axes
    from compiler.ir.graph import Operation
    from compiler.ir.shapes import Request
    from compiler.ir.subgraph import Subgraph

OPS: dict[str, OpDef] = {}
Record = TypeVar("Record", bound="OpDef")


@dataclass(frozen=True, eq=False, kw_only=True)
class OpDef:
    """The definition of an op: its shape rule, its meaning, its indexing and its gradient."""

    name: str
    # Checks the operands, and gives a result's axes. It runs when the op is traced, on the sizes
    # that are known then, and again at concretization. None if the result is a scalar, or if an
    # importer gives the results.
    axes: Callable[[Request], Axes] | None = None
    # What the op means, in NumPy: from the operation and its operands to its result, or to a tuple
    # of its results. None for an op that passes replace or add, which the evaluator never meets.
    reference: Callable[..., ArrayLike] | None = None
    # For each axis of one operand, the result's axis that alone decides its index, if any does.
    # None if the operand's last axes are the result's last, as in broadcasting.
    axis_map: Callable[[Operation, int], list[int | None]] | None = None
    # The element of an operand that an element of the result reads, if `axis_map` is not enough.
    index: Callable[[Read], Access] | None = None
    # From the operation, and from `Term`s for its result's gradient, its result and its operands,
    # to the gradient of each operand in order, or of the first alone. One that is None or left out
    # is 0. passes/autodiff/reverse.py sums and expands each to its operand's shape, and says how
    # complex numbers are treated. Without a rule, a backward pass through the op is an error.
    gradient: Callable[..., Any] | None = None
    instructions: int = 0  # about how many instructions one element takes
    is_update: bool = False  # whether its result takes the memory of its second operand, an input

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles a registered record as its name, since it may hold lambdas."""
        is_registered = OPS.get(self.name) is self
        return (_named, (self.name,)) if is_registered else super().__reduce_ex__(protocol)


def register(record: Record) -> Record:
    """Makes an op known by its name."""
    OPS[record.name] = record
    return record


def _named(name: str) -> OpDef:
    return OPS[name]


class Typing(enum.Enum):
    """How an op's operand and result types follow from the types that it is given."""

    FLOATING = enum.auto()  # integers and bools become float32
    FLOAT_ONLY = enum.auto()  # integers and bools are refused
    PROMOTED = enum.auto()  # the operands' common type
    NUMERIC = enum.auto()  # promoted; bools are refused
    SAME = enum.auto()  # the result keeps its type, a narrow one too
    BITWISE = enum.auto()  # integers and bools
    INTEGER = enum.auto()  # integers alone
    PREDICATE = enum.auto()  # promoted, and gives bool
    LOGICAL = enum.auto()  # each operand becomes bool
    SELECT = enum.auto()  # a bool, then operands that are promoted and keep their type
    PARTS = enum.auto()  # between a complex number and its parts


class Rounding(enum.Enum):
    """The error that a pointwise op adds to a floating result."""

    NONE = enum.auto()  # no error, since it only selects or changes a sign
    WHOLE = enum.auto()  # no error, since the result is a whole number
    OF_RESULT = enum.auto()  # an error relative to the result
    OF_OPERANDS = enum.auto()  # also one relative to the operands, since such terms cancel


class RelativeError(enum.Enum):
    """What becomes of the relative errors of a pointwise op's operands."""

    MAY_GROW = enum.auto()
    KEPT = enum.auto()  # the result has that of one operand
    ADDED = enum.auto()  # as in a multiplication


@dataclass(frozen=True)
class Approximation:
    """A faster float32 form of an op, which passes/precision.py may choose."""

    cuda: str
    error: float  # the largest relative error


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(OpDef):
    """A cast or a `Pointwise` op: each result depends on one element of each operand."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Elementwise):
    """An arithmetic op. Its operands share one type, which is never a narrow float.

    `instructions`, `has_slow_path` and `rivals_memory` are only hints for speed. Leave them out
    until the op has been timed on a GPU.
    """

    typing: Typing
    cuda: str  # a C++ expression over {a}, {b} and {c}; codegen/headers defines each `ft::` name
    numpy: Callable[..., ArrayLike]
    cuda_integer: str | None = None  # the expression for integers and bools, where it differs
    cuda_complex: str | None = None  # None if it takes no complex numbers
    approximation: Approximation | None = None
    rounding: Rounding = Rounding.OF_RESULT
    relative_error: RelativeError = RelativeError.MAY_GROW
    autocasts: bool = False  # whether `torch.autocast` on CUDA gives it float32 operands
    divides: bool = False  # whether an integer second operand must not be zero
    has_slow_path: bool = False  # whether its code is long, though most elements skip much of it
    rivals_memory: bool = False  # whether on 16-bit data it takes about as long as the loads do

    @property
    def arity(self) -> int:
        return sum(f"{{{operand}}}" in self.cuda for operand in "abc")


class Viewing(enum.Enum):
    """Whether a movement's result can share its operand's memory."""

    NEVER = enum.auto()
    IF_STRIDES_ALLOW = enum.auto()
    ALWAYS = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Movement(OpDef):
    """An op that only moves data. Inside a kernel it is index arithmetic, and copies nothing."""

    viewing: Viewing = Viewing.NEVER


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Movement):
    """A movement that reads its first operand at the positions that its second one holds."""

    is_checked: bool = True  # if not, the compiler made the positions, and they are in range


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Movement):
    """An op that makes a tensor from scalars and the element's position alone."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(OpDef):
    """An op that folds its operand along `dims`, starting from an identity."""

    combine: str  # the pointwise op that folds in one more element
    identity: Callable[[DataType], Number]


@dataclass(frozen=True, eq=False, kw_only=True)
class RaggedReduction(Reduction):
    """A reduction in which each result folds a range of positions that other operands give."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(OpDef):
    """An op that folds its first operand's last axes, which are the few taps of a window.

    Unlike a reduction, it is computed wherever it is used: one thread goes through all the taps.
    """

    combine: str  # the pointwise op that folds in one more tap
    gives_tap: bool = False  # whether the result is the number of the tap that won, not its value


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(OpDef):
    """An op whose result at each position along one axis folds all the terms up to there."""

    combine: str  # the pointwise op that folds in one more term, or else "logaddexp"
    identity: Callable[[DataType], Number]
    accumulate: Callable[..., ArrayLike]  # in NumPy, from the terms and the axis


@dataclass(frozen=True, eq=False, kw_only=True)
class Selection(OpDef):
    """An op that sorts rows on the chip, and gives the first few of each in order."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(OpDef):
    """An indexed store: of its first operand, into its second, at the positions in the rest."""

    combine: str | None  # the pointwise op that joins a value to the old one; None replaces that


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabulation(OpDef):
    """A scatter of each row into a table of its own, which is small enough for shared memory."""

    reduction: Reduction  # which folds the values for one position


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Reduction):
    """A reduction that leaves a table for each row in shared memory, and gives its offset there.

    Only a scheduler makes one, of a `Selection` or a `Tabulation`.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouping(OpDef):
    """An op that sorts a scatter's positions, so that the values for each are adjacent."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OnlineField(OpDef):
    """A reduction to one field of a running state, which codegen/headers/reduce.cuh defines."""

    state: str  # the name of that C++ struct
    fields: Sequence[str]  # the names of all the state's fields


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(OpDef):
    """An op that is `torch.matmul` after swapping the last two axes of the transposed operands."""

    transposes_a: bool = False
    transposes_b: bool = False

    def operand_orders(self, rank_a: int, rank_b: int) -> list[list[int]]:
        """For each operand, the order of its axes in which `torch.matmul` would take it."""
        orders = [list(range(rank_a)), list(range(rank_b))]
        for order, is_swapped in zip(orders, (self.transposes_a, self.transposes_b), strict=True):
            if is_swapped:
                order[-2:] = order[-2:][::-1]
        return orders


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Matmul):
    """A matmul of the windows of its first operand by the filters in its second."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledMatmul(Matmul):
    """A matmul of 8-bit floats, whose third and fourth operands scale the first two."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedMatmul(Matmul):
    """A matmul for each group of rows, or of K, between the offsets in its third operand."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(OpDef):
    """An op that chains matmuls through pointwise work, and never stores what lies between them.

    Nothing fuses with it: its operands and results are in memory.
    """

    body: Subgraph


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomGradient(OpDef):
    """An op that is equal to its first operand, and whose gradient goes to the others instead."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Extern(OpDef):
    """An op that the caller's array library computes. It may have several results.

    Nothing fuses with it: its operands and results are in memory.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class PortableExtern(Extern):
    """An extern op that every array library can compute. Its results are row-major.

    Each function below takes the library's module, the operation, the shape of its first result in
    this call and its operands, and returns what `reference` does.
    """

    in_pytorch: Callable[..., Any]
    in_numpy: Callable[..., Any]  # which serves CuPy too
    # Whether CuPy's version synchronizes, which bars CUDA graph capture.
    waits_for_gpu: bool = False
    waits_in_pytorch: bool = False  # and the same of PyTorch's
