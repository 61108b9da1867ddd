"""Strings a program's regions and PyTorch calls into one straight-line function.

def run(arguments):
    v0, v1, = arguments
    arguments.clear()
    v2, = region3(v0, view(v1, (64, 32), (1, 64), 0))
    del v0, v1
    v4 = call5(v2, constant6)
    del v2
    return [v4]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from compiler.errors import FusionError
from compiler.frontend.torch_backend.building import Built
from compiler.frontend.torch_backend.lowering import draws
from compiler.frontend.torch_backend.program import (
    Argument,
    Call,
    Geometry,
    Kind,
    Program,
    Strides,
    Var,
)
from compiler.frontend.torch_backend.regions import Region, reads
from compiler.frontend.torch_backend.table import is_number
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.runtime.arrays import PyTorch
from compiler.runtime.arrays.pytorch import has_memory
from compiler.runtime.straight_line import define

Run = Callable[[list[object]], list[object]]  # empties its list, so that it can free the tensors

_view = PyTorch(None).viewer()


def assemble(
    program: Program, steps: Sequence[Region | Call], built: Mapping[Region, Built]
) -> Run:
    return _Assembler(program, steps, built).function()


def conform(tensor: torch.Tensor, wanted: Geometry, strides: Strides, maker: str) -> torch.Tensor:
    """The same values with these strides, at an aligned address, as our kernels expect them."""
    if (tensor.shape, tensor.dtype, tensor.device) != (wanted.shape, wanted.dtype, wanted.device):
        raise FusionError(
            f"{maker} gave {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but its fake "
            f"kernel promised {wanted.dtype} {list(wanted.shape)} on {wanted.device}"
        )
    is_aligned = has_memory(tensor) and tensor.data_ptr() % MAX_ALIGNMENT == 0
    if is_aligned and Geometry.of(tensor).matches(strides):
        return _view(tensor, wanted.shape, strides, 0)
    return copied(tensor, strides)


def copied(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


class _Assembler:
    def __init__(
        self, program: Program, steps: Sequence[Region | Call], built: Mapping[Region, Built]
    ) -> None:
        self.program, self.steps, self.built = program, steps, built
        self.names = {var: f"v{place}" for place, var in enumerate(program.inputs)}
        self.scope: dict[str, object] = {"view": _view, "conform": conform, "copied": copied}
        self.names |= {var: self.bind("constant", each) for var, each in program.constants.items()}
        self.lines = [f"{self.targets(program.inputs)} = arguments"] if program.inputs else []
        self.lines.append("arguments.clear()")
        read = list(map(reads, steps))
        self.last_use = {each.base: place for place, own in enumerate(read) for each in own}
        self.last_use |= dict.fromkeys((each.base for each in program.returned()), len(steps))
        # Where these lie is written into our kernels and views.
        self.addressed = {v.base for s in steps if isinstance(s, Region) for v in s.inputs}
        used = (*program.returned(), *(each for own in read for each in own))
        self.addressed.update(each.base for each in used if each.viewed)
        self.addressed.update([each.aliased.base for each in self.addressed if each.aliased])

    def function(self) -> Run:
        if count := sum(call.kind is Kind.RANDOM for call in self.program.calls):
            draw = self.bind("draw", torch.randint)  # on the device, for CUDA graphs' sake
            device = self.bind("device", self.program.device)
            self.lines.append(f"seeds = {draw}({2**63 - 1}, ({count},), device={device})")
        self.free([each for each in self.program.inputs if each not in self.last_use], -1)
        for place, step in enumerate(self.steps):
            if isinstance(step, Region):
                self.region(step, self.built[step])
                self.free([*step.inputs, *step.outputs], place)
            else:
                self.call(step)
                self.free([*step.operands, *step.results], place)
        outputs = [
            self.view(each) if isinstance(each, Var) and each.viewed else self.spell(each)
            for each in self.program.outputs
        ]
        return define("arguments", [*self.lines, f"return [{', '.join(outputs)}]"], self.scope)

    def bind(self, role: str, value: object) -> str:
        name = f"{role}{len(self.scope)}"
        self.scope[name] = value
        return name

    def targets(self, variables: Sequence[Var]) -> str:
        return "".join(f"{self.names.setdefault(v, f'v{len(self.names)}')}, " for v in variables)

    def spell(self, argument: Argument) -> str:
        if isinstance(argument, Var):
            is_whole = argument.viewed is None or argument.eager == argument.base.eager
            return self.names[argument.base] if is_whole else self.view(argument)
        if isinstance(argument, list | tuple):
            items = "".join(f"{self.spell(each)}, " for each in argument)
            return f"[{items}]" if isinstance(argument, list) else f"({items})"
        if isinstance(argument, dict):
            pairs = (f"{self.spell(key)}: {self.spell(each)}" for key, each in argument.items())
            return f"{{{', '.join(pairs)}}}"
        is_plain = argument is None or isinstance(argument, int)
        return repr(argument) if is_plain else self.bind("constant", argument)

    def view(self, var: Var) -> str:
        own, base = var.geometry, var.base
        offset = own.offset - base.geometry.offset
        return f"view({self.names[base]}, {own.shape}, {own.strides}, {offset})"

    def free(self, variables: Sequence[Var], place: int) -> None:
        bases = dict.fromkeys(each.base for each in variables)
        done = (each for each in bases if self.last_use.get(each, place) == place)
        if names := [self.names[each] for each in done if each not in self.program.constants]:
            self.lines.append(f"del {', '.join(names)}")

    def call(self, call: Call) -> None:
        given = list(map(self.spell, call.args))
        if call.kwargs:
            given.append(f"**{self.spell(dict(call.kwargs))}")
        # An overload's own `__call__` is a Python function around this one.
        function = call.op._op if type(call.op) is torch._ops.OpOverload else call.op
        text = f"{self.bind('call', function)}({', '.join(given)})"
        targets = self.targets(call.results)
        self.lines.append(
            f"{targets if call.is_unpacked else targets[:-2]} = {text}" if targets else text
        )
        for result in call.results:
            if result in self.addressed and result.size and not result.aliased:
                name, own = self.names[result], result.geometry
                tests = [f"{name}.stride() != {result.strides}", f"{name}.shape != {own.shape}"]
                tests.append(f"{name}.dtype is not {self.spell(own.dtype)}")
                tests.append(f"({name}.data_ptr() or 1) % {MAX_ALIGNMENT}")  # a ZeroTensor's is 0
                wanted = f"{self.spell(own)}, {result.strides}, {self.spell(call.name)}"
                self.lines.append(f"if {' or '.join(tests)}: {name} = conform({name}, {wanted})")

    def region(self, region: Region, built: Built) -> None:
        given = list(map(self.spell, region.inputs))
        if built.failure is None:
            for place, var in enumerate(region.inputs):
                if var.eager and is_number(var, self.program.device):
                    given[place] += ".item()"
            for var in (each for each in region.outputs if each.is_padded):
                own, empty = var.geometry, self.bind("empty", torch.empty_strided)
                kind = f"dtype={self.spell(own.dtype)}, device={self.spell(own.device)}"
                given.append(f"{empty}({own.shape}, {var.strides}, {kind})")
            given += [f"view(seeds, (), (), {call.draw})" for call in draws(region)]
        text = f"{self.bind('region', built.run)}({', '.join(given)})"
        count = len(built.plan.fusion.outputs) if built.plan else 0
        rest = f"[:{len(region.outputs)}]" if count > len(region.outputs) else ""
        self.lines.append(
            f"{self.targets(region.outputs)}= {text}{rest}" if region.outputs else text
        )
        for var, strides in zip(region.outputs, built.strides, strict=True):
            name = self.names[var]
            if strides is None:
                self.lines.append(f"{name} = copied({name}, {var.strides})")
            elif strides != var.strides:  # as it may on an axis of size 1
                self.lines.append(f"{name} = view({name}, {var.geometry.shape}, {var.strides}, 0)")
