"""Turns a call's keywords, and its lists and dicts of arrays, into one flat tuple and back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.runtime.arrays import library_of


@dataclass(frozen=True)
class Packing:
    """How a container held its items. As the last of a flat call's arguments, it describes all."""

    kind: type
    keys: tuple[Hashable, ...]  # of a dict
    items: int | tuple[Packing | None, ...]  # how many, or a `Packing` for each that is a container

    def filled(self, leaves: Iterator[object]) -> Any:
        inner = [None] * self.items if isinstance(self.items, int) else self.items
        items = [each.filled(leaves) if each else next(leaves) for each in inner]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return getattr(self.kind, "_make", self.kind)(items)  # a named tuple has _make


def flatten(args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
    """A call's arguments as one tuple. That is `args` itself if there is nothing to take apart."""
    if not kwargs and not any(map(_is_packed, args)):
        return args
    leaves: list[object] = []
    packing = Packing(tuple, (), (_unpack(args, leaves), _unpack(kwargs, leaves)))
    return (*leaves, packing)


def unflatten(arguments: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
    """The positional and keyword arguments that `flatten` was given."""
    if arguments and isinstance(packing := arguments[-1], Packing):
        args, kwargs = packing.filled(iter(arguments))
        return args, kwargs
    return arguments, {}


def is_intact(now: Any, before: Any) -> bool:
    """Whether some containers still hold the very items that an earlier copy of them has."""
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, dict):
        return [*now] == [*before] and is_intact([*now.values()], [*before.values()])
    return (
        isinstance(now, list | tuple)
        and len(now) == len(before)
        and all(map(is_intact, now, before))
    )


def _is_packed(argument: object) -> bool:
    """Whether an argument is a dict, or holds an array. Any other is seen whole by the trace."""
    if isinstance(argument, list | tuple):
        return any(library_of(type(each)) or _is_packed(each) for each in argument)
    return isinstance(argument, dict)


def _unpack(container: Any, leaves: list[object]) -> Packing:
    """Appends all that a container holds to `leaves`."""
    is_dict = isinstance(container, dict)
    kind, keys, items = (
        (dict, tuple(container), container.values())
        if is_dict
        else (type(container), (), container)
    )
    if not any(issubclass(each, list | tuple | dict) for each in {*map(type, items)}):
        leaves += items
        return Packing(kind, keys, len(items))
    inner: list[Packing | None] = []
    for each in items:
        if _is_packed(each):
            inner.append(_unpack(each, leaves))
        else:
            inner.append(None)
            leaves.append(each)
    return Packing(kind, keys, tuple(inner))
