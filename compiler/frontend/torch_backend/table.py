"""The ATen ops that we generate, a row for each, and why any other call stays PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from compiler.frontend.torch_backend import complex_numbers as c
from compiler.frontend.torch_backend import formulas as f
from compiler.frontend.torch_backend import (
    fused,
    own_ops,  # noqa: F401 (it registers them)
)
from compiler.frontend.torch_backend import matmuls as m
from compiler.frontend.torch_backend import normalizations as norms
from compiler.frontend.torch_backend import scatters as s
from compiler.frontend.torch_backend import windows as w
from compiler.frontend.torch_backend.attention import ops as attention
from compiler.frontend.torch_backend.loss import chunk
from compiler.frontend.traced.indexing import indexed, put
from compiler.frontend.traced.operators import lookups, ops
from compiler.frontend.traced.shapes import expanded, reshaped, sizes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, Value
from compiler.ir.model import (
    Foreign,
    base,
    elements,
    is_number,
    is_primitive,
    owner,
    strides_in_eager,
)
from compiler.ir.ops.imported import Family
from compiler.ir.sizes import is_size, typical
from compiler.ir.strides import Strides, dense_strides, is_dense, same_strides
from compiler.nested import Nested, leaves
from compiler.passes.selections import is_on_chip

NOT_KNOWN = "a size or a number is not known until it runs, or a tensor is not a plain one"
_WRITTEN_IN_PLACE = """
    index_add.default index_copy.default index_put.default scatter.src scatter.value
    scatter_add.default scatter_reduce.two
"""


@dataclass(frozen=True)
class Row:
    """How some ATen ops are lowered to ours."""

    names: str  # of overloads, or of ops, which then stand for all their functional overloads
    lower: Callable[..., Nested]  # takes ATen's arguments
    takes_result: bool = False  # then it gets the `Tensor` of its result first, and no keywords
    # From ATen's arguments, why PyTorch must run it.
    refuses: Callable[..., str | None] | None = None
    avoids: Callable[..., str | None] | None = None  # and why PyTorch should, though we could
    fills: bool = False  # whether it fills with a number, which may be known only as it runs
    # If set, only so many operands are surely given. Later ones, and any results, may be absent.
    needs: int | None = None
    primitive: str | None = None  # these two are as in `Composite`
    has_two_steps: bool = False


def _same(names: str) -> Iterator[Row]:
    """Rows for ATen ops that are one of our ops, by the same name or as `theirs:ours`."""
    for name in names.split():
        theirs, _, ours = name.partition(":")
        yield Row(theirs, getattr(ops, ours or theirs.partition(".")[0]))


def _made(names: str, lower: Callable[..., Nested], primitive: str | None = None) -> Row:
    return Row(names, lower, takes_result=True, primitive=primitive)


def _filled(names: str, value: Callable[..., Nested]) -> Row:
    return Row(
        names, lambda like, *args: f.filled(like, value(*args)), takes_result=True, fills=True
    )


def _masked(x: Tensor, indices: list[Tensor | None]) -> str | None:
    is_mask = (each and each.dtype.itemsize < 4 for each in indices)
    return "an index is a mask" if any(is_mask) else None


def _no_axes(x: Tensor, *_: Nested, **__: Nested) -> str | None:
    return None if x.shape else "its operand has no axes"


def _no_reshape(
    x: Tensor, shape: Strides, strides: Strides, offset: int | None = None
) -> str | None:
    """Why some strides do more than reshape a tensor. Those of a global average pool do not."""
    if not all(map(is_size, (*shape, *strides))):
        return NOT_KNOWN
    layouts = (shape, strides), (x.shape, strides_in_eager(x))
    are_rows = all(same_strides(sizes, own, dense_strides(sizes)) for sizes, own in layouts)
    starts_alike = offset is None or (offset == 0 == x.layout.offset and owner(x).definition)
    return None if are_rows and starts_alike and math.prod(shape) == x.size else "it is no reshape"


def _on_integers(x: Tensor, *_: Nested) -> str | None:
    return None if x.dtype.is_floating else "it multiplies integers"


def _unlike_linear(
    bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> str | None:
    is_linear = (beta, alpha, bias.shape) == (1, 1, b.shape[1:])
    return _on_integers(a) if is_linear else "it scales, or adds more than a row"


def _negative_correction(*_: Nested, correction: float | None = None, **__: object) -> str | None:
    return "its correction is negative" if correction is not None and correction < 0 else None


def _long_sort(x: Tensor, dim: int = -1, descending: bool = False, **_: Nested) -> str | None:
    maker = base(x).definition
    are_positions = maker and is_primitive(maker, "argsort") and base(x) is maker.outputs[1]
    if are_positions and x.rank == 1 and not descending:  # such as the experts that tokens chose
        return None
    return _long_selection(x, x.shape[dim] if x.shape else 1, dim)


def _long_selection(x: Tensor, k: int, dim: int = -1, *_: Nested, **__: Nested) -> str | None:
    is_short = not x.shape or is_on_chip(x.dtype, typical(x.shape[dim]), typical(k))
    return None if is_short else "it is a long sort"


def _ranks(name: str) -> str:
    """An op's names for one, two and three axes, with the number in place of `#`."""
    return " ".join(name.replace("#", str(rank)) for rank in (1, 2, 3))


