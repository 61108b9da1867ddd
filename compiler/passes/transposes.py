"""Gives each transpose between large tensors to an elementwise kernel, which tiles it.

A reduction, a scan or a window walks along the grain of its largest sources. So any source that
lies across that is first copied. An output that lies across it is copied from a result that does
not, unless the sources are the smaller side.
"""

from __future__ import annotations

from collections.abc import Iterator

from compiler.ir.building import moved, reshaped
from compiler.ir.dtypes import DataType
from compiler.ir.grain import Grain, Grains, crosses, in_operand, lay_along, stored_grain
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor
from compiler.ir.replay import same_layout
from compiler.ir.sizes import is_symbolic, typical
from compiler.passes.materialize import in_memory

# The elements for which a kernel fetches a sector each, in the time of one more launch. A weight's
# sectors are in the cache, and shared by a thread's tile, so that takes more of them.
WORTH_A_LAUNCH, _WITH_A_WEIGHT = 2**18, 2**22
_WEIGHT = 64  # a source is a weight if its reader has so many times its elements


def tile_transposes(fusion: Fusion) -> Fusion:
    """Inserts the copies into a canonical fusion, and returns that."""
    if any(map(_is_heavy, fusion.operations())):
        _Transposer(fusion).run()
    return fusion


def _is_heavy(op: Operation) -> bool:
    """Whether an op is large, and needs a kernel that cannot transpose."""
    walks = (op.is_reduction and not op.is_ragged) or op.is_scan or op.is_window
    return walks and typical(op.tensor_inputs[0].size) >= WORTH_A_LAUNCH


def _grains_of(fusion: Fusion) -> Grains:
    operations = fusion.operations()
    stored = {*in_memory(fusion), *(op.output for op in operations if op.is_cut)}
    views = operations_for(stored, lambda v: not (isinstance(v, Tensor) and v.is_view))
    return Grains(operations, {*stored, *(v for op in views for v in (*op.inputs, op.output))})


class _Transposer:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion, self._operations = fusion, fusion.operations()
        self._grains = _grains_of(fusion)
        self._copies: dict[tuple[Tensor, Grain, DataType], Tensor] = {}
        self._walked: set[Tensor] = set()

    def run(self) -> None:
        fusion, followed = self._fusion, self._followed()
        outputs = [each for each in dict.fromkeys(fusion.outputs) if each in followed]
        outputs = [each for each in outputs if not each.is_view and each not in fusion.updates()]
        outputs = [each for each in outputs if not self._turns_its_sources(each)]
        for op in filter(_is_heavy, reversed(self._operations)):
            terms = op.tensor_inputs[0]
            if not self._grains.is_source(terms) and (grain := self._grains.read(terms)):
                self._turn_sources(terms, grain, typical(terms.size))
        grains = _grains_of(fusion) if self._copies else self._grains
        for output in outputs:
            if (grain := grains.computed(output)) and crosses(output, grain):
                copy = moved("set", _laid_along(output, grain))
                copy.order, copy.allocation = output.order, same_layout(output, copy)
                fusion.outputs = [copy if each is output else each for each in fusion.outputs]

    def _followed(self) -> set[Value]:
        """The large results of heavy ops, and the tensors that a window's kernel would go on to.

        It stops at one that is reduced and is no output, since the window's result is then stored.
        """
        found, reduced, outputs = set[Value](), set[Value](), set(self._fusion.outputs)
        for op in (each for each in reversed(self._operations) if not each.is_opaque):
            passes_on = op.outputs[0] in reduced and op.outputs[0] not in outputs
            if op.is_collective or (passes_on and not op.is_window):
                reduced.update(op.inputs)
        for op in (each for each in self._operations if not each.is_opaque):
            size = typical(op.outputs[0].size) if isinstance(op.outputs[0], Tensor) else 0
            before = (
                v
                for v in op.tensor_inputs
                if v in found and not v.is_collective and v not in reduced
            )
            follows = any(typical(each.size) * 2 > size for each in before) and not op.is_cut
            if size >= WORTH_A_LAUNCH and (_is_heavy(op) or follows):
                found.add(op.outputs[0])
        return found

    def _turns_its_sources(self, output: Tensor) -> bool:
        """Copies the sources that cross an output, if they are the smaller side. Says if it did."""
        wanted = stored_grain(output)
        if not (wanted and crosses(output, self._grains.computed(output))):
            return False
        crossed = {source for _, _, source, _ in self._crossed(output, wanted, set())}
        is_one_nest = not any(each.is_collective for each in (output, *crossed))
        if not is_one_nest or sum(t.distinct_bytes for t in crossed) >= output.distinct_bytes:
            return False
        self._turn_sources(output, wanted, _WITH_A_WEIGHT)
        return True

    def _turn_sources(self, tensor: Tensor, grain: Grain, reads: int) -> None:
        """Makes the ops that compute a tensor read copies of the sources that cross a grain."""
        for op, place, source, own in list(self._crossed(tensor, grain, self._walked)):
            if reads >= _WITH_A_WEIGHT or not _is_weight(source, reads):
                # A weight's copy is widened too, or each of its many uses would do that.
                is_widened = op.name == "cast" and _is_weight(source, reads)
                key = source, own, op.output.dtype if is_widened else source.dtype
                if key not in self._copies:
                    self._copies[key] = _laid_along(allocated(cast_tensor(source, key[2])), own)
                op.inputs = (*op.inputs[:place], self._copies[key], *op.inputs[place + 1 :])

    def _crossed(
        self, tensor: Tensor, grain: Grain, walked: set[Tensor]
    ) -> Iterator[tuple[Operation, int, Tensor, Grain]]:
        """Each read of a source that crosses a grain: its op and place, and the source's grain."""
        pending, reads = [(tensor, grain)], typical(tensor.size)
        while pending:
            tensor, grain = pending.pop()
            if tensor in walked or (op := tensor.definition) is None:
                continue
            walked.add(tensor)
            for place, operand in enumerate(op.inputs):
                if not isinstance(operand, Tensor) or not (own := in_operand(op, place, grain)):
                    continue
                if operand.is_collective and not self._grains.is_source(operand):
                    continue  # it is stored along the grain of its terms
                if not self._grains.is_source(operand):
                    pending.append((operand, own))
                elif crosses(operand, own) or (
                    _is_weight(operand, reads) and crosses(operand, own, 1)
                ):
                    yield op, place, operand, own


def _is_weight(source: Tensor, reads: int) -> bool:
    return _WEIGHT * typical(source.size) <= reads


def _laid_along(tensor: Tensor, grain: Grain) -> Tensor:
    """The same values, from a copy that an earlier kernel stores along a grain."""
    (axis, step), shape = grain, tensor.shape
    if step == 1:
        lay_along(copy := allocated(moved("segment_set", tensor)), axis)
        return copy
    if is_symbolic(shape[axis]) or shape[axis] % step:
        return tensor
    parts = reshaped(tensor, [*shape[:axis], shape[axis] // step, step, *shape[axis + 1 :]])
    return allocated(reshaped(_laid_along(allocated(parts), Grain(axis)), shape))
