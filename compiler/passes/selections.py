"""Turns each sort that can run on the chip into selections, and readies the rest for the library.

The best k of a long row lie in the k chunks whose own best are best. So such a row is read once,
for the best of each chunk, and only those and the k chunks that win are sorted. Of 128,256 logits,
the top 50 take two selections of about 3,000.

A long vector of positions, such as the experts that tokens have chosen, has few digits. It gets the
radix sort that scatters use.
"""

from __future__ import annotations

import math

from compiler.ir.building import (
    counting,
    looked_up,
    moved,
    padded,
    pointwise,
    reshaped,
    stretchable,
)
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.reductions import highest, lowest
from compiler.ir.ops.sorts import MOST_RANKED_BYTES, entry_bytes
from compiler.ir.sizes import as_argument, capacity, ceil_div, ceil_power, typical
from compiler.passes.scatters.entries import Entries
from compiler.passes.scatters.runs import Runs

_SHORTEST_CHUNK = 8
_LEAST_GAIN = 3  # how many times fewer entries the chunks must leave to sort
_FEW, _SHORT, _SMALL = 8, 2048, 2**20  # a short row is ranked whole if k is few or the tensor small


def lower_argsort(op: Operation) -> Tensor:
    """What replaces an `argsort`."""
    (keys,), (dim,), result = op.tensor_inputs, op.dims, as_tensor(op.output)
    is_descending, length = op.numbers[0] > 0, keys.shape[dim]
    if result.size == 0 or length == 1:
        zero = cast_tensor(counting(1, 0, keys.rank), result.dtype)
        return apply_to_tensors("set", [moved("expand", zero, (), result.shape)], result.dtype)
    is_long = typical(length) > _SHORT and not is_descending and result.shape == (length,)
    if is_long and (bound := _bound_of_positions(keys)) is not None:
        entries = Entries(keys, cast_tensor(keys, DataType.Int32), dim, bound)
        return cast_tensor(Runs.of(entries, is_sparse=False).order, result.dtype)
    if best := _best(stretchable(keys), dim, result.shape[dim], is_descending):
        return cast_tensor(best, result.dtype)
    return apply_to_tensors(op.name, [_canonical(keys)], result.dtype, op.dims, op.amounts)


def _bound_of_positions(keys: Tensor) -> int | None:
    """What some keys are less than, if they are the positions that a selection has found."""
    while (op := keys.definition) and keys.dtype in (DataType.Int, DataType.Int32):
        if op.name == "select_top":
            return op.numbers[2]
        if not (op.may_view or op.name in ("cast", "set", "contiguous", "stride_order")):
            break
        keys = op.tensor_inputs[0]
    return None


def _best(keys: Tensor, dim: int, count: int, is_descending: bool) -> Tensor | None:
    """The positions of the best `count` keys, or None if they cannot be found on the chip."""
    length = keys.shape[dim]
    most = MOST_RANKED_BYTES // entry_bytes(keys.dtype, length)

    def select(keys: Tensor, labels: Tensor, bound: int) -> Tensor:
        amounts = [int(is_descending), as_argument(count), as_argument(bound)]
        return apply_to_tensors("select_top", [keys, labels], DataType.Int32, [dim], amounts)

    if not (chunk := _chunk_length(keys, dim, count, most)):
        fits = capacity(length) <= most and length <= most
        return select(keys, counting(length, dim, keys.rank), length) if fits else None

    chunks, before, after = ceil_div(length, chunk), keys.shape[:dim], keys.shape[dim + 1 :]
    if surplus := chunks * chunk - length:
        last = math.nan if keys.dtype.is_floating else highest(keys.dtype)
        keys = padded(keys, dim, 0, surplus, lowest(keys.dtype) if is_descending else last)
    keys = reshaped(keys, [*before, chunks, chunk, *after])
    winners = _best(_best_of_each(keys, dim + 1, is_descending), dim, count, is_descending)
    if winners is None:
        return None
    winners = moved("broadcast", winners, [dim + 1])
    labels = pointwise("add", pointwise("mul", winners, chunk), counting(chunk, dim + 1, keys.rank))
    shape = [*before, count * chunk, *after]
    candidates = looked_up(keys, winners, dim)
    return select(reshaped(candidates, shape), reshaped(labels, shape), chunks * chunk)


def _chunk_length(keys: Tensor, dim: int, count: int, most: int) -> int:
    """The length of a row's chunks, or 0 if it is to be ranked whole."""
    length, wanted = typical(keys.shape[dim]), capacity(count)
    if length <= _SHORT and (wanted <= _FEW or typical(keys.size) <= _SMALL):
        return 0
    chunk = _gainful_chunk(length, wanted, most)
    return chunk if chunk and count * chunk <= min(most, keys.shape[dim]) else 0


def _gainful_chunk(length: int, count: int, most: int) -> int:
    """The length of chunk that leaves the least to sort, or 0 if that saves too little."""
    chunk = min(max(ceil_power(math.isqrt(length // count)), 16), most // ceil_power(count))
    if chunk < _SHORTEST_CHUNK:
        return 0
    return (
        chunk if length > most or _LEAST_GAIN * (length // chunk + count * chunk) <= length else 0
    )


def is_on_chip(dtype: DataType, length: int, count: int) -> bool:
    """Whether kernels find the best `count` of a row, or else the array library would sort it."""
    most = MOST_RANKED_BYTES // entry_bytes(dtype, length)
    return length <= most or bool(_gainful_chunk(length, max(count, 1), most))


def _best_of_each(chunks: Tensor, dim: int, is_descending: bool) -> Tensor:
    """The best key of each chunk. A maximum is NaN if any key is, and a minimum only if all are."""
    if is_descending or not chunks.dtype.is_floating:
        return moved("max" if is_descending else "min", chunks, [dim])
    wide = cast_tensor(chunks, chunks.dtype.widened)
    is_nan = pointwise("isnan", wide)
    least = moved("min", pointwise("where", is_nan, math.inf, wide), [dim])
    return cast_tensor(
        pointwise("where", moved("min", is_nan, [dim]), math.nan, least), chunks.dtype
    )


def _canonical(keys: Tensor) -> Tensor:
    """Keys with one NaN and one zero, since a library's radix sort may see their sign bits."""
    if not keys.dtype.is_floating:
        return keys
    wide = pointwise("add", cast_tensor(keys, keys.dtype.widened), 0.0)
    return cast_tensor(pointwise("where", pointwise("isnan", wide), math.nan, wide), keys.dtype)
