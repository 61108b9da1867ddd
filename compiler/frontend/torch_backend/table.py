"""The ATen ops that we generate, a row for each, and why any other call stays PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from compiler.frontend.torch_backend import formulas as f
from compiler.frontend.torch_backend import normalizations as norms
from compiler.frontend.torch_backend import own_ops  # noqa: F401 (it registers them)
from compiler.frontend.torch_backend.program import Argument, Call, Kind, Var
from compiler.frontend.traced import ops
from compiler.ir.dtypes import DTYPES, DataType

_DTYPES = frozenset(
    getattr(torch, each.value)
    for each in DTYPES
    if not (each is DataType.UInt64 or each.is_float8 or each.is_complex)
)


@dataclass(frozen=True)
class Row:
    """How some ATen ops are lowered to ours."""

    names: str  # of overloads, or of ops, which then stand for all their functional overloads
    lower: Callable[..., Argument]  # takes ATen's arguments
    takes_result: bool = False  # then it gets the result's `Geometry` first, and no keywords
    # From ATen's arguments, why PyTorch must run it.
    refuses: Callable[..., str | None] | None = None
    fills: bool = False  # whether it fills with a number, which may be known only as it runs


def _same(names: str) -> Iterator[Row]:
    """Rows for ATen ops that are one of our ops, by the same name or as `theirs:ours`."""
    for name in names.split():
        theirs, _, ours = name.partition(":")
        yield Row(theirs, getattr(ops, ours or theirs.partition(".")[0]))


def _made(names: str, lower: Callable[..., Argument]) -> Row:
    return Row(names, lower, takes_result=True)


def _filled(names: str, value: Callable[..., Argument]) -> Row:
    return Row(
        names, lambda like, *args: f.filled(like, value(*args)), takes_result=True, fills=True
    )


def _stepped(*args: Argument, step: int = 1, **_: Argument) -> str | None:
    return "it has a step" if (args[5] if len(args) > 5 else step) != 1 else None


def _masked(x: Var, indices: list[Var | None]) -> str | None:
    is_mask = (each and each.geometry.dtype.itemsize < 4 for each in indices)
    return "an index is a mask" if any(is_mask) else None


def _no_axes(x: Var, *_: Argument, **__: Argument) -> str | None:
    return None if x.geometry.shape else "its operand has no axes"


def _on_integers(x: Var, *_: Argument) -> str | None:
    return None if x.geometry.dtype.is_floating_point else "it multiplies integers"


def _unlike_linear(bias: Var, a: Var, b: Var, beta: float = 1, alpha: float = 1) -> str | None:
    is_linear = (beta, alpha, bias.geometry.shape) == (1, 1, b.geometry.shape[1:])
    return _on_integers(a) if is_linear else "it scales, or adds more than a row"


def _negative_correction(*_: Argument, correction: float | None = None, **__: object) -> str | None:
    return "its correction is negative" if correction is not None and correction < 0 else None


_ROWS: dict[Kind, list[Row]] = {
    Kind.VIEW: [
        _made(
            "alias detach view.default _unsafe_view squeeze unsqueeze",
            lambda like, x, *_: f.reshaped(x, like.shape),
        ),
        _made("expand", lambda like, x, *_: f.expanded(x, like.shape)),
        Row("permute", lambda x, dims: x.permute(dims) if x.ndim else x),
        Row("t.default transpose.int", f.transposed),
        Row("slice.Tensor", f.sliced),
        Row("select.int", lambda x, dim, index: ops.select(x, index, dim)),
        Row("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", f.pieces),
        Row("unbind.int", lambda x, dim=0: [ops.select(x, n, dim) for n in range(f.sizes(x)[dim])]),
    ],
    Kind.SOURCE: [
        _filled("zeros.default zeros_like new_zeros", lambda *_: 0),
        _filled("empty.memory_format empty_like new_empty empty_permuted", lambda *_: 0),
        _filled("ones.default ones_like new_ones", lambda *_: 1),
        _filled("full.default full_like new_full scalar_tensor fill.Scalar", lambda *a: a[-1]),
        _made("arange", f.arange),
    ],
    Kind.POINTWISE: [
        *_same("abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1"),
        *_same("floor frac lgamma log log10 log1p log2 neg reciprocal relu round.default rsqrt"),
        *_same("sigmoid sign sgn:sign silu sin sinh sqrt tan tanh trunc gelu"),
        *_same("isinf isnan isneginf isposinf signbit eq ne lt le gt ge"),
        *_same("logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or bitwise_xor"),
        *_same("bitwise_left_shift __lshift__:bitwise_left_shift"),
        *_same("bitwise_right_shift __rshift__:bitwise_right_shift"),
        *_same("mul floor_divide atan2 gcd lerp minimum maximum where.self"),
        *_same("clamp_min:maximum clamp_max:minimum threshold"),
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
        Row("gelu_backward", f.gelu_backward),
        Row("silu_backward", f.silu_backward),
        Row("sigmoid_backward", lambda grad, y: grad * (1 - y) * y),
        Row("tanh_backward", lambda grad, y: grad * (1 - y * y)),
        Row("fusetune.narrowed.default", f.narrowed),
        Row("fusetune.seeded_dropout.default", lambda x, p, seed: f.dropout(x, p, True, seed)),
        Row("native_dropout_backward", lambda grad, kept, scale: grad * kept * scale),
        _made("clone lift_fresh_copy", lambda _, x: x),
        _made("_to_copy prims.convert_element_type", lambda like, x, *_: x.to(like.dtype)),
        _made("copy fill.Tensor", lambda like, _, x, *__: f.expanded(x.to(like.dtype), like.shape)),
    ],
    Kind.MOVEMENT: [
        Row("cat.default", ops.cat),
        Row("constant_pad_nd", ops.pad, fills=True),
        Row("flip", f.flipped),
        Row("slice_backward", f.spread_slice, refuses=_stepped),
        Row("select_backward", f.spread_selection),
        Row("slice_scatter", f.with_slice, refuses=_stepped),
        Row("select_scatter", f.with_selection),
        Row("embedding", lambda weight, index, *_: f.lookups._take(weight, index, 0)),
        Row("index.Tensor", f.indexed, refuses=_masked),
        Row(
            "index_select.default",
            lambda x, dim, i: f.lookups.index_select(x, i, dim),
            refuses=_no_axes,
        ),
        Row(
            "gather.default",
            lambda x, dim, i, **_: f.lookups.gather(x, i if i.ndim else i[None], dim),
            refuses=_no_axes,
        ),
    ],
    Kind.RANDOM: [
        Row("native_dropout", f.dropout),
        _made(
            "rand.default rand_like.default",
            lambda like, _: ops.uniform(0, 1, like.shape, dtype=like.dtype),
        ),
        _made(
            "randn.default randn_like.default",
            lambda like, _: ops.normal(0, 1, like.shape, dtype=like.dtype),
        ),
    ],
    Kind.REDUCTION: [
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
    ],
    # These have rows because PyTorch's decompositions are slow to trace in every layer.
    Kind.NORMALIZATION: [
        Row("_softmax", norms.softmax),
        Row("_softmax_backward_data", norms.softmax_backward),
        Row("native_layer_norm", norms.layer_norm),
        Row("native_layer_norm_backward", norms.layer_norm_backward),
        Row("_native_batch_norm_legit_functional", norms.batch_norm),
        Row(
            "_native_batch_norm_legit.no_stats",
            lambda x, weight, bias, *rest: norms.batch_norm(x, weight, bias, None, None, *rest),
        ),
        Row(
            "_native_batch_norm_legit_no_training",
            lambda x, w, b, mean, var, *rest: norms.batch_norm(x, w, b, mean, var, False, *rest),
        ),
        Row("native_batch_norm_backward", norms.batch_norm_backward),
    ],
    Kind.MATMUL: [
        Row("mm.default bmm.default", ops.matmul, refuses=_on_integers),
        Row("addmm.default", lambda c, a, b, **_: ops.linear(a, b.T, c), refuses=_unlike_linear),
        Row("linear.default", ops.linear),
    ],
    Kind.UPDATE: [_made("copy_.default", lambda like, _, x, *__: f.expanded(x, like.shape))],
}


def overloads(name: str) -> list[Argument]:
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
    op: (kind, row)
    for kind, rows in _ROWS.items()
    for row in rows
    for name in row.names.split()
    for op in overloads(name)
}


def kind_of(op: object) -> Kind:
    """An op's kind in the table. `classify` may still refuse a call of it, for its arguments."""
    return TABLE[op][0] if op in TABLE else Kind.PYTORCH


