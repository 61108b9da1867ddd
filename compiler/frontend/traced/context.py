"""What the trace of a fused function knows beside its graph: its call, and its constants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from compiler.errors import ProgramError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.building import operand_of
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.reference import Values
from compiler.ir.shapes import new_axis
from compiler.ir.strides import dense_strides
from compiler.ir.terms import Term
from compiler.passes.concretize import concretize, sizing_inputs
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import as_dtype


class Spellings(Protocol):
    """An array library's own functions and methods, as they work on stand-ins."""

    def attribute(self, array: Any, name: str) -> object:
        """A method or a property that the library's arrays have."""

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of one of the library's functions."""

    def values_of(self, array: Any) -> Values:
        """A real array as a constant. Raises if the function did not make it."""


@dataclass(eq=False)
class Trace:
    call: Call
    spellings: Spellings
    is_users: Callable[[str], bool]  # whether a package is the user's, and no installed library
    inputs: list[Value] = field(default_factory=list)  # one for each of the call's arguments
    # The inputs after those, for the arrays that the function makes from constants.
    constants: dict[Tensor, Values] = field(default_factory=dict)
    fixed: set[int] = field(default_factory=set)  # the number arguments whose values were read

    @property
    def is_under_no_grad(self) -> bool:
        """Whether the function has switched off the gradients that its call would record."""
        if not self.call.tracked or self.call.library.tracks_gradients():
            return False
        torch = self.call.library.module
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise ProgramError(
                "a fused function cannot follow the backward method of a torch.autograd.Function: "
                "write it with detach(), or call fused functions from its two methods"
            )
        return True

    def constant(self, values: Values) -> Tensor:
        """A tensor with these values. Unless they are all the same, each call is given them."""
        dtype, values = as_dtype(values.dtype), np.array(values, order="C")
        if values.tobytes() == values.reshape(-1)[:1].tobytes() * values.size:
            fill = operand_of(
                values.astype(dtype.widened.numpy).item(0) if values.size else 0, dtype.widened
            )
            return cast_tensor(
                apply_to_tensors("full", [fill], fill.dtype, (), values.shape), dtype
            )
        tensor = Tensor(dtype, tuple(map(new_axis, values.shape)))
        self.constants[tensor] = values
        return tensor

    def value_of(self, value: Value) -> Values | None:
        """What a value is in this call, or None if an array argument or a random draw decides it.

        The plan then serves only calls with the same number arguments, as far as they matter.
        """
        wide = (
            value if isinstance(value, Tensor) else apply_to_tensors("full", [value], value.dtype)
        )
        leaves = (v for op in operations_for([wide]) for v in op.inputs if v.definition is None)
        if any(
            Term(v).constant is None and v not in (*self.inputs, *self.constants) for v in leaves
        ):
            return None  # as for a loop of a generic
        fusion = self._concretized(wide)
        operations, given = fusion.operations(), [*self.call.arguments, *self.constants.values()]
        read = {fusion.outputs[0], *(each for op in operations for each in op.inputs)}
        places = [place for place, each in enumerate(fusion.inputs) if each in read]
        if any(isinstance(given[place], ArraySpec) for place in places) or fusion.seed:
            return None
        if not all(op.kind.reference for op in operations):
            return None
        self.fixed.update(place for place in places if isinstance(fusion.inputs[place], Scalar))
        return evaluate_values(fusion.outputs, {fusion.inputs[n]: given[n] for n in places})[0]

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """The sizes that number arguments give a tensor in this call, which fixes those numbers."""
        return self._concretized(tensor).outputs[0].shape

    def _concretized(self, tensor: Tensor) -> Fusion:
        fusion = Fusion([*self.inputs, *self.constants], [tensor])
        self.fixed.update(sizing_inputs(fusion))
        specs = (ArraySpec(t.dtype, t.shape, dense_strides(t.shape)) for t in self.constants)
        return concretize(fusion, [*self.call.arguments, *specs])


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)
