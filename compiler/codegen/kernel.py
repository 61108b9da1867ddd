"""A scheduled fusion as one CUDA kernel: its source, and how to launch it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.all_reduce import put_off_the_final_wait
from compiler.codegen.limits import MAX_ARGUMENTS
from compiler.codegen.lowering import lower
from compiler.codegen.nests import NestWriter
from compiler.codegen.prelude import prelude
from compiler.codegen.slabs import through_slabs
from compiler.codegen.stages import COORDINATES
from compiler.codegen.writer import Writer
from compiler.errors import ScheduleError
from compiler.ir.domain import BLOCK, GRID, ParallelType
from compiler.ir.graph import Fusion, Scalar, Value
from compiler.ir.printer import fusion_label, value_names
from compiler.ir.sizes import plain, typical
from compiler.ir.symbols import Sizes, value_at
from compiler.lazy import cached_property

# A kernel tests at run time whether it is small, so that one source serves many sizes. One that is
# planned with more threads than this leaves out that test, since it can add 4% to the time.
_MOST_THREADS_TO_TEST = 2**19


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel, in C++."""

    type: str
    name: str
    is_restricted: bool = False  # whether it is a pointer that no other parameter aliases

    def __str__(self) -> str:
        return f"{self.type}{' __restrict__' * self.is_restricted} {self.name}"


@dataclass(frozen=True, eq=False)
class Kernel:
    """A CUDA kernel. Its arguments are the fusion's inputs, then its outputs, then `integers`."""

    fusion: Fusion
    name: str
    preamble: str  # all that comes before the function
    parameters: tuple[Parameter, ...]
    body: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    integers: tuple[int, ...]
    shared_bytes: int = 0  # of dynamic shared memory
    cluster: int = 1  # the blocks in a cluster, which lie along y
    is_dependent_launch: bool = False  # whether it uses programmatic dependent launch
    multiplier: str | None = None  # how it computes a matmul on tensor cores, in words
    # Pairs of positions, (output, input), where the output may be written over the input.
    may_overwrite: tuple[tuple[int, int], ...] = ()
    members: int = 1  # the launches that it stands for, each with its own inputs and outputs
    occupancy: int = 0  # if not 0, the blocks that must fit on a multiprocessor, by their registers
    # Whether it lets the next kernel start before it has waited for the one before it.
    launches_dependents_first: bool = False
    # The positions of the inputs that it loads before it waits, if the last of `integers` is 1.
    early_inputs: tuple[int, ...] = ()

    @cached_property
    def source(self) -> str:
        bounds = filter(None, (math.prod(self.block), self.occupancy))
        attributes = f"__launch_bounds__({', '.join(map(str, bounds))})"
        if self.cluster > 1:
            attributes += f" __cluster_dims__(1, {self.cluster}, 1)"
        parameters = ",\n".join(f"    {each}" for each in self.parameters)
        heading = f'extern "C" __global__ void {attributes} {self.name}(\n{parameters})'
        return f"{self.preamble}{heading} {{\n{self.body}\n}}\n"

    @property
    def numbers(self) -> tuple[int, ...]:
        """All that a launch needs to know of the sizes: its grid, shared bytes and `integers`."""
        return *self.grid, self.shared_bytes, *self.integers

    def at(self, sizes: Sizes) -> Kernel:
        """The same kernel, to be launched for these values of its symbols."""
        x, y, z, shared_bytes, *integers = (plain(value_at(each, sizes)) for each in self.numbers)
        return replace(self, grid=(x, y, z), shared_bytes=shared_bytes, integers=tuple(integers))

    @cached_property
    def loading_early(self) -> Kernel:
        """The same kernel, for a launch when nothing can still write its `early_inputs`."""
        return replace(self, integers=(*self.integers[:-1], 1))

    def overwriting(self, pairs: tuple[tuple[int, int], ...]) -> Kernel:
        """A variant without `__restrict__` on these pairs of `may_overwrite`, so they may alias."""
        if pairs not in self._variants:
            first_output = len(self.fusion.inputs)
            aliased = {place for out, source in pairs for place in (source, first_output + out)}
            parameters = tuple(
                replace(each, is_restricted=False) if place in aliased else each
                for place, each in enumerate(self.parameters)
            )
            self._variants[pairs] = replace(self, parameters=parameters, may_overwrite=())
        return self._variants[pairs]

    @cached_property
    def _variants(self) -> dict[tuple[tuple[int, int], ...], Kernel]:
        """The cache of `overwriting`, so that a model's equal layers build and load one kernel."""
        return {}


