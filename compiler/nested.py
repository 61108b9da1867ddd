"""Finds and replaces the leaves of a call's arguments, which may be nested in containers."""

from __future__ import annotations

from collections.abc import Callable
from types import UnionType
from typing import Any, TypeAlias

Nested: TypeAlias = Any  # any object, or a list, tuple or dict of those


class Verbatim(str):
    """A string whose `repr` has no quotes, so that it stays code within a list's `repr`."""

    def __repr__(self) -> str:
        return str(self)


def map_leaves(nested: Nested, kind: type | UnionType, function: Callable[[Any], object]) -> Nested:
    """A copy in which each instance of `kind` is replaced by `function` of it."""
    if isinstance(nested, kind):
        return function(nested)
    if isinstance(nested, list):
        return [map_leaves(each, kind, function) for each in nested]
    if type(nested) is tuple:
        return tuple([map_leaves(each, kind, function) for each in nested])
    if isinstance(nested, dict):
        return {key: map_leaves(each, kind, function) for key, each in nested.items()}
    return nested


def leaves(nested: Nested, kind: type | UnionType) -> list[Any]:
    """The instances of `kind`, in the order in which `map_leaves` meets them."""
    found: list[Any] = []
    map_leaves(nested, kind, found.append)
    return found
