"""Rewrites of a segment with a matmul, each into the form that some kernel computes.

Each returns a copy, since the other kernels need the segment as it was.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Allocation, Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated, copy_of
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.matmuls import MATMULS, is_joined, operand_orders, pieces_of
from compiler.ir.replay import as_input, extract, replay, same_layout
from compiler.ir.scaling import finished
from compiler.ir.symbols import Dynamic


def with_matrices(fusion: Fusion, matmul: Operation) -> Fusion:
    """The same segment, in which an operand that is a vector has one row or one column."""
    (a, b, *biases), result = matmul.tensor_inputs, as_tensor(matmul.output)
    if a.rank > 1 and b.rank > 1:
        return fusion
    if a.rank == 1:
        a = apply_to_tensors("broadcast", [a], a.dtype, [0])
    else:
        b = apply_to_tensors(
            "broadcast", [b], b.dtype, [int(not MATMULS[matmul.name].transposes_b)]
        )
    wide = apply_to_tensors(matmul.name, [a, b, *biases], result.dtype)
    assert wide.definition is not None
    wide.definition.is_approximate = matmul.is_approximate
    added = wide.rank - 1 - (matmul.tensor_inputs[0].rank == 1)
    return replacing(fusion, result, apply_to_tensors("squeeze", [wide], wide.dtype, [added]))


def replacing(fusion: Fusion, old: Tensor, new: Tensor, *more_inputs: Tensor) -> Fusion:
    """A copy of a fusion in which `new` replaces `old`.

    `new` is computed from the fusion's inputs and `more_inputs`, which the copy takes too.
    """
    return replacing_all(fusion, {old: new}, more_inputs)


def replacing_all(
    fusion: Fusion, replaced: Mapping[Value, Tensor], more_inputs: Sequence[Tensor] = ()
) -> Fusion:
    """Does what `replacing` does, for several tensors."""
    given: dict[Value, Value] = {value: value for value in (*fusion.inputs, *more_inputs)}
    given |= {old: allocated(new) for old, new in replaced.items()}
    outputs = replay(given, fusion.outputs).outputs
    for before, after in zip(fusion.outputs, outputs, strict=True):
        after.allocation, after.is_view = same_layout(before, after), False
    return extract([*fusion.inputs, *more_inputs], outputs)


def accumulators_like(result: Tensor, dtype: DataType, splits: int, along_m: bool) -> Tensor:
    """An input tensor that stands for a matmul's accumulators.

    If K is split, it has a leading axis for the splits. With `along_m`, it is column-major.
    """
    axes = list(as_tensor(as_input(result)).axes)
    if splits > 1:
        axes.insert(0, IterDomain(Dynamic(splits)))
    order = [*axes[:-2], axes[-1], axes[-2]] if along_m else axes
    return Tensor(dtype, tuple(axes), allocation=Allocation.dense(order))


def after_accumulators(
    fusion: Fusion, matmul: Operation, accumulators: Tensor, are_bare: bool
) -> Fusion:
    """The segment's epilogue: a copy that takes `accumulators` as a last input, and has no matmul.

    It adds up the splits of K, gives sums that `are_bare` their scales and their bias, and casts
    to the result's type.
    """
    result, total = as_tensor(matmul.output), accumulators
    if accumulators.rank > result.rank:
        total, *others = (
            apply_to_tensors("select", [accumulators], accumulators.dtype, [0], [split])
            for split in range(accumulators.shape[0])
        )
        for term in others:
            total = apply_to_tensors("add", [total, term], accumulators.dtype)
    total = finished(matmul, total) if are_bare else total
    total = copy_of(accumulators) if total is accumulators else total
    return replacing(fusion, result, cast_tensor(total, result.dtype), accumulators)


def with_stored_operands(fusion: Fusion, copies: Mapping[int, Tensor]) -> Fusion:
    """The segment with extra inputs, from which its matmul reads stored copies of its operands.

    `copies` maps an operand's position to its copy. A padded copy is sliced back to size.
    """
    rest = extract(fusion.inputs, fusion.outputs)
    (matmul,) = (op for op in rest.operations() if op.is_matmul)
    inputs = list(matmul.tensor_inputs)
    for place, copy in copies.items():
        rest.inputs.append(stored := as_tensor(as_input(copy)))
        bounds = [each for axis in inputs[place].axes for each in (0, axis.known_size, 1)]
        if stored.shape != inputs[place].shape:
            stored = allocated(apply_to_tensors("slice", [stored], stored.dtype, (), bounds))
        inputs[place] = stored
    matmul.inputs = tuple(inputs)
    return rest


def with_a_matmul_for_each_piece(fusion: Fusion, matmul: Operation) -> Fusion:
    """The same segment with several matmuls, if its one is joined along N.

    Each stands for its piece of the result, or of the result's transpose, so nothing is copied.
    """
    (x, weight, *biases), result = matmul.tensor_inputs, as_tensor(matmul.output)
    if is_joined(x) or not is_joined(weight):
        return fusion

    def linear(*operands: Tensor) -> Tensor:
        own = apply_to_tensors("linear", operands, result.dtype)
        assert own.definition is not None
        own.definition.flags = matmul.flags
        return own

    terms = [linear(x, *each) for each in zip(*map(pieces_of, (weight, *biases)), strict=True)]
    starts = itertools.accumulate((each.shape[-1] for each in terms), initial=0)
    pieces = {(start, each.shape): each for start, each in zip(starts, terms, strict=False)}
    replaced: dict[Value, Tensor] = {
        result: apply_to_tensors("cat", terms, result.dtype, [result.rank - 1])
    }
    for op in fusion.operations():
        if op.name == "slice" and op.inputs[0] is result and op.numbers[-1] == 1:
            key = op.numbers[-3], as_tensor(op.output).shape
            replaced |= {op.output: pieces.pop(key)} if key in pieces else {}
        elif op.name == "permute" and not biases and as_tensor(op.output).order == (0, 1):
            term = replaced.get(op.inputs[0])
            if op.dims == (1, 0) and term in terms and term and term.definition:
                replaced[op.output] = linear(*term.definition.tensor_inputs[::-1])
    return replacing_all(fusion, replaced)


def as_reduction(fusion: Fusion) -> Fusion:
    """The segment with a broadcast, a multiplication and a sum in its matmul's place."""
    (matmul,) = (op for op in fusion.operations() if op.is_matmul)
    return replacing(fusion, as_tensor(matmul.output), _as_sum(matmul))


def _as_sum(op: Operation) -> Tensor:
    """A matmul's result, computed from the same operands by a multiplication and a sum."""
    dtype = op.output.dtype.widened

    def make(name: str, *operands: Tensor, dims: tuple[int, ...] = ()) -> Tensor:
        return apply_to_tensors(name, operands, dtype, dims)

    a, b, *biases = (cast_tensor(each, dtype) for each in op.tensor_inputs)
    order_a, order_b = operand_orders(op)
    a, b = make("permute", a, dims=tuple(order_a)), make("permute", b, dims=tuple(order_b))
    has_columns = b.rank > 1
    if has_columns:  # (m, k, 1) by (1, k, n)
        b = make("broadcast", b, dims=(b.rank - 2,)) if a.rank > 1 else b
        a = make("broadcast", a, dims=(a.rank,))
    terms = make("mul", a, b)
    total = make("sum", terms, dims=(terms.rank - 1 - has_columns,))
    for bias in biases:
        total = make("add", total, bias)
    return cast_tensor(total, op.output.dtype)
