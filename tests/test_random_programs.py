"""Random graphs, shapes, strides and schedules: kernels, the evaluator and PyTorch must agree."""

import re

import numpy as np
import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

from compiler import DataType, FusionDefinition, MemoryType, ParallelType
from compiler.errors import ScheduleError
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import HOST, Problem
from compiler.heuristics.registry import accepting
from compiler.ir.evaluate import evaluate
from compiler.ir.strides import same_strides
from compiler.passes.concretize import concretize
from compiler.pipeline import plan, prepare
from compiler.runtime.arguments import describe_call
from compiler.runtime.arrays import PyTorch
from tests.programs import (
    ANY,
    AROUND_REDUCTIONS,
    COLLECTIVES,
    ONE_KERNEL,
    UNORDERED,
    WINDOWS,
    programs,
)
from tests.schedules import shuffle_loops, spread_loops
from tests.tensors import segments_of


def assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0)


def draw_params(draw, fusion, arguments):
    """For each segment, any point of any scheduler that takes it."""
    params = {}
    for number, each in enumerate(segments_of(fusion, describe_call(arguments).arguments, HOST)):
        problem = Problem(each.fusion, HOST)
        scheduler = draw(st.sampled_from(accepting(problem)))
        space = scheduler.space(problem)
        point = {knob.name: draw(st.sampled_from(knob.values)) for knob in space.knobs}
        if point and space.why_invalid(point) is None:
            params[number] = point
    return params


@given(program=programs())
def test_the_evaluator_agrees_with_pytorch(program):
    arguments = program.arguments()
    described = describe_call(arguments).arguments
    fusion = concretize(trace(program.fused().__wrapped__, described).fusion, described)
    arrays = [PyTorch(None).download(x) if torch.is_tensor(x) else x for x in arguments]
    for result, expected in zip(evaluate(fusion, arrays), program.expected, strict=True):
        np.testing.assert_array_equal(result, PyTorch(None).download(expected), strict=True)


@given(data=st.data())
def test_a_fused_function_gives_pytorchs_values(device, data):
    program = data.draw(programs(device))
    assert_equal(program.fused()(*program.arguments()), program.expected)


KINDS = {
    "any": {"rules": ANY},
    "reductions": {"rules": AROUND_REDUCTIONS},
    "collectives": {"rules": COLLECTIVES},
    "windows": {"rules": WINDOWS, "ranks": (4, 3, 4, 5), "dtypes": [torch.float32, torch.bfloat16]},
}


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_a_definition_is_right_with_any_parameters_and_updates_in_place(kind, device, data):
    program = data.draw(programs(device, in_place=True, **KINDS[kind]))
    (fd, handles), arguments = program.definition(), program.arguments()
    params = draw_params(data.draw, fd._fusion, arguments)
    note(params)
    assert_equal(fd.validate(arguments, params=params), program.returned(handles))
    inputs = [number for number, step in enumerate(program.steps) if not step]
    for target, new in program.updates.items():
        assert_equal([arguments[inputs.index(target.number)]], [program[new]])


@pytest.mark.parametrize("kind", ["reductions", "windows"])
@given(data=st.data())
def test_the_passes_for_large_tensors_keep_values_and_strides(kind, device, as_if_large, data):
    program = data.draw(programs(device, in_place=True, **KINDS[kind]))
    (fd, handles), arguments = program.definition(), program.arguments()
    described = describe_call(arguments).arguments
    promised = concretize(fd._fusion, described).outputs
    prepared = prepare(fd._fusion, described).outputs
    assert [each.strides for each in prepared] == [each.strides for each in promised]
    made = plan(fd._fusion, described, HOST, {}, bool).fusion.outputs
    for old, new in zip(promised, made, strict=True):  # a view of an intermediate is made dense
        assert old.is_view or not old.size or same_strides(old.shape, old.strides, new.strides)
    assert_equal(fd.validate(arguments), program.returned(handles))


@given(data=st.data())
def test_complex_numbers_are_moved_and_summed_with_any_parameters(device, data):
    program = data.draw(programs(device, UNORDERED, dtypes=[torch.complex64, torch.complex128]))
    (fd, _), arguments = program.definition(), program.arguments()
    params = draw_params(data.draw, fd._fusion, arguments)
    note(params)
    assert_equal(fd.validate(arguments, params=params), program.expected)


@given(program=programs(in_place=True))
def test_repr_makes_the_same_definition(program):
    (fd, handles), scope = (
        program.definition(),
        {"FusionDefinition": FusionDefinition, "DataType": DataType},
    )
    exec(repr(fd), scope)
    with FusionDefinition() as rebuilt:
        scope["nvfuser_fusion"](rebuilt)
    arguments = program.arguments()
    assert str(rebuilt.explain(arguments)) == str(fd.explain(arguments))
    results, first = rebuilt.execute(arguments), fd.execute(program.arguments())
    assert_equal(results, program.returned(handles))
    assert [each.stride() for each in results] == [each.stride() for each in first]


@given(data=st.data())
def test_any_valid_manual_schedule_gives_the_evaluators_values(device, data):
    program = data.draw(programs(device, ONE_KERNEL))
    (fd, handles), draw = program.definition(), data.draw
    tensors = {handles[ref.number]._value: handles[ref.number] for ref in program.tensors()}
    outputs = {handles[ref.number]._value for ref in program.outputs}
    for value, tensor in tensors.items():
        if value.definition is None or not (value in outputs or draw(st.booleans())):
            continue
        if value not in outputs or draw(st.integers(0, 5)) == 5:
            tensor.set_memory_type(
                draw(st.sampled_from([MemoryType.shared] * 3 + [MemoryType.local]))
            )
        if tensor.has_root() and draw(st.booleans()):
            borrow(tensor)
        if draw(st.integers(0, 3)) == 3:
            tensor.broadcast(draw(st.integers(0, len(tensor.get_loop_domain()))))
        if tensor.get_loop_domain():
            shuffle_loops(draw, tensor)
            spread_loops(draw, tensor, with_grid=value in outputs and not tensor.uses())
    if draw(st.booleans()):
        fd.sched.inline_most()
    arguments = program.arguments()
    try:
        loops = str(fd.manual_explain(arguments))
    except ScheduleError:
        assume(False)
    # NVRTC can take minutes over longer ones.
    assume(all(int(size) <= 40 for size in re.findall(r"(\d+):(?:unroll|vectorize)", loops)))
    assert_equal(fd.manual_validate(arguments), program.expected)


def borrow(tensor):
    """Walk a tensor on its operand's axes, unless those have been given to threads already."""
    root = tensor.get_root_domain()
    if all(axis.parallel is ParallelType.serial for axis in root):
        try:
            tensor.set_loop_domain(root)
            # The operand keeps its own axes, so this one works on fresh parts of them.
            for place in range(len(root)):
                tensor.split(2 * place, 2)
        except ScheduleError:
            assume(False)
