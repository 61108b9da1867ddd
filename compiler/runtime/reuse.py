"""Lets a pointwise kernel write a result over a tensor that nothing reads afterward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from compiler.codegen.kernel import Kernel
from compiler.heuristics.scheduler import Chain, LibraryCall
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.walk import walks
from compiler.ir.generic import dependents
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Tensor, Value
from compiler.ir.movement import MOVEMENTS
from compiler.ir.replay import extract
from compiler.pipeline import Plan

_SHIFTLESS = ("broadcast", "squeeze", "reshape", "permute", "contiguous")


def reusing(plan: Plan, donated: Collection[int]) -> Plan:
    """`donated` has the places of inputs that share no memory, and that the caller is done with.

    A library's matmul is such a tensor too, for the kernel that follows it.
    """
    last_reader = {value: segment for segment, _ in plan.steps for value in segment.inputs}
    steps = []
    for segment, choice in plan.steps:
        work = choice.implementation
        if isinstance(work, Kernel) and choice.scheduler == pointwise.NAME:
            given = (plan.fusion.inputs[place] for place in donated)
            spent = [each for each in given if last_reader.get(each) is segment]
            work = _overwriting(work, segment.inputs, spent)
        elif isinstance(work, Chain) and len(work.links) > 1:
            *others, matmul, last = work.links
            if isinstance(matmul.kernel, LibraryCall) and isinstance(last.kernel, Kernel):
                spent = [each for each in matmul.outputs if each not in work.fusion.outputs]
                last = replace(last, kernel=_overwriting(last.kernel, last.inputs, spent))
                work = replace(work, links=(*others, matmul, last))
        steps.append((segment, replace(choice, implementation=work)))
    return replace(plan, steps=steps)


def _overwriting(kernel: Kernel, inputs: Sequence[Value], spent: Collection[Value]) -> Kernel:
    fusion = kernel.fusion
    if not spent or fusion.updates() or any(each.shared_transpose for each in fusion.outputs):
        return kernel
    plain, pairs = extract(fusion.inputs, fusion.outputs), dict[int, int]()
    for place in (place for place, value in enumerate(inputs) if value in spent):
        if (output := _only_reader(plain, plain.inputs[place])) is not None:
            pairs.setdefault(output, place)
    return kernel.overwriting(pairs)


def _only_reader(fusion: Fusion, source: Value) -> int | None:
    """The one output that reads it, if each element is read just where that one's is stored."""
    if not isinstance(source, Tensor) or source.layout.alignment < MAX_ALIGNMENT:
        return None
    readers = dependents(fusion.outputs, [source])
    names = {op.name for op in fusion.operations() if op.output in readers}
    if any(name in MOVEMENTS and name not in _SHIFTLESS for name in names):
        return None
    outputs = [place for place, each in enumerate(fusion.outputs) if each in readers]
    if len(outputs) != 1 or source.layout.span != (0, source.size):
        return None
    output = fusion.outputs[outputs[0]]
    for walk in (walk for walk in walks(fusion) if outputs[0] in walk.outputs):
        loads = [load for load in walk.loads if load.tensor is source]
        is_alike = (output.dtype, output.size) == (source.dtype, source.size)
        if is_alike and all(load.slopes == walk.strides for load in loads):
            return outputs[0]
    return None
