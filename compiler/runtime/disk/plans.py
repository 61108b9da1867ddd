"""Keeps the variants of a plan on disk, and finds those that this process would make too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from compiler import dump
from compiler.heuristics.problem import Target
from compiler.ir.symbols import Sizes
from compiler.matmul_cutlass.instantiate import cutlass_version
from compiler.runtime.blueprints import Blueprint, Scope
from compiler.runtime.build import background
from compiler.runtime.disk import entries, keys
from compiler.runtime.disk.pickling import UncacheableError
from compiler.runtime.plan_cache import OBSERVERS


@dataclass(frozen=True)
class _Label:
    scope: Scope
    entry: str


def may_load() -> bool:
    """Whether kept plans may be used. The tuner and the IR's dumps must see planning happen."""
    return entries.is_allowed() and not (OBSERVERS or dump.is_on())


class KeptVariants:
    """The variants on disk of the plan that `key` stands for. If that is None, there are none."""

    def __init__(self, key: str | None, target: Target) -> None:
        self._target = target
        self._index: entries.Index[_Label] | None = None
        self.why_not_kept: str | None = None  # for the latest variant that was offered
        if key is not None:
            self._parameters = keys.parameters_hash(target)
            cutlass = target.arch and cutlass_version()
            self._index = entries.Index(keys.key_of(key, target, self._parameters, cutlass))

    def find(self, sizes: Sizes, suits: Callable[[Scope], bool]) -> Iterator[Blueprint]:
        """Yields the suitable variants: first any for the bucket of `sizes`, and then the nearest.

        A variant counts only if the same mainloops are built as when it was planned.
        """
        labels = self._index.labels() if self._index and may_load() else []
        labels = [each for each in labels if suits(each.scope)]
        labels.sort(key=lambda each: (not each.scope.is_for(sizes), each.scope.distance(sizes)))
        is_built = functools.cache(background.is_cached)
        for label in labels:
            scope = label.scope
            is_current = all(map(is_built, scope.mainloops)) and not any(
                map(is_built, scope.unbuilt)
            )
            if is_current and (blueprint := entries.load(label.entry)):
                yield blueprint

    def keep(self, blueprint: Blueprint) -> None:
        """Writes a variant, in place of any that was made for the same sizes."""
        if self._index is None:
            return
        try:
            if blueprint.has_failed:
                raise UncacheableError("a fusion failed to build")
            if keys.parameters_hash(self._target) != self._parameters:
                raise UncacheableError("the tuned parameters changed while it was in use")
            label = _Label(blueprint.scope, entries.save(blueprint))
            self._index.add(label, replaces=lambda old: old.scope.example == label.scope.example)
        except UncacheableError as error:
            self.why_not_kept = str(error)
