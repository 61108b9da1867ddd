"""Decides which tensors of a concretized fusion are materialized, and what each of those reads.

A materialized tensor is computed once, in one segment, and is stored if a later one reads it. They
are the outputs, collectives such as reductions and scans, the results and operands of matmuls and
extern ops, and what `storage.py` adds. Any other is computed in each segment that needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from compiler.ir.grain import Grains, crosses, lay_along
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import make_dense
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import stored_operands
from compiler.ir.sizes import typical
from compiler.passes.prologues import choose_prologues
from compiler.passes.segments import FusionRules, copy_old_values, cut_out
from compiler.passes.storage import choose_storage

_WORTH_LAYING_OUT = 2**14  # elements


class Materialization:
    """The materialized `tensors` of a fusion, in its order, and the dependences among them."""

    def __init__(self, fusion: Fusion, rules: FusionRules) -> None:
        self.fusion = fusion
        _settle_outputs(fusion)
        operations = fusion.operations()
        results = [each for op in operations for each in op.outputs if isinstance(each, Tensor)]
        wanted = _in_memory(fusion)
        # The views through which those see the tensors that are stored.
        self.views = views = {op.output for op in operations_for(wanted, lambda v: not _is_view(v))}
        fixed = {*map(viewed, wanted), *filter(_lays_out_a_product, results)}
        required = {*fixed, *(t for t in results if t.is_collective or is_opaque(t))}
        storage = choose_storage(operations, required, {t for t in results if t in views})

        # A cut is a tensor whose readers go in a later segment. Where a view must stay a view, the
        # tensor that it views is cut instead.
        self.cuts = {viewed(cut) if cut in views else cut for cut in storage.cuts}
        for cut in (cut for cut in self.cuts if cut.is_view):
            make_dense(cut)
        self.cuts.update(filter(is_opaque, results))
        self.tensors = {
            t: None for t in results if t in required or t in self.cuts or t in storage.kept
        }
        self.optional = storage.kept - required - self.cuts  # stored only to save work later
        self.crossing = _lay_out(operations, self.tensors, fixed)
        # For each result: the materialized tensors, inputs and run-time scalars that it comes from.
        self.reads: dict[Value, frozenset[Value]] = {}
        self.note_reads(*results)

        stored = {*map(viewed, fusion.outputs), *self.cuts, *storage.kept}
        offered = {t for t in self.tensors if t not in stored and self._follows_no_kernel(t)}
        matmuls = (op for op in operations if op.is_matmul)
        self.prologues = choose_prologues(matmuls, offered, self._with_prologues, rules)
        if self.prologues.taken:
            self.tensors = {t: None for t in self.tensors if t not in self.prologues.taken}
            self.note_reads(*results)
        self.readers: dict[Value, list[Tensor]] = {}
        for tensor in self.tensors:
            for value in self.reads[tensor]:
                self.readers.setdefault(value, []).append(tensor)

    def _follows_no_kernel(self, tensor: Tensor) -> bool:
        """Whether a tensor is no collective and reads no materialized tensor.

        Only those are offered as prologues. Work that follows another kernel can join that kernel,
        which saves as much.
        """
        return not tensor.is_collective and not any(v in self.tensors for v in self.reads[tensor])

    def _with_prologues(self, matmul: Operation, operands: Sequence[Tensor]) -> Fusion:
        """The segment in which a matmul computes these operands itself."""
        result = as_tensor(matmul.output)
        return cut_out([result], self.stored_besides([result, *operands])).fusion

    def stored_besides(self, tensors: Sequence[Tensor]) -> Callable[[Tensor], bool]:
        """A test of whether a tensor is in memory, for a segment that computes `tensors` itself."""
        own = set(tensors)
        return lambda each: each.definition is None or (each in self.tensors and each not in own)

    def note_reads(self, *tensors: Tensor) -> None:
        """Works out `reads` for some tensors, which come in the graph's order."""

        def sources(value: Value) -> Iterable[Value]:
            if isinstance(value, Scalar):
                return [value] if value.constant is None else []
            is_source = value.definition is None or value in self.tensors
            return [value] if is_source else self.reads[value]

        for tensor in tensors:
            assert tensor.definition is not None
            self.reads[tensor] = frozenset[Value]().union(*map(sources, tensor.definition.inputs))


def is_opaque(value: Value) -> bool:
    """Whether a value is the result of a matmul or of an extern op."""
    return value.definition is not None and value.definition.is_opaque


def _lays_out_a_product(tensor: Tensor) -> bool:
    """Whether a tensor is a matmul's result in another layout, or a piece of it in its own memory.

    The matmul's kernel can store it so.
    """
    op = tensor.definition
    before = op.tensor_inputs[0].definition if op and op.name in ("stride_order", "slice") else None
    return before is not None and before.is_matmul and not tensor.is_view


def _in_memory(fusion: Fusion) -> list[Tensor]:
    """The outputs, and the operands of matmuls and extern ops."""
    operands = (t for op in fusion.operations() if op.is_opaque for t in stored_operands(op))
    return list(dict.fromkeys([*fusion.outputs, *operands]))


def _lay_out(
    operations: Sequence[Operation], tensors: Iterable[Tensor], fixed: Collection[Tensor]
) -> set[Tensor]:
    """Stores each large tensor along the grain of its sources, unless its layout is `fixed`.

    Returns those that are left lying across it.
    """
    large = [each for each in tensors if typical(each.size) >= _WORTH_LAYING_OUT]
    cuts = (op.output for op in operations if op.is_cut and as_tensor(op.output).order)
    fixed, crossing = {*fixed, *map(as_tensor, cuts)}, set()
    grains = Grains(operations if large else (), fixed)
    for tensor in large:
        if (grain := grains.computed(tensor)) and crosses(tensor, grain):
            if tensor in fixed or grain.step > 1:
                crossing.add(tensor)
            else:
                lay_along(tensor, grain.axis)
    return crossing


def _settle_outputs(fusion: Fusion) -> None:
    """Makes a view dense if it is needed in memory and is the only such view of an intermediate.

    A kernel then writes the view directly, and the intermediate need not be stored.
    """
    copy_old_values(fusion)
    wanted = _in_memory(fusion)
    viewers = Counter(map(viewed, wanted))
    for tensor in (tensor for tensor in wanted if tensor.is_view):
        base = viewed(tensor)
        op = base.definition
        is_fused = op is not None and not op.is_opaque and not op.is_cut
        is_expanded = tensor.distinct_bytes < typical(tensor.size) * tensor.dtype.itemsize
        if is_fused and viewers[base] == 1 and not is_expanded:
            make_dense(tensor)


def _is_view(value: Value) -> bool:
    return isinstance(value, Tensor) and value.is_view
