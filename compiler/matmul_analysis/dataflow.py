"""Takes a segment apart at its product, and follows each element of that to the outputs."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.codegen.elements import Element, plan_elements
from compiler.ir.access import reshape_groups
from compiler.ir.delegated import DELEGATED
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Allocation, Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.layout import allocated, copy_of
from compiler.ir.operations import apply_to_tensors, cast_tensor, viewed
from compiler.ir.pointwise import POINTWISE
from compiler.ir.products import PRODUCTS
from compiler.ir.replay import as_input, extract, replay, same_layout
from compiler.ir.sizes import Dynamic
from compiler.ir.solver import Solution, flatten, unflatten
from compiler.matmul_analysis.layouts import UnsupportedError

Position = tuple[Index, ...]

_IN_PLACE = (*POINTWISE, "cast", "update", "contiguous", "stride_order", "expand")


def only_product(fusion: Fusion) -> tuple[Operation, Tensor]:
    """The product and its result, if all else in the segment is a prologue or its epilogue."""
    operations = fusion.operations()
    products = [op for op in operations if op.name in PRODUCTS]
    if len(products) != 1:
        count = "more than one" if products else "no"
        raise UnsupportedError(f"the segment has {count} matmul or linear")
    (product,), result = products, products[0].output
    assert isinstance(result, Tensor)
    if any(target in sources_of(product) for target in fusion.updates().values()):
        raise UnsupportedError("an operand is updated in place")
    if any(tensor.is_reduction for tensor in fusion.tensors()):
        raise UnsupportedError("an epilogue cannot hold a reduction")
    if any(op.name in DELEGATED for op in operations):
        raise UnsupportedError("the segment has a scan, a sort or a scatter")
    if any(output.is_view for output in fusion.outputs):
        raise UnsupportedError("an output is a view")
    return product, result


def sources_of(product: Operation) -> set[Value]:
    """All that its operands are computed from, and they themselves."""
    before = operations_for(product.tensor_inputs)
    return {value for op in (*before, product) for value in op.inputs}


def with_matrices(fusion: Fusion, product: Operation) -> Fusion:
    """The same segment, in which an operand that is a vector has one row or one column."""
    (a, b, *biases), result = product.tensor_inputs, as_tensor(product.output)
    if a.rank > 1 and b.rank > 1:
        return fusion
    if a.rank == b.rank:
        raise UnsupportedError("both operands are vectors, which leaves a tile almost empty")
    if a.rank == 1:
        a = apply_to_tensors("broadcast", [a], a.dtype, [0])
    else:
        b = apply_to_tensors("broadcast", [b], b.dtype, [int(not PRODUCTS[product.name].b)])
    wide = apply_to_tensors(product.name, [a, b, *biases], result.dtype)
    assert wide.definition is not None
    wide.definition.is_rough = product.is_rough
    added = wide.rank - 1 - (product.tensor_inputs[0].rank == 1)
    return replacing(fusion, result, apply_to_tensors("squeeze", [wide], wide.dtype, [added]))


def replacing(fusion: Fusion, old: Tensor, new: Tensor, *more_inputs: Tensor) -> Fusion:
    """A copy in which `new`, which is computed from the inputs or is one more, stands for `old`."""
    same: dict[Value, Value] = {value: value for value in fusion.inputs}
    outputs = replay(same | {old: allocated(new)}, fusion.outputs).outputs
    for before, after in zip(fusion.outputs, outputs, strict=True):
        after.allocation, after.is_view = same_layout(before, after), False
    return extract([*fusion.inputs, *more_inputs], outputs)


def follow(fusion: Fusion, source: Tensor, start: Position) -> dict[Tensor, Position]:
    """The one element of each later tensor that the element of `source` at `start` goes into."""
    found = {source: _on(source, start)}
    for op in fusion.operations():
        if operands := [v for v in op.read_inputs if isinstance(v, Tensor) and v in found]:
            assert isinstance(op.output, Tensor)
            places = {_on(op.output, _moved(op, each, found[each])) for each in operands}
            if len(places) > 1:
                raise UnsupportedError(f"{op.name} takes two different elements of the product")
            found[op.output] = places.pop()
    if not all(output in found for output in fusion.outputs):
        raise UnsupportedError("an output does not depend on the product")
    return found


def check_elementwise(fusion: Fusion, result: Tensor) -> None:
    """The thread that has an element of the product must be able to do all that depends on it."""
    start = (Index.of(Variable(str(n), axis.known_size)) for n, axis in enumerate(result.axes))
    found = follow(fusion, result, tuple(start))
    stores = {output: Element(output, found[output]) for output in fusion.outputs}
    for update, target in fusion.updates().items():
        others = [each for each in stores.values() if each.tensor is not result]
        for step in plan_elements(others, Solution({}), buffered=[result]):
            if step.element.tensor is target and step.element.address != stores[update].address:
                raise UnsupportedError("an input is updated in place, and read by another thread")


def runs_along_m(fusion: Fusion, result: Tensor) -> bool:
    """Whether the last output is consecutive in memory down the product's columns."""
    lane = Variable("lane", 2, is_lane=True)
    output, steps = fusion.outputs[-1], []
    for place in (result.rank - 2, result.rank - 1):
        index = tuple(Index.of(lane) if n == place else ZERO for n in range(result.rank))
        pairs = zip(follow(fusion, result, index)[output], output.strides, strict=True)
        steps.append(sum((each * stride for each, stride in pairs), ZERO).terms.get(lane))
    return steps[0] == 1 != steps[1]


