"""`torch.ops.fusetune.fusion`, which stands for a pure function in a tracer's graph.

Its first argument is the function as text, so a graph that holds it needs nothing else. The
overloads do the same, and tell our own backend what it may fuse them with.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function

from compiler.ir.graph import Tensor
from compiler.ir.strides import same_strides
from compiler.runtime.arrays import Array
from compiler.runtime.arrays.pytorch import refuse_tangents, tracked_places
from compiler.runtime.autograd.pure_function import PureFunction
from compiler.runtime.autograd.sizes import evaluated

_SCHEMA = "(str fusion, Tensor[] tensors, SymInt[] ints, Scalar[]? floats=None) -> Tensor[]"
_LIBRARY = torch.library.Library("fusetune", "FRAGMENT")


def _layout(result: Tensor, values: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    shape, strides = ([evaluated(n, values) for n in own] for own in (result.shape, result.strides))
    return shape, strides


def _empty(text: str, tensors: list[Array], ints: list[Any], floats: Any = None) -> list[Array]:
    function = PureFunction.parse(text)
    values = function.values_in(ints)
    return [
        tensors[0].new_empty_strided(*_layout(each, values), dtype=getattr(torch, each.dtype.value))
        for each in function.fusion.outputs
    ]


@functools.lru_cache(maxsize=4096)
def _layouts(text: str, *ints: int) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    function = PureFunction.parse(text)
    values = function.values_in(ints)
    layouts = (_layout(each, values) for each in function.fusion.outputs)
    return [(tuple(shape), tuple(strides)) for shape, strides in layouts]


def _run(text: str, tensors: list[Array], ints: list[int], floats: Any = None) -> list[Array]:
    """The results, with the strides that `_empty` promised, whatever those of the operands are."""
    function = PureFunction.parse(text)
    with torch.no_grad():
        results = list(function(*tensors, *floats or (), *ints))
        for place, (shape, strides) in enumerate(
            _layouts(text, *function.values_in(ints).values())
        ):
            if (found := results[place]).stride() != strides:
                is_alike = same_strides(shape, found.stride(), strides)
                results[place] = (
                    found.as_strided(shape, strides).detach()
                    if is_alike
                    else found.new_empty_strided(shape, strides).copy_(found)
                )
    return results


def _record(
    op: Any, text: str, tensors: list[Array], ints: list[Any], floats: Any = None
) -> Sequence[Array]:
    """Runs the op below autograd, as a forward pass if any gradient may be wanted."""
    refuse_tangents(tensors)
    if not (tracked := tracked_places(tensors)):
        with torch._C._AutoDispatchBelowAutograd():
            results: Sequence[Array] = op(text, tensors, ints, floats)
            return results
    function = PureFunction.parse(text)
    step, _ = function.step(tracked, function.values_in(ints))

    def forward(*arguments: object) -> Sequence[Array]:
        # An outer level of `torch.func` has to record the call as well.
        with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
            return step.forward.by_operator(*arguments)

    with enable_single_level_autograd_function():
        return list(step.runner(forward)(*tensors, *floats or (), *ints))


def _mapped(
    info: Any, axes: Any, text: str, tensors: list[Array], ints: list[Any], floats: Any = None
) -> Any:
    function = PureFunction.parse(text)
    values, dims = function.values_in(ints), axes[1]
    are_mapped = tuple(dim is not None for dim in dims)
    batched, gives_batches, values = function.mapped(are_mapped, info.batch_size, values)
    moved = (x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims, strict=True))
    results = batched.by_operator(
        *moved, *floats or (), *ints[: len(ints) - len(function.examples)], *values.values()
    )
    return list(results), [0 if is_so else None for is_so in gives_batches]


for _overload in ("default", "pointwise", "with_params"):
    _name = "fusion" if _overload == "default" else f"fusion.{_overload}"
    _LIBRARY.define(_name + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    _op = getattr(torch.ops.fusetune.fusion, _overload)
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, functools.partial(_record, _op), "Autograd")
    torch.library.register_fake(_op, _empty, lib=_LIBRARY)
    torch.library.register_vmap(_op, _mapped, lib=_LIBRARY)
