"""Optuna's studies: how a scheduler's points are encoded, and the database that may keep them."""

from __future__ import annotations

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import optuna
import sqlalchemy
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from autotune import display
from autotune.errors import DatabaseError, UsageError
from autotune.locks import BusyError, number_for
from autotune.records.folder import OK, Trial
from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import scheduler_of, version_of
from compiler.heuristics.space import Family, Knob, Params, Point, Setting

_CONNECT_SECONDS = 10
_FAILED = "the --storage database failed"

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Encoding:
    """Maps one family's parameters to Optuna's distributions.

    An integer is encoded by its position among its values, which lets a sampler use their order.
    """

    def __init__(self, points: Sequence[Params], knobs: Sequence[Knob] = ()) -> None:
        """The `knobs` give the order of parameters and of their values."""
        order = {knob.name: knob.values.index for knob in knobs}
        self.values = {
            name: sorted({point[name] for point in points}, key=order.get(name))
            for name in order or points[0]
        }
        self.distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1)
            if isinstance(values[0], int)
            else CategoricalDistribution(values)
            for name, values in self.values.items()
        }

    def encode(self, params: Params) -> dict[str, Setting]:
        return {
            name: values.index(params[name]) if isinstance(values[0], int) else params[name]
            for name, values in self.values.items()
        }

    def trial(self, params: Params, time_us: float | None) -> FrozenTrial | None:
        """A measurement as an Optuna trial, or None if the distributions lack its point."""
        if not all(params.get(name) in values for name, values in self.values.items()):
            return None
        return optuna.trial.create_trial(
            params=self.encode(params),
            distributions=self.distributions,
            value=math.inf if time_us is None else time_us,
            user_attrs=dict(params),
        )


class Database:
    """The database that `--storage` names, through which runs on several machines share trials."""

    def __init__(self, url: str) -> None:
        display.keep_secret(url)
        try:
            address = sqlalchemy.make_url(url)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise UsageError(
                "--storage must be a URL, such as sqlite:///studies.db or postgresql://host/name"
            ) from None
        if address.drivername in ("postgres", "postgresql"):
            if not (find_spec("psycopg") or find_spec("psycopg2")):
                raise UsageError(
                    'PostgreSQL needs its driver: run `pip install ".[postgresql]"` in the '
                    "fusetune folder"
                )
            driver = "psycopg" if find_spec("psycopg") else "psycopg2"
            address = address.set(drivername=f"postgresql+{driver}")
        self._has_locks = address.get_backend_name() == "postgresql"
        if self._has_locks and "connect_timeout" not in address.query:
            address = address.update_query_dict({"connect_timeout": str(_CONNECT_SECONDS)})
        with _translated(UsageError, "cannot open the --storage database"):
            self._engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
            with self.claim("the tables", wait=True):
                self._storage = _open(address.render_as_string(hide_password=False))
            self._titles = defaultdict[str, list[str]](list)  # by all but the hash of the space
            for title in optuna.get_all_study_names(self._storage):
                self._titles[title.rpartition("-")[0]].append(title)

    @contextmanager
    def claim(self, name: str, wait: bool = False) -> Iterator[None]:
        """Locks a name against other runs. Unless it is to `wait`, it raises `BusyError`.

        PostgreSQL holds the lock for as long as the connection lasts. Other databases lock nothing.
        """
        with ExitStack() as held:
            if self._has_locks:
                lock = "pg_advisory_lock" if wait else "pg_try_advisory_lock"
                with _translated():
                    engine = self._engine.execution_options(isolation_level="AUTOCOMMIT")
                    connection = held.enter_context(engine.connect())
                    query = sqlalchemy.text(f"select {lock}(:number)")
                    if connection.scalar(query, {"number": number_for(name)}) is False:
                        raise BusyError
            yield

    def studies(self, problem: Problem, points: Sequence[Point]) -> Studies:
        return Studies(self._storage, problem, points, self._titles)


class Studies:
    """A claimed problem's studies in the database, one for each family of points.

    Each of `matmul`'s kernels has parameters of its own, and so is a family. Its study therefore
    stays valid when another kernel is added. A release that tries other values gets another study,
    so the trials of the `earlier` ones of the same scheduler and version count too.
    """

    def __init__(
        self,
        storage: optuna.storages.BaseStorage,
        problem: Problem,
        points: Sequence[Point],
        earlier: Mapping[str, Sequence[str]],
    ) -> None:
        self._studies: dict[Family, tuple[optuna.Study, Encoding]] = {}
        self.trials: list[Trial] = []  # that any worker has finished
        schedulers: dict[str, str] = {}  # of each study to read
        for family in dict.fromkeys(point.family for point in points):
            (name, _), own = family, [point.params for point in points if point.family == family]
            encoding = Encoding(own, scheduler_of(Point(name, own[0])).space(problem).knobs)
            # A study's distributions can never change, so they are part of its name.
            shape = hashlib.sha256(repr(encoding.values).encode()).hexdigest()[:8]
            stem = f"{problem.target.folder}/{problem.name}/{name}-v{version_of(name)}"
            title = f"{stem}-{shape}"
            with _translated():
                study = optuna.create_study(storage=storage, study_name=title, load_if_exists=True)
            self._studies[family] = study, encoding
            schedulers |= dict.fromkeys([title, *earlier.get(stem, ())], name)
        for title, name in schedulers.items():
            with _translated():
                study = optuna.load_study(storage=storage, study_name=title)
                finished = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
            for each in finished:
                time_us = each.value if each.value != math.inf else None
                status = OK if time_us else "failed"
                self.trials.append(Trial(name, version_of(name), each.user_attrs, status, time_us))

    def add(self, trial: Trial) -> None:
        if trial.point.family not in self._studies:
            return  # an earlier run's, of a kind that this one does not search
        study, encoding = self._studies[trial.point.family]
        # A point is stored once, unless it succeeds after having only failed.
        known = [each.time_us for each in self.trials if each.point == trial.point]
        is_new = not known or (trial.time_us and not any(known))
        if is_new and (encoded := encoding.trial(trial.params, trial.time_us)):
            with _translated():
                study.add_trial(encoded)
            self.trials.append(trial)


def _open(url: str) -> optuna.storages.RDBStorage:
    try:
        return optuna.storages.RDBStorage(url)
    except sqlalchemy.exc.DBAPIError:
        time.sleep(1)  # another run may be creating the same SQLite file's tables
        return optuna.storages.RDBStorage(url)


@contextmanager
def _translated(kind: type[Exception] = DatabaseError, heading: str = _FAILED) -> Iterator[None]:
    """Turns any failure of the database into a `kind` of error, with no password in it."""
    try:
        yield
    except BusyError:
        raise
    except Exception as error:  # Optuna, SQLAlchemy and each driver have errors of their own
        cause = display.without_secrets(str(error).removeprefix(f"{_FAILED}: ")).partition("\n")[0]
        raise kind(f"{heading}: {cause}") from None
