"""Random mixes of our ops, views, writes and PyTorch's calls guard the cutting into regions."""

import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._functorch.aot_autograd import aot_function

from compiler.frontend.torch_backend import tracing
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.options import Options
from tests.torch_backend.comparing import assert_like_eager

STEPS = {
    "add": lambda a, b: a + b,
    "scale": lambda a, b: a * 0.5,
    "clone": lambda a, b: a.clone(),
    "ones": lambda a, b: torch.ones_like(a),
    "centre": lambda a, b: a - b.mean(0),
    "transpose": lambda a, b: a.t(),
    "row": lambda a, b: a[1:2].expand(4, 4),
    "cat": lambda a, b: torch.cat([a[1:], b[:1]]),
    "product": lambda a, b: a @ b,
    "cumsum": lambda a, b: a.cumsum(0),
    "sort": lambda a, b: a.sort(1).values,
    "index_add": lambda a, b: a.index_add(0, torch.arange(4) // 2, b),
    "pool": lambda a, b: torch.nn.functional.avg_pool2d(a[None], 3, 1, 1)[0],
    "roll": lambda a, b: a.roll(1, 1),
    "complex": lambda a, b: torch.view_as_real(
        torch.view_as_complex(a.contiguous().view(4, 2, 2)) * 1j
    ).flatten(1),
    "unknown call": lambda a, b: a.kthvalue(2).values.expand(4, 4),
    "unknown view": lambda a, b: a.unfold(0, 4, 1)[0],
}
WRITES = {
    "add_": lambda a, b: a.add_(b.clone()),
    "row copy_": lambda a, b: a[0].copy_(b[1].clone()),
    "index_copy_": lambda a, b: a.index_copy_(0, torch.arange(2), b[2:].clone()),
}
places = st.integers(0, 30)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(
        st.tuples(st.sampled_from([*STEPS, *WRITES]), places, places), min_size=3, max_size=14
    ),
    st.lists(places, min_size=1, max_size=3),
)
def test_a_random_graph_does_as_eager_does(steps, returned):
    def function(*inputs):
        values = list(inputs)
        for name, a, b in steps:
            other = values[-1 - b % len(values)]
            if name in WRITES:
                WRITES[name](inputs[a % 3], other)
            else:
                values.append(STEPS[name](values[-1 - a % len(values)], other))
        return [values[-1], *(values[each % len(values)] for each in returned)]

    compiled = aot_function(
        function, **tracing.settings(functools.partial(CompiledGraph, options=Options(strict=True)))
    )
    inputs = [torch.randn(4, 4, dtype=torch.float64) for _ in range(3)]
    assert_like_eager(function, *inputs, compiled=compiled)
