"""Fits a model's rules to the time that candidates lose, by boosting.

A model scores a problem's own candidates, and never names parameters. So it cannot predict an
invalid point, it learns from every trial and not only from the winners, and its ranking can guide
the tuner's search.

The fit minimizes the squared error in lost time, where only differences within a problem count. The
candidates that are fast, or that the model takes to be fast, weigh most, since only confusing those
costs anything.

The same records must give the same rules on any machine. So the sums that choose a rule are of
whole numbers, which no order of addition changes, and costs are rounded.
"""

from __future__ import annotations

import decimal
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from autotune.learning.examples import Batch, Example, Floats
from compiler.heuristics.learned import Condition, Model, Rule
from compiler.heuristics.registry import version_of

_MOST_RULES, _RULES_A_PROBLEM, _MOST_CONDITIONS = 800, 16, 3
_THRESHOLDS = 10  # the most that are tried for each numeric feature
_OFFERED, _BEAM = 64, 3  # the conditions that a step considers, and how many it pursues
_UNIT = 2**13  # the total weight of one problem's rows, in fixed point
_WINDOW = 600  # problems that a step looks at, so that more records do not make it slower
_REFIT_EVERY = 150
_RIDGE = 10.0  # as if so many more problems had shown that a rule makes no difference
# In percent of lost time. Losses beyond `_KNEE` are compressed. A candidate's weight falls by a
# factor of e for each `_FAST` that it loses, or each `_FAVOURED` that it is predicted to lose.
_KNEE, _FAST, _FAVOURED = 60.0, 15.0, 8.0
_LEAST_GAIN, _VETO = 1.0, 100.0  # costs, in percent, of leaving the rule's choice
# Past this many bytes, the rule's kernel is nearly as fast as a copy, and a small predicted gain is
# as often a loss.
_STREAMED_BYTES, _DOUBTFUL_GAIN = 2**24, 3.0

_Conjunction = tuple[int, ...]  # a rule's conditions, as indices into `_Booster._conditions`


def fit(examples: Sequence[Example]) -> Model:
    """A model of the examples: the boosted rules, followed by fixed rules of caution."""
    schedulers = sorted({point.scheduler for each in examples for point in each.points})
    features: dict[str, list[int]] = {}
    for name, value in (pair for each in examples for pair in each.features.counts.items()):
        features.setdefault(name, []).append(value)
    ranges = {name: (min(values), max(values)) for name, values in sorted(features.items())}
    versions = {name: version_of(name) for name in schedulers}
    kernels = {str(p.kernel) for each in examples for p in each.points if p.kernel}
    rules = (*_boosted(examples), *_cautions(ranges, is_matmul=bool(kernels)))
    return Model(versions, len(examples), ranges, rules, tuple(sorted(kernels)))


def _boosted(examples: Sequence[Example]) -> tuple[Rule, ...]:
    booster = _Booster(Batch(examples))
    # On a busy machine, BLAS's threads spin for each other and make a fit ten times as slow.
    with threadpool_limits(1, "blas"):
        for step in range(min(_MOST_RULES, _RULES_A_PROBLEM * len(examples))):
            booster.add_rule()
            if (step + 1) % _REFIT_EVERY == 0:
                booster.refit()
        return booster.rules()


