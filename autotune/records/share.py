"""Moves results between machines: merges folders, and carries their winners in one file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune import display
from autotune.errors import UsageError
from autotune.records import tables
from autotune.records.folder import params_of, table_lock
from autotune.records.history import device_folders
from autotune.records.tables import Row
from autotune.records.trial_files import trial_files
from compiler.files import flaw, write_atomically
from compiler.heuristics import tuned
from compiler.heuristics.tuned import Tuned

FORMAT = 1
MOST_BYTES = 64 * 2**20
# The tables that are merged, each with the column that identifies a row.
_TABLES = {
    "winners.csv": "problem",
    "bench.csv": "workload",
    "models.csv": "workload",
    "varying.csv": "run",
    "layers.csv": "workload",
}


def merge(sources: Sequence[Path], results: Path) -> int:
    """Adds other folders' records to `results`, and returns how many trials it gained.

    Merging the same folders again changes nothing.
    """
    gained = 0
    for folder in [folder for source in sources for folder in _folders(source)]:
        target = results / folder.name
        target.mkdir(parents=True, exist_ok=True)
        known = {file.path.name: file for file in trial_files(target)}
        for file in trial_files(folder):
            name = file.path.name
            theirs, ours = file.rows(), known[name].rows() if name in known else []
            if len(theirs) > len(ours):  # a run only ever adds to its own file
                tables.write(target / "trials" / name, theirs)
                gained += len(theirs) - len(ours)
        for name, key in _TABLES.items():
            with table_lock(target):
                rows: dict[str, Row] = {}
                for row in (*tables.read(target / name), *tables.read(folder / name)):
                    rows[row.get(key, "")] = max(rows.get(row.get(key, ""), row), row, key=_rank)
                if rows:
                    tables.write(target / name, list(rows.values()))
    return gained


def _rank(row: Row) -> tuple[str, str, str]:
    """Orders rows that have one key: by scheduler version, then by trials, then by date."""
    version, trials = (row.get(name, "").zfill(9) for name in ("scheduler_version", "trials"))
    return version, trials, row.get("recorded", "")


def export(results: Path, path: Path) -> int:
    """Writes the winners in a results folder to one file, and returns their number."""
    if path.exists() and not _holds_winners(path):
        raise UsageError(f"{path} exists, and is no file of winners: give another name")
    winners = [winner for folder in _folders(results) for winner in _winners(folder)]
    if not winners:
        raise UsageError(f"{results} has no winners: `autotune run` finds them")
    lines = ",\n".join(map(json.dumps, winners))
    write_atomically(path, f'{{"format": {FORMAT}, "winners": [\n{lines}\n]}}\n'.encode())
    return len(winners)


def _holds_winners(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"winners"' in file.read(64)


def _winners(folder: Path) -> Iterator[dict[str, object]]:
    for row in tables.read(path := folder / "winners.csv"):
        try:
            if not row.get("scheduler_version"):
                display.say(f"{path}: leaving out {row['problem']}, which has no scheduler_version")
                continue
            yield {
                "device": folder.name,
                "problem": row["problem"],
                "scheduler": row["scheduler"],
                "scheduler_version": int(row["scheduler_version"]),
                "params": params_of(row["params"]),
            }
        except (KeyError, ValueError, TypeError) as error:
            raise tables.damaged(path, error) from None


def install(path: Path) -> int:
    """Makes a file's winners this user's parameters, all or none, and returns their number."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over {MOST_BYTES // 2**20} MiB, which is the most")
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(version := content["format"], int):
            raise ValueError(f"its format is {version!r}")
        if version != FORMAT:
            raise UsageError(f"{path} has format {version}: upgrade fusetune")
        winners = list(map(_checked, content["winners"]))
    except (KeyError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is not as `autotune export` writes it: {flaw(error)}") from None
    for device, problem, stored in winners:
        tuned.install(device, problem[-16:], stored, [problem])
    return len(winners)


def _checked(winner: Mapping[str, Any]) -> tuple[str, str, Tuned]:
    """An exported winner's device, problem and parameters.

    The two names are checked strictly, since they become part of a path.
    """
    device, problem = winner["device"], winner["problem"]
    if not (re.fullmatch(r"[\w-]{1,200}", device) and re.fullmatch(r".*-[0-9a-f]{16}", problem)):
        raise ValueError(f"{device!r} is no device's folder, or {problem!r} no problem's name")
    params = params_of(json.dumps(winner["params"]))
    stored = Tuned(str(winner["scheduler"]), int(winner["scheduler_version"]), params)
    return device, problem, stored


def _folders(results: Path) -> list[Path]:
    if folders := device_folders(results):
        return folders
    raise UsageError(f"{results} is no results folder: it has no <device>/trials or tables")
