"""Rebuilds the library's shipped defaults from a results folder, as `make defaults` does.

python -m autotune.learning.ship results
"""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

from autotune.learning.learn import folders_in, learn
from autotune.learning.printing import print_lessons
from autotune.records.trial_files import ARCHIVE_SUFFIX, TrialFile, trial_files, write_archive
from compiler.files import write_atomically
from compiler.heuristics.learned import shipped_path


def ship(results: Path) -> None:
    folders = folders_in(results, on_host=False)
    for folder in folders:
        pack(folder)
    lessons = list(learn(folders, rivals_shipped=False))
    # Where devices share an architecture, the one with the most problems is written last, and wins.
    for lesson in sorted(lessons, key=lambda each: each.problems):
        path = shipped_path(f"{lesson.arch}", lesson.scheduler)
        if lesson.model:
            write_atomically(path, lesson.model.as_json())
        else:
            path.unlink(missing_ok=True)
    print_lessons(lessons, most_rules=0)


def pack(folder: Path) -> None:
    """Moves a device's trial files into an archive for each scheduler.

    Each file goes to the scheduler of its last trial, so that one sweep changes few archives.
    """
    loose = list(folder.glob("trials/*.csv"))
    by_scheduler: dict[str, list[TrialFile]] = defaultdict(list)
    for file in trial_files(folder):
        for row in file.rows()[-1:]:
            by_scheduler[row["scheduler"]].append(file)
    for scheduler, files in by_scheduler.items():
        write_archive(folder / "trials" / f"{scheduler}{ARCHIVE_SUFFIX}", files)
    for path in loose:
        path.unlink()


if __name__ == "__main__":
    ship(Path(sys.argv[1]))
