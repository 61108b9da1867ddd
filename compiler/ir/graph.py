"""The nodes of a fusion: scalars, tensors, and the operations between them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from compiler.errors import user_location
from compiler.ir.domain import AxisKind, IterDomain, LoopDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.ops.record import (
    Approximation,
    Attention,
    Convolution,
    CustomGradient,
    Elementwise,
    Extern,
    Gather,
    GroupedMatmul,
    Grouping,
    Matmul,
    Movement,
    OnlineField,
    OpDef,
    Pointwise,
    RaggedReduction,
    Reduction,
    ScaledMatmul,
    Scan,
    Scatter,
    Selection,
    Tabulation,
    Viewing,
    Window,
)
from compiler.ir.sizes import plain, typical
from compiler.ir.symbols import symbols_of
from compiler.lazy import cached_property

MAX_ALIGNMENT = 16


class MemoryType(enum.Enum):
    """Where a tensor lives: a thread's registers, a block's shared memory, or global memory."""

    local = "local"
    shared = "shared"
    vars()["global"] = "global"  # a Python keyword, which programs reach by getattr


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The offset of an array's lowest element, and one past that of its highest."""
    axes = [(size - 1, stride) for size, stride in zip(sizes, strides, strict=True) if size]
    low = sum(last * stride for last, stride in axes if last and stride < 0)
    return low, sum(last * stride for last, stride in axes if last and stride > 0) + 1


@dataclass(frozen=True)
class Allocation:
    """The allocation domain: how a tensor lies in global memory."""

    axes: tuple[IterDomain, ...]  # outermost first
    strides: tuple[int, ...]  # in elements, in the same order
    alignment: int = MAX_ALIGNMENT  # of the first element, in bytes
    # For a view, the elements from the viewed tensor's first to its own. See ir/model.py too.
    offset: int = 0

    @staticmethod
    def dense(axes: Sequence[IterDomain]) -> Allocation:
        """The contiguous layout with `axes` in this order, outermost first."""
        sizes = [max(axis.known_size, 1) for axis in axes]
        strides = (math.prod(sizes[place + 1 :]) for place in range(len(axes)))
        return Allocation(tuple(axes), tuple(strides))

    @staticmethod
    def strided(
        axes: Sequence[IterDomain], strides: Sequence[int], alignment: int, offset: int = 0
    ) -> Allocation:
        """The layout with these strides. Its axes are sorted from the largest stride down."""
        order = sorted(range(len(axes)), key=lambda place: -abs(strides[place]))
        return Allocation(
            tuple(axes[place] for place in order),
            tuple(strides[place] for place in order),
            alignment,
            offset,
        )

    def on(self, counterparts: Mapping[IterDomain, IterDomain]) -> Allocation:
        """The same layout, with each axis replaced by its counterpart."""
        return replace(self, axes=tuple(counterparts[axis] for axis in self.axes))

    def stride(self, axis: IterDomain) -> int:
        return self.strides[self.axes.index(axis)]

    @cached_property
    def moving_axes(self) -> tuple[IterDomain, ...]:
        """The axes along which the address changes, outermost first."""
        pairs = zip(self.axes, self.strides, strict=True)
        return tuple([axis for axis, stride in pairs if stride != 0 and axis.size != 1])

    @property
    def span(self) -> tuple[int, int]:
        """The offset of the lowest element, and one past that of the highest."""
        axes = self.moving_axes
        return span_of([axis.known_size for axis in axes], [self.stride(axis) for axis in axes])


@dataclass(frozen=True)
class SharedTranspose:
    """A transpose through shared memory, for some of the loads of an output's nest, or its result.

    Those are loaded or computed in a second loop domain over the same tile, and the nest then reads
    them from shared memory.
    """

    loop: LoopDomain  # a branch of the output's own, made after it was split into tiles
    # The axes that both domains have, each with its size in shared memory.
    tile: tuple[tuple[IterDomain, int], ...]
    paths: tuple[tuple[int, ...], ...]  # to each load: which operand to take at each op
    skew: tuple[int, int] = (1, 0)  # (n, gap): `gap` elements of padding follow every n rows

    @property
    def is_of_result(self) -> bool:
        return not self.paths


