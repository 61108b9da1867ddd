import pytest
import torch

from compiler import FusionDefinition, FusionError, fuse, ops
from tests.tensors import laid_out, randn

NAN, INF = float("nan"), float("inf")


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


SPECIAL = torch.tensor(
    [[1, NAN, 3, NAN], [INF, 2, -INF, INF], [-INF] * 4, [5, 5, -1, -1], [3e38, 1, -0.5, 0.5]]
)
IN_TORCH = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "argmax": torch.argmax,
    "argmin": torch.argmin,
    "softmax": torch.softmax,
}


@pytest.mark.parametrize("dim", [0, 1])
def test_nan_infinity_and_ties_are_as_in_pytorch(dim, device):
    results = fuse(lambda x: [getattr(ops, name)(x, dim) for name in IN_TORCH])(SPECIAL.to(device))
    for result, function in zip(results, IN_TORCH.values(), strict=True):
        torch.testing.assert_close(result.cpu(), function(SPECIAL, dim), equal_nan=True)
    moments = fuse(lambda x: ops.var(x, dim))(SPECIAL[:4].to(device))
    torch.testing.assert_close(moments.cpu(), SPECIAL[:4].var(dim), equal_nan=True)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((3, 50, 7), [0, 2]),
        ((5, 300), [-1]),
        ((4, 1), [1]),
        ((2, 0), [1]),
        ((0, 3), [1]),
        ((), None),
    ],
)
def test_variance_and_mean(shape, dims, dtype, device):
    x = randn(*shape, dtype=dtype, device=device)
    for correction, keepdim in [(1, False), (0, True), (400, False)]:
        options = correction, keepdim
        results = fuse(lambda x, options: ops.var_mean(x, dims, *options))(x, options)
        expected = x.var(dims, correction=correction, keepdim=keepdim), x.mean(dims, keepdim)
        torch.testing.assert_close(results, expected, equal_nan=True)


def test_variance_survives_a_large_mean_and_a_sum_its_length(device):
    x = randn(2, 100_000, device=device) + 1e6
    torch.testing.assert_close(fuse(lambda x: ops.var(x, 1))(x), x.double().var(1).float())
    tenths = torch.full((1,), 0.1, device=device).expand(10**7)
    assert fuse(ops.sum)(tenths).item() == pytest.approx(1e6, rel=2e-7)


def test_argmax_of_all_elements_and_of_rounded_values(device):
    x = laid_out((7, 9), [1, 0], device=device)
    assert fuse(ops.argmax)(x).item() == x.argmax().item()
    close = torch.tensor([1.0, 1.001, 0.5], device=device)  # the first two are one bfloat16
    assert fuse(lambda x: ops.argmax(x.to(torch.bfloat16) * 1, 0))(close).item() == 0


def test_an_empty_axis_has_no_extreme_in_pytorch_and_the_identity_in_nvfuser():
    for op in (ops.max, ops.argmin):
        with pytest.raises(FusionError, match=r"axis 1 of \(2, 0\) is empty"):
            fuse(lambda x, op=op: op(x, 1))(randn(2, 0))
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        for op in (fd.ops.max, fd.ops.min, fd.ops.prod):
            fd.add_output(op(x, 1))
    assert [each.tolist() for each in fd.execute([randn(2, 0)])] == [[-INF] * 2, [INF] * 2, [1] * 2]


def test_a_layer_norm_with_its_statistics_is_one_kernel(device):
    @fuse
    def layer_norm(x, weight):
        variance, mean = ops.var_mean(x, [-1], 0, True)
        return (x - mean) * ops.rsqrt(variance + 1e-5) * weight, mean

    x, weight = randn(3, 5, 70, device=device), randn(70, device=device)
    expected = torch.nn.functional.layer_norm(x, [70], weight), x.mean(-1, True)
    torch.testing.assert_close(layer_norm(x, weight), expected)
    assert [segment.scheduler for segment in layer_norm.explain(x, weight).segments] == [
        "normalization"
    ]


def test_softmax_is_contiguous_whatever_its_operand(device):
    x = randn(4, 3, device=device).T
    torch.testing.assert_close(
        fuse(lambda x: ops.softmax(x, 1))(x), x.softmax(1), check_stride=True
    )
