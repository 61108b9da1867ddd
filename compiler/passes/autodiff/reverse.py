"""The reverse pass, which applies each op's gradient rule from the outputs back to the inputs.

A gradient on its way may have a size of 1 along any axis on which it is constant, and any floating
type. It is expanded and cast only where that is needed, so work for each row is done once a row.

For complex numbers it carries the conjugate of PyTorch's gradient. A holomorphic op's rule is then
the same as for real numbers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence, Set

from compiler.errors import NoGradientError
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.sizes import dynamic
from compiler.ir.terms import Masked, Term
from compiler.passes.autodiff.attention import find_attention
from compiler.passes.autodiff.shifts import cancelling_shifts


def tracked_values(fusion: Fusion, inputs: Iterable[Value]) -> set[Value]:
    """Some inputs, and the values from which a gradient would reach one of them."""
    found = set(inputs)
    for op in fusion.operations():
        if not found.isdisjoint(_differentiable(op)):
            found.update(each for each in op.outputs if each.dtype.is_inexact)
    return found


def _differentiable(op: Operation) -> Sequence[Value]:
    return op.inputs[op.is_custom_gradient :]


class Reverse:
    """The gradients of a fusion's `tracked` values, given `seeds` for those of its outputs."""

    def __init__(self, fusion: Fusion, tracked: Set[Value], seeds: Sequence[Tensor]) -> None:
        self._tracked = tracked - cancelling_shifts(fusion, tracked)
        self._parts: dict[Value, list[Masked]] = {}  # of each gradient, which is their sum
        self._reached: set[Value] = {each for each in fusion.outputs if each in tracked}
        attentions = find_attention(fusion)
        self._again = {old: new for each in attentions for old, new in each.again.items()}
        mixes = {each.softmax: each.mix for each in attentions}
        found: dict[Operation, Term] = {}

        for output, seed in zip(fusion.outputs, seeds, strict=True):
            self._parts.setdefault(output, []).append(Masked(Term(seed).conj()))
        for op in reversed(fusion.operations()):
            if op.outputs[0] in self._reached:
                self._reached.update(tracked & {*_differentiable(op)})
            if op.outputs[0] in self._tracked and op.outputs[0] in self._parts:
                total = self._total(op.output)
                if not op.is_elementwise:
                    total = Masked(found.setdefault(op, _whole(total, op.output)))
                if op in mixes:
                    self._through_attention(op, total.term, mixes[op], found[mixes[op]])
                else:
                    self._through(op, total)

    @property
    def repeated(self) -> set[Value]:
        """The values that the backward pass computes again on purpose, so that none is stored."""
        return set(self._again.values())

    def reaches(self, value: Value) -> bool:
        """Whether some output depends on a tracked value, even if with a gradient of 0."""
        return value in self._reached

    def gradient_of(self, tensor: Tensor) -> Tensor:
        """An input's gradient, with its shape and its dtype."""
        if tensor not in self._parts:
            return as_tensor(Term(tensor).full(0).value)
        total = self._total(tensor).applied().conj().to(tensor.dtype)
        return as_tensor(total.expand(tensor.shape).value)

    def _term(self, value: Value) -> Term:
        return Term(self._again.get(value, value))

    def _total(self, value: Value) -> Masked:
        parts = self._parts.pop(value)
        if len(parts) == 1:
            return parts[0]
        if all(each.mask is parts[0].mask for each in parts):
            return Masked(_sum([each.term for each in parts]), parts[0].mask, parts[0].one_along)
        return Masked(_sum([each.applied() for each in parts]))

    def _through(self, op: Operation, total: Masked) -> None:
        if op.kind.gradient is None:
            raise NoGradientError(
                f"{op.location}: {op.name} has no gradient: detach() its operands, or compute it "
                "with other ops"
            )
        found = op.kind.gradient(op, total.term, *map(self._term, (op.output, *op.inputs)))
        for operand, part in zip(
            op.inputs, found if isinstance(found, Sequence) else [found], strict=False
        ):
            if part is not None and operand in self._tracked:
                part = _under(part if isinstance(part, Masked) else Masked(part), total)
                self._add(
                    as_tensor(operand),
                    part,
                    as_tensor(op.output) if op.is_elementwise or op.name == "clamp" else None,
                )

    def _through_attention(self, softmax: Operation, g: Term, mix: Operation, of_mix: Term) -> None:
        """A softmax's rule, in which each row's sum of `g * shares` comes from the mix's result."""
        total = (of_mix * Term(mix.output)).reduce("sum", [g.rank - 1])
        part = Masked(self._term(softmax.output) * (g - total))
        self._add(softmax.tensor_inputs[1], part, None)

    def _add(self, operand: Tensor, part: Masked, result: Tensor | None) -> None:
        """Adds to an operand's gradient, less the axes along which the operand was broadcast.

        If it was broadcast to an elementwise op's `result`, the part may not have all those yet.
        """
        shape = result.shape if result else _shape_of(part)
        mask = part.mask and _with_rank(part.mask, len(shape))
        part = Masked(_with_rank(part.term, len(shape)), mask, part.one_along)
        added = len(shape) - operand.rank
        own = (*[1] * added, *operand.shape)
        dims = [dim for dim, size in enumerate(shape) if own[dim] == 1 != size]
        if dims or added > 0:
            part = Masked(_summed(part, dims, shape).squeeze(range(added)))
        term = part.term
        if term.dtype.widened is not operand.dtype.widened:
            term = term.to(operand.dtype.widened)
        self._parts.setdefault(operand, []).append(Masked(term, part.mask, part.one_along))