@dataclass(frozen=True)
class Persistence:
    """The tensors that stay on the chip between the passes over a row, and where they stay.

    The passes are nests with the same loops, so each thread loads or computes its share only once.
    """

    tensors: tuple[Tensor, ...]
    memory: MemoryType
    depth: int = 0  # they last for one iteration of this many loops, which the nests share
    slab_row: int = 0  # if not 0, the length of rows that go through `codegen/slabs.py`


@dataclass(frozen=True)
class GradientMark:
    """An op of ir/ops/custom_gradients.py that follows a tensor, once its gradient is taken."""

    name: str
    operands: tuple[Value, ...]  # after the tensor itself
    dims: tuple[int, ...]
    amounts: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Scalar:
    """A constant, a run-time number, or arithmetic on those.

    The CPU does that arithmetic at each call. So no thread repeats it, and no float64 arithmetic
    enters a float32 kernel.
    """

    dtype: DataType
    constant: Number | None = None
    definition: Operation | None = None


@dataclass(eq=False, repr=False)
class Tensor:
    """A tensor in a graph, with its logical, allocation and loop domains and its schedule."""

    dtype: DataType
    logical: tuple[IterDomain, ...]  # what the values mean; a sum's includes the reduced axes
    definition: Operation | None = None
    allocation: Allocation | None = None  # decided by concretization
    loop: LoopDomain = field(init=False)
    memory: MemoryType | None = None  # None: computed where it is used, unless it is a reduction
    inlined: int = 0  # how many of its leading loops it may share with its readers, if staged
    shared_transpose: SharedTranspose | None = None
    persistence: Persistence | None = None
    board: Tensor | None = None  # for a scan over several blocks: where they post their totals
    loads_patches: bool = False  # whether its nest loads each element once for a whole tile
    order: tuple[int, ...] | None = None  # its requested order of axes in memory, outermost first
    stand_ins: tuple[str, ...] = ()  # notes on where it departs from a manual schedule
    is_view: bool = False  # whether its allocation lies in its operand's memory
    # In a model: the strides that the array library would give it, if it is stored with others.
    eager_strides: tuple[int, ...] | None = None
    gradient_mark: GradientMark | None = None

    def __post_init__(self) -> None:
        self.loop = LoopDomain.over(self.logical)

    @property
    def axes(self) -> tuple[IterDomain, ...]:
        """The axes that readers see: the logical ones, less any that are reduced."""
        if self.definition is None or not self.definition.is_reduction:
            return self.logical
        return tuple([axis for axis in self.logical if axis.kind is not AxisKind.REDUCTION])

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def term_count(self) -> int:
        """How many elements go into all of a reduction's results."""
        return math.prod(plain(axis.known_size) for axis in self.logical)

    @property
    def is_reduction(self) -> bool:
        return self.definition is not None and self.definition.is_reduction

    @property
    def is_collective(self) -> bool:
        return self.definition is not None and self.definition.is_collective

    @property
    def is_partial(self) -> bool:
        """Whether it holds the partial results of an rfactor, which its reader reduces further."""
        return self.definition is not None and self.definition.leaves_parts

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([plain(axis.known_size) for axis in self.axes])

    @property
    def layout(self) -> Allocation:
        """The allocation domain, which only a tensor of a concretized fusion has."""
        assert self.allocation is not None, "the fusion has not been concretized"
        return self.allocation

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(plain(self.layout.stride(axis)) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_bytes(self) -> int:
        """The bytes that its elements typically take, counting an expanded axis only once."""
        sizes = [typical(axis.known_size) for axis in self.layout.moving_axes]
        return math.prod(sizes) * self.dtype.itemsize if self.size else 0


Value = Scalar | Tensor
Amount = int | Scalar


def as_tensor(value: Value) -> Tensor:
    assert isinstance(value, Tensor)
    return value


@dataclass(frozen=True, eq=False)
class Generic:
    """A loop nest that folds elements of its inputs into an output, as `linalg.generic` does."""

    loops: tuple[Scalar, ...]  # each stands for a loop's counter
    labels: tuple[str, ...]  # what errors call them
    reduces: tuple[bool, ...]
    maps: tuple[tuple[Scalar, ...], ...]  # the indices of each input, and last of the output
    # An element of each input and of the output, then the other values that the body reads.
    parameters: tuple[Value, ...]
    result: Value  # the output's new element
    # An einsum's output starts at 0 and is not an operand, and its axes of size 1 broadcast.
    is_einsum: bool = False

    @property
    def name(self) -> str:
        return "einsum" if self.is_einsum else "generic"

    @property
    def dtype(self) -> DataType:
        return self.result.dtype


@dataclass(eq=False, repr=False)
class Operation:
    """One use of an op in a graph."""

    kind: OpDef
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]  # only an opaque or a composite op has several
    dims: tuple[int, ...] = ()  # the axes that it acts on
    amounts: tuple[Amount, ...] = ()  # its sizes, widths or bounds; all ints once concretized
    # An rfactor makes two reductions of one: the first leaves parts, and the second combines them.
    leaves_parts: bool = False
    combines_parts: bool = False
    is_approximate: bool = False  # whether a faster and less exact form will do, such as TF32
    may_wrap: bool = False  # for arithmetic on scalar ints: whether an overflow just wraps
    # For a gather: whether a negative index counts from the end, or else is an error.
    counts_from_end: bool = True
    # For a `mul`: whether it only scales its first operand against overflow (see ir/rescaling.py).
    is_rescaling: bool = False
    generic: Generic | None = None
    instruction: str | None = None  # for a load in a matmul kernel: the instruction that makes it
    note: str | None = None  # a decision about it, for `explain`
    location: str | None = field(default_factory=user_location)

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def output(self) -> Value:
        """The result of an op that has only one."""
        (result,) = self.outputs
        return result

    @property
    def flags(self) -> tuple[bool, bool, bool, bool]:
        """The settings that change what it computes, which a copy keeps and a comparison reads."""
        return self.is_approximate, self.may_wrap, self.counts_from_end, self.is_rescaling

    @flags.setter
    def flags(self, flags: tuple[bool, bool, bool, bool]) -> None:
        self.is_approximate, self.may_wrap, self.counts_from_end, self.is_rescaling = flags

    @property
    def is_elementwise(self) -> bool:
        return isinstance(self.kind, Elementwise)

    @property
    def is_movement(self) -> bool:
        return isinstance(self.kind, Movement)

    @property
    def may_view(self) -> bool:
        """Whether its result shares its operand's memory, at least where the strides allow it."""
        return isinstance(self.kind, Movement) and self.kind.viewing is not Viewing.NEVER

    @property
    def is_gather(self) -> bool:
        return isinstance(self.kind, Gather)

    @cached_property
    def is_reduction(self) -> bool:
        return isinstance(self.kind, (Reduction, OnlineField))

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.kind, RaggedReduction)

    @property
    def is_window(self) -> bool:
        return isinstance(self.kind, Window)

    @property
    def is_cut(self) -> bool:
        """Whether it is a copy whose readers must go in a later kernel."""
        return self.name == "segment_set"

    @property
    def is_scan(self) -> bool:
        return isinstance(self.kind, Scan)

    @property
    def is_scatter(self) -> bool:
        return isinstance(self.kind, Scatter)

    @cached_property
    def is_collective(self) -> bool:
        """Whether threads compute its result together, so that it needs a loop nest of its own."""
        return self.is_reduction or isinstance(self.kind, (Scan, Selection, Scatter, Tabulation))

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.kind, Matmul)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.kind, Convolution)

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.kind, GroupedMatmul)

    @property
    def scales(self) -> list[Tensor]:
        """Those of a matmul's A and B, if it has any."""
        return self.tensor_inputs[2:4] if isinstance(self.kind, ScaledMatmul) else []

    @property
    def biases(self) -> list[Tensor]:
        """What a matmul adds to each row before it rounds, which is one tensor or none."""
        return [] if self.is_grouped else self.tensor_inputs[2 + len(self.scales) :]

    @property
    def is_attention(self) -> bool:
        return isinstance(self.kind, Attention)

    @property
    def is_custom_gradient(self) -> bool:
        return isinstance(self.kind, CustomGradient)

    @property
    def is_extern(self) -> bool:
        return isinstance(self.kind, Extern)

    @property
    def is_opaque(self) -> bool:
        """Whether it works on whole tensors, as a matmul does, so that no index goes through it."""
        return isinstance(self.kind, (Matmul, Attention, Extern, Grouping))

    @property
    def tensor_inputs(self) -> list[Tensor]:
        return [value for value in self.inputs if isinstance(value, Tensor)]

    @property
    def read_inputs(self) -> tuple[Value, ...]:
        """The inputs whose values are read: all, except for the target that an update writes."""
        return (self.inputs[0], *self.inputs[2:]) if self.kind.is_update else self.inputs

    @property
    def approximation(self) -> Approximation | None:
        """The faster form that a pointwise op is computed in, if one was chosen."""
        if self.is_approximate and isinstance(self.kind, Pointwise):
            return self.kind.approximation
        return None

    @property
    def integer_divisor(self) -> Value | None:
        """The operand that must not be zero, if this divides integers."""
        divides = isinstance(self.kind, Pointwise) and self.kind.divides
        return self.inputs[1] if divides and not self.output.dtype.is_inexact else None

    @property
    def numbers(self) -> list[int]:
        """The amounts of a concretized operation."""
        numbers = [amount for amount in self.amounts if not isinstance(amount, Scalar)]
        assert len(numbers) == len(self.amounts), "the fusion has not been concretized"
        return numbers


