"""Finds where to cut a region's fusion, whose kernels would otherwise repeat much work."""

from __future__ import annotations

from collections.abc import Iterator

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Value, as_tensor, operations_for
from compiler.ir.model import elements, family, is_primitive
from compiler.ir.ops.imported import Composite, Family
from compiler.passes.model.region import Region

_REUSES = 8  # a stored result is a table if the largest tensor is this many times its size
_LONG = 24  # more ops than this are too many to repeat in each pass of a normalization
_ELEMENTWISE = (Family.POINTWISE, Family.VIEW)
_SUMMING = (Family.REDUCTION, Family.NORMALIZATION, Family.FUSION)


def find_cuts(region: Region, large: int) -> set[Value | Operation]:
    """The results whose readers go in a later kernel, and the operations to run in two steps.

    There are none unless some result has `large` elements, since a launch then costs the most.
    """
    largest = max(elements(each) for op in region.operations for each in op.outputs)
    if largest < large:
        return set()
    return {
        *_tables(region, largest),
        *_before_normalizations(region),
        *_epilogues(region),
        *_gates(region),
        *_after_windows(region),
    }


def _tables(region: Region, largest: int) -> Iterator[Value]:
    """Small outputs that a much larger elementwise kernel would compute again and again.

    RoPE's cosines are one. They are stored for later layers in any case.
    """
    if set(map(family, region.operations)).isdisjoint(_SUMMING):
        products = set[Value]()
        for op in region.operations:
            if family(op) is Family.MATMUL or not products.isdisjoint(op.inputs):
                products.update(op.outputs)
        small = (each for each in region.outputs if largest >= _REUSES * elements(each))
        yield from (each for each in small if each not in products)


def _epilogues(region: Region) -> Iterator[Value]:
    """The results that a matmul's kernel should store in place of its own, which costs no more.

    One is a window's operand, which would be computed again for each window over it. Another is the
    gradient that comes to a channels-last BatchNorm, whose two passes would each read its mask.
    """
    readers: dict[Value, list[Operation]] = {}
    for op in region.operations:
        for each in op.inputs:
            readers.setdefault(each, []).append(op)
    for matmul in (op for op in region.operations if family(op) is Family.MATMUL):
        live, end = {matmul.output}, matmul.output
        for op in region.operations:
            if live.isdisjoint(op.inputs):
                continue
            gains = is_primitive(op, "window") or _reads_a_mask_twice(op, region)
            if gains and live == {end} != {matmul.output}:
                yield end
            if family(op) not in _ELEMENTWISE or end in region.outputs:
                break
            for each in live.intersection(op.inputs):
                readers[each] = [other for other in readers[each] if other is not op]
            end = op.outputs[0]
            live = {each for each in live if readers[each]} | {end}


def _gates(region: Region) -> Iterator[Value]:
    """The products of two matmuls' results that are reduced and then read again, as in quantizing.

    No epilogue can do all that, but one can store the product, which is half as much.
    """
    matmuls = {op.output for op in region.operations if family(op) is Family.MATMUL}
    products = _elementwise_from(matmuls, region)
    for op in (each for each in region.operations if is_primitive(each, "mul")):
        if len(products.intersection(op.inputs)) == 2 and op.output.dtype.is_float16:
            later = _elementwise_from({op.output}, region)
            readers = [family(t) for t in region.operations if not later.isdisjoint(t.inputs)]
            returned = later.intersection(region.outputs)
            ends = len(returned) + sum(each not in _ELEMENTWISE for each in readers)
            is_read_again = Family.NORMALIZATION in readers or (
                Family.REDUCTION in readers and ends > 1
            )
            before = operations_for([op.output], lambda v: v in matmuls or v not in products)
            if is_read_again and not any(v in region.outputs for t in before for v in t.inputs):
                yield op.output


def _elementwise_from(sources: set[Value], region: Region) -> set[Value]:
    found = set(sources)
    for op in region.operations:
        if family(op) in _ELEMENTWISE and not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _after_windows(region: Region) -> Iterator[Value]:
    """The operands of normalizations that join a window's result with other tensors of its size.

    That result is stored in any case, and each of the norm's passes would read the others too.
    """
    streams: dict[Value, int] = {}  # how many such tensors each result has joined
    for op in region.operations:
        size, given = elements(op.outputs[0]), [each for each in op.inputs if each in streams]
        if is_primitive(op, "window"):
            streams[op.outputs[0]] = 0
        elif family(op) is Family.NORMALIZATION and streams.get(op.inputs[0]):
            yield op.inputs[0]
        elif family(op) is Family.POINTWISE and given and elements(given[0]) == size:
            others = sum(elements(each) == size for each in set(op.inputs)) - 1
            streams[op.outputs[0]] = streams[given[0]] + others


def _reads_a_mask_twice(op: Operation, region: Region) -> bool:
    """Whether a normalization takes two passes, over a gradient that some other tensor selects."""
    if not _takes_two_passes(op) or not (maker := op.inputs[0].definition):
        return False
    tests = (each.definition for each in maker.inputs if each.dtype is DataType.Bool)
    read = {each for test in tests if test for each in test.inputs}
    return not read.isdisjoint({*region.inputs} - {*op.inputs})


def _takes_two_passes(op: Operation) -> bool:
    has_two_steps = isinstance(op.kind, Composite) and op.kind.has_two_steps
    return has_two_steps and op.tensor_inputs[0].strides[1] == 1


def _before_normalizations(region: Region) -> Iterator[Value | Operation]:
    """The operands that cost too much to compute in each pass of a normalization.

    It also yields each channels-last one with two steps, such as BatchNorm's backward pass, whose
    operand comes from over two full-size inputs. In one kernel, it would read all of those twice.
    """
    before: dict[Value, set[Operation]] = {}
    for op in region.operations:
        sources = [before.get(each, set()) for each in op.inputs]
        before.update(dict.fromkeys(op.outputs, {op}.union(*sources)))
        if family(op) is not Family.NORMALIZATION:
            continue
        operand = as_tensor(op.inputs[0])
        streams = {value for each in sources[0] for value in each.inputs if value in region.inputs}
        if len(sources[0]) > _LONG:
            yield operand
        elif _takes_two_passes(op):
            full_streams = sum(elements(each) == elements(operand) for each in streams)
            if full_streams > 2:
                yield op
