"""The launch program that every call becomes, and what the passes before it save."""

from unittest import mock

import numpy as np
import pytest
import torch

from compiler import counters, fuse, ops, pipeline
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.launch.memory import plan_memory
from compiler.launch.program import Extern, Program, Slot, View
from compiler.runtime.arrays import PyTorch
from compiler.runtime.runner import link
from tests.tensors import randn


def launches(fused, *arguments):
    fused(*arguments)
    before = counters().launches
    fused(*arguments)
    return counters().launches - before


def test_explain_prints_the_program():
    x, w = np.ones((4, 8), np.float32), np.ones((8, 2), np.float32)
    program = fuse(lambda x, w: ops.sin(x) @ w).explain(x, w).program
    kinds = [line.split(" = ")[-1].split()[0] for line in program.splitlines()[1:]]
    assert kinds == ["allocate", "launch", "allocate", "extern", "free", "return"]


def test_a_kernel_writes_over_an_intermediate_that_nothing_reads_again(device):
    x, w = randn(16, 8, device=device), randn(8, 8, device=device)
    fused = fuse(lambda x, w: ops.relu(x @ w))
    assert "in the memory of" in fused.explain(x, w).program
    torch.testing.assert_close(fused(x, w), (x @ w).relu())


@pytest.mark.parametrize(
    "after",
    [lambda h: (h + 1, h), lambda h: (h + h.T,), lambda h: (h - h[0],), lambda h: (h + 1, h[1:])],
    ids=["returned", "transposed", "broadcast", "viewed"],
)
def test_an_intermediate_that_is_still_needed_keeps_its_memory(after, device):
    x = randn(8, 8, device=device)
    fused = fuse(lambda x: after(x @ x))
    assert "in the memory of" not in fused.explain(x).program
    torch.testing.assert_close(fused(x), after(x @ x))


def test_an_argument_is_never_written_over(device):
    x = randn(64, device=device)
    original = x.clone()
    fuse(lambda x: x + 1)(x)
    assert torch.equal(x, original)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_kernel_reads_a_view_of_a_view_that_has_been_freed(is_copied, device):
    x = randn(32, device=device)
    with mock.patch.object(pipeline, "plan", wraps=pipeline.plan) as planning:
        fuse(lambda x: x + 1)(x[:8])
    add_one = pipeline.plan(*planning.call_args.args).assembled
    whole, middle, inner = (Slot(ArraySpec(DataType.Float, (n,), (1,))) for n in (32, 16, 8))
    steps, (result,) = add_one.inlined([inner])
    # Only a call of the library needs the middle one as an array.
    others = [Extern(torch.clone, (middle,), (Slot(),))] if is_copied else []
    steps = (View(middle, whole, 4), View(inner, middle, 8), *others, *steps)
    run = link(plan_memory(Program((whole,), steps, (result,))), PyTorch.holding(x))
    torch.testing.assert_close(run(x), [x[12:20] + 1])


def test_a_repeated_matmul_runs_once(device):
    x, w = randn(16, 8, device=device), randn(8, 8, device=device)
    fused = fuse(lambda x, w: ops.sin(x) @ w + ops.cos(ops.sin(x) @ w))
    assert launches(fused, x, w) == 3
    torch.testing.assert_close(fused(x, w), x.sin() @ w + (x.sin() @ w).cos())


def test_repeated_arithmetic_is_done_once_in_a_kernel():
    (segment,) = fuse(lambda x: ops.sin(x) * ops.sin(x)).explain(randn(8)).segments
    assert segment.ops == ("sin", "mul")


def test_equal_outputs_keep_memory_of_their_own(device):
    x = randn(8, 8, device=device)
    first, second = fuse(lambda x: (x @ x, x @ x))(x)
    first += 1
    torch.testing.assert_close(second, x @ x)


def test_two_draws_of_random_numbers_are_not_merged(device):
    x = randn(256, device=device)
    assert fuse(lambda x: ops.rand_like(x) - ops.rand_like(x))(x).abs().max() > 0


def test_parameters_apply_when_an_updated_argument_overlaps_another(device):
    def accumulate(x, y):
        x += y

    memory = randn(65, device=device)
    expected = memory[:-1] + memory[1:]
    fused = fuse(accumulate).with_params({0: {"block": 64}})
    explanation = fused.explain(memory[:-1], memory[1:])
    assert explanation.segments[0].params["block"] == 64
    assert "extern copy" in explanation.program
    fused(memory[:-1], memory[1:])
    torch.testing.assert_close(memory[:-1], expected)


def test_one_setting_prints_the_ir_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("FUSETUNE_DUMP_IR", "1")
    fuse(lambda x: x - ops.sum(x, 1, True)).explain(randn(4, 8))
    printed = capsys.readouterr().err
    names = [
        line[len("=== after ") : -len(" ===")] for line in printed.splitlines() if "===" in line
    ]
    assert (names[0], names[-1]) == ("trace", "plan memory")
    assert names.index("concretize") < names.index("segment") < names.index("schedule")
    assert "block_x" in printed.split("after schedule")[1]
