"""Adds PyTorch's calls to a model, and says of each what the compiler's passes must know."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx.experimental.sym_node import METHOD_TO_OPERATOR

from compiler.frontend.torch_backend.capturable import why_not_captured
from compiler.frontend.torch_backend.records import AtenCall, AtenOp, name_of
from compiler.frontend.torch_backend.table import TABLE, family_in_table, why_refused, why_unfit
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.model import (
    Foreign,
    Model,
    aliased,
    elements,
    family,
    store_with,
    stored_tensor,
    written,
)
from compiler.ir.ops.imported import SHARING, Arguments, Family
from compiler.ir.sizes import is_size, known_divisor
from compiler.ir.strides import dense_strides, is_dense, order_of
from compiler.nested import Nested, leaves, map_leaves

aten = torch.ops.aten

_GROUPS = {aten.convolution.default: 8, aten.convolution_backward.default: 9}  # where `groups` is
# ATen ops with these words in their names are known to give results with memory of their own.
_FRESH = ("convolution", "attention", "embedding", "pool", "upsample", "cum")
# The functions with which a trace computes on Python's numbers, such as `operator.truediv`.
_ARITHMETIC = frozenset(METHOD_TO_OPERATOR.values())


@dataclass(frozen=True)
class FxCall:
    """A call of an ATen overload or any other function, with values among its arguments."""

    op: Nested
    args: tuple[Nested, ...]
    kwargs: Mapping[str, Nested] = field(default_factory=dict)
    returns_sequence: bool = False
    is_added: bool = False  # by a rewrite, and so none of the user's ops

    @staticmethod
    def of(operation: Operation) -> FxCall:
        """The call that one of a model's operations stands for."""
        kind = operation.kind
        assert isinstance(kind, AtenOp | AtenCall)
        args, kwargs = kind.arguments.filled(operation.inputs)
        return FxCall(kind.op, args, kwargs, kind.returns_sequence)


