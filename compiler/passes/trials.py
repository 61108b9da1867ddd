"""Tries rewrites of a fusion, and keeps each only if it is estimated to gain."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from compiler.ir.building import moved
from compiler.ir.graph import Fusion, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.replay import copied, replay, with_replacements
from compiler.ir.strides import order_of, same_strides

Replacements: TypeAlias = dict[Value, Tensor]
Rewrites: TypeAlias = Callable[[Fusion], Iterator[Replacements]]

MOST_TRIALS = 24  # in one fusion, since each is a segmentation of all of it


def try_rewrites(
    fusion: Fusion, kinds: Iterable[Rewrites], microseconds: Callable[[Fusion], float]
) -> Fusion:
    """Makes in place the rewrites that lower a fusion's `microseconds`, and returns the fusion.

    A gain depends on what then fuses with the new ops, so each is tried on a whole copy,
    which `microseconds` may change.
    """
    trials, best = 0, None
    for rewrites in kinds:
        refused = 0
        while trials < MOST_TRIALS and any(itertools.islice(rewrites(fusion), refused, None)):
            trial = copied(fusion)
            replace_in(trial, next(itertools.islice(rewrites(trial), refused, None)))
            trials += 1
            best = best or microseconds(copied(fusion))
            if (time := microseconds(copied(trial))) < best:
                fusion.outputs, best = _on_inputs_of(fusion, trial), time
            else:
                refused += 1
    return fusion


def replace_in(fusion: Fusion, replaced: Replacements) -> Fusion:
    """Puts new tensors in place of some of a fusion's own, and returns that same fusion."""
    if replaced:
        laid_out = {old: _in_layout_of(old, new, fusion) for old, new in replaced.items()}
        fusion.outputs = _on_inputs_of(fusion, with_replacements(fusion, laid_out))
    return fusion


def _on_inputs_of(fusion: Fusion, copy: Fusion) -> list[Tensor]:
    """The outputs of a copy, computed from the fusion's own inputs."""
    own, theirs = ([*each.inputs, *filter(None, [each.seed])] for each in (fusion, copy))
    return replay(dict(zip(theirs, own, strict=True)), copy.outputs).outputs


def _in_layout_of(old: Value, new: Tensor, fusion: Fusion) -> Tensor:
    """A replacement, with the strides of the tensor that it replaces if those may be seen."""
    old = as_tensor(old)
    if not (old.order or old in fusion.outputs):
        return new
    if same_strides(old.shape, allocated(new).strides, old.strides) and not new.is_view:
        return new
    return moved("stride_order", new, order_of(old.strides))
