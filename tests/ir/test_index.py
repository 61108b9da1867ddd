import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.codegen.tiles import safe_iterations
from compiler.ir.domain import IterDomain, LoopDomain
from compiler.ir.index import Index, Predicate, Variable
from compiler.ir.solver import solve_for_loops, solve_from_loops
from compiler.ir.symbols import Dynamic


def value(index, point):
    def of(atom):
        if isinstance(atom, Variable):
            return point[atom]
        dividend = value(atom.dividend, point)
        assert dividend >= 0
        return dividend // int(atom.divisor)

    return int(index.constant + sum(c * of(atom) for atom, c in index.terms.items()))


def test_contiguous_axes_need_no_division():
    flat, n = Index.of(Variable("m", Dynamic(210))), Dynamic(7)
    rows, columns = divmod(flat, n)
    planes, rows = divmod(rows, Dynamic(5))
    assert planes * (5 * n) + rows * n + columns == flat


def test_lanes_share_a_quotient_only_if_the_row_length_allows():
    thread, lane = Variable("t", 128), Variable("v", 8, is_lane=True)
    flat = Index.of(thread) * 8 + Index.of(lane)
    assert divmod(flat, Dynamic(24))[1].slope(lane) == 1
    assert divmod(flat, Dynamic(20))[1].slope(lane) is None


def test_arithmetic_on_a_dynamic_size_stays_dynamic():
    n = Dynamic(12)
    results = [n + 1, 1 + n, n * 2, 2 * n, n - 2, 20 - n, n // 5, 30 // n, -n]
    assert results == [13, 13, 24, 24, 10, 8, 2, 2, -12]
    assert all(isinstance(result, Dynamic) for result in results)


@st.composite
def loop_domains(draw):
    sizes = draw(st.lists(st.integers(1, 8), min_size=1, max_size=3))
    domain = LoopDomain.over([IterDomain(draw(st.sampled_from([int, Dynamic]))(n)) for n in sizes])
    for _ in range(draw(st.integers(0, 5))):
        order = draw(st.permutations(range(len(domain.axes))))
        if len(order) > 1 and draw(st.booleans()):
            domain.merge(order[0], order[1])
        else:
            domain.split(order[0], draw(st.integers(1, 4)), draw(st.booleans()))
    return domain


@settings(max_examples=400)
@given(loop_domains())
def test_loops_reach_each_element_once_and_the_solver_finds_the_way_back(domain):
    variables = [Variable(f"i{place}", axis.size) for place, axis in enumerate(domain.axes)]
    if math.prod(variable.extent for variable in variables) > 3000:
        return
    solution = solve_from_loops(
        domain, dict(zip(domain.axes, map(Index.of, variables), strict=True))
    )
    element = {root: solution.indices[root] for root in domain.roots}
    ways_back = [solve_for_loops(domain, element, parts) for parts in (solution.parts, {})]
    visits = np.zeros([root.size for root in domain.roots], int)
    for iteration in itertools.product(*(range(variable.extent) for variable in variables)):
        point = dict(zip(variables, iteration, strict=True))
        if all(value(guard.index, point) < guard.limit for guard in solution.predicates):
            visits[tuple(value(index, point) for index in element.values())] += 1
            for back in ways_back:
                assert tuple(value(back[axis], point) for axis in domain.axes) == iteration
    assert (visits == 1).all()


@settings(max_examples=400)
@given(
    factors=st.tuples(*[st.integers(-4, 4)] * 3),
    inner=st.tuples(*[st.integers(0, 3)] * 3),
    divisor=st.integers(2, 4),
    sign=st.sampled_from([-1, 0, 1]),
    limit=st.integers(1, 16),
)
def test_a_guard_is_dropped_only_from_iterations_in_which_it_holds(
    factors, inner, divisor, sign, limit
):
    turn, thread = Variable("u", 4), Variable("t", 5)

    def line(a, b, c):
        return Index.of(turn) * a + Index.of(thread) * b + c

    index = line(*factors) + line(*inner) // divisor * (sign * divisor)
    safe = safe_iterations(Predicate(index, limit), turn)
    assert safe in (list(range(len(safe))), list(range(4 - len(safe), 4)))
    assert all(value(index, {turn: u, thread: t}) < limit for u in safe for t in range(5))
