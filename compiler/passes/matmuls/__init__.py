"""Rewrites that join matmuls, or move work past them. Each is kept only if it is estimated to gain.

| module | rewrites | to |
| --- | --- | --- |
| `added.py` | `a @ b + c @ d` | `join(a, c) @ join(b, d)` |
| `shared.py` | `x @ a`, `x @ b` | the pieces of `x @ join(a, b)` |
| `scaled.py` | `(x * scale) @ w` | `(x @ w) * scale` |
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from compiler.ir.graph import Fusion, Tensor
from compiler.ir.replay import copied, replay, with_replacements
from compiler.passes.matmuls import added, scaled, shared
from compiler.passes.matmuls.factors import Replacements, in_layout_of

MOST_TRIALS = 24  # in one fusion, since each is a segmentation of all of it


def rewrite_matmuls(fusion: Fusion, microseconds: Callable[[Fusion], float]) -> Fusion:
    """Makes in place the rewrites that lower a fusion's `microseconds`, and returns the fusion.

    A gain depends on what then fuses with the new matmul, so each is tried on a whole copy,
    which `microseconds` may change.
    """
    trials, best = 0, None
    for rewrites in (added.rewrites, shared.rewrites, scaled.rewrites):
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
        laid_out = {old: in_layout_of(old, new, fusion) for old, new in replaced.items()}
        fusion.outputs = _on_inputs_of(fusion, with_replacements(fusion, laid_out))
    return fusion


def _on_inputs_of(fusion: Fusion, copy: Fusion) -> list[Tensor]:
    """The outputs of a copy, computed from the fusion's own inputs."""
    own, theirs = ([*each.inputs, *filter(None, [each.seed])] for each in (fusion, copy))
    return replay(dict(zip(theirs, own, strict=True)), copy.outputs).outputs
