"""`validate`: runs a definition, and compares its results with references or the evaluator's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from compiler.errors import ValidationError
from compiler.ir.evaluate import evaluate
from compiler.ir.reference import Values
from compiler.runtime.arrays import Array, NumPy, library_of
from compiler.runtime.checking import Checker
from compiler.runtime.executor import Executor


def validated(
    executor: Executor, arguments: Sequence[object], references: Sequence[Array] | None
) -> list[Array]:
    """Runs a call and returns its outputs, or raises a `ValidationError` if they are wrong.

    Without `references`, the evaluator gives them, and inputs updated in place are checked too.
    """
    fusion, finish, inputs, results = executor.run_for_checking(arguments)
    outputs = list(finish(results))
    if references is None:
        references = evaluate(fusion, inputs)
    elif len(outputs) == len(references):
        fusion, results = replace(fusion, outputs=finish(fusion.outputs)), outputs
    else:
        raise ValidationError(f"there are {len(outputs)} outputs and {len(references)} references")
    checker = Checker(fusion, list(map(_in_numpy, references)), NumPy(None), lambda: inputs)
    if reason := checker.why_wrong(list(map(_in_numpy, results))):
        raise ValidationError(reason)
    return outputs


def _in_numpy(array: Array) -> Values:
    kind = library_of(type(array))
    return kind.holding(array).download(array) if kind else np.asarray(array)
