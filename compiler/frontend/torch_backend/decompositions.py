"""The ATen ops that are decomposed while tracing, into ops that are all in `table.py`.

An op that would leave pieces for PyTorch is not listed, since its own kernel is then faster.

A decomposition is traced again in every layer, which is slow, so LayerNorm, BatchNorm and softmax
have rows in the table instead. Log-softmax is decomposed, since it tends to occur once in a model,
and the partitioner saves far less for the backward pass when it sees its pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch._decomp import get_decompositions

from compiler.frontend.torch_backend import convolutions, pooling
from compiler.frontend.torch_backend.attention import layers
from compiler.frontend.torch_backend.table import TABLE, overloads
from compiler.nested import Nested

aten = torch.ops.aten

# The ops that take PyTorch's own decompositions.
_BY_PYTORCH = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _prelu_kernel
    _prelu_kernel_backward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu deg2rad elu elu_backward eye glu glu_backward hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    huber_loss huber_loss_backward leaky_relu leaky_relu_backward linalg_vector_norm
    log_sigmoid_backward log_sigmoid_forward logaddexp logit logit_backward logsumexp
    mse_loss mse_loss_backward nan_to_num native_group_norm native_group_norm_backward
    nll_loss_forward nll_loss2d_forward norm rad2deg smooth_l1_loss smooth_l1_loss_backward softplus
    softplus_backward softshrink stack std.correction std_mean.correction threshold_backward tril
    tril_indices triu triu_indices xlogy channel_shuffle nansum _weight_norm_interface
"""
# The gradients that take the forward op's input only for its sizes.
_NEED_ONLY_SIZES = """
    avg_pool2d_backward avg_pool3d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward
"""
# The `_foreach_` ops, which become one op for each tensor: `torch`'s, unless `_ON_ONE` has it.
_FOR_EACH = """
    abs add addcdiv.Scalar addcdiv.ScalarList addcmul.Scalar addcmul.ScalarList clamp_max clamp_min
    copy div exp lerp log maximum minimum mul neg norm pow reciprocal rsqrt sigmoid sign sqrt sub
"""
_ON_ONE: dict[str, Callable[..., Nested]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
}
_SOFTMAX_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
_MEAN = 1  # ATen's code for a loss with reduction="mean"
_MISH_LIMIT = 24  # from here on, the gate and its slope are 1 and 0, even in float64


@functools.cache
def decompositions() -> dict[object, Callable[..., Nested]]:
    """The table of decompositions that AOTAutograd traces with, by overload."""
    theirs = get_decompositions([op for name in _BY_PYTORCH.split() for op in overloads(name)])
    for name in _FOR_EACH.split():
        own = name.partition(".")[0]
        each = functools.partial(_for_each, _ON_ONE.get(own) or getattr(torch, own))
        theirs |= dict.fromkeys(overloads(f"_foreach_{name}"), each)
    sized_only = [op for name in _NEED_ONLY_SIZES.split() for op in overloads(f"{name}.default")]
    return {op: function for op, function in theirs.items() if op not in TABLE} | {
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.native_batch_norm_backward.default: _without_running_statistics,
        **{op: pooling.without_its_input(op) for op in sized_only},
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.convolution.default: convolutions.without_bias,
        aten.convolution_backward.default: convolutions.without_bias_gradient,
        aten.mish.default: _mish,
        aten.mish_backward.default: _mish_backward,
        aten.repeat.default: _repeat,
        aten.clone.default: _resolved,
        aten._transformer_encoder_layer_fwd.default: layers.encoder_layer,
        aten._native_multi_head_attention.default: layers.multi_head_attention,
        aten.baddbmm.default: _baddbmm,
        **{op: _with_its_real_dtype(op, theirs.get(op)) for op in _SOFTMAX_GRADIENTS},
    }


@functools.cache
def decomposed_names() -> frozenset[str]:
    return frozenset(map(str, decompositions()))


def _for_each(function: Callable[..., Nested], *args: Nested, **kwargs: Nested) -> Nested:
    """A `_foreach_` op, as a call of `function` for each tensor of its lists."""
    length = next(len(each) for each in args if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * length for each in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _nll_loss_backward(
    grad: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """The gradient of `nll_loss`, by a comparison where PyTorch's decomposition has a scatter."""
    is_counted = target != ignored
    grad = -(grad / total_weight if reduction == _MEAN else grad)
    if weight is not None:
        rows = torch.where(is_counted, target, 0).long().reshape(-1)
        grad = grad * weight.index_select(0, rows).reshape(target.shape)
    grad = torch.where(is_counted, grad, 0)
    dim = min(scores.ndim - 1, 1)  # that of the classes
    classes = torch.arange(scores.shape[dim], device=scores.device)
    classes = classes[:, None, None] if scores.ndim == 4 else classes
    hits = torch.where(classes == target.unsqueeze(dim), grad.unsqueeze(dim), 0)
    return hits if scores.ndim > 1 else hits.reshape(scores.shape)


def _mish_parts(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """x up to where its gate is 1, exp of that, the gate tanh(softplus(x)), and 1 / (n + 2).

    The gate is n / (n + 2) with n = e * (e + 2), which spares a logarithm and a `tanh`.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32)).clamp_max(_MISH_LIMIT)
    power = x.exp()
    n = power * (power + 2)
    inverse = (n + 2).rsqrt().square()  # an exact reciprocal has a branch
    return x, power, n * inverse, inverse


def _mish(x: torch.Tensor) -> torch.Tensor:
    gate = _mish_parts(x)[2]
    return (x.to(gate.dtype) * gate).to(x.dtype)


def _mish_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    x, power, gate, inverse = _mish_parts(x)
    slope = gate + x * (power * inverse) * ((power + 1) * inverse) * 4
    return (grad.to(slope.dtype) * slope).to(grad.dtype)


def _without_running_statistics(*args: Nested) -> Nested:
    """BatchNorm's backward op in training, without the running statistics among its operands.

    It does not read them, so the forward pass need not save them.
    """
    if not args[7] or args[3] is None:
        return NotImplemented
    return aten.native_batch_norm_backward(*args[:3], None, None, *args[5:])


def _with_its_real_dtype(op: Nested, decomposition: Nested) -> Callable[..., Nested]:
    """Wraps a softmax gradient, so that the trace gives it the dtype that the real kernel does.

    The fake kernel always gives `input_dtype`. The real one does so only from float32 to float16.
    """

    def gradient(grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: object) -> Nested:
        if dtype != grad.dtype and (grad.dtype, dtype) != (torch.float32, torch.float16):
            return op(grad, output, dim, grad.dtype)
        return decomposition(grad, output, dim, dtype) if decomposition else NotImplemented

    return gradient


def _resolved(z: torch.Tensor, memory_format: object = None) -> Nested:
    """The copy that carries out a pending conjugation, as arithmetic that a kernel can do."""
    return torch.conj_physical(z.conj()) if z.is_conj() and not memory_format else NotImplemented


def _baddbmm(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Nested = 1, alpha: Nested = 1
) -> Nested:
    """`baddbmm`, by which attention's scores are often given their mask. A beta of 0 ignores x."""
    if not a.is_floating_point() or (a.dtype is torch.float16 and alpha != 1):  # it may overflow
        return NotImplemented
    product = torch.bmm(a, b) if alpha == 1 else torch.bmm(a, b) * alpha
    return product if beta == 0 else torch.add(product, x, alpha=beta)


def _repeat(x: torch.Tensor, repeats: list[int]) -> torch.Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = spread.expand([n for pair in pairs for n in pair])
    return copies.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])
