"""The ops in `torch.ops.fusetune`, which rewrites put into a graph, as PyTorch would run them."""

from __future__ import annotations

import math

import torch

from compiler.ir import reference


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::seeded_dropout",
    mutates_args=(),
    schema="(Tensor x, float p, Tensor seed) -> (Tensor, Tensor)",
)
def seeded_dropout(x: torch.Tensor, p: float, seed: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """`native_dropout`, with the numbers that our kernels draw from this seed."""
    draws = reference.uniform(int(seed), 0, math.prod(x.shape)).reshape(x.shape)
    kept = torch.empty_like(x, dtype=torch.bool).copy_(torch.from_numpy(draws).float() >= p)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


seeded_dropout.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x, dtype=bool)))


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::narrowed", mutates_args=(), schema="(Tensor x, ScalarType dtype) -> Tensor"
)
def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast to 16 bits that the user did not write, so our kernels round only if they store it."""
    return x.to(dtype)


narrowed.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))
