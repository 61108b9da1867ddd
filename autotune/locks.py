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

# Takes a turn on a GPU: within the context that it returns, no other worker uses that GPU.
Turn: TypeAlias = Callable[[], AbstractContextManager[object]]


class BusyError(Exception):
    """Another process is tuning this problem."""


@contextmanager
def gpu_turn(uuid: str | None) -> Iterator[None]:
    """Holds a GPU's lock, so that workers which share it do not disturb each other's timing.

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
    """Locks a name against other processes, or raises `BusyError` if one of them has it.

    The lock is on one byte of the file, at the name's hash, so one empty file serves every name.
    """
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number_for(name))
        except OSError as error:
            raise BusyError if error.errno in (errno.EACCES, errno.EAGAIN) else error from None
        yield


def number_for(name: str) -> int:
    """A 60-bit hash of a name, which is the same in every process."""
    return int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)
