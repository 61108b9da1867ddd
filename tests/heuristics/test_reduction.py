import pytest
import torch

from compiler import fuse, ops
from tests.tensors import laid_out


@pytest.mark.parametrize("dims", [[0], [-1], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("shape", [(3, 50, 70), (1, 1, 1), (4, 3, 0)])
def test_sums_over_any_axes(shape, dims, device):
    x = laid_out(shape, [1, 0, 2], padding=3, device=device)
    torch.testing.assert_close(fuse(lambda x: ops.sum(x * x, dims))(x), (x * x).sum(dims))


def test_small_integers_and_bools_are_summed_as_int64(device):
    x = torch.full((300,), 100, dtype=torch.int8, device=device)
    results = fuse(lambda x: (ops.sum(x), ops.sum(x > 0)))(x)
    assert [(each.item(), each.dtype) for each in results] == [
        (30000, torch.int64),
        (300, torch.int64),
    ]
