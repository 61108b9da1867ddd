"""Spells attention out for both frontends. passes/attention/ then makes one op of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import DTypeError, ProgramError, ShapeError
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.movement import MovementOps
from compiler.ir.building import moved, pointwise, reduced_keeping, sliced, softmax_shift
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor, Value
from compiler.ir.operations import (
    apply_to_tensors,
    cast,
    cast_tensor,
    compute,
    constant,
    size_of,
    size_scalar,
)
from compiler.ir.ops.custom_gradients import mark_gradient
from compiler.ir.shapes import differ, format_shape
from compiler.ir.sizes import divides, is_size

_GOLDEN = -0x61C88647  # 2^32 over the golden ratio, as an int32


@dataclass(frozen=True)
class Softmax:
    """A softmax along one axis, in which a wholly masked row gives zeros if it `is_safe`."""

    shares: Tensor
    peak: Tensor  # these keep the axis
    total: Tensor  # of exp(score - peak)

    @staticmethod
    def of(scores: Tensor, dim: int, is_safe: bool) -> Softmax:
        peak = reduced_keeping("max", scores, dim)
        peak = softmax_shift(peak) if is_safe else peak
        terms = pointwise("exp", pointwise("sub", scores, peak))
        total = reduced_keeping("sum", terms, dim)
        divisor = pointwise("where", pointwise("eq", total, 0.0), 1.0, total) if is_safe else total
        shares = pointwise("mul", terms, pointwise("reciprocal", divisor))
        mark_gradient(shares, "softmax", [scores, peak, divisor], [dim])
        return Softmax(shares, peak, total)


def probabilities(scores: Tensor, peak: Tensor, log2_total: Value) -> Tensor:
    return apply_to_tensors(
        "probability", [pointwise("sub", scores, peak), log2_total], scores.dtype
    )


def dropout_keys(
    shape: Sequence[Amount], stream: Sequence[Value] = (), is_cut: bool = True
) -> tuple[Tensor, Tensor]:
    """Odd random numbers for the rows of some matrices, and for their columns."""
    *batch, rows, columns = shape
    both = _sum_of(rows, columns)
    draws = apply_to_tensors("philox", stream, DataType.Float, (), [*batch, both])
    keys = pointwise("mul", cast_tensor(pointwise("mul", draws, 2.0**24), DataType.Int32), _GOLDEN)
    keys = pointwise("bitwise_xor", keys, pointwise("logical_right_shift", keys, 15))
    keys, last = pointwise("bitwise_or", keys, 1), len(batch)
    keys = pointwise("segment_set", keys) if is_cut else keys
    of_rows, of_columns = sliced(keys, last, 0, rows), sliced(keys, last, rows, both)
    return moved("broadcast", of_rows, [last + 1]), moved("broadcast", of_columns, [last])


def is_kept(row_keys: Tensor, column_keys: Tensor, p: Value) -> Tensor:
    """Which probabilities a dropout keeps, by the upper bits of the product of their two keys.

    Within any row or any column the draws are independent, and each takes two instructions in
    either orientation of a kernel, where Philox would take 12 to 35.
    """
    edge = compute(
        "minimum",
        compute("mul", cast(p, DataType.Double), constant(2.0**32)),
        constant(2.0**32 - 1),
    )
    edge = cast(compute("sub", edge, constant(2.0**31)), DataType.Int32)
    return pointwise("gt", pointwise("mul", row_keys, column_keys), edge)


def _sum_of(a: Amount, b: Amount) -> Amount:
    if is_size(a) and is_size(b):
        return a + b
    return _amount(
        compute("add", *(n if isinstance(n, Scalar) else size_scalar(n) for n in (a, b)))
    )


def _amount(size: Value) -> Scalar:
    assert isinstance(size, Scalar)
    return size


def _sizes(tensor: Tensor) -> list[Amount]:
    return [
        size_of(tensor, n) if axis.size is None else axis.size for n, axis in enumerate(tensor.axes)
    ]


@dataclass(frozen=True)
class _Call:
    """One attention's operands, with the keys and values repeated for all the queries' heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    dropout_p: Scalar | None
    is_causal: Scalar
    scale: Scalar

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return apply_to_tensors(name, [cast(a, b.dtype), b], b.dtype)

    def scores(self, masks: Sequence[Tensor] = ()) -> Tensor:
        wide = self.query.dtype.widened
        products = apply_to_tensors("matmul_transpose_b", [self.query, self.key], wide)
        scores = pointwise("mul", products, self.scale)
        for mask in masks:
            if mask.dtype is DataType.Bool:
                scores = pointwise("where", mask, scores, -math.inf)
            else:
                scores = pointwise("add", scores, cast_tensor(mask, wide))
        if self.is_causal.constant is False:
            return scores
        rows, columns = (
            apply_to_tensors("iota", [], DataType.Int, (), [_sizes(t)[-2]])
            for t in (self.query, self.key)
        )
        is_seen = pointwise("ge", moved("broadcast", rows, [1]), columns)
        if self.is_causal.constant is None:
            is_seen = pointwise("logical_or", is_seen, compute("logical_not", self.is_causal))
        return pointwise("where", is_seen, scores, -math.inf)

    def dropped(self, weights: Sequence[Tensor], stream: Sequence[Value]) -> list[Tensor]:
        if (p := self.dropout_p) is None:
            return [*weights]
        kept = is_kept(*dropout_keys(_sizes(weights[0]), stream), p)
        share = compute(
            "maximum", compute("sub", constant(1.0), cast(p, DataType.Double)), constant(2.0**-32)
        )
        return [
            pointwise("where", kept, pointwise("truediv", each, share), 0.0) for each in weights
        ]


