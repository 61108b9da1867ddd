"""Turns entries into bytes. A frontend registers how its array library's objects are pickled."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any, Generic, TypeVar

from compiler.lazy import cached_property

T = TypeVar("T")


class UncacheableError(Exception):
    """Something that cannot be kept on disk, or not under a safe key. The message says what."""


@functools.singledispatch
def reduced(value: object) -> Any:
    """What `value.__reduce__()` should give, for the types that are registered here."""
    return NotImplemented


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return reduced(value)


def dumps(value: object, is_plain: bool = False) -> bytes:
    """The bytes from which `pickle.loads` makes a copy of `value`. Raises `UncacheableError`.

    With `is_plain`, what is registered in `reduced` is ignored.
    """
    pickler = pickle.Pickler if is_plain else _Pickler
    try:
        pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UncacheableError(f"it cannot be pickled ({error})") from None
    return stream.getvalue()


class Lazy(Generic[T]):
    """A part of an entry that is seldom needed, and so is unpickled only when it is first read."""

    def __init__(self, value: T) -> None:
        vars(self)["value"] = value

    @cached_property
    def value(self) -> T:
        value: T = pickle.loads(self._pickled)
        return value

    @cached_property
    def _pickled(self) -> bytes:
        return dumps(self.value)

    def __getstate__(self) -> dict[str, bytes]:
        return {"_pickled": self._pickled}
