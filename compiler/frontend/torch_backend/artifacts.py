"""Adds our cache's files to `torch.compiler.save_cache_artifacts`. Import it for that.

They are the kernels, mainloops, traces and plans that this process has used.
"""

from __future__ import annotations

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from compiler.runtime.build import cache


class _CachedFile(CacheArtifact):  # type: ignore[misc]
    """A file of the cache, by its name. It is read when it is saved, and so takes no memory."""

    def __init__(self, key: str, content: bytes) -> None:
        self.__dict__.update(key=key, _loaded=content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CachedFile) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def content(self) -> bytes:
        return self._loaded or cache.read(self.key) or b""

    def populate_cache(self) -> None:
        if self._loaded:  # unless it had been dropped by the time that it was saved
            cache.write(self.key, self._loaded)

    @staticmethod
    def type() -> str:
        return "fusetune"


def _record(name: str) -> None:
    CacheArtifactManager.record_artifact(_CachedFile.type(), name, b"")


CacheArtifactFactory.register(_CachedFile)
cache.USE_OBSERVERS.append(_record)
