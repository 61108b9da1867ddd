"""Imports the snapshot of a graph as a `Model`, with a formula for each size that varies."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType

import torch

from compiler.frontend.torch_backend.calls import FxCall, ModelBuilder
from compiler.frontend.torch_backend.records import copied
from compiler.frontend.torch_backend.rewrites import rewrite
from compiler.frontend.torch_backend.snapshot import Snapshot, with_values
from compiler.frontend.torch_backend.symbols import (
    NUMBERS,
    UNKNOWN,
    Bindings,
    Geometry,
    TracedNumber,
    is_plain,
)
from compiler.frontend.torch_backend.table import NOT_KNOWN, why_unfit
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Scalar, Tensor, Value
from compiler.ir.model import Foreign, Model, store_with, stored_tensor
from compiler.ir.sizes import example
from compiler.ir.strides import Strides, same_strides
from compiler.ir.symbols import Sizes
from compiler.nested import Nested
from compiler.passes.model.groups import group
from compiler.runtime.arrays.pytorch import has_memory
from compiler.runtime.generalizing import strides_like


@dataclass(frozen=True)
class Example:
    """All that the importer reads of a real argument or constant."""

    kind: type | None  # if it is a Python number, or None in place of a gradient of zeros
    value: int | Geometry | None = None  # if it is an int or a plain tensor
    alignment: int | None = None  # if it is a tensor that kernels can read

    @staticmethod
    def of(real: Nested) -> Example:
        if is_plain(real):
            alignment = math.gcd(real.data_ptr(), MAX_ALIGNMENT) if has_memory(real) else None
            return Example(None, Geometry.of(real), alignment)  # a ZeroTensor has no memory
        kind = type(real) if type(real) in (*NUMBERS.values(), NoneType) else None
        return Example(kind, real if isinstance(real, int) else None)


@dataclass(frozen=True)
class Imported:
    """A model, and what it expects of its arguments, by their positions."""

    model: Model
    arrays: dict[int, Geometry]
    numbers: dict[int, int]  # the arguments that are sizes


def bindings_for(graph: Snapshot, arguments: Sequence[Example], places: Sequence[int]) -> Bindings:
    """The symbols of a graph, as the arguments at these places give them."""
    return Bindings([(graph.inputs[place], arguments[place].value) for place in places])


def import_graph(
    graph: Snapshot,
    constants: Sequence[Example],
    arguments: Sequence[Example],
    places: Sequence[int],
    sizes: Bindings,
    visible: int | None,
) -> Imported:
    """A graph as a model, for the calls whose arguments at `places` are like these.

    The model has each constant's number in place of its value. `visible` counts the outputs that
    reach the user, unless all do.
    """
    model, device = Model([_other(each.kind) for each in arguments]), graph.device
    imported, builder = Imported(model, {}, {}), ModelBuilder(model, device)
    known: list[Nested] = [*model.arguments]
    for place in places:
        traced, given = graph.inputs[place], arguments[place]
        if type(traced) is TracedNumber:
            known[place] = imported.numbers[place] = sizes.value(traced)
        elif given.alignment and isinstance(given.value, Geometry):
            eager, real = _layouts(given.value, sizes.geometry(traced), sizes.sizes)
            imported.arrays[place] = real
            model.arguments[place] = _value(eager, device, given.alignment)
            known[place] = _as_traced(builder, model.arguments[place], eager, real.strides)
        elif given.kind is NoneType and (gradient := sizes.geometry(traced)):
            known[place] = _zeros(builder, gradient)
    for number, constant in enumerate(constants):
        known.append(_constant(constant, device))
        model.constants[known[-1]] = number
    groups = []
    for name, calls in itertools.groupby(graph.calls, lambda call: call.group):
        start = len(model.body)
        for call in calls:
            args, kwargs = with_values((call.args, call.kwargs), known.__getitem__)
            known.append(_results(builder, call.result, FxCall(call.target, args, kwargs), sizes))
        groups += [model.body[start:]] if name else []
    model.returns = list(with_values(graph.outputs, known.__getitem__))
    model.visible = len(model.returns) if visible is None else visible
    group(model, groups)
    rewrite(builder)
    return imported


def _constant(constant: Example, device: torch.device) -> Value:
    if constant.alignment and isinstance(constant.value, Geometry):
        return _value(constant.value, device, constant.alignment)
    return Foreign(reason=NOT_KNOWN)


def _layouts(actual: Geometry, traced: Geometry | None, sizes: Sizes) -> tuple[Geometry, Geometry]:
    """An argument's layout in the trace, and its real one, both with formulas for what varies.

    Their strides differ when the forward pass has saved it in a layout of ours.
    """
    if traced is None or tuple(map(example, traced.shape)) != actual.shape:
        return actual, actual
    inferred = strides_like(actual.strides, traced.shape, sizes, actual.strides.__getitem__)
    choices = zip(traced.strides, actual.strides, inferred, strict=True)
    strides = tuple(own if example(own) == real else other for own, real, other in choices)
    eager = replace(traced, dtype=actual.dtype, device=actual.device)
    return eager, replace(eager, strides=strides)


def _as_traced(builder: ModelBuilder, given: Value, traced: Geometry, strides: Strides) -> Value:
    """The value for an argument that comes with these strides, which may not be the trace's.

    Our kernels read it as it lies. If they cannot, PyTorch copies it to the trace's strides.
    """
    if isinstance(given, Tensor) and not why_unfit(given):
        store_with(given, strides)
        return given
    if same_strides(traced.shape, strides, traced.strides):
        return given
    copy = _value(traced, builder.device)
    builder.add(FxCall(copied, (given, traced.strides)), [copy], "it has other strides than traced")
    return copy


def _zeros(builder: ModelBuilder, like: Geometry) -> Value:
    """The gradient of an output that was not used. A kernel that reads it has it as a constant."""
    empty, zeros = (_value(replace(like, offset=0), builder.device) for _ in range(2))
    layout, place = (like.shape, like.strides), {"dtype": like.dtype, "device": like.device}
    builder.add(FxCall(torch.ops.aten.empty_strided.default, layout, place, is_added=True), [empty])
    builder.add(FxCall(torch.ops.aten.zeros_like.default, (empty,), is_added=True), [zeros])
    return zeros


def _value(tensor: Geometry, device: torch.device, alignment: int = MAX_ALIGNMENT) -> Value:
    """The value for a plain tensor in a graph that runs on `device`."""
    if tensor.device != device:
        reason = f"a tensor is on {tensor.device}, and the rest of the graph on {device}"
        if tensor.shape or tensor.dtype.is_complex:
            return Foreign(reason=reason)
        dtype = DataType.Double if tensor.dtype.is_floating_point else DataType.Int
        return Foreign(dtype, reason=reason)
    if (known := DataType.named(tensor.dtype)) is None:
        start = tensor.offset * tensor.dtype.itemsize
        return Foreign(reason=f"fusetune has no {tensor.dtype}", alignment=alignment, start=start)
    return stored_tensor(known, tensor.shape, tensor.strides, alignment, tensor.offset)


def _other(kind: type | None) -> Value:
    """The value for anything but a plain tensor of known sizes, from its Python type."""
    if kind in NUMBERS.values():
        return Scalar(DataType.Double if kind is float else DataType.Int)
    return Foreign(reason=NOT_KNOWN)


def _results(builder: ModelBuilder, traced: Nested, call: FxCall, sizes: Bindings) -> Nested:
    """Adds a call to the model, and returns its results, which the trace has as `traced`.

    A call whose value is already known, such as a size, is not added.
    """
    op, args = call.op, call.args
    if op is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if type(traced) is TracedNumber and (number := sizes.value(traced)) is not UNKNOWN:
        return number
    if op is torch.ops.aten._assert_tensor_metadata.default or (
        op is torch.ops.aten._assert_scalar.default and args[0] is True
    ):
        return None
    is_sequence = isinstance(traced, tuple)
    results = [
        _value(tensor, builder.device)
        if (tensor := sizes.geometry(each))
        else _other(each.kind if type(each) is TracedNumber else None)
        for each in (traced if is_sequence else [traced])
    ]
    builder.add(replace(call, returns_sequence=True) if is_sequence else call, results)
    return results if is_sequence else results[0]
