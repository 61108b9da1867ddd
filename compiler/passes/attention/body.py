"""Makes the attention op of a rewritten chain, with the work on its masks and biases."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from compiler.ir.building import moved
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.attention import PRODUCT, attention
from compiler.ir.sizes import typical
from compiler.ir.strides import order_of
from compiler.passes.attention import frames
from compiler.passes.attention.chain import Chain

# A tensor that takes more instructions than this is stored, if it is used more than once.
_MOST_INSTRUCTIONS = 24
_GATHER_INSTRUCTIONS = 8


def as_one_op(chain: Chain) -> tuple[Operation, dict[Value, Tensor]]:
    """The op, and its results by the tensors of the fusion that they replace."""
    wanted = chain.wanted()
    chain.check(wanted)
    outputs = [
        frames.from_normal(cast_tensor(known.tensor, old.dtype), known.frame, old.shape)
        for old, known in zip(wanted, map(chain.known.__getitem__, wanted), strict=True)
    ]
    outputs = [moved("set", each) for each in outputs]  # so that each is a tensor of its own
    results = attention(chain.NAME, _operands(chain, outputs), outputs)
    for old, new in zip(wanted, results, strict=True):
        new.order = order_of(old.strides)
    assert results[0].definition is not None
    return results[0].definition, dict(zip(wanted, results, strict=True))


def _operands(chain: Chain, outputs: Sequence[Tensor]) -> list[Value]:
    """What the op is given. It computes any cheap work on masks and biases for itself."""
    old = {each for op in chain.fusion.operations() for each in op.outputs}
    stored = {*chain.stored.values(), *chain.fusion.outputs}

    def is_stored(value: Value) -> bool:
        if isinstance(value, Scalar) or (op := value.definition) is None:
            return not isinstance(value, Scalar) or value.constant is None
        is_plain = (op.is_elementwise or op.is_movement) and not op.is_cut
        return value in stored or (value in old and not is_plain)

    operations = operations_for(outputs, is_stored)
    scores = max(typical(as_tensor(op.output).size) for op in operations if op.name == PRODUCT)
    stored |= {each for each in _costly(operations, old) if 2 * typical(each.size) <= scores}
    read = dict.fromkeys(each for op in operations_for(outputs, is_stored) for each in op.inputs)
    return [allocated(v) if isinstance(v, Tensor) else v for v in read if is_stored(v)]


def _costly(operations: Sequence[Operation], among: Collection[Value]) -> list[Tensor]:
    """The tensors that take long to compute. A mask is left out, since most tiles need none."""
    before: dict[Value, set[Operation]] = {}
    for op in (each for each in operations if each.output in among):
        before[op.output] = {op}.union(*(before.get(each, ()) for each in op.inputs))
    costs = {
        value: sum(op.kind.instructions + _GATHER_INSTRUCTIONS * op.is_gather for op in own)
        for value, own in before.items()
    }
    costly = (as_tensor(each) for each, cost in costs.items() if cost > _MOST_INSTRUCTIONS)
    return [each for each in costly if each.dtype is not DataType.Bool and not _only_grows(each)]


def _only_grows(tensor: Tensor) -> bool:
    op = tensor.definition
    assert op is not None
    return op.may_view or (
        op.name == "cast" and op.inputs[0].dtype.itemsize < tensor.dtype.itemsize
    )
