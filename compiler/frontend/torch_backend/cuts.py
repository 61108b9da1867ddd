"""Finds where to cut a region's fusion, whose kernels would otherwise repeat much work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

from compiler.frontend.torch_backend.program import Call, Kind, Var
from compiler.frontend.torch_backend.regions import Region
from compiler.heuristics.schedulers.pointwise import LARGE

aten = torch.ops.aten

_REUSES = 8  # a stored result is a table if the largest tensor is this many times its size
_LONG = 24  # more calls than this are too many to repeat in each pass of a normalization
_SUMMING = (Kind.REDUCTION, Kind.NORMALIZATION, Kind.MATMUL)
_MOVES = (aten.constant_pad_nd.default, aten.clone.default)


def set_apart(region: Region) -> set[Var | Call]:
    """The results whose readers go in a later kernel, and the BatchNorms to run in two steps."""
    largest = max(var.size for call in region.calls for var in call.results)
    if largest < LARGE:
        return set()
    return {*_tables(region, largest), *_windowed(region), *_before_normalizations(region)}


def _tables(region: Region, largest: int) -> Iterator[Var]:
    """Small outputs that a much larger elementwise kernel would compute again and again.

    RoPE's cosines are one. They are stored for later layers in any case.
    """
    if {call.kind for call in region.calls}.isdisjoint(_SUMMING):
        yield from (var for var in region.outputs if largest >= _REUSES * var.size)


def _windowed(region: Region) -> Iterator[Var]:
    """Computed tensors that a pool's overlapping windows read, each element several times."""
    read = {each for call in region.calls if call.kind is not Kind.VIEW for each in call.operands}
    reads: Counter[Var] = Counter()
    for call in region.calls:
        if call.op in (aten.slice.Tensor, aten.constant_pad_nd.default) and call.result in read:
            reads[call.operands[0].base] += call.result.size
    for var in (var for var, count in reads.items() if count >= 2 * var.size >= LARGE):
        while var.call in region.calls and var.call and var.call.op in _MOVES:
            var = var.call.operands[0].base
        if var.call in region.calls and var.call and var.call.kind is not Kind.SOURCE:
            yield var


def _before_normalizations(region: Region) -> Iterator[Var | Call]:
    """The operands that cost too much to compute in each pass of a normalization.

    It also yields each channels-last BatchNorm backward whose gradient comes from over two
    full-size inputs, since it would read all of those twice.
    """
    before: dict[Var, set[Call]] = {}
    for call in region.calls:
        sources = [before.get(each, set()) for each in call.operands]
        before.update(dict.fromkeys(call.results, {call}.union(*sources)))
        if call.kind is not Kind.NORMALIZATION:
            continue
        operand = call.operands[0]
        streams = {var for each in sources[0] for var in each.operands if var in region.inputs}
        if len(sources[0]) > _LONG:
            yield operand
        elif call.op is aten.native_batch_norm_backward.default and operand.strides[1] == 1:
            full_streams = sum(each.size == operand.size for each in streams)
            if full_streams > 2:
                yield call