def _linear(form: str) -> str:
    return " ".join(
        form.format(f"upsample_{each}") for each in ("linear1d", "bilinear2d", "trilinear3d")
    )


def _scatters() -> Iterator[Row]:
    yield Row("scatter.src scatter.value scatter.reduce scatter.value_reduce", s.scattered)
    yield Row("scatter_add.default", functools.partial(s.scattered, reduce="sum"))
    yield Row("scatter_reduce.two", s.scatter_reduced)
    yield Row("index_reduce.default", s.index_reduced)
    yield Row("index_add.default", lookups.index_add)
    yield Row("index_copy.default", lookups.index_copy)
    yield Row("index_fill.int_Scalar index_fill.int_Tensor", s.index_filled)
    yield Row("index_put.default _unsafe_index_put.default", put, refuses=s.why_not_put)
    yield Row("embedding_dense_backward", s.embedding_gradient)
    yield Row("histc.default", lookups.histc)
    yield Row(
        "_embedding_bag.default _embedding_bag_forward_only.default", s.embedding_bag, needs=3
    )
    yield Row("_embedding_bag_backward.default", s.bag_gradient, needs=3)
    yield Row("_embedding_bag_per_sample_weights_backward.default", s.bag_weight_gradient, needs=4)


def _windows() -> Iterator[Row]:
    yield Row("fusetune.winning_taps.default", w.winning_taps)
    yield Row("fusetune.gradient_by_taps.default", w.gradient_by_taps)
    for rank in (2, 3):
        peaks = getattr(ops, f"max_pool{rank}d")
        yield Row(f"max_pool{rank}d_with_indices", functools.partial(peaks, return_indices=True))
        yield Row(f"avg_pool{rank}d", getattr(ops, f"avg_pool{rank}d"), refuses=w.why_not_floats)
        yield Row(f"_adaptive_avg_pool{rank}d", getattr(ops, f"adaptive_avg_pool{rank}d"))
        peaks = getattr(ops, f"adaptive_max_pool{rank}d")
        yield Row(f"adaptive_max_pool{rank}d", functools.partial(peaks, return_indices=True))
        yield Row(f"max_pool{rank}d_with_indices_backward", w.max_pool_gradient(rank))
        yield Row(f"avg_pool{rank}d_backward", w.average_pool_gradient(rank))
        adaptive = f"_adaptive_avg_pool{rank}d_backward adaptive_max_pool{rank}d_backward"
        yield Row(adaptive, w.adaptive_gradient(rank))
    for names, mode in (
        (_ranks("upsample_nearest#d_backward"), "nearest"),
        (_ranks("_upsample_nearest_exact#d_backward"), "nearest-exact"),
        (_linear("{}_backward"), "linear"),
        ("upsample_bicubic2d_backward", "cubic"),
    ):
        yield Row(names, w.upsampling_gradient(mode), refuses=w.why_unevenly_scaled)
    yield Row(_ranks("reflection_pad#d_backward"), w.padding_gradient(True), refuses=w.why_cropped)
    yield Row(
        _ranks("replication_pad#d_backward"), w.padding_gradient(False), refuses=w.why_cropped
    )
    yield Row(
        "convolution.default",
        w.convolved,
        refuses=lambda *a: w.why_not_depthwise(a[0], a[1], a[6], a[8]),
    )
    yield Row(
        "convolution_backward.default",
        w.convolution_gradients,
        refuses=lambda *a: w.why_not_depthwise(a[1], a[2], a[7], a[9]),
        needs=3,
    )