def _whole(total: Masked, like: Value) -> Term:
    return total.applied().expand(as_tensor(like).shape)


def _sum(terms: Sequence[Term]) -> Term:
    return functools.reduce(operator.add, terms)


def _under(part: Masked, total: Masked) -> Masked:
    """A part of an operand's gradient, under the mask of the result's gradient too."""
    if total.mask is None:
        return part
    if part.mask is None:
        return Masked(part.term, total.mask, total.one_along)
    return Masked(part.term, total.mask & part.mask)


def _with_rank(term: Term, rank: int) -> Term:
    if not isinstance(term.value, Tensor):  # a mask that only numbers decide
        return term
    return term.unsqueeze(range(rank - term.rank))


def _shape_of(part: Masked) -> tuple[int, ...]:
    return part.applied().shape


def _summed(part: Masked, dims: Sequence[int], shape: Sequence[int]) -> Term:
    """The sum along some axes of `shape`, which it keeps with a size of 1."""
    if any(dim == part.one_along and part.term.shape[dim] == 1 for dim in dims):
        return _summed(Masked(part.term), [dim for dim in dims if dim != part.one_along], shape)
    term = part.applied()
    for dim in (dim for dim in dims if term.shape[dim] == 1):
        term = term * dynamic(shape[dim])
    return _factored_sum(term, [dim for dim in dims if term.shape[dim] != 1])


def _factored_sum(term: Term, dims: Sequence[int]) -> Term:
    """A sum, with the factors that are the same throughout it applied afterwards.

    If such a factor of one summand comes from a reduction, each summand gets a sum of its own. Then
    the sums run side by side, and none waits for another.
    """
    op = term.value.definition
    if factors := _factors(term, dims):
        assert op is not None
        total: Term = getattr(_factored_sum(factors[0], dims), op.name)(*factors[1:])
        return total
    if _would_wait(term, dims):
        assert op is not None
        return _sum([_factored_sum(Term(each), dims) for each in op.inputs])
    return term.reduce("sum", dims)


def _factors(term: Term, dims: Sequence[int]) -> list[Term]:
    """A product's operands, if only the first of them varies along `dims`."""
    op = term.value.definition

    def is_constant(each: Term) -> bool:
        return all(each.shape[dim - term.rank] == 1 for dim in dims if term.rank - dim <= each.rank)

    if not (op and dims and op.name in ("neg", "mul", "truediv")):
        return []
    is_swapped = op.name == "mul" and is_constant(Term(op.inputs[0]))
    first, *others = map(Term, op.inputs[::-1] if is_swapped else op.inputs)
    return [first, *others] if first.rank == term.rank and all(map(is_constant, others)) else []


def _would_wait(term: Term, dims: Sequence[int]) -> bool:
    """Whether a term adds whole summands, of which one has a factor from a reduction."""
    op = term.value.definition
    if not (op and op.name == "add" and all(Term(e).shape == term.shape for e in op.inputs)):
        return False
    summands = [*map(Term, op.inputs)]
    factors = [factor.value for each in summands for factor in _factors(each, dims)[1:]]
    return any(each.is_reduction for each in operations_for(factors)) or any(
        _would_wait(each, dims) for each in summands
    )
