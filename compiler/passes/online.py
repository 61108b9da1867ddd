"""Rewrites two passes over a row as one, as online softmax does.

This applies where the second pass needs the first only for a centre c to subtract, such as a
maximum or a mean. The sum of exp(x - c), of x - c or of its square can be taken about any running
centre, and moved to c at the end. So can each partial sum, when a row is split.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from compiler.ir.domain import LoopDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import (
    Allocation,
    Fusion,
    Operation,
    Scalar,
    Tensor,
    Value,
    as_tensor,
    operations_for,
)
from compiler.ir.operations import apply, apply_to_tensors, compute
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.reductions import STATES
from compiler.ir.rescaling import deviation_scale, unscaled

_UNCHANGING = ("cast", "set", "broadcast", "expand", "squeeze", "reshape", "contiguous")
_Fields = dict[object, dict[str, Tensor]]  # the fields for each (state, tensor, reduced axes)


@dataclass(frozen=True)
class Centred:
    """The terms of a sum, as a function of x - centre. The other fields are as a `Follower`'s."""

    function: str
    x: Tensor
    centre: Tensor  # which broadcasts along the summed axes
    is_rescaled: bool


@dataclass(frozen=True)
class Follower:
    """A sum over a function of x - centre, rewritten so that it need not wait for the centre."""

    tensor: Tensor
    function: str  # of x - centre: "exp", "square" or "sub"
    centre: Value  # with the axes of the sum's result
    fields: Mapping[str, Tensor]
    is_rescaled: bool  # whether x - centre is multiplied by its `deviation_scale` first

    def define(self, parts: Mapping[str, Tensor] | None = None) -> None:
        """Defines the sum in terms of its running state's fields.

        If the row is split, `parts` holds the fields for each part, along one more axis.
        """
        centre, last = self.centre, [self.tensor.rank]
        if parts:
            centre = apply("broadcast", [centre], centre.dtype, last)
        value = _moved(self.function, parts or self.fields, centre, self.is_rescaled)
        if parts:
            value = apply_to_tensors("sum", [value], value.dtype, last)
            value.allocation = Allocation.dense(value.axes)
        name = "set" if value.dtype is self.tensor.dtype else "cast"
        self.tensor.definition = Operation(OPS[name], (value,), (self.tensor,))


def rewrite(fusion: Fusion) -> list[Follower]:
    """Redefines in place each sum that can be computed online, and returns those."""
    made: _Fields = {}
    found = [follower for op in fusion.operations() if (follower := _match(op, made))]
    for follower in found:
        tensor = follower.tensor
        tensor.logical, tensor.loop = tensor.axes, LoopDomain.over(tensor.axes)
        follower.define()
    return found


def _match(operation: Operation, made: _Fields) -> Follower | None:
    """The online form of an op, or None. Sums share their running states through `made`."""
    if (own := centred(operation)) is None:
        return None
    x, centre, dims = own.x, own.centre, operation.dims
    if missing := x.rank - centre.rank:
        centre = apply_to_tensors("broadcast", [centre], centre.dtype, range(missing))
    names = STATES["Exponentials" if own.function == "exp" else "Moments"]
    fields = {name: apply_to_tensors(name, [x], x.dtype, dims) for name in names}
    fields = made.setdefault((names, _stored(x), dims), fields)
    squeezed = apply("squeeze", [centre], centre.dtype, dims)
    return Follower(as_tensor(operation.output), own.function, squeezed, fields, own.is_rescaled)


def centred(operation: Operation) -> Centred | None:
    """What an op sums, if that is a function of x less a centre that comes from x alone."""
    result = operation.output
    if operation.name != "sum" or not result.dtype.is_floating:
        return None
    assert isinstance(result, Tensor)
    function, difference = _function_of(operation.inputs[0])
    if difference is None or not all(isinstance(each, Tensor) for each in difference.inputs):
        return None
    (x, centre), dims = (as_tensor(unscaled(e)) for e in difference.inputs), operation.dims
    is_rescaled = x is not difference.inputs[0]
    while centre.definition and centre.definition.name == "expand":
        centre = centre.definition.tensor_inputs[0]
    kept = tuple(1 if place in dims else size for place, size in enumerate(x.shape))
    if x.shape != operation.tensor_inputs[0].shape or x.size <= result.size:
        return None
    if centre.shape != kept[x.rank - centre.rank :] or centre.size != result.size:
        return None

    # The centre must come from x's own maximum or sum. About any other centre, an infinite x would
    # give NaN where the two passes give infinity.
    def leads(op: Operation, name: str) -> bool:
        is_alike = op.name == name and op.dims == dims
        return is_alike and _stored(unscaled(op.inputs[0])) is _stored(x)

    if function == "exp":
        leader = _through(centre, _UNCHANGING).definition
        is_led = leader is not None and leads(leader, "max")
    else:
        is_led = any(leads(op, "sum") for op in operations_for([centre], lambda v: v is x))
    return Centred(function, x, centre, is_rescaled) if is_led else None


def _function_of(term: Value) -> tuple[str, Operation | None]:
    """The function that a term applies to a difference, and the subtraction if there is one."""

    def subtraction(value: Value) -> Operation | None:
        definition = value.definition
        return definition if definition and definition.name == "sub" else None

    op = term.definition
    match (op.name, op.inputs) if op else None:
        case "exp", (a,):
            return "exp", subtraction(a)
        case "pow", (a, Scalar(constant=2)):
            return "square", subtraction(a)
        case "mul", (a, b) if (first := subtraction(a)) and (second := subtraction(b)):
            pairs = zip(first.inputs, second.inputs, strict=True)
            return "square", first if all(_stored(p) is _stored(q) for p, q in pairs) else None
    return "sub", subtraction(term)


def _moved(function: str, fields: Mapping[str, Value], centre: Value, is_rescaled: bool) -> Value:
    """The sum about `centre`, from the fields of a state that was kept about a running centre."""
    add, sub, mul = (partial(compute, name) for name in ("add", "sub", "mul"))
    if function == "exp":
        return mul(fields["exponentials"], compute("exp", sub(fields["peak"], centre)))
    shift = sub(fields["centre"], centre)
    drift = add(fields["drift"], mul(fields["count"], shift))
    scaled = partial(mul, deviation_scale(centre)) if is_rescaled else lambda value: value
    if function == "sub":  # which has no `squares` in a split row, unless another sum needs them
        return scaled(drift)
    squares, drifts = scaled(scaled(fields["squares"])), scaled(add(fields["drift"], drift))
    shift = scaled(shift)
    moved = compute("abs", add(squares, mul(shift, drifts)))
    return compute("where", apply("isinf", [squares], DataType.Bool), squares, moved)


def _stored(value: Value) -> Value:
    """The value before any cast that only widened it to the type of its arithmetic."""
    op = value.definition
    is_widened = op and op.name == "cast" and op.inputs[0].dtype.widened is value.dtype
    return op.inputs[0] if op and is_widened else value


def _through(value: Value, names: tuple[str, ...]) -> Value:
    while value.definition and value.definition.name in names:
        value = value.definition.inputs[0]
    return value