def classify(call: Call, device: torch.device) -> None:
    """Give a call its kind, or the reason why PyTorch runs it."""
    if call.op is torch.ops.aten.cat.default:
        parts = [each for each in call.args[0] if each.size or not each.eager]
        call.args = (parts or call.args[0], *call.args[1:])
        call.substitute(lambda var: var)
    call.refusal = _why_refused(call, device)
    call.kind = Kind.PYTORCH if call.refusal else kind_of(call.op)
    if call.operands and (call.kind is Kind.SOURCE or "rand" in call.name) and not call.refusal:
        if call.operands[0].eager:  # it only lent its sizes
            call.args = (None, *call.args[1:])
            call.substitute(lambda var: var)
        call.kind = Kind.POINTWISE if call.operands else call.kind  # it reads a run-time number


def is_number(var: Var, device: torch.device) -> bool:
    """Whether a kernel takes it as a scalar: a number, or a 0-d CPU tensor in a GPU's graph."""
    return bool(var.number or (var.eager and not var.eager.shape and var.eager.device != device))


def _why_refused(call: Call, device: torch.device) -> str | None:
    if call.op not in TABLE:
        return "fusetune does not generate this op"
    kind, row = TABLE[call.op]
    takes_numbers = kind is Kind.POINTWISE and not row.takes_result
    operands = [each for each in call.operands if not (takes_numbers and is_number(each, device))]
    operands = [each for each in operands if not (row.fills and each.number)]
    results = call.results[: 1 if kind is Kind.NORMALIZATION else None]
    if kind is Kind.NORMALIZATION:  # some of a batch's statistics are empty, or not asked for
        operands = [each for each in operands if each.size or each is operands[0] or not each.eager]
        results = [each for each in results if each.eager]
    for var in (*operands, *results):
        if var.eager is None:
            return "a size or a number is not known until it runs, or a tensor is not a plain one"
        if var.eager.device != device:
            return f"a tensor is on {var.eager.device}, and the rest of the graph on {device}"
        if var.eager.dtype not in _DTYPES:
            return f"fusetune has no {var.eager.dtype}"
        if var.alignment % var.eager.dtype.itemsize:
            return "a tensor is not aligned to its elements, as in a mapped file: clone it"
        if not var.size:
            return "a tensor is empty"
    if any(type(each) is int and not -(2**63) <= each < 2**63 for each in call.args):
        return "a number does not fit in int64"
    if kind is Kind.UPDATE and operands[0].call is not None:
        return "it writes to a part of an input"
    if kind not in (Kind.VIEW, Kind.UPDATE) and not all(each.geometry.is_dense for each in results):
        return "its result has gaps in memory"
    return row.refuses(*call.args, **call.kwargs) if row.refuses else None
