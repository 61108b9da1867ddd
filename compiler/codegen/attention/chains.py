"""Divides an attention op among kernels, each of which computes a chain of matmuls.

A kernel keeps some rows of one or two operands, which are resident, and streams the lines of two
others past them as its columns. From each pair it gets a tile of scores. It turns those into
weights, and sums the weights' products with the streamed tiles.

| kernel | resident | streamed | sums |
| --- | --- | --- | --- |
| forward | queries | keys, values | the result, and the softmax's statistics |
| the queries' gradient | queries, the result's gradient | keys, values | one |
| the keys' and values' gradients | keys, values | queries, the result's gradient | two |
| a bias's gradient | queries, the result's gradient | keys, values | the weights themselves |

The third is transposed: its rows are the keys. So the backward pass computes its scores more than
once, and in return no sum is shared between blocks. It needs no atomics, and gives the same bits on
every run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, plan_elements
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, as_tensor, operations_for
from compiler.ir.index import ZERO, Index, Quotient, Variable
from compiler.ir.ops.attention import MIX, MOST_WIDTH, PRODUCT, TRANSPOSED_MIX
from compiler.ir.sizes import common_divisor
from compiler.ir.solver import UNSOLVED

LAYOUT_OPS = ("set", "reshape", "permute")  # which give an output its shape and its order


@dataclass(frozen=True)
class Sum:
    """One set of a kernel's accumulators."""

    tensor: Tensor  # in the body, with the axes (group, row, column)
    weights: Tensor
    operand: Tensor | None = None  # that the weights multiply, unless they are summed themselves
    is_transposed: bool = False
    # If it sums over a part of the batch: the op that does, and the tensor that this regroups.
    grouping: tuple[Operation, Tensor] | None = None

    def member(self, group: Index, repeat: Index) -> Index:
        """The member of the batch that is a group's term number `repeat`."""
        if self.grouping is None:
            return group
        terms = element_at(self.grouping[0].tensor_inputs[0], group, repeat, ZERO, ZERO)
        source = self.grouping[1]
        return plan_elements([terms], UNSOLVED, {source})[0].element.index[0]

    @property
    def repeats(self) -> int:
        return self.grouping[0].tensor_inputs[0].shape[1] if self.grouping else 1


@dataclass(frozen=True)
class Softmax:
    """The tensors of a forward pass's softmax."""

    scores: Tensor  # less any constant factor
    scale: float  # which is that factor
    peak: Tensor
    terms: Tensor
    total: Tensor | None


@dataclass(frozen=True)
class Chain:
    """What one kernel computes. The first product and sum use the first streamed operand."""

    products: tuple[Tensor, ...]
    streamed: tuple[Tensor, ...]
    sums: tuple[Sum | None, Sum | None]
    outputs: tuple[Tensor, ...]
    softmax: Softmax | None = None
    copies: dict[Tensor, Tensor] = field(default_factory=dict)  # to read in place of some operands

    @property
    def lead(self) -> Sum:
        return next(filter(None, self.sums))

    @property
    def is_transposed(self) -> bool:
        return self.lead.is_transposed

    @property
    def sums_tiles(self) -> bool:
        """Whether it sums the weights themselves, as for a bias's gradient."""
        return self.lead.operand is None

    @property
    def resident(self) -> tuple[Tensor, ...]:
        return tuple(_operands(each)[self.is_transposed] for each in self.products)

    @property
    def dtype(self) -> DataType:
        return self.streamed[0].dtype

    @property
    def rows(self) -> int:
        return self.resident[0].shape[1]

    @property
    def columns(self) -> int:
        return self.streamed[0].shape[1]

    @property
    def groups(self) -> int:
        return self.lead.tensor.shape[0]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the two streamed operands, as they are read. They are part of the kernel's source."""
        return *(int(self.copies.get(t, t).shape[2]) for t in self.streamed), *[0] * (
            2 - len(self.streamed)
        )

    @property
    def weighed(self) -> list[Tensor | None]:
        """What the scores' closure leaves in the first product's registers, and in the second's."""
        if self.softmax:
            return [self.softmax.scores, None]
        return [each.weights if each else None for each in self.sums]

    def elements(self, tensors: Iterable[Tensor], *index: Index) -> list[Element]:
        """Tensors of the scores' shape, at a member of the batch and a kernel's row and column."""
        member, *own = index
        return [element_at(t, member, *(own[::-1] if self.is_transposed else own)) for t in tensors]


def element_at(tensor: Tensor, *index: Index) -> Element:
    pairs = zip(tensor.shape, index, strict=True)
    return Element(tensor, tuple(ZERO if size == 1 else each for size, each in pairs))


def stored_element(operand: Tensor, member: Index, line: Index, place: Index = ZERO) -> Element:
    """The element in memory that an element of a matmul's operand is."""
    return plan_elements([element_at(operand, member, line, place)], UNSOLVED)[0].element


def granule(steps: Sequence[Step], variable: Variable) -> int:
    """The steps' values change with a variable only at multiples of this, or never if it is 0."""

    def divisors(index: Index) -> Iterable[int]:
        for atom in index.terms:
            if isinstance(atom, Quotient) and atom.dividend == Index.of(variable):
                yield atom.divisor
            elif variable in Index.of(atom).variables:
                yield 1

    sources = (each for each in steps if not any(isinstance(o, Element) for o in each.operands))
    indices = [index for each in sources for index in each.element.expressions]
    indices += [each.index for step in steps for own in step.conditions for each in own]
    found = [divisor for index in indices for divisor in divisors(index)]
    return common_divisor(*found) if found else 0


