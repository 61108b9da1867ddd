"""Makes the attention op of a rewritten chain, with the work on its masks and biases."""

from __future__ import annotations

from compiler.ir.building import moved
from compiler.ir.graph import Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.attention import PRODUCT, attention
from compiler.ir.strides import order_of
from compiler.ir.subgraph import Subgraph
from compiler.passes.attention import frames
from compiler.passes.attention.chain import Chain
from compiler.passes.attention.sides import laid_out, worth_storing


def as_one_op(chain: Chain) -> tuple[Operation, dict[Value, Tensor]]:
    """The op, and its results by the tensors of the fusion that they replace."""
    wanted = chain.wanted()
    chain.check(wanted)
    outputs = [
        frames.from_normal(cast_tensor(known.tensor, old.dtype), known.frame, old.shape)
        for old, known in zip(wanted, map(chain.known.__getitem__, wanted), strict=True)
    ]
    outputs = [moved("set", each) for each in outputs]  # so that each is a tensor of its own
    results = attention(chain.NAME, *_with_operands(chain, outputs))
    for old, new in zip(wanted, results, strict=True):
        new.order = order_of(old.strides)
    assert results[0].definition is not None
    return results[0].definition, dict(zip(wanted, results, strict=True))


def _with_operands(chain: Chain, outputs: list[Tensor]) -> tuple[list[Value], list[Tensor]]:
    """What the op is given, and its outputs from those. It does any cheap work for itself."""
    old = {*chain.fusion.inputs, *(each for op in chain.fusion.operations() for each in op.outputs)}
    stored = {*chain.stored.values(), *chain.fusion.outputs}

    def is_stored(value: Value) -> bool:
        if isinstance(value, Scalar) or (op := value.definition) is None:
            return not isinstance(value, Scalar) or value.constant is None
        is_plain = (op.is_elementwise or op.is_movement) and not op.is_cut
        return value in stored or (value in old and not is_plain)

    operations = operations_for(outputs, is_stored)
    scores = next(as_tensor(op.output) for op in operations if op.name == PRODUCT)
    factors = [
        each for op in operations if op.is_matmul for each in op.inputs[op.name != PRODUCT :]
    ]
    of_factors = {v for op in operations_for(factors, is_stored) for v in (*op.inputs, op.output)}
    sides = worth_storing(operations, old - of_factors, scores)
    stored |= {*sides}
    read = dict.fromkeys(each for op in operations_for(outputs, is_stored) for each in op.inputs)
    inputs = [allocated(v) if isinstance(v, Tensor) else v for v in read if is_stored(v)]
    if not any(sides.values()):
        return inputs, outputs
    pairs = [laid_out(v) if isinstance(v, Tensor) and sides.get(v) else (v, v) for v in inputs]
    body, amounts = Subgraph.between(inputs, outputs)
    return [each for each, _ in pairs], body.applied([each for _, each in pairs], iter(amounts))
