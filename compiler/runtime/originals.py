"""The user's own program for a fusion, which `autotune bench` times beside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir.graph import Fusion

Arrange = Callable[[Sequence[object]], tuple[Sequence[object], Mapping[str, object]]]


def _as_they_are(arguments: Sequence[object]) -> tuple[Sequence[object], Mapping[str, object]]:
    return arguments, {}


@dataclass(frozen=True)
class Training:
    """Says that a fusion is one pass of a call with gradients."""

    whole: Fusion  # of the user's call
    tracked: tuple[int, ...]
    is_backward: bool = False


@dataclass(frozen=True)
class Original:
    """A function of real arrays, and how one call reaches it."""

    function: Callable[..., object]
    arrange: Arrange = _as_they_are  # makes its positional and keyword arguments from flat ones
    arguments: tuple[object, ...] = ()  # flat, with an `ArraySpec` for each array
    training: Training | None = None

    def backward(self) -> Original:
        return replace(self, training=self.training and replace(self.training, is_backward=True))
