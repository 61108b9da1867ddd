"""Chooses which points of one scheduler's space to measure, with Optuna's TPE sampler."""

from __future__ import annotations

import contextlib
import hashlib
import math
import re
import time

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage

from autotune.errors import UsageError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.space import Params, Setting

_RANDOM_START = 8

optuna.logging.set_verbosity(optuna.logging.WARNING)


def open_storage(url: str) -> BaseStorage:
    with contextlib.suppress(Exception):
        return optuna.storages.RDBStorage(url)
    time.sleep(1)  # another run may be creating the same database's tables
    try:
        return optuna.storages.RDBStorage(url)
    except Exception as error:  # SQLAlchemy and each database driver have errors of their own
        cause = str(error).partition("\n")[0]
        for password in re.findall(r"://[^:/]*:(.+)@", url):
            cause = cause.replace(password, "***")
        raise UsageError(f"cannot open the --storage database: {cause}") from None


class Search:
    """Proposes the default and the baselines first, and never a point twice or an invalid one.

    TPE knows nothing of constraints, and repeats itself. So what it suggests is moved to the
    nearest point that is still untried, and the study is told of that point.
    """

    def __init__(
        self, problem: Problem, scheduler: Scheduler, seed: int, storage: BaseStorage | None = None
    ) -> None:
        self.scheduler = scheduler
        default, space = scheduler.default(problem), scheduler.space(problem)
        self._first = [default, *(point for point in space.baselines if point != default)]
        self._untried = [*self._first, *(p for p in space.points() if p not in self._first)]
        self._values: dict[str, list[Setting]] = {
            knob.name: [v for v in knob.values if any(p[knob.name] == v for p in self._untried)]
            for knob in space.knobs
        }
        # An ordered knob is searched by its position, which lets TPE use the order.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1)
            if isinstance(values[0], int)
            else CategoricalDistribution(values)
            for name, values in self._values.items()
        }
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_START)
        self._study = optuna.create_study(sampler=sampler)
        self._copy = None
        if storage is not None:
            # A study's distributions can never change, so they are part of its name.
            shape = hashlib.sha256(repr(self._values).encode()).hexdigest()[:8]
            name = f"{problem.target.folder}/{problem.name}/{scheduler.NAME}-v{scheduler.VERSION}"
            self._copy = optuna.create_study(
                storage=storage, study_name=f"{name}-{shape}", load_if_exists=True
            )
        self._copied = [trial.params for trial in self._copy.trials] if self._copy else []

    @property
    def is_exhausted(self) -> bool:
        return not self._untried

    def propose(self) -> Params:
        point = self._untried[0]
        if point not in self._first:
            trial = self._study.ask(self._distributions)
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # TPE ignores these
            point = min(self._untried, key=lambda point: self._distance(point, trial.params))
        self._untried.remove(point)
        return point

    def tell(self, params: Params, time_us: float | None) -> None:
        """Add a measurement, whether new or from the records. None is a failure."""
        if params in self._untried:
            self._untried.remove(params)
        if not all(params.get(name) in values for name, values in self._values.items()):
            return
        trial = optuna.trial.create_trial(
            params=self._encode(params),
            distributions=self._distributions,
            value=math.inf if time_us is None else time_us,
            user_attrs=dict(params),
        )
        self._study.add_trial(trial)
        if self._copy is not None and trial.params not in self._copied:
            self._copy.add_trial(trial)

    def _encode(self, params: Params) -> dict[str, Setting]:
        return {
            name: values.index(params[name]) if isinstance(values[0], int) else params[name]
            for name, values in self._values.items()
        }

    def _distance(self, point: Params, suggested: Params) -> int:
        return sum(
            abs(value - int(suggested[name]))
            if isinstance(value, int)
            else value != suggested[name]
            for name, value in self._encode(point).items()
        )
