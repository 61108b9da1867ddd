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

from compiler.errors import BuildError
from compiler.files import cache_directory, write_atomically
from compiler.runtime.counters import TOTALS

FORMAT = 1
_CHECKSUM_BYTES = 32

_stand_ins: dict[Path, Path] = {}  # the temporary folder for each cache that cannot be written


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
        """The path of the built file, if the cache has an intact one."""
        folders = filter(None, [_directory(), _stand_ins.get(_directory())])
        return next(filter(_is_intact, (each / self.file_name for each in folders)), None)

    def fetch(self) -> Path:
        """The path of the built file, which is built first unless it is cached.

        Of several processes that want it at once, one builds it and the others wait.
        """
        if path := self.cached():
            return path
        build = functools.cache(self._build_and_count)  # a write that fails costs no second build
        try:
            return self._fetch_into(_directory(), build)
        except OSError as error:  # a folder that is read-only, or a disk that is full
            reason = f"cannot write the kernel cache {_directory()} ({error.strerror})"
        try:
            return self._fetch_into(_stand_in(reason), build)
        except OSError as error:
            raise BuildError(
                f"{reason}, nor a temporary folder ({error.strerror}): make room, or set "
                "FUSETUNE_HOME to another folder"
            ) from None

    def _build_and_count(self) -> bytes:
        binary = self.build()
        TOTALS.compiles += 1
        return binary

    def _fetch_into(self, directory: Path, build: Callable[[], bytes]) -> Path:
        path = directory / self.file_name
        (directory / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "locks" / self.file_name):
            if not _is_intact(path):
                binary = build()
                write_atomically(path, binary + hashlib.sha256(binary).digest())
        return path

    def content(self) -> bytes:
        """The binary without its checksum, which is built first unless it is cached."""
        return self.fetch().read_bytes()[:-_CHECKSUM_BYTES]


def lock_path(name: str) -> Path:
    """The path for a lock, a queue or a log that the processes which use the cache share."""
    return _directory() / "locks" / name


def is_writable() -> bool:
    try:
        (_directory() / "locks").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_directory()).close()
    except OSError:
        return False
    return True


def _directory() -> Path:
    return cache_directory() / f"v{FORMAT}"


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _stand_in(reason: str) -> Path:
    """A temporary folder, for the kernels that the cache cannot take."""
    if _directory() not in _stand_ins:
        temporary = _stand_ins[_directory()] = Path(tempfile.mkdtemp(prefix="fusetune-"))
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        warnings.warn(
            f"{reason}, so new kernels last only as long as this process: set FUSETUNE_HOME to a "
            "writable folder",
            stacklevel=1,
        )
    return _stand_ins[_directory()]
