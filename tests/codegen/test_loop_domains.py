"""A loop domain may hold axes that its tensor does not have."""

import re

import pytest
import torch

from compiler import DataType, FusionDefinition, FusionError, IterDomain, MemoryType, counters
from compiler import ParallelType as P
from tests.tensors import randn


def negation(rank=2):
    fd = FusionDefinition()
    out = fd.ops.neg(fd.define_tensor([-1] * rank))
    fd.add_output(out)
    return fd, out


def test_all_ids_finds_the_axes_made_from_an_extra_one_in_dependency_order(device):
    fd, t = negation()
    i0, i1 = t.get_logical_domain()
    x = IterDomain.new_broadcast()
    t.set_loop_domain([i0, i1, x])
    *_, outer, inner = t.split(2, 4).get_loop_domain()
    _, merged, _ = t.merge(1, 2).get_loop_domain()
    assert t.all_ids() == [i0, i1, x, outer, inner, merged]
    data = randn(3, 5, device=device)
    torch.testing.assert_close(fd.manual_execute([data])[0], -data)


def test_broadcast_adds_an_axis_to_the_loops_and_not_to_the_tensor():
    fd, t = negation()
    t.split(0, 2).broadcast(1).broadcast(-1)
    assert [axis.is_broadcast() for axis in t.get_loop_domain()] == [
        False,
        True,
        False,
        False,
        True,
    ]
    assert set(t.get_loop_domain()) <= set(t.all_ids())
    assert fd.manual_execute([torch.ones(3, 2)])[0].tolist() == [[-1, -1]] * 3


@pytest.mark.parametrize("steps", range(4))
def test_setting_a_loop_domain_to_itself_changes_and_loses_nothing(steps):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 100])
        fd.add_output(t := fd.ops.slice(x, [0, 1], [7, 99]))
    transforms = [
        lambda: t.set_loop_domain([*x.get_loop_domain(), IterDomain.new_broadcast()]),
        lambda: t.split(2, 3).split(1, 8).merge(0, 3),
        lambda: t.axis(2).parallelize(P.block_x),
    ]
    for transform in transforms[:steps]:
        transform()
    before = t.get_loop_domain(), t.all_ids(), fd.fusion.print_math()
    t.set_loop_domain(t.get_loop_domain())
    assert (t.get_loop_domain(), t.all_ids(), fd.fusion.print_math()) == before
    data = randn(9, 100)
    torch.testing.assert_close(fd.manual_execute([data])[0], data[:7, 1:99])


def test_a_loop_domain_that_misses_an_axis_names_it():
    _, t = negation()
    i0, i1 = t.get_logical_domain()
    with pytest.raises(
        FusionError, match=re.escape(f"misses the axis {i1}, which is logical axis 1")
    ):
        t.set_loop_domain([i0])
    _, outer, inner = t.split(1, 4).get_loop_domain()
    with pytest.raises(FusionError, match=re.escape(f"misses the axis {inner}")):
        t.set_loop_domain([i0, outer])
    assert t.get_loop_domain() == [i0, outer, inner]


def test_a_loop_domain_that_holds_an_axis_and_its_split_names_it():
    _, t = negation(rank=1)
    (whole,) = t.get_logical_domain()
    with pytest.raises(FusionError, match=re.escape(f"holds both the axis {whole} and a part")):
        t.set_loop_domain([whole, *t.split(0, 4).get_loop_domain()])


def test_only_a_broadcast_may_be_extra():
    fd, t = negation(rank=1)
    stranger = fd.define_tensor([5]).axis(0)
    with pytest.raises(FusionError, match=re.escape(f"{stranger} does not walk this tensor")):
        t.set_loop_domain([t.axis(0), stranger])


@pytest.mark.parametrize("size", [100, -1])
@pytest.mark.parametrize("vector", [None, 4])
def test_a_slice_on_its_inputs_axis(size, vector, device):
    with FusionDefinition() as fd:
        t0 = fd.define_tensor([size], contiguity=True)
        fd.add_output(t1 := fd.ops.slice(t0, [1], [99]))
        t1.set_loop_domain(t0.get_logical_domain())
        assert t1.get_loop_domain() == t0.get_logical_domain()
        if vector:
            t1.split(0, vector).axis(1).parallelize(P.vectorize)
        t1.axis(0).parallelize(P.block_x)
    x = randn(100, device=device)
    torch.testing.assert_close(fd.manual_execute([x])[0], x[1:99])
    assert f"block ({100 // (vector or 1)}, 1, 1)" in str(fd.manual_explain([x]))


@pytest.mark.parametrize("staged", [False, True])
def test_a_slice_plus_a_broadcast_on_the_inputs_loops_is_one_kernel(staged, device):
    with FusionDefinition() as fd:
        t0, t1 = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        n = fd.define_scalar(DataType.Int)
        t2 = fd.ops.slice(t0, [0, n], t0.shape())
        t3 = fd.ops.broadcast(t1, [False, True])
        fd.add_output(t4 := fd.ops.add(t2, t3))
        i0, i1 = t0.get_loop_domain()
        t1.set_loop_domain([i0, IterDomain.new_broadcast()])
        for tensor in (t2, t3, t4):
            tensor.set_loop_domain([i0, i1])
        if staged:
            t2.set_memory_type(MemoryType.local)
        i0.parallelize(P.grid_x)
        i1.parallelize(P.block_x)
    a, b = randn(6, 40, device=device), randn(6, device=device)
    for start in (3, 0, 17):
        before = counters().launches
        torch.testing.assert_close(fd.manual_execute([a, b, start])[0], a[:, start:] + b[:, None])
        assert counters().launches == before + 1


def test_a_reshape_on_its_inputs_split_axes(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(out := fd.ops.neg(fd.ops.reshape(x, [4, 3, -1])))
        out.set_loop_domain(x.split(1, 4).get_loop_domain())
        out.axis(2).parallelize(P.block_x)
    data = randn(6, 10, device=device)
    torch.testing.assert_close(fd.manual_execute([data])[0], -data.reshape(4, 3, 5))


def test_a_sum_of_a_slice_on_the_inputs_loops_counts_only_the_slice(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 20])
        fd.add_output(total := fd.ops.sum(fd.ops.slice(x, [0, 3], [5, 18]), [1]))
        total.set_loop_domain(x.get_loop_domain())
        total.axis(1).parallelize(P.block_x)
    data = randn(5, 20, device=device)
    torch.testing.assert_close(fd.manual_execute([data])[0], data[:, 3:18].sum(1))


def test_a_borrowed_axis_must_cover_the_tensor():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(padded := fd.ops.pad(x, [1, 1]))
        padded.set_loop_domain(x.get_loop_domain())
    with pytest.raises(FusionError, match="does not cover it: an axis of 12"):
        fd.manual_execute([randn(10)])
    assert fd.execute([torch.ones(2)])[0].tolist() == [0, 1, 1, 0]