@dataclass(eq=False, repr=False)
class Fusion:
    """A graph: everything on the way from `inputs` to `outputs`."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    seed: Tensor | None = None  # an input beyond the caller's, which each call draws at random

    def operations(self) -> list[Operation]:
        return operations_for(self.outputs)

    def tensors(self) -> list[Tensor]:
        values = [*self.inputs, *(each for op in self.operations() for each in op.outputs)]
        return [value for value in values if isinstance(value, Tensor)]

    def updates(self) -> dict[Tensor, Tensor]:
        """The outputs that are written over an input, each with that input."""
        return {
            output: output.definition.tensor_inputs[1]
            for output in self.outputs
            if output.definition is not None and output.definition.kind.is_update
        }

    def symbols(self) -> frozenset[str]:
        """The symbols in a concretized fusion's sizes, strides and amounts."""
        inputs = (each for each in self.inputs if isinstance(each, Tensor))
        sizes = [n for each in (*inputs, *self.outputs) for n in (*each.shape, *each.strides)]
        return symbols_of(*sizes, *(n for op in self.operations() for n in op.numbers))

    def __reduce__(self) -> tuple[Callable[..., Fusion], tuple[object, ...]]:
        # With the operations listed in order first, pickling a long chain does not recurse.
        return _unpickle, (self.operations(), self.inputs, self.outputs, self.seed)


def _unpickle(
    _: list[Operation], inputs: list[Value], outputs: list[Tensor], seed: Tensor | None
) -> Fusion:
    return Fusion(inputs, outputs, seed)


def operations_for(
    results: Iterable[Value], is_given: Callable[[Value], bool] = lambda _: False
) -> list[Operation]:
    """The operations that compute `results` from given values, each after those that it reads."""
    ordered: list[Operation] = []
    seen: set[Value] = set()
    pending: list[Value | Operation] = [*reversed([*results])]
    while pending:
        item = pending.pop()
        if isinstance(item, Operation):
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            if (definition := item.definition) is not None and not is_given(item):
                seen.update(definition.outputs)
                pending.append(definition)
                pending += definition.inputs[::-1]
                if definition.amounts:
                    pending += [each for each in definition.amounts if isinstance(each, Scalar)]
    return ordered