@dataclass(frozen=True)
class Order:
    """How a kernel overlaps with the launches around it.

    Under programmatic dependent launch, which came with Hopper, a kernel starts while the one
    before it still runs, and waits for that one to end before it touches memory. This hides about
    0.3 µs of each launch, and needs nothing of the earlier kernel. A small kernel also lets
    the next one start at once.
    """

    is_dependent_launch: bool = False
    launches_dependents: bool = False  # whether the next kernel may start as soon as there is room
    # Whether its serial loops count down, to begin with what the kernel before left in L2.
    goes_backward: bool = False
    # Whether the blocks that start first take the last places along y and z, as in a reversed scan.
    mirrors_grid: bool = False


def fusion_parameters(
    fusion: Fusion, names: Mapping[Value, str], is_dependent_launch: bool
) -> list[Parameter]:
    """The parameters for a fusion's inputs and outputs."""
    aliased = {tensor for pair in fusion.updates().items() for tensor in pair}

    def declare(value: Value, qualifier: str) -> Parameter:
        if isinstance(value, Scalar):
            return Parameter(value.dtype.cuda, names[value])
        # A dependent launch drops `__restrict__`, or the compiler could move loads ahead of the
        # wait for the kernel before.
        is_restricted = value not in aliased and not is_dependent_launch
        return Parameter(f"{qualifier}{value.dtype.cuda}*", names[value], is_restricted)

    inputs = [declare(value, "const ") for value in fusion.inputs]
    return inputs + [declare(output, "") for output in fusion.outputs]


def signature(
    fusion: Fusion, names: Mapping[Value, str], writer: Writer, is_dependent_launch: bool
) -> tuple[tuple[Parameter, ...], tuple[int, ...]]:
    """All of a written kernel's parameters, and the values of those that are sizes."""
    integers = writer.parameters()
    sizes = (Parameter(kind, name) for kind, name in integers)
    parameters = (*fusion_parameters(fusion, names, is_dependent_launch), *sizes)
    if len(parameters) > MAX_ARGUMENTS:
        raise ScheduleError(
            f"one kernel would take {len(parameters)} tensors, scalars and sizes, and at most "
            f"{MAX_ARGUMENTS} fit: divide the fusion"
        )
    return parameters, tuple(integers.values())


def preamble(writer: Writer, code: str, parameters: Sequence[Parameter]) -> str:
    """The source before a kernel's function: `index_t`, and the headers that the kernel needs.

    The headers are pasted in, and nothing is included. So NVRTC builds the kernel faster, and the
    `host` device runs the same text.
    """
    used = " ".join([code, *(each.type for each in parameters)])
    return f"using index_t = {writer.index_type};\n\n{prelude(used)}"


def _coordinate(parallel: ParallelType, order: Order) -> str:
    if order.mirrors_grid and parallel in GRID[1:]:
        return f"gridDim.{parallel.value[-1]} - 1 - {parallel.value}"
    return parallel.value


def generate(
    fusion: Fusion, suffix: str = "", order: Order | None = None, is_manual: bool = False
) -> Kernel:
    """Lowers a scheduled fusion and writes its kernel. A manual schedule is checked on the way."""
    lowered, order = lower(fusion, is_proven=not is_manual), order or Order()
    assert not (order.goes_backward and lowered.persistent_bytes), "shared memory is filled forward"
    writer, names = Writer(lowered.persistent_bytes, order.goes_backward), value_names(fusion)
    with through_slabs(writer, names, lowered.slabs, lowered.dimensions):
        NestWriter(names, lowered, writer).write()
    put_off_the_final_wait(writer)
    body = "\n".join(writer.lines)

    parameters, sizes = signature(fusion, names, writer, order.is_dependent_launch)
    grid = tuple(lowered.dimensions[parallel] for parallel in GRID)
    block = tuple(lowered.dimensions[parallel] for parallel in BLOCK)
    lines = [
        f"  const index_t {coordinate} = {_coordinate(parallel, order)};"
        for parallel, coordinate in COORDINATES.items()
        if re.search(rf"\b{coordinate}\b", body)
    ]
    if order.launches_dependents:
        lines.append("  ft::launch_dependents();")
    if order.is_dependent_launch:
        lines.append("  ft::wait_for_prior_launch();")
        may_be_small = math.prod(map(typical, (*grid, *block))) <= _MOST_THREADS_TO_TEST
        if may_be_small and not order.launches_dependents:
            lines.append(f"  ft::launch_dependents_if_small({math.prod(block)});")
    body = "\n".join([*lines, body])
    return Kernel(
        fusion=fusion,
        name=f"fused_{fusion_label(fusion)}{suffix}",
        preamble=preamble(writer, body, parameters),
        parameters=parameters,
        body=body,
        grid=grid,
        block=block,
        integers=sizes,
        shared_bytes=plain(writer.arena_bytes),
        cluster=lowered.cluster,
        is_dependent_launch=order.is_dependent_launch,
        launches_dependents_first=order.launches_dependents,
    )