def _cautions(ranges: Mapping[str, tuple[int, int]], is_matmul: bool) -> Iterator[Rule]:
    """Fixed rules that add a cost to every candidate but the scheduler's own default.

    The default then stays where the predicted gain is too small to be worth another build, and on
    problems unlike any that were recorded.
    """
    differs = Condition("changes", ">", 0)
    yield Rule(_LEAST_GAIN, (differs,))
    if not is_matmul:
        yield Rule(_DOUBTFUL_GAIN, (differs, Condition("bytes", ">", _STREAMED_BYTES)))
    yield Rule(_VETO, (differs, Condition("bytes", "<=", ranges["bytes"][0] // 2)))
    for name, (low, high) in ranges.items():
        if low == high and name != "multiprocessors":
            yield Rule(_VETO, (differs, Condition(name, ">", high)))


class _Booster:
    """Adds one rule at a time, each fitted to the error that the earlier ones leave."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._random = batch, np.random.RandomState(0)
        self._conditions = list(_conditions(batch))
        self._met = np.array([each.holds(batch.table) for each in self._conditions])
        features = {name for each in batch.examples for name in each.features.counts}
        self._is_of_candidate = np.array([each.name not in features for each in self._conditions])
        self._wanted = _KNEE * np.log1p(batch.lost / _KNEE)
        self._fixed_weights = 0.35 * batch.shares(-self._wanted / _FAST)
        self._fixed_weights += 0.15 * batch.shares(0 * self._wanted)
        self._predicted = np.zeros_like(self._wanted)
        self._chosen: list[_Conjunction] = []

    def add_rule(self) -> None:
        weights = self._weights()
        errors = self._centred(self._wanted - self._predicted, weights)
        if found := self._best_conjunction(weights * errors, weights):
            self._chosen.append(found)
            met = self._mask(found).astype(float)
            spread = (weights * self._centred(met, weights) ** 2).sum()
            self._predicted += met * round((weights * errors * met).sum() / (spread + _RIDGE), 2)

    def refit(self) -> tuple[Floats, Floats]:
        """Solves for all the rules' costs at once, by ridge regression.

        Returns the costs, and for each rule how much it separates the candidates of a problem.
        """
        weights, count = self._weights(), len(self._chosen)
        masks = np.array([self._mask(each) for each in self._chosen]).reshape(count, len(weights))
        gram, moments = np.zeros((count, count)), np.zeros(count)
        roots = np.sqrt(weights)
        wanted = roots * self._centred(self._wanted, weights)
        for first in range(0, len(self._batch.sizes), 100):  # which bounds the memory
            rows, starts = self._rows(first, 100)
            met = masks[:, rows] * roots[rows]
            means = np.add.reduceat(met * roots[rows], starts, axis=1)
            gram += met @ met.T - means @ means.T
            moments += met @ wanted[rows]
        costs = np.linalg.solve(gram + _RIDGE * np.eye(count), moments).round(1).astype(float)
        self._predicted = sum(map(np.multiply, costs, masks), 0 * weights)
        return costs, (costs**2 * gram.diagonal()).round(3)

    def rules(self) -> tuple[Rule, ...]:
        """The final rules, from the one that matters most."""
        costs, effects = self.refit()
        return tuple(
            Rule(float(costs[n]), _tightest([self._conditions[each] for each in self._chosen[n]]))
            for n in np.argsort(-effects, kind="stable")
            if costs[n]
        )

    def _weights(self) -> Floats:
        """Each row's weight in the error. The weights of one problem add up to 1."""
        return self._fixed_weights + 0.5 * self._batch.shares(-self._predicted / _FAVOURED)

    def _centred(self, values: Floats, weights: Floats) -> Floats:
        return values - self._batch.totals(weights * values)

    def _mask(self, conjunction: _Conjunction, rows: slice = slice(None)) -> NDArray[np.bool_]:
        return np.asarray(self._met[list(conjunction), rows].all(axis=0))

    def _rows(self, first: int, count: int) -> tuple[slice, NDArray[np.int64]]:
        """The rows of `count` problems from `first` on, and where among them each one starts."""
        starts, sizes = (a[first : first + count] for a in (self._batch.starts, self._batch.sizes))
        return slice(starts[0], starts[-1] + sizes[-1]), starts - starts[0]

    def _best_conjunction(self, pulls: Floats, weights: Floats) -> _Conjunction:
        """The conditions of the next rule, or none if no rule would help.

        A beam search adds one condition at a time, from a random few. `pulls` are the rows'
        weighted errors.
        """
        first = self._random.randint(max(len(self._batch.sizes) - _WINDOW, 0) + 1)
        rows, starts = self._rows(first, _WINDOW)
        # Whole numbers, whose sums over a window float32 holds exactly.
        whole = np.array([pulls[rows] * _UNIT / 32, weights[rows] * _UNIT]).round().astype("f4")
        beam: list[_Conjunction] = [()]
        best: tuple[float, _Conjunction] = (0, ())
        for depth in range(_MOST_CONDITIONS):
            offered = self._offer(must_be_of_candidate=depth == 0)
            inside = np.array([self._mask(each, rows) for each in beam]) * whole[:, None]
            pull, weight = (inside @ self._met[offered, rows].T.astype("f4")).astype(float)
            spread = np.maximum(weight - weight**2 / (_UNIT * len(starts)), 0)  # at most
            likeliest = np.argsort(-(pull**2) / (spread + _UNIT), axis=None, kind="stable")
            longer: list[_Conjunction] = []
            for stem, column in (divmod(int(n), len(offered)) for n in likeliest[: 4 * _BEAM]):
                grown = tuple(sorted({*beam[stem], int(offered[column])}))
                if len(grown) > depth and grown not in longer and len(longer) < _BEAM:
                    longer.append(grown)
                    met = np.add.reduceat(self._mask(grown, rows) * whole[1], starts).astype(float)
                    gain = pull[stem, column] ** 2 / ((met * (_UNIT - met)).sum() / _UNIT + _UNIT)
                    if grown not in self._chosen:
                        best = max(best, (gain * (1 - depth / 20), grown))
            if not (beam := longer):
                break
        return best[1]

    def _offer(self, must_be_of_candidate: bool) -> NDArray[np.int64]:
        """A random few conditions for one step of the beam search.

        A rule's first condition must test the candidate, since a rule that tests only the problem
        would add the same cost to all its candidates.
        """
        allowed = np.flatnonzero(self._is_of_candidate | (not must_be_of_candidate))
        return np.sort(self._random.permutation(allowed)[:_OFFERED])


def _conditions(batch: Batch) -> Iterator[Condition]:
    """Every condition that a rule may use: each value of a text, and thresholds on a number."""
    weights = np.repeat(2**20 // batch.sizes, batch.sizes)  # each problem counts alike
    for name, column in batch.table.items():
        is_known = column == column
        values = np.unique(column[is_known])
        if column.dtype == object:
            yield from (Condition(name, "is", value) for value in values)
            continue
        cuts = values[:-1]
        if len(cuts) > _THRESHOLDS:
            steps = np.arange(1, _THRESHOLDS + 1) / (_THRESHOLDS + 1)
            cuts = np.quantile(
                column[is_known], steps, weights=weights[is_known], method="inverted_cdf"
            )
        for cut in sorted({_rounded_up(cut) for cut in cuts if cut < values[-1]}):
            yield from (Condition(name, comparison, cut) for comparison in ("<=", ">"))


def _tightest(conditions: Sequence[Condition]) -> tuple[Condition, ...]:
    """The conditions, without any that another of them implies."""
    kept: dict[tuple[str, str], Condition] = {}
    for each in conditions:
        tighter = max if each.comparison == ">" else min
        kept[each[:2]] = tighter(each, kept.get(each[:2], each))
    return tuple(kept.values())


def _rounded_up(value: float) -> float:
    """A threshold rounded away from zero to three digits, unless it is a small whole number."""
    if value == int(value) and value < 10**5:
        return int(value)
    rounded = float(decimal.Context(3, decimal.ROUND_UP).create_decimal(f"{value:.9g}"))
    return int(rounded) if rounded == int(rounded) else rounded
