"""Refuses the lines that no guard can follow, if a trace reaches them. Most are never reached."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.traced import Traced

Location = tuple[str, int]  # a file and a line


@dataclass(frozen=True)
class Unguarded:
    """The lines of a function that read something which no guard can check."""

    reads: dict[Location, str] = field(default_factory=dict)  # what each line reads, in words
    # The same for PyTorch's random numbers, which only a call on its tensors can follow.
    draws: dict[Location, str] = field(default_factory=dict)
    types: dict[Location, set[str]] = field(default_factory=dict)  # the `x` of each `type(x)`

    @contextmanager
    def refusing(self, follows_draws: bool) -> Iterator[None]:
        """Watches a trace with `sys.settrace`, and raises afterwards if it ran such a line."""
        reads = self.reads if follows_draws else self.draws | self.reads
        files, earlier = {file for file, _ in (*reads, *self.types)}, sys.gettrace()
        errors: list[ProgramError] = []

        def watch(frame: FrameType, event: str, _: object) -> Any:
            location = frame.f_code.co_filename, frame.f_lineno
            if event == "line" and location in reads:
                errors.append(refusal(reads[location], location))
            if any(isinstance(frame.f_locals.get(n), Traced) for n in self.types.get(location, ())):
                errors.append(refusal("an argument's type(): use isinstance", location))
            return watch if location[0] in files else None

        if files:
            sys.settrace(watch)
        try:
            yield
        finally:
            if files:
                sys.settrace(earlier)
            if errors:  # this replaces any error of the trace, which it will have caused
                raise errors[0] from None


def refusal(what: str, location: Location | None) -> ProgramError:
    error = ProgramError(f"a fused function cannot read {what}")
    if location is not None:
        error.location = f"{os.path.basename(location[0])}:{location[1]}"
    return error
