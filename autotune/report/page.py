"""Fills the report's template, which escapes all that it is given."""

from __future__ import annotations

import math
from pathlib import Path

import jinja2

from autotune.display import say
from autotune.learning.learn import LOSSES, model_path
from autotune.records.history import device_folders, histories
from autotune.report import plots, summaries
from autotune.report.saved_runs import Series, find_series
from autotune.report.summaries import PEERS, VARYING_FIGURES, Searches, geometric_mean
from compiler.files import write_atomically
from compiler.heuristics import learned
from compiler.heuristics.registry import names
from compiler.heuristics.tuned import UnreadableError


def write_report(results: Path, benchmarks: Path) -> Path:
    """Writes `report.html` in the results folder, and returns its path."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["number"] = _number
    devices = [_device(folder) for folder in device_folders(results)]
    found, refusals = find_series([results, benchmarks])
    for refusal in refusals:
        say(refusal)
    page = environment.get_template("page.html").render(
        devices=devices,
        losses=LOSSES,
        varying_figures=VARYING_FIGURES,
        saved={device: _saved(series) for device, series in found.items()},
        refusals=refusals,
    )
    write_atomically(path := results / "report.html", page.encode(errors="backslashreplace"))
    return path


def _device(folder: Path) -> dict[str, object]:
    searches, winners = Searches(), summaries.winners(folder)
    for history in histories(folder):
        searches.add(history)
    progress = searches.progress()
    return {
        "name": folder.name,
        "searches": searches,
        "bench": _bench(folder),
        "models": summaries.models(folder).to_dict("records"),
        "varying": summaries.varying(folder).to_dict("records"),
        "winners": winners.to_dict("records"),
        "mean_gain": geometric_mean(winners["gain"]),
        "gains_plot": plots.gains(winners["gain"]) if winners["gain"].count() else None,
        "progress_plot": None if progress.empty else plots.progress(progress),
        "importance": searches.importance().to_dict("records"),
        "lessons": _lessons(folder),
    }


def _bench(folder: Path) -> dict[str, object] | None:
    frame = summaries.table(folder / "bench.csv", ["workload", "limit"], ["limit_us", *PEERS])
    peers = {column: name for column, name in PEERS.items() if frame[column].count()}
    if not peers:
        return None
    over_limit = frame[list(peers)].div(frame["limit_us"], axis=0).rename(columns=peers)
    means = [
        (
            name,
            frame[column].count(),
            geometric_mean(over_limit[name]),
            geometric_mean(frame[column] / frame["fusetune_us"]),
        )
        for column, name in peers.items()
    ]
    rows = frame.to_dict("records")
    return {"peers": peers, "means": means, "rows": rows, "plot": plots.peers(over_limit)}


def _saved(series: Series) -> dict[str, object]:
    over_limit = series.over_limit()
    return {
        "runs": series.runs,
        "rows": series.rows(),
        "limit_plot": None if over_limit.empty else plots.peers(over_limit),
        "changes_plot": plots.changes(series.changes()) if len(series.runs) > 1 else None,
    }


def _lessons(folder: Path) -> list[dict[str, object]]:
    figures = [f"{name}_{figure}" for name in LOSSES for figure in ("mean", "p95")]
    frame = summaries.table(
        folder / "learned.csv", ["scheduler", "refusal"], ["problems", *figures]
    )
    lessons = []
    for row in frame[frame["scheduler"].isin(names())].to_dict("records"):
        note, model = row["refusal"], None
        try:
            model = None if note else learned.load(model_path(folder, row["scheduler"]))
        except UnreadableError as error:
            note = str(error)
        lessons.append({"row": row, "note": note, "rules": model.rules if model else ()})
    return lessons


def _number(value: float, digits: int = 2) -> str:
    return "" if math.isnan(value) else f"{value:,.{digits}f}"
