"""Writes a concretized `generic` as data movement, its body, and reductions or a matmul."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from compiler.errors import ProgramError
from compiler.ir.dtypes import DataType
from compiler.ir.generic import dependents, indexed_operands, instantiate, loop_axes
from compiler.ir.graph import Generic, Scalar, Tensor, Value
from compiler.ir.operations import apply, apply_to_tensors, cast, cast_tensor, compute, iota_along
from compiler.passes.contraction import as_matmul, factors_of, unnamed_note, why_unnamed

MOST_STEPS = 256  # the most copies of a body that is no reduction, and so is unrolled

# For each op that may fold a term into the output, the reduction that does so for many terms.
_FOLDS = {"add": "sum", "sub": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}
_BOOL_FOLDS = {
    **dict.fromkeys(("add", "maximum", "logical_or", "bitwise_or"), "max"),
    **dict.fromkeys(("mul", "minimum", "logical_and", "bitwise_and"), "min"),
}

_Fold = list[tuple[str, Value]]  # [("add", x), ("sub", y)] is acc + x - y


def spell_out(generic: Generic, inputs: Sequence[Value]) -> Tensor:
    """A generic's result, computed from its `inputs` by other ops."""
    return _Nest(generic, inputs).result()


class _Nest:
    """A generic's loop nest: first the output's loops, in its order, and then the reduced ones."""

    def __init__(self, generic: Generic, inputs: Sequence[Value]) -> None:
        self.generic, self.count = generic, len(generic.maps) - 1
        self.operands = indexed_operands(generic, inputs)
        self.gathers = _BOOL_FOLDS if generic.dtype is DataType.Bool else _FOLDS
        self.accumulator = generic.parameters[self.count]
        captured = inputs[len(self.operands) :]
        self.captured = dict(zip(generic.parameters[self.count + 1 :], captured, strict=True))
        self.kept = [loop for loop in dict.fromkeys(generic.maps[-1]) if loop in generic.loops]
        self.folded = [loop for loop in generic.loops if loop not in self.kept]
        self.loops = self.kept + self.folded
        axes = loop_axes(generic, self.operands)
        self.sizes = {loop: axis.known_size for loop, axis in zip(generic.loops, axes, strict=True)}

    def result(self) -> Tensor:
        generic, fold = self.generic, self._fold()
        if not all(self.sizes.values()):
            if generic.is_einsum:
                return self._filled(Scalar(generic.dtype, 0), self.kept, copy=True)
            return apply_to_tensors("set", self.operands[-1:], generic.dtype)
        reason = self._why_unnamed(fold)
        total = None if generic.is_einsum else self._lined_up(self.count, self.kept)
        lined_up = [self._lined_up(place, self.loops) for place in range(self.count)]
        if fold is None or (total is not None and not self.folded):
            assert total is not None
            total = self._noted(self._step_by_step(lined_up, total), reason)
        else:
            total = self._reduced(fold, lined_up, total, reason)
        return total if generic.is_einsum else self._in_place(total)

    def _fold(self) -> _Fold | None:
        """The body as terms that may be folded into the output in any order, or else None."""
        dtype, value, fold = self.generic.dtype, self.generic.result, _Fold()
        carried = dependents([value], [self.accumulator])
        while value is not self.accumulator:
            op = value.definition
            # A narrower type on the way would lose a part of the total at each step.
            is_lossless = value.dtype is dtype or (
                dtype.is_floating
                and value.dtype.is_floating
                and value.dtype.itemsize > dtype.itemsize
            )
            totals = [each for each in op.inputs if each in carried] if op else []
            if op is None or len(totals) != 1 or not is_lossless:
                return None
            if op.name != "cast":
                if op.name not in self.gathers or (op.name == "sub" and op.inputs[1] in carried):
                    return None
                fold.insert(0, (op.name, op.inputs[op.inputs[0] in carried]))
            (value,) = totals
        return fold if len({self.gathers[name] for name, _ in fold}) == 1 else None

    def _why_unnamed(self, fold: _Fold | None) -> str | None:
        """Why the generic is none of the named matmuls, or None if it is one."""
        generic = self.generic
        declared = [
            loop for loop, is_so in zip(generic.loops, generic.reduces, strict=True) if is_so
        ]
        if self.count != 2:
            return f"it has {self.count} input{'s' * (self.count != 1)}, and not two"
        if len(declared) != 1:
            return f"it has {len(declared) or 'no'} reductions, and not one"
        for indices in generic.maps:
            if any(index.constant is not None for index in indices):  # (m, 0)
                return "one of its indices is a constant"
            if any(index not in self.loops for index in indices):  # (m + k, n)
                return "one of its indices is computed from loops"
            if len(set(indices)) < len(indices):  # (m, k, k)
                return "a loop indexes two axes of one operand"
        if declared != self.folded:
            return "its reduction is not the one loop that its output leaves out"
        if fold is None or [name for name, _ in fold] != ["add"]:
            return "its body does not add one term to the output"  # maximum(acc, x + y)
        if set(map(_uncast, factors_of(fold[0][1]))) != set(generic.parameters[:2]):  # acc + x * x
            return "the term that its body adds is not one input times the other"
        for operand, indices in zip(self.operands, generic.maps, strict=False):
            if operand.shape != tuple(self.sizes[index] for index in indices):
                return "one of its axes of size 1 stretches"
        return why_unnamed(*([self.loops.index(x) for x in indices] for indices in generic.maps))

    def _lined_up(self, place: int, loops: Sequence[Scalar]) -> Tensor:
        """An operand with one axis for each of `loops`, of size 1 where it ignores the loop."""
        tensor, indices = self.operands[place], list(self.generic.maps[place])
        for axis in reversed(range(tensor.rank)):
            index = indices[axis]
            stretches = index in loops and tensor.shape[axis] == 1 != self.sizes[index]
            if stretches or index.constant is not None:
                at = [int((indices.pop(axis).constant or 0).real)]
                tensor = apply_to_tensors("select", [tensor], tensor.dtype, [axis], at)
        direct = [indices.index(loop) for loop in loops if loop in indices]
        computed = [axis for axis in range(tensor.rank) if axis not in direct]
        if (order := direct + computed) != sorted(order):
            tensor = apply_to_tensors("permute", [tensor], tensor.dtype, order)
        if missing := [axis for axis, loop in enumerate(loops) if loop not in indices]:
            tensor = apply_to_tensors("broadcast", [tensor], tensor.dtype, missing)
        for axis in reversed(computed):
            counters: dict[Value, Value] = {
                loop: iota_along(self.sizes[loop], n, tensor.rank) for n, loop in enumerate(loops)
            }
            positions, last = instantiate(indices[axis], counters), [tensor.rank - 1]
            tensor = apply_to_tensors("take_along_axis", [tensor, positions], tensor.dtype, last)
            tensor = apply_to_tensors("squeeze", [tensor], tensor.dtype, last)
        return tensor

    def _reduced(
        self, fold: _Fold, lined_up: Sequence[Tensor], total: Tensor | None, reason: str | None
    ) -> Tensor:
        """The output, computed by one reduction or matmul for each term of `fold`."""
        dtype = self.generic.dtype
        given = {**self.captured, **dict(zip(self.generic.parameters, lined_up, strict=False))}
        axes = range(len(self.kept), len(self.loops))
        for name, expression in fold:
            term = part = self._filled(instantiate(expression, given), self.loops)
            # Several terms may cancel, so only a lone one is rounded before it is added.
            is_lone = len(fold) == 1 and term.dtype is dtype.widened and not dtype.is_float8
            rounded = dtype if is_lone else term.dtype
            is_sum = self.gathers[name] == "sum"
            if matmul := is_sum and as_matmul(term, axes, rounded, self.operands, reason):
                part = matmul
            elif axes:
                part = self._noted(
                    apply_to_tensors(self.gathers[name], [term], term.dtype, axes), reason
                )
            else:
                part = self._noted(apply_to_tensors("set", [term], term.dtype), reason)
            if total is not None:
                part = apply_to_tensors(
                    name, [cast(x, term.dtype) for x in (total, part)], term.dtype
                )
            total = part
        assert total is not None
        return cast_tensor(total, dtype)

    def _step_by_step(self, lined_up: Sequence[Tensor], total: Value) -> Tensor:
        """The output, computed by one copy of the body for each iteration of the reduced loops."""
        extents = [int(self.sizes[loop]) for loop in self.folded]
        if math.prod(extents) > MOST_STEPS:
            raise ProgramError(
                f"generic's body is no sum, product, maximum or minimum, so it runs step by step: "
                f"at most {MOST_STEPS} steps are allowed, and this has {math.prod(extents):,}"
            )
        for point in itertools.product(*map(range, extents)):
            elements = [functools.reduce(self._select, point, tensor) for tensor in lined_up]
            given = dict(zip(self.generic.parameters, [*elements, total], strict=False))
            total = instantiate(self.generic.result, {**self.captured, **given})
        return self._filled(total, self.kept, copy=True)

    def _select(self, tensor: Tensor, position: int) -> Tensor:
        axis = len(self.kept)
        at = [position if tensor.shape[axis] > 1 else 0]
        return apply_to_tensors("select", [tensor], tensor.dtype, [axis], at)

    def _filled(self, value: Value, loops: Sequence[Scalar], copy: bool = False) -> Tensor:
        """A value, expanded to a tensor with one axis for each of `loops`."""
        shape, dtype = [self.sizes[loop] for loop in loops], value.dtype
        if isinstance(value, Scalar):
            fill = cast(value, dtype.widened)
            return cast_tensor(apply_to_tensors("full", [fill], fill.dtype, (), shape), dtype)
        if value.rank < len(loops):
            value = apply_to_tensors("broadcast", [value], dtype, range(len(loops)))
        if value.shape != tuple(shape):
            value = apply_to_tensors("expand", [value], dtype, (), shape)
        return apply_to_tensors("set", [value], dtype) if copy else value

    def _noted(self, tensor: Tensor, reason: str | None) -> Tensor:
        """Notes on a tensor's op, for `explain`, why it is no named matmul. Returns the tensor."""
        assert tensor.definition is not None
        if reason and (self.count == 2 or not self.generic.is_einsum):
            tensor.definition.note = unnamed_note(reason)
        return tensor

    def _in_place(self, total: Tensor) -> Tensor:
        """The whole output, with `total` in the elements that the generic writes.

        A constant or a repeated index in the output's map leaves the other elements as they were.
        """
        out, indices = self.operands[-1], self.generic.maps[-1]
        firsts = [indices.index(loop) for loop in self.kept]
        if not (others := [axis for axis in range(out.rank) if axis not in firsts]):
            return total
        counters = [iota_along(axis.known_size, n, out.rank) for n, axis in enumerate(out.axes)]
        total = apply_to_tensors("broadcast", [total], total.dtype, others)
        new, old = (cast(each, out.dtype.widened) for each in (total, out))
        for axis in others:
            index = indices[axis]
            wanted = index if index.constant is not None else counters[indices.index(index)]
            new = compute("where", apply("eq", [counters[axis], wanted], DataType.Bool), new, old)
        assert isinstance(new, Tensor)
        return cast_tensor(new, out.dtype)


def _uncast(value: Value) -> Value:
    while value.definition is not None and value.definition.name == "cast":
        value = value.definition.inputs[0]
    return value
