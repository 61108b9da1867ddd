"""The kernel cache on disk, which any number of processes may share.

A file is named by the hash of all that went into it, and ends with a checksum of its content. The
loader of shared libraries ignores such a tail. Any process may drop any file at any time, to keep
the cache within the size limit of `eviction.py`.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from compiler.errors import BuildError, InputError
from compiler.files import cache_directory, write_atomically
from compiler.runtime.build import eviction
from compiler.runtime.counters import TOTALS

FORMAT = 1
_CHECKSUM_BYTES = 32
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.\w+")

USE_OBSERVERS: list[Callable[[str], None]] = []  # each gets the name of a file that is used
_stand_ins: dict[Path, Path] = {}  # the temporary folder for each cache that cannot be written


@dataclass(frozen=True)
class _Built:
    path: Path
    binary: bytes  # without the checksum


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
        return built.path if (built := self._find()) else None

    def fetch(self) -> Path:
        """The path of the built file, which is built first unless it is cached.

        Of several processes that want it at once, one builds it and the others wait. The file may
        be dropped before it is opened, so a reader should use `content`.
        """
        return self._find_or_build().path

    def content(self) -> bytes:
        """The binary without its checksum, which is built first unless it is cached."""
        return self._find_or_build().binary

    def _find(self) -> _Built | None:
        folders = filter(None, [_directory(), _stand_ins.get(_directory())])
        return next(filter(None, (_read(each / self.file_name) for each in folders)), None)

    def _find_or_build(self) -> _Built:
        eviction.size_limit()  # a bad setting is an error before any build, and with a full cache
        if built := self._find():
            return built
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

    def _fetch_into(self, directory: Path, build: Callable[[], bytes]) -> _Built:
        path = directory / self.file_name
        (directory / eviction.LOCKS).mkdir(parents=True, exist_ok=True)
        with FileLock(directory / eviction.LOCKS / self.file_name):
            return _read(path) or _write(path, build())


def read(name: str) -> bytes | None:
    """The content of a file without its checksum, if the cache has an intact one of this name."""
    return found.binary if (found := _read(_directory() / name)) else None


def peek(name: str) -> bytes | None:
    """The same as `read`, but it does not count as a use of the file."""
    return _intact(_directory() / name)


def write(name: str, content: bytes) -> None:
    """Adds or replaces a file that can be done without, if the cache can be written."""
    if not _FILE_NAME.fullmatch(name):
        raise InputError(f"{name!r} is not the name of a file in the kernel cache")
    with suppress(OSError):  # the first kernel that is built warns of that
        (_directory() / eviction.LOCKS).mkdir(parents=True, exist_ok=True)
        _write(_directory() / name, content)


def size() -> int:
    """The bytes in the cache that count towards its limit."""
    return eviction.size_of(_directory())


def lock_path(name: str) -> Path:
    """The path for a lock, a queue or a log that the processes which use the cache share."""
    return _directory() / eviction.LOCKS / name


def is_writable() -> bool:
    try:
        (_directory() / eviction.LOCKS).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_directory()).close()
    except OSError:
        return False
    return True


def _directory() -> Path:
    return cache_directory() / f"v{FORMAT}"


def _intact(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    binary, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


def _read(path: Path) -> _Built | None:
    """A file of the cache, if it is there and intact. That counts as a use of it."""
    if (binary := _intact(path)) is None:
        return None
    eviction.note_use(path)
    _observe(path)
    return _Built(path, binary)


def _write(path: Path, binary: bytes) -> _Built:
    """Writes a file of the cache. Every file is written here, so that the limit counts it."""
    write_atomically(path, binary + hashlib.sha256(binary).digest())
    eviction.note_new_file(path, len(binary) + _CHECKSUM_BYTES)
    _observe(path)
    return _Built(path, binary)


def _observe(path: Path) -> None:
    for observe in USE_OBSERVERS:
        observe(path.name)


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
