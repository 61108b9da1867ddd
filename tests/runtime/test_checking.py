"""The one rule of `validate` and the tuner passes right results, and fails wrong ones."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from autotune.measure.data import Inputs
from autotune.workloads.workload import Workload, dense
from compiler import DataType, FusionDefinition, fuse, ops
from compiler.frontend.fuse import trace
from compiler.ir.evaluate import evaluate
from compiler.ir.tf32 import Tf32
from compiler.pipeline import prepare
from compiler.runtime.arguments import describe_call
from compiler.runtime.arrays import NumPy, PyTorch
from compiler.runtime.checking import Checker
from tests.tensors import randn

F = torch.nn.functional


def centred(m, x, w):
    return x - m.sum(x, 1, True) / x.shape[1]


def normalized(m, x, w):
    x = centred(m, x, w)
    return x * m.rsqrt(m.sum(x * x, 1, True) / x.shape[1] + 1e-30)


# Each takes `ops` or `torch`, the value so far, and a square matrix of standard normal values.
STEPS = {
    "gelu": lambda m, x, w: (ops if m is ops else F).gelu(x),
    "gelu's tail": lambda m, x, w: (ops if m is ops else F).gelu(m.tanh(x) - 4),
    "silu": lambda m, x, w: (ops if m is ops else F).silu(x),
    "tanh": lambda m, x, w: m.tanh(x),
    "sin": lambda m, x, w: m.sin(m.tanh(x) * 3),
    "gate": lambda m, x, w: x * w[0],
    "residual": lambda m, x, w: x + x * w[1],
    "mask": lambda m, x, w: m.where(x * w[0] > 0, x, x * 0.5),
    "softmax": lambda m, x, w: m.softmax(m.tanh(x) * 3, 1),
    "centred": centred,
    "normalized": normalized,
    "matmul": lambda m, x, w: x @ w / 8,
    "cumsum": lambda m, x, w: m.cumsum(x, 1) / 8,
    "transposed gate": lambda m, x, w: x * m.sum(w * w, 0) / w.shape[0],
}
ENDINGS = {
    "rows": lambda m, x: x,
    "sums": lambda m, x: m.sum(x * x, 1, True),
    "columns": lambda m, x: m.sum(x, 0, True),
    "a loss": lambda m, x: m.sum(x * x).reshape(1, 1) / 1024,
}


@given(data=st.data())
def test_right_results_pass_and_spoiled_ones_fail_on_random_programs(data, device):
    def pick(options):
        return data.draw(st.sampled_from(list(options)))

    dtype = pick([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    steps = data.draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4, unique=True))
    ending, rounds, rows, width = pick(ENDINGS), pick([False, True]), pick([3, 64]), pick([24, 301])
    scale = 1.0 if dtype is torch.float16 else pick([1.0, 1e-6, 30.0])

    def program(m, x, w):
        for step in steps:
            x = STEPS[step](m, x, w)
            x = x.to(torch.float32).to(w.dtype) if rounds and dtype.itemsize == 2 else x
        return ENDINGS[ending](m, x) * scale

    x, w = randn(rows, width).to(device, dtype), randn(width, width).to(device, dtype)
    library = PyTorch(0 if device == "cuda" else None)
    described = describe_call([x, w]).arguments
    fusion = prepare(trace(lambda x, w: program(ops, x, w), described).fusion, described)
    inputs = [library.download(x), library.download(w)]
    (expected,), result = evaluate(fusion, inputs), fuse(lambda x, w: program(ops, x, w))(x, w)
    check = Checker(fusion, [expected], library, lambda: inputs).why_wrong
    exact = program(torch, x.double(), w.double())
    # A result that is mostly its own rounding error, as the sum of a centred row is, shows nothing.
    assume((program(torch, x, w).double() - exact).norm() < 0.005 * exact.norm())
    assert check([result]) is None
    assert check([exact.to(dtype)]) is None

    if result.abs().max() > torch.finfo(dtype).smallest_normal:
        spoiled = result.clone()
        spoiled[rows // 2 % len(result)] = 1e9
        for wrong in (spoiled, result * 0, result * 1.1):
            assert "differs" in check([wrong])


def checker(function, *arrays, allows_tf32=Tf32.NOWHERE):
    described = describe_call(arrays).arguments
    fusion = prepare(trace(function, described).fusion, described, allows_tf32)
    expected = evaluate(fusion, arrays)
    return Checker(fusion, expected, NumPy(None), lambda: arrays).why_wrong, expected[0].copy()


@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_the_tuners_first_result_may_have_no_wild_element(scale):
    specs = [dense(2048, 64, dtype=DataType.Float)]
    inputs = Inputs(Workload.of("", lambda x: ops.tanh(x) * scale, *specs).concretized(), specs)
    right = np.tanh(*inputs.on(NumPy(None))) * np.float32(scale)
    for place, value in [(slice(2), 1e9), ((7, 7), np.nan), ((7, 7), np.inf), (slice(None), 0)]:
        wrong = right.copy()
        wrong[place] = value
        assert inputs.checker(NumPy(None)).why_wrong([wrong]) is not None
    assert inputs.checker(NumPy(None)).why_wrong([right]) is None


def test_validate_tells_a_small_loss_from_none_and_passes_the_tail_of_gelu(device):
    x = (randn(64, 64, device=device) / 16).bfloat16()
    with FusionDefinition() as loss:
        squares = loss.ops.mul(*[loss.from_pytorch(x)] * 2)
        loss.add_output(loss.ops.cast(loss.ops.div(loss.ops.sum(squares), 4096.0), x.dtype))
    assert loss.validate([x], [x.square().mean()])[0].item() == pytest.approx(0.004, abs=3e-4)
    with pytest.raises(AssertionError, match="should be 0"):
        loss.validate([x], [x.new_zeros(())])
    x = randn(64, 64, device=device)
    with FusionDefinition() as tail:
        tail.add_output(tail.ops.gelu(tail.ops.sub(tail.from_pytorch(x), 4.0)))
    torch.testing.assert_close(tail.validate([x]), [F.gelu(x - 4)])


def test_neither_large_rows_nor_a_masks_fill_hide_an_error():
    x = randn(8, 64).numpy()
    check, right = checker(lambda x: x * 2, x * np.logspace(-9, 9, 8, dtype=np.float32)[:, None])
    right[0] = 0
    assert check([right]) is not None
    check, right = checker(lambda x: ops.where(x > 0.5, x * 2, -1e30), x)
    assert check([np.where(right > 0, 0, right)]) is not None


def test_only_a_comparison_that_rounding_can_tip_may_go_either_way():
    x = np.array([[1.0, 3.0, 3.0000002], [1.0, 3.0, 2.0]], np.float32)
    for function in (
        lambda x: ops.argmax(ops.log(x), 1),
        lambda x: ops.topk(ops.log(x), 1)[1][:, 0],
    ):
        check, _ = checker(function, x)
        assert [check([np.array(e)]) is None for e in ([1, 1], [2, 1], [2, 2])] == [
            True,
            True,
            False,
        ]
    check, _ = checker(lambda x: ops.where(ops.exp(x) > 20.085537, x, 0), x)
    assert check([x * np.float32([0, 1, 1]) * (x != 2)]) is check([x * 0]) is None
    assert check([x]) is not None


def test_one_step_among_float16s_subnormals_is_no_error():
    check, right = checker(lambda x: x / 3, np.full(100, 37 * 2.0**-24, np.float16))
    assert check([right + np.float16(2**-24)]) is None
    assert check([right + np.float16(2**-23)]) is not None


def wide(x):
    return x.to(DataType.Float)


@pytest.mark.parametrize(
    ("function", "dtype", "allows_tf32", "is_coarse"),
    [
        (lambda x: wide(x @ x), ml_dtypes.bfloat16, False, True),
        (lambda x: wide(ops.sum(x, 0).to(DataType.BFloat16)) * 2, np.float32, False, True),
        (lambda x: x @ x, np.float32, True, True),
        (lambda x: x @ x, np.float32, False, False),
        (lambda x: wide(ops.max(x, 0)), ml_dtypes.bfloat16, False, False),
        (lambda x: ops.sum(wide(x), 0), ml_dtypes.bfloat16, False, False),
    ],
)
def test_a_wide_output_is_only_as_exact_as_what_was_rounded_on_its_way(
    function, dtype, allows_tf32, is_coarse
):
    check, right = checker(
        function, randn(8, 8).numpy().astype(dtype), allows_tf32=Tf32(int(allows_tf32))
    )
    passed = [check([right * np.float32(1 + error)]) is None for error in (1e-6, 2**-8, 0.1)]
    assert passed == [True, is_coarse, False]


def test_a_program_so_chaotic_that_anything_would_pass_must_match_closely():
    check, right = checker(lambda x: ops.tan(ops.exp(x + 20)), randn(64).numpy())
    assert check([right]) is None
    assert "one rounding can change it at will" in check([right * 0])


def test_a_near_tie_allows_another_place_and_no_wild_value():
    x, table = np.float32([[1, 3, 3.0000002], [1, 3, 2]]), np.float32([5, 6, 7])
    check, _ = checker(lambda x: ops.argmax(ops.log(x), 1) + 10, x)
    assert [check([np.array([e, 11])]) is None for e in (11, 12, 10**6)] == [True, True, False]
    check, _ = checker(lambda x, table: table[ops.argmax(ops.log(x), 1)], x, table)
    verdicts = [check([np.float32([e, 6])]) is None for e in (6, 7, 1e9, np.nan)]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize("function", [lambda z: ops.sum(z * z, 1), lambda z: (z * z) @ z])
def test_complex_sums_are_checked(function):
    check, right = checker(function, randn(32, 32).numpy() * np.complex64(1 + 2j))
    assert check([right]) is None
    assert check([right * np.complex64(1.1)]) is not None
