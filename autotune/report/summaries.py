"""The report's figures for one device, as pandas tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from autotune.records import tables
from autotune.records.folder import params_of
from autotune.records.history import History
from compiler.heuristics.space import format_params

PEERS = {
    "fusetune_us": "fusetune",
    "cold_us": "before CUTLASS is built",
    "eager_us": "eager",
    "inductor_us": "Inductor",
    "max_autotune_us": "max-autotune",
    "liger_us": "Liger",
    "cublaslt_us": "cuBLASLt",
    "cupy_fuse_us": "cupy.fuse",
}
VARYING_FIGURES = {
    "total_s": "total, s",
    "first_steps_s": "first steps, s",
    "step_ms": "step, ms",
    "new_ms": "new length, ms",
    "seen_ms": "seen length, ms",
    "settled_ms": "settled, ms",
    "stalls_s": "stalls, s",
    "longest_stall_ms": "longest stall, ms",
    "growth_mb": "RSS growth, MB",
}
_TRIALS_SHOWN = 64


def table(path: Path, texts: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
    """Reads some text and number columns of a CSV file. One that the file lacks is left empty."""
    frame = pd.DataFrame(tables.read(path)).reindex(columns=[*texts, *numbers])
    for column in texts:
        frame[column] = frame[column].astype(object).fillna("").astype(str).map(tables.text_of)
    for column in numbers:
        values = pd.to_numeric(frame[column], errors="coerce")
        frame[column] = values.where(np.isfinite(values) & (values >= 0))
    return frame


def geometric_mean(ratios: Iterable[float]) -> float:
    logs = [math.log(each) for each in ratios if each > 0]
    return math.exp(sum(logs) / len(logs)) if logs else math.nan


@dataclass
class Searches:
    """Statistics of the tuner's searches on one device, gathered one problem at a time."""

    trials: int = 0
    failed: int = 0
    outdated: int = 0
    _curves: list[tuple[str, list[float]]] = field(default_factory=list)
    _with_rule_value: list[tuple[str, str, float]] = field(default_factory=list)

    def add(self, history: History) -> None:
        times, best = history.times, history.best_us
        self.trials, self.outdated = self.trials + len(times), self.outdated + history.outdated
        self.failed += sum(time is None for time in times.values())
        if best is None or len(times) < 2:
            return
        features, first = history.features, next(iter(times))
        so_far = np.fmin.accumulate([(time or math.nan) / best for time in times.values()])
        curve = [*so_far[:_TRIALS_SHOWN], *[so_far[-1]] * (_TRIALS_SHOWN - len(so_far))]
        lead = features.lead if features else first.scheduler
        self._curves.append((lead, curve))
        own = [(p.params, time) for p, time in times.items() if time and p.scheduler == lead]
        for name, value in (features.defaults[lead] if features else first.params).items():
            kept = [time for params, time in own if params.get(name) == value]
            if 0 < len(kept) < len(own):
                self._with_rule_value.append((lead, name, min(kept) / min(time for _, time in own)))

    def progress(self) -> pd.DataFrame:
        """The mean percent lost to each problem's best after n trials, for each scheduler."""
        names, curves = ([each[n] for each in self._curves] for n in range(2))
        logs = pd.DataFrame(curves, columns=range(1, _TRIALS_SHOWN + 1), dtype=float).map(math.log)
        return logs.groupby(np.array(names)).mean().map(math.expm1).T * 100

    def importance(self) -> pd.DataFrame:
        """The percent that is lost if one parameter keeps the rule's value."""
        frame = pd.DataFrame(self._with_rule_value, columns=["scheduler", "parameter", "ratio"])
        ratios = frame.groupby(["scheduler", "parameter"])["ratio"]
        lost = pd.DataFrame({"mean": ratios.agg(geometric_mean), "most": ratios.max()})
        counted = ((lost - 1) * 100).assign(problems=ratios.size()).reset_index()
        return counted.sort_values(["scheduler", "mean"], ascending=[True, False])


def models(folder: Path) -> pd.DataFrame:
    steps = ["fusetune_ms", "cold_ms", "eager_ms", "inductor_ms", "reduce_overhead_ms", "speed"]
    return table(
        folder / "models.csv", ["workload", "inputs"], [*steps, "cold_first_s", "inductor_first_s"]
    )


def varying(folder: Path) -> pd.DataFrame:
    numbers = [*VARYING_FIGURES, "late_graphs", "second_pass_s", "last_pass_s", "reserved_mb"]
    return table(folder / "varying.csv", ["workload", "backend", "attention", "inputs"], numbers)


def winners(folder: Path) -> pd.DataFrame:
    numbers = ["trials", "default_us", "best_us", "gain"]
    frame = table(folder / "winners.csv", ["workload", "scheduler", "params"], numbers)
    return frame.assign(params=frame["params"].map(_readable)).sort_values("gain", ascending=False)


def _readable(cell: str) -> str:
    try:
        return format_params(params_of(cell))
    except (ValueError, TypeError):
        return cell
