import dataclasses

import numpy as np
import pytest
import torch

from compiler import DataType, FusionDefinition, FusionError, compute_tensor_descriptor
from compiler.ir.ops.catalog import OPS
from tests.tensors import randn

D = DataType


def test_one_definition_serves_any_sizes(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=D.Half)
        scale = fd.define_scalar()
        bias = fd.define_tensor([1, -1], dtype=D.Half)
        fd.add_output(fd.ops.mul(fd.ops.add(x, bias), scale))
    for rows, columns in [(3, 8), (1, 1), (0, 4), (17, 5)]:
        x = randn(rows, columns, dtype=torch.half, device=device)
        bias = randn(1, columns, dtype=torch.half, device=device)
        torch.testing.assert_close(fd.execute([x, 3, bias]), [(x.float() + bias.float()) * 3])


def test_a_column_major_matmul_operand(device):
    with FusionDefinition() as fd:
        a = fd.define_tensor([-1, -1], contiguity=True, dtype=D.Half, stride_order=[0, 1])
        b = fd.define_tensor([-1, -1], contiguity=True, dtype=D.Half)
        fd.add_output(fd.ops.matmul(a, b))
    x, y = randn(8, 4).half().to(device).T, randn(8, 16).half().to(device)
    torch.testing.assert_close(fd.execute([x, y]), [x @ y])
    (segment,) = fd.explain([x, y]).segments
    assert (segment.scheduler, segment.ops, segment.source) == ("expr_eval", ("matmul",), None)
    assert segment.refusals["pointwise"] == "matmul is not elementwise"


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda ops, half, whole: ops.add(half, half), D.Float),
        (lambda ops, half, whole: ops.neg(half), D.Float),
        (lambda ops, half, whole: ops.relu(half), D.Half),
        (lambda ops, half, whole: ops.silu(half), D.Half),
        (lambda ops, half, whole: ops.clamp(half, 0.0, None), D.Half),
        (lambda ops, half, whole: ops.sum(half, [0]), D.Half),
        (lambda ops, half, whole: ops.where(ops.gt(half, 0), half, 0.0), D.Half),
        (lambda ops, half, whole: ops.where(ops.gt(half, 0), 3.0, 5.0), D.Double),
        (lambda ops, half, whole: ops.mul(whole, 2.5), D.Double),
        (lambda ops, half, whole: ops.mul(whole, 2), D.Int32),
        (lambda ops, half, whole: ops.div(whole, whole), D.Int32),
        (lambda ops, half, whole: ops.truediv(whole, whole), D.Float),
        (lambda ops, half, whole: ops.sin(whole), D.Float),
        (lambda ops, half, whole: ops.sum(whole, dim=0), D.Int),
    ],
)
def test_result_dtypes_are_nvfusers(build, dtype):
    with FusionDefinition() as fd:
        half, whole = (fd.define_tensor([-1], dtype=each) for each in (D.Half, D.Int32))
        assert build(fd.ops, half, whole).dtype() is dtype


def test_integer_div_truncates_and_mod_takes_the_dividends_sign(device):
    with FusionDefinition() as fd:
        x, two = fd.define_tensor([-1], dtype=D.Int), fd.define_scalar(2)
        for op in (fd.ops.div, fd.ops.mod, fd.ops.remainder):
            fd.add_output(op(x, two))
    results = fd.execute([torch.tensor([-7, 7], device=device)])
    assert [each.tolist() for each in results] == [[-3, 3], [-1, 1], [1, 1]]


def test_an_input_can_be_an_output_and_a_result_can_be_added_twice():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(randn(2, 3))
        doubled = fd.ops.add(x, x)
        for output in (doubled, x, doubled):
            fd.add_output(output)
    x = randn(4, 5)
    torch.testing.assert_close(fd.execute([[x]]), [x * 2, x, x * 2])


def test_parameters_by_hand():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    x, params = randn(1000), {0: {"vector": 2, "unroll": 4}}
    torch.testing.assert_close(fd.execute([x], params=params), [-x])
    assert "ft::load<2>" in fd.explain([x], params=params).segments[0].source


