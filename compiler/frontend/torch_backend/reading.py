"""Reads AOTAutograd's graph as a `Program`, at the sizes and strides of one call's arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import sympy
import torch
from torch import fx

from compiler.frontend.torch_backend.program import Argument, Call, Geometry, Kind, Program, Var
from compiler.frontend.torch_backend.table import classify
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import Dynamic

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_UNKNOWN = object()


def sizing_places(module: fx.GraphModule) -> set[int]:
    """The places of the int arguments on which some tensor's sizes or strides depend."""
    symbols: set[object] = set()
    for node in module.graph.nodes:
        traced = node.meta.get("val")
        for each in traced if isinstance(traced, tuple | list) else [traced]:
            for size in _sizes(each) if is_plain(each) else ():
                symbols |= size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
    inputs = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return {
        place
        for place, traced in enumerate(inputs)
        if isinstance(traced, torch.SymInt) and traced.node.expr.free_symbols <= symbols
    }


def is_plain(tensor: Argument) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


def read(
    module: fx.GraphModule, arguments: Sequence[object], sizing: set[int], visible: int | None
) -> Program:
    nodes = module.graph.find_nodes(op="placeholder")
    sizes = _Sizes()
    for place, (node, argument) in enumerate(zip(nodes, arguments, strict=True)):
        if place in sizing or is_plain(argument):
            sizes.bind(node.meta.get("val"), argument)
    inputs = [
        _given(argument, sizes.geometry(node.meta.get("val")))
        for node, argument in zip(nodes, arguments, strict=True)
    ]
    known: dict[fx.Node, Argument] = dict(zip(nodes, inputs, strict=True))
    known |= {nodes[place]: sizes.value(nodes[place].meta["val"]) for place in sizing}

    program = Program(_device_of(module), inputs, {}, [], [], 0)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(module)
            known[node] = _given(constant, None)
            program.constants[known[node]] = constant
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = _results(program, node, args, kwargs, sizes)
        elif node.op == "output":
            program.outputs = list(fx.node.map_arg(node.args[0], known.__getitem__))
    program.visible = len(program.outputs) if visible is None else visible
    return program


def _device_of(module: fx.GraphModule) -> torch.device:
    """The first GPU that the graph uses, if it uses one."""
    traced = (node.meta.get("val") for node in module.graph.nodes)
    devices = (each.device for each in traced if isinstance(each, torch.Tensor))
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))


def _given(argument: Argument, traced: Geometry | None) -> Var:
    """What the forward pass saved may lie otherwise than it did in the trace."""
    if not is_plain(argument):
        return Var(number=type(argument) if type(argument) in _SYMBOLIC.values() else None)
    actual = eager = Geometry.of(argument)
    if traced is not None and traced.shape == actual.shape:
        eager = replace(actual, strides=traced.strides, offset=traced.offset)
    alignment = math.gcd(argument.data_ptr(), MAX_ALIGNMENT)
    return Var(eager, strides=actual.strides, alignment=alignment)


def _results(
    program: Program, node: fx.Node, args: Argument, kwargs: Argument, sizes: _Sizes
) -> Argument:
    traced = node.meta.get("val")
    if node.target is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if type(traced) in _SYMBOLIC and (number := sizes.value(traced)) is not _UNKNOWN:
        return number
    if node.target is torch.ops.aten._assert_tensor_metadata.default or (
        node.target is torch.ops.aten._assert_scalar.default and args[0] is True
    ):
        return None
    is_unpacked = isinstance(traced, tuple | list)
    results = [
        Var(sizes.geometry(each), number=_SYMBOLIC.get(type(each)))
        for each in (traced if is_unpacked else [traced])
    ]
    call = Call(node.target, args, kwargs, results, is_unpacked)
    classify(call, program.device)
    _note_sharing(call)
    program.calls.append(call)
    return results if is_unpacked else results[0]


def _note_sharing(call: Call) -> None:
    schema = getattr(call.op, "_schema", None)
    is_alias = schema is not None and any(each.alias_info for each in schema.returns)
    if not call.operands or not (is_alias or call.kind is Kind.VIEW):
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
            result.alignment = math.gcd(operand.alignment, first - second)
        elif result.eager:
            result.alignment = result.eager.dtype.itemsize


def _sizes(tensor: torch.Tensor) -> tuple[Argument, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


class _Sizes:
    """The values of a trace's symbols in one call."""

    def __init__(self) -> None:
        self._bound: dict[object, object] = {}
        self._known: dict[object, object] = {}

    def bind(self, traced: Argument, actual: Argument) -> None:
        """Sizes come before strides, which a saved tensor need not have kept."""
        pairs = [(traced, actual)]
        if is_plain(traced):
            pairs = list(zip(_sizes(traced), _sizes(actual), strict=False))
        for place, (size, value) in enumerate(pairs):
            is_size = not is_plain(traced) or place < traced.ndim
            if isinstance(size, torch.SymInt) and (expression := size.node.expr).free_symbols:
                if is_size:
                    self._bound[expression] = sympy.Integer(value)
                elif expression.is_Symbol:
                    self._bound.setdefault(expression, sympy.Integer(value))

    def value(self, traced: Argument) -> Argument:
        """An int that varies is `Dynamic`, so that its other values share the kernels."""
        if type(traced) not in _SYMBOLIC:
            return traced
        expression = traced.node.expr
        if expression not in self._known:
            number = expression.xreplace(self._bound)
            kind = Dynamic if type(traced) is torch.SymInt else _SYMBOLIC[type(traced)]
            is_known = not getattr(number, "free_symbols", None)
            self._known[expression] = kind(number) if is_known else _UNKNOWN
        return self._known[expression]

    def geometry(self, traced: Argument) -> Geometry | None:
        if not is_plain(traced):
            return None
        values = list(map(self.value, _sizes(traced)))
        if any(each is _UNKNOWN for each in values):
            return None
        *sizes, offset = map(int, values)
        shape, strides = tuple(sizes[: traced.ndim]), tuple(sizes[traced.ndim :])
        return Geometry(traced.dtype, traced.device, shape, strides, offset)
