"""Runs a function on stand-ins for its arguments, which gives its graph."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Mapping, Sequence

from compiler.errors import InputError, ProgramError
from compiler.frontend.fuse.packing import Packing, is_intact, unflatten
from compiler.frontend.traced import TRACED_CALL, Traced
from compiler.ir.array_spec import ArraySpec
from compiler.ir.domain import AxisKind, IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_to_tensors, update
from compiler.ir.ops.record import Movement, Viewing
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import NumPy
from compiler.runtime.linker import Definition
from compiler.runtime.runner import Finish


def trace(
    function: Callable[..., object], arguments: Sequence[object], call: Call | None = None
) -> Definition:
    """The graph of a function, for arguments that have an `ArraySpec` in place of each array.

    Without a real `call` that they describe, the arrays count as NumPy's.
    """
    call = call or Call(NumPy(None), tuple(arguments))
    token = TRACED_CALL.set(call)
    try:
        return _trace(function, arguments, call)
    finally:
        TRACED_CALL.reset(token)


def _trace(function: Callable[..., object], arguments: Sequence[object], call: Call) -> Definition:
    pairs = list(map(_stand_in_for, arguments))
    inputs, stand_ins = [value for value, _ in pairs], [stand_in for _, stand_in in pairs]
    for stand_in, real_class in zip(stand_ins, call.classes, strict=False):
        if isinstance(stand_in, Traced):
            stand_in._real_class = real_class
    args, kwargs = unflatten(stand_ins)
    result = function(*args, **kwargs)
    if not is_intact((args, kwargs), unflatten(stand_ins)):
        raise ProgramError(
            "a fused function cannot change a list or a dict that it is given, since its caller "
            "would not see that: update an array with += or its like, or return the new values"
        )
    updates = {  # the arguments that `+=` or its like changed
        final: update(final, target)
        for target, stand_in in pairs
        if isinstance(target, Tensor) and isinstance(stand_in, Traced)
        if isinstance(final := stand_in._operand.rounded, Tensor) and final is not target
    }
    returned: list[Traced] = []
    finish = (lambda _: None) if result is None and updates else _collect_outputs(result, returned)
    outputs = [_in_updated_memory(each, updates) for each in returned]
    fusion = Fusion(inputs, [*outputs, *updates.values()])
    is_tracked = any(isinstance(e, Traced) and e._is_tracked for e in (*returned, *stand_ins))
    is_detached = call.library.tracks_gradients() and not is_tracked

    def is_read_after(read: int, written: int) -> bool:
        """Whether an argument may be read once another has changed, as eager code would see."""
        stand_in = stand_ins[written]
        assert isinstance(stand_in, Traced)
        assert stand_in._first_write is not None
        later = operations_for(fusion.outputs, {stand_in._first_write.value}.__contains__)
        return any(inputs[read] in operation.inputs for operation in later)

    return Definition(fusion, finish, is_read_after, is_detached)


def _in_updated_memory(result: Traced, updates: Mapping[Tensor, Tensor]) -> Tensor:
    """The fusion's output for a returned value.

    An argument that was changed in place, or a view of one, is returned in the argument's memory.
    """
    output = result._operand.rounded
    assert isinstance(output, Tensor)
    views, base = [], output
    while base not in updates and (view := base.definition) and _always_views(view):
        views.append(view)
        base = view.tensor_inputs[0]
    if base not in updates:
        return output
    output = updates[base]
    for view in reversed(views):
        output = apply_to_tensors(view.name, [output], output.dtype, view.dims, view.amounts)
    return output


def _always_views(op: Operation) -> bool:
    return isinstance(op.kind, Movement) and op.kind.viewing is Viewing.ALWAYS


def _stand_in_for(argument: object) -> tuple[Value, object]:
    """The fusion's input for an argument, and what the function gets in its place."""
    value: Value
    if isinstance(argument, ArraySpec):
        kinds = [AxisKind.BROADCAST if size == 1 else AxisKind.ITERATION for size in argument.shape]
        value = Tensor(argument.dtype, tuple(map(IterDomain, argument.shape, kinds)))
    elif isinstance(argument, Number) and not isinstance(argument, bool | enum.Enum):
        value = Scalar(DataType.of_number(argument))
    elif _is_static(argument):
        return Scalar(DataType.Bool), argument  # an input that nothing reads
    else:
        raise InputError(
            f"a fused function cannot take this {type(argument).__name__}: it takes arrays, "
            "numbers, bools, strings, dtypes and None, and lists, tuples and dicts of those"
        )
    return value, Traced(Operand.of(value), is_argument=True)


def _is_static(argument: object) -> bool:
    """Whether the trace sees an argument's own value, and not a stand-in."""
    if isinstance(argument, tuple | list):
        return all(map(_is_static, argument))
    is_plain = isinstance(argument, Number | str | enum.Enum | Packing | None)
    return is_plain or DataType.named(argument) is not None


def _collect_outputs(result: object, outputs: list[Traced]) -> Finish:
    """Appends the tensors in `result` to `outputs`.

    Returns a function that rebuilds `result` from the arrays that a call gives for those outputs.
    """
    if isinstance(result, Traced) and result._is_tensor:
        outputs.append(result)
        return operator.itemgetter(len(outputs) - 1)
    if isinstance(result, dict) and result:
        entries = {key: _collect_outputs(value, outputs) for key, value in result.items()}
        return lambda arrays: {key: place(arrays) for key, place in entries.items()}
    if isinstance(result, tuple | list) and result:
        is_flat = not outputs and all(isinstance(item, Traced) for item in result)
        places = [_collect_outputs(item, outputs) for item in result]
        make = getattr(type(result), "_make", type(result))  # a named tuple has _make
        if is_flat and len(places) > 1 and make is tuple:
            return operator.itemgetter(*range(len(places)))
        return lambda arrays: make([place(arrays) for place in places])
    found = "a number" if isinstance(result, Traced) else repr(result)
    raise ProgramError(f"a fused function must return tensors that it computed, not {found}")