_ROWS: dict[Family, list[Row]] = {
    Family.VIEW: [
        _made(
            "alias detach view.default _unsafe_view squeeze unsqueeze",
            lambda like, x, *_: reshaped(x, like.shape),
        ),
        Row("as_strided.default", lambda x, shape, *_: reshaped(x, shape), refuses=_no_reshape),
        _made("expand", lambda like, x, *_: expanded(x, like.shape)),
        Row("permute", lambda x, dims: x.permute(dims) if x.ndim else x, primitive="permute"),
        Row("t.default transpose.int", f.transposed, primitive="permute"),
        Row("slice.Tensor", f.sliced),
        Row("select.int", lambda x, dim, index: ops.select(x, index, dim)),
        Row("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", f.pieces),
        Row("unbind.int", lambda x, dim=0: [ops.select(x, n, dim) for n in range(sizes(x)[dim])]),
    ],
    Family.SOURCE: [
        _filled("zeros.default zeros_like new_zeros", lambda *_: 0),
        _filled("empty.memory_format empty_like new_empty empty_permuted", lambda *_: 0),
        _filled("empty_strided.default new_empty_strided.default", lambda *_: 0),
        _filled("ones.default ones_like new_ones", lambda *_: 1),
        _filled("full.default full_like new_full scalar_tensor fill.Scalar", lambda *a: a[-1]),
        _made("arange", f.arange),
    ],
    Family.POINTWISE: [
        *_same("abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1"),
        *_same("floor frac lgamma log log10 log1p log2 neg reciprocal relu round.default"),
        *_same("sigmoid sign sgn:sign silu sin sinh sqrt tan tanh trunc gelu"),
        *_same("isinf isnan isneginf isposinf signbit eq ne lt le gt ge"),
        *_same("logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or bitwise_xor"),
        *_same("bitwise_left_shift __lshift__:bitwise_left_shift"),
        *_same("bitwise_right_shift __rshift__:bitwise_right_shift"),
        Row("mul", ops.mul, primitive="mul"),
        Row("rsqrt", ops.rsqrt, primitive="rsqrt"),
        *_same("floor_divide atan2 gcd lerp minimum maximum where.self"),
        *_same("clamp_min:clamp threshold"),
        Row("clamp_max", lambda x, max: ops.clamp(x, None, max)),
        Row("add", lambda a, b, alpha=1: f.plus(a, ops.add, alpha, b)),
        Row("sub", lambda a, b, alpha=1: f.plus(a, ops.sub, alpha, b)),
        Row("rsub", lambda a, b, alpha=1: f.plus(b, ops.sub, alpha, a)),
        Row("div true_divide", f.divide),
        Row("fmod", f.rest("fmod")),
        Row("remainder", f.rest("remainder")),
        Row("pow", f.power),
        Row("addcmul", lambda x, a, b, value=1: f.plus(x, ops.add, value, a, b)),
        Row("addcdiv", f.add_quotient),
        Row("clamp", lambda x, min=None, max=None: ops.clamp(x, min, max)),
        Row("logical_xor", lambda a, b: a.to(DataType.Bool) ^ b.to(DataType.Bool)),
        Row("masked_fill", lambda x, mask, value: ops.where(mask, ops.cast(value, x.dtype), x)),
        Row("complex", ops.complex),
        Row("polar", c.polar),
        Row("angle", c.angle),
        Row("conj_physical _conj_physical", c.conjugate),
        Row(
            "_native_batch_norm_legit_no_training",
            lambda x, w, b, mean, var, *rest: norms.batch_norm(x, w, b, mean, var, False, *rest),
            needs=1,
        ),
        Row("gelu_backward", f.gelu_backward),
        Row("silu_backward", f.silu_backward),
        Row("sigmoid_backward", lambda grad, y: grad * (1 - y) * y),
        Row("tanh_backward", lambda grad, y: grad * (1 - y * y)),
        Row("fusetune.fusion.pointwise", fused.formula, fills=True),
        Row("fusetune.narrowed.default", f.narrowed),
        Row("fusetune.seeded_dropout.default", lambda x, p, seed: f.dropout(x, p, True, seed)),
        Row("fusetune.probabilities.default", attention.probabilities_formula),
        Row("fusetune.is_kept.default", attention.kept_formula),
        Row("native_dropout_backward", lambda grad, kept, scale: grad * kept * scale),
        _made("clone", lambda _, x: x, primitive="set"),
        _made("lift_fresh_copy", lambda _, x: x),
        _made(
            "_to_copy prims.convert_element_type",
            lambda like, x, *_: x.to(like.dtype),
            primitive="cast",
        ),
        _made("copy fill.Tensor", lambda like, _, x, *__: expanded(x.to(like.dtype), like.shape)),
    ],
    Family.MOVEMENT: [
        Row("cat.default", ops.cat),
        Row("constant_pad_nd", ops.pad, fills=True),
        *_same("flip roll pixel_shuffle pixel_unshuffle"),
        Row(_ranks("reflection_pad#d"), ops.reflection_pad),
        Row(_ranks("replication_pad#d"), ops.replication_pad),
        Row(_ranks("upsample_nearest#d.default"), w.upsampled("nearest")),
        Row(_ranks("_upsample_nearest_exact#d.default"), w.upsampled("nearest-exact")),
        Row(_linear("{}.default"), w.upsampled("linear"), refuses=w.why_not_floats),
        Row("upsample_bicubic2d.default", w.upsampled("cubic"), refuses=w.why_not_floats),
        Row("view_as_complex_copy", c.from_pairs),
        Row("view_as_real_copy", c.as_pairs),
        Row("slice_backward", f.spread_slice),
        Row("select_backward", f.spread_selection),
        Row(
            "as_strided_scatter.default",
            lambda x, new, *_: reshaped(new, sizes(x)),
            refuses=lambda x, _, *layout: _no_reshape(x, *layout),
        ),
        Row("slice_scatter", f.with_slice),
        Row("select_scatter", f.with_selection),
        Row("embedding", lambda weight, index, *_: lookups._take(weight, index, 0)),
        Row("index.Tensor _unsafe_index.Tensor", indexed, refuses=_masked),
        Row(
            "index_select.default",
            lambda x, dim, i: lookups.index_select(x, i, dim),
            refuses=_no_axes,
        ),
        Row(
            "gather.default",
            lambda x, dim, i, **_: lookups.gather(x, i if i.ndim else i[None], dim),
            refuses=_no_axes,
        ),
    ],
    Family.RANDOM: [
        Row("native_dropout", f.dropout),
        _made("fusetune.dropout_keys.default", attention.keys_formula),
        _made(
            "rand.default rand_like.default",
            lambda like, _: ops.uniform(0, 1, like.shape, dtype=like.dtype),
        ),
        _made(
            "randn.default randn_like.default",
            lambda like, _: ops.normal(0, 1, like.shape, dtype=like.dtype),
        ),
    ],
    Family.REDUCTION: [
        Row("sum.default sum.dim_IntList", f.reduction("sum")),
        Row("prod.default prod.dim_int", f.reduction("prod")),
        Row("amax max.default", f.reduction("max")),
        Row("amin min.default", f.reduction("min")),
        Row("any.default any.dim any.dims", f.truth("max")),
        Row("all.default all.dim all.dims", f.truth("min")),
        Row("mean.default mean.dim", f.mean),
        Row("var.correction", lambda *a, **k: f.moments(*a, **k)[0], refuses=_negative_correction),
        Row("var_mean.correction", f.moments, refuses=_negative_correction),
        Row("max.dim", f.extreme("max")),
        Row("min.dim", f.extreme("min")),
        *_same("argmax argmin"),
        *(Row(f"{name}.default", f.scanned(name)) for name in ("cumsum", "cumprod")),
        Row(
            "logcumsumexp.default _logcumsumexp",
            f.scanned("logcumsumexp"),
            refuses=w.why_not_floats,
        ),
        *(Row(f"{name}.default", f.running_extreme(name)) for name in ("cummax", "cummin")),
        Row("sort.default sort.stable", ops.sort, avoids=_long_sort),
        Row("topk.default", ops.topk, avoids=_long_selection, primitive="argsort"),
        *_scatters(),
        *(replace(row, primitive="window") for row in _windows()),
    ],
    # These have rows because PyTorch's decompositions are slow to trace in every layer.
    Family.NORMALIZATION: [
        Row("fusetune.fusion.default", fused.formula, fills=True),
        Row("_softmax", norms.softmax),
        Row("_safe_softmax", attention.safe_softmax_formula),
        Row("fusetune.softmax.default", attention.softmax_formula),
        Row("_softmax_backward_data", norms.softmax_backward),
        Row("native_layer_norm", norms.layer_norm),
        Row("native_layer_norm_backward", norms.layer_norm_backward),
        Row("_native_batch_norm_legit_functional", norms.batch_norm),
        Row(
            "_native_batch_norm_legit.no_stats",
            lambda x, weight, bias, *rest: norms.batch_norm(x, weight, bias, None, None, *rest),
        ),
        Row("native_batch_norm_backward", norms.batch_norm_backward, has_two_steps=True),
    ],
    Family.MATMUL: [
        Row("mm.default bmm.default", ops.matmul, refuses=_on_integers),
        Row(
            "addmm.default",
            lambda bias, a, b, **_: ops.linear(a, b.T, bias),
            refuses=_unlike_linear,
        ),
        Row("linear.default", ops.linear),
        Row("_scaled_mm.default", m.scaled, refuses=m.why_not_scaled),
        Row("_scaled_mm_v2.default", m.scaled_by_recipes, refuses=m.why_not_by_recipes),
        Row("_grouped_mm.default", m.grouped, refuses=m.why_not_grouped),
        Row("_scaled_grouped_mm.default", m.scaled_grouped, refuses=m.why_not_scaled_grouped),
        Row("_weight_int8pack_mm.default", m.by_int8),
        Row(_ranks("conv#d.default"), w.dense, primitive="convolution"),
    ],
    Family.FUSION: [Row("fusetune.loss_chunk.default", chunk.formula)],
    Family.UPDATE: [_made("copy_.default", lambda like, _, x, *__: expanded(x, like.shape))],
}


