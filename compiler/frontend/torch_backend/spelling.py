"""Spells the parts of a graph as text for a key, so that equal text means equal parts.

Only known types are spelled. Any other object raises `UncacheableError`, since its `repr` need not
say all about it.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType

import sympy
import torch

from compiler.frontend.torch_backend.snapshot import Reference, Snapshot, TracedCall
from compiler.frontend.torch_backend.symbols import TracedNumber, TracedTensor
from compiler.nested import Nested
from compiler.runtime.disk.pickling import UncacheableError

TORCH_VERSION = torch.__version__, torch.version.git_version, torch.version.cuda

_LITERALS = {
    *(NoneType, EllipsisType, bool, int, float, complex, str, Reference),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_OPS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_PYTHONS = ("builtins", "math", "_operator")
# The functions of these look up objects, such as hooks and process groups, that no graph shows.
_STATEFUL = ("torch._dynamo", "torch.distributed")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Speller:
    """Spells values. `check_op` sees each of PyTorch's operators, and may refuse it."""

    def __init__(self, check_op: Callable[[Nested], None] = lambda op: None) -> None:
        self._check_op = check_op
        self._known: dict[int, tuple[object, str]] = {}  # by identity, with the object kept alive

    def __call__(self, value: Nested) -> str:
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, tuple | list):
            items = ",".join(map(self, value))
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return f"dict{self([*value.items()])}"
        if isinstance(value, slice):
            return f"slice{self((value.start, value.stop, value.step))}"
        if id(value) not in self._known:
            self._known[id(value)] = value, self._object(value)
        return self._known[id(value)][1]

    def _object(self, value: Nested) -> str:
        if isinstance(value, TracedCall | TracedTensor | TracedNumber | Snapshot):
            fields = [getattr(value, each.name) for each in dataclasses.fields(value)]
            return f"{type(value).__name__}{self(fields)}"
        if isinstance(value, sympy.Basic):
            return self._expression(value)
        if isinstance(value, _OPS):
            self._check_op(value)
            # By its name, since the `repr` of a higher-order op has its address.
            return f"op {value}{getattr(value, '_schema', '')}{getattr(value, 'tags', '')}"
        if isinstance(value, FunctionType | BuiltinFunctionType | type):
            return _library_function(value)
        raise UncacheableError(f"it holds a {type(value).__name__}")

    def _expression(self, expression: sympy.Basic) -> str:
        if not expression.args:
            return str(sympy.srepr(expression))  # which has every digit of a float
        return f"{type(expression).__name__}{self(expression.args)}"


def is_foreign(function: Nested) -> bool:
    """Whether a callable is not PyTorch's code. A wrapper may have copied its `__module__`."""
    source = function.__code__.co_filename if type(function) is FunctionType else None
    if source is not None and not source.startswith(_TORCH_FOLDER):
        return True
    module = getattr(function, "__module__", "torch")  # which a tensor's methods in C++ lack
    return str(module).partition(".")[0] not in ("torch", "typing")


def _library_function(function: Nested) -> str:
    """The name of one of PyTorch's or Python's own functions, whose versions decide its meaning."""
    module, name = function.__module__ or "", function.__name__
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith(_STATEFUL)
    is_original = getattr(sys.modules.get(module), name, None) is function
    if isinstance(function, FunctionType):
        is_original &= not is_foreign(function)
    elif module == "torch":  # which does not export all of these
        is_original |= getattr(torch._C._VariableFunctions, name, None) is function
    if not (is_original and (is_torchs or module in _PYTHONS)):
        raise UncacheableError(f"it calls {module}.{name}, whose code may change")
    return f"{module}.{name}"
