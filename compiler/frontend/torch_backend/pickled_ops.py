"""Teaches the disk cache to pickle PyTorch's operators, by their names. Import it for that."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from compiler.frontend.torch_backend.records import AtenCall
from compiler.nested import Nested
from compiler.runtime.disk.pickling import UncacheableError, reduced


def _named(*path: str) -> Nested:
    return functools.reduce(getattr, path, torch.ops)


def _overload(op: torch._ops.OpOverload) -> Any:
    return _named, (*op._schema.name.split("::"), op._overloadname)


def _higher_order(op: torch._ops.HigherOrderOperator) -> Any:
    return _named, ("higher_order", op.name())


def _call(call: AtenCall) -> Any:
    """A call without its `function`, if that is the C++ side of its overload."""
    if call.function is call.op:
        return NotImplemented
    return _overloads_call, ({name: v for name, v in vars(call).items() if name != "function"},)


def _overloads_call(fields: dict[str, Nested]) -> AtenCall:
    return AtenCall(function=fields["op"]._op, **fields)


def _body(module: fx.GraphModule) -> Any:
    """Refuses a graph, which FX would pickle as code and then trace again, losing its metadata."""
    raise UncacheableError("it has a higher-order op whose body PyTorch runs")


reduced.register(torch._ops.OpOverload, _overload)
reduced.register(torch._ops.HigherOrderOperator, _higher_order)
reduced.register(AtenCall, _call)
reduced.register(fx.GraphModule, _body)
