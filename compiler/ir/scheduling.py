"""The scheduling primitives that involve more than one loop domain.

Schedulers and manual schedules use the same primitives. None of them changes a value.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence

from compiler.errors import ScheduleError
from compiler.ir.access import feeding_axes
from compiler.ir.domain import (
    GRID,
    AxisKind,
    AxisPairs,
    IterDomain,
    LoopDomain,
    Merge,
    ParallelType,
    Split,
    Step,
    positions,
)
from compiler.ir.graph import Fusion, MemoryType, Operation, Tensor, operations_for
from compiler.ir.operations import apply_to_tensors


def set_memory_type(fusion: Fusion, tensor: Tensor, memory: MemoryType) -> None:
    """Stages a tensor: it is computed in its own loops, and kept in `memory` for its readers.

    Global memory instead leaves it unstaged, unless it is an output or a reduction.
    """
    if not isinstance(memory, MemoryType):
        raise TypeError(f"expected a MemoryType, not {memory!r}")
    if memory is MemoryType["global"]:
        if tensor.definition is not None and tensor not in fusion.outputs:
            tensor.stand_ins += ("stays on the chip, unless it is an output",)
        tensor.memory = None
    elif tensor.definition is None:
        raise ScheduleError("an input stays in global memory: stage its cache_after() instead")
    else:
        tensor.memory = memory


def set_allocation_domain(tensor: Tensor, axes: Sequence[IterDomain]) -> None:
    """Makes a result dense with its axes in this order, outermost first."""
    kept = [axis for axis in axes if not axis.is_reduction()]
    if len(kept) != tensor.rank or set(kept) != set(tensor.axes):
        raise ScheduleError(f"an allocation domain must order the axes {list(tensor.axes)}")
    if tensor.definition is None:
        raise ScheduleError("an input lies as its array does: declare that in define_tensor")
    tensor.order = tuple(map(tensor.axes.index, kept))


def cache_after(fusion: Fusion, tensor: Tensor, readers: Sequence[Operation] = ()) -> Tensor:
    """Stages a copy of `tensor` in registers, and returns it.

    The given `readers`, or by default all of the tensor's consumers, then read the copy.
    """
    consumers = [operation for operation in fusion.operations() if tensor in operation.inputs]
    if not consumers:
        raise ScheduleError("cache_after needs a tensor that an output uses: add the outputs first")
    if not set(readers) <= set(consumers):
        raise ScheduleError("cached_uses must be some of this tensor's uses()")
    cache = apply_to_tensors("set", [tensor], tensor.dtype)
    cache.memory = MemoryType.local
    for operation in readers or consumers:
        read = operation.read_inputs
        cached = (cache if value is tensor else value for value in read)
        operation.inputs = (*cached, *operation.inputs[len(read) :])
    return cache


def cache_before(tensor: Tensor) -> Tensor:
    """Computes `tensor` into a cache in registers, which it then copies. Returns the cache."""
    if tensor.definition is None:
        raise ScheduleError("cache_before needs a computed tensor: use cache_after on an input")
    cache = _hand_over_computation(tensor, tensor.definition)
    _redefine(tensor, "set", cache, kept_loops=())
    cache.memory = MemoryType.local
    return cache


def rfactor(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Splits a reduction in two, and returns the first, which reduces only the loops `axes`.

    `tensor` then reduces those partial results over its other reduced loops.
    """
    if tensor.definition is None or not tensor.is_reduction:
        raise ScheduleError("rfactor needs the result of a reduction")
    if tensor.is_partial:
        raise ScheduleError("these are partial results: call rfactor on the final one")
    factored = [tensor.loop.axes[place] for place in positions(axes, len(tensor.loop.axes))]
    if not factored or not all(axis.is_reduction() for axis in factored):
        raise ScheduleError(f"rfactor takes reduced loops only, and {list(axes)} are not")
    left = [axis for axis in tensor.loop.axes if axis.is_reduction() and axis not in factored]
    if not left:
        raise ScheduleError("rfactor must leave a reduced loop here: split one first")
    name, tensor.definition.leaves_parts = tensor.definition.name, True
    partial = _hand_over_computation(tensor, tensor.definition)
    partial.dtype = tensor.dtype.widened
    partial.logical = (*partial.axes, *left, *factored)
    for axis in left:
        axis.kind = AxisKind.ITERATION
    _redefine(tensor, name, partial, kept_loops=left)
    tensor.definition.combines_parts = True
    return partial


def _hand_over_computation(tensor: Tensor, definition: Operation) -> Tensor:
    """A new tensor that takes over this one's definition and domains."""
    producer = Tensor(tensor.dtype, tensor.logical, definition, tensor.allocation)
    producer.loop = tensor.loop
    definition.outputs = (producer,)
    return producer


def _redefine(
    tensor: Tensor, name: str, producer: Tensor, kept_loops: Sequence[IterDomain]
) -> None:
    """Redefines `tensor` as op `name` of `producer`, in the same loops, reducing `kept_loops`."""
    dims = [producer.axes.index(axis) for axis in kept_loops]
    fresh = apply_to_tensors(name, [producer], tensor.dtype, dims)
    assert fresh.definition is not None
    paired = fresh.loop.imitate(producer.loop, dict(zip(producer.axes, fresh.logical, strict=True)))
    tensor.logical, tensor.loop, tensor.definition = fresh.logical, fresh.loop, fresh.definition
    tensor.definition.outputs = (tensor,)
    if producer.allocation is not None:
        tensor.allocation = producer.allocation.on(paired)


