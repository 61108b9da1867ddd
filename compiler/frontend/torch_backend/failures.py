"""Lets PyTorch run a region that failed to build, and writes a script that reproduces that."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

from compiler.errors import BuildError
from compiler.files import cache_directory, write_atomically
from compiler.frontend.torch_backend.calls import FxCall
from compiler.frontend.torch_backend.records import copied
from compiler.frontend.torch_backend.table import family_in_table
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value, as_tensor
from compiler.ir.ops.imported import Family
from compiler.ir.strides import Strides, order_of
from compiler.ir.symbols import Sizes, value_at
from compiler.launch.model import StandIn
from compiler.nested import Nested, Verbatim, map_leaves
from compiler.passes.model.copies import COPY, RESIZE, added_by
from compiler.passes.model.groups import calls_in
from compiler.passes.model.region import Region

aten = torch.ops.aten

_SCRIPT = '''"""fusetune could not build this part of a model, and fails on it here too."""

import torch

import compiler.frontend.torch_backend


def tensor(shape, strides, offset, dtype, device):
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return torch.zeros(length, dtype=dtype, device=device).as_strided(shape, strides, offset)


{function}


inputs = [
{inputs}
]
torch.compile(region, backend="fusetune", dynamic=False, options={{"strict": True}})(*inputs)
'''

_warned: set[str] = set()


def hand_to_pytorch(
    region: Region, error: Exception, device: torch.device, sizes: Sizes, strict: bool
) -> StandIn:
    """PyTorch's calls for a region whose build raised `error`, with a warning for each new cause.

    In strict mode this raises a `BuildError` instead. `sizes` has the symbols' values in this call.
    """
    function, cause = _function_text(region, device, sizes), f"{type(error).__name__}: {error}"
    inputs = "\n".join(f"    {_example(each, device, sizes)}," for each in region.inputs)
    script = _saved(_SCRIPT.format(function=function, inputs=inputs))
    if strict:
        raise BuildError(f"a fusion failed to build ({script}): {cause}") from error
    if (cause := cause.partition("\n")[0]) not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"fusetune could not build a fusion, so PyTorch runs it ({script}): {cause}",
            stacklevel=1,
        )
    in_pytorch = _defined(function)

    def run(strides: Sequence[Strides], *operands: object, **symbols: int) -> list[torch.Tensor]:
        return list(map(copied, in_pytorch(*operands, **symbols), strides))

    return StandIn(run, f"{cause} ({script})")


def original_of(
    device: torch.device, region: Region, sizes: Sizes
) -> Callable[..., list[torch.Tensor]] | None:
    """A region in ATen's ops, or None if it has one of ours, which Inductor could not fuse."""
    text = _function_text(region, device, sizes)
    text = text.replace("torch.ops.fusetune.narrowed.default", "torch.Tensor.to")
    return None if "torch.ops.fusetune" in text else _defined(text)


def _defined(function: str) -> Callable[..., list[torch.Tensor]]:
    scope: dict[str, Nested] = {"torch": torch}
    exec(function, scope)
    region: Callable[..., list[torch.Tensor]] = scope["region"]
    return region


def _saved(script: str) -> str:
    """Writes a script to the cache's folder, and says in words where it is."""
    text = script.encode()
    path = cache_directory() / "failures" / f"{hashlib.sha256(text).hexdigest()[:16]}.py"
    try:
        write_atomically(path, text)
    except OSError as error:
        return f"a script to reproduce it could not be written: {error.strerror}"
    return f"{path} reproduces it"


def _function_text(region: Region, device: torch.device, sizes: Sizes) -> str:
    """The source of a function `region` that makes the region's calls in PyTorch.

    It needs the name `torch`. Strings go in as `repr`s. Each symbol is a keyword
    argument, whose default is in `sizes`.
    """
    names = {value: f"v{place}" for place, value in enumerate(region.inputs)}
    parameters = [*names.values(), *(f"{name}={value}" for name, value in sizes.items())]
    lines = [f"def region({', '.join(parameters)}):"]
    for op in calls_in(region):
        call = _call_for(op, device, sizes)
        given = [_literal(each, names) for each in call.args]
        given += [f"{name}={_literal(each, names)}" for name, each in call.kwargs.items()]
        targets = ", ".join(names.setdefault(each, f"v{len(names)}") for each in op.outputs)
        lines.append(
            f"{targets}{',' * call.returns_sequence} = torch.ops.{call.op}({', '.join(given)})"
        )
    lines.append(f"return [{', '.join(names[each] for each in region.outputs)}]")
    return "\n    ".join(lines)


def _call_for(op: Operation, device: torch.device, sizes: Sizes) -> FxCall:
    """A call that PyTorch can make for one of a region's operations."""
    if op.kind is RESIZE:
        axes, added = reversed(range(as_tensor(op.output).rank)), added_by(op)
        widths = [width for dim in axes for width in (0, added.get(dim, 0))]
        return FxCall(aten.constant_pad_nd.default, (*op.inputs, widths))
    call = FxCall(aten.clone.default, op.inputs) if op.kind is COPY else FxCall.of(op)
    if call.op in (aten.view.default, aten._unsafe_view.default):
        return FxCall(aten.reshape.default, call.args)  # its operand may not lie as in the trace
    if (
        call.args
        and call.args[0] is None
        and family_in_table(call.op) in (Family.SOURCE, Family.RANDOM)
    ):
        like = as_tensor(op.output)  # stands for an operand that only lent its sizes
        order = order_of([value_at(each, sizes) for each in like.strides])
        where = f"dtype=torch.{like.dtype.value}, device={_literal(device, {})}"
        empty = Verbatim(f"torch.empty_permuted({like.shape}, {order}, {where})")
        return FxCall(call.op, (empty, *call.args[1:]), call.kwargs)
    return call


def _example(value: Value, device: torch.device, sizes: Sizes) -> str:
    """The source of an argument that is like one of a region's inputs."""
    if not isinstance(value, Tensor):
        return "1.0" if value.dtype.is_floating else "1"
    offset = value.layout.alignment % MAX_ALIGNMENT // value.dtype.itemsize
    shape, strides = (
        tuple(int(value_at(n, sizes)) for n in each) for each in (value.shape, value.strides)
    )
    return (
        f"tensor({shape}, {strides}, {offset}, torch.{value.dtype.value}, {_literal(device, {})})"
    )


def _literal(argument: Nested, names: Mapping[Value, str]) -> str:
    def spelled(leaf: Value | float | torch.device) -> object:
        if isinstance(leaf, float):
            return leaf if math.isfinite(leaf) else Verbatim(f"float('{leaf}')")
        return Verbatim(names[leaf] if isinstance(leaf, Value) else f"torch.device({str(leaf)!r})")

    return repr(map_leaves(argument, Value | float | torch.device, spelled))
