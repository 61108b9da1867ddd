import operator

import numpy as np
import pytest
import torch

from compiler import FusionDefinition, FusionError, counters, fuse, ops
from tests.tensors import laid_out, randn


def updating(function, *shapes):
    """A definition that writes `function`'s result over its first input."""
    with FusionDefinition() as fd:
        inputs = [fd.define_tensor(shape) for shape in shapes]
        fd.add_output(function(fd.ops, *inputs), inputs[0])
    return fd


def test_an_optimizer_step_updates_its_state_in_one_kernel_and_keeps_its_strides(device):
    def step(weight, mean, grad):
        mean *= 0.5
        mean += grad
        weight -= mean

    state = [laid_out((5, 37), [0, 1], padding=n, device=device) for n in (3, 0, 0)]
    expected, before = [each.clone() for each in state], counters().launches
    gaps = state[0].as_strided((5, 3), (40, 1), 37).clone()
    step(*expected)
    assert fuse(step)(*state) is None
    torch.testing.assert_close(state, expected)
    assert counters().launches == before + 1
    torch.testing.assert_close(state[0].as_strided((5, 3), (40, 1), 37), gaps)


@pytest.mark.parametrize(
    ("ours", "eager"),
    [
        (lambda o, x: o.sub(x, o.slice(x, [0, 0], [1, 300])), lambda x: x - x[:1]),
        (lambda o, x: o.add(x, o.permute(x, [1, 0])), lambda x: x + x.T),
        (lambda o, x: o.permute(x, [1, 0]), lambda x: x.T.clone()),
        (lambda o, x: o.pad(x, [1, -1]), lambda x: torch.nn.functional.pad(x, [1, -1])),
        (lambda o, x: o.sub(x, o.max(x, 0, True)), lambda x: x - x.amax(0)),
    ],
)
def test_every_read_sees_the_old_values(ours, eager, device):
    x = randn(300, 300, device=device)
    expected = eager(x)
    assert updating(ours, [-1, -1]).execute([x]) == []
    torch.testing.assert_close(x, expected)


def test_two_inputs_swap(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(b, a)
        fd.add_output(a, b)
    a, b = torch.zeros(999, device=device), torch.ones(999, device=device)
    fd.execute([a, b])
    assert (a.unique().tolist(), b.unique().tolist()) == ([1], [0])


def test_inputs_that_overlap_only_in_a_later_call(device):
    fd, memory = updating(lambda o, x, y: o.add(x, y), [-1], [-1]), randn(8000, device=device)
    for start in (4000, 4, 0):
        x, y = memory[start : start + 4000], memory[:4000]
        expected, fallback = x + y, fd.explain([x, y]).segments[-1].fallback
        assert ("another input overlaps it" in (fallback or "")) == (start < 4000)
        fd.execute([x, y])
        torch.testing.assert_close(x, expected)


def test_a_result_that_is_also_returned_is_the_inputs_memory_and_so_is_the_input():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        new = fd.ops.add(x, 1.0)
        fd.add_output(new)
        fd.add_output(new, x)
        fd.add_output(x)
        fd.add_output(fd.ops.permute(x, [0]))
        fd.add_output(new)
    x = torch.zeros(3)
    first, itself, old, last = fd.execute([x])
    assert first is itself is x is last
    assert (x.tolist(), old.tolist()) == ([1] * 3, [0] * 3)


def test_a_fused_function_returns_its_updated_argument_and_views_of_it():
    @fuse
    def bump(x):
        x += x[0]
        return x, x.T, x * 2

    x = np.array([[1, 2], [3, 4]], np.float16)
    same, flipped, doubled = bump(x)
    assert same is x
    assert np.shares_memory(flipped, x)
    assert (flipped.tolist(), doubled.tolist()) == ([[2, 4], [4, 6]], [[4, 8], [8, 12]])


def test_a_view_from_before_an_update_sees_it():
    def stale(x):
        row = x[0]
        x += 1
        return ops.neg(row)

    assert fuse(stale)(torch.tensor([[1.0, 2], [3, 4]])).tolist() == [-2, -3]


def test_autograd_notices_the_update():
    weight, x = randn(3).requires_grad_(), randn(3)
    loss = (weight * x).sum()
    updating(lambda o, x: o.neg(x), [-1]).execute([x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 4).expand(3, 4), "its elements share memory"),
        (torch.ones(6).as_strided((3, 4), (1, 1)), "its elements share memory"),
        (np.frombuffer(bytes(48), np.float32).reshape(3, 4), "read-only"),
    ],
)
def test_memory_that_cannot_be_written_is_refused(x, message):
    with pytest.raises(FusionError, match=message):
        updating(lambda o, x: o.neg(x), [-1, -1]).execute([x])


def test_a_result_of_another_size_and_a_racing_manual_schedule_are_refused():
    with pytest.raises(FusionError, match=r"size \(5,\) over an input of size \(4,\)"):
        updating(lambda o, x: o.pad(x, [0, 1]), [-1]).execute([randn(4)])
    with pytest.raises(FusionError, match="old values are read elsewhere"):
        updating(lambda o, x: o.permute(x, [1, 0]), [-1, -1]).manual_execute([randn(4, 4)])


def test_overlapping_arguments_are_refused_only_where_eager_code_would_see_the_change(device):
    def both(x, y):
        x += 1
        y *= 2

    def reads_after(x, y):
        x += 1
        return y * 1

    memory = torch.ones(4, 6, device=device)
    for function in (both, reads_after):
        with pytest.raises(
            FusionError, match=r"shares memory with argument \d, which is then read"
        ):
            fuse(function)(memory[:, :4], memory[:, 2:])
    fuse(both)(memory[:, :3], memory[:, 3:])
    fuse(operator.iadd)(memory[1:], memory[:-1])
    assert memory[:, 0].tolist() == memory[:, 5].tolist() == [2, 4, 4, 4]


def test_contiguous_is_a_view_where_pytorchs_is():
    x = randn(3, 4)
    same, copied = fuse(lambda x: (x.contiguous(), x.T.contiguous()))(x)
    assert same.data_ptr() == x.data_ptr() != copied.data_ptr()
    torch.testing.assert_close(copied, x.T.contiguous(), check_stride=True)
    with pytest.raises(FusionError, match="a reshape of an argument cannot be changed"):
        fuse(lambda x: operator.iadd(x.contiguous(), 1))(x)


def test_a_view_of_an_intermediate_may_change_if_that_is_not_used_again():
    def program(x, returns_base):
        base = x * 2
        flat = base.reshape(-1)
        flat += 1
        return base if returns_base else flat

    torch.testing.assert_close(fuse(program)(randn(2, 3), False), program(randn(2, 3), False))
    with pytest.raises(FusionError, match="since changed in place"):
        fuse(program)(randn(2, 3), True)


@pytest.mark.parametrize("vector", [1, 8])
def test_an_update_beside_a_reshaped_reader_takes_any_parameters(vector, device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        new = fd.ops.add(x, y)
        fd.add_output(fd.ops.neg(fd.ops.reshape(new, [-1, 2])))
        fd.add_output(new, x)
    x, y = randn(9, 12, device=device), randn(12, device=device)
    expected = x + y
    (negated,) = fd.execute([x, y], params={0: {"vector": vector}})
    torch.testing.assert_close((x, negated), (expected, -expected.reshape(-1, 2)))
