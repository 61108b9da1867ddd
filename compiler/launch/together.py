"""Joins independent programs into one, in which their equal launches are one launch."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence

from compiler.codegen import many
from compiler.codegen.kernel import Kernel
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Value
from compiler.ir.sizes import round_up, typical
from compiler.launch.program import Allocate, Launch, Program, Slot, Step, View, slot_for
from compiler.passes.bundles import Member

_MOST_TEMPORARY = 2**26  # bytes, for all the programs that run side by side
_MOST_POOLED = 2**16  # bytes, for an array that shares an allocation


def together(
    parts: Sequence[tuple[Member, Program]], returned: Collection[Value]
) -> tuple[Member, Program]:
    """The program of a whole wave, and its place in the graph, which has the `returned` outputs."""
    inputs = {value: slot_for(value) for member, _ in parts for value in member.inputs}
    outputs, updated, batches, temporary = {}, set[Slot](), [list[list[Step]]()], 0
    for member, program in parts:
        operands = [inputs[each] for each in member.inputs]
        steps, results = program.at(member.sizes).inlined(operands)
        own = sum(
            _bytes(s.result) for s in steps if isinstance(s, Allocate) and s.result not in results
        )
        if (temporary := temporary + own) > _MOST_TEMPORARY:
            batches, temporary = [*batches, []], own
        batches[-1].append(steps)
        updated.update(operands[place] for place in program.updated)
        for value, result in zip(member.outputs, results, strict=True):
            outputs[value] = result
    steps = [step for batch in batches for step in _in_step(batch)]
    steps = _pooled(steps, {slot for value, slot in outputs.items() if value in returned})
    for value, result in outputs.items():
        if result.spec != ArraySpec.of(value):  # a flat member's is a vector
            outputs[value] = slot_for(value)
            steps.append(View(outputs[value], result, 0))
    places = frozenset(n for n, each in enumerate(inputs.values()) if each in updated)
    program = Program(tuple(inputs.values()), tuple(steps), tuple(outputs.values()), places)
    return Member(list(inputs), list(outputs), {}), program


def _in_step(programs: Sequence[Sequence[Step]]) -> Iterator[Step]:
    """The steps of all, with each one's first launch, then each one's second, and so on."""
    running = list(map(iter, programs))
    while running:
        equals, waiting, running = dict[Hashable, list[Launch]](), running, []
        for steps in waiting:
            for step in steps:
                if isinstance(step, Launch) and isinstance(step.kernel, Kernel):
                    equals.setdefault(many.merging_key(step.kernel) or step, []).append(step)
                    running.append(steps)
                    break
                yield step
        for launches in equals.values():
            yield from _merged(launches)


def _merged(launches: Sequence[Launch]) -> Iterator[Launch]:
    kernels = [each.kernel for each in launches if isinstance(each.kernel, Kernel)]
    most = many.most_members(kernels[0])
    for start in range(0, len(launches), most):
        own = launches[start : start + most]
        inputs = tuple(slot for each in own for slot in each.inputs)
        outputs = tuple(slot for each in own for slot in each.outputs)
        yield (
            Launch(many.merged(kernels[start : start + most]), inputs, outputs)
            if own[1:]
            else own[0]
        )


def _pooled(steps: Sequence[Step], apart: Collection[Slot]) -> list[Step]:
    """The steps, with one allocation for all small arrays of a type but those `apart`."""
    pools: dict[DataType, list[Slot]] = {}
    for slot in (each.result for each in steps if isinstance(each, Allocate)):
        if (
            slot.spec
            and not slot.spec.symbols
            and slot not in apart
            and _bytes(slot) <= _MOST_POOLED
        ):
            pools.setdefault(slot.spec.dtype, []).append(slot)
    first, pooled = list[Step](), set[Slot]()
    for dtype, slots in ((dtype, slots) for dtype, slots in pools.items() if slots[1:]):
        lengths = [round_up(_bytes(each), MAX_ALIGNMENT) // dtype.itemsize for each in slots]
        *starts, length = itertools.accumulate(lengths, initial=0)
        first.append(Allocate(pool := Slot(ArraySpec(dtype, (length,), (1,)))))
        first += (View(slot, pool, start) for slot, start in zip(slots, starts, strict=True))
        pooled.update(slots)
    return first + [s for s in steps if not (isinstance(s, Allocate) and s.result in pooled)]


def _bytes(slot: Slot) -> int:
    assert slot.spec is not None
    return typical(slot.spec.byte_range[1])
