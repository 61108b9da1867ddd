"""The window schedulers' rules must fit their own limits, for any depthwise convolution."""

from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st

from autotune.workloads.images import depthwise_backward
from autotune.workloads.memory_bound_suites import channels_last
from autotune.workloads.workload import dense
from compiler import DataType
from compiler.heuristics.registry import accepting
from tests.tensors import problems_for


@given(
    taps=st.sampled_from([2, 3, 5, 7, 8]),
    stride=st.integers(1, 3),
    sides=st.tuples(*[st.sampled_from([7, 8, 14, 28, 30, 56, 75, 112])] * 2),
    channels=st.sampled_from([3, 48, 113, 256]),
    layout=st.sampled_from([dense, channels_last]),
    dtype=st.sampled_from([DataType.BFloat16, DataType.Float]),
)
@example(7, 1, (28, 28), 48, dense, DataType.BFloat16)
def test_the_rule_for_each_gradient_can_be_scheduled(taps, stride, sides, channels, layout, dtype):
    counts = [(side + taps // 2 * 2 - taps) // stride + 1 for side in sides]
    specs = [replace(layout(32, channels, *each), dtype=dtype) for each in (counts, sides)]

    def gradients(*given):
        return [depthwise_backward(*given, (taps, stride, taps // 2), n) for n in (False, True)]

    for problem in problems_for(gradients, [*specs, dense(channels, 1, taps, taps, dtype=dtype)]):
        for scheduler in accepting(problem)[:1]:
            rule = scheduler.default(problem)
            assert scheduler.space(problem).why_invalid(rule) is None
            scheduler.schedule(problem, rule)
