"""Divides a matmul's segment whose epilogue reduces, between its own kernel and a finishing launch.

The kernel stores a partial result for each tile. A sum about a mean or a maximum is taken online,
so that no tile waits for another.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.domain import IterDomain, LoopDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import (
    Allocation,
    Fusion,
    Operation,
    Tensor,
    Value,
    as_tensor,
    operations_for,
)
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.record import Reduction
from compiler.ir.replay import as_input, extract
from compiler.ir.sizes import as_argument
from compiler.passes import online
from compiler.passes.matmul_rewrites import replacing_all


@dataclass(frozen=True)
class Divided:
    """A copy of a segment, with its outputs sorted by the launch that computes them."""

    fusion: Fusion
    stored: list[Tensor]  # the outputs that follow no reduction
    finished: list[Tensor]  # the other outputs
    reductions: list[Tensor]  # those that follow no other
    followers: list[online.Follower]

    @staticmethod
    def of(segment: Fusion) -> Divided:
        epilogue = operations_for(segment.outputs, _is_product)
        if not any(op.is_reduction for op in epilogue):
            return Divided(segment, segment.outputs, [], [], [])
        fusion = extract(segment.inputs, segment.outputs)
        for op in fusion.operations():
            if op.is_reduction and op.output.dtype.is_narrow:
                _widen(op)
        followers, late, reductions = online.rewrite(fusion), set[Value](), []
        for op in fusion.operations():
            if op.is_reduction and late.isdisjoint(op.inputs):
                reductions.append(allocated(as_tensor(op.output)))
            if op.is_reduction or not late.isdisjoint(op.inputs):
                late.update(op.outputs)
        stored = [each for each in fusion.outputs if each not in late]
        finished = [each for each in fusion.outputs if each in late]
        return Divided(fusion, stored, finished, reductions, followers)

    @property
    def in_tiles(self) -> Fusion:
        """What the matmul's kernel computes. Each reduction stands for its partial results."""
        if not self.reductions:
            return self.fusion
        return Fusion(self.fusion.inputs, [*self.reductions, *self.stored])

    def finishing(self, count: int) -> Fusion:
        """The launch whose last inputs are `count` partial results of each reduction.

        This changes the graph, so call it only once, and last.
        """
        partials = {each: _partials(each, count // each.size) for each in self.reductions}
        for follower in self.followers:
            fields = follower.fields.items()
            follower.define({name: partials[own] for name, own in fields if own in partials})
        totals: dict[Value, Tensor] = {
            tensor: apply_to_tensors(op.name, [own], tensor.dtype, [tensor.rank])
            for tensor, own in partials.items()
            if (op := tensor.definition) and isinstance(op.kind, Reduction)
        }
        rest = Fusion(self.fusion.inputs, self.finished)
        return replacing_all(rest, totals, list(partials.values()))


def _is_product(value: Value) -> bool:
    return value.definition is not None and value.definition.is_matmul


def _widen(op: Operation) -> None:
    """Redefines a reduction by one in float32, so that its partial results are not rounded."""
    terms, result = cast_tensor(op.tensor_inputs[0], DataType.Float), as_tensor(op.output)
    wide = apply_to_tensors(op.name, [terms], terms.dtype, op.dims, op.amounts)
    result.logical, result.loop = result.axes, LoopDomain.over(result.axes)
    result.definition = Operation(OPS["cast"], (wide,), (result,))


def _partials(reduction: Tensor, parts: int) -> Tensor:
    """An input with a reduction's axes and then one for its parts, which is outermost in memory."""
    axes = as_tensor(as_input(reduction)).axes
    own = IterDomain(as_argument(parts))
    return Tensor(reduction.dtype, (*axes, own), allocation=Allocation.dense([own, *axes]))