def chains_of(body: Fusion) -> list[Chain]:
    """The kernels for an op's body. Raises `UnsupportedError` if there can be none."""
    operations = body.operations()
    for op in (each for each in operations if each.is_matmul):
        width = op.tensor_inputs[1].shape[2]
        if not (dtype := op.inputs[0].dtype).is_float16 and dtype is not DataType.Float:
            raise UnsupportedError(f"the kernel takes no {dtype.value}")
        if width > MOST_WIDTH:
            raise UnsupportedError(f"a head has {width} elements, and at most {MOST_WIDTH} fit")
    if softmax := _softmax(operations):
        own = _sum_behind(next(op for op in operations if op.name == MIX).output)
        (product,) = _products([softmax.scores])
        streamed = _operands(product)[1], as_tensor(own.operand)  # type: ignore[arg-type]
        return [Chain((product,), streamed, (None, own), (*body.outputs,), softmax)]
    chains = list[Chain]()
    for own, outputs in _sums(body).items():
        for place, other in enumerate(chains):
            together = [other.lead, own], [*other.outputs, *outputs]
            if both := _may_share(other, own) and _chain(*together):
                chains[place] = both
                break
        else:
            if not (alone := _chain([own], outputs)):
                raise UnsupportedError("its gradients multiply by more than its scores come from")
            chains.append(alone)
    return chains


def before_layout(output: Tensor) -> Tensor:
    """An output with the axes (group, row, column), before it is reshaped and permuted."""
    while (op := output.definition) and op.name in LAYOUT_OPS:
        output = op.tensor_inputs[0]
    return output


def _softmax(operations: Sequence[Operation]) -> Softmax | None:
    if not (peak := next((op for op in operations if op.name == "max"), None)):
        return None
    scores, scale = peak.tensor_inputs[0], 1.0
    if (op := scores.definition) and op.name == "mul":
        factor = op.inputs[1].constant if isinstance(op.inputs[1], Scalar) else None
        if isinstance(factor, float) and 0 < factor < math.inf:
            scores, scale = op.tensor_inputs[0], factor
    after_peak = operations_for(
        [next(op for op in operations if op.name == MIX).inputs[0]], {peak.output}.__contains__
    )
    shifted = next(
        op.output for op in after_peak if op.name == "sub" and op.inputs[0] is peak.inputs[0]
    )
    terms = next(as_tensor(op.output) for op in after_peak if shifted in op.inputs)
    total = next((as_tensor(op.output) for op in operations if op.name == "sum"), None)
    return Softmax(scores, scale, as_tensor(peak.output), terms, total)


def _sums(body: Fusion) -> dict[Sum, list[Tensor]]:
    """A backward pass's sums, each with the outputs that are computed from it."""
    found: dict[Sum, list[Tensor]] = {}
    for output in body.outputs:
        value = before_layout(output)
        ends = (
            op.output for op in operations_for([value]) if op.name in ("sum", MIX, TRANSPOSED_MIX)
        )
        found.setdefault(_sum_behind([_unrounded(value), *ends][-1]), []).append(output)
    return found


def _sum_behind(value: object) -> Sum:
    assert isinstance(value, Tensor)
    op = value.definition
    assert op is not None
    if op.name == "sum":
        terms = before_layout(op.tensor_inputs[0])
        return replace(_sum_behind(terms), tensor=value, grouping=(op, terms))
    if op.name in (MIX, TRANSPOSED_MIX):
        weights, operand = op.tensor_inputs
        return Sum(value, _unrounded(weights), operand, op.name == TRANSPOSED_MIX)
    if value.dtype is not DataType.Float:
        raise UnsupportedError(f"it keeps scores as {value.dtype.value}")
    return Sum(value, value)


def _unrounded(tensor: Tensor) -> Tensor:
    op = tensor.definition
    is_rounded = op is not None and op.name == "cast" and op.inputs[0].dtype is DataType.Float
    return op.tensor_inputs[0] if op and is_rounded else tensor


def _products(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(as_tensor(op.output) for op in operations_for(tensors) if op.name == PRODUCT)


def _operands(product: Tensor) -> list[Tensor]:
    assert product.definition is not None
    return product.definition.tensor_inputs


def _may_share(chain: Chain, own: Sum) -> bool:
    """Whether a kernel with one sum has room for another, which has the same rows."""
    lead, indices = chain.lead, [Index.of(Variable(name, 2**31)) for name in "ab"]
    if all(chain.sums) or lead.operand is None or own.operand is None:
        return False
    is_alike = (lead.is_transposed, lead.repeats) == (own.is_transposed, own.repeats)
    fits = lead.operand.shape[2] + own.operand.shape[2] <= MOST_WIDTH
    return is_alike and fits and lead.member(*indices) == own.member(*indices)


def _chain(sums: Sequence[Sum], outputs: Sequence[Tensor]) -> Chain | None:
    """The kernel for some sums, or None if they need more than two streamed operands."""
    products = _products([each.weights for each in sums])
    streamed = [_operands(each)[not sums[0].is_transposed] for each in products]
    placed: list[Sum | None] = [None, None]
    for own in sums:
        free = (
            n for n, each in enumerate(streamed) if not placed[n] and _is_same(each, own.operand)
        )
        if (place := next(free, len(streamed))) > 1:
            return None
        streamed += [own.operand] if own.operand and place == len(streamed) else []
        placed[place] = own
    return Chain(products, (*streamed,), (placed[0], placed[1]), (*outputs,))


def _is_same(streamed: Tensor, operand: Tensor | None) -> bool:
    if operand is None or operand.shape != streamed.shape:
        return operand is None
    index = [Index.of(Variable(str(n), size)) for n, size in enumerate(operand.shape)]
    a, b = (stored_element(each, *index) for each in (streamed, operand))
    return (a.tensor, a.address) == (b.tensor, b.address)