class ModelBuilder:
    """Adds calls to a model. Those that differ only in their operands share a record."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self._records: dict[Hashable, AtenOp] = {}

    def add(self, call: FxCall, results: Sequence[Value], refusal: str | None = None) -> None:
        """Appends a call that gives `results`. With a `refusal`, PyTorch runs it in any case."""
        if call.op is aten.cat.default:
            parts = [each for each in call.args[0] if type(each) is not Tensor or elements(each)]
            call = replace(call, args=(parts or call.args[0], *call.args[1:]))
        refusal = refusal or why_refused(call.op, call.args, call.kwargs, results)
        kind, operands = self._library_call(call, refusal) if refusal else self._composite(call)
        _note_sharing(self.model.add(kind, operands, results))
        if not refusal and family_in_table(call.op) not in SHARING:
            _close_gaps(results)

    def keep(self, op: Operation) -> None:
        """Appends an operation that a rewrite leaves as it is. Its operands may have moved."""
        self.model.body.append(op)
        _note_sharing(op)

    def _composite(self, call: FxCall) -> tuple[AtenOp, list[Value]]:
        (own, row), args = TABLE[call.op], call.args
        is_made = own is Family.SOURCE or (own is Family.RANDOM and row.takes_result)
        if is_made and args and isinstance(args[0], Tensor):  # which only lends its sizes
            args = (None, *args[1:])
        arguments, operands = Arguments.around(Value, args, call.kwargs)
        if own is Family.RANDOM:
            self.model.seeds.append(stored_tensor(DataType.Int, (), (), DataType.Int.itemsize))
            operands.append(self.model.seeds[-1])
        key = call.op, repr(arguments), call.is_added
        if key not in self._records:
            self._records[key] = AtenOp(
                name=name_of(call.op),
                # A source that reads a run-time number must wait for that.
                family=Family.POINTWISE if own is Family.SOURCE and operands else own,
                primitive=row.primitive,
                has_two_steps=row.has_two_steps,
                op=call.op,
                arguments=arguments,
                returns_sequence=call.returns_sequence,
                is_added=call.is_added,
            )
        return self._records[key], operands

    def _library_call(self, call: FxCall, refusal: str) -> tuple[AtenCall, list[Value]]:
        op, name = call.op, name_of(call.op)
        arguments, operands = Arguments.around(Value, call.args, call.kwargs)
        writes = tuple(map(operands.index, _mutated(call)))
        shared = writes[0] if writes else 0
        aliases = shared if operands and _gives_aliases(op) else None
        is_known = getattr(op, "namespace", None) in ("aten", "prims")
        # An overload's own `__call__` is a Python function around this one.
        function = op._op if type(op) is torch._ops.OpOverload else op
        if (groups := _groups(call, operands)) and as_tensor(operands[0]).rank == 3:
            function = functools.partial(_with_a_height, function)
        record = AtenCall(
            name=name,
            function=function,
            arguments=arguments,
            returns_sequence=call.returns_sequence,
            is_pure=family_in_table(op).is_pure or op in _ARITHMETIC,
            writes=writes,
            aliases=aliases,
            is_fresh=is_known and aliases is None and any(word in name for word in _FRESH),
            may_keep_operands=not is_known,
            groups=groups,
            why_not_captured=why_not_captured(op, call.args, call.kwargs, operands),
            op=op,
            refusal=refusal,
            device=self.device,
        )
        return record, operands


def _mutated(call: FxCall) -> list[Value]:
    """The operands that a call changes in place."""
    schema = getattr(call.op, "_schema", None)
    given = [
        call.args[place] if place < len(call.args) else call.kwargs.get(own.name)
        for place, own in enumerate(schema.arguments if schema and schema.is_mutable else ())
        if own.alias_info and own.alias_info.is_write
    ]
    return leaves(given, Value)


def _gives_aliases(op: object) -> bool:
    schema = getattr(op, "_schema", None)
    is_view = family_in_table(op) is Family.VIEW  # an "unsafe" one's schema lies
    return is_view or (schema is not None and any(each.alias_info for each in schema.returns))


def _groups(call: FxCall, operands: list[Value]) -> int | None:
    """The groups of a convolution or its gradient, if our kernels could change its layout."""
    if call.op not in _GROUPS or any(map(why_unfit, operands)) or not operands[0].dtype.is_floating:
        return None
    groups = call.args[_GROUPS[call.op]]
    return groups if is_size(groups) else None


def _with_a_height(function: Callable[..., Nested], *args: Nested) -> Nested:
    """Calls a 1-d convolution or its gradient as a 2-d one, which may have its channels last."""
    images = [each.unsqueeze(2) if getattr(each, "ndim", 0) == 3 else each for each in args]
    is_forward = len(args) == _GROUPS[aten.convolution.default] + 1
    first = 3 if is_forward else 4
    for place, idle in zip((0, 1, 2, 4), (1, 0, 1, 0), strict=True):  # the stride and its like
        images[first + place] = [idle, *args[first + place]]
    found = function(*images)
    return map_leaves(found, torch.Tensor, lambda t: t.squeeze(2) if t.ndim == 4 else t)


def _close_gaps(results: Sequence[Value]) -> None:
    """Stores densely any result that the trace gives gaps, as it does a copy into a slice."""
    for result in (each for each in results if isinstance(each, Tensor) and elements(each)):
        if not is_dense(result.shape, result.strides):
            store_with(result, dense_strides(result.shape, order_of(result.strides)))


def _note_sharing(op: Operation) -> None:
    """Marks the results that are views, and works out how those and any aliases are aligned."""
    is_view = family(op) in (Family.VIEW, Family.UPDATE)
    for result in op.outputs:
        operand = op.inputs[0] if is_view else aliased(result)
        if isinstance(result, Tensor):
            result.is_view = is_view
        if operand is None:
            continue
        alignment, start = _address(operand)
        if alignment and operand not in written(op):  # else the result is that very operand
            alignment = known_divisor(alignment, _address(result)[1] - start)
        if isinstance(result, Tensor):
            result.allocation = replace(result.layout, alignment=alignment or result.dtype.itemsize)
        elif isinstance(result, Foreign):
            result.alignment = result.alignment and alignment


def _address(value: Value) -> tuple[int | None, int]:
    """An array's alignment if that is known, and its place in its storage, both in bytes."""
    if isinstance(value, Tensor):
        return value.layout.alignment, value.layout.offset * value.dtype.itemsize
    return (value.alignment, value.start) if isinstance(value, Foreign) else (None, 0)