class AttentionOps(MovementOps[Handle]):
    def attention(
        self,
        q: Handle,
        k: Handle,
        v: Handle,
        mask: Handle | None = None,
        dropout_p: Handle | Number = 0.0,
        is_causal: Handle | bool = False,
        scale: Handle | Number | None = None,
    ) -> Handle:
        """PyTorch's `scaled_dot_product_attention`. The keys and values may have fewer heads."""
        call = self._call("attention", q, k, v, dropout_p, is_causal, scale)
        return self._result(_forward(call, self._masks("attention", mask), ())[0])

    def sdpfa_fwd(
        self,
        query: Handle,
        key: Handle,
        value: Handle,
        bias: Handle | None = None,
        mask: Handle | None = None,
        dropout_p: Handle | Number | None = None,
        is_causal: Handle | bool | None = None,
        scale: Handle | Number | None = None,
    ) -> tuple[Handle, Handle, Handle, Handle]:
        """Attention, with each row's logsumexp, and the seed and the offset of its dropout."""
        call = self._call("sdpfa_fwd", query, key, value, dropout_p, is_causal, scale)
        stream = [
            _random_integer()
            if call.dropout_p
            else apply_to_tensors("full", [constant(0)], DataType.Int)
            for _ in range(2)
        ]
        output, softmax = _forward(call, self._masks("sdpfa_fwd", bias, mask), stream)
        logsumexp = pointwise("add", softmax.peak, pointwise("log", softmax.total))
        logsumexp = moved("squeeze", logsumexp, [logsumexp.rank - 1])
        a, b, c, d = map(self._result, (output, logsumexp, *stream))
        return a, b, c, d

    def sdpfa_bwd(
        self,
        grad_output: Handle,
        query: Handle,
        key: Handle,
        value: Handle,
        output: Handle,
        logsumexp: Handle,
        dropout_p: Handle | Number | None,
        is_causal: Handle | bool | None,
        philox_seed: Handle,
        philox_offset: Handle,
        scale: Handle | Number | None,
    ) -> tuple[Handle, Handle, Handle]:
        """The three operands' gradients, for an `sdpfa_fwd` with no bias or mask."""
        call = self._call("sdpfa_bwd", query, key, value, dropout_p, is_causal, scale)
        grad, result, shift = (
            self._stored("sdpfa_bwd", each) for each in (grad_output, output, logsumexp)
        )
        stream = [
            cast(self._operand(each).value, DataType.Int)
            for each in (philox_seed, philox_offset)
            if call.dropout_p
        ]
        scores, grad = call.scores(), cast_tensor(grad, call.query.dtype)
        wide, last = scores.dtype, scores.rank - 1
        shares = probabilities(
            scores, moved("broadcast", cast_tensor(shift, wide), [last]), Scalar(wide, 0.0)
        )
        of_weights = apply_to_tensors("matmul_transpose_b", [grad, call.value], wide)
        weights, of_shares = call.dropped([shares, of_weights], stream)
        mean = reduced_keeping(
            "sum", pointwise("mul", cast_tensor(grad, wide), cast_tensor(result, wide)), last
        )
        change = pointwise(
            "mul", pointwise("mul", shares, pointwise("sub", of_shares, mean)), call.scale
        )
        of_key, of_value = (
            _summed_over_groups(
                call.product("matmul_transpose_a", *pair), self._tensor("sdpfa_bwd", like)
            )
            for pair, like in (((change, call.query), key), ((weights, grad), value))
        )
        a, b, c = map(self._result, (call.product("matmul", change, call.key), of_key, of_value))
        return a, b, c

    def _call(
        self,
        name: str,
        q: Handle,
        k: Handle,
        v: Handle,
        dropout_p: object,
        is_causal: object,
        scale: object,
    ) -> _Call:
        query, key, value = (self._stored(name, self._factor(each)) for each in (q, k, v))
        _check(name, query, key, value)
        p = self._scalar("dropout_p", 0.0 if dropout_p is None else dropout_p)
        if p.constant is not None and not 0 <= p.constant.real <= 1:
            raise ProgramError(f"{name}'s dropout_p must be from 0 to 1, not {p.constant}")
        causal = cast(
            self._scalar("is_causal", False if is_causal is None else is_causal), DataType.Bool
        )
        width = query.axes[-1].size
        if scale is None and isinstance(width, int):
            scale = max(int(width), 1) ** -0.5
        factor = (
            compute("rsqrt", cast(size_of(query, query.rank - 1), DataType.Double))
            if scale is None
            else self._scalar("scale", scale)
        )
        key, value, dropout = _repeated(key, query), _repeated(value, query), p.constant != 0
        return _Call(query, key, value, p if dropout else None, _amount(causal), _amount(factor))

    def _masks(self, name: str, *masks: Handle | None) -> list[Tensor]:
        found = [self._tensor(name, each) for each in masks if each is not None]
        for dtype in (each.dtype for each in found):
            if not dtype.is_floating and dtype is not DataType.Bool:
                raise DTypeError(f"{name}'s mask must be bool or floating, not {dtype.value}")
        return found


