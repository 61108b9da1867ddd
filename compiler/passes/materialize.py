"""Finds the anchors of a concretized fusion: the tensors that may reach memory.

They are outputs, reductions, matmuls and their operands, and what `storage` adds. All other
tensors are computed again in each segment that needs them. An operand that is computed from inputs
alone may stop being an anchor, and is then a prologue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from compiler.heuristics.problem import Problem, Target
from compiler.ir.delegated import IN_MEMORY
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import copy_of, make_dense
from compiler.ir.matmuls import MATMULS
from compiler.ir.operations import viewed
from compiler.ir.replay import extract
from compiler.passes.prologues import choose_prologues
from compiler.passes.storage import choose_storage


class Materialization:
    """With what each reads, and the order in which to place them."""

    def __init__(self, fusion: Fusion, target: Target, all_prologues: bool) -> None:
        self.fusion, self.target, self.updates = fusion, target, fusion.updates()
        operations = fusion.operations()
        results = [op.output for op in operations if isinstance(op.output, Tensor)]
        wanted = _in_memory(fusion)
        views = {op.output for op in operations_for(wanted, lambda v: not _is_view(v))}
        required = {*map(viewed, wanted), *(t for t in results if t.is_reduction or is_matmul(t))}
        storage = choose_storage(operations, required, {t for t in results if t in views})
        # A view that must stay one is cut at the tensor that it views.
        self.cuts = {viewed(cut) if cut in views else cut for cut in storage.cuts}
        for cut in (cut for cut in self.cuts if cut.is_view):
            make_dense(cut)
        self.cuts.update(filter(is_matmul, results))
        self.anchors = {
            t: None for t in results if t in required or t in self.cuts or t in storage.kept
        }
        self.optional = storage.kept - required - self.cuts
        self.reads: dict[Value, frozenset[Value]] = {}
        self.note_reads(*results)
        stored = {*map(viewed, fusion.outputs), *self.cuts, *storage.kept}
        offered = {t for t in self.anchors if t not in stored and self._follows_no_kernel(t)}
        matmuls = (op for op in operations if op.name in MATMULS)
        self.prologues = choose_prologues(matmuls, offered, self._with_prologues, all_prologues)
        if self.prologues.taken:
            self.anchors = {t: None for t in self.anchors if t not in self.prologues.taken}
            self.note_reads(*results)
        self.readers: dict[Value, list[Tensor]] = {}
        for anchor in self.anchors:
            for value in self.reads[anchor]:
                self.readers.setdefault(value, []).append(anchor)

    def _follows_no_kernel(self, tensor: Tensor) -> bool:
        """Work that follows another kernel's can join that one, which saves as much."""
        return not tensor.is_reduction and not any(v in self.anchors for v in self.reads[tensor])

    def _with_prologues(self, matmul: Operation, operands: Sequence[Tensor]) -> Problem:
        result = as_tensor(matmul.output)
        inputs = inputs_of([result], self.stored_besides([result, *operands]))
        return Problem(extract(inputs, [result]), self.target)

    def stored_besides(self, anchors: Sequence[Tensor]) -> Callable[[Tensor], bool]:
        own = set(anchors)
        return lambda each: each.definition is None or (each in self.anchors and each not in own)

    def note_reads(self, *tensors: Tensor) -> None:
        """The anchors, inputs and run-time scalars that each is computed from."""

        def sources(value: Value) -> Iterable[Value]:
            if isinstance(value, Scalar):
                return [value] if value.constant is None else []
            return (
                [value] if value.definition is None or value in self.anchors else self.reads[value]
            )

        for tensor in tensors:
            assert tensor.definition is not None
            self.reads[tensor] = frozenset[Value]().union(*map(sources, tensor.definition.inputs))

    def in_turn(self, anchors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """What some matmul waits for, and the rest, each stage by stage.

        Matmuls come after all the other work of their stage, which may then share a kernel. The
        last of them has the most readers, so that one epilogue can do all of that work.
        """
        stages, urgent = dict[Value, int](), set[Value]()
        for anchor in anchors:
            after = (stages.get(each, 0) + (each in self.cuts) for each in self.reads[anchor])
            stages[anchor] = max(after, default=0)
        for anchor in reversed(anchors):
            if is_matmul(anchor) or anchor in urgent:
                urgent.update([anchor, *self.reads[anchor]])

        def turn(anchor: Tensor) -> tuple[int, int]:
            return stages[anchor], len(self.readers.get(anchor, ())) if is_matmul(anchor) else -1

        ordered = sorted(anchors, key=turn)
        return [a for a in ordered if a in urgent], [a for a in ordered if a not in urgent]


def _in_memory(fusion: Fusion) -> list[Tensor]:
    """The outputs, and the operands of matmuls."""
    matmuls = (op for op in fusion.operations() if op.name in IN_MEMORY)
    return list(dict.fromkeys([*fusion.outputs, *(t for op in matmuls for t in op.tensor_inputs)]))


def settle_outputs(fusion: Fusion) -> None:
    """Let a kernel write an output directly, if it is the only view of an intermediate."""
    copy_old_values(fusion)
    wanted = _in_memory(fusion)
    viewers = Counter(map(viewed, wanted))
    for tensor in (tensor for tensor in wanted if tensor.is_view):
        base = viewed(tensor)
        is_fused = base.definition is not None and base.definition.name not in (
            *IN_MEMORY,
            "segment_set",
        )
        is_expanded = tensor.distinct_bytes < tensor.size * tensor.dtype.itemsize
        if is_fused and viewers[base] == 1 and not is_expanded:
            make_dense(tensor)


def copy_old_values(fusion: Fusion) -> None:
    """An output that would share memory with an updated input keeps the values from before."""
    targets = set(fusion.updates().values())
    copies = {output: copy_of(output) for output in fusion.outputs if viewed(output) in targets}
    fusion.outputs = [copies.get(output, output) for output in fusion.outputs]


def is_matmul(value: Value) -> bool:
    """A scan, a sort or a scatter is placed like a matmul that takes no epilogue."""
    return value.definition is not None and value.definition.name in IN_MEMORY


def _is_view(value: Value) -> bool:
    return isinstance(value, Tensor) and value.is_view


def inputs_of(outputs: Sequence[Tensor], is_available: Callable[[Tensor], bool]) -> list[Value]:
    def is_input(value: Value) -> bool:
        return value.constant is None if isinstance(value, Scalar) else is_available(value)

    read = (value for op in operations_for(outputs, is_input) for value in op.inputs)
    return list(dict.fromkeys(value for value in read if is_input(value)))
