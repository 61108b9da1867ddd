"""Which pointwise and transpose kernels start before the kernel ahead of them has ended."""

import pytest

from autotune.workloads.workload import dense
from compiler.heuristics.registry import accepting
from tests.tensors import H100, problems_for


@pytest.mark.parametrize("program", [lambda x: x + 1, lambda x: x + x.T], ids=["add", "transpose"])
@pytest.mark.parametrize(("side", "is_short"), [(1024, True), (4096, False)])
def test_only_a_short_kernel_gives_up_restrict_to_start_early(program, side, is_short):
    (problem,) = problems_for(program, [dense(side, side)], H100)
    scheduler = accepting(problem)[0]
    (kernel,) = scheduler.schedule(problem, scheduler.default(problem)).kernels
    assert kernel.is_dependent_launch == ("wait_for_prior_launch();" in kernel.body) == is_short
    assert any(each.is_restricted for each in kernel.parameters) != is_short
