"""A resampling and its gradient are PyTorch's, between any two small sizes."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from compiler import ops
from compiler.frontend.fuse import trace
from compiler.frontend.ops.windows.resampling import (
    WEIGHTED,
    Resampling,
    resampled,
    resampling_gradient,
)
from compiler.ir.evaluate import evaluate
from compiler.pipeline import prepare
from compiler.runtime.arguments import describe_call
from tests.tensors import randn

FACTORS = (0.5, 0.7, 1.3, 1.5, 2.0, 2.25, 2.7, 3.0, 5.5)


def by_pytorch(x, count, factor, mode, aligns):
    if mode != "cubic":
        return functional.interpolate(x, None if factor else count, factor, mode, aligns)
    wanted = (None, (1, factor)) if factor else ((1, count), None)
    return functional.interpolate(x[:, :, None], *wanted, "bicubic", aligns)[:, :, 0]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 10])
@pytest.mark.parametrize(
    ("mode", "aligns"),
    [("nearest", None), ("nearest-exact", None), *itertools.product(WEIGHTED, [False, True])],
)
def test_any_count_and_any_factor(mode, aligns, size):
    whole = [(int(size * f), f) for f in FACTORS if size * f == int(size * f)]
    for count, factor in [*((n, None) for n in range(1, 25)), *whole]:
        axes = [Resampling(size, count, mode, factor, bool(aligns))]

        def both(x, grad, axes=axes):
            pairs = (resampled, x), (resampling_gradient, grad)
            return [ops._result(f(each._operand.value, axes, x.dtype)) for f, each in pairs]

        x, grad = randn(1, 2, size).requires_grad_(), randn(1, 2, count)
        y = by_pytorch(x, count, factor, mode, aligns)
        arguments = [x.detach().numpy(), grad.numpy()]
        specs = describe_call(arguments).arguments
        results = evaluate(prepare(trace(both, specs).fusion, specs), arguments)
        expected = y.detach(), *torch.autograd.grad(y, x, grad)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-5, err_msg=f"{count} {factor}")
