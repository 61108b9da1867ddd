"""A region as Python text: to tell equal ones, for PyTorch to run, and to reproduce a failure."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from compiler.frontend.torch_backend.program import Argument, Call, Kind, Text, Var, order_of
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.table import kind_of
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.symbols import Sizes, value_at

aten = torch.ops.aten

_SCRIPT = '''"""fusetune could not build this part of a model, and fails on it here too."""

import torch

import compiler.frontend.torch_backend

ops = torch.ops


def tensor(shape, strides, offset, dtype, device):
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return torch.zeros(length, dtype=dtype, device=device).as_strided(shape, strides, offset)


{function}


inputs = [
{inputs}
]
torch.compile(region, backend="fusetune", dynamic=False, options={{"strict": True}})(*inputs)
'''


def function_text(region: Region, sizes: Sizes) -> str:
    """The source of a function `region` that makes the region's calls in PyTorch.

    It needs the names `torch` and `ops`. Strings go in as `repr`s. Each symbol is a keyword
    argument, whose default is in `sizes`.
    """
    names = {var: f"v{place}" for place, var in enumerate(region.inputs)}
    parameters = [*names.values(), *(f"{name}={value}" for name, value in sizes.items())]
    lines = [f"def region({', '.join(parameters)}):"]
    for call in region.calls:
        text = _call_text(call, names)
        targets = [names.setdefault(each, f"v{len(names)}") for each in call.results]
        lines.append(f"{', '.join(targets)}{',' * call.is_unpacked} = {text}")
    lines.append(f"return [{', '.join(names[each] for each in region.outputs)}]")
    return "\n    ".join(lines)


def key_of(region: Region) -> tuple[object, ...]:
    """A key that is equal for regions which may share a fusion."""
    in_memory = (*region.inputs, *region.outputs)
    layouts = (
        (each.eager and replace(each.eager, strides=each.strides, offset=0), each.alignment)
        for each in in_memory
    )
    return function_text(region, {}), *layouts, *(each.number for each in region.inputs)


def script_text(region: Region, sizes: Sizes) -> str:
    """A whole script that compiles the region alone, to reproduce a failure."""

    def example(var: Var) -> str:
        if var.eager is None:
            return "1.0" if var.number is float else "1"
        own = var.eager
        offset = var.alignment % MAX_ALIGNMENT // own.dtype.itemsize
        shape, strides = (
            tuple(int(value_at(n, sizes)) for n in each) for each in (own.shape, var.strides)
        )
        return f"tensor{_literal((shape, strides, offset, own.dtype, own.device), {})}"

    inputs = "\n".join(f"    {example(each)}," for each in region.inputs)
    return _SCRIPT.format(function=function_text(region, sizes), inputs=inputs)


def _call_text(call: Call, names: dict[Var, str]) -> str:
    op, args, kwargs = call.op, call.args, call.kwargs
    if op in (aten.view.default, aten._unsafe_view.default):
        op = aten.reshape.default  # its operand may not lie as it did in the trace
    elif args and args[0] is None and kind_of(op) in (Kind.SOURCE, Kind.RANDOM):
        like = call.result.geometry  # stands for an operand that only lent its sizes
        order = order_of(like.strides)
        empty = f"torch.empty_permuted({like.shape}, {order}, dtype={like.dtype}, "
        args = (Text(f"{empty}device={_literal(like.device, names)})"), *args[1:])
    given = [repr(_literal(each, names)) for each in args]
    given += [f"{name}={_literal(each, names)!r}" for name, each in kwargs.items()]
    return f"ops.{op}({', '.join(given)})"


def _literal(argument: Argument, names: dict[Var, str]) -> object:
    if isinstance(argument, Var):
        return Text(names[argument])
    if isinstance(argument, list):
        return [_literal(each, names) for each in argument]
    if isinstance(argument, tuple):
        return tuple([_literal(each, names) for each in argument])
    if isinstance(argument, float) and not math.isfinite(argument):
        return Text(f"float('{argument}')")
    return Text(f"torch.device({str(argument)!r})") if type(argument) is torch.device else argument
