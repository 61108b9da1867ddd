"""Reorders a matmul whose weights are unpacked into two halves, so that they can stay packed.

The generated kernel wants a byte's two fields side by side along K. If they lie far apart along K,
both operands take K in another order. If they lie apart along N, each half is a matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from compiler.ir.building import moved, repeated, reshaped, sliced, stretchable
from compiler.ir.dtypes import Category
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import apply_to_tensors
from compiler.ir.sizes import is_symbolic
from compiler.passes.matmuls.factors import Linear, permuted
from compiler.passes.trials import Replacements


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    for linear in filter(None, map(Linear.of, fusion.operations())):
        # This is the weight under any two transposes.
        linear = replace(linear, weight=permuted(permuted(linear.weight, [1, 0]), [1, 0]))
        if not (cat := _halves_behind(linear.weight)):
            continue
        whole = as_tensor(cat.output)
        if cat.dims == (whole.rank - 1,) and linear.weight.shape[1] % whole.shape[-1] == 0:
            yield {linear.result: _interleaved(linear, cat)}
        elif cat.dims == (0,) and all(t.shape[0] % 2 == 0 for t in _after(cat, linear.weight)):
            halves = [_half(linear, cat, number) for number in (0, 1)]
            result = apply_to_tensors("cat", halves, linear.result.dtype, [linear.result.rank - 1])
            yield {linear.result: result}


def _halves_behind(weight: Tensor) -> Operation | None:
    """The concatenation of two equal pieces of integers from which a weight follows."""

    def is_apart(value: Value) -> bool:
        op = value.definition
        if not (op and isinstance(value, Tensor)) or any(map(is_symbolic, value.shape)):
            return True
        return value.size != weight.size or not (op.is_elementwise or op.name in ("reshape", "cat"))

    for op in (each for each in operations_for([weight], is_apart) if each.name == "cat"):
        first, *others = (each.shape for each in op.tensor_inputs)
        is_halved = others == [first] and first[op.dims[0]] > 1
        if is_halved and op.output.dtype.category is Category.INTEGER:
            plain = (each.definition for each in _after(op, weight)[1:])
            return (
                op
                if all(each and (each.is_elementwise or each.name == "reshape") for each in plain)
                else None
            )
    return None


def _after(cat: Operation, weight: Tensor) -> list[Tensor]:
    """The concatenation, and what is computed from it on the way to the weight."""
    found = [as_tensor(cat.output)]
    for op in operations_for([weight]):
        if any(each in found for each in op.inputs):
            found.append(as_tensor(op.output))
    return found


def _rebuilt(
    cat: Operation, weight: Tensor, start: Tensor, move: Callable[[Tensor], Tensor]
) -> Tensor:
    """What `move` would make of the weight, given that it makes `start` of the concatenation."""
    first, *later = _after(cat, weight)
    new: dict[Value, Value] = {first: start}
    for old in later:
        op = old.definition
        assert op is not None

        def operand(value: Value, shape: tuple[int, ...] = old.shape) -> Value:
            if value in new or not isinstance(value, Tensor):
                return new.get(value, value)
            ranked = reshaped(value, (1,) * (len(shape) - value.rank) + value.shape)
            return move(moved("expand", stretchable(ranked), (), shape))

        if op.name == "reshape":
            new[old] = reshaped(as_tensor(new[op.inputs[0]]), move(old).shape)
        else:
            new[old] = repeated(op, list(map(operand, op.inputs)))
    return as_tensor(new[weight])


def _interleaved(linear: Linear, cat: Operation) -> Tensor:
    whole, k = as_tensor(cat.output), linear.weight.shape[1]
    half = whole.shape[-1] // 2

    def move(tensor: Tensor) -> Tensor:
        apart = reshaped(tensor, [tensor.size // k, k // (2 * half), 2, half])
        return reshaped(moved("permute", apart, [0, 1, 3, 2]), tensor.shape)

    fields = [moved("broadcast", each, [whole.rank]) for each in cat.tensor_inputs]
    start = reshaped(apply_to_tensors("cat", fields, whole.dtype, [whole.rank]), whole.shape)
    x = moved("segment_set", move(linear.x))  # once, and not in each block
    x.order = tuple(range(x.rank))
    return linear.again(x, _rebuilt(cat, linear.weight, start, move), *linear.bias)


def _half(linear: Linear, cat: Operation, number: int) -> Tensor:
    def move(tensor: Tensor) -> Tensor:
        rows = tensor.shape[0] // 2
        return sliced(tensor, 0, number * rows, (number + 1) * rows)

    weight = _rebuilt(cat, linear.weight, cat.tensor_inputs[number], move)
    return linear.again(linear.x, weight, *map(move, linear.bias))
