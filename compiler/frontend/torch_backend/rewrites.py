"""Rewrites a program's calls, before it is cut into regions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from compiler.frontend.torch_backend.program import (
    Argument,
    Call,
    Geometry,
    Kind,
    Program,
    Text,
    Var,
    map_vars,
    readers_of,
)
from compiler.frontend.torch_backend.table import classify, kind_of
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import dynamic

aten = torch.ops.aten

_IN_PLACE: dict[object, Callable[..., Argument]] = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_PURE = (Kind.VIEW, Kind.SOURCE, Kind.POINTWISE, Kind.MOVEMENT, Kind.REDUCTION, Kind.NORMALIZATION)


def rewrite(program: Program) -> None:
    """Restores writes in place, simplifies some calls, and drops repeated and unused ones."""
    _write_in_place(program)
    _leave_shared_writes(program)
    calls, program.calls = program.calls, []
    for call in calls:
        if call.kind is Kind.MATMUL and call.op is aten.addmm.default:
            _as_linear(program, call)
        elif call.op is aten.sum.dim_IntList and call.kind is Kind.REDUCTION:
            _sum_one_hot(program, call)
        program.calls.append(call)
    _merge_repeats(program)
    _drop_unused(program)


def added(program: Program, op: object, args: tuple[Argument, ...], result: Geometry) -> Var:
    """Appends a call that is not the user's to the program, and returns its result."""
    call = Call(op, args, {}, [Var(result)], is_added=True)
    classify(call, program.device)
    program.calls.append(call)
    return call.result


def _become(call: Call, op: object, *args: Argument) -> None:
    call.op, call.args, call.kwargs = op, args, {}
    call.substitute(lambda var: var)


def _write_in_place(program: Program) -> None:
    """Turns an update such as `cache[i] = x` back into a write in place, where that is safe.

    The trace makes it a changed copy of the whole cache, and then copies that back.
    """
    readers, returned = readers_of(program.calls), {each.memory for each in program.returned()}
    places = {call: place for place, call in enumerate(program.calls)}
    shared = program.shared()
    dropped = set()
    for copy in (call for call in program.calls if call.op is aten.copy_.default):
        target, changed = copy.args[:2]
        change = changed.call
        if change is None or change.op not in _IN_PLACE or change.args[0] is not target:
            continue
        is_read_later = any(places[r] > places[change] and r is not copy for r in readers[target])
        is_operand = any(each.memory is target for each in change.operands[1:])
        is_alike = target.eager and changed.eager and changed.eager.matches(target.strides)
        if is_alike and not (
            is_read_later or is_operand or target in shared or changed in returned
        ):
            change.op, changed.aliased = _IN_PLACE[change.op], target
            changed.alignment = target.alignment
            dropped.add(copy)
    program.calls = [call for call in program.calls if call not in dropped]
    for copy in dropped:
        copy.result.viewed = copy.args[0]


def _leave_shared_writes(program: Program) -> None:
    """Leaves an update to PyTorch if its target has an alias, or if its result is read.

    A fusion takes its inputs for distinct tensors, and reads only their old values.
    """
    shared = program.shared()
    read = {operand for call in program.calls for operand in call.operands}
    for call in program.calls:
        if call.kind is Kind.UPDATE and (call.args[0] in shared or call.result in read):
            call.kind, call.refusal = (
                Kind.PYTORCH,
                "another tensor shares the memory that it writes",
            )
            call.result.viewed, call.result.aliased = None, call.args[0]


def _as_linear(program: Program, call: Call) -> None:
    """Rewrites `addmm` as `linear`.

    The weight then reaches the matmul as it is stored, with no view to undo at each call.
    """
    bias, x, weight = call.args
    own = weight.geometry
    flipped = replace(own, shape=own.shape[::-1], strides=own.strides[::-1])
    view = added(program, aten.t.default, (weight,), flipped)
    view.viewed, view.alignment = weight, weight.alignment
    _become(call, aten.linear.default, x, view, bias)