def _on(tensor: Tensor, index: Sequence[Index]) -> Position:
    padded = [ZERO] * (tensor.rank - len(index)) + list(index)
    return tuple(ZERO if a.is_unit else i for a, i in zip(tensor.axes, padded, strict=True))


def _moved(op: Operation, operand: Tensor, index: Position) -> Sequence[Index]:
    output = op.output
    assert isinstance(output, Tensor)
    if output.size != operand.size:
        raise UnsupportedError(f"{op.name} does not make one element of each of the product's")
    if op.name in _IN_PLACE:
        return index
    if op.name == "permute":
        return [index[axis] for axis in op.dims]
    if op.name not in ("reshape", "broadcast", "squeeze"):
        raise UnsupportedError(f"{op.name} of the product is not elementwise")
    moved = [ZERO] * output.rank
    for old, new in reshape_groups(operand.axes, output.axes):
        moved[new] = unflatten(flatten(index[old], operand.axes[old]), output.axes[new], {})
    return moved


def sums_like(result: Tensor, dtype: DataType, splits: int, along_m: bool) -> Tensor:
    """Stands for a product's accumulators. With a split K, there is a first axis for the splits."""
    axes = list(as_tensor(as_input(result)).axes)
    if splits > 1:
        axes.insert(0, IterDomain(Dynamic(splits)))
    order = [*axes[:-2], axes[-1], axes[-2]] if along_m else axes
    return Tensor(dtype, tuple(axes), allocation=Allocation.dense(order))


def after_sums(fusion: Fusion, product: Operation, sums: Tensor, adds_bias: bool) -> Fusion:
    """The segment with `sums` for a last input, in place of the product's multiplications."""
    result, total = as_tensor(product.output), sums
    if sums.rank > result.rank:
        total, *others = (
            apply_to_tensors("select", [sums], sums.dtype, [0], [split])
            for split in range(sums.shape[0])
        )
        for term in others:
            total = apply_to_tensors("add", [total, term], sums.dtype)
    for bias in product.tensor_inputs[2:] if adds_bias else ():
        total = apply_to_tensors("add", [total, cast_tensor(bias, sums.dtype)], sums.dtype)
    total = copy_of(sums) if total is sums else total
    return replacing(fusion, result, cast_tensor(total, result.dtype), sums)


def paired_bias(fusion: Fusion, product: Operation) -> tuple[int, int] | None:
    """A linear's bias as an input's place and an offset in that, if it can be loaded in pairs."""
    for bias in product.tensor_inputs[2:]:
        is_even = bias.size % 2 == 0 and bias.layout.alignment % (2 * bias.dtype.itemsize) == 0
        if is_even and bias.strides == (1,) and viewed(bias).definition is None:
            return fusion.inputs.index(viewed(bias)), int(bias.layout.offset)
    return None


def as_tensor(value: Value) -> Tensor:
    assert isinstance(value, Tensor)
    return value