def reduce_within_blocks(fusion: Fusion) -> None:
    """Turns each reduced grid dimension into a serial loop, since blocks do not combine results."""
    tensors = fusion.tensors()
    loops = [(tensor, axis) for tensor in tensors for axis in tensor.loop.axes]
    reduced = {axis.parallel for _, axis in loops if axis.is_reduction() and axis.parallel in GRID}
    for tensor, axis in loops:
        if axis.parallel in reduced:
            tensor.stand_ins += (f"a serial loop stands in for {axis.parallel.name}",)
            tensor.inlined, axis.parallel = len(tensor.loop.axes), ParallelType.serial


def transform_like(fusion: Fusion, reference: Tensor, selected: Sequence[Tensor] = ()) -> None:
    """Gives other tensors the reference's splits, merges and order, in place of their own."""
    for tensor, paired in _counterparts(fusion, reference, selected).items():
        if tensor.is_partial:
            continue  # its readers depend on the steps that made its partial results
        tensor.loop = LoopDomain.over(tensor.logical)
        for axis in tensor.logical:
            axis.parallel = ParallelType.serial
        try:
            tensor.loop.follow(reference.loop, paired)
        except ScheduleError as error:
            name = tensor.definition.name if tensor.definition else "an input"
            raise ScheduleError(
                f"{name} cannot follow: {error.cause}; select other tensors"
            ) from None


def parallelize_like(
    fusion: Fusion,
    reference: Tensor,
    loops: Sequence[IterDomain],
    selected: Sequence[Tensor] = (),
) -> None:
    """Copies the parallel types of some of the reference's loops to the loops made the same way."""
    for tensor, paired in _matching_loops(fusion, reference, selected).items():
        for axis in loops:
            if paired.get(axis) in tensor.loop.axes:
                paired[axis].parallel = axis.parallel


def inline_at(
    fusion: Fusion, reference: Tensor, loops: Sequence[IterDomain], selected: Sequence[Tensor] = ()
) -> None:
    """Lets tensors share with their readers the leading loops that match the given `loops`."""
    if not selected or reference in selected:
        reference.inlined = len(loops)
    for tensor, paired in _matching_loops(fusion, reference, selected).items():
        allowed = [paired.get(axis) for axis in loops]
        tensor.inlined = len(list(itertools.takewhile(allowed.__contains__, tensor.loop.axes)))


def _matching_loops(
    fusion: Fusion, reference: Tensor, selected: Sequence[Tensor]
) -> dict[Tensor, AxisPairs]:
    """Maps the reference's loops, for each tensor, to those that the same steps made for it."""
    found = _counterparts(fusion, reference, ())
    for tensor, paired in found.items():
        for model in reference.loop.steps:
            _pair_step(model, tensor.loop, paired)
    for tensor in (each for each in fusion.tensors() if each in found and each.is_reduction):
        assert tensor.definition is not None
        # After an rfactor, its reduced axes are loops of the partial results.
        (operand,), fed = tensor.definition.tensor_inputs, feeding_axes(tensor.definition, 0)
        inherited = {
            model: fed[axis] for model, axis in found.get(operand, {}).items() if axis in fed
        }
        found[tensor] = inherited | found[tensor]
    return {tensor: pairs for tensor, pairs in found.items() if not selected or tensor in selected}


def _pair_step(model: Step, domain: LoopDomain, paired: AxisPairs) -> None:
    """Adds to `paired` the results of any step in `domain` that matches `model`."""
    sources = tuple(paired[axis] for axis in model.sources if axis in paired)
    if isinstance(model, Merge) and len(sources) == 1:
        paired[model.results[0]] = sources[0]
    for step in domain.steps:
        if type(step) is not type(model) or step.sources != sources:
            continue
        if isinstance(step, Split) and isinstance(model, Split):
            if (step.factor, step.inner_split) != (model.factor, model.inner_split):
                continue
        elif len(step.results) != len(model.results):
            continue
        paired.update(zip(model.results, step.results, strict=True))


def producers(tensor: Tensor, boundary: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that this one is computed from, back to but not including `boundary`."""
    operations = operations_for([tensor], set(boundary).__contains__)[:-1]
    return [each for op in operations for each in op.outputs if isinstance(each, Tensor)]


def _counterparts(
    fusion: Fusion, reference: Tensor, selected: Sequence[Tensor]
) -> dict[Tensor, AxisPairs]:
    """For each tensor connected to the reference, a map from the reference's axes to its own."""
    links: dict[Tensor, list[tuple[Tensor, AxisPairs]]] = {reference: []}
    for operation in fusion.operations():
        result = operation.outputs[0]
        if isinstance(result, Tensor) and not operation.is_opaque and not operation.generic:
            for place, operand in enumerate(operation.inputs):
                if not isinstance(operand, Tensor):
                    continue
                forward = feeding_axes(operation, place)
                backward = {fed: axis for axis, fed in forward.items()}
                links.setdefault(operand, []).append((result, forward))
                links.setdefault(result, []).append((operand, backward))
    found = {reference: {axis: axis for axis in (*reference.loop.roots, *reference.logical)}}
    pending = deque([reference])
    while pending:
        tensor = pending.popleft()
        for neighbour, link in links[tensor]:
            if neighbour not in found:
                pairs = found[tensor].items()
                found[neighbour] = {model: link[axis] for model, axis in pairs if axis in link}
                pending.append(neighbour)
    del found[reference]
    return {tensor: pairs for tensor, pairs in found.items() if not selected or tensor in selected}
