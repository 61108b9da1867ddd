"""Which of a baseline's benchmarks a pytest command was meant to run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import pytest


class Scope:
    """A pytest plugin that holds the names of the tests which the command selects.

    A benchmark outside it was left out on purpose, and so does not count as missing.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._deselected: set[str] = set()

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected.update(item.nodeid for item in items)

    def __contains__(self, name: str) -> bool:
        config = self._config
        if name in self._deselected or config.getoption("lf", False):
            return False
        file, _, test = name.partition("::")
        if not (path := config.rootpath / file).is_file():
            return True  # it was moved or deleted, or pytest's root has moved
        ignored = config.getoption("ignore") or []
        is_named = [any(self._names(e, path, test) for e in w) for w in (config.args, ignored)]
        return is_named == [True, False]

    def _names(self, word: str, path: Path, test: str) -> bool:
        """Whether a word of the command, such as `tests/test_a.py::TestB`, takes in that test."""
        place, _, wanted = word.partition("::")
        chosen = os.path.abspath(self._config.invocation_params.dir / place)
        is_chosen = not wanted or f"{test}::".startswith((f"{wanted}::", f"{wanted}["))
        return is_chosen and path.is_relative_to(chosen)
