"""Adds our cache's files to `torch.compiler.save_cache_artifacts`. Import it for that.

They are the kernels, mainloops, traces and plans that this process has used. All go into one
artifact, since of a process's several saves PyTorch loads only what the last one has added.
"""

from __future__ import annotations

import pickle
from typing import ClassVar

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from compiler.runtime.build import cache


class _Files(CacheArtifact):  # type: ignore[misc]
    """The files that have been used. They are read when they are saved, and so take no memory."""

    used: ClassVar[set[str]] = set()
    saves = 0  # the key of the artifact that is yet to be saved

    def __init__(self, key: str, content: bytes) -> None:
        self.__dict__.update(key=key, _loaded=content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Files) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def content(self) -> bytes:
        if self._loaded:
            return bytes(self._loaded)
        _Files.saves += 1
        return pickle.dumps({name: own for name in sorted(self.used) if (own := cache.peek(name))})

    def populate_cache(self) -> None:
        for name, content in pickle.loads(self._loaded).items():
            cache.write(name, content)

    @staticmethod
    def type() -> str:
        return "fusetune"


def _record(name: str) -> None:
    _Files.used.add(name)
    CacheArtifactManager.record_artifact(_Files.type(), f"files {_Files.saves}", b"")


CacheArtifactFactory.register(_Files)
cache.USE_OBSERVERS.append(_record)
