"""What a definition takes and gives: its graph, and the promises about its inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from compiler.errors import ArgumentTypeError, InputError
from compiler.frontend.nvfuser.declarations import Declaration
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Value
from compiler.ir.structure import structure
from compiler.runtime.arguments import Call, library_on
from compiler.runtime.arrays import library_of
from compiler.runtime.linker import Definition

_NESTED = frozenset((list, tuple))


@dataclass(eq=False)
class Interface:
    """A definition's graph, with what its inputs must be and which outputs a call returns."""

    fusion: Fusion
    declarations: dict[Value, Declaration] = field(default_factory=dict)
    returned: list[int] = field(default_factory=list)  # the places of the outputs that a call gives
    on_cpu: list[int] = field(default_factory=list)  # the places of the inputs declared `is_cpu`

    def as_it_stands(self) -> Interface:
        """A copy that later inputs and outputs of the definition do not change."""
        fusion = Fusion(list(self.fusion.inputs), list(self.fusion.outputs))
        return Interface(fusion, dict(self.declarations), list(self.returned), list(self.on_cpu))

    def structure(self) -> Hashable:
        """A key that is equal for definitions with the same graph, however they were spelled."""
        declared = tuple(repr(self.declarations.get(each)) for each in self.fusion.inputs)
        return structure(self.fusion), declared, tuple(self.returned), tuple(self.on_cpu)

    def arguments(self, inputs: Sequence[object], device: object = None) -> Sequence[object]:
        """A call's inputs as one list, with any `is_cpu` tensors moved to the call's GPU."""
        arguments = flatten(inputs)
        if not self.on_cpu or len(arguments) != len(self.fusion.inputs):
            return arguments
        kinds = [library_of(type(each)) for each in arguments]
        others = (
            kind.holding(each)
            for place, (kind, each) in enumerate(zip(kinds, arguments, strict=True))
            if kind and place not in self.on_cpu
        )
        library = next(others, None) or (None if device is None else library_on(device))
        if library is None or library.gpu is None:
            return arguments
        moved = list(arguments)
        for place in self.on_cpu:
            kind, array = kinds[place], arguments[place]
            if kind and (own := kind.holding(array)).gpu is None:
                if self.fusion.inputs[place] in self.fusion.updates().values():
                    raise InputError(f"input {place} is on the CPU, so a GPU cannot update it")
                self.declarations[self.fusion.inputs[place]].check(
                    place, spec := own.describe(array)
                )
                moved[place] = library.filled(own.download(array).item(), spec.dtype)
        return moved

    def define(self, call: Call) -> Definition:
        """The `Definition` for a call, after checking the call against the declared inputs."""
        inputs, arguments = self.fusion.inputs, call.arguments
        if len(arguments) != len(inputs):
            raise InputError(f"the definition has {len(inputs)} inputs, but got {len(arguments)}")
        for place, (value, argument) in enumerate(zip(inputs, arguments, strict=True)):
            if value in self.declarations:
                self.declarations[value].check(place, argument)
            elif (
                not isinstance(argument, Number)
                or DataType.of_number(argument).category > value.dtype.category
            ):
                raise InputError(
                    f"input {place} was defined as a scalar of dtype {value.dtype.value}, but got "
                    + ("a tensor" if isinstance(argument, ArraySpec) else f"{argument!r:.40}")
                )
        if len(places := list(self.returned)) == len(self.fusion.outputs):
            return Definition(self.fusion, list)
        return Definition(self.fusion, lambda outputs: [outputs[place] for place in places])


def flatten(inputs: Sequence[object]) -> Sequence[object]:
    """The inputs as one list, with each inner list, such as a shape, spread out."""
    if not isinstance(inputs, (list, tuple)):
        raise ArgumentTypeError(f"inputs must be a list, not a {type(inputs).__name__}: write [x]")
    if _NESTED.isdisjoint(map(type, inputs)):
        return inputs
    return [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
