"""What replay needs of a device: to record steps, to run them again, and to copy memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from compiler.launch.program import Extern, Launch, Step
from compiler.runtime.arrays import Array, Library

ON_THE_CPU = "it runs on the CPU"
# Takes the addresses to copy from, and those to copy to.
Copier: TypeAlias = Callable[[Sequence[int], Sequence[int]], None]


class RefusalError(Exception):
    """Something cannot be recorded: one step, or if that is None, a stretch at some sizes."""

    def __init__(self, reason: str, step: Step | None = None) -> None:
        super().__init__(reason)
        self.step = step


class Tape(Protocol):
    """A graph while it is recorded. Nothing that is added to it runs yet."""

    def add(self, step: Launch | Extern, call: Callable[[], Array]) -> Array:
        """Records what `call` would run for a step, and returns its result, which holds no data."""

    def finish(self) -> Callable[[], None]:
        """The function that runs the graph, and that keeps it alive."""


class Recorder(Protocol):
    """Records the graphs of one stream.

    They run one after another, and leave nothing behind. So they all share one pool of memory,
    which lives as long as the recorder does.
    """

    def __init__(self, library: Library, stream: int) -> None: ...

    @staticmethod
    def why_unavailable(library: Library) -> str | None:
        """Why no call on this library's arrays can be recorded, or None."""

    @staticmethod
    def watch_reader(library: Library) -> Callable[[], bool]:
        """A function that says whether each step must be seen, as by a user's capture."""

    def recording(self, steps: Sequence[Step]) -> AbstractContextManager[Tape | None]:
        """A block in which this thread allocates from the pool. It gives None if it is too early.

        The pool's memory goes to no one else, even once the arrays in it are freed.
        """

    def held_bytes(self) -> int:
        """The size of the pool."""

    def copier(self, counts: Sequence[int]) -> Copier:
        """A function that copies several ranges, of so many bytes each, on the stream."""
