"""Makes PyTorch's backward pass raise an error at a fusion's results, which have no gradients.

Left alone, autograd would take them for constants, and the gradients around them would be wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NoReturn

from compiler.errors import InputError, NoGradientError, user_location
from compiler.ir.graph import Fusion, Value
from compiler.runtime.arrays import Array


def refusing_gradients(
    run: Callable[..., list[Array]], fusion: Fusion, tracked: Sequence[int], torch: ModuleType
) -> Callable[..., list[Array]]:
    """Wraps `run`, so that a backward pass which reaches one of its results raises an error.

    `run` returns the fusion's outputs. `tracked` has the positions of the arguments that require
    gradients.
    """
    sources, refusal = _sources(fusion, tracked), _refusal(torch)
    updates = {fusion.inputs.index(old): sources[new] for new, old in fusion.updates().items()}
    updates = {place: own for place, own in updates.items() if own}
    results = [(n, each) for n, each in enumerate(fusion.outputs) if sources.get(each)]
    read = sorted(set[int]().union(*(sources[each] for _, each in results)))
    in_updated = {n for n, each in results if _base(each) in fusion.updates()}

    def run_and_mark(*arguments: Array) -> list[Array]:
        if not torch.is_grad_enabled():
            return run(*arguments)
        # Writing to a parameter is an optimizer's step, after which it is a leaf as before.
        leaves = [place for place in updates if _is_leaf(arguments[place])]
        if any(updates[place] != {place} for place in leaves):
            raise InputError(
                "a leaf that requires a gradient is updated in place from another tensor that "
                "requires one: make the call under torch.no_grad()"
            )
        outputs, location = run(*arguments), user_location()
        for place in updates.keys() - leaves:
            others = (arguments[each] for each in updates[place] - {place})
            refusal.apply(arguments[place], location, [], *others)
        # A view of an input that was not written has the library's own gradient.
        places = [
            n
            for n, _ in results
            if not outputs[n].requires_grad or (n in in_updated and _is_leaf(outputs[n]))
        ]
        if places:
            fresh = [outputs[n].detach() for n in places]
            marked = refusal.apply(None, location, fresh, *(arguments[n] for n in read))
            for place, each in zip(places, marked, strict=True):
                outputs[place] = each
        return outputs

    return run_and_mark


def _sources(fusion: Fusion, tracked: Iterable[int]) -> dict[Value, set[int]]:
    """For each value, the tracked inputs that a gradient would reach from it."""
    sources = {fusion.inputs[place]: {place} for place in tracked}
    for op in fusion.operations():
        reached = set[int]().union(*(sources.get(each, ()) for each in op.inputs))
        sources |= {each: reached if each.dtype.is_inexact else set() for each in op.outputs}
    return sources


def _base(value: Value) -> Value:
    while value.definition is not None and value.definition.may_view:
        value = value.definition.inputs[0]
    return value


def _is_leaf(tensor: Array) -> bool:
    """Whether a tensor is an autograd leaf that requires a gradient, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.requires_grad and base.is_leaf)


@functools.cache
def _refusal(torch: ModuleType) -> Any:
    class FusionWithoutGradient(torch.autograd.Function):  # type: ignore[misc, name-defined]
        """Becomes the `grad_fn` of a tensor `written` in place, or else of the `fresh` ones."""

        @staticmethod
        def forward(context: Any, written: Array, location: str, fresh: Array, *_: Array) -> Array:
            context.location = location
            context.set_materialize_grads(False)
            if written is None:
                return tuple(fresh)
            context.mark_dirty(written)
            return written

        @staticmethod
        def backward(context: Any, *_: Array) -> NoReturn:
            raise NoGradientError(
                f"{context.location}: a fused function or a FusionDefinition has no gradient. Use "
                'torch.compile(backend="fusetune") to train, or detach() the tensors that it takes'
            )

    return FusionWithoutGradient
