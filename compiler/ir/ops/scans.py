"""The scans, which are inclusive. Each acts along the one axis in its dims.

With an amount of 1, a scan runs from the end of that axis to its start. Narrow floats accumulate
in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from compiler.ir import reference
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Operation
from compiler.ir.ops.record import Scan, register
from compiler.ir.ops.reductions import highest, lowest
from compiler.ir.reference import Values
from compiler.ir.shapes import same_axes

REVERSED = (1,)  # the amounts of a scan that starts at the end


def is_reversed(scan: Operation) -> bool:
    return bool(scan.amounts)


def accumulated(scan: Operation, terms: Values) -> Values:
    """A scan's result for these terms, in their own type."""
    assert isinstance(scan.kind, Scan)
    turned = scan.dims if is_reversed(scan) else ()
    totals = scan.kind.accumulate(np.flip(terms, turned), scan.dims[0], terms.dtype)
    return np.flip(totals, turned)


def _define(
    name: str, combine: str, identity: Callable[[DataType], Number], ufunc: np.ufunc
) -> None:
    register(
        Scan(
            name=name,
            axes=same_axes,
            reference=lambda op, x: accumulated(op, reference.widest(x, op.output.dtype)),
            combine=combine,
            identity=identity,
            accumulate=ufunc.accumulate,
        )
    )


_define("cumsum", "add", lambda _: 0, np.add)
_define("cumprod", "mul", lambda _: 1, np.multiply)
_define("cummax", "maximum", lowest, np.maximum)
_define("cummin", "minimum", highest, np.minimum)
_define("logcumsumexp", "logaddexp", lambda _: -math.inf, np.logaddexp)
