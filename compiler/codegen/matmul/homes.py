"""Follows an accumulator through an epilogue, to the elements whose home it is.

Each element of a tensor in an epilogue has one accumulator as its home, and the thread that holds
that one computes it. In `silu(c[:, :n]) * c[:, n:]`, column j is the home of the result's column j
if j < n, and else of nothing. Ops may cut and join columns, but never rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.codegen.matmul.columns import goes_by
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.access import reshape_groups
from compiler.ir.elements import Element
from compiler.ir.graph import Fusion, Operation, Tensor, as_tensor
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.sizes import is_symbolic
from compiler.ir.solver import flatten, unflatten

Position = tuple[Index, ...]

_IN_PLACE = ("update", "contiguous", "stride_order", "expand")
_MOST_HOMES = 16  # elements of one tensor for each accumulator


@dataclass(frozen=True)
class Homes:
    """An epilogue's elements whose home is one accumulator. Each one's mask says if it is."""

    of: dict[Tensor, list[Element]]
    cuts_columns: bool  # if not, each tensor has one element, and needs only this accumulator


def follow(fusion: Fusion, source: Tensor, start: Position) -> Homes:
    """Finds the elements whose home is `source[start]`, in each tensor computed from `source`.

    Raises `UnsupportedError` unless every element of every output, or of a reduction's terms, has
    a home.
    """
    follower = _Follower(source, start)
    for op in fusion.operations():
        operands = [v for v in op.read_inputs if isinstance(v, Tensor) and v in follower.found]
        if operands and not op.is_collective:
            follower.through(op, operands)
    for output in fusion.outputs:
        if terms_of(output) not in follower.found:
            follower.lodge(output)
        follower.check_whole(terms_of(output))
    scatters = (op for op in fusion.operations() if op.is_scatter)
    if any(each in follower.found for op in scatters for each in op.inputs[1:]):
        raise UnsupportedError("a scatter's positions come from the matmul")
    return Homes(follower.found, follower.cuts_columns)


def terms_of(output: Tensor) -> Tensor:
    """What an epilogue computes for an output: itself, or what it reduces or scatters."""
    op = output.definition
    return op.tensor_inputs[0] if op and op.is_collective else output


class _Follower:
    def __init__(self, source: Tensor, start: Position) -> None:
        self.found, self.cuts_columns = {source: [_at(source, start)]}, False
        self._source = source
        self._column: frozenset[Variable] = self.found[source][0].index[-1].variables
        # For a padded tensor: the padded axis, and the stretches of it that have homes.
        self._stretches: dict[Tensor, tuple[int, list[tuple[int, int]]]] = {}

    def through(self, op: Operation, operands: Sequence[Tensor]) -> None:
        output = as_tensor(op.output)
        if op.is_elementwise:
            homes = self._combined(op, operands)
        else:
            for each in operands:
                self.check_whole(each)
            homes = list(self._moved(op, operands))
        if len(homes) > _MOST_HOMES:
            raise UnsupportedError(f"{op.name} makes over {_MOST_HOMES} elements of each one")
        self.found[output] = homes

    def lodge(self, output: Tensor) -> None:
        """Gives an output that does not depend on the matmul the homes of a tensor of its shape."""
        alike = [t for t in self.found if t.shape == output.shape and t not in self._stretches]
        if not (alike and (op := output.definition)) or op.is_collective or op.kind.is_update:
            raise UnsupportedError("an output does not depend on the matmul")
        self.found[output] = [_at(output, each.index, each.mask) for each in self.found[alike[-1]]]

    def check_whole(self, tensor: Tensor) -> None:
        if tensor in self._stretches:
            raise UnsupportedError("the matmul is padded, and no other part of it fills the gap")

    def _combined(self, op: Operation, operands: Sequence[Tensor]) -> list[Element]:
        """An elementwise result has the homes of one operand, or of pads that fill each other."""
        output = as_tensor(op.output)
        if any(each.size != output.size for each in operands):
            raise UnsupportedError(f"{op.name} does not make one element of each of the matmul's")
        homes = {t: [_at(output, e.index, e.mask) for e in self.found[t]] for t in operands}
        first, *others = (each[0].index for each in homes.values())
        for other in (each for each in others if each != first):
            gaps = (a + b * -1 for a, b in zip(first, other, strict=True))
            if not self.cuts_columns or not all(goes_by(each, self._column) for each in gaps):
                raise UnsupportedError(f"{op.name} takes two different elements of the matmul")
        if whole := [own for tensor, own in homes.items() if tensor not in self._stretches]:
            return min(whole, key=len)
        dims = {self._stretches[each][0] for each in homes}
        stretches = sorted(own for each in homes for own in self._stretches[each][1])
        if len(dims) > 1 or any(a[1] > b[0] for a, b in itertools.pairwise(stretches)):
            raise UnsupportedError("padded parts of the matmul overlap")
        if sum(end - start for start, end in stretches) < output.shape[dim := dims.pop()]:
            self._stretches[output] = dim, stretches
        return [each for own in homes.values() for each in own]

    def _moved(self, op: Operation, operands: Sequence[Tensor]) -> Iterator[Element]:
        output, operand = as_tensor(op.output), operands[0]
        homes = self.found[operand]
        if op.name == "cat" and len(operands) == len(op.inputs):
            (dim,), start = op.dims, 0
            for part in operands:
                yield from (self._shifted(op, each, dim, start) for each in self.found[part])
                start += part.axes[dim].known_size
        elif op.name == "pad" and operands == [op.inputs[0]]:
            yield from self._padded(op, homes)
        elif op.name in ("slice", "select"):
            yield from (self._sliced(op, each) for each in homes)
        elif op.name == "expand" and output.size != operand.size:
            yield from self._repeated(op, homes)
        elif output.size != operand.size:
            raise UnsupportedError(f"{op.name} does not make one element of each of the matmul's")
        else:
            yield from (_at(output, _rearranged(op, each), each.mask) for each in homes)

    def _padded(self, op: Operation, homes: Sequence[Element]) -> Iterator[Element]:
        dims = {place // 2 for place, width in enumerate(op.numbers) if width != 0}
        if len(dims) != 1 or any(is_symbolic(width) or width < 0 for width in op.numbers):
            raise UnsupportedError("the matmul is cropped, or padded along several axes")
        start = op.numbers[2 * (dim := dims.pop())]
        yield from (self._shifted(op, each, dim, start) for each in homes)
        end = start + op.tensor_inputs[0].shape[dim]
        self._stretches[as_tensor(op.output)] = dim - homes[0].tensor.rank, [(start, end)]

    def _sliced(self, op: Operation, home: Element) -> Element:
        index, mask, numbers = list(home.index), list(home.mask), op.numbers
        output, axes = as_tensor(op.output), home.tensor.axes
        if op.name == "select":
            bounds = {op.dims[0]: (numbers[0], 1)}
        elif any(step != 1 for step in numbers[2::3]):
            raise UnsupportedError("a slice of the matmul has a step")
        else:
            pairs = enumerate(zip(numbers[::3], output.axes, strict=True))
            bounds = {n: (start, axis.known_size) for n, (start, axis) in pairs}
        for dim, (start, length) in bounds.items():
            if length != axes[dim].known_size:
                self._check_cut(op, home, dim, start, length)
                index[dim] += -start
                mask += [Predicate.not_negative(index[dim]), Predicate.below(index[dim], length)]
        kept = [each for dim, each in enumerate(index) if dim not in op.dims]
        return _at(output, kept, mask)

    def _repeated(self, op: Operation, homes: Sequence[Element]) -> Iterator[Element]:
        """The copies of each element along the axes that are expanded, as grouped heads are."""
        output, operand = as_tensor(op.output), op.tensor_inputs[0]
        counts = [
            new if old == 1 else 1 for old, new in zip(operand.shape, output.shape, strict=True)
        ]
        if any(is_symbolic(each) or not 0 < each <= _MOST_HOMES for each in counts):
            raise UnsupportedError("expand does not make one element of each of the matmul's")
        for home, copy in itertools.product(homes, itertools.product(*map(range, counts))):
            yield _at(output, [a + b for a, b in zip(home.index, copy, strict=True)], home.mask)

    def _shifted(self, op: Operation, home: Element, dim: int, start: int) -> Element:
        self._check_cut(op, home, dim, start)
        index = [each + start * (n == dim) for n, each in enumerate(home.index)]
        return _at(as_tensor(op.output), index, home.mask)

    def _check_cut(self, op: Operation, home: Element, dim: int, *bounds: int) -> None:
        sizes = (self._source.shape[-1], home.tensor.shape[dim], *bounds)
        if not goes_by(home.index[dim], self._column):
            raise UnsupportedError(f"{op.name} goes along the matmul's rows, and not its columns")
        if any(map(is_symbolic, sizes)) or not as_tensor(op.output).size:
            raise UnsupportedError(f"{op.name} takes no columns, or a number of them that varies")
        self.cuts_columns = True


def _at(tensor: Tensor, index: Sequence[Index], mask: Sequence[Predicate] = ()) -> Element:
    """An index as it applies to `tensor`: aligned from the right, and 0 on axes of size 1."""
    padded = [ZERO] * (tensor.rank - len(index)) + list(index)
    pairs = zip(tensor.axes, padded, strict=True)
    return Element(tensor, tuple(ZERO if axis.is_unit else i for axis, i in pairs), tuple(mask))


def _rearranged(op: Operation, element: Element) -> Sequence[Index]:
    """The index in a movement's result to which an element of its operand goes."""
    operand, index, output = element.tensor, element.index, as_tensor(op.output)
    if op.name in _IN_PLACE:
        return index
    if op.name == "permute":
        return [index[axis] for axis in op.dims]
    if op.name not in ("reshape", "broadcast", "squeeze"):
        raise UnsupportedError(f"{op.name} of the matmul is not elementwise")
    moved = [ZERO] * output.rank
    for old, new in reshape_groups(operand.axes, output.axes):
        moved[new] = unflatten(flatten(index[old], operand.axes[old]), output.axes[new])
    return moved
