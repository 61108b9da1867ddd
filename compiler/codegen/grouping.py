"""The kernels of a grouping, each of which is one call of headers/tally_digits.cuh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.codegen.kernel import Kernel, preamble, signature
from compiler.codegen.writer import Writer
from compiler.ir.graph import Fusion, Operation, Tensor, as_tensor
from compiler.ir.ops.catalog import OPS
from compiler.ir.printer import value_names
from compiler.ir.replay import as_input
from compiler.ir.sizes import ceil_div, hidden, plain

THREADS = 512  # `ft::DIGIT_THREADS`
_SEARCHERS = 128  # the threads of a block that finds bounds


@dataclass(frozen=True)
class Pass:
    """One pass of the radix sort, in which each of `blocks` takes `share` entries."""

    grouping: Operation
    bits: int
    items: int
    number: int
    share: int
    blocks: int
    is_dependent_launch: bool

    def arguments(self, writer: Writer, names: Sequence[str]) -> str:
        """The C++ for the pass's entries, in the arrays with these names, and for its digit."""
        (positions,), is_first = self.grouping.tensor_inputs, self.number == 0
        flags = (str(each).lower() for each in (is_first, self.grouping.counts_from_end))
        kind = f"ft::Entries<{positions.dtype.cuda if is_first else 'int'}, {', '.join(flags)}>"
        sizes = (
            positions.strides[0],
            positions.shape[0],
            self.grouping.numbers[0],
            self.share,
            self.blocks,
        )
        stride, count, size, share, blocks = (
            writer.integer(hidden(n, place)) for place, n in enumerate(sizes)
        )
        writer.integer(positions.strides[0] * positions.shape[0] if is_first else 0)
        arrays = f"{names[0]}, {'nullptr' if is_first else names[1]}"
        own = f"{{blockIdx.x, unsigned({blocks}), {share}}}"
        return f"{kind}{{{arrays}, {stride}, {count}, {size}}}, {own}, {self.number * self.bits}"


def counting_kernel(own: Pass, entries: Sequence[Tensor], counts: Sequence[Tensor]) -> Kernel:
    def call(writer: Writer, names: Sequence[str]) -> str:
        arguments = own.arguments(writer, names)
        return f"ft::count_digits<{own.bits}, {own.items}>({arguments}, {names[-1]});"

    return _kernel(own, "count_digits", entries, counts, call, own.blocks, THREADS)


def moving_kernel(
    own: Pass, entries: Sequence[Tensor], counts: Sequence[Tensor], moved: Sequence[Tensor]
) -> Kernel:
    def call(writer: Writer, names: Sequence[str]) -> str:
        settings = f"{own.bits}, {own.items}, {str(bool(counts)).lower()}"
        arrays = f"{names[-3] if counts else 'nullptr'}, {names[-2]}, {names[-1]}"
        return f"ft::move_by_digit<{settings}>({own.arguments(writer, names)}, {arrays});"

    return _kernel(own, "move_by_digit", [*entries, *counts], moved, call, own.blocks, THREADS)


def bounds_kernel(own: Pass, keys: Tensor, bounds: Tensor) -> Kernel:
    def call(writer: Writer, names: Sequence[str]) -> str:
        count, length = (writer.integer(hidden(t.size, n)) for n, t in enumerate((keys, bounds)))
        is_sparse = str(own.grouping.numbers[1] > 0).lower()
        place = f"blockIdx.x * {_SEARCHERS} + threadIdx.x"
        return f"ft::find_bounds<{is_sparse}>({place}, {names[0]}, {count}, {names[1]}, {length});"

    blocks = ceil_div(bounds.size, _SEARCHERS)
    return _kernel(own, "find_bounds", [keys], [bounds], call, blocks, _SEARCHERS)


def _kernel(
    own: Pass,
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    call: Callable[[Writer, Sequence[str]], str],
    blocks: int,
    threads: int,
) -> Kernel:
    """A kernel whose body is one call, as a fusion of the one op with this name."""
    operands, results = ([as_tensor(as_input(t)) for t in each] for each in (inputs, outputs))
    step = Operation(OPS[name], (*operands,), (*results,), amounts=own.grouping.amounts)
    step.location = own.grouping.location
    for result in results:
        result.definition = step
    fusion, writer = Fusion([*operands], results), Writer()
    names = value_names(fusion)
    if own.is_dependent_launch:
        writer.line("ft::wait_for_prior_launch();")
        writer.line(f"ft::launch_dependents_if_small({threads});")
    writer.line(call(writer, list(names.values())))
    body = "\n".join(writer.lines)
    parameters, sizes = signature(fusion, names, writer, own.is_dependent_launch)
    return Kernel(
        fusion=fusion,
        name=f"fused_{name}",
        preamble=preamble(writer, body, parameters),
        parameters=parameters,
        body=body,
        grid=(plain(blocks), 1, 1),
        block=(threads, 1, 1),
        integers=sizes,
        is_dependent_launch=own.is_dependent_launch,
    )
