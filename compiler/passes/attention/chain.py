"""Goes through the ops after attention's first matmuls, and rewrites each in the normal form.

An op that cannot be rewritten stays in the fusion, with all that follows it. What those ops read of
the rewritten tensors become the results of the attention op.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import apply_to_tensors, cast, cast_tensor
from compiler.ir.ops.attention import MIX, PRODUCT, TRANSPOSED_MIX
from compiler.ir.ops.matmuls import operand_orders
from compiler.passes.attention import frames
from compiler.passes.attention.arithmetic import after_cast, as_scalar, computed, scaled
from compiler.passes.attention.frames import Frame, MismatchError, Role
from compiler.passes.attention.operands import is_widening_or_rounding, matrices_of, sizes_of

_SWAPPED = (Role.BATCH, Role.COLUMN, Role.ROW)


class Kind(enum.Enum):
    """What a tensor is to the kernel."""

    SCORES = enum.auto()  # pointwise in the products
    SHIFTED = enum.auto()  # the scores less their row's peak, plus a value for the row
    WEIGHTS = enum.auto()  # the exponentials of those, times a value for the row
    ROW = enum.auto()  # computed from the softmax's statistics
    RESULT = enum.auto()  # pointwise in one of the kernel's sums


@dataclass(frozen=True)
class Known:
    """A tensor of the fusion, in the normal form."""

    kind: Kind
    frame: Frame
    tensor: Tensor  # in float32, if the fusion's has the operands' dtype
    by_row: Value | None = None  # the value for each row that two of the kinds have, if any


class Chain:
    """The rewritten ops, for these `products`, each with whether its rows are the keys."""

    NAME: str
    MIXES: tuple[str, ...]  # the matmuls that it may have after its products

    def __init__(
        self, fusion: Fusion, products: Mapping[Operation, bool], cone: Sequence[Operation]
    ) -> None:
        self.fusion, self.known = fusion, dict[Value, Known]()
        self.stored: dict[Tensor, Tensor] = {}  # the matmuls' operands, as `matrices_of` has them
        matmuls = (op for op in (*products, *cone) if op.is_matmul)
        self.dtype = min((op.inputs[0].dtype for op in matmuls), key=lambda each: each.itemsize)
        self._sides: dict[tuple[Tensor, tuple[Frame, ...]], Tensor] = {}
        operations = fusion.operations()
        self._uses = Counter([*fusion.outputs, *(each for op in operations for each in op.inputs)])
        self._narrowest: dict[Value, int] = {}  # for a result: the least size of any on its way
        late = set[Value]()
        for op in operations:
            operands = {frames.unexpanded(each) for each in op.tensor_inputs}
            is_stretch = op.name == "expand" and not frames.keeps_elements(op)
            if op not in products and (is_stretch or operands.isdisjoint(self.known)):
                late.update(() if late.isdisjoint(op.inputs) else op.outputs)
                continue
            try:
                if not late.isdisjoint(op.inputs) or len(op.outputs) > 1:
                    raise MismatchError
                own = self._product(op, products[op]) if op in products else self._step(op)
                self.known[op.output] = own
            except MismatchError:
                if op in products:
                    raise
                late.update(op.outputs)

    def wanted(self) -> list[Tensor]:
        """The known tensors that the rest of the fusion needs.

        A result is stored where it is narrowest, so any later work that widens it is given back.
        """
        while True:
            rest = operations_for(self.fusion.outputs, self.known.__contains__)
            read = dict.fromkeys([*self.fusion.outputs, *(v for op in rest for v in op.inputs)])
            wanted = [as_tensor(each) for each in read if each in self.known]
            wide = [t for t in wanted if t.dtype.itemsize > self._narrowest.get(t, 16)]
            if not wide:
                return wanted
            for each in wide:
                del self.known[each]

    def check(self, wanted: Sequence[Tensor]) -> None:
        """Raises if an op with these results would be no attention."""
        raise NotImplementedError

    def reduced(self, op: Operation, operand: Known, axes: list[Frame]) -> Known:
        """Rewrites a reduction, whose operand has these axes."""
        raise NotImplementedError

    def mixed(self, op: Operation, weights: Known, place: int) -> Known:
        """Rewrites a matmul of weights, which are its operand at `place`, by a stored operand."""
        tensor, (count, *sides) = op.tensor_inputs[place], sizes_of(op)
        if (
            op.tensor_inputs[1 - place] in self.known
            or len(op.inputs) > 2
            or tensor.dtype.is_float8
            or min(t.rank for t in op.tensor_inputs) < 2
        ):
            raise MismatchError
        order = operand_orders(op)[place][-2:]
        own, summed = order[::-1] if place else order
        axes = frames.by_axis(weights.frame, tensor.shape)
        _, rows, columns = weights.tensor.shape
        along = [
            frames.frame_of([n], [role])
            for n, role in zip((rows, columns), [*Role][1:], strict=True)
        ]
        name = {(*along,): MIX, (*along[::-1],): TRANSPOSED_MIX}.get((axes[own], axes[summed]))
        is_same_batch = frames.joined(axes[:-2]) == frames.frame_of([count], [Role.BATCH])
        if name not in self.MIXES or not is_same_batch or count != weights.tensor.shape[0]:
            raise MismatchError
        other = matrices_of(op, 1 - place, bool(place), self.dtype, self.stored)
        left, factors = self.unscaled(weights.tensor)
        total = self._multiplied(op, name, cast_tensor(left, self.dtype), other.tensor)
        for factor in (*factors, *other.factors):
            total = scaled(total, factor)
        self._narrowest[op.output] = op.output.dtype.itemsize
        return Known(
            Kind.RESULT, frames.frame_of([count, *sides], _SWAPPED if place else [*Role]), total
        )

    def unscaled(self, weights: Tensor) -> tuple[Tensor, list[Scalar]]:
        """Weights without the factors that are better applied to their sums."""
        return weights, []

    def pointwise(self, op: Operation, main: Known, operands: list[Known | Value]) -> Known:
        """Rewrites a pointwise op. `main` is an operand that has all the result's elements."""
        kinds = {each.kind for each in operands if isinstance(each, Known)}
        values = [each.tensor if isinstance(each, Known) else each for each in operands]
        dtype = DataType.Float if op.output.dtype is self.dtype else op.output.dtype
        if kinds == {Kind.SCORES}:
            result = computed(op.name, values, dtype)
        elif kinds == {Kind.ROW} or (main.kind is Kind.RESULT and kinds <= {main.kind, Kind.ROW}):
            varies = (v for v in values if isinstance(v, Tensor) and v is not main.tensor)
            if any(each.shape[2] != 1 for each in varies):  # see `gather_columns` in tiles.cuh
                raise MismatchError
            result = apply_to_tensors(op.name, values, dtype)
        else:
            raise MismatchError
        if (own := result.definition) and own.kind is op.kind:
            own.flags = op.flags
            # Eager's rounding of each score to 16 bits is far coarser than any approximation.
            own.is_approximate |= self.dtype.is_float16 and main.kind is Kind.SCORES
        return replace(main, tensor=result)

    def _product(self, op: Operation, is_swapped: bool) -> Known:
        left, right = (matrices_of(op, n, bool(n), self.dtype, self.stored) for n in (0, 1))
        a, b = (right, left) if is_swapped else (left, right)
        scores = self._multiplied(op, PRODUCT, a.tensor, b.tensor)
        for factor in (*a.factors, *b.factors):
            scores = scaled(scores, factor)
        frame = frames.frame_of(sizes_of(op), _SWAPPED if is_swapped else [*Role])
        return Known(Kind.SCORES, frame, scores)

    def _multiplied(self, like: Operation, name: str, a: Tensor, b: Tensor) -> Tensor:
        result = apply_to_tensors(name, [a, b], DataType.Float)
        assert result.definition is not None
        result.definition.is_approximate = like.is_approximate
        return result

    def _step(self, op: Operation) -> Known:
        size, inputs = as_tensor(op.output).size, op.tensor_inputs
        known = [each for each in inputs if each in self.known]
        whole = [each for each in known if each.size == size or not op.is_elementwise]
        if not whole:
            raise MismatchError
        source = max(whole, key=lambda each: self.known[each].kind is not Kind.ROW)
        main = self.known[source]
        if main.kind is Kind.RESULT:
            if self._uses[source] > 1 or op.is_matmul:
                raise MismatchError
            self._narrowest[op.output] = min(self._narrowest[source], op.output.dtype.itemsize)
        if frames.keeps_elements(op):
            return replace(main, frame=frames.after(op, main.frame))
        if is_widening_or_rounding(op, self.dtype):
            return replace(main, tensor=after_cast(main.tensor, op.output.dtype))
        if op.is_matmul and not op.is_convolution:
            return self.mixed(op, main, inputs.index(source))
        if op.is_reduction:
            self._narrowest.setdefault(op.output, op.output.dtype.itemsize)
            return self.reduced(op, main, frames.by_axis(main.frame, source.shape))
        if not op.is_elementwise or op.is_cut:
            raise MismatchError
        axes = frames.by_axis(main.frame, as_tensor(op.output).shape)
        return self.pointwise(op, main, [self._operand(each, axes) for each in op.inputs])

    def _operand(self, value: Value, axes: list[Frame]) -> Known | Value:
        """An operand of a pointwise op whose result has these axes."""
        dtype = DataType.Float if value.dtype is self.dtype else value.dtype
        if scalar := as_scalar(value):
            return cast(scalar, dtype)
        tensor = frames.unexpanded(as_tensor(value))
        if (known := self.known.get(tensor)) is None:
            if (key := (tensor, tuple(axes))) not in self._sides:
                self._sides[key] = cast_tensor(frames.to_normal(tensor, axes), dtype)
            return self._sides[key]
        roles = [*Role][: 2 if known.kind is Kind.ROW else 3]
        wanted = [tuple(each for each in axis if each.role in roles) for axis in axes]
        if frames.aligned(axes, tensor.shape) != wanted or known.frame != frames.joined(wanted):
            raise MismatchError
        return known
