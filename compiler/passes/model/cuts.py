"""Finds where to cut a region's fusion, whose kernels would otherwise repeat much work."""

from __future__ import annotations

from collections.abc import Iterator

from compiler.ir.graph import Operation, Value, as_tensor
from compiler.ir.model import elements, family
from compiler.ir.ops.imported import Composite, Family
from compiler.passes.model.region import Region

_REUSES = 8  # a stored result is a table if the largest tensor is this many times its size
_LONG = 24  # more ops than this are too many to repeat in each pass of a normalization
_SUMMING = (Family.REDUCTION, Family.NORMALIZATION, Family.MATMUL)


def find_cuts(region: Region, large: int) -> set[Value | Operation]:
    """The results whose readers go in a later kernel, and the operations to run in two steps.

    There are none unless some result has `large` elements, since a launch then costs the most.
    """
    largest = max(elements(each) for op in region.operations for each in op.outputs)
    if largest < large:
        return set()
    return {*_tables(region, largest), *_before_normalizations(region)}


def _tables(region: Region, largest: int) -> Iterator[Value]:
    """Small outputs that a much larger elementwise kernel would compute again and again.

    RoPE's cosines are one. They are stored for later layers in any case.
    """
    if set(map(family, region.operations)).isdisjoint(_SUMMING):
        yield from (each for each in region.outputs if largest >= _REUSES * elements(each))


def _before_normalizations(region: Region) -> Iterator[Value | Operation]:
    """The operands that cost too much to compute in each pass of a normalization.

    It also yields each channels-last one with two steps, such as BatchNorm's backward pass, whose
    operand comes from over two full-size inputs. In one kernel, it would read all of those twice.
    """
    before: dict[Value, set[Operation]] = {}
    for op in region.operations:
        sources = [before.get(each, set()) for each in op.inputs]
        before.update(dict.fromkeys(op.outputs, {op}.union(*sources)))
        if not isinstance(op.kind, Composite) or op.kind.family is not Family.NORMALIZATION:
            continue
        operand = as_tensor(op.inputs[0])
        streams = {value for each in sources[0] for value in each.inputs if value in region.inputs}
        if len(sources[0]) > _LONG:
            yield operand
        elif op.kind.has_two_steps and operand.strides[1] == 1:
            full_streams = sum(elements(each) == elements(operand) for each in streams)
            if full_streams > 2:
                yield op
