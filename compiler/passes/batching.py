"""Gives a pure fusion one more leading axis, over which it is mapped. This is `torch.vmap`."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.errors import ProgramError
from compiler.ir.building import repeated
from compiler.ir.graph import Allocation, Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.ops.matmuls import MATMULS, operand_orders
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.shapes import new_axis
from compiler.ir.sizes import as_argument
from compiler.ir.terms import Term
from compiler.passes.pure import between

MOST_UNROLLED = 64  # the largest batch for an op that has to be repeated for each of its items


def batched(fusion: Fusion, are_mapped: Sequence[bool], size: int) -> tuple[Fusion, list[bool]]:
    """The fusion in which some tensor inputs have the batch first, and which outputs then do."""
    mapped: dict[Value, Term] = {
        each: _input(as_tensor(each), size)
        for each, is_mapped in zip(fusion.inputs, are_mapped, strict=False)
        if is_mapped
    }
    inputs = [mapped[each].value if each in mapped else each for each in fusion.inputs]
    for op in fusion.operations():
        if not mapped.keys().isdisjoint(op.inputs):
            operands = [mapped.get(each) or Term(each) for each in op.inputs]
            mapped[op.output] = _mapped(op, operands, [each in mapped for each in op.inputs], size)
    outputs = [as_tensor(mapped[each].value) if each in mapped else each for each in fusion.outputs]
    return between(inputs, outputs), [each in mapped for each in fusion.outputs]


def _input(item: Tensor, size: int) -> Term:
    axes = (new_axis(as_argument(size)), *(axis.copy() for axis in item.axes))
    return Term(Tensor(item.dtype, axes, allocation=Allocation.dense(axes)))


def _mapped(op: Operation, operands: list[Term], are_mapped: list[bool], size: int) -> Term:
    result = as_tensor(op.output)
    if op.name in MATMULS:
        return _matmul(op, operands, are_mapped)
    if op.is_convolution and not are_mapped[1]:
        images = operands[0].reshape([size * op.tensor_inputs[0].shape[0], *operands[0].shape[2:]])
        return Term(repeated(op, [images.value, op.inputs[1]])).reshape([size, *result.shape])
    if op.is_matmul or op.name == "philox" or (op.is_ragged and any(are_mapped[1:])):
        return _one_by_one(op, operands, are_mapped, size)
    for place, (operand, is_mapped) in enumerate(zip(operands, are_mapped, strict=True)):
        if op.is_elementwise or op.name == "clamp" or (op.is_window and place):  # it broadcasts
            missing = range(1, 2 + result.rank - operand.rank) if is_mapped else ()
            operands[place] = operand.unsqueeze(missing)
        elif _needs_a_batch(op, place) and not is_mapped:
            shape = [1 if _may_be_shared(op, place) else size, *operand.shape]
            operands[place] = operand.expand(shape)
    if op.is_custom_gradient and not are_mapped[0]:
        operands[0] = operands[0].expand([size, *result.shape])
    before = {"expand": [size], "reshape": [size], "slice": [0, TO_THE_END, 1], "pad": [0, 0]}
    dims = [0] * (op.name in ("permute", "stride_order")) + [dim + 1 for dim in op.dims]
    amounts = [*before.get(op.name, []), *op.numbers]
    made = operands[0].apply(op.name, *operands[1:], dims=dims, amounts=amounts, dtype=result.dtype)
    assert made.value.definition is not None
    made.value.definition.flags, made.value.definition.location = op.flags, op.location
    return made


def _needs_a_batch(op: Operation, place: int) -> bool:
    """Whether an operand has the axes of the result, unlike a fill or the bounds of ranges."""
    is_apart = place and (op.is_ragged or op.name in ("pad", "unfold", "dilate"))
    return isinstance(op.inputs[place], Tensor) and not is_apart


def _may_be_shared(op: Operation, place: int) -> bool:
    """Whether an op takes an operand with a size of 1 for the batch."""
    return (op.is_gather and op.name != "gather") or (op.is_scatter and place > 1)


def _matmul(op: Operation, operands: list[Term], are_mapped: list[bool]) -> Term:
    """A matmul of matrices with equally many axes, to which any bias is added afterwards."""
    result, is_plain = (
        as_tensor(op.output),
        not operand_orders(op)[0][-1:] < operand_orders(op)[0][-2:-1],
    )
    if not any(are_mapped[1:]) and operands[1].rank <= 2 and is_plain:  # the batch is more rows
        return Term(repeated(op, [each.value for each in operands]))
    rank, factors, added = max(2, *(each.rank for each in op.tensor_inputs)) + 1, [], list[int]()
    for place, order in enumerate(operand_orders(op)):
        factor = operands[place] if are_mapped[place] else operands[place].unsqueeze([0])
        factor = factor.permute([0, *(axis + 1 for axis in order)])
        if len(order) == 1:
            factor, added = factor.unsqueeze([1 + place]), [*added, rank - 2 + place]
        factors.append(factor.unsqueeze(range(1, 1 + rank - factor.rank)))
    product = factors[0].apply("matmul", factors[1], dtype=result.dtype).squeeze(added)
    for bias, is_mapped in zip(operands[2:], are_mapped[2:], strict=True):
        spread = bias.unsqueeze(range(1, result.rank)) if is_mapped else bias
        product = (product + spread).to(result.dtype)
    return product


def _one_by_one(op: Operation, operands: list[Term], are_mapped: list[bool], size: int) -> Term:
    if not 0 < size <= MOST_UNROLLED:
        error = ProgramError(
            f"vmap repeats this {op.name} for each item of its batch, which may have from 1 to "
            f"{MOST_UNROLLED}, and not {size}: give vmap a chunk_size"
        )
        error.location = op.location
        raise error
    results = []
    for item in range(int(size)):
        pairs = zip(operands, are_mapped, strict=True)
        own = [e.apply("select", dims=[0], amounts=[item]) if is_so else e for e, is_so in pairs]
        results.append(Term(repeated(op, [each.value for each in own])).unsqueeze([0]))
    return results[0].apply("cat", *results[1:], dims=[0])
