"""Hashes of what traces and plans depend on. Equal keys must mean that an entry is right."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from compiler.files import learned_directory, tuned_directory
from compiler.heuristics.problem import Target
from compiler.ir.domain import IterDomain
from compiler.runtime.disk.pickling import UncacheableError

_PACKAGE = Path(__file__).parents[2]


def _source_hash() -> str:
    """A hash of the compiler's own files, among them the CUDA headers and the shipped defaults."""
    total = hashlib.sha256()
    for path in _files_in(str(_PACKAGE)):
        with open(path, "rb") as file:
            total.update(f"\0{path.removeprefix(str(_PACKAGE))}\0".encode() + file.read())
    return total.hexdigest()


def _files_in(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (os.path.join(parent, each) for each in sorted(names) if each[0] != ".")


# It is read at import, since the files may change while the code that was loaded from them runs.
SOURCE = _source_hash()


def key_of(*parts: object) -> str:
    """A key for this build of fusetune, and for `parts`, whose `repr` must say all about them."""
    text = repr((SOURCE, sys.version_info[:2], np.__version__, parts))
    return hashlib.sha256(text.encode()).hexdigest()


def graph_hash(*parts: object) -> str:
    """A hash of fusions and other data, with every field of every node."""
    try:
        _GraphPickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(parts)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UncacheableError(f"its graph cannot be hashed ({error})") from None
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _GraphPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, IterDomain):  # whose number only counts the axes made before it
            return IterDomain, (), vars(value) | {"number": 0}
        return NotImplemented


def parameters_hash(target: Target) -> str:
    """A hash of the user's tuned parameters and learned models for a kind of device."""
    folders = (each / target.folder for each in (tuned_directory(), learned_directory()))
    return _content_hash(tuple(_stamp(path) for each in folders for path in _files_in(str(each))))


def _stamp(path: str) -> tuple[str, int, int, int]:
    """A file's path, with what changes when it is written."""
    try:
        status = os.stat(path)
    except OSError:
        return path, 0, 0, 0
    return path, status.st_ino, status.st_ctime_ns, status.st_size


@functools.lru_cache(maxsize=8)
def _content_hash(stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    """A hash of files by their names and contents, which a copy of them has too."""
    total = hashlib.sha256()
    for path in (Path(each[0]) for each in stamps):
        try:
            content = path.read_bytes()
        except OSError:  # the planner reports that
            content = b""
        total.update(f"\0{path.name}\0".encode() + content)
    return total.hexdigest()
