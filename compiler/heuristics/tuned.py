"""The user's tuned parameters: one small JSON file for each problem and kind of device."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from compiler.files import flaw, tuned_directory, write_atomically
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.space import Params, Point

FORMAT = 1


class UnreadableError(Exception):
    """A file of tuned parameters, or a model, that cannot be used. The message says why."""


@dataclass(frozen=True)
class Tuned:
    """The tuner's winner for one problem, with its scheduler's version at that time."""

    scheduler: str
    scheduler_version: int
    params: Params

    @property
    def point(self) -> Point:
        return Point(self.scheduler, self.params)


def folder_for(target: Target) -> Path:
    return tuned_directory() / target.folder


def path_for(problem: Problem) -> Path:
    return _path(problem.target.folder, problem.key)


def _path(device: str, key: str) -> Path:
    return tuned_directory() / device / f"{key}.json"


def save(problem: Problem, tuned: Tuned) -> None:
    install(problem.target.folder, problem.key, tuned, problem.description)


def install(device: str, key: str, tuned: Tuned, description: Sequence[str]) -> None:
    """Writes the tuned parameters of the problem with this key.

    `device` is a `Target.folder`. `description` only tells people what the problem is.
    """
    content = {"format": FORMAT, **asdict(tuned), "problem": description}
    write_atomically(_path(device, key), json.dumps(content, indent=1).encode())


def load(problem: Problem) -> Tuned | None:
    """A problem's tuned parameters, if any. Raises `UnreadableError` for an unusable file."""
    return read(path_for(problem))


def read(path: Path) -> Tuned | None:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise UnreadableError(f"{path} has format {content['format']}: upgrade fusetune")
        return Tuned(content["scheduler"], content["scheduler_version"], dict(content["params"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UnreadableError(f"{path} cannot be read ({flaw(error)})") from None
