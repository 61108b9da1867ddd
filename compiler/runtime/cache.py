"""The kernel cache on disk, which any number of processes may share.

A file is named by the hash of all that went into it, and ends with a checksum of its content. The
loaders of cubins and of shared libraries both ignore such a tail.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from compiler.files import cache_directory, write_atomically
from compiler.runtime.counters import TOTALS

FORMAT = 1
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Recipe:
    """How to build one binary."""

    ingredients: tuple[str, ...]  # the source, the flags, and whatever else changes the result
    suffix: str
    build: Callable[[], bytes]

    @property
    def file_name(self) -> str:
        return hashlib.sha256("\0".join(self.ingredients).encode()).hexdigest()[:32] + self.suffix

    def cached(self) -> Path | None:
        path = _directory() / self.file_name
        return path if _is_intact(path) else None

    def fetch(self) -> Path:
        """The built file. Of several processes that want it at once, one builds it."""
        if path := self.cached():
            return path
        directory = _writable(_directory())
        path = directory / self.file_name
        with FileLock(directory / "locks" / self.file_name):
            if not _is_intact(path):
                binary = self.build()
                TOTALS.compiles += 1
                write_atomically(path, binary + hashlib.sha256(binary).digest())
        return path

    def content(self) -> bytes:
        return self.fetch().read_bytes()[:-_CHECKSUM_BYTES]


def lock_path(name: str) -> Path:
    """For a file by which processes that share the cache take turns, or leave word."""
    return _directory() / "locks" / name


def is_writable() -> bool:
    return _why_unwritable(_directory()) is None


def _directory() -> Path:
    return cache_directory() / f"v{FORMAT}"


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _why_unwritable(directory: Path) -> str | None:
    try:
        (directory / "locks").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return str(error.strerror)
    return None


def _writable(directory: Path) -> Path:
    reason = _why_unwritable(directory)
    return _stand_in(directory, reason) if reason else directory


@functools.cache
def _stand_in(directory: Path, reason: str) -> Path:
    warnings.warn(
        f"cannot write the kernel cache {directory} ({reason}), so new kernels last only as long "
        "as this process: set FUSETUNE_HOME to a writable folder",
        stacklevel=1,
    )
    temporary = Path(tempfile.mkdtemp(prefix="fusetune-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return _writable(temporary)
