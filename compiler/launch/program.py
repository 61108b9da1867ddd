"""The launch program: a flat list of steps that allocate, view, launch, call a library, and free.

Every frontend's call becomes one of these, and runtime/runner.py runs it. A scheduler returns one
for its segment, and those are joined into one for a fusion, and for a whole compiled graph. It is
data, and names no device or array library. Its sizes may be formulas, which each call computes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from compiler.codegen.kernel import Kernel
from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Operation, Scalar, Tensor, Value
from compiler.ir.ops.imported import LibraryCall
from compiler.ir.symbols import Formula, Sizes, symbols_of, value_at
from compiler.launch.cublas import CublasMatmul
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.nested import leaves, map_leaves

Launchable: TypeAlias = Kernel | Gemm
Argument: TypeAlias = Any  # a `Slot`, a size, a constant, or a list, tuple, slice or dict of those


@dataclass(frozen=True, eq=False)
class Slot:
    """A variable of a program, which is assigned once. It holds an array or any other value."""

    spec: ArraySpec | None = None  # if it is an array whose layout is known


@dataclass(frozen=True)
class Allocate:
    """Makes an uninitialized array with the layout of `result`."""

    result: Slot
    reuses: Slot | None = None  # an array whose memory it takes over, in place of new memory


@dataclass(frozen=True)
class View:
    """Gives `base`'s memory the sizes and strides of `result`."""

    result: Slot
    base: Slot
    offset: int  # in elements, from the base's first element


@dataclass(frozen=True, eq=False)
class Launch:
    """Runs a kernel, which writes its outputs into arrays that exist already."""

    kernel: Launchable
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


class Routine(enum.Enum):
    """A function that every array library implements. The value names the `Library` method."""

    MATMUL = "matmul"
    MATMUL_IN_PIECES = "matmul_in_pieces"
    SCALED_MATMUL = "scaled_matmul"
    ATTEND = "attend"
    COPY = "copy"
    PERMUTE = "permute"
    EXPAND = "expand"
    RESHAPE = "reshape"
    DRAW_SEED = "draw_seed"
    CLAIM_FOR_WRITING = "claim_for_writing"
    CHECK_DIVISOR = "check_divisor"


@dataclass(frozen=True)
class ScalarArithmetic:
    """Computes some of a graph's scalars on the CPU, from the numbers that the caller gave."""

    inputs: tuple[Scalar, ...]
    results: tuple[Scalar, ...]


# An `Operation` here is an extern op, such as a sort, which the array library computes.
Callee: TypeAlias = (
    Routine | Operation | LibraryCall | ScalarArithmetic | CublasMatmul | Callable[..., Any]
)


@dataclass(frozen=True, eq=False)
class Extern:
    """Any call that is not one of our kernels."""

    callee: Callee
    args: tuple[Argument, ...]
    results: tuple[Slot, ...] = ()
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    returns_sequence: bool = False  # whether the callee returns a sequence, and not a bare result
    is_view: bool = False  # whether it reads no data, and only gives a view of its first argument
    is_check: bool = (
        False  # whether it gives the last call's result in the layout that was promised
    )
    is_on_host: bool = (
        False  # whether it needs nothing that a kernel writes, and writes no argument
    )
    # Arguments and results that may alias in ways that the program does not show. The memory
    # planner never lets a kernel write over them.
    pins: tuple[Slot, ...] = ()

    @property
    def is_matmul(self) -> bool:
        routines = Routine.MATMUL, Routine.MATMUL_IN_PIECES, Routine.SCALED_MATMUL
        return isinstance(self.callee, CublasMatmul) or self.callee in routines


@dataclass(frozen=True)
class Free:
    """Drops the program's references to some slots, so that their memory can be reused."""

    slots: tuple[Slot, ...]


Step: TypeAlias = Allocate | View | Launch | Extern | Free


