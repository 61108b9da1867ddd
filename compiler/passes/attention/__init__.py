"""Finds attention among a fusion's matmuls, however it is spelled, and makes one op of each.

| module | job |
| --- | --- |
| `frames.py` | follows the batch, rows and columns through reshapes and permutes |
| `operands.py` | finds the queries, keys and values behind their copies |
| `chain.py` | rewrites what follows a matmul in the op's normal form, as far as it can |
| `forward.py`, `backward.py` | add to that what is particular to each pass |
| `arithmetic.py` | simplifies the work on each score |
| `body.py`, `sides.py` | decide what else the op computes, and what it is given |
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.replay import extract, replay
from compiler.passes.attention.backward import Backward
from compiler.passes.attention.body import as_one_op
from compiler.passes.attention.chain import Chain
from compiler.passes.attention.forward import Forward
from compiler.passes.attention.frames import MismatchError
from compiler.passes.segments import FusionRules


def fuse_attention(fusion: Fusion, rules: FusionRules) -> Fusion:
    """Replaces in place all the attention that a kernel can take, and returns the fusion.

    Where none can, a note on its first matmul says why.
    """
    while replaced := next(filter(None, _replacements(fusion, rules)), None):
        outputs = [replaced.get(each, each) for each in fusion.outputs]
        for op in fusion.operations():
            op.inputs = tuple(replaced.get(each, each) for each in op.inputs)
        inputs = [*fusion.inputs, *filter(None, [fusion.seed])]
        fusion.outputs = replay({each: each for each in inputs}, outputs).outputs
    return fusion


def _replacements(fusion: Fusion, rules: FusionRules) -> Iterator[Mapping[Value, Tensor] | None]:
    operations = fusion.operations()
    if not any(op.name in ("exp", "probability") for op in operations):
        return
    cones = {op: _cone(op, operations) for op in operations if _is_plain_matmul(op)}
    names = {first: {op.name for op in cone} for first, cone in cones.items()}
    forward = [op for op in cones if {"max", "exp"} <= names[op]]
    # A forward pass comes first, since its statistics lead into any backward pass's cone.
    for first in (*forward, *(op for op in cones if op not in forward)):
        try:
            if first in forward and any(map(_is_plain_matmul, cones[first])):
                yield _fused(Forward, fusion, [first], cones[first], rules)
            elif first not in forward and "probability" in names[first]:
                others = (op for op in cones if op is not first and _meet(op, first, cones))
                products = [first, *itertools.islice(others, 1)]
                yield _fused(Backward, fusion, products, cones[first], rules)
        except MismatchError as error:
            first.note = f"this attention is not fused, because {error}" if error.args else None


def _is_plain_matmul(op: Operation) -> bool:
    is_plain = op.is_matmul and not op.is_convolution and len(op.inputs) == 2
    return is_plain and all(
        t.rank > 1 and t.size and not t.dtype.is_float8 for t in op.tensor_inputs
    )


def _cone(matmul: Operation, operations: Sequence[Operation]) -> list[Operation]:
    """The operations that follow a matmul, up to the next matmuls."""
    reached, cone = {matmul.output}, []
    for op in operations[operations.index(matmul) :]:
        if not reached.isdisjoint(op.inputs):
            cone.append(op)
            reached.update(() if op.is_opaque else op.outputs)
    return cone


def _meet(a: Operation, b: Operation, cones: Mapping[Operation, list[Operation]]) -> bool:
    """Whether two matmuls of one size meet in a pointwise op, and neither feeds the other."""
    is_alike = as_tensor(a.output).size == as_tensor(b.output).size
    is_apart = a not in cones[b] and b not in cones[a]
    return is_alike and is_apart and any(op.is_elementwise for op in {*cones[a]} & {*cones[b]})


def _fused(
    kind: type[Chain],
    fusion: Fusion,
    products: list[Operation],
    cone: list[Operation],
    rules: FusionRules,
) -> dict[Value, Tensor]:
    """The new op's results, by the tensors that they replace. Raises if there can be none.

    Either axis of each product may be the one that the softmax runs along, so each way is tried.
    """
    errors = []
    for swaps in itertools.product((False, True), repeat=len(products)):
        try:
            chain = kind(fusion, dict(zip(products, swaps, strict=True)), cone)
            op, replaced = as_one_op(chain)
        except MismatchError as error:
            errors.append(error)
            continue
        results = [allocated(as_tensor(each)) for each in op.outputs]
        if reason := rules.why_no_attention_kernel(extract(op.inputs, results)):
            raise MismatchError(reason)
        return replaced
    raise max(errors, key=lambda error: len(error.args))
