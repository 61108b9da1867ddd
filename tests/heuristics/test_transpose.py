from unittest import mock

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from compiler import fuse, ops
from compiler.heuristics.schedulers import pointwise, transpose
from compiler.runtime.build.recipes import cubin_recipe
from tests.tensors import laid_out, problem_for, randn

SIZES = st.sampled_from([64, 8, 9, 33, 67, 72, 130, 3, 531])
PROGRAMS = {
    "copy": lambda o, x, y: y.mT.contiguous(),
    "add": lambda o, x, y: x + y.mT,
    "both layouts": lambda o, x, y: (x + y.mT, y - x.mT),
    "slices": lambda o, x, y: x[:, 1:] + y.mT[:, :-1] * y[0, 0, 1:, None],
    "cat": lambda o, x, y: o.cat([x, y.mT], 1),
    "flattened": lambda o, x, y: y.mT.reshape(2, -1) + x.reshape(2, -1),
}


def scheduler_for(function, *arguments):
    (segment,) = fuse(function).explain(*arguments).segments
    return segment.scheduler


def test_it_is_chosen_exactly_when_operands_disagree_on_the_innermost_axis():
    x, images = randn(64, 64), randn(2, 16, 9, 9)
    assert scheduler_for(lambda x: x + x.T, x) == "transpose"
    assert (
        scheduler_for(lambda x: ops.stride_order(ops.relu(x), [3, 0, 2, 1]), images) == "transpose"
    )
    assert scheduler_for(lambda x: x.permute(0, 2, 3, 1).reshape(-1), images) == "transpose"
    assert scheduler_for(lambda x: x.T + x.T, x) == "pointwise"
    assert scheduler_for(lambda x: x + x[:, :1], x) == "pointwise"
    assert scheduler_for(lambda x: x.permute(1, 0, 2, 3).contiguous(), images) == "pointwise"


@given(data=st.data(), name=st.sampled_from(list(PROGRAMS)), rows=SIZES, columns=SIZES)
def test_any_tile_on_any_sizes_gives_the_same_values(device, data, name, rows, columns):
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32, torch.int8, torch.float64]))
    gaps = st.sampled_from([0, 0, 1, 8])
    x, y = (
        laid_out(shape, range(3), data.draw(gaps), data.draw(gaps), dtype=dtype, device=device)
        for shape in ((2, rows, columns), (2, columns, rows))
    )

    def program(x, y):
        return PROGRAMS[name](ops, x, y)

    problem = problem_for(program, x, y)
    assume(transpose.why_declined(problem) is None)
    with mock.patch.object(pointwise, "LARGE", data.draw(st.sampled_from([0, 0, 0, 2**20]))):
        space, params = transpose.space(problem), transpose.default(problem)
    assert space.why_invalid(params) is None
    for knob in space.knobs:
        changed = {
            **params,
            knob.name: data.draw(st.sampled_from([params[knob.name]] * 4 + [*knob.values])),
        }
        is_tiny = changed["tile_in"] * changed["tile_out"] < changed["threads"]  # slow on the host
        params = params if is_tiny or space.why_invalid(changed) else changed
    results = fuse(program).with_params({0: params})(x, y)
    torch.testing.assert_close(results, PROGRAMS[name](torch, x, y), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 17, 35, 35), (2, 11, 5, 72), (2, 9, 3, 2, 13)])
@pytest.mark.parametrize("vector", [1, 8])
def test_short_rows_share_a_tile_with_those_that_follow_them(shape, vector, device):
    def program(o, x):
        swapped = x.permute(0, *range(x.ndim - 1, 0, -1))
        return o.cat([swapped, -swapped], -1).contiguous()

    x = randn(*shape, dtype=torch.bfloat16, device=device)
    features = transpose.features(problem_for(lambda x: program(ops, x), x))
    assert features["across"] > 2 * shape[1]
    params = {"tile_in": 16, "tile_out": 128, "vector_in": vector, "vector_out": vector}
    result = fuse(lambda x: program(ops, x)).with_params({0: params})(x)
    assert torch.equal(result, program(torch, x))


def test_more_transposed_operands_than_shared_memory_holds(device):
    parts = [randn(70, 66, dtype=torch.float64, device=device) + n for n in range(9)]
    x = randn(66, 70, dtype=torch.float64, device=device)
    result = fuse(lambda x, *parts: sum((part.T for part in parts), x))(x, *parts)
    torch.testing.assert_close(result, sum((part.T for part in parts), x))


@pytest.mark.parametrize("shape", [(1024, 1024), (129, 9001), (1001, 1067)])
def test_it_compiles_for_sm_90a(shape):
    problem = problem_for(lambda x: x.T.contiguous(), randn(*shape, dtype=torch.half))
    (kernel,) = transpose.schedule(problem, transpose.default(problem)).kernels
    assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


@pytest.mark.parametrize("width", [8, 11])
def test_groups_of_channels_share_a_tile(width, device):
    def program(x, scales):
        groups = x.permute(0, 3, 1, 2).reshape(2, 6, 8, 9, width)
        return (groups * scales).contiguous()

    x, scales = randn(2, 9, width, 48, device=device), randn(2, 6, 1, 9, 1, device=device)
    features = transpose.features(problem_for(program, x, scales))
    assert (features["along"], features["across"]) == (48, 9 * width)
    assert torch.equal(fuse(program)(x, scales), program(x, scales))
