"""Turns a call's keywords, and its containers of arrays, into one flat tuple and back.

The `self` of a method is such a container too, of the attributes that its code may read. Dynamo
traces `flatten` and `filled`, so they keep to plain Python.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compiler.errors import InputError
from compiler.frontend.fuse import objects
from compiler.runtime.arguments import SIGNATURES

_DEEPEST = 64  # levels of objects within objects


class Static:
    """The kind of a `Packing` that is one value, which the trace sees as it is."""


class Packing(NamedTuple):
    """How a container held its items. As the last of a flat call's arguments, it describes all."""

    kind: type
    keys: tuple[Hashable, ...]  # of a dict or an object. A static value is here, after its type.
    items: int | tuple[Packing | None, ...]  # how many, or a `Packing` for each that is a container


SIGNATURES[Packing] = lambda packing: packing


def filled(packing: Packing, leaves: Iterator[object]) -> Any:
    """A container like the one that was packed, with these leaves."""
    kind: Any = packing.kind
    if kind is Static:
        return packing.keys[1]
    inner = [None] * packing.items if isinstance(packing.items, int) else packing.items
    items = [next(leaves) if each is None else filled(each, leaves) for each in inner]
    if kind is dict:
        return dict(zip(packing.keys, items, strict=True))
    if kind is list or kind is tuple:
        return kind(items)
    if not issubclass(kind, list | tuple):
        return objects.made(kind, dict(zip(packing.keys, items, strict=True)))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def flatten(
    args: Sequence[object], kwargs: Mapping[str, object], names: frozenset[str] | None = None
) -> Sequence[object]:
    """A call's arguments as one tuple. That is `args` itself if there is nothing to take apart.

    For a method, `names` has those of the attributes that it may read.
    """
    if not kwargs and names is None and not any(map(_is_packed, args)):
        return args
    leaves: list[object] = []
    if names is None:
        positional = unpack(args, leaves)
    else:
        inner = [_of_attribute(args[0], leaves, names, 0), *[_of_item(e, leaves) for e in args[1:]]]
        positional = Packing(tuple, (), tuple(inner))
    packing = Packing(tuple, (), (positional, unpack(kwargs, leaves)))
    return (*leaves, packing)


def unflatten(arguments: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
    """The positional and keyword arguments that `flatten` was given."""
    if arguments and isinstance(packing := arguments[-1], Packing):
        args, kwargs = filled(packing, iter(arguments))
        return args, kwargs
    return arguments, {}


def code_in(packing: Packing) -> Iterator[object]:
    """The classes of a packing's objects, and the functions that those hold."""
    if packing.kind is Static:
        yield from filter(callable, packing.keys[1:])
    elif not issubclass(packing.kind, list | tuple | dict):
        yield packing.kind
    for each in () if isinstance(packing.items, int) else packing.items:
        yield from code_in(each) if each else ()


def is_intact(now: Any, before: Any) -> bool:
    """Whether some containers still hold the very items that an earlier copy of them has."""
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, dict):
        return [*now] == [*before] and is_intact([*now.values()], [*before.values()])
    if isinstance(now, list | tuple):
        return len(now) == len(before) and all(map(is_intact, now, before))
    if isinstance(now, set):  # of a module's own
        return bool(now == before)
    kind: Any = type(now)
    if objects.is_static(kind) or hasattr(now, "_held"):
        return False
    return is_intact(objects.state_of(now), objects.state_of(before))


def unpack(container: Any, leaves: list[object]) -> Packing:
    """Appends all that a list, a tuple or a dict holds to `leaves`."""
    is_dict = isinstance(container, dict)
    kind, keys = (dict, tuple(container)) if is_dict else (type(container), ())
    items = list(container.values()) if is_dict else container
    if not any(issubclass(each, (list, tuple, dict)) for each in {*map(type, items)}):
        leaves += items
        return Packing(kind, keys, len(items))
    return Packing(kind, keys, tuple([_of_item(each, leaves) for each in items]))


def _of_item(item: object, leaves: list[object]) -> Packing | None:
    if _is_packed(item):
        return unpack(item, leaves)
    leaves.append(item)
    return None


def _is_packed(argument: object) -> bool:
    """Whether an argument is a dict, or holds an array. Any other is seen whole by the trace."""
    if isinstance(argument, (list, tuple)):
        return any(objects.is_array(type(each)) or _is_packed(each) for each in argument)
    return isinstance(argument, dict)


def _of_attribute(
    value: Any, leaves: list[object], names: frozenset[str], depth: int
) -> Packing | None:
    """Takes an object apart. Its arrays and floats are arguments, and all else is static."""
    kind: Any = type(value)
    if kind is float or objects.is_array(kind):
        leaves.append(value)
        return None
    if objects.is_static(kind):
        return Packing(Static, (kind, value), 0)
    if depth > _DEEPEST:
        raise InputError(f"a fused method reads objects over {_DEEPEST} deep, or in a cycle")
    if isinstance(value, dict):
        kind, keys, items = dict, tuple(value), list(value.values())
    elif isinstance(value, (list, tuple)):
        kind, keys, items = tuple if kind.__name__ == "Size" else kind, (), list(value)
    else:
        names, own = objects.names_for(kind, names, depth > 0)
        keys = objects.present(value, own)
        items = [getattr(value, name) for name in keys]
    return Packing(kind, keys, tuple([_of_attribute(e, leaves, names, depth + 1) for e in items]))
