"""Imports AOTAutograd's graph as a `Model`, with a formula for each size that varies."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from compiler.frontend.torch_backend.calls import FxCall, ModelBuilder
from compiler.frontend.torch_backend.decompositions import decomposed_names
from compiler.frontend.torch_backend.parts import gpu_tensor
from compiler.frontend.torch_backend.records import copied
from compiler.frontend.torch_backend.rewrites import rewrite
from compiler.frontend.torch_backend.symbols import NUMBERS, UNKNOWN, Bindings, Geometry, is_plain
from compiler.frontend.torch_backend.table import NOT_KNOWN, why_unfit
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Scalar, Tensor, Value
from compiler.ir.model import Foreign, Model, store_with, stored_tensor
from compiler.ir.sizes import example
from compiler.ir.strides import Strides, same_strides
from compiler.ir.symbols import Sizes
from compiler.nested import Nested
from compiler.runtime.arrays.pytorch import has_memory
from compiler.runtime.generalizing import strides_like

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


@dataclass(frozen=True)
class Imported:
    """A model, and what it expects of its arguments, by their positions."""

    model: Model
    device: torch.device
    arrays: dict[int, Geometry]
    numbers: dict[int, int]  # the arguments that are sizes


def bindings_for(
    module: fx.GraphModule, arguments: Sequence[object], places: Sequence[int]
) -> Bindings:
    """The symbols of a graph, as the arguments at these places give them."""
    nodes = module.graph.find_nodes(op="placeholder")
    return Bindings([(nodes[place].meta.get("val"), arguments[place]) for place in places])


def import_graph(
    module: fx.GraphModule,
    arguments: Sequence[object],
    places: Sequence[int],
    sizes: Bindings,
    visible: int | None,
) -> Imported:
    """A graph as a model, for the calls whose arguments at `places` are like these.

    `visible` counts the outputs that reach the user, unless all do.
    """
    device = torch.device("cpu") if (gpu := gpu_tensor(module)) is None else gpu.device
    model = Model([_other(type(each)) for each in arguments])
    imported, builder = Imported(model, device, {}, {}), ModelBuilder(model, device)
    nodes = module.graph.find_nodes(op="placeholder")
    known: dict[fx.Node, Nested] = dict(zip(nodes, model.arguments, strict=True))
    for place in places:
        node, argument = nodes[place], arguments[place]
        if type(traced := node.meta.get("val")) in NUMBERS:
            known[node] = imported.numbers[place] = sizes.value(traced)
        elif _is_readable(argument):
            eager, imported.arrays[place] = _layouts(argument, sizes.geometry(traced), sizes.sizes)
            known[node] = model.arguments[place] = _value(eager, device, _alignment(argument))
            known[node] = _as_traced(builder, known[node], eager, imported.arrays[place].strides)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            known[node] = _constant(constant, device)
            model.constants[known[node]] = constant
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = _results(builder, node, FxCall(node.target, args, kwargs), sizes)
        elif node.op == "output":
            model.returns = list(fx.node.map_arg(node.args[0], known.__getitem__))
    model.visible = len(model.returns) if visible is None else visible
    rewrite(builder)
    return imported


def _is_readable(argument: Nested) -> bool:
    return is_plain(argument) and has_memory(argument)  # a ZeroTensor has none, for one


def _alignment(tensor: Nested) -> int:
    return math.gcd(tensor.data_ptr(), MAX_ALIGNMENT)


def _constant(constant: Nested, device: torch.device) -> Value:
    if not _is_readable(constant):
        return Foreign(reason=NOT_KNOWN)
    return _value(Geometry.of(constant), device, _alignment(constant))


def _layouts(argument: Nested, traced: Geometry | None, sizes: Sizes) -> tuple[Geometry, Geometry]:
    """An argument's layout in the trace, and its real one, both with formulas for what varies.

    Their strides differ when the forward pass has saved it in a layout of ours.
    """
    actual = Geometry.of(argument)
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


def _results(builder: ModelBuilder, node: fx.Node, call: FxCall, sizes: Bindings) -> Nested:
    """Adds a node's call to the model, and returns its results.

    A node whose value is already known, such as a size, adds no call.
    """
    traced, args = node.meta.get("val"), call.args
    if node.target is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if type(traced) in NUMBERS and (number := sizes.value(traced)) is not UNKNOWN:
        return number
    if node.target is torch.ops.aten._assert_tensor_metadata.default or (
        node.target is torch.ops.aten._assert_scalar.default and args[0] is True
    ):
        return None
    is_sequence = isinstance(traced, tuple | list)
    results = [
        _value(tensor, builder.device)
        if (tensor := sizes.geometry(each))
        else _other(NUMBERS.get(type(each)))
        for each in (traced if is_sequence else [traced])
    ]
    if _ends_a_decomposition(node):
        call = FxCall(torch.ops.fusetune.narrowed.default, (args[0], traced.dtype))
    builder.add(replace(call, returns_sequence=True) if is_sequence else call, results)
    return results if is_sequence else results[0]


def _ends_a_decomposition(node: fx.Node) -> bool:
    """Whether a node is the cast back to 16 bits of an op that was decomposed in float32."""
    # By name, since the trace holds a copy of the op.
    if node.target not in _CASTS or str(node.meta.get("original_aten")) not in decomposed_names():
        return False
    source, result = node.args[0].meta["val"], node.meta["val"]
    is_narrowed = source.dtype is torch.float32 and result.dtype in (torch.half, torch.bfloat16)
    return is_narrowed and node.kwargs.keys() <= {"dtype"}
