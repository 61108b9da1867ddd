"""Runs a launch program, as one straight-line Python function with its kernels built and loaded.

def run(v0, v1):
    stream = current_stream()
    v2 = allocate3()
    launch4(stream, address(v0), address(v1), address(v2))
    totals.launches += 1
    return finish5([v2])
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Operation, Tensor
from compiler.ir.ops.imported import LibraryCall
from compiler.ir.symbols import Dynamic, Formula, symbols_of
from compiler.launch.cublas import CublasMatmul
from compiler.launch.program import (
    Allocate,
    Argument,
    Callee,
    Extern,
    Free,
    Launch,
    Program,
    Routine,
    ScalarArithmetic,
    Slot,
    Step,
    View,
    arguments_of,
    operands_of,
    slots_in,
)
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Allocator, Array, Library
from compiler.runtime.build.threads import Loader
from compiler.runtime.counters import TOTALS
from compiler.runtime.cublas import load_matmul
from compiler.runtime.formulas import FormulaWriter
from compiler.runtime.scalars import ScalarProgram
from compiler.runtime.straight_line import define

Run: TypeAlias = Callable[..., Array]
Finish: TypeAlias = Callable[[list[Array]], Array]  # arranges the outputs as the caller expects
Wrap: TypeAlias = Callable[[Launch | Extern, Run], Run]


def link(
    program: Program,
    library: Library,
    finish: Finish = list,
    *,
    loader: Loader | None = None,
    symbols: Sequence[str] = (),
    takes_list: bool = False,
    allocator: Allocator | None = None,
    draw_seed: Callable[[], Array] | None = None,
    wrap: Wrap = lambda step, function: function,
) -> Run:
    """Builds and loads a program's kernels, and returns the function that runs it.

    If there are `symbols`, that function takes a tuple of their values first. With `takes_list`, it
    gets its arguments in one list, which it empties so that it can free them. `allocator` and
    `draw_seed` replace the library's own. `wrap` may replace the function that each step calls.
    """
    with Loader(device_of(library)) as own:
        loader = loader or own
        if len(program.kernels) > 1:
            loader.start(program.kernels)
        functions = {Routine.DRAW_SEED: draw_seed} if draw_seed else {}
        writer = _Writer(program, library, loader, allocator or library.allocator, functions, wrap)
        lines = ["stream = current_stream()"]
        for line in filter(None, map(writer.line, program.steps)):
            lines += [*writer.formulas.take_lines(), line]
    lines.append(f"totals.launches += {len(program.kernels) + len(program.library_calls)}")
    returned = f"return {writer.bind('finish', finish)}({writer.spell([*program.outputs])})"
    lines += [*writer.formulas.take_lines(), returned]
    inputs = writer.names(program.inputs)
    if takes_list:
        inputs, lines = "arguments", [f"[{inputs}] = arguments", "arguments.clear()", *lines]
    if symbols:
        inputs, lines = f"sizes, {inputs}", [f"[{', '.join(symbols)}] = sizes", *lines]
    return define(inputs, lines, writer.scope)


def _needed_as_arrays(program: Program) -> set[Slot]:
    """The slots of which an address is not enough. Any other view is never made."""
    needed = set(slots_in(program.outputs))
    for step in reversed(program.steps):
        is_unmade_view = isinstance(step, View) and step.result not in needed
        if not is_unmade_view and not _takes_addresses(step):
            needed.update(operands_of(step))
    return needed


def _takes_addresses(step: Step) -> bool:
    return isinstance(step, Launch) or isinstance(getattr(step, "callee", None), CublasMatmul)


def _bounds(part: slice) -> tuple[object, ...]:
    return part.start, part.stop, part.step


class _Writer:
    """Writes a line of Python for each step, and collects the objects that the lines name."""

    def __init__(
        self,
        program: Program,
        library: Library,
        loader: Loader,
        allocator: Allocator,
        functions: Mapping[Routine, Run],
        wrap: Wrap,
    ) -> None:
        self._library, self._loader, self._allocator = library, loader, allocator
        self._wrap = wrap
        self._functions: dict[Callee, Run] = dict(functions.items())
        self.scope: dict[str, object] = {
            "address": library.address_reader(),
            "current_stream": library.stream_reader(),
            "view": library.viewer(),
            "totals": TOTALS,
        }
        self.formulas = FormulaWriter(self.scope)
        self._names = {slot: f"v{place}" for place, slot in enumerate(program.inputs)}
        self._names |= {slot: self.bind("constant", v) for slot, v in program.constants.items()}
        self._made = _needed_as_arrays(program)
        # Each view's owner, and its offset from that in bytes. The memory planner keeps an owner
        # for as long as its views are used, but not the views that lie between them.
        self._places: dict[Slot, tuple[Slot, int]] = {}

    def bind(self, role: str, value: object) -> str:
        """Puts an object in the function's scope, and returns its name there."""
        name = f"{role}{len(self.scope)}"
        self.scope[name] = value
        return name

    def names(self, slots: Iterable[Slot]) -> str:
        return ", ".join(self._names.setdefault(each, f"v{len(self._names)}") for each in slots)

    def spell(self, argument: Argument) -> str:
        """An argument as Python source.

        Only ints, bools and None become literals, so no text of the user's becomes code.
        """
        if isinstance(argument, Slot):
            return self._names[argument]
        if isinstance(argument, Dynamic | Formula):
            return self.formulas.spell(argument)
        if isinstance(argument, slice) and Formula in map(type, _bounds(argument)):
            return f"slice{self.spell(_bounds(argument))}"
        if isinstance(argument, list):
            return f"[{', '.join(map(self.spell, argument))}]"
        if type(argument) is tuple:
            return f"({''.join(f'{self.spell(each)}, ' for each in argument)})"
        if isinstance(argument, dict):
            pairs = (f"{self.spell(key)}: {self.spell(each)}" for key, each in argument.items())
            return f"{{{', '.join(pairs)}}}"
        is_plain = argument is None or type(argument) in (int, bool)
        return repr(argument) if is_plain else self.bind("constant", argument)

    def line(self, step: Step) -> str | None:
        match step:
            case Allocate(result, reused):
                return f"{self.names([result])} = {self._memory(result, reused)}"
            case View(result, base, offset):
                assert result.spec is not None
                owner, start = self._places.get(base, (base, 0))
                self._places[result] = owner, start + offset * result.spec.dtype.itemsize
                if result in self._made:
                    return f"{self.names([result])} = {self._view(result, base, offset)}"
            case Launch(kernel, inputs, outputs):
                are_arrays = (isinstance(value, Tensor) for value in arguments_of(kernel))
                arguments = ", ".join(map(self._kernel_argument, (*inputs, *outputs), are_arrays))
                is_sized = symbols_of(*kernel.numbers)
                sizes = f"{self.formulas.spell_all(kernel.numbers)}, " if is_sized else ""
                launch = self.bind("launch", self._wrap(step, self._loader.load(kernel)))
                return f"{launch}({sizes}stream, {arguments})"
            case Extern(CublasMatmul() as matmul, operands):
                arguments = ", ".join(self._kernel_argument(each, True) for each in operands)
                sizes = self.formulas.spell_all(matmul.extents)
                launch = self.bind("launch", self._wrap(step, self._function(matmul)))
                return f"{launch}({sizes}, stream, {arguments})"
            case Extern():
                return self._call(step)
            case Free(slots):
                named = [each for each in slots if each in self._made or each not in self._places]
                return f"del {self.names(named)}" if named else None
        return None

    def _memory(self, result: Slot, reused: Slot | None) -> str:
        assert result.spec is not None
        if reused is None and result.spec.symbols:
            allocate = self.bind("allocate", self._library.sized_allocator(result.spec.dtype))
            return f"{allocate}({self._layout(result.spec)})"
        if reused is None:
            return f"{self.bind('allocate', self._allocator(result.spec))}()"
        return self.spell(reused) if reused.spec == result.spec else self._view(result, reused, 0)

    def _view(self, result: Slot, base: Slot, offset: int) -> str:
        assert result.spec is not None
        return (
            f"view({self.spell(base)}, {self._layout(result.spec)}, {self.formulas.spell(offset)})"
        )

    def _layout(self, spec: ArraySpec) -> str:
        return ", ".join(map(self.formulas.spell_all, (spec.shape, spec.strides)))

    def _kernel_argument(self, slot: Slot, is_array: bool) -> str:
        if not is_array:
            return self.spell(slot)
        owner, start = self._places.get(slot, (slot, 0))
        skip = f" + {self.formulas.spell(start)}" if start else ""
        return f"address({self.spell(owner)}){skip}"

    def _call(self, step: Extern) -> str:
        given = list(map(self.spell, step.args))
        given += [f"**{self.spell(dict(step.kwargs))}"] if step.kwargs else []
        function = self._wrap(step, self._function(step.callee))
        call = f"{self.bind('call', function)}({', '.join(given)})"
        if not step.results:
            return call
        return f"{self.names(step.results)}{',' * step.returns_sequence} = {call}"

    def _function(self, callee: Callee) -> Run:
        if callable(callee):
            return callee
        if isinstance(callee, LibraryCall):
            return callee.function
        if callee not in self._functions:
            if isinstance(callee, ScalarArithmetic):
                self._functions[callee] = ScalarProgram(callee.inputs, callee.results).run
            elif isinstance(callee, CublasMatmul):
                self._functions[callee] = load_matmul(callee, self._library)
            elif isinstance(callee, Operation):
                bind = self._library.convolver if callee.is_convolution else self._library.extern
                self._functions[callee] = bind(callee)
            else:
                self._functions[callee] = getattr(self._library, callee.value)
        return self._functions[callee]
