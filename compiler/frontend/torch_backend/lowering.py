"""Makes a fusion of a region, whose outputs have the strides that they are to be stored with."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from compiler.frontend.fuse import stand_in_for
from compiler.frontend.torch_backend.cuts import set_apart
from compiler.frontend.torch_backend.formulas import expanded, reshaped, sizes
from compiler.frontend.torch_backend.program import Argument, Call, Kind, Var, map_vars, order_of
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.table import TABLE, is_number
from compiler.frontend.traced import Traced, ops
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Tensor, Value, operations_for
from compiler.ir.operations import apply_to_tensors, constant, update
from compiler.ir.sizes import equal
from compiler.runtime.arrays import as_dtype

SEED = ArraySpec(DataType.Int, (), (), alignment=8)


@dataclass(frozen=True)
class Lowered:
    """A region's fusion, and example arguments to plan it for.

    Its inputs are the region's, then a buffer for each padded output, then each random op's seed.
    """

    fusion: Fusion
    arguments: tuple[object, ...]


def draws(region: Region) -> list[Call]:
    """A region's random ops."""
    return [call for call in region.calls if call.kind is Kind.RANDOM]


def describe(var: Var, device: torch.device) -> object:
    """The example argument for a variable: an `ArraySpec`, or a number of the right type."""
    if var.number:
        return 1.0 if var.number is float else 1
    if is_number(var, device):
        return 1.0 if var.geometry.dtype.is_floating_point else 1
    return ArraySpec(as_dtype(var.geometry.dtype), var.geometry.shape, var.strides, var.alignment)


def lower(region: Region, device: torch.device) -> Lowered:
    padded = [var for var in region.outputs if var.is_padded]
    arguments = [describe(var, device) for var in (*region.inputs, *padded)]
    arguments += [SEED] * len(draws(region))
    pairs = list(map(stand_in_for, arguments))
    inputs = [value for value, _ in pairs]
    values: dict[Var, Argument] = {
        var: each for var, (_, each) in zip(region.inputs, pairs, strict=False)
    }
    updates, apart, seeds = [], set_apart(region), inputs[len(region.inputs) + len(padded) :]
    for call in region.calls:
        for var, result in zip(call.results, _results(call, values, call in apart), strict=False):
            if var in region.outputs:  # all that read a stored tensor see the same rounded values
                result = result.to(var.geometry.dtype)
            values[var] = ops.segment_set(result) if var in apart else result
        if call.kind is Kind.RANDOM:
            _seed([values[each] for each in call.results], seeds.pop(0))
        if call.kind is Kind.UPDATE:
            updates.append(update(_tensor(values[call.result]), _tensor(values[call.args[0]])))

    buffers = dict(zip(padded, pairs[len(region.inputs) :], strict=False))
    outputs: list[Tensor] = []
    for var in region.outputs:
        tensor = _tensor(values[var])
        is_padding = var in buffers
        outputs.append(
            update(tensor, _tensor(buffers[var][1]))
            if is_padding
            else _stored(tensor, var, outputs)
        )
    return Lowered(Fusion(inputs, outputs + updates), tuple(arguments))


def _results(call: Call, values: dict[Var, Argument], is_apart: bool) -> list[Traced]:
    row, like = TABLE[call.op][1], call.result.eager
    args, kwargs = map_vars((call.args, call.kwargs), values.__getitem__)
    if row.takes_result:
        found = row.lower(like, *args)
    else:
        if call.kind is Kind.POINTWISE and like and like.dtype.is_floating_point:
            args = _as_floats(args, like.dtype)
        found = row.lower(*args, **kwargs, **({"in_two_steps": True} if is_apart else {}))
    results = list(found) if call.is_unpacked else [found]
    for place, (var, result) in enumerate(zip(call.results, results, strict=False)):
        if var.size and result is not None:
            results[place] = _as_eager(result, var)
        elif var.eager:
            results[place] = ops.full(var.eager.shape, 0, var.eager.dtype)
    return results


def _as_floats(args: tuple[Argument, ...], dtype: torch.dtype) -> tuple[Argument, ...]:
    """Casts a floating op's operands to its result's dtype, if no tensor among them is a float.

    Integers must become PyTorch's default float, which need not be ours.
    """
    tensors = [each for each in args if isinstance(each, Traced) and each._is_tensor]
    if any(each.dtype.is_floating for each in tensors):
        return args
    return tuple(each.to(dtype) if isinstance(each, Traced) else each for each in args)


def _as_eager(result: Traced, var: Var) -> Traced:
    """A formula's result, with the dtype and the shape that eager PyTorch gives it."""
    wanted = var.geometry
    if not result._is_tensor:
        return ops.full(wanted.shape, result, wanted.dtype)
    if result.dtype != wanted.dtype:
        result = result.to(wanted.dtype)
    if sizes(result) == list(wanted.shape):
        return result
    return (reshaped if equal(_tensor(result).size, wanted.size) else expanded)(
        result, wanted.shape
    )


def _tensor(value: Argument) -> Tensor:
    return ops._stored("a stored value", value)


def _stored(tensor: Tensor, var: Var, others: list[Tensor]) -> Tensor:
    """A tensor as an output with the variable's strides, sharing memory with no other tensor."""
    definition = tensor.definition
    if definition is None or definition.may_view or tensor in others:
        tensor = apply_to_tensors("set", [tensor], tensor.dtype)
    tensor.order = order_of(var.strides)
    return tensor


def _seed(results: list[Traced], seed: Value) -> None:
    """Gives a random op a seed of its own, so that fusion does not change its numbers."""
    operations = operations_for(map(_tensor, results))
    for draw in (op for op in operations if op.name == "philox" and not op.inputs):
        draw.inputs = (seed, constant(0))
