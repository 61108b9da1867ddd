"""Writes one launch program for a whole graph: its regions' own, and PyTorch's calls between."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from compiler.errors import FusionError
from compiler.frontend.torch_backend.building import Planned
from compiler.frontend.torch_backend.lowering import SEED, draws
from compiler.frontend.torch_backend.program import (
    Call,
    Geometry,
    Kind,
    Program,
    Strides,
    Var,
    map_vars,
)
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.table import is_number
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.symbols import Formula, Symbol
from compiler.launch import program as launch
from compiler.launch.program import Allocate, Extern, Routine, Slot, View
from compiler.pipeline import Plan
from compiler.runtime.arrays import PyTorch
from compiler.runtime.arrays.pytorch import copy_into, has_memory

# ATen ops with these words in their names are known to give results with memory of their own.
_FRESH = ("convolution", "attention", "embedding", "pool", "upsample", "cum")
_view = PyTorch(None).viewer()


def assemble(
    program: Program,
    steps: Sequence[Region | Call],
    planned: Mapping[Region, Planned],
    plans: Mapping[Planned, Plan],
    symbols: Sequence[str],
) -> launch.Program:
    assembler = _Assembler(program, steps)
    for step in steps:
        if isinstance(step, Call):
            assembler.call(step)
        elif planned[step].failure is None:
            assembler.region(step, plans[planned[step]].assembled)
        else:
            assembler.failed_region(step, planned[step], symbols)
    return assembler.finish()


class _Assembler:
    """Collects a graph's launch steps, and keeps the slot that holds each variable."""

    def __init__(self, program: Program, steps: Sequence[Region | Call]) -> None:
        self._program, self._steps = program, list[launch.Step]()
        self._slots = {var: _slot_for(var) for var in (*program.inputs, *program.constants)}
        self._inputs = tuple(self._slots[var] for var in program.inputs)

        # The tensors whose strides and alignment our kernels and views rely on.
        self._addressed = {v.base for s in steps if isinstance(s, Region) for v in s.inputs}
        used = [*program.returned(), *(v for s in steps if isinstance(s, Call) for v in s.operands)]
        self._addressed.update(each.base for each in used if each.viewed)
        self._addressed.update([each.aliased.base for each in self._addressed if each.aliased])

        self._seeds = Slot()
        if count := sum(call.kind is Kind.RANDOM for call in program.calls):
            # PyTorch draws the seeds, on the device. So the user's own seed reproduces them, and
            # each replay of a CUDA graph gets fresh ones.
            limits, device = (2**63 - 1, (count,)), {"device": program.device}
            self._steps.append(Extern(torch.randint, limits, (self._seeds,), device))

    def finish(self) -> launch.Program:
        program = self._program
        # An output that is a view of all its base is still another tensor.
        outputs = map_vars(program.outputs, lambda v: self._view(v) if v.viewed else self._slot(v))
        written = {each.memory for call in program.calls for each in call.written}
        updated = frozenset(place for place, var in enumerate(program.inputs) if var in written)
        constants = {self._slots[var]: value for var, value in program.constants.items()}
        return launch.Program(self._inputs, tuple(self._steps), tuple(outputs), updated, constants)

    def call(self, call: Call) -> None:
        """Adds a PyTorch call, and a check of each result whose layout we rely on."""
        args, kwargs = map_vars((call.args, dict(call.kwargs)), self._slot)
        results = tuple(map(self._assign, call.results))
        shared = [each.aliased for each in call.results if each.aliased]
        pins = tuple(self._slots[each.base] for each in shared)
        if getattr(call.op, "namespace", None) not in ("aten", "prims"):  # it may keep anything
            pins += (*launch.slots_in((args, kwargs)), *results)
        elif shared or not any(word in call.name for word in _FRESH):
            pins += results
        # An overload's own `__call__` is a Python function around this one.
        function = call.op._op if type(call.op) is torch._ops.OpOverload else call.op
        self._steps.append(Extern(function, args, results, kwargs, call.is_unpacked, pins=pins))

        for var, given in zip(call.results, results, strict=True):
            if var in self._addressed and var.eager and var.eager.size and not var.aliased:
                checked = (self._assign(var),)
                conform = _conforming(var.geometry, call.name)
                self._steps.append(
                    Extern(
                        conform,
                        (given, var.geometry.shape, var.strides),
                        checked,
                        pins=checked * (given in pins),
                    )
                )

    def region(self, region: Region, own: launch.Program) -> None:
        """Inlines a region's launch program, with its operands in the order of `Lowered`."""
        operands = list(map(self._operand, region.inputs))
        for var in (each for each in region.outputs if each.is_padded):
            operands.append(_slot_for(var))
            self._steps.append(Allocate(operands[-1]))
        for call in draws(region):
            operands.append(Slot(SEED))
            self._steps.append(View(operands[-1], self._seeds, call.draw))

        steps, results = own.inlined(operands)
        # Claims for writing are dropped, since AOTAutograd tells autograd of a graph's writes.
        self._steps += (
            s for s in steps if getattr(s, "callee", None) is not Routine.CLAIM_FOR_WRITING
        )
        for var, result in zip(region.outputs, results, strict=False):
            self._slots[var] = result
            if result.spec.strides != var.strides:  # as it may on an axis of size 1
                self._steps.append(View(self._assign(var), result, 0))

    def failed_region(self, region: Region, planned: Planned, symbols: Sequence[str]) -> None:
        """Adds a region that PyTorch runs, and copies its results to the planned strides."""
        assert planned.in_pytorch is not None
        operands, results = map(self._slot, region.inputs), tuple(Slot() for _ in region.outputs)
        sizes = {name: Formula.of(Symbol(name)) for name in symbols}
        self._steps.append(
            Extern(planned.in_pytorch, (*operands,), results, sizes, returns_sequence=True)
        )
        for var, result in zip(region.outputs, results, strict=True):
            self._steps.append(Extern(_copied, (result, var.strides), (self._assign(var),)))

    def _assign(self, var: Var) -> Slot:
        self._slots[var] = _slot_for(var)
        return self._slots[var]

    def _slot(self, var: Var) -> Slot:
        is_whole = var.viewed is None or var.eager == var.base.eager
        return self._slots[var.base] if is_whole else self._view(var)

    def _view(self, var: Var) -> Slot:
        own, base = var.geometry, var.base
        slot = Slot(_spec(own, own.strides, var.alignment))
        self._steps.append(View(slot, self._slots[base], own.offset - base.geometry.offset))
        return slot

    def _operand(self, var: Var) -> Slot:
        """What a region's program takes for an input. A 0-d tensor on the CPU is a number to it."""
        slot = self._slot(var)
        if var.eager and is_number(var, self._program.device):
            self._steps.append(Extern(operator.methodcaller("item"), (slot,), (slot := Slot(),)))
        return slot


