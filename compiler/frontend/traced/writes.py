"""Follows views and writes in place, so that a graph without them has eager code's values.

A write to a view becomes a new value of the tensor that it views, and each other view is taken
again when it is next read. A reshape is a view only if the strides allow. So where eager code's
values would depend on that, the read is an error.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.errors import ProgramError
from compiler.frontend import traced
from compiler.frontend.ops import lengths as n
from compiler.frontend.traced.context import TRACE
from compiler.frontend.traced.stand_in import Traced
from compiler.ir.building import padded
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Scalar, Tensor, as_tensor
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.views import TO_THE_END, clamped
from compiler.ir.shapes import differ
from compiler.ir.sizes import is_size, typical

WHOLE: tuple[Amount, ...] = (0, TO_THE_END, 1)  # the bounds of a slice
_FEW = 64  # positions of an argument's axis, which a scatter writes without touching the rest


@dataclass(frozen=True)
class Step:
    """One of the ops that always give a view."""

    name: str
    dims: tuple[int, ...] = ()
    amounts: tuple[Amount, ...] = ()

    def applied(self, x: Traced) -> Traced:
        return traced.ops._moved(self.name, x, self.dims, self.amounts)


@dataclass(frozen=True, eq=False)
class View:
    """How a stand-in comes from the one whose memory it shares."""

    base: Traced
    seen: Operand  # the base's value when the view was taken
    last: Step
    before: View | None

    @property
    def steps(self) -> list[Step]:
        found, view = [self.last], self
        while view.before:
            view = view.before
            found.append(view.last)
        return found[::-1]


def base_of(x: Traced) -> Traced:
    return x._view.base if x._view else x


def owner(x: Traced) -> Traced:
    """The stand-in whose memory this one shares, or may share."""
    base = base_of(x)
    return base._maybe_view[0] if base._maybe_view else base


def as_view(view: Traced, of: Traced, step: Step) -> Traced:
    """Notes that a new stand-in shares another's memory, and returns it."""
    view._view = View(base_of(of), base_of(of)._held, step, of._view)
    return view


def as_possible_view(view: Traced, of: Traced) -> Traced:
    view._maybe_view = owner(of), owner(of)._held
    return view


def is_same_view(a: Traced, b: Traced) -> bool:
    steps = (each._view.steps if each._view else [] for each in (a, b))
    return base_of(a) is base_of(b) and operator.eq(*steps)


def refresh(x: Traced) -> None:
    """Takes a view again if its base has been written to."""
    base = base_of(x)
    if base._maybe_view and base._maybe_view[0]._held is not base._maybe_view[1]:
        raise ProgramError(
            "through a reshape, this may share memory with a tensor that was since changed in "
            "place: reshape it again, or write `x = x + y` for `x += y`"
        )
    if x._view and x._view.seen is not base._held:
        x._held = functools.reduce(lambda own, step: step.applied(own), x._view.steps, base)._held
        x._view = replace(x._view, seen=base._held)


def store(target: Traced, value: Traced, role: str) -> Traced:
    """Writes the result of an op in place, which must have the target's shape, and returns that."""
    old, new = as_tensor(target._operand.value), value._operand.value
    fits = (
        isinstance(new, Tensor)
        and new.rank == old.rank
        and not any(map(differ, new.axes, old.axes))
    )
    if not fits or value.dtype.category > target.dtype.category:
        raise ProgramError(f"{role} cannot store a {value} in a {target}")
    write(target, value)
    return target


def write(target: Traced, value: Traced) -> None:
    """Gives a stand-in a value of its shape. Its base and that one's other views then see it."""
    base, steps = base_of(target), target._view.steps if target._view else []
    refresh(target)
    if base._maybe_view and owner(base)._is_argument:
        raise ProgramError(
            "a reshape of an argument cannot be changed in place, since it may be a copy: index "
            "the argument itself, or write `x = x + y` for `x += y`"
        )
    new = own = Traced((value if value.dtype is target.dtype else value.to(target.dtype))._operand)
    wholes = [Traced(base._held)]
    for step in steps[:-1]:
        wholes.append(step.applied(wholes[-1]))
    for step, whole in zip(steps[::-1], wholes[::-1], strict=False):
        new = _put_back(step, whole, new, base._is_argument)
    is_unseen = any(step.name == "detach" for step in steps)
    if is_unseen or ((trace := TRACE.get()) and trace.is_under_no_grad):
        new = _with_the_gradient_of(base, new)
    base._held = new._held
    base._first_write = base._first_write or base._held
    if target._view:
        target._view = replace(target._view, seen=base._held)
        target._held = traced.ops._detached(own._held) if is_unseen else own._held
    if base._maybe_view:  # the tensor that it may view is now as stale as that one's other views
        (source, seen), base._maybe_view = base._maybe_view, None
        source._maybe_view, source._held = (source, seen), replace(seen)


