"""Chooses what the forward pass saves for the backward pass, by a minimum cut.

Each value that the backward pass needs is either read from memory or computed again. Costs are in
bytes of traffic. Reading costs the value's size, and so does writing it, unless the forward pass
stores it in any case. The work of a rule that needs no gradient, such as a ReLU's mask, may move
to the forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

from compiler.ir.generic import dependents
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.sizes import example
from compiler.passes.min_cut import Labelling

_INSTRUCTIONS_A_BYTE = 20  # that hide behind one byte of traffic, about half of an H100's limit
_NEVER = 2**200
_A_RESULT = 64  # for one more result, so that of two equal choices the one with fewer wins


def values_to_save(
    fusion: Fusion,
    gradients: Sequence[Tensor],
    seeds: Sequence[Tensor],
    repeated: Set[Value],
    may_save: bool,
) -> list[Tensor]:
    """The tensors from which, with the seeds, the `gradients` are cheapest to compute.

    The `repeated` ones are never among them. Without `may_save`, only inputs are.
    """
    forward, backward = set(fusion.operations()), operations_for(gradients)
    late = dependents(gradients, [*seeds, *repeated])
    factors = {viewed(each) for op in backward if op.is_opaque for each in op.tensor_inputs}
    stored = {*fusion.inputs, *fusion.outputs}
    for op in (op for op in forward if op.is_opaque):
        stored.update(map(viewed, op.tensor_inputs))

    # A tensor is two nodes. It is saved if the first is in the forward pass, and the second is not.
    cut, tensors = Labelling(), [each for each in fusion.inputs if isinstance(each, Tensor)]
    for tensor in tensors:
        cut.prefer((tensor, 0), True, _NEVER)
    for op in backward:
        for operand in (each for each in op.tensor_inputs if each not in late):
            for result in (each for each in op.outputs if isinstance(each, Tensor)):
                cut.order((operand, 1), False if result in late else (result, 0), _NEVER)
        for result in (e for e in op.outputs if isinstance(e, Tensor) and e not in late):
            is_fixed = may_save and _is_done_once(op, op in forward)
            cost = _NEVER if is_fixed else _cost_of_repeating(op, result, result in factors)
            cut.prefer((result, 0), True, cost if may_save else 0)
            tensors.append(result)
    for tensor in tensors:
        cost = _bytes(tensor) if tensor in stored else 2 * _bytes(tensor) + _A_RESULT
        cut.order((tensor, 0), (tensor, 1), cost if may_save or not tensor.definition else _NEVER)
    labels = cut.solve()
    chosen = {t for t in tensors if labels.get((t, 0)) and not labels.get((t, 1))}
    read = (each for op in operations_for(gradients, chosen.__contains__) for each in op.inputs)
    return [each for each in dict.fromkeys(read) if isinstance(each, Tensor) and each in chosen]


def _bytes(tensor: Tensor) -> int:
    return max(math.prod(map(example, tensor.shape)), 1) * tensor.dtype.itemsize


def _is_done_once(op: Operation, is_forward: bool) -> bool:
    """Whether only the forward pass may compute an op."""
    if is_forward:
        return op.is_opaque or op.is_collective or op.is_window or op.is_cut
    # A maximum's gradient goes where `x == max`. With x rounded otherwise, that might be nowhere.
    is_search = op.name == "eq" and len(op.tensor_inputs) == 2 and op.inputs[0].dtype.is_inexact
    return is_search and not _is_given(op.inputs[0])


def _is_given(value: Value) -> bool:
    while (op := value.definition) and (op.may_view or op.name == "cast"):
        value = op.inputs[0]
    return value.definition is None


def _cost_of_repeating(op: Operation, result: Tensor, is_factor: bool) -> int:
    """What the backward pass pays to compute a tensor. A matmul's factor has to be stored first."""
    elements = _bytes(result) // result.dtype.itemsize
    arithmetic = elements * (op.kind.instructions // 2 * 2) // _INSTRUCTIONS_A_BYTE
    return arithmetic + 2 * _bytes(result) * (is_factor and not op.may_view)
