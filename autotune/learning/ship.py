"""Rebuilds the library's shipped defaults from a results folder, as `make defaults` does.

python -m autotune.learning.ship results
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from autotune.learning.learn import folders_in, learn
from autotune.learning.printing import print_lessons
from autotune.records import tables
from compiler.files import write_atomically
from compiler.heuristics.learned import shipped_path

_OF_THE_RUN = ("workload", "device", "fusetune", "driver", "compiler", "recorded")


def ship(results: Path) -> None:
    folders = folders_in(results, on_host=False)
    for path in (path for folder in folders for path in folder.glob("trials/*.csv")):
        shorten(path)
    lessons = list(learn(folders, rivals_shipped=False))
    # Of several devices of one architecture, that with the most problems comes last, and stays.
    for lesson in sorted(lessons, key=lambda each: each.problems):
        path = shipped_path(f"{lesson.arch}", lesson.scheduler)
        if lesson.model:
            write_atomically(path, lesson.model.as_json())
        else:
            path.unlink(missing_ok=True)
    print_lessons(lessons, most_rules=0)


def shorten(path: Path) -> None:
    """Leave what describes the run to a trial file's first row, which saves a third of it."""
    rows = tables.read(path)
    for row in rows[1:]:
        row |= dict.fromkeys(_OF_THE_RUN, "")
    for row in rows:
        row["params"] = json.dumps(json.loads(row["params"]), separators=(",", ":"))
    if rows:
        tables.write(path, rows)


if __name__ == "__main__":
    ship(Path(sys.argv[1]))
