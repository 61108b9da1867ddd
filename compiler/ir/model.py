"""A whole model's graph, as an importer makes it: composite ops and library calls, in their order.

Its nodes are those of a fusion. But library calls may have effects, such as a write or a draw of
random numbers, so it keeps a list of its operations. Every tensor has its layout from the start,
with an offset that counts from the start of its storage. An update's result is a view of its
target.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from compiler.ir.domain import AxisKind, IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Operation, Scalar, Tensor, Value
from compiler.ir.ops.imported import Composite, Family, LibraryCall
from compiler.ir.ops.record import OpDef
from compiler.ir.sizes import is_symbolic, typical
from compiler.ir.strides import Strides, is_dense, order_of, same_strides
from compiler.nested import Nested, leaves


@dataclass(eq=False, repr=False)
class Foreign(Scalar):
    """A value that only the array library can use, such as a tensor on another device.

    If its dtype is not Null, it is a 0-d array on the CPU, whose element kernels take as a number.
    """

    dtype: DataType = DataType.Null
    reason: str = ""  # why it is no `Tensor`
    # For an array of a dtype that we lack, these give the alignment of its views in other dtypes.
    alignment: int | None = None
    start: int = 0  # in bytes, from the start of its storage


@dataclass(eq=False, repr=False)
class Model:
    """The operations of one graph of a model, in the order in which they run."""

    arguments: list[Value]
    constants: dict[Value, object] = field(default_factory=dict)
    seeds: list[Tensor] = field(default_factory=list)  # one for each random op, drawn at each call
    body: list[Operation] = field(default_factory=list)
    returns: list[Nested] = field(default_factory=list)  # values, sizes and other constants
    visible: int = 0  # so many of those reach the user, and the rest go to the backward pass

    @property
    def inputs(self) -> list[Value]:
        return [*self.arguments, *self.constants, *self.seeds]

    @property
    def outputs(self) -> list[Value]:
        return leaves(self.returns, Value)

    @property
    def visible_outputs(self) -> list[Value]:
        return leaves(self.returns[: self.visible], Value)

    @property
    def updated(self) -> frozenset[int]:
        """The positions of the arguments that it writes to."""
        changed = self.changed()
        return frozenset(place for place, each in enumerate(self.arguments) if each in changed)

    def operations(self) -> list[Operation]:
        return self.body

    def add(self, kind: OpDef, inputs: Iterable[Value], outputs: Iterable[Value]) -> Operation:
        """Appends an operation, which becomes the definition of `outputs`."""
        op = Operation(kind, tuple(inputs), tuple(outputs), location=None)
        for output in op.outputs:
            output.definition = op
        self.body.append(op)
        return op

    def take_body(self) -> list[Operation]:
        """Empties the body, so that a pass can write it again, and returns what it held."""
        body, self.body = self.body, []
        return body

    def readers(self) -> dict[Value, list[Operation]]:
        """For each `base`, the operations that read it or a view of it. A view is not a read."""
        readers: dict[Value, list[Operation]] = {}
        for op in self.body:
            if family(op) is not Family.VIEW:
                for each in dict.fromkeys(map(base, op.inputs)):
                    readers.setdefault(each, []).append(op)
        return readers

    def changed(self) -> set[Value]:
        """The `owner` of all memory that some operation writes in place."""
        return {owner(each) for op in self.body for each in written(op)}


def stored_tensor(
    dtype: DataType,
    shape: Sequence[int],
    strides: Sequence[int],
    alignment: int = MAX_ALIGNMENT,
    offset: int = 0,
) -> Tensor:
    """A tensor with this layout, and so far no definition."""
    kinds = [AxisKind.BROADCAST if size == 1 else AxisKind.ITERATION for size in shape]
    tensor = Tensor(dtype, tuple(map(IterDomain, shape, kinds)))
    tensor.allocation = _allocation(tensor, strides, alignment, offset)
    return tensor


def store_with(tensor: Tensor, strides: Strides) -> None:
    """Changes the strides that a tensor is stored with, and keeps a note of those it had."""
    old = tensor.layout
    if not same_strides(tensor.shape, strides, tensor.strides):
        tensor.eager_strides = tensor.strides
    tensor.allocation = _allocation(tensor, strides, old.alignment, old.offset)


def _allocation(tensor: Tensor, strides: Sequence[int], alignment: int, offset: int) -> Allocation:
    order = order_of(strides)
    axes = tuple([tensor.logical[axis] for axis in order])
    return Allocation(axes, tuple([strides[axis] for axis in order]), alignment, offset)


def family(op: Operation) -> Family:
    return op.kind.family if isinstance(op.kind, Composite) else Family.EXTERN


def is_primitive(op: Operation, name: str) -> bool:
    """Whether an operation stands for this kind of op of ours, such as "window"."""
    return isinstance(op.kind, Composite) and op.kind.primitive == name


def written(op: Operation) -> Sequence[Value]:
    """The operands that an operation changes in place."""
    if isinstance(op.kind, LibraryCall):
        return [op.inputs[place] for place in op.kind.writes]
    return op.inputs[:1] if family(op) in (Family.UPDATE, Family.STORE) else ()


def base(value: Value) -> Value:
    """The value that this one is a view of, through any number of our views, or else itself."""
    while isinstance(value, Tensor) and value.is_view and value.definition:
        value = value.definition.inputs[0]
    return value


def aliased(value: Value) -> Value | None:
    """For the result of a library call or a store: the operand whose memory it shares, if any."""
    op = value.definition
    if op and isinstance(op.kind, LibraryCall) and op.kind.aliases is not None:
        return op.inputs[op.kind.aliases]
    return op.inputs[0] if op and family(op) is Family.STORE else None


def owner(value: Value) -> Value:
    """The value that first held this one's memory, through library calls as well as views."""
    while operand := aliased(value := base(value)):
        value = operand
    return value


def elements(value: Value) -> int:
    """A tensor's number of elements at its typical sizes. Any other value has 0."""
    if not isinstance(value, Tensor):
        return 0
    return max(typical(size), 2) if is_symbolic(size := value.size) else size


def is_number(value: Value) -> bool:
    """Whether a kernel can take a value as a scalar."""
    return isinstance(value, Scalar) and value.dtype is not DataType.Null


def is_arithmetic(op: Operation) -> bool:
    """Whether an operation only computes numbers from numbers on the CPU, as `n ** -0.5` does."""
    is_pure = isinstance(op.kind, LibraryCall) and op.kind.is_pure
    return is_pure and all(map(is_number, (*op.inputs, *op.outputs)))


def is_as_eager(value: Value) -> bool:
    """Whether a value's base is stored with the strides that the array library would give it."""
    return not isinstance(own := base(value), Tensor) or own.eager_strides is None


def strides_in_eager(tensor: Tensor) -> Strides:
    """The strides that the array library would give a tensor, whatever it is stored with."""
    return tensor.eager_strides or tensor.strides


def is_padded(value: Value) -> bool:
    """Whether we have put gaps between a tensor's rows."""
    if not isinstance(value, Tensor) or value.eager_strides is None:
        return False
    return not is_dense(value.shape, value.strides)
