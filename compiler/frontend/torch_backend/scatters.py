"""ATen's indexed stores, embedding bags and histograms, as our scatters. Each takes ATen's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.frontend.torch_backend.formulas import (
    Operand,
    along,
    count,
    expanded,
    lookups,
    sizes,
    wide,
)
from compiler.frontend.traced import Traced, ops
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Tensor
from compiler.ir.operations import apply
from compiler.ir.ops.reductions import REDUCTIONS
from compiler.nested import Nested

_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_COMBINES |= {"add": "add", "multiply": "mul"}
_SUM, _MEAN, _MAX = range(3)  # ATen's codes for a bag's mode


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


def put(
    x: Traced, indices: Sequence[Traced | None], values: Traced, accumulate: bool = False
) -> Traced:
    """`x[i, :, j] = values`. The index's axes are flattened, and lie along the first indexed one."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    (first, *others), values = given, values.to(x.dtype)
    if (mask := given[first]).dtype.itemsize == 1:
        mask = mask.to(DataType.Bool).reshape([*sizes(mask), *[1] * (x.ndim - first - mask.ndim)])
        value = values.reshape([]) if values.ndim else values
        return ops.where(mask, x + value if accumulate else value, x)
    shape = _broadcast_shape(list(given.values()))
    kept = [size for dim, size in enumerate(sizes(x)) if dim not in given]
    place = first if max(given) - first < len(given) else 0  # of the index's axes in the values
    if values.ndim > (rank := len(kept) + len(shape)):
        values = values.reshape(sizes(values)[values.ndim - rank :])
    values = expanded(values, [*kept[:place], *shape, *kept[place:]])
    values = values.reshape([*kept[:place], math.prod(shape), *kept[place:]])
    order = [axis for axis in range(values.ndim) if axis != place]
    values = values.permute([*order[:first], place, *order[first:]])
    values = ops.broadcast(values, [dim in others for dim in range(x.ndim)])
    flat = (expanded(index, shape).reshape([math.prod(shape)]) for index in given.values())
    positions = [along(each, first, x.ndim) for each in flat]
    return ops._indexed_store(
        "index_put", x, [*given], positions, values, "add" if accumulate else None
    )


def _broadcast_shape(tensors: Sequence[Traced]) -> list[int]:
    total = tensors[0]
    for each in tensors[1:]:
        total = total + each
    return sizes(total)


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


def histogram(x: Traced, bins: int = 100, min: Number = 0, max: Number = 0) -> Traced:
    """`histc`. Where it takes its range from data that has none, it reports an index out of range."""
    x = wide(x).reshape([-1]) if x.dtype.is_floating else x.to(DataType.Int).reshape([-1])
    low, high, skipped = ops.cast(min, x.dtype), ops.cast(max, x.dtype), 0
    if min == max:
        low, high = ops.min(x), ops.max(x)
        low, high = low - (is_flat := (low == high).to(x.dtype)), high + is_flat
        skipped = ops.where(ops.isfinite(high - low), 0, -1)
    is_counted, scaled = (x >= low) & (x <= high) & (skipped == 0), (x - low) * bins
    places = scaled / (high - low) if x.dtype.is_floating else scaled // (high - low)
    places = ops.where(is_counted, ops.minimum(places.to(DataType.Int32), bins - 1), skipped)
    zeros = ops.full([bins], 0, DataType.Int32)
    return lookups.scatter_add(zeros, 0, places, is_counted.to(DataType.Int32))


class Bags:
    """The bags of an `embedding_bag`, each of which is a range of its indices."""

    def __init__(self, index: Traced, offsets: Traced, bags: int, padding: int) -> None:
        self.index, self.length = index, count(index, None)
        bounds = ops.pad(offsets.to(DataType.Int), [0, bags + 1 - sizes(offsets)[0]], self.length)
        checked = lookups._take(ops.iota(self.length + 1, dtype=DataType.Int32), bounds, 0)
        self.starts, self.ends = checked[:-1], checked[1:]
        self.is_kept = None if padding < 0 else index != padding

    def folded(self, name: str, terms: Traced) -> Traced:
        """The fold of each bag's terms, but for those of the padding index."""
        if self.is_kept is not None:
            kind = next(each for each in REDUCTIONS.values() if each.name == name)
            terms = ops.where(along(self.is_kept, 0, terms.ndim), terms, kind.identity(terms.dtype))
        operands = [each._operand.value for each in (terms, self.starts, self.ends)]
        return ops._result(apply(f"ragged_{name}", operands, terms.dtype, [0]))

    def sizes(self) -> Traced:
        if self.is_kept is None:
            return ops.maximum(self.ends - self.starts, 0)
        return self.folded("sum", ops.full([self.length], 1, DataType.Int32))

    def owners(self) -> Traced:
        """The bag of each index, which is the number of later bags that have started by then."""
        zeros = ops.full([self.length + 1], 0, DataType.Int32)
        if sizes(self.starts)[0] == 1:
            return zeros[:-1]
        return ops.cumsum(scattered(zeros, 0, self.starts[1:], 1, "sum"), 0)[:-1]


def embedding_bag(
    table: Traced,
    index: Traced,
    offsets: Traced,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Traced | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Nested]:
    """The bags' results, each index's bag, the bags' sizes, and the row that won each maximum."""
    bags = Bags(index, offsets, sizes(offsets)[0] - has_last_offset, padding)
    rows, lengths, owners = wide(lookups._take(table, index, 0)), bags.sizes(), bags.owners()
    winners = None
    if mode == _MAX:
        peaks = bags.folded("max", rows)
        own = lookups._take(peaks, owners, 0)
        places = ops.where(rows == own, ops.iota(bags.length)[:, None], bags.length)
        winners = lookups._take(
            ops.pad(index, [0, 1], -1), ops.minimum(bags.folded("min", places), bags.length), 0
        )
        result = ops.where(lengths[:, None] > 0, peaks, 0)
    else:
        result = bags.folded("sum", rows if weights is None else rows * weights[:, None])
        result = result / ops.maximum(lengths, 1)[:, None] if mode == _MEAN else result
    return [result, owners, lengths, winners]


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
    if mode == _MAX:
        is_won = (winners >= 0) & (lengths > 0)
        zeros = ops.full([rows, sizes(grad)[1]], 0, grad.dtype)
        return lookups.scatter_add(
            zeros, 0, ops.where(is_won, winners, 0), ops.where(is_won, grad, 0)
        )
    shares = grad / ops.maximum(lengths, 1) if mode == _MEAN else grad
    terms = lookups._take(shares, _owners(owners, index, offsets, grad), 0)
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
    shares = lookups._take(wide(grad), _owners(owners, index, offsets, grad), 0)
    return ops.where(index == padding, 0, ops.sum(shares * lookups._take(table, index, 0), 1))


def _owners(saved: Traced, index: Traced, offsets: Traced, grad: Traced) -> Traced:
    """The bag of each index. The CPU's quickest forward pass saves none."""
    is_saved = sizes(saved) == sizes(index)
    return saved if is_saved else Bags(index, offsets, sizes(grad)[0], -1).owners()
