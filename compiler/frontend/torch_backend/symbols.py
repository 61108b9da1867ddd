"""The symbols of a graph with dynamic shapes: which ones a plan is made for, and their values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set

import sympy
import torch
from torch import fx

from compiler.frontend.torch_backend.program import Argument, Geometry, Kind
from compiler.frontend.torch_backend.table import kind_of
from compiler.ir.sizes import Dynamic

NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
UNKNOWN = object()

_MINOR_SHARE = 1 / 3  # of a graph's ops


def is_plain(tensor: Argument) -> bool:
    """Whether it is an ordinary strided tensor, whose memory holds its values as they are."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


def fixed_places(module: fx.GraphModule, left_open: Set[object] = frozenset()) -> set[int]:
    """The places of the arguments that a plan is specialized on.

    They are the tensors, and the ints that some tensor's size depends on, apart from any that
    depend on a symbol in `left_open`.
    """
    sizing = set().union(*map(_symbols_of, module.graph.nodes)) - left_open
    places = set()
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if isinstance(traced := node.meta.get("val"), torch.SymInt):
            places |= {place} if traced.node.expr.free_symbols <= sizing else set()
        elif is_plain(traced) and _symbols_of(node) <= sizing:
            places.add(place)
    return places


def minor_symbols(module: fx.GraphModule) -> set[object]:
    """The symbols that few ops depend on, such as the length of a cache that grows each call."""
    work = [
        node for node in module.graph.nodes if kind_of(node.target) not in (Kind.PYTORCH, Kind.VIEW)
    ]
    uses = Counter(
        symbol
        for node in work
        for symbol in _symbols_of(node).union(*map(_symbols_of, node.all_input_nodes))
    )
    symbols = set().union(*map(_symbols_of, module.graph.nodes))
    return {each for each in symbols if uses[each] < _MINOR_SHARE * len(work)}


def _symbols_of(node: fx.Node) -> set[object]:
    traced = node.meta.get("val")
    tensors = filter(is_plain, traced if isinstance(traced, tuple | list) else [traced])
    sizes = (size for each in tensors for size in _sizes(each) if isinstance(size, torch.SymInt))
    return {symbol for size in sizes for symbol in size.node.expr.free_symbols}


def _sizes(tensor: torch.Tensor) -> tuple[Argument, ...]:
    return *tensor.shape, *tensor.stride(), tensor.storage_offset()


class Bindings:
    """The values of a trace's symbols in one call."""

    def __init__(self) -> None:
        self._bound: dict[object, object] = {}
        self._known: dict[object, object] = {}

    def bind(self, traced: Argument, actual: Argument) -> None:
        """Reads the values of symbols from an argument.

        A size overrides a stride or an offset, which a saved tensor need not have kept.
        """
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
        """The value of a traced number in this call, or `UNKNOWN`.

        A symbolic int becomes `Dynamic`, so that its other values share the kernels.
        """
        if type(traced) not in NUMBERS:
            return traced
        expression = traced.node.expr
        if expression not in self._known:
            number = expression.xreplace(self._bound)
            kind = Dynamic if type(traced) is torch.SymInt else NUMBERS[type(traced)]
            is_known = not getattr(number, "free_symbols", None)
            self._known[expression] = kind(number) if is_known else UNKNOWN
        return self._known[expression]

    def geometry(self, traced: Argument) -> Geometry | None:
        if not is_plain(traced):
            return None
        values = list(map(self.value, _sizes(traced)))
        if any(each is UNKNOWN for each in values):
            return None
        *sizes, offset = map(int, values)
        shape, strides = tuple(sizes[: traced.ndim]), tuple(sizes[traced.ndim :])
        return Geometry(traced.dtype, traced.device, shape, strides, offset)
