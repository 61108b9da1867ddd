"""`FusionDefinition`: records a graph through nvFuser's calls, and runs it."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Self

from compiler.errors import (
    ArgumentTypeError,
    DTypeError,
    InputError,
    OrderError,
    ScheduleError,
    ShapeError,
)
from compiler.frontend.nvfuser.declarations import ANY_SIZE, Declaration, compute_tensor_descriptor
from compiler.frontend.nvfuser.executor_cache import ExecutorCache
from compiler.frontend.nvfuser.graph_handle import Graph
from compiler.frontend.nvfuser.handles import TensorView, Val, tensor_of
from compiler.frontend.nvfuser.interface import Interface, flatten
from compiler.frontend.nvfuser.operators import RecordedOperators
from compiler.frontend.nvfuser.repro import Input, described, repro_script
from compiler.frontend.nvfuser.sched import HeuristicParams, Sched
from compiler.frontend.nvfuser.script import Script
from compiler.frontend.nvfuser.validation import validated
from compiler.frontend.ops.elementwise import number_operand
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduling import AS_SCHEDULED, SegmentParams
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Scalar, Tensor, Value
from compiler.ir.operations import cast, update
from compiler.passes.concretize import concretize
from compiler.passes.precision import mark_approximations
from compiler.passes.segments import single_segment
from compiler.runtime.arguments import describe_call, device_of
from compiler.runtime.arrays import Array, as_dtype
from compiler.runtime.dynamo import tell_dynamo, untraced
from compiler.runtime.executor import Executor
from compiler.runtime.explanation import Explanation


class FusionDefinition:
    """Define inputs, apply `ops` and add outputs, usually in a `with` block. Then `execute`."""

    def __init__(self) -> None:
        self._script = Script()
        self._fusion = self._script.fusion
        self._interface = Interface(self._fusion)
        # For each tensor that is written over an input, and for that input, the updated input. It
        # is returned in their place.
        self._written: dict[Tensor, Tensor] = {}
        self._runs_by: str | None = None  # `execute` or `manual_execute`, once one has run
        self._saved_inputs: list[Input] | None = None
        self.ops = RecordedOperators(self._script)
        self.sched = Sched(self._script, self._as_problem)
        self.fusion = Graph(self._script, self._interface)
        tell_dynamo()
        self._forget_plans()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._forget_plans()

    def __repr__(self) -> str:
        """The source of a function that makes the same definition, without any manual schedule."""
        return str(self._script)

    @property
    def fec(self) -> ExecutorCache:
        """The executor cache, once `execute` has run. One from an `LRUCache` may be assigned."""
        if self._runs_by != "execute":
            raise AttributeError("fd.fec is there only after execute")
        return self._automatic

    @fec.setter
    def fec(self, executor: ExecutorCache) -> None:
        if not isinstance(executor, ExecutorCache):
            raise ArgumentTypeError(f"fd.fec holds an executor, not a {type(executor).__name__}")
        self._check_order("execute")
        self._automatic, self._runs_by = executor, "execute"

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
                raise ArgumentTypeError("define_tensor needs a shape, or both sizes and strides")
            if any(size < 0 for size in sizes):
                raise ShapeError(f"sizes cannot be negative, but got {list(sizes)}")
            contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
            shape = [size if static_sizes or size == 1 else ANY_SIZE for size in sizes]
        declaration = Declaration.parse(shape, contiguity, as_dtype(dtype), stride_order)
        if is_cpu and shape:
            raise ShapeError(f"only a 0-d tensor can be is_cpu, and this has shape {list(shape)}")
        tensor = declaration.tensor()
        self._interface.declarations[tensor] = declaration
        self._interface.on_cpu += [len(self._fusion.inputs)] if is_cpu else []
        self._add_input(tensor)
        handle = TensorView(self._script, tensor)
        keywords = {"shape": shape, "contiguity": contiguity, "dtype": declaration.dtype}
        keywords |= {"is_cpu": True} if is_cpu else {}
        keywords |= {"stride_order": stride_order} if stride_order else {}
        self._script.record("define_tensor", [], keywords, handle)
        return handle

    def from_pytorch(self, tensor: Array, static_sizes: bool = False) -> TensorView:
        """An input with the rank, dtype and memory order of this array."""
        (found,) = described([tensor])
        if not isinstance(found, tuple):
            raise ArgumentTypeError(f"from_pytorch takes a tensor, not {tensor!r}")
        library, spec = found
        return self.define_tensor(
            sizes=spec.shape,
            strides=spec.strides,
            dtype=spec.dtype,
            static_sizes=static_sizes,
            is_cpu=library.gpu is None and not spec.shape,
        )

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Val:
        """A constant, or without a value, a scalar input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        dtype = None if dtype is DataType.Null else dtype
        scalar: Value
        if value is None:
            scalar = Scalar(as_dtype(dtype or DataType.Double))
            self._add_input(scalar)
        elif operand := number_operand(value):
            wanted = as_dtype(dtype or operand.dtype)
            if wanted.category is Category.INTEGER and not cmath.isfinite(value):
                raise DTypeError(f"{value} does not fit in {wanted.value}")
            scalar = cast(operand.value, wanted)
        else:
            raise ArgumentTypeError(f"a scalar's value is a bool or a number, not {value!r}")
        handle = Val(self._script, scalar)
        self._script.record("define_scalar", [value], {"dtype": scalar.dtype}, handle)
        return handle

    def define_vector(
        self, size: int | Sequence[Val | int], dtype: DataType = DataType.Int
    ) -> list[Val]:
        """A list of `size` scalar inputs, as for a shape.

        Older scripts pass a list of scalars and ints instead, and get it back as scalars.
        """
        if isinstance(size, Sequence):
            return [n if isinstance(n, Val) else self.define_scalar(n, dtype) for n in size]
        if size < 0:
            raise ShapeError(f"a vector cannot have {size} elements")
        return [self.define_scalar(dtype) for _ in range(size)]

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Make a tensor an output, or with `alias_input`, write it over that input.

        Every op still reads the input's old values.
        """
        tensor, outputs = tensor_of(self._script, output), self._fusion.outputs
        if alias_input is None:
            self._interface.returned.append(len(outputs))
            outputs.append(self._written.get(tensor, tensor))
        else:
            target = tensor_of(self._script, alias_input)
            if target.definition or target in self._fusion.updates().values():
                raise InputError("alias_input must be an input that nothing else is written over")
            outputs.append(update(tensor, target))
            if tensor.dtype is target.dtype and tensor.definition:
                self._written.setdefault(tensor, outputs[-1])
            self._written[target] = outputs[-1]
            outputs[:] = [self._written.get(each, each) for each in outputs]
        self._script.record("add_output", [output, alias_input][: 1 + bool(alias_input)], {})
        self._forget_plans()

    @untraced
    def execute(
        self,
        inputs: Sequence[object],
        *,
        device: object = None,
        params: SegmentParams | None = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[Array]:
        """Run on these arrays and numbers. `params` is `{segment index: {name: value}}`."""
        if self._runs_by != "execute" or save_repro_inputs or _enable_options or _disable_options:
            self._before_execute(inputs, save_repro_inputs, _enable_options, _disable_options)
        executor, arguments = self._automatic._bind(inputs, device, params)
        outputs: list[Array] = executor.run(arguments)
        self._runs_by = "execute"
        return outputs

    def explain(
        self,
        inputs: Sequence[object],
        *,
        device: object = None,
        params: SegmentParams | None = None,
    ) -> Explanation:
        """How `execute` would run. It builds and launches nothing."""
        return Executor.explain(*self._automatic._bind(inputs, device, params))

    def validate(
        self,
        inputs: Sequence[object],
        reference_outputs: Sequence[Array] | None = None,
        device: object = None,
        *,
        params: SegmentParams | None = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[Array]:
        """Execute, and raise unless the outputs match the references, or else the evaluator's."""
        self._before_execute(inputs, save_repro_inputs, _enable_options, _disable_options)
        outputs = validated(*self._automatic._bind(inputs, device, params), reference_outputs)
        self._runs_by = "execute"
        return outputs

    @untraced
    def manual_execute(
        self, inputs: Sequence[object], heuristic_params: HeuristicParams | None = None
    ) -> list[Array]:
        """Run as one kernel, with the manual schedule, or with a scheduler's `heuristic_params`.

        The schedule is read once for each kind of inputs, at the first call that has them.
        """
        self._check_order("manual_execute")
        outputs: list[Array] = Executor.run(*self._bind_manual(inputs, heuristic_params))
        self._runs_by = "manual_execute"
        return outputs

    def manual_explain(
        self, inputs: Sequence[object], heuristic_params: HeuristicParams | None = None
    ) -> Explanation:
        """How `manual_execute` would run."""
        return Executor.explain(*self._bind_manual(inputs, heuristic_params))

    def manual_validate(
        self, inputs: Sequence[object], reference_outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        """`validate`, for `manual_execute`."""
        self._check_order("manual_execute")
        outputs = validated(*self._bind_manual(inputs, None), reference_outputs)
        self._runs_by = "manual_execute"
        return outputs

    def repro_script_for(self, inputs: Sequence[object] | None = None) -> str:
        """A script that makes this definition, and runs it on random inputs like these."""
        return repro_script(self._script, None if inputs is None else described(flatten(inputs)))

    def last_repro_script(self) -> str:
        """`repro_script_for` the inputs of the last call with `save_repro_inputs=True`."""
        if self._saved_inputs is None:
            raise OrderError("no inputs were saved: call execute with save_repro_inputs=True")
        return repro_script(self._script, self._saved_inputs)

    def _before_execute(self, inputs: Sequence[object], saves: bool, *options: object) -> None:
        """Checks a call's options and order, and saves its inputs if asked.

        The options switch parts of nvFuser's own compiler, and change nothing here.
        """
        for each in options:
            if not isinstance(each, list | tuple) or not all(isinstance(o, str) for o in each):
                raise ArgumentTypeError(f"options come as a list of strings, not {each!r}")
        self._check_order("execute")
        if saves:
            self._saved_inputs = described(flatten(inputs))

    def _check_order(self, method: str) -> None:
        if self._runs_by not in (None, method):
            raise OrderError(
                f"{method} cannot follow {self._runs_by} on one definition: make another for it"
            )

    def _bind(
        self, *inputs: object, device: object = None, params: SegmentParams | None = None
    ) -> tuple[Executor, Sequence[object]]:
        """The executor that `execute` would run, and its arguments. The inputs may be one list."""
        return self._automatic._bind(flatten(inputs), device, params)

    def _bind_manual(
        self, inputs: Sequence[object], given: HeuristicParams | None
    ) -> tuple[Executor, Sequence[object]]:
        params = dict(vars(given or self.sched._applied or HeuristicParams(scheduler=AS_SCHEDULED)))
        scheduler = params.pop("scheduler")
        return self._manual._bind(inputs, None, {0: params} if params else None, scheduler)

    def _as_problem(self, inputs: Sequence[object]) -> Problem:
        """The whole fusion as one segment, at the sizes of these inputs."""
        call = describe_call(self._interface.arguments(inputs))
        fusion = concretize(self._interface.define(call).fusion, call.arguments)
        segments = single_segment(mark_approximations(fusion), keep_schedule=False)
        if not segments:
            raise ScheduleError("there is nothing to schedule: the outputs are inputs")
        return Problem(segments[0].fusion, device_of(call.library).target)

    def _add_input(self, value: Value) -> None:
        self._fusion.inputs.append(value)
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._automatic = ExecutorCache(self.fusion, self._interface)
        self._manual = ExecutorCache(self.fusion, self._interface)
