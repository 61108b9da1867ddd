"""Where the library keeps a user's files, and how it writes them safely."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    """The folder of built kernels, which can be deleted at any time."""
    return _home() / "kernels" if _is_moved() else platformdirs.user_cache_path("fusetune")


def tuned_directory() -> Path:
    return _data_directory() / "tuned"


def learned_directory() -> Path:
    return _data_directory() / "learned"


def _data_directory() -> Path:
    return _home() if _is_moved() else platformdirs.user_data_path("fusetune")


def _is_moved() -> bool:
    return bool(os.environ.get("FUSETUNE_HOME"))


def _home() -> Path:
    return Path(os.environ["FUSETUNE_HOME"]).expanduser().absolute()


def is_switched_off(variable: str) -> bool:
    """Whether an environment variable turns off something that is on by default."""
    return os.environ.get(variable, "").strip().lower() in ("0", "false", "no", "off")


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that readers see all of it or none, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flaw(error: Exception) -> str:
    """A short account of why a file did not parse. An error's `repr` may hold the whole file."""
    text = f"it has no {error}" if isinstance(error, KeyError) else str(error)
    return text if len(text) <= 200 else f"{text[:200]}..."
