"""ATen's indexed stores and embedding bags, as our scatters. Each takes ATen's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.frontend.ops.bags import Bags
from compiler.frontend.torch_backend.formulas import Operand
from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.operators import lookups
from compiler.frontend.traced.shapes import along, count, expanded, held, sizes, wide
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor
from compiler.ir.ops.reductions import REDUCTIONS
from compiler.nested import Nested

_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_COMBINES |= {"add": "add", "multiply": "mul"}
_MODES = ("sum", "mean", "max")  # by ATen's codes for a bag's mode


def _with_axes(*tensors: Nested) -> list[Nested]:
    """The operands of a scatter, of which ATen lets some have one axis and others none."""
    return [
        x[None] if isinstance(x, Traced) and x._is_tensor and not x.ndim else x for x in tensors
    ]


def scattered(
    x: Traced, dim: int, index: Traced, source: Operand, reduce: str | None = None
) -> Traced:
    x, index, source = _with_axes(x, index, source)
    return lookups._by_element("scatter", x, dim, index, source, reduce and _COMBINES[reduce])


def scatter_reduced(
    x: Traced, dim: int, index: Traced, source: Traced, reduce: str, include_self: bool = True
) -> Traced:
    x, index, source = _with_axes(x, index, source)
    if include_self and reduce != "mean":
        return scattered(x, dim, index, source, reduce)
    counts = scattered(ops.full(sizes(x), 0, DataType.Int32), dim, index, 1, "sum")
    if not include_self:
        identity = REDUCTIONS[_COMBINES[reduce]].identity(x.dtype)
        x = ops.where(counts > 0, ops.cast(identity, x.dtype), x).to(x.dtype)
    if reduce != "mean":
        return scattered(x, dim, index, source, reduce)
    total = scattered(wide(x), dim, index, wide(source), reduce)
    divisor = ops.maximum(counts + int(include_self), 1)
    return total / divisor if x.dtype.is_inexact else total // divisor


def index_reduced(
    x: Traced, dim: int, index: Traced, source: Traced, *how: Nested, **named: Nested
) -> Traced:
    x, index, source = _with_axes(x, index, source)
    return scatter_reduced(
        x, dim, expanded(along(index, dim, x.ndim), sizes(source)), source, *how, **named
    )


def index_filled(x: Traced, dim: int, index: Traced, value: Operand) -> Traced:
    x, index = _with_axes(x, index)
    marks = ops.scatter(ops.full([sizes(x)[dim]], False, DataType.Bool), index, True, 0)
    return ops.where(along(marks, dim, x.ndim), ops.cast(value, x.dtype), x)


def why_not_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Nested
) -> str | None:
    given = [each for each in indices if each]
    if any(each.dtype.itemsize == 1 for each in given) and (len(given) > 1 or values.size != 1):
        return "an index is a mask, and there are other indices or several values"
    return None if given and x.rank else "it has no index"


def embedding_gradient(
    grad: Traced, index: Traced, rows: int, padding: int, by_frequency: bool
) -> Traced:
    index = index.reshape([-1])
    terms = wide(grad).reshape([sizes(index)[0], sizes(grad)[-1]])
    total = lookups.index_add(ops.full([rows, sizes(grad)[-1]], 0, terms.dtype), 0, index, terms)
    if by_frequency:
        counts = scattered(ops.full([rows], 0, DataType.Int32), 0, index, 1, "sum")
        total = total / ops.maximum(counts, 1)[:, None]
    return total if padding < 0 else ops.where(ops.iota(rows)[:, None] == padding, 0, total)


def embedding_bag(
    table: Traced,
    index: Traced,
    offsets: Traced,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Traced | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Nested]:
    """The bags' results, each index's bag, the bags' sizes, and the row that won each maximum."""
    bags = Bags(held(index), held(offsets), has_last_offset, None if padding < 0 else padding)
    rows = held(wide(lookups._take(table, index, 0)))
    result = ops._result(
        bags.pooled(rows, _MODES[mode], None if weights is None else held(wide(weights)))
    )
    owners, winners = _owners(bags), None
    if _MODES[mode] == "max":
        is_peak = ops._result(rows) == lookups._take(result, owners, 0)
        places = ops.where(is_peak, ops.iota(length := count(index, None))[:, None], length)
        firsts = ops.minimum(ops._result(bags.folded("minimum", held(places))), length)
        winners = lookups._take(ops.pad(index, [0, 1], -1), firsts, 0)
    return [result, owners, ops._result(bags.sizes()), winners]


def bag_gradient(
    grad: Traced,
    index: Traced,
    offsets: Traced,
    owners: Traced,
    lengths: Traced,
    winners: Traced,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Traced | None,
    padding: int = -1,
) -> Traced:
    grad, lengths = wide(grad), lengths[: sizes(grad)[0]][:, None]
    if _MODES[mode] == "max":
        is_won = (winners >= 0) & (lengths > 0)
        zeros = ops.full([rows, sizes(grad)[1]], 0, grad.dtype)
        return lookups.scatter_add(
            zeros, 0, ops.where(is_won, winners, 0), ops.where(is_won, grad, 0)
        )
    shares = grad / ops.maximum(lengths, 1) if _MODES[mode] == "mean" else grad
    terms = lookups._take(shares, _saved_owners(owners, index, offsets, grad), 0)
    terms = terms if weights is None else terms * weights[:, None]
    return embedding_gradient(terms, index, rows, padding, by_frequency)


def bag_weight_gradient(
    grad: Traced,
    table: Traced,
    index: Traced,
    offsets: Traced,
    owners: Traced,
    mode: int,
    padding: int = -1,
) -> Traced:
    """The gradient of the weight that each index has in its bag."""
    shares = lookups._take(wide(grad), _saved_owners(owners, index, offsets, grad), 0)
    return ops.where(index == padding, 0, ops.sum(shares * lookups._take(table, index, 0), 1))


def _owners(bags: Bags) -> Traced:
    """The bag of each index, which is the number of bags after the first that start by then."""
    zeros = ops.full([bags.index.size + 1], 0, DataType.Int32)
    if bags.starts.size == 1:
        return zeros[:-1]
    return ops.cumsum(scattered(zeros, 0, ops._result(bags.starts)[1:], 1, "sum"), 0)[:-1]


def _saved_owners(saved: Traced, index: Traced, offsets: Traced, grad: Traced) -> Traced:
    """The same, from the forward pass. The CPU's quickest one saves none."""
    if sizes(saved) == sizes(index):
        return saved
    has_last_offset = sizes(offsets) != sizes(grad)[:1]
    return _owners(Bags(held(index), held(offsets), has_last_offset))
