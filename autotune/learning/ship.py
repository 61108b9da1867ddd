"""Rebuilds the library's shipped defaults from a results folder, as `make defaults` does.

python -m autotune.learning.ship results
"""

from __future__ import annotations

import sys
from pathlib import Path

from autotune.learning.learn import folders_in, learn
from autotune.learning.printing import print_lessons
from compiler.files import write_atomically
from compiler.heuristics.learned import shipped_path


def ship(results: Path) -> None:
    lessons = list(learn(folders_in(results, on_host=False), rivals_shipped=False))
    # Of several devices of one architecture, that with the most problems comes last, and stays.
    for lesson in sorted(lessons, key=lambda each: each.problems):
        path = shipped_path(f"{lesson.arch}", lesson.scheduler)
        if lesson.model:
            write_atomically(path, lesson.model.as_json())
        else:
            path.unlink(missing_ok=True)
    print_lessons(lessons, most_rules=0)


if __name__ == "__main__":
    ship(Path(sys.argv[1]))
