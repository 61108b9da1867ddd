"""The node that autograd records for a call of a pure function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler.runtime.arrays import Array

if TYPE_CHECKING:
    from compiler.runtime.autograd.pure_function import Step


class FusedFunction(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
    """Its results are the forward pass's, with the tensors that are only saved.

    Those require gradients as any others do. So whatever is computed from them in a backward pass
    is known to depend on the inputs, and a second derivative is never silently 0.
    """

    @staticmethod
    def forward(
        context: Any, step: Step, run: Callable[..., Sequence[Array]], *arguments: Array
    ) -> Array:
        results = run(*arguments)
        known = (*arguments[: step.input_count], *results)
        context.save_for_backward(*[known[place] for place in step.passes.saved])
        context.step, context.numbers = step, arguments[step.tensor_count :]
        context.set_materialize_grads(False)
        if step.constants:
            context.mark_non_differentiable(*[results[place] for place in step.constants])
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Array) -> Array:
        return None, None, *context.step.backward(context.saved_tensors, gradients, context.numbers)
