"""`FusionDefinition`: records a graph through nvFuser's calls, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from compiler.errors import InputError
from compiler.frontend.declarations import ANY_SIZE, Declaration, compute_tensor_descriptor
from compiler.frontend.handles import NvFuserOperators, TensorView, Val, tensor_of
from compiler.frontend.sched import Sched
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Scalar, Value
from compiler.ir.printer import format_fusion
from compiler.passes.concretize import ArraySpec
from compiler.runtime.arguments import describe_call
from compiler.runtime.executor import Definition, Executor
from compiler.runtime.explanation import Explanation
from compiler.runtime.libraries import Array, as_dtype
from compiler.runtime.pipeline import SegmentParams

_NESTED = frozenset((list, tuple))


class FusionDefinition:
    """Define inputs, apply `ops` and add outputs, usually in a `with` block. Then `execute`."""

    def __init__(self) -> None:
        self._fusion = Fusion()
        self._declarations: dict[Value, Declaration] = {}
        self._executors: dict[str, Executor] = {}
        self.ops = NvFuserOperators(self._fusion)
        self.sched = Sched(self._fusion)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executors.clear()

    def __repr__(self) -> str:
        return format_fusion(self._fusion)

    def define_tensor(
        self,
        shape: Sequence[int] | None = None,
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
    ) -> TensorView:
        """An input, from `shape` (-1 for any size, 1 to broadcast) or `sizes` and `strides`."""
        if shape is None:
            if sizes is None or strides is None:
                raise TypeError("define_tensor needs a shape, or both sizes and strides")
            contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
            shape = [size if static_sizes or size == 1 else ANY_SIZE for size in sizes]
        declaration = Declaration.parse(shape, contiguity, as_dtype(dtype), stride_order)
        tensor = declaration.tensor()
        self._declarations[tensor] = declaration
        self._add_input(tensor)
        return TensorView(self._fusion, tensor)

    def from_pytorch(self, tensor: Array, static_sizes: bool = False) -> TensorView:
        """An input with the rank, dtype and memory order of this array."""
        (spec,) = describe_call([tensor]).arguments
        assert isinstance(spec, ArraySpec)
        return self.define_tensor(
            sizes=spec.shape, strides=spec.strides, dtype=spec.dtype, static_sizes=static_sizes
        )

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Val:
        """A constant, or without a value, a scalar input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        if value is not None:
            return self.ops.cast(value, dtype or DataType.of_number(value))
        scalar = Scalar(as_dtype(dtype or DataType.Double))
        self._add_input(scalar)
        return Val(self._fusion, scalar)

    def add_output(self, output: Val) -> None:
        self._fusion.outputs.append(tensor_of(self._fusion, output))
        self._executors.clear()

    def execute(
        self, inputs: Sequence[object], *, params: SegmentParams | None = None
    ) -> list[Array]:
        """Run on these arrays and numbers. `params` is `{segment index: {name: value}}`."""
        outputs: list[Array] = self._executor(params).run(_flatten(inputs))
        return outputs

    def explain(
        self, inputs: Sequence[object], *, params: SegmentParams | None = None
    ) -> Explanation:
        """How `execute` would run. It builds and launches nothing."""
        return self._executor(params).explain(_flatten(inputs))

    def manual_execute(self, inputs: Sequence[object]) -> list[Array]:
        """Run as one kernel, in the loops that the tensors had when this first saw such inputs."""
        outputs: list[Array] = self._executor(None, as_scheduled=True).run(_flatten(inputs))
        return outputs

    def manual_explain(self, inputs: Sequence[object]) -> Explanation:
        """How `manual_execute` would run."""
        return self._executor(None, as_scheduled=True).explain(_flatten(inputs))

    def _add_input(self, value: Value) -> None:
        self._fusion.inputs.append(value)
        self._executors.clear()

    def _executor(self, params: SegmentParams | None, as_scheduled: bool = False) -> Executor:
        key = "as scheduled" if as_scheduled else "" if params is None else repr(params)
        if key not in self._executors:
            if not self._fusion.outputs:
                raise NotImplementedError("this definition has no outputs: call add_output first")
            self._executors[key] = Executor(self._check_inputs, params, as_scheduled)
        return self._executors[key]

    def _check_inputs(self, arguments: Sequence[object]) -> Definition:
        inputs = self._fusion.inputs
        if len(arguments) != len(inputs):
            raise InputError(f"the definition has {len(inputs)} inputs, but got {len(arguments)}")
        for place, (value, argument) in enumerate(zip(inputs, arguments, strict=True)):
            if value in self._declarations:
                self._declarations[value].check(place, argument)
            elif (
                not isinstance(argument, int | float)
                or DataType.of_number(argument).category > value.dtype.category
            ):
                raise InputError(
                    f"input {place} was defined as a scalar of dtype {value.dtype.value}, but got "
                    + (repr(argument) if isinstance(argument, int | float) else "no number")
                )
        return Definition(self._fusion, list)


def _flatten(inputs: Sequence[object]) -> Sequence[object]:
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, not a {type(inputs).__name__}: write [x]")
    if _NESTED.isdisjoint(map(type, inputs)):
        return inputs
    return [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
