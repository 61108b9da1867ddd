"""The ATen ops that a fused function needs and the backend's table lacks.

The backend leaves these to PyTorch, or never meets them, and PyTorch's own decompositions of them
lead to no op of ours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compiler.frontend.ops.windows.bands import Strided
from compiler.frontend.torch_backend import complex_numbers
from compiler.frontend.traced import Traced, ops, writes
from compiler.frontend.traced.shapes import held, sizes
from compiler.ir.operand import Operand

aten = torch.ops.aten

# The ops that end in a root, and whose gradient PyTorch defines as 0 where their result is.
ROOTS = (aten.linalg_vector_norm, aten.norm, aten.std, aten.std_mean, aten._cdist_forward)


def _unfolded(x: Traced, dim: int, size: int, step: int) -> Traced:
    dim, taps, step = dim % x.ndim, int(size), int(step)
    windows = Strided((sizes(x)[dim] - taps) // step + 1, taps, step).gathered(held(x), dim, 0)
    return Traced(Operand.of(windows, x.dtype))


def _diagonal(x: Traced, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Traced:
    dims = [dim1 % x.ndim, dim2 % x.ndim]
    x = x.permute([*(dim for dim in range(x.ndim) if dim not in dims), *dims])
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    count = min(sizes(x)[-2:])
    return ops.einsum("...ii->...i", x[..., :count, :count])


def _as_a_view(formula: Callable[..., Traced]) -> Callable[..., Traced]:
    """A formula that copies where PyTorch views, so that a write to either side is refused."""
    return lambda x, *args: writes.as_possible_view(formula(x, *args), x)


def _multinomial(p: torch.Tensor, count: int, replacement: bool = False, **_: Any) -> torch.Tensor:
    """Each draw is the item whose exponential waiting time, at the rate p, is the shortest."""
    if replacement and count > 1:
        p, count = p.unsqueeze(-2).expand(*p.shape[:-1], count, -1), 0
    races = p.float() / torch.empty_like(p, dtype=torch.float32).exponential_()
    return races.topk(count).indices if count > 1 else races.argmax(-1, keepdim=bool(count))


def _draws(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32))


def _randint(low: int, high: int, size: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    draws = torch.rand(size, dtype=torch.float64)
    return ((draws * (high - low)).long() + low).to(dtype or torch.int64)


def _median(x: torch.Tensor, dim: int, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    """The lower of the two middle values, or a NaN if there is one, which sorts last."""
    values, places = x.sort(dim)
    has_nan, middle = values.narrow(dim, -1, 1).isnan(), (x.shape[dim] - 1) // 2
    found = (
        torch.where(has_nan, e.narrow(dim, -1, 1), e.narrow(dim, middle, 1))
        for e in (values, places)
    )
    return tuple(each if keepdim else each.squeeze(dim) for each in found)


def _batch_norm(
    x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    """The op whose schema hides that it writes to its running statistics."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *rest)
    found = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, *rest)
    for old, new in zip((mean, variance), found[3:], strict=True) if rest[0] else ():
        old.copy_(new.detach())
    return found[:3]


def _root_of_first(variance: torch.Tensor, mean: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return variance.sqrt(), mean


FORMULAS: dict[object, Callable[..., Traced]] = {
    aten.detach.default: ops.detach,
    aten.nextafter.default: ops.nextafter,
    aten.logsumexp.default: lambda x, dim, keepdim=False: ops.logsumexp(x, dim or None, keepdim),
    aten.lift_fresh.default: ops.set,
    aten.unfold.default: _as_a_view(_unfolded),
    aten.diagonal.default: _as_a_view(_diagonal),
    aten._conj.default: _as_a_view(complex_numbers.conjugate),
    aten.view_as_real.default: _as_a_view(complex_numbers.as_pairs),
    aten.view_as_complex.default: _as_a_view(complex_numbers.from_pairs),
}
DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    aten.uniform.default: lambda x, low=0, high=1, **_: (_draws(x) * (high - low) + low).to(
        x.dtype
    ),
    aten.normal_functional.default: lambda x, mean=0, std=1, **_: torch.randn_like(x) * std + mean,
    aten.normal.float_float: lambda mean, std, size, generator=None, **own: (
        torch.randn(size, **own) * std + mean
    ),
    aten.normal.Tensor_float: lambda mean, std=1, **_: torch.randn_like(mean) * std + mean.detach(),
    aten.normal.Tensor_Tensor: lambda mean, std, **_: (
        torch.randn_like(mean + std) * std.detach() + mean.detach()
    ),
    # A draw may be 0, whose logarithm is infinite.
    aten.exponential.default: lambda x, rate=1, **_: (-_draws(x).clamp_min(2**-25).log() / rate).to(
        x.dtype
    ),
    aten.bernoulli.p: lambda x, p=0.5, **_: (_draws(x) < p).to(x.dtype),
    aten.bernoulli.default: lambda p, **_: (_draws(p) < p).to(p.dtype),
    aten.multinomial.default: _multinomial,
    aten.randint.low: _randint,
    aten.randint.default: lambda high, size, **own: _randint(0, high, size, **own),
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
    aten._cdist_forward.default: lambda a, b, p, mode: torch.linalg.vector_norm(
        a.unsqueeze(-2) - b.unsqueeze(-3), p, -1
    ),
    aten.dot.default: lambda a, b: (a * b).sum(dtype=a.dtype),
    aten.hypot.default: lambda a, b: torch.complex(*torch.broadcast_tensors(a, b)).abs(),
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: lambda x, *rest: (
        *_batch_norm(x, *rest),
        x.new_empty(0, dtype=torch.uint8),
    ),
    aten.fmax.default: lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
    aten.fmin.default: lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
    aten.std_mean.correction: lambda *args, **kwargs: _root_of_first(
        *torch.var_mean(*args, **kwargs)
    ),
    aten.zero.default: torch.zeros_like,
}
