"""Keeps the kernel cache within its size limit, by dropping the least recently used files.

A file's time of modification is that of its last use. The folder's size is kept as a running total,
so a new file costs one addition, and the folder is listed only when that total passes the limit.
Readers take no lock: to them, a file that has been dropped was never built.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import InputError

SETTING = "FUSETUNE_CACHE_LIMIT"
DEFAULT_LIMIT = "2GB"
LOCKS = "locks"  # the subfolder of lock files and logs
_UNITS = {"": 1} | {
    f"{prefix}{binary}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_SHARE_KEPT = 0.8  # of the limit, so that a full cache is not listed again at every new file
_DRAFT_SECONDS = 3600  # after which a half-written file must be that of a process that was killed
# A built file's lock has its name, and its log adds `.log`. Other locks have no such hash.
_COMPANION = re.compile(r"([0-9a-f]{32}\.\w+)(\.log)?")


@dataclass(frozen=True)
class _File:
    path: str
    size: int
    last_use: float


def size_limit() -> float:
    """The most bytes that the cache may hold, which may be infinite."""
    given = os.environ.get(SETTING, "").strip() or DEFAULT_LIMIT
    if given.lower() == "none":
        return math.inf
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([a-z]*)", given.lower())
    if not found or found[2] not in _UNITS or not float(found[1]):
        raise InputError(
            f"{SETTING} is {given!r}: give a size such as 500MB or 8GB, or none for no limit"
        )
    return float(found[1]) * _UNITS[found[2]]


def size_of(folder: Path) -> int:
    """The bytes in a cache's folder that count towards its limit."""
    return sum(file.size for files in _entries(folder).values() for file in files)


def note_use(path: Path) -> None:
    with suppress(OSError):  # in a read-only folder, nothing is dropped either
        os.utime(path)


def note_new_file(path: Path, size: int) -> None:
    """Counts a file that has just been written, and drops others if the cache is then too large."""
    limit, folder = size_limit(), path.parent
    try:
        with (folder / LOCKS / "total").open("a+b", buffering=0) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                ledger.seek(0)
                known = ledger.read()
                total = int(known) + size if known.isdigit() else None
                if total is None or total > limit:
                    total = _trim(folder, limit, spared=path.name)
                ledger.truncate(0)
                ledger.write(b"%d" % total)
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would not do, after a fork
    except OSError as error:
        message = f"cannot keep the kernel cache {folder} within {SETTING} ({error.strerror})"
        warnings.warn(message, stacklevel=1)


def _trim(folder: Path, limit: float, spared: str) -> int:
    """Drops the oldest files if the folder is over the limit, and returns the bytes that stay."""
    entries = _entries(folder)
    total = sum(file.size for files in entries.values() for file in files)
    if total <= limit:
        return total
    entries.pop(spared, None)
    for files in sorted(entries.values(), key=lambda files: max(f.last_use for f in files)):
        if total <= limit * _SHARE_KEPT:
            break
        for file in files:
            with suppress(PermissionError):  # as for another user's file
                Path(file.path).unlink(missing_ok=True)
                total -= file.size
    return total


def _entries(folder: Path) -> dict[str, list[_File]]:
    """Each built file by its name, with its lock and its log. A failed build has only those."""
    entries: dict[str, list[_File]] = defaultdict(list)
    for name, file in _files_in(folder):
        if not name.endswith(".draft") or time.time() - file.last_use > _DRAFT_SECONDS:
            entries[name].append(file)
    for name, file in _files_in(folder / LOCKS):
        if companion := _COMPANION.fullmatch(name):
            entries[companion[1]].append(file)
    return entries


def _files_in(folder: Path) -> Iterator[tuple[str, _File]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for each in listing:
            with suppress(FileNotFoundError):  # if it has just gone
                if each.is_file(follow_symlinks=False):
                    status = each.stat()
                    yield each.name, _File(each.path, status.st_size, status.st_mtime)
