"""Finds a device's trial files, which lie loose in `trials/` or packed in archives there.

A run writes one loose CSV file for each problem. An archive is a `.tar.xz` of such files, which is
how a folder with thousands of them is kept in version control.
"""

from __future__ import annotations

import functools
import io
import lzma
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from autotune.errors import UsageError
from autotune.records import tables
from compiler.files import write_atomically

ARCHIVE_SUFFIX = ".tar.xz"
MOST_UNPACKED_BYTES = 2**30  # of one archive


@dataclass(frozen=True)
class TrialFile:
    """One run's trials of one problem. Its name is `<problem>.<run>.csv`."""

    path: Path  # for a packed file, the archive's path and then the file's name
    packed: bytes | None = None  # its content, if it is in an archive

    @property
    def problem(self) -> str:
        return self.path.name.partition(".")[0]

    def content(self) -> bytes:
        return self.path.read_bytes() if self.packed is None else self.packed

    def rows(self) -> list[tables.Row]:
        return tables.parse(self.path, self.content())


def trial_files(folder: Path, key: str = "") -> list[TrialFile]:
    """The files in a device's folder, by name. With a `key`, only those of that problem."""
    trials = folder / "trials"
    archives = sorted(trials.glob(f"*{ARCHIVE_SUFFIX}"))
    packed = (each for path in archives for each in _unpacked(path, path.stat().st_mtime_ns))
    found: dict[str, TrialFile] = {}
    for file in (*packed, *map(TrialFile, trials.glob(f"*{key}.*.csv" if key else "*.csv"))):
        if key in file.path.name:
            # A run only adds to its own file, so the longer of two copies has all its trials.
            other = found.setdefault(file.path.name, file)
            if other is not file and len(file.rows()) > len(other.rows()):
                found[file.path.name] = file
    return [found[name] for name in sorted(found)]


def write_archive(path: Path, files: Iterable[TrialFile]) -> None:
    """Packs trial files into one archive.

    The same files give the same bytes, so that version control sees no change.
    """
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:xz") as archive:
        for file in files:
            member, content = tarfile.TarInfo(file.path.name), file.content()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write_atomically(path, packed.getvalue())


@functools.lru_cache(maxsize=16)
def _unpacked(path: Path, modified: int) -> list[TrialFile]:
    """An archive's files. `modified` is only part of the cache's key."""
    try:
        return list(_members(path))
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise tables.damaged(path, error) from None


def _members(path: Path) -> Iterator[TrialFile]:
    with tarfile.open(path, "r:xz") as archive:
        for member in archive:
            if member.offset_data + member.size > MOST_UNPACKED_BYTES:
                raise UsageError(f"{path} holds over 1 GiB: divide it into several archives")
            name = PurePosixPath(member.name).name
            # macOS's tar adds a hidden file of attributes beside each real one.
            is_trials = member.isfile() and name.endswith(".csv") and not name.startswith(".")
            if is_trials and (content := archive.extractfile(member)):
                yield TrialFile(path / name, content.read())
