"""`@fuse`: traces a plain function over arrays and numbers, once for each kind of call."""

from __future__ import annotations

import copy
import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from compiler.errors import InputError, ProgramError
from compiler.frontend.ops.elementwise import Operand
from compiler.frontend.traced import Traced
from compiler.ir.domain import AxisKind, IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, operations_for
from compiler.ir.movement import VIEWS
from compiler.ir.operations import apply_to_tensors, update
from compiler.passes.concretize import ArraySpec
from compiler.runtime.executor import Definition, Executor
from compiler.runtime.explanation import Explanation
from compiler.runtime.libraries import Array
from compiler.runtime.link import Finish
from compiler.runtime.pipeline import SegmentParams

_IS_TRACING = ContextVar("is_tracing", default=False)


@dataclass(frozen=True)
class _Keywords:
    """Follows a call's arguments, and names the last of them."""

    names: tuple[str, ...]


class Fused:
    """A function that runs as fused kernels. It takes and returns NumPy, CuPy or PyTorch arrays."""

    def __init__(self, function: Callable[..., object]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._executor = Executor(functools.partial(trace, function))

    def __call__(self, *args: object, **kwargs: object) -> Array:
        if _IS_TRACING.get():  # called by another fused function, of which it becomes a part
            return self._function(*args, **kwargs)
        return self._executor.run(_flatten(args, kwargs) if kwargs else args)

    def __get__(self, instance: object, owner: type | None = None) -> Fused:
        code = getattr(self._function, "__code__", None)
        if instance is not None and code and code.co_varnames[:1] == ("self",):
            raise ProgramError(
                "a method cannot be fused, since `self` is no array: fuse a function or a "
                "staticmethod, and pass it the object's arrays"
            )
        return self

    def explain(self, *args: object, **kwargs: object) -> Explanation:
        """How a call with these arguments would run. It builds and launches nothing."""
        return self._executor.explain(_flatten(args, kwargs) if kwargs else args)

    def with_params(self, params: SegmentParams) -> Fused:
        """The same function, with parameters set by hand as `{segment index: {name: value}}`."""
        twin = copy.copy(self)
        twin._executor = Executor(functools.partial(trace, self._function), params)
        return twin

    def _bind(self, *args: object, **kwargs: object) -> tuple[Executor, Sequence[object]]:
        """What a call would run, and on what."""
        return self._executor, _flatten(args, kwargs) if kwargs else args


def fuse(function: Callable[..., object]) -> Fused:
    """Compile a function that is written with operators and `ops`.

    An int or float argument is a run-time value, so changing it compiles nothing. A bool, a string,
    None, an enum, a dtype or a tuple is seen by the trace, which may branch on it.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
    return Fused(function)


def trace(function: Callable[..., object], arguments: Sequence[object]) -> Definition:
    """The graph of a function, for arguments that have an `ArraySpec` in place of each array."""
    pairs = list(map(stand_in_for, arguments))
    inputs, stand_ins = [value for value, _ in pairs], [stand_in for _, stand_in in pairs]
    args, kwargs = list(stand_ins), {}
    if args and isinstance(keywords := args[-1], _Keywords):
        first = len(args) - 1 - len(keywords.names)
        args, kwargs = args[:first], dict(zip(keywords.names, args[first:-1], strict=True))
    token = _IS_TRACING.set(True)
    try:
        result = function(*args, **kwargs)
    finally:
        _IS_TRACING.reset(token)
    updates = {  # the arguments that `+=` or its like changed
        final: update(final, target)
        for target, stand_in in pairs
        if isinstance(target, Tensor) and isinstance(stand_in, Traced)
        if isinstance(final := stand_in._operand.rounded, Tensor) and final is not target
    }
    outputs: list[Tensor] = []
    finish = (lambda _: None) if result is None and updates else _collect_outputs(result, outputs)
    outputs = [_in_updated_memory(output, updates) for output in outputs]
    fusion = Fusion(inputs, [*outputs, *updates.values()])

    def is_read_after(read: int, written: int) -> bool:
        """Whether an argument may be read once another has changed, as eager code would see."""
        stand_in = stand_ins[written]
        assert isinstance(stand_in, Traced)
        assert stand_in._first_write is not None
        later = operations_for(fusion.outputs, {stand_in._first_write.value}.__contains__)
        return any(inputs[read] in operation.inputs for operation in later)

    return Definition(fusion, finish, is_read_after)


def _in_updated_memory(output: Tensor, updates: Mapping[Tensor, Tensor]) -> Tensor:
    """An argument's new value, or a view of that, is returned in the argument's own memory."""
    views, base = [], output
    while base not in updates and (view := base.definition) and view.name in VIEWS:
        views.append(view)
        base = view.tensor_inputs[0]
    if base not in updates:
        return output
    output = updates[base]
    for view in reversed(views):
        output = apply_to_tensors(view.name, [output], output.dtype, view.dims, view.amounts)
    return output


def _flatten(args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, ...]:
    return (*args, *kwargs.values(), _Keywords(tuple(kwargs)))


def stand_in_for(argument: object) -> tuple[Value, object]:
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
            f"a fused function cannot take this {type(argument).__name__}: pass each array as an "
            "argument of its own, beside numbers, bools, strings, dtypes, None and tuples of those"
        )
    return value, Traced(Operand.of(value), is_argument=True)


def _is_static(argument: object) -> bool:
    if isinstance(argument, tuple | list):
        return all(map(_is_static, argument))
    is_plain = isinstance(argument, Number | str | enum.Enum | _Keywords | None)
    return is_plain or DataType.named(argument) is not None


def _collect_outputs(result: object, outputs: list[Tensor]) -> Finish:
    """Append the tensors in `result`, and return what puts arrays in their places."""
    if isinstance(result, Traced) and isinstance(tensor := result._operand.rounded, Tensor):
        outputs.append(tensor)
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
