"""Makes a call of a fused function one node of Dynamo's graph, so that it causes no graph break.

Dynamo imports this when it first meets such a call. A graph holds only tensors and plain values, so
the node names its function and its packing by strings. Whatever later traces that node meets the
op of runtime/autograd/operator.py.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import tls
from torch._guards import Guard

from compiler.frontend.fuse.function import BY_NAME, Fused
from compiler.frontend.fuse.packing import Packing, filled, flatten, unpack
from compiler.runtime.dynamo import constant

_NAMES: dict[Packing, str] = {}
_PACKINGS = SimpleNamespace()  # by those names. Dynamo would not see a dict grow while it traces.
_LATEST = threading.local()  # with the `packing` of the latest node's results


def call(fused: Fused, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """What Dynamo traces in place of a fused function's call."""
    flat = flatten(args, kwargs, fused._names)
    if flat and isinstance(flat[-1], Packing):
        results = run_fused(fused._name, _name_of(_as_tuples(flat[-1])), *flat[:-1])
    else:
        results = run_fused(fused._name, "", *flat)
    return filled(getattr(_PACKINGS, _name_of_the_latest()), iter(results))[0] if results else None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_fused(name: str, packing: str, *arguments: object) -> list[Any]:
    fused, results = BY_NAME[name], list[Any]()
    found = fused._call_flat((*arguments, getattr(_PACKINGS, packing)) if packing else arguments)
    _LATEST.packing = unpack([] if found is None else [found], results)
    if getattr(tls, "current_tx", None) is not None:
        _guard(fused._guarded[0], fused)
    return results


def _as_tuples(packing: Packing) -> tuple[Any, ...]:
    """A packing in the only form in which Dynamo can hand it to a constant function."""
    kind, keys, items = packing
    if isinstance(items, int):
        return kind, keys, items
    return kind, keys, tuple([None if each is None else _as_tuples(each) for each in items])


def _from_tuples(kind: type, keys: tuple[Any, ...], items: Any) -> Packing:
    inner = items if isinstance(items, int) else tuple(e and _from_tuples(*e) for e in items)
    return Packing(kind, keys, inner)


@constant
def _name_of(tuples: tuple[Any, ...]) -> str:
    return _named(_from_tuples(*tuples))


def _named(packing: Packing) -> str:
    name = _NAMES.setdefault(packing, f"packing{len(_NAMES)}")
    vars(_PACKINGS).setdefault(name, packing)
    return name


@constant
def _name_of_the_latest() -> str:
    return _named(_LATEST.packing)


def _guard(holds: Callable[[], bool], fused: Fused) -> None:
    """Has Dynamo compile again once a value that the function names has changed."""
    reason = [
        f"the values that {getattr(fused, '__name__', 'a fused function')} names are unchanged"
    ]

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: bool(holds()), reason, None)

    install_guard(Guard(GlobalStateSource(), add))
