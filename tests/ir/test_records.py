"""A new op is one record, which every later stage reads."""

import numpy as np
import pytest
import torch

from compiler import DataType, FusionDefinition
from compiler.frontend.nvfuser.handles import handle_for
from compiler.ir.domain import IterDomain
from compiler.ir.operations import apply_op
from compiler.ir.ops.record import PortableExtern
from tests.tensors import randn

SORT = PortableExtern(
    name="sort",
    axes=lambda request: tuple(IterDomain(a.size, a.kind) for a in request.tensors[0].axes),
    reference=lambda op, x: (np.sort(x, op.dims[0]), np.argsort(x, op.dims[0])),
    in_pytorch=lambda torch, op, shape, x: tuple(torch.sort(x, op.dims[0])),
    in_numpy=lambda xp, op, shape, x: (xp.sort(x, op.dims[0]), xp.argsort(x, op.dims[0])),
)


@pytest.mark.parametrize("used", [(0, 1), (1,)], ids=["both", "second"])
@pytest.mark.parametrize("library", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_an_extern_op_with_two_results_runs_once_between_kernels(used, library):
    with FusionDefinition() as fd:
        squared = fd.ops.mul(x := fd.define_tensor([-1, -1]), x)
        results = apply_op(SORT, [squared._value], [DataType.Float, DataType.Int], dims=[1])
        for each in (results[number] for number in used):
            handle = handle_for(x._script, each)
            x._script.record("ops.sort", [squared], {}, handle)
            fd.add_output(fd.ops.neg(handle))
    x = randn(5, 9)
    found = fd.validate([library(x)])
    expected = [-(x * x).sort(1)[number] for number in used]
    torch.testing.assert_close(list(map(torch.as_tensor, found)), expected)
    schedulers = [each.scheduler for each in fd.explain([x]).segments]
    assert schedulers == ["pointwise", "expr_eval", "pointwise"]
