"""Records of times that follow a formula, so that the right answer is known."""

from autotune.records.folder import OK, Records, Trial, about
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.problem import HOST
from compiler.heuristics.registry import candidates
from compiler.heuristics.schedulers import pointwise
from tests.tensors import problem_for, randn


def negate(x):
    return -x


def double(x):
    return x * 2


def by_size(size, params):
    """Blocks of 512 are best for over 100,000 elements, and blocks of 64 for fewer."""
    return 10.0 if params["block"] == (512 if size > 100_000 else 64) else 13.0


SIZES = [round(1000 * 1.35**n) for n in range(12)] + [round(3e5 * 1.2**n) for n in range(12)]


def record(results, time_of=by_size, sizes=SIZES, programs=(negate, double), workload="made_up"):
    records = Records(results, HOST)
    for number, size in enumerate(sizes):
        problem = problem_for(programs[number % len(programs)], randn(size), target=HOST)
        points = [
            p for p in candidates(problem) if (p.params["vector"], p.params["unroll"]) == (4, 1)
        ]
        description = about(problem, ProblemFeatures.of(problem), len(candidates(problem)))
        for point in points:
            trial = Trial(
                "pointwise", pointwise.VERSION, point.params, OK, time_of(size, point.params)
            )
            records.add_trial(problem, workload, trial, description)
