"""Takes the gradient of a pure fusion, which gives a forward pass and a backward pass.

| module | job |
| --- | --- |
| `reverse.py` | applies each op's gradient rule, from the outputs back to the inputs |
| `shifts.py` | finds the maxima whose gradients cancel, as in a softmax that is written out |
| `attention.py` | gives attention the backward pass that stores no scores |
| `saving.py` | chooses what the forward pass saves, and what the backward pass computes again |
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from compiler.errors import NoGradientError
from compiler.ir.generic import dependents
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, as_tensor
from compiler.ir.layout import make_dense
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.replay import as_input, replay
from compiler.ir.terms import Term
from compiler.passes.autodiff.reverse import Reverse, tracked_values
from compiler.passes.autodiff.saving import values_to_save
from compiler.passes.pure import between, fills_its_memory

__all__ = ["Passes", "differentiate", "tracked_values"]


@dataclass(frozen=True, eq=False)
class Passes:
    """A pure fusion's two passes."""

    forward: Fusion  # which gives the fusion's results, and then all else that is saved
    is_tracked: tuple[bool, ...]  # for each of those, whether it depends on a tracked input
    # Where each saved tensor is: among the forward pass's inputs, and after those its results.
    saved: tuple[int, ...]
    # From the saved tensors, the gradient of each of the fusion's results, and its scalars, to the
    # gradient of each input in `gives`. If some op has no gradient, this is why.
    backward: Fusion | str
    gives: tuple[int, ...] = ()

    def backward_for(self, are_given: Sequence[bool]) -> tuple[Fusion, tuple[int, ...]]:
        """The backward pass and what it `gives`, when only some results have got a gradient."""
        if isinstance(self.backward, str):
            raise NoGradientError(self.backward)
        fusion = between(self.backward.inputs, self.backward.outputs)
        seeds = fusion.inputs[len(self.saved) :][: len(are_given)]
        given = [seed for seed, is_given in zip(seeds, are_given, strict=True) if is_given]
        live = dependents(fusion.outputs, given)
        zero = dependents(fusion.outputs, seeds) - live
        for op in fusion.operations():  # which are linear in the seeds
            if not live.isdisjoint(op.outputs):
                op.inputs = tuple(_zeros(each) if each in zero else each for each in op.inputs)
        pairs = [(n, t) for n, t in zip(self.gives, fusion.outputs, strict=True) if t not in zero]
        inputs = [each for each in fusion.inputs if each in given or each not in seeds]
        return between(inputs, [t for _, t in pairs]), tuple(n for n, _ in pairs)


def differentiate(fusion: Fusion, tracked: Collection[int], may_save: bool = True) -> Passes:
    """The passes that give the gradients of the `tracked` inputs, by their places.

    Unless it `may_save`, the backward pass starts again from the inputs.
    """
    values = tracked_values(fusion, [fusion.inputs[place] for place in tracked])
    seeds = [_seed_for(each) for each in fusion.outputs]
    try:
        reverse = Reverse(fusion, values, seeds)
    except NoGradientError as error:
        return Passes(fusion, tuple(each in values for each in fusion.outputs), (), str(error))
    gives = tuple(place for place in sorted(tracked) if reverse.reaches(fusion.inputs[place]))
    gradients = [reverse.gradient_of(as_tensor(fusion.inputs[place])) for place in gives]
    saved = values_to_save(fusion, gradients, seeds, reverse.repeated, may_save)

    known, memory = [*fusion.inputs, *fusion.outputs], set(map(viewed, fusion.outputs))
    added = [each for each in saved if each not in known]
    results = [*fusion.outputs, *(_stored(each, memory) for each in added)]
    forward = between(fusion.inputs, results)
    places = tuple([*known, *added].index(each) for each in saved)
    stored = ([*forward.inputs, *forward.outputs][place] for place in places)
    inputs: dict[Value, Value] = dict(zip(saved, stored, strict=True))
    inputs.update((each, each) for each in seeds)
    inputs.update((each, each) for each in fusion.inputs if isinstance(each, Scalar))
    backward = replay({old: as_input(like) for old, like in inputs.items()}, gradients)
    values = tracked_values(forward, [forward.inputs[place] for place in tracked])
    return Passes(forward, tuple(t in values for t in forward.outputs), places, backward, gives)


def _seed_for(output: Tensor) -> Tensor:
    """An input for a result's gradient, which most often lies in memory as the result does."""
    seed = as_tensor(as_input(output))
    make_dense(seed)
    return seed


def _stored(tensor: Tensor, memory: set[Tensor]) -> Tensor:
    """A tensor to save, as a result that shares none of the `memory` of others, which it joins."""
    base = viewed(tensor)
    is_own = tensor.allocation and base.definition and base not in memory
    stored = (
        tensor
        if is_own and fills_its_memory(tensor)
        else apply_to_tensors("set", [tensor], tensor.dtype)
    )
    memory.add(viewed(stored))
    return stored


def _zeros(like: Value) -> Value:
    return Term(like).full(0).value