def _args_of(var: Argument, op: object) -> Argument:
    """The arguments of the call that made `var`, if we generate that call and it is of `op`."""
    call = var.call if isinstance(var, Var) else None
    return call.args if call and call.op is op and not call.refusal else None


def _sum_one_hot(program: Program, call: Call) -> None:
    """Rewrites `where(arange(n) == target, g, 0).sum(1)` to need no reduction.

    The sum is `g` wherever `target` is in range. Cross-entropy's gradient has this pattern.
    """
    terms, result = call.args[0], call.result.geometry
    hits = (_args_of(terms, aten._to_copy.default) or [terms])[0]
    is_hit, value, zero = _args_of(hits, aten.where.self) or [None] * 3
    classes, target = _args_of(is_hit, aten.eq.Tensor) or [None] * 2
    shape = terms.geometry.shape
    if len(shape) != 2 or _args_of(classes, aten.arange.default) != shape[1:] or shape[1] == 1:
        return
    by_row = (result, *(getattr(each, "eager", None) for each in (target, value)))
    if not all(each and each.shape == (shape[0], 1) for each in by_row):
        return
    is_zero = _args_of(zero, aten.scalar_tensor.default) == (0,)
    if is_zero and target.geometry.dtype is torch.int64 and result.dtype == terms.geometry.dtype:
        is_counted = _within(program, target, 0, shape[1])
        own = result.contiguous(result.shape, hits.geometry.dtype)
        total = added(program, aten.where.self, (is_counted, value, zero), own)
        _become(call, torch.ops.prims.convert_element_type.default, total, result.dtype)
        call.kind = Kind.POINTWISE


def _within(program: Program, index: Var, low: int, high: int) -> Var:
    flags = index.geometry.contiguous(index.geometry.shape, torch.bool)
    above = added(program, aten.ge.Scalar, (index, dynamic(low)), flags)
    below = added(program, aten.lt.Scalar, (index, dynamic(high)), flags)
    return added(program, aten.logical_and.default, (above, below), flags)


def _merge_repeats(program: Program) -> None:
    """Merges equal calls, and drops copies that change nothing.

    Examples are a mask that each layer converts, and the copy that dropout is outside training. A
    tensor that the user gets, or that a call writes to, keeps its own memory.
    """
    changed = {each.memory for call in program.calls for each in call.written}
    kept = changed | {each.memory for each in program.returned(visible_only=True)}
    saved = {each.memory for each in program.returned()}
    outside = {*kept, *program.inputs}  # which the user may change before the backward pass
    twins: dict[Var, Var] = {}
    first: dict[object, Call] = {}
    calls, program.calls = program.calls, []
    for call in calls:
        if any(each in twins for each in call.operands):
            call.substitute(lambda var: twins.get(var, var))
            for result in call.results:
                result.viewed = result.viewed and twins.get(result.viewed, result.viewed)
                result.aliased = result.aliased and twins.get(result.aliased, result.aliased)
        is_steady = all(each.memory not in changed for each in call.operands)
        if call.kind in _PURE and is_steady and kept.isdisjoint(call.results):
            if _changes_nothing(call) and (
                call.result not in saved or call.operands[0].memory not in outside
            ):
                twins[call.result] = call.operands[0]
                continue
            text = repr(map_vars((call.args, call.kwargs), lambda var: Text(id(var))))
            earlier = first.setdefault((call.op, text, call.result.eager), call)
            if earlier is not call:
                twins.update(zip(call.results, earlier.results, strict=True))
                continue
        program.calls.append(call)
    program.outputs = map_vars(program.outputs, lambda var: twins.get(var, var))


def _changes_nothing(call: Call) -> bool:
    if call.op not in (aten.clone.default, aten._to_copy.default):
        return False
    source = call.operands[0]
    return call.result.eager == source.eager and source.alignment == MAX_ALIGNMENT


def _drop_unused(program: Program) -> None:
    used, calls = set(program.returned()), []
    for call in reversed(program.calls):
        if kind_of(call.op) not in _PURE or not used.isdisjoint(call.results):
            used.update(call.operands)
            calls.append(call)
    program.calls = calls[::-1]
