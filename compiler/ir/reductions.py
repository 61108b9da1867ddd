"""The reduction op table. Variances and arg-extremes are composed from these by the frontends."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from compiler.ir.dtypes import DataType, Number


@dataclass(frozen=True)
class ReductionOp:
    combine: str  # the pointwise op that folds in one more element
    identity: Callable[[DataType], Number]
    numpy: Callable[..., ArrayLike]  # takes an array, its axes and `initial`


def _lowest(dtype: DataType) -> Number:
    if dtype is DataType.Bool:
        return False
    return -math.inf if dtype.is_floating else int(np.iinfo(dtype.value).min)


def _highest(dtype: DataType) -> Number:
    if dtype is DataType.Bool:
        return True
    return math.inf if dtype.is_floating else int(np.iinfo(dtype.value).max)


REDUCTIONS = {
    "sum": ReductionOp("add", lambda _: 0, np.sum),
    "prod": ReductionOp("mul", lambda _: 1, np.prod),
    "max": ReductionOp("maximum", _lowest, np.max),
    "min": ReductionOp("minimum", _highest, np.min),
}

# A scheduler may also reduce to a field of one of these, which codegen/headers/reduce.cuh defines.
# They let one pass do the work of two. No frontend makes them, so the evaluator needs none.
STATES = {
    "Exponentials": ("peak", "exponentials"),
    "Moments": ("count", "centre", "drift", "squares"),
}
REDUCING = frozenset(REDUCTIONS).union(*STATES.values())
