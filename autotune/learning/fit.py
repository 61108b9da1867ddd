"""Fits a model's rules to the time that candidates lose, by boosting.

The error that is minimized is in lost time, and only differences within a problem count. It weighs
most the candidates that are fast and those that the model takes to be fast, since only a confusion
of these costs anything.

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
_THRESHOLDS = 10  # for each feature or trait
_OFFERED, _BEAM = 64, 3  # the conditions that a step considers, and how many it pursues
_UNIT = 2**13  # a problem's weight, as a whole number
_WINDOW = 600  # problems that a step looks at, so that more records do not make it slower
_REFIT_EVERY = 150
_RIDGE = 10.0  # as if so many more problems had shown that a rule makes no difference
# In percent: where losses begin to count for less, and what is "fast" in truth and to the model.
_KNEE, _FAST, _FAVOURED = 60.0, 15.0, 8.0
_LEAST_GAIN, _VETO = 1.0, 100.0
# Past so many bytes the rule is close to a copy, and a small predicted gain is as often a loss.
_STREAMED_BYTES, _DOUBTFUL_GAIN = 2**24, 3.0

_Conjunction = tuple[int, ...]  # the numbers of its conditions


def fit(examples: Sequence[Example]) -> Model:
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
    """Keep to the rule for a small gain, which would cost a build, and on unknown ground."""
    differs = Condition("changes", ">", 0)
    yield Rule(_LEAST_GAIN, (differs,))
    if not is_matmul:
        yield Rule(_DOUBTFUL_GAIN, (differs, Condition("bytes", ">", _STREAMED_BYTES)))
    yield Rule(_VETO, (differs, Condition("bytes", "<=", ranges["bytes"][0] // 2)))
    for name, (low, high) in ranges.items():
        if low == high and name != "multiprocessors":
            yield Rule(_VETO, (differs, Condition(name, ">", high)))


class _Booster:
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
        """Solve for all the costs at once. With them comes how much each tells points apart."""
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
        """The one that matters most comes first."""
        costs, effects = self.refit()
        return tuple(
            Rule(float(costs[n]), _tightest([self._conditions[each] for each in self._chosen[n]]))
            for n in np.argsort(-effects, kind="stable")
            if costs[n]
        )

    def _weights(self) -> Floats:
        """Those of a problem add up to 1."""
        return self._fixed_weights + 0.5 * self._batch.shares(-self._predicted / _FAVOURED)

    def _centred(self, values: Floats, weights: Floats) -> Floats:
        return values - self._batch.totals(weights * values)

    def _mask(self, conjunction: _Conjunction, rows: slice = slice(None)) -> NDArray[np.bool_]:
        return np.asarray(self._met[list(conjunction), rows].all(axis=0))

    def _rows(self, first: int, count: int) -> tuple[slice, NDArray[np.int64]]:
        """Those of so many problems, and where among them each problem starts."""
        starts, sizes = (a[first : first + count] for a in (self._batch.starts, self._batch.sizes))
        return slice(starts[0], starts[-1] + sizes[-1]), starts - starts[0]

    def _best_conjunction(self, pulls: Floats, weights: Floats) -> _Conjunction:
        """A beam search, which adds one condition at a time from a random few."""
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
        """A condition on the problem alone would add the same to every candidate."""
        allowed = np.flatnonzero(self._is_of_candidate | (not must_be_of_candidate))
        return np.sort(self._random.permutation(allowed)[:_OFFERED])


def _conditions(batch: Batch) -> Iterator[Condition]:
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
    """Without those that another implies."""
    kept: dict[tuple[str, str], Condition] = {}
    for each in conditions:
        tighter = max if each.comparison == ">" else min
        kept[each[:2]] = tighter(each, kept.get(each[:2], each))
    return tuple(kept.values())


def _rounded_up(value: float) -> float:
    """To three digits, unless it is a small whole number."""
    if value == int(value) and value < 10**5:
        return int(value)
    rounded = float(decimal.Context(3, decimal.ROUND_UP).create_decimal(f"{value:.9g}"))
    return int(rounded) if rounded == int(rounded) else rounded