@dataclass(frozen=True)
class Program:
    """A straight-line list of steps that computes `outputs` from `inputs`."""

    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Argument, ...]
    updated: frozenset[int] = frozenset()  # the places of the inputs that it writes to
    constants: Mapping[Slot, object] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Launchable]:
        """The kernels that it launches, in order. Each must be built before it can run."""
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def mainloops(self) -> list[Mainloop]:
        """The CUTLASS mainloops of its kernels, which are too slow to build during a call."""
        return [each.mainloop for each in self.kernels if isinstance(each, Gemm)]

    @property
    def externs(self) -> list[Extern]:
        return [step for step in self.steps if isinstance(step, Extern)]

    @property
    def library_calls(self) -> list[Extern]:
        """The steps in which the array library does real work: matmuls, copies and extern ops."""
        return [
            step
            for step in self.externs
            if step.is_matmul
            or step.callee in (Routine.COPY, Routine.ATTEND)
            or isinstance(step.callee, Operation)
        ]

    def at(self, sizes: Sizes) -> Program:
        """The same program for these values of its symbols. It may call no library."""
        if not sizes:
            return self
        slots: dict[Slot, Slot] = {}

        def sized(slot: Slot) -> Slot:
            return slots.get(slot) or slots.setdefault(
                slot, Slot(slot.spec and slot.spec.at(sizes))
            )

        steps = tuple(renaming(_at(step, sizes), sized) for step in self.steps)
        inputs, outputs = map_leaves((self.inputs, self.outputs), Slot, sized)
        return Program(inputs, steps, outputs, self.updated)

    def inlined(self, operands: Sequence[Slot]) -> tuple[list[Step], list[Argument]]:
        """Its steps and outputs, renamed for inlining into another program.

        `operands` replace its inputs, and every other slot is replaced by a fresh one.
        """
        renamed = dict(zip(self.inputs, operands, strict=True))

        def rename(slot: Slot) -> Slot:
            return renamed.get(slot) or renamed.setdefault(slot, Slot(slot.spec))

        steps = [renaming(step, rename) for step in self.steps]
        return steps, map_leaves([*self.outputs], Slot, rename)


def _at(step: Step, sizes: Sizes) -> Step:
    if isinstance(step, Launch) and isinstance(step.kernel, Kernel):
        return replace(step, kernel=step.kernel.at(sizes))
    assert isinstance(step, Allocate | View)
    return replace(step, offset=value_at(step.offset, sizes)) if isinstance(step, View) else step


def arguments_of(kernel: Launchable) -> list[Value]:
    """The value of its fusion that each of a launch's inputs and outputs stands for."""
    members = kernel.members if isinstance(kernel, Kernel) else 1
    return [*kernel.fusion.inputs * members, *kernel.fusion.outputs * members]


def slot_for(value: Value) -> Slot:
    """A new slot, for a value of a graph."""
    return Slot(ArraySpec.of(value) if isinstance(value, Tensor) else None)


def slots_in(argument: Argument) -> list[Slot]:
    return leaves(argument, Slot)


def operands_of(step: Step) -> list[Slot]:
    """The slots that a step uses, to read them or to write into them."""
    match step:
        case Allocate(reuses=reused):
            return [reused] if reused else []
        case View(base=base):
            return [base]
        case Launch(inputs=inputs, outputs=outputs):
            return [*inputs, *outputs]
        case Extern(args=args, kwargs=kwargs):
            return slots_in((args, dict(kwargs)))
    return []


def results_of(step: Step) -> tuple[Slot, ...]:
    """The slots that a step assigns."""
    if isinstance(step, Allocate | View):
        return (step.result,)
    return step.results if isinstance(step, Extern) else ()


def has_symbols(step: Step) -> bool:
    """Whether what a step does depends on sizes that vary."""
    sizes: Sequence[int] = ()
    match step:
        case View(offset=offset):
            sizes = (offset,)
        case Launch(kernel=kernel):
            sizes = kernel.numbers
        case Extern(callee=CublasMatmul(extents=extents)):
            sizes = extents
        case Extern(args=args, kwargs=kwargs):
            found = leaves((args, dict(kwargs)), Formula | slice)
            bounds = (n for s in found if isinstance(s, slice) for n in (s.start, s.stop, s.step))
            sizes = (*found, *bounds)
    specs = (each.spec for each in (*operands_of(step), *results_of(step)))
    return bool(symbols_of(*sizes)) or any(spec.symbols for spec in specs if spec)


def renaming(step: Step, rename: Callable[[Slot], Slot]) -> Step:
    """A copy of a step, in which each slot is replaced by `rename(slot)`."""
    match step:
        case Allocate(result, reused):
            return Allocate(rename(result), reused and rename(reused))
        case View(result, base, offset):
            return View(rename(result), rename(base), offset)
        case Launch(kernel, inputs, outputs):
            return Launch(kernel, tuple(map(rename, inputs)), tuple(map(rename, outputs)))
        case Free(slots):
            return Free(tuple(map(rename, slots)))
    parts = map_leaves((step.args, step.results, dict(step.kwargs), step.pins), Slot, rename)
    return replace(step, args=parts[0], results=parts[1], kwargs=parts[2], pins=parts[3])
