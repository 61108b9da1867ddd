"""Reads and writes entries, each as a checksummed file beside the built kernels.

Any file may be missing or damaged, and that is only a miss. An entry is named by the hash of its
content. It is found through an `Index`, which is named by a key.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from compiler.files import is_switched_off
from compiler.runtime.build import cache
from compiler.runtime.disk.pickling import dumps

SETTING = "FUSETUNE_WARM_START"
_MOST_LABELS = 256  # in an index; beyond this, the oldest is dropped

Label = TypeVar("Label")


def is_allowed() -> bool:
    return not is_switched_off(SETTING)


def save(entry: object) -> str:
    """Writes an entry, and returns the name for `load`. Raises `UncacheableError`."""
    content = dumps(entry)
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.entry"
    cache.write(name, content)
    return name


def load(name: str) -> Any:
    """The entry that `save` gave this name, or None if it is no longer there."""
    try:
        return (content := cache.read(name)) and pickle.loads(content)
    except (ImportError, AttributeError):  # it names something that this process lacks
        return None


class Index(Generic[Label]):
    """The alternatives that share a key, as a label for each which says when it serves.

    If two processes add a label at once, one may be lost. Its entry is then made again later.
    """

    def __init__(self, key: str) -> None:
        self._name = f"{key[:32]}.index"

    def labels(self) -> list[Label]:
        """The labels, with the newest first."""
        return load(self._name) or []

    def add(self, label: Label, replaces: Callable[[Label], bool]) -> None:
        others = (each for each in self.labels() if not replaces(each))
        cache.write(self._name, dumps([label, *others][:_MOST_LABELS]))
