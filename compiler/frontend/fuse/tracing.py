"""Runs a function on stand-ins for its arguments, which gives its graph."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler.errors import InputError, ProgramError
from compiler.frontend.fuse import values
from compiler.frontend.fuse.packing import Packing, is_intact, unflatten
from compiler.frontend.spellings import spellings_of
from compiler.frontend.traced import TRACE, Trace, Traced, writes
from compiler.ir.array_spec import ArraySpec
from compiler.ir.domain import AxisKind, IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_to_tensors, update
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
    spellings = spellings_of(call.library)
    own = values.home_of(function)
    is_users = functools.cache(lambda package: package == own or not values.is_installed(package))
    token = TRACE.set(state := Trace(call, spellings, is_users))
    try:
        with spellings.active():
            definition = _trace(function, arguments, state)
    finally:
        TRACE.reset(token)
    read = {each for op in definition.fusion.operations() for each in op.inputs}
    constants = {tensor: known for tensor, known in state.constants.items() if tensor in read}
    with spellings.untraced():
        arrays = tuple(map(call.library.upload, constants.values()))
    fusion = Fusion([*state.inputs, *constants], definition.fusion.outputs)
    return replace(definition, fusion=fusion, numbers=arrays, fixed=tuple(sorted(state.fixed)))


def _trace(
    function: Callable[..., object], arguments: Sequence[object], state: Trace
) -> Definition:
    pairs = list(map(_stand_in_for, arguments))
    inputs, stand_ins = [value for value, _ in pairs], [stand_in for _, stand_in in pairs]
    state.inputs = inputs
    for stand_in, real_class in zip(stand_ins, state.call.classes, strict=False):
        if isinstance(stand_in, Traced):
            stand_in._real_class = real_class
    args, kwargs = unflatten(stand_ins)
    result = function(*args, **kwargs)
    if not is_intact((args, kwargs), unflatten(stand_ins)):
        raise ProgramError(
            "a fused function cannot change a list, a dict or an object that it is given, since "
            "its caller would not see that: update an array with += or its like, or return the new "
            "values"
        )
    updates = {  # by the identity of each argument that `+=` or its like changed
        id(stand_in): update(final, target)
        for target, stand_in in pairs
        if isinstance(target, Tensor) and isinstance(stand_in, Traced)
        if isinstance(final := stand_in._operand.rounded, Tensor) and final is not target
    }
    returned: list[Traced] = []
    finish = (lambda _: None) if result is None and updates else _collect_outputs(result, returned)
    outputs = [_output_for(each, updates, state) for each in returned]
    fusion = Fusion(inputs, [*outputs, *updates.values()])

    def is_read_after(read: int, written: int) -> bool:
        """Whether an argument may be read once another has changed, as eager code would see."""
        if read >= len(inputs):  # a constant
            return False
        stand_in = stand_ins[written]
        assert isinstance(stand_in, Traced)
        assert stand_in._first_write is not None
        later = operations_for(fusion.outputs, {stand_in._first_write.value}.__contains__)
        return any(inputs[read] in operation.inputs for operation in later)

    return Definition(fusion, finish, is_read_after)


def _output_for(result: Traced, updates: Mapping[int, Tensor], state: Trace) -> Tensor:
    """The fusion's output for a returned value.

    An argument that was changed in place, or a view of one, is returned in the argument's memory.
    A constant is copied, since the caller may write to it.
    """
    output, steps = as_tensor(result._operand.rounded), result._view.steps if result._view else []
    updated = updates.get(id(writes.base_of(result)))
    if updated is not None and all(step.name != "flip" for step in steps):
        for step in steps:
            updated = apply_to_tensors(step.name, [updated], updated.dtype, step.dims, step.amounts)
        return updated
    base = output
    while base.definition and (base.definition.may_view or base.definition.name == "detach"):
        base = base.definition.tensor_inputs[0]
    is_another = base in state.inputs and not writes.owner(result)._is_argument
    return (
        apply_to_tensors("set", [output], output.dtype)
        if base in state.constants or is_another
        else output
    )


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
    if isinstance(argument, tuple | list) and not isinstance(argument, Packing):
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
