"""Waits for other threads in a way that Ctrl-C and SIGTERM always end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

_Result = TypeVar("_Result")


def as_finished(futures: Iterable[Future[_Result]]) -> Iterator[Future[_Result]]:
    """Each future once it is done.

    Unlike `as_completed` it wakes now and then. A signal that another thread receives ends no wait,
    and its handler runs only when the main thread does.
    """
    pending = set(futures)
    while pending:
        done, pending = wait(pending, timeout=0.5, return_when=FIRST_COMPLETED)
        yield from done
