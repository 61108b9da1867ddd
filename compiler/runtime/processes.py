"""How fusetune starts its own modules in other processes."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def module_command(module: str) -> list[str]:
    """With -P, no file in the user's folder can stand in for a package."""
    return [sys.executable, "-P", "-m", module]


def same_packages() -> dict[str, str]:
    """An environment in which Python finds the packages that this process does."""
    root = str(Path(__file__).parents[2])
    return os.environ | {"PYTHONPATH": os.pathsep.join([root, *filter(None, sys.path[1:])])}
