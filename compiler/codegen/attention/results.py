"""Writes the closure that computes a kernel's outputs from its sums, and stores them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.codegen.attention.chains import LAYOUT_OPS, Chain, before_layout, element_at
from compiler.codegen.attention.share import SLOT, Share
from compiler.codegen.attention.values import ClosureValues
from compiler.codegen.stages import Loop
from compiler.codegen.transfer import Place, store
from compiler.codegen.writer import Writer
from compiler.ir.access import reshape_groups
from compiler.ir.domain import ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import Operation, Tensor, Value, operations_for
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.model import stored_tensor
from compiler.ir.ops.catalog import OPS
from compiler.ir.sizes import as_argument, ceil_div, dynamic
from compiler.ir.solver import UNSOLVED, flatten, unflatten
from compiler.ir.strides import dense_strides

_PARAMETERS = (
    "index_t group, index_t split, index_t pair, "
    "const float* first, const float* second, const float* peak, const float* total"
)


def accumulators_of(chain: Chain) -> dict[Tensor, str]:
    """The tensors of the body that a kernel has in registers at its end, with the C++ for each."""
    found = {
        own.tensor: f"{name}[{SLOT}]"
        for name, own in zip(("first", "second"), chain.sums, strict=True)
        if own
    }
    if softmax := chain.softmax:
        found[softmax.peak] = "peak[r]"
        found |= {softmax.total: "total[r]"} if softmax.total else {}
    return found


def partial_results(chain: Chain, splits: int) -> dict[Tensor, Tensor]:
    """For each of the accumulators, the array in which a kernel's splits leave their own."""
    found = {}
    for own in accumulators_of(chain):
        shape = [as_argument(size) for size in (splits, *own.shape, 1)[:4]]
        found[own] = stored_tensor(DataType.Float, shape, dense_strides(shape))
        found[own].definition = Operation(OPS["set"], (own,), (found[own],))
    return found


def write_finish(
    writer: Writer, names: Mapping[Value, str], share: Share, partials: Mapping[Tensor, Tensor]
) -> None:
    """Declares the closure `finish`, which stores the outputs, or any `partials` in their place."""
    stores = {output: before_layout(output) for output in share.chain.outputs}
    with writer.block(f"const auto finish = [=]({_PARAMETERS})", "};"):
        for output, value in ({new: old for old, new in partials.items()} or stores).items():
            _write_store(writer, names, share, output, value, bool(partials))


def _write_store(
    writer: Writer,
    names: Mapping[Value, str],
    share: Share,
    output: Tensor,
    value: Tensor,
    is_partial: bool,
) -> None:
    chain, tiling, width = share.chain, share.tiling, (*value.shape, 1)[2]
    if chain.sums_tiles:  # whose `split` is its tile, and whose groups are split
        group, split = divmod(
            Index.of(Variable("group", chain.groups * tiling.splits)), tiling.splits
        )
        first = Index.of(Variable("split", share.tile.extent)) * tiling.columns
        count = tiling.columns
    else:
        group = Index.of(Variable("group", chain.groups // tiling.packing))
        split = Index.of(Variable("split", tiling.splits))
        first, count = ZERO, int(width)
    is_wide = not {own.tensor for own in chain.sums if own}.isdisjoint(_behind(value))
    vectors = Variable("u0", ceil_div(count, 32) if is_wide else 1)
    index = *share.unpacked(group, share.row), first + share.place(vectors) if is_wide else ZERO
    result = element_at(value, *index[: value.rank])
    target = element_at(output, split, *index) if is_partial else _laid_out(output, result)

    inside, lanes = [*share.has_row], [share.lanes] * is_wide
    if is_wide and (chain.sums_tiles or count % 32):
        inside.append(Predicate.below(index[2], dynamic(width) if chain.sums_tiles else count))
    loops = [Loop(each, ParallelType.unroll) for each in (vectors, Variable("r", 2))]
    with writer.predicated((), "" if is_wide else "quad == 0"), writer.loops(loops):
        _write_vector(writer, names, chain, result, share.has_row, lanes)
        if is_wide and not chain.sums_tiles:
            writer.line("ft::gather_columns(result);")
        store(writer, Place.of(target, names[output]), "result", lanes, inside)


def _behind(value: Tensor) -> set[Value]:
    return {op.output for op in operations_for([value])}


def _write_vector(
    writer: Writer,
    names: Mapping[Value, str],
    chain: Chain,
    result: Element,
    predicates: Sequence[Predicate],
    lanes: Sequence[Loop],
) -> None:
    """Declares `result`, and computes its lanes."""
    accumulators = accumulators_of(chain)
    steps = plan_elements([result], UNSOLVED, is_persistent=lambda e: e.tensor in accumulators)
    given = {
        s.element: accumulators[s.element.tensor] for s in steps if s.element.tensor in accumulators
    }
    values = ClosureValues(writer, names, steps, (), predicates, given)
    values.load(steps)
    writer.line(f"{result.tensor.dtype.cuda} result{'[8]' if lanes else ''};")
    with writer.loops(lanes):
        writer.line(
            f"result{'[v0]' if lanes else ''} = {values.compute(steps, predicates)[result]};"
        )


def _laid_out(output: Tensor, source: Element) -> Element:
    """The element of an output that an element of it is, before its reshapes and permutes."""
    op = output.definition
    if op is None or op.name not in LAYOUT_OPS:
        return source
    before = _laid_out(op.tensor_inputs[0], source)
    old, new, index = before.tensor.axes, output.axes, list[Index]()
    if op.name != "reshape":
        return Element(output, tuple(before.index[dim] for dim in op.dims or range(len(old))))
    for taken, made in reshape_groups(old, new):
        index += unflatten(flatten(before.index[taken], old[taken]), new[made])
    return element_at(output, *index)
