"""The entry points by which a shell, pytest and PyTorch reach the other two packages.

A user's own module may be called `compiler` or `autotune`, so nothing here imports those until it
must, and then it first checks that they are ours.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path


def require_ours(*packages: str) -> None:
    """Raises an ImportError if another module hides one of these packages."""
    for package in packages:
        loaded = getattr(sys.modules.get(package), "__spec__", None)
        spec = loaded or importlib.util.find_spec(package)
        ours = Path(__file__).resolve().parents[1] / package / "__init__.py"
        if spec and (not spec.origin or Path(spec.origin).resolve() != ours):
            found = spec.origin or next(iter(spec.submodule_search_locations or ()), package)
            raise ImportError(f"{found} hides fusetune's own package `{package}`: rename it")


def main() -> None:
    """The `autotune` command."""
    try:
        require_ours("autotune", "compiler")
    except ImportError as error:
        sys.exit(f"autotune: {error}")
    from autotune.__main__ import main

    main()
