"""A `cached_property` that takes no lock.

Python 3.11's own has one lock for all instances of a class. Two properties that read each other
then deadlock when two threads plan at once. Here, two threads may both compute a value instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):  # noqa: N801
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
