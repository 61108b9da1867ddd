"""The notation of gradient rules: values of a concretized graph, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir import building
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Tensor, Value, as_tensor
from compiler.ir.operations import apply, cast
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import OPS, Pointwise, Typing
from compiler.ir.sizes import as_argument, dynamic


def _operator(name: str, is_reflected: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda a, b: _pointwise(name, *((b, a) if is_reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor or a scalar. Each pointwise op is a method, as in `a.cos()`.

    Arithmetic is done in the widest type among its operands, and at least in float32. Movements
    keep the type, so a 16-bit gradient reaches a matmul without being copied.
    """

    value: Value

    @property
    def dtype(self) -> DataType:
        return self.value.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape if isinstance(self.value, Tensor) else ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Number | None:
        return None if isinstance(self.value, Tensor) else self.value.constant

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in POINTWISE:
            raise AttributeError(name)
        return lambda *others: _pointwise(name, self, *others)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")

    def __neg__(self) -> Term:
        return _pointwise("neg", self)

    def __invert__(self) -> Term:
        return _pointwise("logical_not", self)

    def to(self, dtype: DataType) -> Term:
        op = self.value.definition
        was_widened = op and op.name == "cast" and op.inputs[0].dtype.widened is self.dtype
        is_undone = op and was_widened and op.inputs[0].dtype is dtype
        return Term(op.inputs[0] if op and is_undone else cast(self.value, dtype))

    def wide(self) -> Term:
        return self.to(self.dtype.widened)

    def conj(self) -> Term:
        if not self.dtype.is_complex:
            return self
        return self.to(self.dtype.real).complex(-self.imag())

    def applied(self) -> Term:
        """Itself, so that it can stand wherever a `Masked` term may."""
        return self

    def only_where(self, mask: Term, one_along: int | None = None) -> Masked:
        return Masked(self, mask, one_along)

    def apply(
        self,
        name: str,
        *others: Operand,
        dims: Iterable[int] = (),
        amounts: Iterable[int] = (),
        dtype: DataType | None = None,
    ) -> Term:
        """Any op, with this as its first operand. The result has its dtype by default."""
        operands = [self.value, *(_value(each, self.dtype) for each in others)]
        numbers = list(map(as_argument, amounts))
        return Term(apply(name, operands, dtype or self.dtype, [*dims], numbers))

    def reduce(self, name: str, dims: Sequence[int]) -> Term:
        """A reduction that keeps its axes, with a size of 1."""
        return self.wide().apply(name, dims=dims).unsqueeze(dims) if dims else self

    def unsqueeze(self, dims: Sequence[int]) -> Term:
        return self.apply("broadcast", dims=dims) if dims else self

    def squeeze(self, dims: Sequence[int]) -> Term:
        op = self.value.definition
        if op and op.name == "broadcast" and sorted(op.dims) == sorted(dims):
            return Term(op.inputs[0])
        return self.apply("squeeze", dims=dims) if dims else self

    def expand(self, shape: Sequence[int]) -> Term:
        own = self.unsqueeze(range(len(shape) - self.rank))
        return own if own.shape == tuple(shape) else own.apply("expand", amounts=shape)

    def reshape(self, shape: Sequence[int]) -> Term:
        return self if self.shape == tuple(shape) else self.apply("reshape", amounts=shape)

    def permute(self, dims: Sequence[int]) -> Term:
        op, own = self.value.definition, self
        if op and op.name == "permute":
            own, dims = Term(op.inputs[0]), [op.dims[dim] for dim in dims]
        return own if [*dims] == sorted(dims) else own.apply("permute", dims=dims)

    def transpose(self) -> Term:
        """Swaps the last two axes."""
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def narrow(self, dim: int, start: int, length: int) -> Term:
        if (start, length) == (0, self.shape[dim]):
            return self
        return Term(building.sliced(as_tensor(self.value), dim, start, start + length))

    def widen(self, dim: int, start: int, size: int, step: int = 1) -> Term:
        """An axis of `size` with zeros, and these elements from `start` on, `step` apart."""
        own = self if step == 1 else self.apply("dilate", 0, dims=[dim], amounts=[int(step)])
        if (start, size) == (0, own.shape[dim]):
            return own
        after = size - start - own.shape[dim]
        return Term(building.padded(as_tensor(own.value), dim, start, after, 0))

    def take(self, positions: Term, dim: int) -> Term:
        """The elements at some positions along an axis, all of which are in range."""
        return self.apply("lookup", positions, dims=[dim])

    def positions(self, dim: int, size: int | None = None) -> Term:
        """The positions along one axis, or as many as `size`, with a size of 1 on the others."""
        count = self.shape[dim] if size is None else size
        if count < 2**31:
            return Term(building.counting(count, dim, self.rank))
        shape = [dynamic(count) if axis == dim else 1 for axis in range(self.rank)]
        return Term(apply("iota", [], DataType.Int, (), shape))

    def full(self, number: Number, shape: Sequence[int] | None = None) -> Term:
        """A tensor of this dtype that is filled with a number, by default of this shape."""
        fill, sizes = _value(number, self.dtype.widened), self.shape if shape is None else shape
        made = apply("full", [fill], fill.dtype, (), list(map(as_argument, sizes)))
        return Term(made).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Masked:
    """A gradient that is 0 outside a mask, whatever its term is there.

    The mask is applied only after the elementwise ops that come next. So the branch that a `where`
    did not take adds nothing, even if its derivative is infinite.
    """

    term: Term
    mask: Term | None = None  # None if it is true everywhere
    one_along: int | None = None  # an axis along which the mask is true exactly once

    def applied(self) -> Term:
        return self.term if self.mask is None else self.mask.where(self.term, 0)


Operand: TypeAlias = Term | Number


def _value(operand: Operand, dtype: DataType) -> Value:
    return operand.value if isinstance(operand, Term) else building.operand_of(operand, dtype)


def _pointwise(name: str, *operands: Operand) -> Term:
    row = OPS[name]
    assert isinstance(row, Pointwise)
    conditions = [_value(operands[0], DataType.Bool)] if row.typing is Typing.SELECT else []
    operands = operands[len(conditions) :]
    dtypes = (each.dtype.widened for each in operands if isinstance(each, Term))
    dtype = max(dtypes, key=lambda each: (each.category, each.itemsize))
    values = [_value(e.to(dtype) if isinstance(e, Term) else e, dtype) for e in operands]
    if row.typing is Typing.PREDICATE:
        dtype = DataType.Bool
    elif name in ("abs", "imag", "complex"):
        dtype = dtype.complex if name == "complex" else dtype.real
    return Term(apply(name, conditions + values, dtype))