# The scatters that rewrites.py makes writes in place again, each with its row's own formula.
IN_PLACE = {
    getattr(getattr(torch.ops.aten, name), overload): getattr(
        getattr(torch.ops.aten, f"{name}_"), overload
    )
    for name, overload in (each.split(".") for each in _WRITTEN_IN_PLACE.split())
}


def overloads(name: str) -> list[Nested]:
    """The one overload that a name gives, or else all the functional ones of that op.

    The list is empty for an op that this PyTorch lacks.
    """
    parts = name.split(".")
    namespace = getattr(torch.ops, parts.pop(0) if parts[0] in ("prims", "fusetune") else "aten")
    packet = getattr(namespace, parts[0], None)
    found = [getattr(packet, each) for each in (parts[1:] or packet.overloads())] if packet else []
    # TorchScript has overloads for numbers and lists, which the dispatcher does not know.
    dispatched = (op for op in found if torch._C._dispatch_has_kernel(op.name()))
    return found if parts[1:] else [op for op in dispatched if not op._schema.is_mutable]


TABLE = {
    op: (family, row)
    for family, rows in _ROWS.items()
    for row in rows
    for name in row.names.split()
    for op in overloads(name)
}
TABLE |= {op: (Family.STORE, TABLE[functional][1]) for functional, op in IN_PLACE.items()}


