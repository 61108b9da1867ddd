"""Restates a fusion as a pure function, which is the form that autograd and tracers can follow.

A pure fusion is concretized. It writes to no input, draws no seed, and gives each result memory of
its own. What it leaves out is done around it, by the array library's own copies and views.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import copy_of
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.replay import as_input, replay
from compiler.ir.symbols import Sizes
from compiler.passes.concretize import concretize
from compiler.passes.spell_out import spell_out


@dataclass(frozen=True)
class Output:
    """Where one of a fusion's outputs is found, once its pure part has run."""

    place: int  # among the fusion's arguments, and after those among the pure part's results
    views: tuple[Operation, ...] = ()  # which are then applied in order


@dataclass(frozen=True, eq=False)
class Purified:
    """A fusion as a pure part, whose inputs are in the order of `rank_of`, and the rest."""

    pure: Fusion
    operands: tuple[int, ...]  # the place among the fusion's arguments of each of its inputs
    updates: dict[int, int]  # for each argument that is written to, the number of its new value
    outputs: tuple[Output, ...]


def with_custom_gradients(
    traced: Fusion, arguments: Sequence[object], sizes: Sizes | None = None
) -> Fusion:
    """A concretized copy of a traced fusion, in which every op has a gradient rule of its own.

    So each gradient mark becomes an op, and each generic is spelled out. A seed is the last input.
    """
    marks = {each: each.gradient_mark for each in traced.tensors() if each.gradient_mark}
    named = [v for each, mark in marks.items() for v in (each, *mark.operands) if type(v) is Tensor]
    scalars = [v for mark in marks.values() for v in mark.operands if isinstance(v, Scalar)]
    carriers = [apply_to_tensors("full", [each], each.dtype) for each in scalars]
    whole = Fusion(traced.inputs, [*traced.outputs, *named, *carriers])
    concrete, count = (
        concretize(whole, arguments, sizes=sizes, keeps_gradients=True),
        len(traced.outputs),
    )
    copies: dict[Value, Value] = dict(zip(whole.outputs, concrete.outputs, strict=True))
    for scalar, carrier in zip(scalars, carriers, strict=True):
        made = copies[carrier].definition
        assert made is not None
        copies[scalar] = made.inputs[0]

    operations = concrete.operations()
    replaced: dict[Value, Tensor] = {
        op.output: spell_out(op.generic, op.inputs) for op in operations if op.generic
    }
    for tensor, mark in marks.items():
        own = [copies[each] for each in (tensor, *mark.operands)]
        replaced[own[0]] = apply_to_tensors(mark.name, own, tensor.dtype, mark.dims, mark.amounts)
    for op in operations_for([*concrete.outputs, *replaced.values()]):
        op.inputs = tuple(
            each if replaced.get(each) in op.outputs else replaced.get(each, each)
            for each in op.inputs
        )
    outputs = [replaced.get(each, each) for each in concrete.outputs[:count]]
    return between([*concrete.inputs, *filter(None, [concrete.seed])], outputs)


def between(inputs: Sequence[Value], outputs: Sequence[Tensor]) -> Fusion:
    """A copy of the graph between some values, with its custom gradients. Inputs need layouts."""
    return replay({each: as_input(each) for each in inputs}, outputs, keeps_gradients=True)


def purify(fusion: Fusion) -> Purified:
    """Splits a concretized fusion that has no seed but among its inputs."""
    targets = fusion.updates()
    sharers = Counter(viewed(each) for each in fusion.outputs)
    results: dict[Tensor, int] = {}
    updates, outputs = {}, []
    for output in fusion.outputs:
        base, views = output, list[Operation]()
        while (op := base.definition) and _is_left_to_the_library(base, sharers):
            base, views = op.tensor_inputs[0], [op, *views]
        if base.definition is None or base in targets:
            place = fusion.inputs.index(targets.get(base, base))
        else:
            place = len(fusion.inputs) + results.setdefault(base, len(results))
        outputs.append(Output(place, tuple(views)))
    for update, target in targets.items():
        assert update.definition is not None
        new = update.definition.tensor_inputs[0]
        is_fresh = viewed(new).definition is not None and viewed(new) not in map(viewed, results)
        new = new if new in results or (is_fresh and fills_its_memory(new)) else copy_of(new)
        updates[fusion.inputs.index(target)] = results.setdefault(new, len(results))
    read = {each for op in operations_for(results) for each in op.inputs}
    places = [place for place, each in enumerate(fusion.inputs) if each in read]
    if not any(isinstance(each, Tensor) for each in read.intersection(fusion.inputs)):
        places.append([*map(type, fusion.inputs)].index(Tensor))  # which says what the device is
    places.sort(key=lambda place: rank_of(fusion.inputs[place]))
    pure = between([fusion.inputs[place] for place in places], [*results])
    return Purified(pure, tuple(places), updates, tuple(outputs))


def rank_of(value: Value) -> int:
    """A sort key for a pure fusion's inputs: tensors, then floats, and then ints."""
    return 0 if isinstance(value, Tensor) else 1 if value.dtype.is_inexact else 2


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether a tensor is no view, or else has each element of what it views exactly once."""
    while tensor.is_view and (op := tensor.definition):
        if op.name in ("slice", "select", "expand") and tensor.size != op.tensor_inputs[0].size:
            return False
        tensor = as_tensor(op.inputs[0])
    return True


def _is_left_to_the_library(tensor: Tensor, sharers: Counter[Tensor]) -> bool:
    """Whether a tensor is a view that cannot pass for a result with memory of its own."""
    base = viewed(tensor)
    is_given = base.definition is None or base.definition.kind.is_update
    return tensor.is_view and (is_given or sharers[base] > 1 or not fills_its_memory(tensor))
