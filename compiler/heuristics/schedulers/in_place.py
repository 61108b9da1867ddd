"""Finds the inputs of a pointwise kernel whose memory one of its outputs could take."""

from __future__ import annotations

from compiler.heuristics.schedulers.walk import walks
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Tensor, Value

# The movement ops that keep each element at its offset, if the layouts on both sides agree.
_SHIFTLESS = ("broadcast", "squeeze", "reshape", "permute", "contiguous")


def overwritable(fusion: Fusion) -> tuple[tuple[int, int], ...]:
    """The (output, input) pairs, by position, in which the output may overwrite the input.

    Only that output reads the input, and it reads each element at the offset where it stores its
    own. The pairs become `Kernel.may_overwrite`.
    """
    if fusion.updates():
        return ()
    sources: dict[Value, frozenset[Value]] = {each: frozenset([each]) for each in fusion.inputs}
    shifted: set[Value] = set()
    for op in fusion.operations():
        sources[op.output] = frozenset[Value]().union(*(sources.get(v, ()) for v in op.inputs))
        if op.is_window or (op.is_movement and op.name not in _SHIFTLESS):
            shifted |= sources[op.output]

    pairs = []
    for place, source in enumerate(fusion.inputs):
        readers = [n for n, output in enumerate(fusion.outputs) if source in sources[output]]
        is_candidate = isinstance(source, Tensor) and source not in shifted and len(readers) == 1
        if is_candidate and _lie_alike(fusion, source, readers[0]):
            pairs.append((readers[0], place))
    return tuple(pairs)


def _lie_alike(fusion: Fusion, source: Value, number: int) -> bool:
    """Whether an input is dense and aligned, and has the dtype and layout of output `number`."""
    assert isinstance(source, Tensor)
    output, layout = fusion.outputs[number], source.layout
    if layout.alignment < MAX_ALIGNMENT or layout.span != (0, source.size):
        return False
    return (output.dtype, output.size) == (source.dtype, source.size) and any(
        all(load.slopes == walk.strides for load in walk.loads if load.tensor is source)
        for walk in walks(fusion)
        if number in walk.outputs
    )