def family_in_table(op: object) -> Family:
    """An op's family in the table. A call of it may still be refused, for its arguments."""
    return TABLE[op][0] if op in TABLE else Family.EXTERN


def why_refused(
    op: object, args: Sequence[Nested], kwargs: Mapping[str, Nested], results: Sequence[Value]
) -> str | None:
    """Why PyTorch must run a call, or None if we generate it."""
    if op not in TABLE:
        return "fusetune does not generate this op"
    (family, row), operands = TABLE[op], leaves((args, kwargs), Value)
    if family is Family.POINTWISE and not (row.takes_result or row.needs):
        operands = [each for each in operands if not is_number(each)]
    elif row.fills:
        operands = [each for each in operands if isinstance(each, Tensor | Foreign)]
    elif needs := row.needs or int(
        family is Family.NORMALIZATION
    ):  # as a batch's statistics may be
        later = operands[needs:]
        operands[needs:] = (each for each in later if elements(each) or type(each) is not Tensor)
        results = leaves([results[0]], Tensor)
    if reason := next(filter(None, map(why_unfit, (*operands, *results))), None):
        return reason
    if family is Family.SOURCE and not all(
        is_dense(r.shape, r.strides) for r in leaves([*results], Tensor)
    ):
        return "its result has gaps in memory"
    if family is Family.UPDATE and operands[0].definition is not None:
        return "it writes to a part of an input"
    reason = why_not_lowered(op, args, kwargs, results)
    return reason or (row.avoids(*args, **kwargs) if row.avoids else None)


def why_not_lowered(
    op: object, args: Sequence[Nested], kwargs: Mapping[str, Nested], results: Sequence[Value] = ()
) -> str | None:
    """Why an op's row does not cover a call, wherever its tensors lie."""
    (family, row), values = TABLE[op], (*leaves((args, kwargs), Value), *results)
    is_complex = any(each.dtype.is_complex for each in values)
    if is_complex and family is not Family.VIEW and str(op).split(".")[1] not in c.GENERATED:
        return "fusetune does not generate it for complex numbers"
    if any(type(each) is int and not -(2**63) <= each < 2**63 for each in args):
        return "a number does not fit in int64"
    return row.refuses(*args, **kwargs) if row.refuses else None


def why_unfit(value: Value) -> str | None:
    """Why our kernels cannot take a value as a tensor, or None."""
    if not isinstance(value, Tensor):
        return value.reason if isinstance(value, Foreign) else NOT_KNOWN
    if (dtype := value.dtype) is DataType.UInt64:
        return f"fusetune has no torch.{dtype.value}"
    if value.layout.alignment % dtype.itemsize:
        return "a tensor is not aligned to its elements, as in a mapped file: clone it"
    return None if elements(value) else "a tensor is empty"
