"""What `autotune learn` prints."""

from __future__ import annotations

from collections.abc import Sequence

from autotune import display
from autotune.learning.learn import LOSSES, Lesson


def print_lessons(lessons: Sequence[Lesson], most_rules: int) -> None:
    for each in lessons:
        print(
            f"{each.scheduler} on {each.device}: {each.problems:,} problems, "
            f"{each.exhausted:,} with every candidate measured"
        )
        display.print_table(
            ["time lost to the best known, %", "geometric mean", "95th percentile"],
            ([LOSSES[name], loss.mean, loss.p95] for name, loss in each.losses.items()),
        )
        if each.model is None:
            print(f"not installed: {each.refusal}\n")
            continue
        rules = each.model.rules
        print(f"installed: {len(rules)} rules, by which the cheapest candidate is chosen")
        print("".join(f"{rule}\n" for rule in rules[:most_rules]), end="")
        if len(rules) > most_rules > 0:
            print(f"and {len(rules) - most_rules} that matter less")
        print()
