"""Draws the README's plot: each kind of workload's time over its limit, beside Inductor's."""

from __future__ import annotations

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from autotune.report.summaries import geometric_mean, table
from autotune.workloads.suites import suites

LEAST_MEGABYTES = 32  # below which a copy's time is mostly its launch
MEMORY_BOUND = {
    "pointwise": "pointwise",
    "movement": "RoPE, transposes, pads",
    "reduction": "reductions",
    "normalization": "normalizations",
    "backward": "backward passes",
}
_MATMULS = {"epilogue": "matmuls with an epilogue", "matmul_int8": "linears with int8 weights"}
_BARS = {"fusetune": "#1f6feb", "Inductor's better mode": "#9aa4af"}


def over_the_limit(folder: Path) -> pd.DataFrame:
    """Our time and Inductor's over the limit, for each plotted workload, by suite and name."""
    times = ["limit_us", "fusetune_us", "inductor_us", "max_autotune_us"]
    rows = table(folder / "bench.csv", ["workload"], ["megabytes", *times])
    suite_of = {each.name: name for name in MEMORY_BOUND | _MATMULS for each in suites()[name]}
    rows["suite"] = rows["workload"].map(suite_of)
    is_large = rows["suite"].isin(MEMORY_BOUND) & (rows["megabytes"] >= LEAST_MEGABYTES)
    rows = rows[is_large | rows["suite"].isin(_MATMULS)].set_index(["suite", "workload"])
    ours, theirs = _BARS
    better = rows[["inductor_us", "max_autotune_us"]].min(axis=1)
    contenders = {ours: rows["fusetune_us"], theirs: better}
    return pd.DataFrame(contenders).div(rows["limit_us"], axis=0)


def draw(ratios: pd.DataFrame, path: Path) -> None:
    labels, by_suite = MEMORY_BOUND | _MATMULS, ratios.groupby("suite")
    means, counts = by_suite.agg(geometric_mean).reindex(list(labels)), by_suite.size()
    figure, places = Figure((7.6, 3.3), layout="constrained"), np.arange(len(labels))
    axes = figure.add_subplot()
    for shift, (name, colour) in zip((-0.2, 0.2), _BARS.items(), strict=True):
        bars = axes.barh(places + shift, means[name], 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.set_yticks(
        places, [f"{label} ({counts.get(suite, 0)})" for suite, label in labels.items()]
    )
    axes.set_xlabel("time over a copy's, or over cuBLAS's bare matmul (less is better)")
    axes.axvline(1, color="black", linewidth=0.7, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    # Text stays text, and the same records give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusetune"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
