import ml_dtypes
import numpy as np
import pytest
import torch

from compiler import FusionDefinition, FusionError, counters, fuse, ops
from tests.tensors import randn

matmul = fuse(lambda a, b: a @ b)
linear = fuse(lambda x, w, b=None: ops.linear(x, w, b))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("k", [0, 1, 6])
def test_matmul_takes_all_of_pytorchs_shapes(k, device):
    for left in [(k,), (4, k), (1, k), (3, 4, k), (2, 1, 4, k)]:
        for right in [(k,), (k, 5), (k, 1), (3, k, 5)]:
            a, b = randn(*left, device=device), randn(*right, device=device)
            torch.testing.assert_close(matmul(a, b), a @ b)
            assert [each.scheduler for each in matmul.explain(a, b).segments] == ["expr_eval"]


@pytest.mark.parametrize("static", [False, True])
def test_a_definition_takes_them_with_static_and_symbolic_sizes(static, device):
    for left in [(32,), (4, 32), (1, 32), (3, 4, 32), (2, 1, 4, 32)]:
        for right in [(32,), (32, 5), (32, 1), (3, 32, 5)]:
            a, b = randn(*left, device=device), randn(*right, device=device)
            with FusionDefinition() as fd:
                fd.add_output(fd.ops.matmul(*(fd.from_pytorch(x, static) for x in (a, b))))
            torch.testing.assert_close(fd.execute([a, b])[0], a @ b)
            (only,) = fd.explain([a, b]).segments
            assert (only.scheduler, only.ops) == ("expr_eval", ("matmul",))
            assert "no_op" in only.refusals


@pytest.mark.parametrize("k", [0, 1, 6])
def test_our_own_kernel_multiplies_integers_of_all_those_shapes(k, device):
    by_hand = {0: {"unroll": 1}}  # which picks the scheduler that a GPU gets anyway

    def whole(*shape):
        return (randn(*shape) * 9).to(torch.int32)

    for left in [(k,), (4, k), (2, 1, 4, k)]:
        for right in [(k,), (k, 5), (3, k, 5)]:
            a, b = whole(*left), whole(*right)
            result = matmul.with_params(by_hand)(a.to(device), b.to(device))
            torch.testing.assert_close(result.cpu(), a @ b)
        x, w, b = whole(*left), whole(5, k), whole(5)
        result = linear.with_params(by_hand)(*(each.to(device) for each in (x, w, b)))
        torch.testing.assert_close(result.cpu(), x @ w.T + b)


def test_only_an_output_with_no_elements_is_no_work(device):
    a, b, before = randn(0, 3, device=device), randn(3, 5, device=device), counters().launches
    assert matmul(a, b).shape == (0, 5)
    assert counters().launches == before
    (empty,), (total,) = matmul.explain(a, b).segments, fuse(ops.sum).explain(b).segments
    assert (empty.scheduler, total.scheduler) == ("no_op", "reduction")
    assert "no_op" in total.refusals


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (3, 2, 4), (0,)])
def test_linear_is_one_segment(leading, device):
    x, w, b = (randn(*shape, device=device) for shape in [(*leading, 6), (5, 6), (5,)])
    for arguments in [(x, w), (x, w, b)]:
        torch.testing.assert_close(linear(*arguments), torch.nn.functional.linear(*arguments))
        assert len(linear.explain(*arguments).segments) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32])
def test_numpy_products_keep_their_dtype(dtype):
    x, w = np.arange(6).reshape(2, 3), np.arange(12).reshape(4, 3)
    result = linear(x.astype(dtype), w.astype(dtype), np.ones(4, dtype))
    assert result.dtype == dtype
    assert result.tolist() == [[6, 15, 24, 33], [15, 51, 87, 123]]


def test_autocast_changes_nothing_in_a_definition_which_has_its_own_dtypes():
    a = randn(4, 4).requires_grad_()
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.matmul(*[fd.define_tensor([4, 4])] * 2))
    with torch.autocast("cpu"):
        (result,) = fd.execute([a])
    torch.testing.assert_close(result, a @ a)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((randn(2, 3), randn(4, 5)), r"\(2, 3\) and \(4, 5\): the inner size K is 3 .* 5"),
        ((randn(), randn(4, 3)), "0-d operand"),
        ((randn(2, 3), randn(4, 3).half()), "one dtype throughout, but got float32 and float16"),
        ((randn(2, 3), randn(4, 3), randn(3)), "bias of size"),
    ],
)
def test_a_bad_product_says_what_is_wrong(arguments, message):
    with pytest.raises(FusionError, match=message):
        linear(*arguments)


@pytest.mark.parametrize(
    "total",
    [
        lambda ops, a, b: ops.linear(a, b),
        lambda ops, a, b: ops.einsum("mk,nk->mn", a, b),
        lambda ops, a, b: ops.permute(ops.matmul(b, ops.permute(a, [1, 0])), [1, 0]),
    ],
)
def test_a_matmul_of_8_bit_floats_is_scaled_before_it_is_rounded(total, device):
    a, b = (torch.full((4, 1024), n, device=device).to(torch.float8_e4m3fn) for n in (200.0, 1.0))

    def scaled(ops, a, b):
        return ops.mul(ops.cast(total(ops, a, b), torch.float32), 0.5)

    with FusionDefinition() as fd:
        fd.add_output(scaled(fd.ops, fd.from_pytorch(a), fd.from_pytorch(b)))
    for result in (fuse(lambda a, b: scaled(ops, a, b))(a, b), *fd.execute([a, b])):
        assert (result == a.float()[0].sum() / 2).all()
    stored = fuse(lambda a, b: total(ops, a, b))(a, b)
    assert (stored.dtype, stored.float().unique().tolist()) == (a.dtype, [448])


def test_a_sum_of_8_bit_floats_is_scaled_before_it_is_rounded(device):
    halves = fuse(lambda a: (ops.sum(a).to(torch.float32) / 2, (ops.cumsum(a, 0) / 64)[-1]))
    results = halves(torch.full([16], 256.0, device=device).to(torch.float8_e4m3fn))
    assert [each.item() for each in results] == [2048, 64]
