"""Writes a launch program for part of a graph, with a slot for each value that reaches memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import operand_orders, pieces_of
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.sizes import plain
from compiler.launch.program import (
    Allocate,
    Argument,
    Callee,
    Extern,
    Launch,
    Launchable,
    Program,
    Routine,
    Slot,
    Step,
    View,
    slot_for,
)


class ProgramBuilder:
    """Collects a program's steps, and tracks the slot that holds each value of the graph."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs = tuple(map(slot_for, inputs))
        self._slots = dict(zip(inputs, self._inputs, strict=True))
        self._steps: list[Step] = []
        self._updated: set[Slot] = set()

    def finish(self, outputs: Sequence[Value]) -> Program:
        slots = tuple(map(self.slot, outputs))
        updated = frozenset(n for n, each in enumerate(self._inputs) if each in self._updated)
        return Program(self._inputs, tuple(self._steps), slots, updated)

    def slot(self, value: Value) -> Slot:
        """The slot that holds a value. A tensor's first use adds its `Allocate` or `View` step."""
        if value not in self._slots:
            tensor, slot = as_tensor(value), slot_for(value)
            if tensor.is_view:
                self._steps.append(
                    View(slot, self.slot(viewed(tensor)), plain(tensor.layout.offset))
                )
            else:
                self._steps.append(Allocate(slot))
            self._slots[value] = slot
        return self._slots[value]

    def launch(
        self, kernel: Launchable, inputs: Sequence[Value], outputs: Sequence[Tensor]
    ) -> None:
        """Adds a launch. `inputs` and `outputs` correspond to those of the kernel's own fusion."""
        operands, own = tuple(map(self.slot, inputs)), kernel.fusion
        for update, target in own.updates().items():
            written = operands[own.inputs.index(target)]
            self._slots[outputs[own.outputs.index(update)]] = written
            self._updated.add(written)
        self._steps.append(Launch(kernel, operands, tuple(map(self.slot, outputs))))

    def include(self, program: Program, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Adds another program's steps, which compute `outputs` from `inputs`."""
        operands = list(map(self.slot, inputs))
        steps, results = program.inlined(operands)
        self._steps += steps
        self._slots.update(zip(outputs, results, strict=True))
        self._updated.update(operands[place] for place in program.updated)

    def call(
        self,
        callee: Callee,
        args: Sequence[Argument] = (),
        results: Sequence[Value] = (),
        returns_sequence: bool = False,
        is_on_host: bool = False,
    ) -> None:
        """Adds an `Extern` step, whose results get slots of their own."""
        slots = tuple(map(slot_for, results))
        self._steps.append(
            Extern(callee, tuple(args), slots, {}, returns_sequence, is_on_host=is_on_host)
        )
        self._slots.update(zip(results, slots, strict=True))

    def by_library(self, op: Operation, in_pieces: bool = False) -> None:
        """Adds the steps in which the array library computes a matmul, an extern op or a view."""
        if op.scales:
            given = [*map(self.slot, op.tensor_inputs), None][:5]  # the last is any bias
            self.call(Routine.SCALED_MATMUL, (*given, op.is_approximate, self.slot(op.output)))
            return
        if op.is_matmul and not op.is_convolution:
            self._multiply(op, Routine.MATMUL_IN_PIECES if in_pieces else Routine.MATMUL)
            return
        operands = list(map(self.slot, op.tensor_inputs))
        if op.is_convolution:
            self.call(op, operands, op.outputs)
        elif op.is_extern:
            self.call(
                op, (as_tensor(op.outputs[0]).shape, *operands), op.outputs, returns_sequence=True
            )
        elif op.name == "contiguous":  # its operand is contiguous already
            self._slots[op.output] = operands[0]
        else:
            result = self._slots[op.output] = slot_for(op.output)
            self._view(result, operands[0], *_view_call(op))

    def _multiply(self, op: Operation, routine: Routine) -> None:
        """Adds a matmul's call. If it is joined along K, each later piece adds to the result."""
        a, b, *biases = op.tensor_inputs
        added = next(map(self.slot, biases), None)
        for pieces in zip(pieces_of(a), pieces_of(b), strict=True):
            factors = list(map(self._in_order, map(self.slot, pieces), operand_orders(op)))
            self.call(routine, (*factors, added, added := self.slot(op.output)))

    def _in_order(self, operand: Slot, order: list[int]) -> Slot:
        """A matmul's operand, with its last two axes swapped if `order` has them so."""
        if order == sorted(order):
            return operand
        # In PyTorch, `T` and `swapaxes` have less overhead than `permute`.
        swap = operator.attrgetter("T") if len(order) == 2 else _SWAP_LAST_TWO
        self._view(swapped := Slot(), operand, swap)
        return swapped

    def _view(self, result: Slot, base: Slot, callee: Callee, *args: Argument) -> None:
        step = Extern(callee, (base, *args), (result,), is_view=True, pins=(base, result))
        self._steps.append(step)


_SWAP_LAST_TWO = operator.methodcaller("swapaxes", -1, -2)


def single_launch(kernel: Launchable) -> Program:
    """The program that runs one kernel, on the inputs and outputs of its fusion."""
    builder, fusion = ProgramBuilder(kernel.fusion.inputs), kernel.fusion
    builder.launch(kernel, fusion.inputs, fusion.outputs)
    return builder.finish(fusion.outputs)


def no_work(fusion: Fusion) -> Program:
    """The program of a fusion whose outputs have no elements, and so are only allocated."""
    builder, updates = ProgramBuilder(fusion.inputs), fusion.updates()
    return builder.finish([updates.get(output, output) for output in fusion.outputs])


def _view_call(op: Operation) -> tuple[Callee, *tuple[Argument, ...]]:
    """The library's own call for a view, and its arguments after the array.

    A `View` step would do for a kernel. But the caller may get this array, and expects it to have
    a base and a gradient as any other view of that library has.
    """
    shape, numbers = as_tensor(op.output).shape, list(map(plain, op.numbers))
    key: list[object]
    match op.name:
        case "permute":
            return Routine.PERMUTE, op.dims
        case "expand":
            return Routine.EXPAND, shape
        case "reshape":
            return Routine.RESHAPE, shape
        case "slice":
            bounds = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
            key = [slice(a, None if b == TO_THE_END else b, step) for a, b, step in bounds]
        case _:
            mark = {"broadcast": None, "squeeze": 0}.get(op.name, sum(numbers))
            key = [mark if n in op.dims else slice(None) for n in range(max(op.dims) + 1)]
    return operator.getitem, (*key, ...)  # without `...`, NumPy might give a number
