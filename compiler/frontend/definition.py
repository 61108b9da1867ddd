"""`FusionDefinition`: records a graph through nvFuser's calls, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from compiler.errors import InputError, ScheduleError
from compiler.frontend.declarations import ANY_SIZE, Declaration, compute_tensor_descriptor
from compiler.frontend.elementwise_ops import number_operand
from compiler.frontend.handles import Graph, TensorView, Val, tensor_of
from compiler.frontend.nvfuser_ops import RecordedOperators
from compiler.frontend.sched import HeuristicParams, Sched
from compiler.frontend.script import Script
from compiler.frontend.validation import validate
from compiler.heuristics.problem import Problem
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.operations import cast, update
from compiler.passes.concretize import ArraySpec, concretize
from compiler.passes.segment import single_segment
from compiler.runtime.arguments import describe_call, device_of
from compiler.runtime.executor import Definition, Executor
from compiler.runtime.explanation import Explanation
from compiler.runtime.libraries import Array, as_dtype
from compiler.runtime.pipeline import AS_SCHEDULED, SegmentParams, prepare

_NESTED = frozenset((list, tuple))


class FusionDefinition:
    """Define inputs, apply `ops` and add outputs, usually in a `with` block. Then `execute`."""

    def __init__(self) -> None:
        self._script = Script()
        self._fusion = self._script.fusion
        self._declarations: dict[Value, Declaration] = {}
        self._returned: list[int] = []  # the places of the outputs that `execute` gives back
        self._written: dict[Tensor, Tensor] = {}  # each is returned as the input that it overwrites
        self._executors: dict[object, Executor] = {}
        self.ops = RecordedOperators(self._script)
        self.sched = Sched(self._script, self._as_problem)
        self.fusion = Graph(self._script)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executors.clear()

    def __repr__(self) -> str:
        """The source of a function that makes the same definition, without any schedule."""
        return str(self._script)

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
        handle = TensorView(self._script, tensor)
        keywords = {"shape": shape, "contiguity": contiguity, "dtype": declaration.dtype}
        keywords |= {"stride_order": stride_order} if stride_order else {}
        self._script.record("define_tensor", [], keywords, handle)
        return handle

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
        scalar: Value
        if value is None:
            scalar = Scalar(as_dtype(dtype or DataType.Double))
            self._add_input(scalar)
        elif operand := number_operand(value):
            scalar = cast(operand.value, as_dtype(dtype or operand.dtype))
        else:
            raise TypeError(f"a scalar's value is a bool, an int or a float, not {value!r}")
        handle = Val(self._script, scalar)
        self._script.record("define_scalar", [value], {"dtype": scalar.dtype}, handle)
        return handle

    def define_vector(self, size: int) -> list[Val]:
        """So many int64 scalar inputs, as for a shape."""
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Return a tensor, or else write it over an input, once all have read the old values."""
        tensor, outputs = tensor_of(self._script, output), self._fusion.outputs
        if alias_input is None:
            self._returned.append(len(outputs))
            outputs.append(self._written.get(tensor, tensor))
        else:
            target = tensor_of(self._script, alias_input)
            if target not in self._declarations or target in self._fusion.updates().values():
                raise InputError("alias_input must be an input that nothing else is written over")
            outputs.append(update(tensor, target))
            if tensor.dtype is target.dtype:
                self._written.setdefault(tensor, outputs[-1])
                outputs[:] = [self._written.get(each, each) for each in outputs]
        self._script.record("add_output", [output, alias_input][: 1 + bool(alias_input)], {})
        self._executors.clear()

    def execute(
        self,
        inputs: Sequence[object],
        *,
        device: object = None,
        params: SegmentParams | None = None,
    ) -> list[Array]:
        """Run on these arrays and numbers. `params` is `{segment index: {name: value}}`."""
        outputs: list[Array] = self._executor(params, device).run(_flatten(inputs))
        return outputs

    def explain(
        self,
        inputs: Sequence[object],
        *,
        device: object = None,
        params: SegmentParams | None = None,
    ) -> Explanation:
        """How `execute` would run. It builds and launches nothing."""
        return self._executor(params, device).explain(_flatten(inputs))

    def validate(
        self,
        inputs: Sequence[object],
        reference_outputs: Sequence[Array] | None = None,
        device: object = None,
        *,
        params: SegmentParams | None = None,
    ) -> list[Array]:
        """Execute, and raise unless the outputs match the references, or else the evaluator's."""
        return _validated(self._executor(params, device), inputs, reference_outputs)

    def manual_execute(
        self, inputs: Sequence[object], heuristic_params: HeuristicParams | None = None
    ) -> list[Array]:
        """Run as one kernel, in the loops that the tensors had when this first saw such inputs."""
        outputs: list[Array] = self._manual_executor(heuristic_params).run(_flatten(inputs))
        return outputs

    def manual_explain(
        self, inputs: Sequence[object], heuristic_params: HeuristicParams | None = None
    ) -> Explanation:
        """How `manual_execute` would run."""
        return self._manual_executor(heuristic_params).explain(_flatten(inputs))

    def manual_validate(
        self, inputs: Sequence[object], reference_outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        return _validated(self._manual_executor(None), inputs, reference_outputs)

    def _bind(
        self, *inputs: object, device: object = None, params: SegmentParams | None = None
    ) -> tuple[Executor, Sequence[object]]:
        """What `execute` would run, and on what. The inputs may also come as one list."""
        return self._executor(params, device), _flatten(_flatten(inputs))

    def _manual_executor(self, given: HeuristicParams | None) -> Executor:
        params = dict(vars(given or self.sched._applied or HeuristicParams(scheduler=AS_SCHEDULED)))
        scheduler = params.pop("scheduler")
        return self._executor({0: params} if params else None, whole=scheduler)

    def _as_problem(self, inputs: Sequence[object]) -> Problem:
        call = describe_call(_flatten(inputs))
        fusion = concretize(self._check_inputs(call.arguments).fusion, call.arguments)
        segments = single_segment(fusion, keep_schedule=False)
        if not segments:
            raise ScheduleError("there is nothing to schedule: the outputs are inputs")
        return Problem(segments[0].fusion, device_of(call.library).target)

    def _add_input(self, value: Value) -> None:
        self._fusion.inputs.append(value)
        self._executors.clear()

    def _executor(
        self, params: SegmentParams | None, device: object = None, whole: str | None = None
    ) -> Executor:
        key = whole if params is None and device is None else repr((params, device, whole))
        if key not in self._executors:
            if not self._fusion.outputs:
                raise NotImplementedError("this definition has no outputs: call add_output first")
            self._executors[key] = Executor(self._check_inputs, params, whole, device)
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
        if len(places := list(self._returned)) == len(self._fusion.outputs):
            return Definition(self._fusion, list)
        return Definition(self._fusion, lambda outputs: [outputs[place] for place in places])


def _validated(
    executor: Executor, inputs: Sequence[object], references: Sequence[Array] | None
) -> list[Array]:
    arguments = _flatten(inputs)
    definition = executor.define(arguments)
    fusion = prepare(definition.fusion, describe_call(arguments).arguments)
    if references is None:  # which also checks the inputs that were written over
        every, expected = executor.run_beside_evaluator(arguments)
        validate(every, expected, fusion)
        return list(definition.finish(every))
    outputs: list[Array] = executor.run(arguments)
    validate(outputs, references, fusion)
    return outputs


def _flatten(inputs: Sequence[object]) -> Sequence[object]:
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, not a {type(inputs).__name__}: write [x]")
    if _NESTED.isdisjoint(map(type, inputs)):
        return inputs
    return [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
