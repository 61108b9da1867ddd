"""The table of fusion benchmarks at the end of pytest's output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from autotune.regression.saved import Entry
from autotune.regression.verdict import Verdict


def summary(entries: Mapping[str, Entry], verdicts: Mapping[str, Verdict] | None) -> Iterator[str]:
    """Yields the table's lines. `verdicts` is None if no comparison was asked for."""
    names = {name: name.partition("::")[2] for name in entries}
    width = max(map(len, names.values()))
    heading = f"{'':{width}} {'µs':>12} {'speed':>15} {'of limit':>9}"
    yield heading if verdicts is None else f"{heading} {'change':>8} {'noise':>6}"
    for name, entry in entries.items():
        figures = f"{entry.microseconds:12,.2f} {speed(entry):>15}"
        row = f"{names[name]:{width}} {figures} {entry.details.share_of_limit:9.0%}"
        yield row if verdicts is None else f"{row} {_outcome(verdicts.get(name))}".rstrip()


def speed(entry: Entry) -> str:
    details = entry.details
    if details.teraflop_per_s is None:
        return f"{details.gigabytes_per_s:,.2f} GB/s"
    return f"{details.teraflop_per_s:,.2f} TFLOP/s"


def _outcome(verdict: Verdict | None) -> str:
    if verdict is None:
        return "  not compared: no baseline has it"
    notes = []
    if verdict.is_suspect:
        notes.append("SLOWER" if verdict.is_slower else "within the noise")
    if not verdict.has_same_reference:
        notes.append("by plain times: its reference has changed")
    return f"{verdict.change:+8.1%} {verdict.noise:6.1%}  {', '.join(notes)}"
