"""Reads AOTAutograd's graph as a `Program`, with a formula for each size that varies."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from compiler.frontend.torch_backend.decompositions import decomposed_names
from compiler.frontend.torch_backend.parts import gpu_tensor
from compiler.frontend.torch_backend.program import Argument, Call, Geometry, Kind, Program, Var
from compiler.frontend.torch_backend.symbols import NUMBERS, UNKNOWN, Bindings, is_plain
from compiler.frontend.torch_backend.table import classify, kind_of
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import example, known_divisor
from compiler.ir.symbols import Sizes
from compiler.runtime.arrays.pytorch import has_memory
from compiler.runtime.generalizing import strides_like

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def bindings_for(
    module: fx.GraphModule, arguments: Sequence[object], places: Sequence[int]
) -> Bindings:
    """The symbols of a graph, as the arguments at these places give them."""
    nodes = module.graph.find_nodes(op="placeholder")
    return Bindings([(nodes[place].meta.get("val"), arguments[place]) for place in places])


def read(
    module: fx.GraphModule,
    arguments: Sequence[object],
    places: Sequence[int],
    sizes: Bindings,
    visible: int | None,
) -> Program:
    """A graph as a program, for the calls whose arguments at `places` are like these."""
    nodes = module.graph.find_nodes(op="placeholder")
    traced = [node.meta.get("val") for node in nodes]
    inputs = [
        Var(number=type(each) if type(each) in NUMBERS.values() else None) for each in arguments
    ]
    device = torch.device("cpu") if (gpu := gpu_tensor(module)) is None else gpu.device
    program, known = Program(device, inputs, {}, [], [], 0), dict[fx.Node, Argument]()
    for place in places:
        if type(traced[place]) in NUMBERS:
            known[nodes[place]] = program.numbers[place] = sizes.value(traced[place])
        else:
            inputs[place] = _given(arguments[place], sizes.geometry(traced[place]), sizes.sizes)
    known = dict(zip(nodes, inputs, strict=True)) | known
    for node in module.graph.nodes:
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            known[node] = _given(constant, None, {})
            program.constants[known[node]] = constant
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = _results(program, node, args, kwargs, sizes)
        elif node.op == "output":
            program.outputs = list(fx.node.map_arg(node.args[0], known.__getitem__))
    for draw, call in enumerate(each for each in program.calls if each.kind is Kind.RANDOM):
        call.draw = draw
    program.visible = len(program.outputs) if visible is None else visible
    return program


def _given(argument: Argument, traced: Geometry | None, sizes: Sizes) -> Var:
    """The variable for an input or a constant.

    Its strides may differ from the `traced` ones, as when the forward pass saved it in our layout.
    """
    if not is_plain(argument) or not has_memory(argument):  # a ZeroTensor has none, for one
        return Var()
    actual, alignment = Geometry.of(argument), math.gcd(argument.data_ptr(), MAX_ALIGNMENT)
    if traced is None or tuple(map(example, traced.shape)) != actual.shape:
        return Var(actual, alignment=alignment)
    inferred = strides_like(actual.strides, traced.shape, sizes, actual.strides.__getitem__)
    choices = zip(traced.strides, actual.strides, inferred, strict=True)
    strides = tuple(own if example(own) == real else other for own, real, other in choices)
    eager = replace(traced, dtype=actual.dtype, device=actual.device)
    return Var(eager, strides=strides, alignment=alignment)


def _results(
    program: Program, node: fx.Node, args: Argument, kwargs: Argument, sizes: Bindings
) -> Argument:
    """Adds a node's call to the program, and returns its results.

    A node whose value is already known, such as a size, adds no call.
    """
    traced = node.meta.get("val")
    if node.target is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if type(traced) in NUMBERS and (number := sizes.value(traced)) is not UNKNOWN:
        return number
    if node.target is torch.ops.aten._assert_tensor_metadata.default or (
        node.target is torch.ops.aten._assert_scalar.default and args[0] is True
    ):
        return None
    is_unpacked = isinstance(traced, tuple | list)
    results = [
        Var(sizes.geometry(each), number=NUMBERS.get(type(each)))
        for each in (traced if is_unpacked else [traced])
    ]
    call = Call(node.target, args, kwargs, results, is_unpacked)
    if _ends_a_decomposition(node):
        call = Call(torch.ops.fusetune.narrowed.default, (args[0], traced.dtype), {}, results)
    classify(call, program.device)
    _note_sharing(call)
    program.calls.append(call)
    return results if is_unpacked else results[0]


def _ends_a_decomposition(node: fx.Node) -> bool:
    """Whether a node is the cast back to 16 bits of an op that was decomposed in float32."""
    # By name, since the trace holds a copy of the op.
    if node.target not in _CASTS or str(node.meta.get("original_aten")) not in decomposed_names():
        return False
    source, result = node.args[0].meta["val"], node.meta["val"]
    is_narrowed = source.dtype is torch.float32 and result.dtype in (torch.half, torch.bfloat16)
    return is_narrowed and node.kwargs.keys() <= {"dtype"}


def _note_sharing(call: Call) -> None:
    """Records which operand's memory a call's results share, and so how they are aligned."""
    schema = getattr(call.op, "_schema", None)
    is_alias = schema is not None and any(each.alias_info for each in schema.returns)
    is_view = kind_of(call.op) is Kind.VIEW  # an "unsafe" one's schema lies
    if not call.operands or not (is_alias or is_view):
        return
    operand = next(iter(call.written or call.operands))
    for result in call.results:
        if call.kind in (Kind.VIEW, Kind.UPDATE):
            result.viewed = operand
        else:
            result.aliased = operand
        if result.eager and operand.eager:
            first, second = (
                each.offset * each.dtype.itemsize for each in (result.eager, operand.eager)
            )
            result.alignment = known_divisor(operand.alignment, first - second)
        elif result.eager:
            result.alignment = result.eager.dtype.itemsize
