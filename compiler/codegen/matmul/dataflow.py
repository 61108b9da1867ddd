"""Finds a segment's matmul, and follows each element of its result to the outputs."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.access import reshape_groups
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.operations import viewed
from compiler.ir.sizes import plain
from compiler.ir.solver import Solution, flatten, unflatten

Position = tuple[Index, ...]

_IN_PLACE = ("update", "contiguous", "stride_order", "expand")


def only_matmul(fusion: Fusion) -> tuple[Operation, Tensor]:
    """A segment's one matmul and its result.

    Raises `UnsupportedError` if the segment has work that can be no prologue or epilogue.
    """
    operations = fusion.operations()
    matmuls = [op for op in operations if op.is_matmul]
    if len(matmuls) != 1:
        count = "more than one" if matmuls else "no"
        raise UnsupportedError(f"the segment has {count} matmul or linear")
    (matmul,), result = matmuls, matmuls[0].output
    assert isinstance(result, Tensor)
    if any(target in sources_of(matmul) for target in fusion.updates().values()):
        raise UnsupportedError("an operand is updated in place")
    if any(tensor.is_reduction for tensor in fusion.tensors()):
        raise UnsupportedError("an epilogue cannot hold a reduction")
    if any(op.is_collective or (op.is_opaque and not op.is_matmul) for op in operations):
        raise UnsupportedError("the segment has a scan, a sort or a scatter")
    if any(op.is_window for op in operations):
        raise UnsupportedError("the segment has a window")
    if any(output.is_view for output in fusion.outputs):
        raise UnsupportedError("an output is a view")
    return matmul, result


def sources_of(matmul: Operation) -> set[Value]:
    """A matmul's operands, and every value that they are computed from."""
    before = operations_for(matmul.tensor_inputs)
    return {value for op in (*before, matmul) for value in op.inputs}


def follow(fusion: Fusion, source: Tensor, start: Position) -> dict[Tensor, Position]:
    """Maps each tensor computed from `source` to the element that `source[start]` goes into.

    Raises `UnsupportedError` unless that is exactly one element, and every output has one.
    """
    found = {source: _on(source, start)}
    for op in fusion.operations():
        if operands := [v for v in op.read_inputs if isinstance(v, Tensor) and v in found]:
            assert isinstance(op.output, Tensor)
            places = {_on(op.output, _moved(op, each, found[each])) for each in operands}
            if len(places) > 1:
                raise UnsupportedError(f"{op.name} takes two different elements of the matmul")
            found[op.output] = places.pop()
    if not all(output in found for output in fusion.outputs):
        raise UnsupportedError("an output does not depend on the matmul")
    return found


def check_elementwise(fusion: Fusion, result: Tensor) -> None:
    """Raises `UnsupportedError` unless a thread can do an element's whole epilogue by itself."""
    start = (Index.of(Variable(str(n), axis.known_size)) for n, axis in enumerate(result.axes))
    found = follow(fusion, result, tuple(start))
    stores = {output: Element(output, found[output]) for output in fusion.outputs}
    for update, target in fusion.updates().items():
        others = [each for each in stores.values() if each.tensor is not result]
        for step in plan_elements(others, Solution({}), buffered=[result]):
            if step.element.tensor is target and step.element.address != stores[update].address:
                raise UnsupportedError("an input is updated in place, and read by another thread")


def runs_along_m(fusion: Fusion, result: Tensor) -> bool:
    """Whether the last output is consecutive in memory down the matmul's columns."""
    lane = Variable("lane", 2, is_lane=True)
    output, steps = fusion.outputs[-1], []
    for place in (result.rank - 2, result.rank - 1):
        index = tuple(Index.of(lane) if n == place else ZERO for n in range(result.rank))
        pairs = zip(follow(fusion, result, index)[output], output.strides, strict=True)
        steps.append(sum((each * stride for each, stride in pairs), ZERO).terms.get(lane))
    return steps[0] == 1 != steps[1]


def _on(tensor: Tensor, index: Sequence[Index]) -> Position:
    """An index as it applies to `tensor`: aligned from the right, and 0 on axes of size 1."""
    padded = [ZERO] * (tensor.rank - len(index)) + list(index)
    return tuple(ZERO if a.is_unit else i for a, i in zip(tensor.axes, padded, strict=True))


def _moved(op: Operation, operand: Tensor, index: Position) -> Sequence[Index]:
    """The index in an op's result to which the operand's element at `index` goes."""
    output = op.output
    assert isinstance(output, Tensor)
    if output.size != operand.size:
        raise UnsupportedError(f"{op.name} does not make one element of each of the matmul's")
    if op.is_elementwise or op.name in _IN_PLACE:
        return index
    if op.name == "permute":
        return [index[axis] for axis in op.dims]
    if op.name not in ("reshape", "broadcast", "squeeze"):
        raise UnsupportedError(f"{op.name} of the matmul is not elementwise")
    moved = [ZERO] * output.rank
    for old, new in reshape_groups(operand.axes, output.axes):
        moved[new] = unflatten(flatten(index[old], operand.axes[old]), output.axes[new])
    return moved


def paired_bias(fusion: Fusion, matmul: Operation) -> tuple[int, int] | None:
    """Locates a linear's bias, as an input's position and an offset in that input.

    Returns None if there is no bias, or if it cannot be loaded in aligned pairs.
    """
    for bias in matmul.tensor_inputs[2:]:
        is_even = bias.size % 2 == 0 and bias.layout.alignment % (2 * bias.dtype.itemsize) == 0
        if is_even and bias.strides == (1,) and viewed(bias).definition is None:
            return fusion.inputs.index(viewed(bias)), plain(bias.layout.offset)
    return None