def _slot_for(var: Var) -> Slot:
    return Slot(_spec(var.eager, var.strides, var.alignment) if var.eager else None)


def _spec(geometry: Geometry, strides: Strides, alignment: int) -> ArraySpec | None:
    """A tensor's `ArraySpec`, or None for a dtype that we lack, which only PyTorch then touches."""
    dtype = DataType.named(geometry.dtype)
    return dtype and ArraySpec(dtype, geometry.shape, tuple(strides), alignment)


def _conforming(wanted: Geometry, maker: str) -> Callable[..., torch.Tensor]:
    """A function that checks a PyTorch call's result, and copies it if its layout is wrong.

    It runs at every step of the model, since a fake kernel may promise other strides than the real
    one gives, and our kernels are built for the promised ones.
    """
    dtype = wanted.dtype

    def conform(tensor: torch.Tensor, shape: Strides, strides: Strides) -> torch.Tensor:
        is_alike = tensor.stride() == strides and tensor.shape == shape and tensor.dtype is dtype
        if is_alike and not (tensor.data_ptr() or 1) % MAX_ALIGNMENT:  # a ZeroTensor's address is 0
            return tensor
        return _conformed(tensor, replace(wanted, shape=shape), strides, maker)

    return conform


def _conformed(
    tensor: torch.Tensor, wanted: Geometry, strides: Strides, maker: str
) -> torch.Tensor:
    """The same values with these strides, at an aligned address, as our kernels expect them."""
    if (tensor.shape, tensor.dtype, tensor.device) != (wanted.shape, wanted.dtype, wanted.device):
        raise FusionError(
            f"{maker} gave {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but its fake "
            f"kernel promised {wanted.dtype} {list(wanted.shape)} on {wanted.device}"
        )
    is_aligned = has_memory(tensor) and tensor.data_ptr() % MAX_ALIGNMENT == 0
    if is_aligned and Geometry.of(tensor).matches(strides):
        return _view(tensor, wanted.shape, strides, 0)
    return _copied(tensor, strides)


def _copied(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy_into(copy, tensor)
