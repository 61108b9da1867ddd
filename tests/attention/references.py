"""Attention's operands, and its results in float64."""

import torch
import torch.nn.functional as F  # noqa: N812

from compiler import fuse

# Bounds on the relative error of a whole result. Each is about two roundings.
MOST_ERROR = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-6}


def operands(device, queries=70, keys=90, width=32, heads=2, groups=2, dtype=torch.bfloat16):
    """The queries and the values lie in memory as a projection leaves them."""
    torch.manual_seed(queries + keys)
    query, value = torch.randn(2, queries, heads, width), torch.randn(2, keys, groups, width)
    found = query.transpose(1, 2), torch.randn(2, groups, keys, width), value.transpose(1, 2)
    return [each.to(device, dtype) for each in found]


def wide(tensors):
    return [each.double() if each.is_floating_point() else each for each in tensors]


def sdpa(*tensors, **options):
    return F.scaled_dot_product_attention(*wide(tensors), **options, enable_gqa=True)


def error(found, expected):
    assert found.shape == expected.shape
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_near(found, expected, slack=1):
    assert error(found, expected) <= slack * MOST_ERROR[found.dtype]


def in_attention_kernels(function, *arguments, params=None, count=1):
    """The function's result. No matmul may be left outside its attention ops."""
    fused = fuse(function)
    schedulers = [each.scheduler for each in fused.explain(*arguments).segments]
    assert schedulers.count("attention") == count
    assert not {"matmul", "expr_eval"} & {*schedulers}
    return fused.with_params({schedulers.index("attention"): params} if params else {})(*arguments)
