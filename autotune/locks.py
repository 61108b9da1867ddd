"""Locks between processes. The system releases them when their holder dies, however it does."""

from __future__ import annotations

import errno
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeAlias

from compiler.runtime.build.cache import is_writable, lock_path

Turn: TypeAlias = Callable[[], AbstractContextManager[object]]


class BusyError(Exception):
    """Another process is tuning this problem."""


@contextmanager
def gpu_turn(uuid: str | None) -> Iterator[None]:
    """Workers that share a GPU take turns, so that none disturbs another's timing.

    A turn is a few milliseconds, which is too short for `filelock`, since that polls.
    """
    if uuid is None or not is_writable():
        yield
        return
    with lock_path(f"gpu-{uuid}").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def claim(path: Path, name: str) -> Iterator[None]:
    """Holds one byte of the file, so that an empty file serves for every name."""
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number_for(name))
        except OSError as error:
            raise BusyError if error.errno in (errno.EACCES, errno.EAGAIN) else error from None
        yield


def number_for(name: str) -> int:
    return int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)
