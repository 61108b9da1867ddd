import dataclasses
import re

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from compiler import (
    DataType,
    FusionDefinition,
    FusionError,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
    counters,
)
from compiler.codegen import kernel
from compiler.errors import ScheduleError
from compiler.heuristics import scheduling
from tests.schedules import shuffle_loops, spread_loops
from tests.tensors import cubin_of, laid_out, randn

P = ParallelType


def parallelize(tensor, *kinds):
    for axis, kind in enumerate(kinds):
        tensor.axis(axis).parallelize(kind)


def transpose_through(memory):
    """Threads read a tile along the input's rows, and write it along the output's."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        out = fd.ops.mul(fd.ops.permute(x, [1, 0]), 2.0)
        fd.add_output(out)
        tile = x.cache_after()
        tile.set_memory_type(memory)
        for tensor in (tile, out):
            tensor.split(1, 32).split(0, 32).reorder({2: 1}).split(2, 8)
        parallelize(tile, P.grid_y, P.grid_x, P.unroll, P.block_y, P.block_x)
        parallelize(out, P.grid_x, P.grid_y, P.unroll, P.block_y, P.block_x)
    return fd


def row_sums(dtype=DataType.Float):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=dtype)
        total = fd.ops.sum(x, [1])
        fd.add_output(total)
        total.split(1, 4).split(1, 64)
        partial = total.rfactor([1, 3])
        parallelize(partial, P.grid_x, P.serial, P.block_x, P.vectorize)
        fd.sched.parallelize_like(partial)
        fd.sched.inline_most()
    return fd


@pytest.mark.parametrize("shape", [(64, 96), (45, 70), (1, 5)])
def test_a_transpose_staged_in_shared_memory(shape, device):
    fd, x = transpose_through(MemoryType.shared), randn(*shape, device=device)
    before = counters().launches
    (out,) = fd.manual_execute([x])
    torch.testing.assert_close(out, x.T * 2)
    assert counters().launches == before + 1
    assert "__shared__ float T1_buffer[" in fd.manual_explain([x]).segments[0].source


def test_a_tensor_inlined_into_its_readers_unrolled_loop(device):
    with FusionDefinition() as fd:
        staged = fd.ops.neg(fd.define_tensor([16, 7], contiguity=True))
        fd.add_output(out := fd.ops.add(fd.ops.permute(staged, [1, 0]), 1.0))
        staged.set_memory_type(MemoryType.shared)
        fd.sched.inline_most()
        fd.sched.transform_like(staged)
        staged.axis(1).parallelize(P.block_x)
        out.axis(0).parallelize(P.unroll)
    x = randn(16, 7, device=device)
    torch.testing.assert_close(fd.manual_execute([x])[0], 1 - x.T)


def test_an_axis_of_size_one_that_is_split_twice():
    with FusionDefinition() as fd:
        staged = fd.ops.neg(fd.define_tensor([-1]))
        fd.add_output(out := fd.ops.mul(staged, 3.0))
        out.split(0, 1, False).split(1, 2, False).axis(1).parallelize(P.block_x)
        staged.set_memory_type(MemoryType.local)
        fd.sched.transform_like(out)
        fd.sched.parallelize_like(out)
    assert fd.manual_execute([torch.ones(1)])[0].tolist() == [-3]


def test_registers_cannot_pass_a_value_between_threads():
    with pytest.raises(FusionError, match=r"T1 is computed by one thread .* shared memory"):
        transpose_through(MemoryType.local).manual_execute([randn(64, 64)])


def test_the_host_device_notices_a_missing_barrier(monkeypatch):
    def without_barrier(fusion, **options):
        made = kernel.generate(fusion, **options)
        return dataclasses.replace(made, body=made.body.replace("__syncthreads();", ""))

    monkeypatch.setattr(scheduling, "generate", without_barrier)
    x = randn(64, 64)
    (out,) = transpose_through(MemoryType.shared).manual_execute([x])
    assert not torch.allclose(out, x.T * 2)


@pytest.mark.parametrize("shape", [(5, 1024), (3, 1001), (2, 3), (4, 0)])
def test_a_sum_with_rfactor(shape, device):
    x = randn(*shape, device=device)
    (total,) = row_sums().manual_execute([x])
    torch.testing.assert_close(total, x.double().sum(1).float(), rtol=1e-5, atol=1e-4)


def test_half_precision_partial_sums_stay_in_float32(device):
    x = torch.ones(2, 300 * 256, dtype=torch.bfloat16, device=device)
    assert row_sums(DataType.BFloat16).manual_execute([x])[0].tolist() == [76800, 76800]


def test_both_schedules_compile_for_sm_90a():
    for fd in (transpose_through(MemoryType.shared), row_sums()):
        source = fd.manual_explain([randn(100, 1000)]).segments[0].source
        assert cubin_of(source).startswith(b"\x7fELF")


def test_a_sum_broadcast_back_over_a_row_that_stays_in_registers(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        total = fd.ops.sum(x, [1])
        out = fd.ops.sub(x, fd.ops.broadcast(total, [False, True]))
        fd.add_output(out)
        fd.add_output(total)
        row = x.cache_after()
        total.split(1, 32)
        partial = total.rfactor([1])
        parallelize(partial, P.grid_x, P.serial, P.block_x)
        fd.sched.transform_like(partial)
        fd.sched.parallelize_like(partial)
    assert [axis.parallel for axis in row.get_loop_domain()] == [P.grid_x, P.serial, P.block_x]
    x = randn(7, 100, device=device)
    out, total = fd.manual_execute([x])
    torch.testing.assert_close(total, x.sum(1))
    torch.testing.assert_close(out, x - x.sum(1, keepdim=True))
    assert fd.manual_explain([x]).segments[0].source.count("= T0[") == 1


def unscheduled(fd, *inputs):
    """What `execute` gives, which may not itself be mixed with `manual_execute`."""
    executor, arguments = fd._bind(*inputs)
    return executor.run(arguments)


def run_unless_too_large(fd, inputs):
    try:
        return fd.manual_execute(inputs)
    except ScheduleError as error:
        if "at most" not in str(error):
            raise
    return assume(False)


SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 7, 8]), min_size=3, max_size=3)


@given(data=st.data(), shape=SHAPES, alike=st.booleans())
def test_any_schedule_of_a_staged_tensor_gives_the_same_values(device, data, shape, alike):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1, -1]), fd.define_tensor([-1])
        staged = fd.ops.add(a, b)
        out = fd.ops.mul(fd.ops.permute(staged, [2, 0, 1]), 3.0)
        fd.add_output(out)
        shuffle_loops(data.draw, out)
        spread_loops(data.draw, out, with_grid=True)
        if alike:
            staged.set_memory_type(
                data.draw(st.sampled_from([MemoryType.local, MemoryType.shared]))
            )
            fd.sched.transform_like(out)
            fd.sched.parallelize_like(out)
        else:
            staged.set_memory_type(MemoryType.shared)
            shuffle_loops(data.draw, staged)
            spread_loops(data.draw, staged, with_grid=False)
        if data.draw(st.booleans()):
            fd.sched.inline_most()
    a = laid_out(shape, data.draw(st.permutations(range(3))), device=device)
    b = laid_out(shape[2:], [0], offset=1, device=device)
    (out,) = run_unless_too_large(fd, [a, b])
    torch.testing.assert_close(out, (a + b).permute(2, 0, 1) * 3, rtol=0, atol=0)


@given(data=st.data(), shape=SHAPES, dims=st.sets(st.integers(0, 2), min_size=1).map(sorted))
def test_any_schedule_of_a_sum_counts_each_element_once(device, data, shape, dims):
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.ops.add(fd.define_tensor([-1, -1, -1]), 1.0), dims)
        fd.add_output(total)
        shuffle_loops(data.draw, total)
        spread_loops(data.draw, total, with_grid=True)
        reduced = [i for i, axis in enumerate(total.get_loop_domain()) if axis.is_reduction()]
        if len(reduced) > 1:
            partial = total.rfactor(
                data.draw(st.permutations(reduced))[: data.draw(st.integers(1, len(reduced) - 1))]
            )
            if data.draw(st.integers(0, 3)) == 3:
                fd.sched.parallelize_like(partial)
        if data.draw(st.booleans()):
            total.cache_before()
        if data.draw(st.booleans()):
            fd.sched.inline_most()
    x = laid_out(shape, range(3), device=device)
    (total,) = run_unless_too_large(fd, [x])
    torch.testing.assert_close(total, (x + 1).sum(dims), rtol=0, atol=0)
    torch.testing.assert_close(unscheduled(fd, x)[0], total, rtol=0, atol=0)


def test_rfactor_of_a_whole_axis_and_then_again(device):
    with FusionDefinition() as fd:
        fd.add_output(largest := fd.ops.max(fd.define_tensor([-1] * 4), [1, 2, 3]))
        largest.rfactor([3]).cache_after()
        largest.rfactor([2])
    x = randn(2, 3, 4, 5, device=device)
    torch.testing.assert_close(
        [*fd.manual_validate([x]), *unscheduled(fd, x)], [x.amax([1, 2, 3])] * 2
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.split(0, 0), "at least 1"),
        (lambda t: t.split(5, 2), "axis 5 is out of range"),
        (lambda t: t.merge(0, 1), "cannot merge a reduced axis"),
        (lambda t: t.rfactor([0]), "reduced loops only"),
        (lambda t: t.rfactor([1]), "must leave a reduced loop"),
        (lambda t: parallelize(t, P.serial, P.block_x), "holds at most 1,024"),
        (lambda t: parallelize(t, P.block_y, P.block_y), "two loops on block_y"),
        (lambda t: parallelize(t, P.vectorize), "not its innermost"),
        (lambda t: parallelize(t, P.unroll, P.unroll), "unrolls and vectorizes 8,000"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(mistake, message):
    def attempt():
        with FusionDefinition() as fd:
            total = fd.ops.sum(fd.define_tensor([-1, -1]), [1])
            fd.add_output(total)
            mistake(total)
        fd.manual_execute([randn(4, 2000)])

    with pytest.raises(FusionError, match=message):
        attempt()


def test_inline_at_shares_no_more_loops_than_asked(device):
    def buffer_size(position):
        with FusionDefinition() as fd:
            staged = fd.ops.neg(fd.define_tensor([6, 8]))
            fd.add_output(out := fd.ops.add(staged, 1.0))
            staged.set_memory_type(MemoryType.local)
            out.inner_split(1, 4)
            fd.sched.bounded_transform_backward(out, -1, [fd.fusion.inputs()[0]])
            fd.sched.inline_at(out, position)
        x = randn(6, 8, device=device)
        torch.testing.assert_close(fd.manual_validate([x])[0], 1 - x)
        return int(re.search(r"_buffer\[(\d+)\];", fd.manual_explain([x]).segments[0].source)[1])

    assert [buffer_size(position) for position in (0, 1, 2, -1)] == [48, 8, 4, 1]


def test_an_allocation_domain_sets_an_outputs_strides_and_a_hint_is_owned_up_to():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(out := fd.ops.neg(x))
        out.set_allocation_domain(out.get_logical_domain()[::-1], True)
        x.cache_after(LoadStoreOpType.cp_async)
    x = randn(3, 5)
    for (result,) in (unscheduled(fd, x), fd.manual_execute([x])):
        torch.testing.assert_close(result, (-x).T.contiguous().T, check_stride=True)
    assert "plain loads and stores stand in for cp_async" in str(fd.manual_explain([x]))


@pytest.mark.parametrize(("keeps", "strides"), [(True, (1, 3)), (False, (5, 1))])
def test_a_cache_keeps_its_tensors_allocation_domain_unless_told_not_to(keeps, strides):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, stride_order=[0, 1])
        fd.add_output(fd.ops.neg(x))
        fd.add_output(x.cache_after(propagate_allocation_domain=keeps))
    x = randn(5, 3).T
    negated, cached = fd.manual_execute([x])
    assert cached.stride() == strides
    torch.testing.assert_close((negated, cached), (-x, x))


def test_execute_leaves_a_manual_schedule_aside():
    x = randn(5, 300)
    torch.testing.assert_close(row_sums().execute([x])[0], x.sum(1))


def test_a_scheduler_is_applied_by_name_with_edited_parameters(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.add(x, fd.ops.permute(x, [1, 0])))
    inputs, kinds = [randn(40, 40, device=device)], SchedulerType
    assert fd.sched.find_compatible_schedulers(fd.fusion, inputs) == [
        kinds.pointwise,
        kinds.transpose,
    ]
    assert fd.sched.can_schedule(fd.fusion, kinds.reduction, inputs) == (
        False,
        "the segment has no reduction",
    )
    params = fd.sched.schedule(fd.fusion, kinds.pointwise, inputs)
    params.block = 64
    assert "block (64, 1, 1)" in str(fd.manual_explain(inputs, params))
    torch.testing.assert_close(fd.manual_execute(inputs, params)[0], inputs[0] + inputs[0].T)


@pytest.mark.parametrize("factored", [False, True])
def test_a_reduction_across_blocks_runs_in_a_loop_and_explain_says_so(factored, device):
    with FusionDefinition() as fd:
        fd.add_output(total := fd.ops.sum(fd.define_tensor([-1, -1]), [1]))
        total.split(1, 32)
        parallelize(total, P.grid_y, P.grid_x, P.block_x)
        if factored:
            total.rfactor([2])
    x = laid_out((3, 1000), [0, 1], device=device)
    torch.testing.assert_close(fd.manual_execute([x])[0], x.sum(1))
    assert "a serial loop stands in for grid_x" in str(fd.manual_explain([x]))


def test_parallelize_like_reaches_the_loop_that_rfactor_left(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        total = fd.ops.sum(x, [1])
        fd.add_output(out := fd.ops.sub(x, fd.ops.broadcast(total, [False, True])))
        fd.sched.transform_like(out.split(1, 32))
        total.rfactor([1])
        parallelize(out, P.grid_x, P.serial, P.block_x)
        fd.sched.parallelize_like(out)
    assert [axis.parallel for axis in total.get_loop_domain()] == [P.grid_x, P.block_x]
    x = laid_out((3, 100), [0, 1], device=device)
    torch.testing.assert_close(fd.manual_execute([x])[0], x - x.sum(1, True))


def test_inlined_caches_of_a_bias_and_of_an_updated_input(device):
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        fd.add_output(out := fd.ops.add(x, fd.ops.broadcast(bias, [True, False])), x)
        x.cache_after()
        bias.cache_after()
        fd.sched.transform_like(out.merge(0, 1).split(0, 32))
        parallelize(out, P.grid_x, P.block_x)
        fd.sched.parallelize_like(out)
        fd.sched.inline_most()
    x, bias = randn(5, 70, device=device), randn(70, device=device)
    expected = x + bias
    fd.manual_execute([x, bias])
    torch.testing.assert_close(x, expected)
    assert str(fd.manual_explain([x, bias])).count("(computed where it is used)") == 2


def test_an_empty_loop_may_be_vectorized():
    with FusionDefinition() as fd:
        fd.add_output(total := fd.ops.sum(fd.define_tensor([-1, -1]), [0, 1]))
        total.split(1, 4, False).axis(2).parallelize(P.vectorize)
    assert fd.manual_execute([randn(3, 0)])[0].item() == 0


def test_an_unrolled_loop_may_reach_a_guard_only_through_a_quotient(device):
    with FusionDefinition() as fd:
        fd.add_output(out := fd.ops.reshape(fd.define_tensor([-1, -1]), [1, 3, 1, 2]))
        out.set_loop_domain(out.get_root_domain())
        out.split(0, 2).split(2, 2).broadcast(2).merge(4, 2).merge(3, 1).reorder({0: 1, 1: 0})
        parallelize(out, P.unroll)
    x = randn(2, 3, device=device)
    torch.testing.assert_close(fd.manual_execute([x])[0], x.reshape(1, 3, 1, 2))
