"""The axis map decides what may fuse. Its oracle is a trial lowering, with every check on."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import assume, given

from compiler import FusionDefinition, fuse, ops
from compiler.codegen import lowering
from compiler.codegen.lowering import lower
from compiler.errors import ScheduleError
from compiler.heuristics.problem import H100, HOST, Problem
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.reduction import kernels, placement
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import Tiling
from compiler.passes.segments import single_segment
from compiler.pipeline import prepare
from compiler.runtime.arguments import describe_call
from tests.programs import AROUND_REDUCTIONS, JOINING, programs
from tests.tensors import randn


def uncut(program):
    definition, _ = program.definition()
    fusion = prepare(definition._fusion, describe_call(program.arguments()).arguments)
    segments = single_segment(fusion, keep_schedule=False)
    assume(segments and any(output.size for output in segments[0].outputs))
    return segments[0].fusion


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except ScheduleError:
        return False
    return True


def without_analysis(rows):
    staged = [*rows.reductions, *(each for each in rows.fusion.outputs if each.size)]
    if not all(map(rows.align, staged)):
        raise ScheduleError("no loops")
    return SimpleNamespace(staged=list(dict.fromkeys(staged)), hoisted=[], stageable=list)


def lower_on_trial(fusion):
    """With two sizes of block, since with one a neighbour's row may be in reach by luck."""
    for rows in (1, 4):
        with mock.patch.object(kernels, "place", without_analysis):
            _, (launch,) = kernels.schedule(fusion, Tiling(4, rows, vector=1), H100)
        lower(launch.fusion, is_proven=False)


def assert_same_verdict(fusion, by_analysis, by_trial):
    """Lowering cannot always simplify the divisions that a reshape leaves, and then refuses."""
    has_reshape = any(op.name == "reshape" for op in fusion.operations())
    assert by_analysis == by_trial or (by_analysis and has_reshape)


@given(program=programs(rules=AROUND_REDUCTIONS, in_place=True))
def test_reductions_fuse_where_a_trial_lowering_succeeds(program):
    fusion = uncut(program)
    assume(succeeds(Rows.of, fusion))
    rows = Rows.of(fusion)
    assume(rows.size and not rows.is_two_way and rows.group == 1)
    verdicts = succeeds(placement.place, rows), succeeds(lower_on_trial, fusion)
    assert_same_verdict(fusion, *verdicts)


@given(program=programs(rules=JOINING, in_place=True))
def test_an_update_is_made_in_place_where_a_trial_lowering_finds_no_race(program):
    problem = Problem(uncut(program), HOST)
    assume(problem.fusion.updates() and len({each.shape for each in problem.fusion.outputs}) == 1)
    assume(len(pointwise.walks(problem.fusion)) <= 1)
    scheduled = pointwise.scheduled(problem.fusion, pointwise.default(problem))
    verdicts = pointwise.why_declined(problem) is None, succeeds(lower, scheduled, False)
    assert_same_verdict(problem.fusion, *verdicts)


def test_rows_that_lie_in_another_order_fuse_through_a_reshape(device):
    def centred(x):
        return x - ops.max(x, 2).reshape(-1).reshape(7, 5, 1)

    x = randn(5, 7, 33, device=device).permute(1, 0, 2)
    assert len(fuse(centred).explain(x).segments) == 1
    torch.testing.assert_close(fuse(centred)(x), x - x.amax(2, True))


def test_a_neighbours_result_is_read_from_memory(device):
    def shifted(x):
        sums = ops.sum(x, 1, True)
        return x - ops.cat([sums[1:], sums[:1]], 0)

    x = randn(4, 33, device=device)
    assert len(fuse(shifted).explain(x).segments) == 2
    torch.testing.assert_close(fuse(shifted)(x), x - x.sum(1, True).roll(-1, 0))


def test_each_kernel_is_lowered_once():
    def two_norms(x):
        x = x * ops.rsqrt(ops.sum(x * x, 1, True))
        return ops.softmax(x.T, 1)

    with mock.patch.object(lowering, "_Lowering", wraps=lowering._Lowering) as runs:
        segments = fuse(two_norms).explain(randn(64, 96)).segments
    assert runs.call_count == sum(each.source.count("__global__") for each in segments) > 1


@pytest.mark.parametrize("reduces", [False, True])
def test_an_output_in_another_nest_reads_an_input_before_it_is_updated(reduces, device):
    """The `cat` has a static size and the input a dynamic one, so their predicates differ."""
    with FusionDefinition() as fd:
        one, old = fd.define_tensor([1, 1]), fd.define_tensor([1, -1])
        new = fd.ops.cat([one] * 8, 1)
        fd.add_output(fd.ops.add(new, old))
        fd.add_output(fd.ops.add(new, fd.ops.sum(new, [0])) if reduces else new, old)
    one, old = torch.full((1, 1), 3.0, device=device), randn(1, 8, device=device)
    expected = old + 3
    assert len(fd.explain([one, old]).segments) == 1
    torch.testing.assert_close(fd.execute([one, old]), [expected])
    assert old.tolist() == [[6.0 if reduces else 3.0] * 8]
