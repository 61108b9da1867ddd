"""A graph of ATen calls, which the backend's passes rewrite."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import example, is_symbolic, typical

Argument: TypeAlias = Any  # of an ATen op: a `Var`, a number, a dtype, a list of those, and so on
Strides: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """A tensor's dtype, device, sizes and place in its storage."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: Strides
    offset: int = 0  # in its storage

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        shape = tuple(tensor.shape)
        return Geometry(
            tensor.dtype, tensor.device, shape, tensor.stride(), tensor.storage_offset()
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self.matches(self.in_order(order_of(self.strides)))

    def matches(self, strides: Strides) -> bool:
        """Whether `strides` equal its own, apart from axes of size 1, where a stride is moot."""
        return all(a == b or n == 1 for n, a, b in zip(self.shape, self.strides, strides))  # noqa: B905

    def in_order(self, order: Sequence[int]) -> Strides:
        """Dense strides, for its axes in this order from the outermost."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(order):
            strides[axis], step = step, step * max(self.shape[axis], 1)
        return tuple(strides)

    def contiguous(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Geometry:
        """The geometry of a contiguous tensor of this shape, on the same device."""
        other = Geometry(dtype or self.dtype, self.device, tuple(shape), ())
        return replace(other, strides=other.in_order(range(len(shape))))


def order_of(strides: Strides) -> tuple[int, ...]:
    """The axes in their order in memory, from the outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -example(strides[axis])))


@dataclass(eq=False, repr=False)
class Var:
    """An input or a result: a tensor, or anything else that is known only when the graph runs."""

    eager: Geometry | None = None  # as in eager PyTorch; None unless a plain tensor of known sizes
    call: Call | None = None  # that makes it
    viewed: Var | None = None  # the operand whose memory it shares, by a view that we understand
    aliased: Var | None = None  # the same, by a PyTorch call
    number: type | None = None  # bool, int or float, if it is one
    strides: Strides = ()  # that it is stored with, which may differ from eager's
    alignment: int = MAX_ALIGNMENT

    def __post_init__(self) -> None:
        self.strides = self.strides or (self.eager.strides if self.eager else ())

    @property
    def geometry(self) -> Geometry:
        assert self.eager is not None
        return self.eager

    @property
    def base(self) -> Var:
        """The variable that it is a view of, through any number of views, or else itself."""
        return self if self.viewed is None else self.viewed.base

    @property
    def memory(self) -> Var:
        """The variable that first held its memory, through PyTorch's aliases as well as views."""
        base = self.base
        return base if base.aliased is None else base.aliased.memory

    @property
    def size(self) -> int:
        """Its elements, at the sizes that choices are made for."""
        size = self.eager.size if self.eager else 0
        return max(typical(size), 2) if is_symbolic(size) else size

    @property
    def is_padded(self) -> bool:
        """Whether we have put gaps between its rows."""
        return not self.is_as_eager and not replace(self.geometry, strides=self.strides).is_dense

    @property
    def is_as_eager(self) -> bool:
        """Whether its base is stored with the strides that eager PyTorch gives it."""
        base = self.base
        return base.eager is None or base.eager.matches(base.strides)


class Kind(enum.Enum):
    """What sort of work a call is, which decides how it is fused."""

    VIEW = enum.auto()
    SOURCE = enum.auto()  # made from numbers alone, so each kernel that needs it makes it again
    POINTWISE = enum.auto()
    MOVEMENT = enum.auto()
    RANDOM = enum.auto()
    REDUCTION = enum.auto()
    NORMALIZATION = enum.auto()
    MATMUL = enum.auto()
    UPDATE = enum.auto()  # of an input, in place
    PYTORCH = enum.auto()  # which we do not generate


@dataclass(eq=False, repr=False)
class Call:
    """One call of the graph, with `Var`s among its arguments."""

    op: Any  # an ATen overload, or any other function
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    results: list[Var]
    is_unpacked: bool = False  # whether it returns a sequence of its results
    kind: Kind = Kind.PYTORCH
    refusal: str | None = None  # why PyTorch runs it
    is_added: bool = False  # by us, and so none of the user's ops
    draw: int = 0  # a random op's place among the program's, which picks its seed
    operands: list[Var] = field(init=False)

    def __post_init__(self) -> None:
        for result in self.results:
            result.call = self
        self.substitute(lambda var: var)

    def substitute(self, replacement: Callable[[Var], object]) -> None:
        """Replaces each `Var` among its arguments, and brings `operands` up to date."""
        self.args = map_vars(self.args, replacement)
        self.kwargs = map_vars(self.kwargs, replacement)
        self.operands = []
        map_vars((self.args, self.kwargs), self.operands.append)

    @property
    def name(self) -> str:
        packet = getattr(self.op, "overloadpacket", None)
        return str(packet or getattr(self.op, "__name__", self.op))

    @property
    def result(self) -> Var:
        return self.results[0]

    @property
    def written(self) -> list[Var]:
        """The operands that it changes in place."""
        schema = getattr(self.op, "_schema", None)
        found: list[Var] = []
        for place, own in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if own.alias_info and own.alias_info.is_write:
                given = self.args[place] if place < len(self.args) else self.kwargs.get(own.name)
                map_vars(given, found.append)
        return found


@dataclass
class Program:
    """A graph as a list of calls, in the order in which they run."""

    device: torch.device
    inputs: list[Var]
    constants: dict[Var, object]
    calls: list[Call]
    outputs: list[Argument]
    visible: int  # so many outputs reach the user, and the rest are saved for the backward pass
    numbers: dict[int, int] = field(default_factory=dict)  # the inputs that are sizes, by place

    def returned(self, visible_only: bool = False) -> list[Var]:
        found: list[Var] = []
        map_vars(self.outputs[: self.visible] if visible_only else self.outputs, found.append)
        return found

    def shared(self) -> set[Var]:
        """The variables whose memory some PyTorch call returns an alias of."""
        return {each.memory for call in self.calls for each in call.results if each.aliased}


def map_vars(argument: Argument, function: Callable[[Var], object]) -> Argument:
    """An argument with `function` applied to each `Var` in its lists, tuples and dicts."""
    if isinstance(argument, Var):
        return function(argument)
    if isinstance(argument, list):
        return [map_vars(each, function) for each in argument]
    if isinstance(argument, tuple):
        return tuple([map_vars(each, function) for each in argument])
    if isinstance(argument, dict):
        return {key: map_vars(each, function) for key, each in argument.items()}
    return argument


def readers_of(calls: Iterable[Call]) -> dict[Var, list[Call]]:
    """For each base, the calls that read it or a view of it. Taking a view is not a read."""
    readers: dict[Var, list[Call]] = {}
    for call in calls:
        if call.kind is not Kind.VIEW:
            for base in dict.fromkeys(operand.base for operand in call.operands):
                readers.setdefault(base, []).append(call)
    return readers


class Text(str):
    """A string whose `repr` has no quotes, so that it stays code within a list's `repr`."""

    def __repr__(self) -> str:
        return str(self)
