"""Writes one launch program for a whole model: its regions' own, and the library calls between."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.model import Foreign, aliased, base, elements, is_arithmetic
from compiler.ir.ops.imported import LibraryCall
from compiler.ir.symbols import Formula, Symbol
from compiler.launch.program import Allocate, Extern, Program, Routine, Slot, Step, View, slot_for
from compiler.nested import map_leaves
from compiler.passes.model.partition import Partition
from compiler.passes.model.region import Region


@dataclass(frozen=True)
class StandIn:
    """The array library's calls for a region whose fusion failed to build."""

    # Takes the strides for each output, then the region's inputs, and each symbol by its name.
    function: Callable[..., Sequence[object]]
    reason: str


def assemble_model(
    partition: Partition,
    programs: Mapping[Region, Program | StandIn],
    symbols: Sequence[str],
) -> Program:
    """The launch program of a model, from its parts and the way that each region runs."""
    assembler = _Assembler(partition)
    for part in partition.parts:
        if isinstance(part, Operation):
            assembler.call(part)
        elif isinstance(program := programs[part], StandIn):
            assembler.stand_in(part, program, symbols)
        else:
            assembler.region(part, program)
    return assembler.finish()


def _addressed(partition: Partition) -> Iterator[Value]:
    """The values whose strides and alignment our kernels and views rely on."""
    used = [*partition.model.outputs, *(each for op in partition.calls for each in op.inputs)]
    views = (each for each in used if isinstance(each, Tensor) and each.is_view)
    read = (each for region in partition.regions for each in region.inputs)
    for value in map(base, (*views, *read)):
        while isinstance(operand := aliased(value), Tensor):  # whose layout decides the alias's
            value = base(operand)
        yield value


class _Assembler:
    """Collects a model's launch steps, and keeps the slot that holds each value."""

    def __init__(self, partition: Partition) -> None:
        self._model = model = partition.model
        self._steps: list[Step] = []
        self._slots = {value: slot_for(value) for value in model.inputs}
        self._addressed = set(_addressed(partition))
        self._seeds = {seed: place for place, seed in enumerate[Value](model.seeds)}
        self._drawn = Slot(ArraySpec(DataType.Int, shape := (len(model.seeds),), (1,)))
        if model.seeds:
            self._steps.append(Extern(Routine.DRAW_SEED, (shape,), (self._drawn,), is_on_host=True))

    def finish(self) -> Program:
        model = self._model
        inputs = tuple(self._slots[each] for each in model.arguments)
        outputs = map_leaves(model.returns, Value, self._output)
        constants = {self._slots[value]: constant for value, constant in model.constants.items()}
        return Program(inputs, tuple(self._steps), tuple(outputs), model.updated, constants)

    def call(self, op: Operation) -> None:
        """Adds a library call, and a check of each result whose layout we rely on."""
        call = op.kind
        assert isinstance(call, LibraryCall)
        operands, results = list(map(self._slot, op.inputs)), tuple(map(self._assign, op.outputs))
        pins = list(operands if call.may_keep_operands else ())
        pins += [] if call.aliases is None else [self._slots[base(op.inputs[call.aliases])]]
        pins += () if call.is_fresh else results
        args, kwargs = call.arguments.filled(operands)
        step = Extern(call, args, results, kwargs, call.returns_sequence, pins=tuple(pins))
        self._steps.append(replace(step, is_on_host=True) if is_arithmetic(op) else step)
        for value, given in zip(op.outputs, results, strict=True):
            if value in self._addressed and given.spec and elements(value):
                checked, spec = (self._assign(value),), given.spec
                args, pinned = (given, spec.shape, spec.strides), () if call.is_fresh else checked
                conform = call.conformer(spec)
                self._steps.append(Extern(conform, args, checked, is_check=True, pins=pinned))

    def region(self, region: Region, program: Program) -> None:
        """Inlines a region's launch program."""
        operands = list(map(self._operand, region.inputs))
        for value in region.padded:
            operands.append(slot_for(value))
            self._steps.append(Allocate(operands[-1]))
        steps, results = program.inlined(operands)
        # Whoever traced the model tells the library of its writes, so the regions need not.
        self._steps += (
            s for s in steps if getattr(s, "callee", None) is not Routine.CLAIM_FOR_WRITING
        )
        for value, result in zip(region.outputs, results, strict=False):
            self._slots[value] = result
            if result.spec.strides != value.strides:  # as it may on an axis of size 1
                self._steps.append(View(self._assign(value), result, 0))

    def stand_in(self, region: Region, stand_in: StandIn, symbols: Sequence[str]) -> None:
        args = ([each.strides for each in region.outputs], *map(self._slot, region.inputs))
        results = tuple(map(self._assign, region.outputs))
        sizes = {name: Formula.of(Symbol(name)) for name in symbols}
        self._steps.append(Extern(stand_in.function, args, results, sizes, returns_sequence=True))

    def _assign(self, value: Value) -> Slot:
        self._slots[value] = slot_for(value)
        return self._slots[value]

    def _slot(self, value: Value) -> Slot:
        """The slot that holds a value. A view or a seed is made where it is used."""
        if value in self._seeds:
            self._steps.append(View(self._slots[value], self._drawn, self._seeds[value]))
        if (stored := base(value)) is value:
            return self._slots[value]
        view, whole = as_tensor(value), as_tensor(stored)
        is_alike = ArraySpec.of(view) == ArraySpec.of(whole)
        is_whole = is_alike and view.layout.offset == whole.layout.offset
        return self._slots[whole] if is_whole else self._view(view)

    def _output(self, value: Value) -> Slot:
        """The slot that a value is returned from. A view of all its base is still another array."""
        is_view = isinstance(value, Tensor) and value.is_view
        return self._view(as_tensor(value)) if is_view else self._slots[value]

    def _view(self, view: Tensor) -> Slot:
        slot, whole = slot_for(view), as_tensor(base(view))
        self._steps.append(View(slot, self._slots[whole], view.layout.offset - whole.layout.offset))
        return slot

    def _operand(self, value: Value) -> Slot:
        """What a region's program takes for an input. A 0-d array on the CPU is a number to it."""
        slot = self._slot(value)
        if isinstance(value, Foreign):
            read = operator.methodcaller("item")
            self._steps.append(Extern(read, (slot,), (slot := Slot(),), is_on_host=True))
        return slot