def _forward(
    call: _Call, masks: Sequence[Tensor], stream: Sequence[Value]
) -> tuple[Tensor, Softmax]:
    scores = call.scores(masks)
    softmax = Softmax.of(scores, scores.rank - 1, is_safe=True)
    (weights,) = call.dropped([softmax.shares], stream)
    return call.product("matmul", weights, call.value), softmax


def _check(name: str, query: Tensor, key: Tensor, value: Tensor) -> None:
    shapes = ", ".join(format_shape(each.axes) for each in (query, key, value))
    if (
        not query.dtype.is_floating
        or not query.dtype is key.dtype is value.dtype
        or query.dtype.is_float8
    ):
        dtypes = ", ".join(each.dtype.value for each in (query, key, value))
        raise DTypeError(f"{name} needs one float dtype of 16 bits or more, but got {dtypes}")
    if min(query.rank, key.rank, value.rank) < 2:
        raise ShapeError(f"{name} needs operands of size (..., length, width), not {shapes}")
    if differ(query.axes[-1], key.axes[-1]) or differ(key.axes[-2], value.axes[-2]):
        raise ShapeError(
            f"{name} needs keys as wide as its queries, and a value for each key, but got {shapes}"
        )
    for own in (each.axes[-3].size for each in (key, value) if min(each.rank, query.rank) > 2):
        heads = query.axes[-3].size
        if own and heads and heads != 1 and not divides(own, heads):
            raise ShapeError(
                f"{name}'s {heads} heads of queries are no multiple of its {own} of keys"
            )


def _is_grouped(shared: Tensor, query: Tensor) -> bool:
    """Whether the keys or values may have fewer heads than the queries."""
    if min(shared.rank, query.rank) < 3:
        return False
    own, heads = shared.axes[-3], query.axes[-3]
    return heads.size != 1 and (None in (own.size, heads.size) or differ(own, heads))


def _group_size(shared: Tensor, query: Tensor) -> Scalar:
    return _amount(compute("div", *(size_of(each, each.rank - 3) for each in (query, shared))))


def _repeated(shared: Tensor, query: Tensor) -> Tensor:
    if not _is_grouped(shared, query):
        return shared
    *batch, length, width = _sizes(shared)
    spread = moved("broadcast", shared, [shared.rank - 2])
    spread = moved("expand", spread, (), [*batch, _group_size(shared, query), length, width])
    return moved("reshape", spread, (), [*batch[:-1], _sizes(query)[-3], length, width])


def _summed_over_groups(gradient: Tensor, shared: Tensor) -> Tensor:
    if not _is_grouped(shared, gradient):
        return gradient
    *batch, length, width = _sizes(shared)
    grouped = moved("reshape", gradient, (), [*batch, _group_size(shared, gradient), length, width])
    total = moved("sum", cast_tensor(grouped, gradient.dtype.widened), [len(batch)])
    return cast_tensor(total, gradient.dtype)


def _random_integer() -> Tensor:
    draw = apply_to_tensors("philox", [], DataType.Float)
    return cast_tensor(pointwise("mul", draw, 2.0**24), DataType.Int)