def _with_the_gradient_of(old: Traced, new: Traced) -> Traced:
    """A write that autograd does not see leaves a tensor's history as it was."""
    value = as_tensor(new._held.value)
    while value.definition and value.definition.name == "detach":
        value = value.definition.tensor_inputs[0]
    if not value.dtype.is_inexact:
        return new
    if value.definition is None or value.definition.may_view:
        value = apply_to_tensors("set", [value], value.dtype)
    passing = apply_to_tensors("straight_through", [value, old._held.value], value.dtype)
    return Traced(Operand.of(passing, new.dtype))


def _put_back(step: Step, whole: Traced, part: Traced, is_argument: bool) -> Traced:
    """The value of a tensor after a view of it has been given the value `part`."""
    match step.name:
        case "permute":
            return Step("permute", tuple(map(step.dims.index, range(part.ndim)))).applied(part)
        case "broadcast" | "squeeze":
            return Step("broadcast" if step.name == "squeeze" else "squeeze", step.dims).applied(
                part
            )
        case "flip":
            return step.applied(part)
        case "select":
            (dim,) = step.dims
            position = Step("select", (0,), step.amounts).applied(_positions(whole, dim))
            part = Step("broadcast", step.dims).applied(part)
            if is_argument:
                return traced.ops.index_copy(whole, dim, position, part)
            return traced.ops.where(
                _along(_positions(whole, dim) == position, dim, whole), part, whole
            )
        case "slice":
            return _with_slice(whole, part, step.amounts, is_argument)
        case "expand" if any(map(differ, *(as_tensor(e._held.value).axes for e in (whole, part)))):
            raise ProgramError(
                "an expanded tensor cannot be changed in place, since its elements share memory"
            )
    return part


def _with_slice(
    whole: Traced, part: Traced, amounts: Sequence[Amount], is_argument: bool
) -> Traced:
    ops, tensor = traced.ops, as_tensor(whole._held.value)
    bounds = {dim: tuple(amounts[3 * dim : 3 * dim + 3]) for dim in range(tensor.rank)}
    cut = {dim: own for dim, own in bounds.items() if own != WHOLE}
    spread, masks = as_tensor(part._held.value), []
    for dim, own in cut.items():
        size, length = n.length_of(tensor, dim), n.length_of(spread, dim)
        is_few = (
            is_size(size) and is_size(length) and typical(length) <= min(_FEW, typical(size) // 4)
        )
        if not all(map(is_size, (size, length, *own))) or (
            is_argument and is_few and len(cut) == 1
        ):
            alone, others = (
                tuple(
                    b
                    for axis in bounds
                    for b in (bounds[axis] if (axis == dim) is is_own else WHOLE)
                )
                for is_own in (True, False)
            )
            part = _with_slice(Step("slice", (), alone).applied(whole), part, others, False)
            return ops.index_copy(
                whole, dim, Step("slice", (), own).applied(_positions(whole, dim)), part
            )
    for dim, (start, _, step) in cut.items():
        size, marks = (
            tensor.shape[dim],
            as_tensor(ops.full([spread.shape[dim]], True, DataType.Bool)._held.value),
        )
        assert is_size(start) and is_size(step)  # noqa: PT018
        spread = _spread(spread, dim, clamped(start, size), step, size)
        masks.append(
            _along(ops._result(_spread(marks, 0, clamped(start, size), step, size)), dim, whole)
        )
    if not masks:
        return part
    return ops.where(
        functools.reduce(operator.and_, masks), Traced(Operand.of(spread, part.dtype)), whole
    )


def _spread(part: Tensor, dim: int, start: int, step: int, size: int) -> Tensor:
    """A slice in its place along an axis of `size`, with zeros around it and in its gaps."""
    if step != 1:
        part = apply_to_tensors(
            "dilate", [part, Scalar(part.dtype, 0)], part.dtype, [dim], [int(step)]
        )
    return padded(part, dim, start, size - start - part.shape[dim], 0)


def _positions(x: Traced, dim: int) -> Traced:
    size = n.length_of(as_tensor(x._held.value), dim)
    return traced.ops._result(apply_to_tensors("iota", [], DataType.Int, (), [size]))


def _along(vector: Traced, dim: int, like: Traced) -> Traced:
    return traced.ops.broadcast(vector, [axis != dim for axis in range(like.ndim)])
