"""One plan for many sizes: wherever its guards hold, it must give the evaluator's values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

from compiler import fuse
from compiler.errors import ProgramError, ScheduleError
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import accepting
from compiler.ir.array_spec import ArraySpec
from compiler.ir.evaluate import evaluate
from compiler.ir.guards import Guards
from compiler.ir.symbols import value_at
from compiler.passes.concretize import concretize
from compiler.pipeline import PlanRequest
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import PyTorch, as_dtype
from compiler.runtime.generalizing import History
from compiler.runtime.patterns import Pattern
from compiler.runtime.runner import link
from tests.sized_programs import sized_programs

# Around the ends of buckets and capacities, with some that the programs have as constants.
SMALL = [2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 31, 33, 63, 64, 65]
LONG = [96, 127, 128, 129, 255, 256, 257, 513, 767, 769, 1024, 1025, 2049, 4100]
HUGE = [20_001, 65_536, 3_000_001, 2**31 + 8]  # only planned for, and never run
MOST_ELEMENTS = 400_000
MOST_HOST_THREADS = 2**19  # in a launch. Drawn parameters may ask for millions, which take minutes.


def specs_of(arrays):
    return [ArraySpec(as_dtype(each.dtype), tuple(each.shape), each.stride()) for each in arrays]


def fixed(program, arrays):
    """The program at the sizes of some arrays, or None if it is too large to evaluate quickly."""
    specs = specs_of(arrays)
    fusion = concretize(trace(program.function(), specs).fusion, specs)
    inner = [
        op.inputs[0].shape[-1] * op.output.size // 64 for op in fusion.operations() if op.is_matmul
    ]
    return (
        fusion if max(*inner, *(each.size for each in fusion.tensors())) < MOST_ELEMENTS else None
    )


def assert_right(results, fusion, arrays):
    download = PyTorch(None).download
    for result, wanted in zip(results, evaluate(fusion, [*map(download, arrays)]), strict=True):
        np.testing.assert_array_equal(download(result), wanted, strict=True)


def is_quick(plan, sizes, device):
    def threads(kernel):
        return math.prod([*(value_at(n, sizes) for n in kernel.numbers[:3]), *kernel.block])

    return device != "cpu" or all(threads(k) <= MOST_HOST_THREADS for k in plan.program.kernels)


def any_params(draw, plan):
    """For some segments, any point of any scheduler that takes them."""
    params = {}
    for number, segment in enumerate(plan.segments):
        with Guards(plan.guards.examples).recording():
            problem = Problem(segment.fusion, plan.target).typical
        space = draw(st.sampled_from(accepting(problem))).space(problem)
        point = {knob.name: draw(st.sampled_from(knob.values)) for knob in space.knobs}
        if point and not space.why_invalid(point) and not space.mainloop(point):
            params[number] = point
    return params


def check_one_plan(draw, program, device, is_built=lambda _: False):
    """Plans a program once, and runs it at many sizes. Returns how many the guards admitted."""
    library = PyTorch.holding(torch.empty(1, device=device))
    a, b = draw(st.sampled_from(SMALL + LONG + HUGE)), draw(st.sampled_from(SMALL + LONG[:4]))
    assume(a ** str(program.inputs[0].axes).count("a") < 2**40)
    first = draw(st.sampled_from([(11, b), (11, 13), (11, 11)]))
    earlier, specs = (specs_of(program.arguments(*each, "meta")) for each in (first, (a, b)))
    general, sizes = History.after(History.after(None, earlier), specs).generalized(specs)
    try:
        with Guards(sizes).recording() as guards:
            fusion = trace(program.function(), general).fusion
        request = PlanRequest(fusion, general, device_of(library).target, assumed=guards.conditions)
        plan = request.plan(sizes, is_built)
    except ProgramError:
        with pytest.raises(ProgramError):  # then these sizes are wrong, or beyond a limit
            PlanRequest(
                trace(program.function(), specs).fusion, specs, device_of(library).target
            ).plan({}, is_built)
        assume(False)
    if draw(st.booleans()):
        params = any_params(draw, plan)
        try:
            plan = PlanRequest(
                fusion, general, request.target, params, request.allows_tf32, request.assumed
            ).plan(sizes, is_built)
        except ScheduleError:  # they suit the example's sizes, and not its formulas
            assume(False)
    note(f"{sizes=}, {[each.params for each in plan.choices]}")
    pattern = Pattern(library, dict(enumerate(general)), {}, plan.guards.conditions)
    is_admitted, read, run = pattern.test(list(pattern.arrays)), pattern.reader(), None
    assert is_admitted(program.arguments(a, b, "meta"))
    near = [(n, b) for n in (a, a - 1, a + 1, a - 8, a + 8, b, 2, 64) if 0 < n < HUGE[0]]
    pairs = st.tuples(st.sampled_from(SMALL + LONG), st.sampled_from([b, b, *SMALL]))
    admitted = 0
    for pair in dict.fromkeys([*near, *draw(st.lists(pairs, min_size=8, max_size=8))]):
        shapes = program.arguments(*pair, "meta")
        if not is_admitted(shapes) or not (reference := fixed(program, shapes)):
            continue
        if is_quick(plan, dict(zip(pattern.symbols, read(shapes), strict=True)), device):
            note(f"at {pair}")
            run = run or link(plan.program, library, symbols=pattern.symbols)
            arrays = program.arguments(*pair, device)
            assert_right(run(read(arrays), *arrays), reference, arrays)
            admitted += 1
    return admitted


@given(data=st.data(), program=sized_programs())
def test_a_plan_is_right_wherever_its_guards_hold(device, data, program):
    assume(check_one_plan(data.draw, program, device))


@given(
    program=sized_programs(),
    pairs=st.lists(st.tuples(*[st.sampled_from([0, 1, *SMALL])] * 2), min_size=3, max_size=4),
)
def test_a_fused_function_is_right_as_its_sizes_change(device, program, pairs):
    fused = fuse(program.function())
    for pair in pairs:
        arrays = program.arguments(*pair, device)
        try:
            reference = fixed(program, arrays)
        except (ProgramError, ZeroDivisionError) as error:
            with pytest.raises(type(error)):
                fused(*arrays)
        else:
            if reference:
                assert_right(fused(*arrays), reference, arrays)
