"""Moves a factor that is the same all along K from a matmul's operand to its result.

That is a number, or the scale that RMSNorm gives each row. The operand then needs no reduction, so
the matmul before can write it. Or it needs no arithmetic at all, and is not written again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from compiler.ir.building import moved, pointwise, repeated, reshaped
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import cast, cast_tensor
from compiler.ir.ops.matmuls import operand_orders
from compiler.passes.matmuls.factors import has_float_range, on_tensor_cores
from compiler.passes.trials import Replacements

_LARGEST = 2**16
_RESHAPES = ("reshape", "broadcast", "squeeze")


def rewrites(fusion: Fusion) -> Iterator[Replacements]:
    """For each such factor whose product goes only into matmuls, what moves it past them all."""
    operations = fusion.operations()
    if not any(map(on_tensor_cores, operations)):
        return
    readers: dict[Value, list[Operation]] = {}
    for op in operations:
        for each in op.inputs:
            readers.setdefault(each, []).append(op)
    for op in (each for each in operations if each.name == "mul" and not each.is_rescaling):
        for x, scale in (op.inputs, op.inputs[::-1]):
            if (
                isinstance(x, Tensor)
                and _is_movable(scale, x)
                and x.shape == as_tensor(op.output).shape
            ):
                path = _path_to_matmuls(op, isinstance(scale, Tensor), readers, fusion.outputs)
                if path:
                    yield _moved_past(path, {op.output: x}, scale)
                    break


def _is_movable(scale: Value, x: Tensor) -> bool:
    """Whether a factor is a moderate constant, or a reciprocal root for each row of a matmul.

    Any other might be what brings `x` into the range in which its products can be summed.
    """
    if isinstance(scale, Scalar):
        return isinstance(scale.constant, float) and 1 / _LARGEST <= abs(scale.constant) <= _LARGEST
    is_by_row, source = scale.shape[-1:] == (1,) != x.shape[-1:], scale
    while source.definition and source.definition.name in (*_RESHAPES, "cast"):
        source = source.definition.tensor_inputs[0]
    if not (is_by_row and source.definition and source.definition.name == "rsqrt"):
        return False
    return any(op.is_matmul for op in operations_for([x]))  # or the norm needs its kernel anyway


def _path_to_matmuls(
    mul: Operation,
    is_by_row: bool,
    readers: Mapping[Value, list[Operation]],
    outputs: Sequence[Tensor],
) -> list[Operation]:
    """The ops after a product up to the matmuls, if all are linear in it, and else nothing."""
    path, reached = list[Operation](), [as_tensor(mul.output)]
    for tensor in reached:
        if tensor in outputs or not has_float_range(tensor.dtype):
            return []
        for op in readers[tensor]:
            if op in path or not _is_linear(op, tensor, is_by_row):
                return []
            path.append(op)
            reached += [] if op.is_matmul else [as_tensor(op.output)]
    return path


def _is_linear(op: Operation, operand: Tensor, is_by_row: bool) -> bool:
    """Whether a factor of an operand, maybe one for each row, is also one of the op's result."""
    result = op.outputs[0]
    if not isinstance(result, Tensor):
        return False
    if op.is_matmul:
        if not on_tensor_cores(op) or operand not in op.inputs[:2]:
            return False
        order = operand_orders(op)[0]
        has_its_rows = op.inputs[0] is operand and order == sorted(order)
        return not is_by_row or (has_its_rows and result.shape[:-1] == operand.shape[:-1])
    if op.name in ("mul", "cast"):
        is_float = result.dtype.is_floating and not result.dtype.is_float8
        return is_float and result.shape == operand.shape
    if is_by_row:
        return op.name in _RESHAPES and result.shape[-1:] == operand.shape[-1:]
    return op.name in (*_RESHAPES, "permute")


def _moved_past(path: Sequence[Operation], bare: dict[Value, Tensor], scale: Value) -> Replacements:
    """The path's matmuls, from the `bare` product that lacks the scale."""
    (x,), replaced = bare.values(), Replacements()
    if isinstance(scale, Tensor):
        scale = (
            moved("broadcast", scale, range(x.rank - scale.rank)) if scale.rank < x.rank else scale
        )
        scale = moved("expand", scale, (), [*x.shape[:-1], 1])
    for op in path:
        result = as_tensor(op.output)
        operands = [bare.get(each, each) for each in op.inputs[: 2 if op.is_matmul else None]]
        new = _again(op, operands)
        if not op.is_matmul:
            bare[result] = new
        else:
            wide = result.dtype.widened
            own = reshaped(scale, [*result.shape[:-1], 1]) if isinstance(scale, Tensor) else scale
            new = pointwise("mul", cast_tensor(new, wide), cast(own, wide))
            for bias in op.tensor_inputs[2:]:
                new = pointwise("add", new, cast_tensor(bias, wide))
            replaced[result] = cast_tensor(new, result.dtype)
    return replaced


def _again(op: Operation, operands: Sequence[Value]) -> Tensor:
    """The same op on other operands. A cast back to the type that was widened is left out."""
    dtype, before = op.output.dtype, operands[0].definition
    if op.name == "cast" and before and before.name == "cast":
        source = as_tensor(before.inputs[0])
        if source.dtype is dtype and operands[0].dtype is dtype.widened:
            return source
    return repeated(op, operands)
