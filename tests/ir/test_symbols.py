"""Formulas must follow Python's ints, and guards must admit only calls that decide alike."""

import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiler.ir.guards import Guards, bucket_of
from compiler.ir.sizes import ceil_div, divides, equal, larger, smaller, typical
from compiler.ir.symbols import Formula, Symbol, bounds_of, value_at
from compiler.runtime import formulas

s0, s1, k2 = (Formula.of(Symbol(name)) for name in ("s0", "s1", "k2"))
NAMES = ("s0", "s1", "k2")
VALUES = st.tuples(st.integers(2, 40), st.integers(2, 40), st.integers(-20, 20))
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATIONS += [smaller, larger]
TREES = st.recursive(
    st.sampled_from([*NAMES, "s0", 1, 2, 3, 4, 8, -1, -6]),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=8,
)


def computed(tree, values):
    """A tree of operations on the symbols' values, which may be formulas. No divisor is 0."""
    if not isinstance(tree, tuple):
        return dict(zip(NAMES, values, strict=True)).get(tree, tree)
    operation, a, b = tree[0], computed(tree[1], values), computed(tree[2], values)
    return operation(a, 2 * b + 1 if operation in (operator.floordiv, operator.mod) else b)


def admits(conditions, values):
    return formulas.test_of(conditions, NAMES)(*values)


@given(tree=TREES, calls=st.lists(VALUES, min_size=10, max_size=10))
def test_a_formula_has_pythons_value_and_lies_within_its_bounds(tree, calls):
    formula = pickle.loads(pickle.dumps(computed(tree, (s0, s1, k2))))
    least, most = bounds_of(formula)
    for values in calls:
        expected = computed(tree, values)
        assert value_at(formula, dict(zip(NAMES, values, strict=True))) == expected
        assert admits([formula - expected, expected - formula], values)
        assert least <= expected <= most


@given(a=TREES, b=TREES, calls=st.lists(VALUES, min_size=20, max_size=20))
def test_guards_admit_only_the_calls_that_answer_as_the_example_does(a, b, calls):
    for question in (operator.lt, operator.ge, equal, lambda a, b: int(a)):
        with Guards(dict(zip(NAMES, calls[0], strict=True))).recording() as guards:
            answer = question(computed(a, (s0, s1, k2)), computed(b, (s0, s1, k2)))
        assert admits(guards.conditions, calls[0])
        for values in (each for each in calls if admits(guards.conditions, each)):
            assert question(computed(a, values), computed(b, values)) == answer


def test_formulas_that_are_always_equal_are_the_same():
    assert (s0 + 1) * (s0 - 1) == s0 * s0 - 1
    assert 768 * s0 * s1 // (12 * s1) == 64 * s0
    assert (s0 * s1 + s1) // (s0 + 1) == s1
    assert ceil_div(ceil_div(s0, 8), 128) == ceil_div(s0, 1024)
    assert ceil_div(4 * s0, s0) == 4
    assert 24 * s0 % 8 == 0


def test_what_the_bounds_decide_needs_no_guard():
    with Guards({"s0": 5, "s1": 7}).recording() as guards:
        assert s0 * s1 > s0 >= 2
        assert max(s0, 1) is s0
        assert divides(s1, 3 * s0 * s1)
    assert guards.conditions == ()


def test_nothing_is_equal_or_aligned_by_luck():
    with Guards({"s0": 64, "s1": 64}).recording() as guards:
        assert s0 not in (s1, 64)
        assert s0 % 8 != 0
    assert guards.conditions == ()


def test_a_question_that_no_call_can_answer_is_an_error():
    with pytest.raises(AssertionError, match="s0 - 100 differs between calls"):
        _ = s0 < 100


def test_equal_sizes_are_solved_for():
    with Guards({"s0": 5, "s1": 6, "k2": 12}).recording() as guards:
        assert equal(s1, s0 + 1)
        assert equal(k2, 2 * s1)
    assert guards.solved() == {"s1": s0 + 1, "k2": 2 * s0 + 2}


@pytest.mark.parametrize(
    ("value", "bucket"), [(3, (3, 3)), (5, (5, 6)), (16, (13, 16)), (1025, (1025, 1536))]
)
def test_a_bucket_has_one_typical_size_which_records_no_guard(value, bucket):
    assert bucket_of(value) == bucket
    for example in bucket:
        with Guards({"s0": example}).recording() as guards:
            guards.choose_bucket(["s0"], ragged=[])
            assert typical(10 * s0) == 10 * bucket[1]
        assert guards.conditions == ()
