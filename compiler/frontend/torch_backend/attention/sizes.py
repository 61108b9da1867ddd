"""Sizes in a graph that is being traced, which may be symbolic."""

from __future__ import annotations

from torch import SymInt
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiler.nested import Nested


def hint(size: Nested) -> int:
    """A size's value in the call that is traced, or 0 if that depends on data. It adds no guard."""
    if not isinstance(size, SymInt):
        return int(size)
    return int(size.node.hint) if size.node.has_hint() else 0


def is_same(a: Nested, b: Nested) -> bool:
    return bool(statically_known_true(a == b))
