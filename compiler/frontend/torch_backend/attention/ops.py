"""The ops in `torch.ops.fusetune` for attention: each as PyTorch would run it, and its formula."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from compiler.frontend.ops import attention as own
from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import held, wide
from compiler.ir.building import pointwise
from compiler.ir.graph import Tensor
from compiler.ir.operations import constant
from compiler.nested import Nested


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::softmax",
    mutates_args=(),
    schema="(Tensor scores, int dim, bool is_safe) -> (Tensor, Tensor, Tensor, Tensor)",
)
def softmax(scores: torch.Tensor, dim: int, is_safe: bool) -> tuple[torch.Tensor, ...]:
    """The probabilities, their logsumexp, and the two statistics that `probabilities` takes.

    A logsumexp alone would not do for those, since under a finite mask it is rounded to the peak.
    """
    values = scores.to(_wide_type(scores)).contiguous()
    peak = values.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0) if is_safe else peak
    total = (values - peak).exp().sum(dim, keepdim=True)
    log_total = (total.masked_fill(total == 0, 1) if is_safe else total).log2()
    return probabilities(scores, peak, log_total), peak + total.log(), peak, log_total


@softmax.register_fake  # type: ignore[untyped-decorator]
def _(scores: torch.Tensor, dim: int, is_safe: bool) -> tuple[torch.Tensor, ...]:
    kept = [1 if axis == dim % scores.ndim else size for axis, size in enumerate(scores.shape)]
    return scores.new_empty(scores.shape), *(
        scores.new_empty(kept, dtype=_wide_type(scores)) for _ in range(3)
    )


def _keep_for_gradient(ctx: Nested, inputs: Nested, output: Nested) -> None:
    ctx.dim = inputs[1]
    ctx.save_for_backward(output[0])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _softmax_gradient(ctx: Nested, of_shares: Nested, of_logsumexp: Nested, *_: Nested) -> Nested:
    (shares,), terms = ctx.saved_tensors, []
    if of_shares is not None:
        terms.append(torch._softmax_backward_data(of_shares, shares, ctx.dim, shares.dtype))
    if of_logsumexp is not None:
        terms.append((shares * of_logsumexp).to(shares.dtype))
    return sum(terms[1:], terms[0]), None, None


softmax.register_autograd(_softmax_gradient, setup_context=_keep_for_gradient)


def softmax_formula(scores: Traced, dim: int, is_safe: bool) -> list[Traced]:
    found = own.Softmax.of(held(wide_as_held(scores)), dim % scores.ndim, is_safe)
    total = found.total
    divisor = pointwise("where", pointwise("eq", total, 0.0), 1.0, total) if is_safe else total
    logsumexp = pointwise("add", found.peak, pointwise("log", total))
    return [*map(ops._result, (found.shares, logsumexp, found.peak, pointwise("log2", divisor)))]


def safe_softmax_formula(scores: Traced, dim: int, dtype: object = None) -> Traced:
    scores = scores if dtype is None else scores.to(dtype)
    return softmax_formula(scores if scores.ndim else scores[None], dim, is_safe=True)[0]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::probabilities",
    mutates_args=(),
    schema="(Tensor scores, Tensor peak, Tensor log2_total) -> Tensor",
)
def probabilities(
    scores: torch.Tensor, peak: torch.Tensor, log2_total: torch.Tensor
) -> torch.Tensor:
    return ((scores - peak).exp() * (-log2_total).exp2()).to(scores.dtype).contiguous()


probabilities.register_fake(lambda scores, *_: scores.new_empty(scores.shape))


def probabilities_formula(scores: Traced, peak: Traced, log2_total: Traced) -> Traced:
    return ops._result(own.probabilities(held(wide_as_held(scores)), held(peak), held(log2_total)))


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::dropout_keys",
    mutates_args=(),
    schema="(SymInt[] shape, Device device) -> (Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def dropout_keys(shape: Sequence[int], device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.randint(-(2**31), 2**31, each, dtype=torch.int32, device=device) | 1
        for each in _key_shapes(shape)
    )


dropout_keys.register_fake(
    lambda shape, device: tuple(
        torch.empty(each, dtype=torch.int32, device=device) for each in _key_shapes(shape)
    )
)


def _key_shapes(shape: Sequence[int]) -> list[list[int]]:
    *batch, rows, columns = shape
    return [[*batch, rows, 1], [*batch, 1, columns]]


def keys_formula(_: Tensor, shape: Sequence[int], device: object) -> list[Traced]:
    return [*map(ops._result, own.dropout_keys(shape, is_cut=False))]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::is_kept",
    mutates_args=(),
    schema="(Tensor row_keys, Tensor column_keys, float p) -> Tensor",
)
def is_kept(row_keys: torch.Tensor, column_keys: torch.Tensor, p: float) -> torch.Tensor:
    return (row_keys * column_keys > int(min(p * 2**32, 2**32 - 1) - 2**31)).contiguous()


is_kept.register_fake(
    lambda rows, columns, p: rows.new_empty((*rows.shape[:-1], columns.shape[-1]), dtype=torch.bool)
)


def kept_formula(row_keys: Traced, column_keys: Traced, p: float) -> Traced:
    return ops._result(own.is_kept(held(row_keys), held(column_keys), constant(float(p))))


def wide_as_held(x: Traced) -> Traced:
    return wide(x) if held(x).dtype.is_narrow else ops._result(held(x))


def _wide_type(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
