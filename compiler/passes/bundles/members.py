"""Finds the parts of a wave that one plan can serve.

Equal parts can share one. So can parts of any sizes that are flat: they only work elementwise, or
reduce all elements, on dense tensors of one layout. Their plan is for vectors of a symbolic length.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.array_spec import ArraySpec
from compiler.ir.building import moved
from compiler.ir.domain import IterDomain
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor
from compiler.ir.guards import Guards, current_guards
from compiler.ir.operations import apply_op
from compiler.ir.replay import extract
from compiler.ir.sizes import example, typical
from compiler.ir.symbols import Formula, Sizes, Symbol
from compiler.passes.bundles.waves import Part
from compiler.passes.specialize import specialize

_LENGTH = "n"
# A reduction's plan serves lengths down to this fraction of its own. Others would leave it idle.
_SHORTEST_SHARE = 256


@dataclass(frozen=True, eq=False)
class Member:
    """A part's place in the whole graph, and the value of its plan's symbol if that has one."""

    inputs: list[Value]
    outputs: list[Tensor]
    sizes: Sizes


@dataclass(frozen=True)
class Bundle:
    """Some parts that are alike, with the largest first."""

    parts: list[Part]
    lengths: list[int]  # of each, if they are flat and differ

    @property
    def members(self) -> list[Member]:
        sizes: list[Sizes] = [{_LENGTH: n} for n in self.lengths] or [{}] * len(self.parts)
        return [Member(p.inputs, p.outputs, own) for p, own in zip(self.parts, sizes, strict=True)]

    def divided_by(self, guards: Guards) -> tuple[list[Member], list[Bundle]]:
        """The members that a plan with these guards serves, and a bundle of any others."""
        members = self.members
        left = [n for n, each in enumerate(members) if each.sizes and not guards.admits(each.sizes)]
        others = Bundle([self.parts[n] for n in left], [self.lengths[n] for n in left])
        return [each for n, each in enumerate(members) if n not in left], [others] if left else []

    def guards(self) -> Guards:
        """Those to plan it under: its own if it has a symbol of its own, and else the fusion's."""
        return Guards({_LENGTH: example(self.lengths[0])}) if self.lengths else current_guards()

    def fusion(self, guards: Guards) -> Fusion:
        """What each member computes. Its `guards` must be recording."""
        part = self.parts[0]
        return _flattened(part, guards) if self.lengths else extract(part.inputs, part.outputs)


def bundles_of(wave: Sequence[Part]) -> Iterator[Bundle]:
    alike: dict[Hashable, list[tuple[int, Part]]] = {}
    for part in wave:
        length = _flat_length(part)
        alike.setdefault(_key(part, is_flat=length != 0), []).append((length, part))
    for pairs in alike.values():
        pairs.sort(key=lambda pair: -typical(pair[0]))
        reduces = any(op.is_reduction for op in pairs[0][1].operations)
        while pairs:
            least = typical(pairs[0][0]) // _SHORTEST_SHARE if reduces else 0
            lengths = [length for length, _ in pairs if typical(length) >= least]
            parts, pairs = [part for _, part in pairs[: len(lengths)]], pairs[len(lengths) :]
            is_one_shape = len({_key(each, is_flat=False) for each in parts}) == 1
            yield Bundle(parts, [] if is_one_shape else lengths)


def _flat_length(part: Part) -> int:
    """The length of a flat part's vectors, or 0 for a part that is not flat."""
    stored = [each for each in (*part.inputs, *part.outputs) if isinstance(each, Tensor)]
    specs = [ArraySpec.of(each) for each in stored if each.size != 1]
    if len({(each.shape, each.strides) for each in specs}) != 1 or not specs[0].is_gapless:
        return 0
    shape = specs[0].shape

    def is_flat(op: Operation) -> bool:
        result, operands = as_tensor(op.outputs[0]), op.tensor_inputs
        if result.is_reduction:
            return result.size == 1 and operands[0].shape == shape and not op.is_ragged
        repeats = op.name == "full" or (op.may_view and operands[0].size == 1)
        return (op.is_elementwise or repeats or op.name == "update") and (
            result.size == 1 or result.shape == shape
        )

    is_forward = min(specs[0].strides) >= 0
    return math.prod(shape) if is_forward and all(map(is_flat, part.operations)) else 0


def _key(part: Part, is_flat: bool) -> Hashable:
    """A key that is equal for parts which do the same, to tensors of any size if they are flat."""
    numbers: dict[Value, int] = {}

    def refer(value: Value) -> Hashable:
        if isinstance(value, Scalar) and value.constant is not None:
            return value.dtype, repr(value.constant)
        return numbers.setdefault(value, len(numbers)), value.dtype

    def in_memory(value: Value) -> Hashable:
        if isinstance(value, Scalar):
            return refer(value)
        return refer(value), (value.size == 1, value.layout.alignment) if is_flat else ArraySpec.of(
            value
        )

    def settings(op: Operation) -> Hashable:
        result = as_tensor(op.outputs[0])
        return result.size == 1 if is_flat else (op.dims, op.amounts, result.order)

    return (
        *map(in_memory, part.inputs),
        *(
            (op.kind, op.flags, settings(op), *map(refer, (*op.inputs, *op.outputs)))
            for op in part.operations
        ),
        *map(in_memory, part.outputs),
    )


def _flattened(part: Part, guards: Guards) -> Fusion:
    """A flat part as a fusion of vectors, and of 0-d tensors for those that have one element."""

    def shape_of(tensor: Value) -> tuple[int, ...]:
        return () if as_tensor(tensor).size == 1 else (Formula.of(Symbol(_LENGTH)),)

    specs = [
        ArraySpec(v.dtype, shape_of(v), (1,) * len(shape_of(v)), v.layout.alignment)
        if isinstance(v, Tensor)
        else None
        for v in part.inputs
    ]
    inputs: list[Value] = [
        Tensor(spec.dtype, tuple(map(IterDomain, spec.shape))) if spec else Scalar(value.dtype)
        for value, spec in zip(part.inputs, specs, strict=True)
    ]
    copies = dict(zip(part.inputs, inputs, strict=True))
    for op in part.operations:
        operands, shape = [copies.get(each, each) for each in op.inputs], shape_of(op.output)
        if op.may_view:
            single = as_tensor(operands[0])
            copies[op.output] = (
                moved("expand", moved("broadcast", single, [0]), (), shape) if shape else single
            )
            continue
        dims, amounts = [0] * op.is_reduction, shape if op.name == "full" else ()
        (copy,) = apply_op(op.kind, operands, [op.output.dtype], dims, amounts, op.location)
        assert copy.definition is not None
        copies[op.output], copy.definition.flags = copy, op.flags
    outputs = [as_tensor(copies[each]) for each in part.outputs]
    return specialize(Fusion(inputs, outputs), specs, guards)
