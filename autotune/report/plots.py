"""The report's plots, as images that a page can hold. No user's text is drawn in them."""

from __future__ import annotations

import base64
import io

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter


def peers(over_limit: pd.DataFrame) -> str:
    """Plots times over the hardware's limit, with a row of dots for each column of the frame."""
    figure, axes = _canvas(
        "time over the limit's (less is better)", "", 1 + 0.4 * over_limit.shape[1]
    )
    for place, name in enumerate(over_limit):
        ratios = over_limit[name].dropna()
        scatter = place + 0.25 * np.sin(np.arange(len(ratios)) * 2.4)  # so that dots do not hide
        axes.scatter(ratios, scatter, s=12, alpha=0.6, color="C0" if place == 0 else "gray")
    axes.set_yticks(range(over_limit.shape[1]), list(map(str, over_limit)))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return _image(figure)


def gains(ratios: pd.Series[float]) -> str:
    """Plots each problem's gain from tuning, from the largest to the least."""
    figure, axes = _canvas("problems, from the largest gain to the least", "gain, %")
    percent = 100 * (np.sort(ratios.dropna())[::-1] - 1)
    axes.stairs(percent, fill=True)
    return _image(figure)


def progress(lost: pd.DataFrame) -> str:
    """Plots the time that is lost against the number of trials, with a line for each column."""
    figure, axes = _canvas("trials so far", "time lost to the best found, %")
    for name in lost:
        axes.plot(lost.index, lost[name], label=str(name))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return _image(figure)


def changes(percents: pd.DataFrame) -> str:
    """Plots slowdowns over the saved runs, with a line for each benchmark and for their median."""
    figure, axes = _canvas("saved run", "slower than at first, %")
    axes.plot(percents.index, percents.to_numpy(), ".-", color="gray", alpha=0.4, linewidth=0.7)
    axes.plot(percents.index, percents.median(axis=1), ".-", label="the median")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return _image(figure)


def _canvas(across: str, up: str, inches: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure((9, inches), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _image(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