def test_tensor_descriptors():
    assert compute_tensor_descriptor([2, 1, 3], [12, 2, 4]) == ([True, False, None], [2, 0, 1])
    assert compute_tensor_descriptor([4, 5], [0, 1]) == ([None, True], [1, 0])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([randn(2, 4)], "has 3 inputs, but got 1"),
        ([randn(2, 4).double(), randn(2, 4), 1], "input 0 was defined as float32, but got float64"),
        ([randn(4), randn(2, 4), 1], r"input 0 was defined with shape \[-1, 4\], but got \(4,\)"),
        ([randn(2, 5), randn(2, 5), 1], r"shape \[-1, 4\], but got \(2, 5\)"),
        ([randn(4, 2).T, randn(2, 4), 1], r"input 0 has strides \(1, 2\)"),
        ([randn(2, 4), randn(3, 4), 1], r"test_definition.py:\d+: add .* axis 0 is 2 .* and 3"),
        ([randn(2, 4), randn(1, 4), 1], "stretches only if define_tensor declares"),
        ([randn(2, 4), 1, 1], "input 1 was defined as a tensor"),
        ([randn(2, 4), randn(2, 4), 1.5], "scalar of dtype int64, but got 1.5"),
        ([randn(2, 4), np.ones((2, 4), "f4"), 1], "one library and on one device"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, message):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, 4], contiguity=True), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.mul(fd.ops.add(a, b), fd.define_scalar(D.Int)))
    with pytest.raises(FusionError, match=message):
        fd.execute(inputs)


def test_mistakes_in_a_definition_are_raised_at_the_call():
    fd, other = FusionDefinition(), FusionDefinition()
    with pytest.raises(NotImplementedError, match="no outputs"):
        fd.execute([])
    with pytest.raises(TypeError, match="holds ints"):
        fd.define_tensor([2.0])
    with pytest.raises(FusionError, match="not a permutation"):
        fd.define_tensor([2, 2], stride_order=[0, 0])
    with pytest.raises(FusionError, match="axis 0 is 2 on one side and 3"):
        fd.ops.add(fd.define_tensor([2]), fd.define_tensor([3]))
    with pytest.raises(FusionError, match="another FusionDefinition"):
        fd.ops.neg(other.define_tensor([2]))


def test_the_printed_ir_shows_symbolic_sizes():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, 1, 8]), fd.define_scalar(D.Float)
        fd.add_output(fd.ops.sum(fd.ops.mul(x, scale), [2]))
    assert fd.fusion.print_math().splitlines() == [
        "T0: float32[i?, b1, i8] = input",
        "s1: float32 = input",
        "T2: float32[i?, b1, i8] = mul(T0, s1)",
        "T3: float32[i?, b1, r8] = sum(T2, dims=[2])",
        "return T3",
    ]


def test_repr_is_a_script_that_needs_only_two_names():
    with FusionDefinition() as fd:
        x = fd.define_tensor(sizes=[4, 6], strides=[1, 4], dtype=D.Half)
        rows, nan = fd.define_scalar(D.Int), fd.define_scalar(float("nan"), D.Float)
        variance, _ = fd.ops.var_mean(fd.ops.cast(x, torch.float32), [0], keepdim=True)
        padded = fd.ops.pad(fd.ops.gelu(variance, "tanh"), [1, 0], float("-inf"))
        fd.add_output(fd.ops.stride_order(fd.ops.full([rows, x.size(1)], nan, D.Float), [0, 1]))
        fd.add_output(padded)
    inputs = [randn(6, 4, dtype=torch.half).T, 3]
    expected = fd.execute(inputs)
    scope = {"FusionDefinition": FusionDefinition, "DataType": D}
    exec(str(fd), scope)
    with FusionDefinition() as rebuilt:
        scope["nvfuser_fusion"](rebuilt)
    torch.testing.assert_close(rebuilt.execute(inputs), expected, equal_nan=True, check_stride=True)
    assert repr(rebuilt) == repr(fd)


def test_validate_returns_the_outputs_and_notices_a_wrong_reference(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))
        fd.add_output(fd.ops.argmax(x, 1))
    x = randn(20, 3000, device=device)
    total, place = x.exp().sum(1), x.argmax(1)
    torch.testing.assert_close(fd.validate([x]), [total, place])
    fd.validate([x], [total.double(), place])
    for wrong in ([total * 1.001, place], [total, place + 1], [total[1:], place], [total]):
        with pytest.raises(AssertionError, match="output"):
            fd.validate([x], wrong)


def test_validate_notices_a_kernel_that_disagrees_with_the_evaluator(monkeypatch):
    monkeypatch.setitem(OPS, "cosh", dataclasses.replace(OPS["cosh"], cuda="sinh({a})"))
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cosh(fd.define_tensor([-1])))
    with pytest.raises(FusionError, match=r"output 0 differs in 2 of 2 elements: at \(0,\)"):
        fd.validate([torch.zeros(2)])
