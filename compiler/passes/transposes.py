"""Gives each transpose between large tensors to an elementwise kernel, which tiles it.

Each materialized tensor is one loop nest. That of a reduction or a scan walks along the grain of
its largest sources, and that of a window along the grain of its result. Neither can transpose, so
either what lies across is copied first, or the result is stored as it comes and copied afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable

from compiler.ir.building import moved, reshaped
from compiler.ir.domain import LoopDomain
from compiler.ir.dtypes import DataType
from compiler.ir.grain import (
    Crossing,
    Grain,
    Grains,
    crosses,
    in_result,
    is_weight,
    lay_along,
    stored_grain,
)
from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.catalog import OPS
from compiler.ir.sizes import is_symbolic, typical
from compiler.passes.materialize import Materialization

# The elements for which a kernel fetches a sector each, in the time of one more launch. A weight's
# sectors are in the cache, and shared by a thread's tile, so that takes more of them.
WORTH_A_LAUNCH, _WITH_A_WEIGHT = 2**18, 2**22
_Windows = tuple[Operation, ...]


def tile_transposes(graph: Materialization) -> bool:
    """Inserts the copies into a graph's fusion. If it says that it did, `graph` is out of date."""
    operations = graph.fusion.operations()
    if not any(map(_is_heavy, operations)):
        return False
    stored = {*graph.tensors, *graph.views}
    transposer, windows = _Transposer(Grains(operations, stored)), _windows(operations, stored)
    nests = [each for each in reversed(graph.tensors) if each not in graph.fusion.updates()]
    for op in (each.definition for each in nests if each.is_collective):
        if op and _is_heavy(op):
            transposer.mend_collective(as_tensor(op.output), op.tensor_inputs[0])
    for tensor in (each for each in nests if windows[each] and not each.is_collective):
        transposer.mend_windows(tensor, windows[tensor])
    return transposer.apply()


def _is_heavy(op: Operation) -> bool:
    """Whether an op is large, and needs a kernel that cannot transpose."""
    walks = (op.is_reduction and not op.is_ragged) or op.is_scan or op.is_window
    return walks and typical(op.tensor_inputs[0].size) >= WORTH_A_LAUNCH


def _windows(operations: Iterable[Operation], stored: set[Value]) -> dict[Value, _Windows]:
    """The heavy windows that are computed on the way to each tensor."""
    found: dict[Value, _Windows] = {}
    for op in operations:
        before = (each for v in op.inputs if v not in stored for each in found.get(v, ()))
        own = (*dict.fromkeys(before), *([op] if op.is_window and _is_heavy(op) else ()))
        found |= dict.fromkeys(op.outputs, own)
    return found


class _Transposer:
    """Collects the copies that each nest needs, and then makes them all."""

    def __init__(self, grains: Grains) -> None:
        self._grains, self._walked = grains, dict[Tensor, Grain]()
        self._before: list[tuple[Crossing, DataType]] = []
        self._after: dict[Tensor, Grain] = {}

    def mend_collective(self, result: Tensor, terms: Tensor) -> None:
        if not self._grains.is_source(terms) and (grain := self._grains.read(terms)):
            self._copy_sources(terms, grain, typical(terms.size))
        own = self._grains.computed(result)
        if own and typical(result.size) >= WORTH_A_LAUNCH and crosses(result, own):
            self._after[result] = own

    def mend_windows(self, tensor: Tensor, windows: _Windows) -> None:
        """Copies a nest's sources, or else its windows' results if those have no more bytes.

        Terms that two nests share, as a maximum and its tap do, stay as the first has them.
        """
        if (wanted := stored_grain(tensor)) is None:
            return
        own = {as_tensor(op.output): grain for op in windows if (grain := self._grain_of(op))}
        after = sum(each.distinct_bytes + self._crossed_bytes(each, own[each], {}) for each in own)
        terms, trial = [op.tensor_inputs[0] for op in windows], dict[Tensor, Grain]()
        before = self._crossed_bytes(tensor, wanted, trial)
        is_settled = any(self._walked[t] != trial.get(t) for t in terms if t in self._walked)
        if is_settled or 0 < after <= before:
            self._after |= own
        else:
            own = {tensor: wanted}
        for each, grain in own.items():
            self._copy_sources(each, grain, max(typical(each.size) for each in terms))

    def _grain_of(self, window: Operation) -> Grain | None:
        if walked := self._walked.get(window.tensor_inputs[0]):
            return in_result(window, 0, walked)
        return self._grains.computed(as_tensor(window.output))

    def _crossed_bytes(self, tensor: Tensor, grain: Grain, walked: dict[Tensor, Grain]) -> int:
        sources = {each.source for each in self._grains.crossings(tensor, grain, walked)}
        return sum(each.distinct_bytes for each in sources)

    def _copy_sources(self, tensor: Tensor, grain: Grain, reads: int) -> None:
        for each in self._grains.crossings(tensor, grain, self._walked, reads):
            if not is_weight(each.source, reads):
                self._before.append((each, each.source.dtype))
            elif reads >= _WITH_A_WEIGHT:
                # A weight's copy is widened too, or each of its many uses would do that.
                is_widened = each.reader.name == "cast"
                dtype = each.reader.output.dtype if is_widened else each.source.dtype
                self._before.append((each, dtype))

    def apply(self) -> bool:
        """Changes the graph, and says whether anything had to change."""
        copies: dict[tuple[Tensor, Grain, DataType], Tensor] = {}
        for (op, place, source, grain), dtype in self._before:
            if (key := (source, grain, dtype)) not in copies:
                copies[key] = _laid_along(allocated(cast_tensor(source, dtype)), grain)
            op.inputs = (*op.inputs[:place], copies[key], *op.inputs[place + 1 :])
        for result, grain in self._after.items():
            _copy_into(result, grain)
        return bool(self._before or self._after)


def _copy_into(result: Tensor, grain: Grain) -> None:
    """Redefines an op's result as a copy of the same, which is stored along a grain."""
    op = result.definition
    assert op is not None
    same = allocated(apply_to_tensors(op.name, op.inputs, result.dtype, op.dims, op.amounts))
    result.logical, result.loop = result.axes, LoopDomain.over(result.axes)
    result.definition = Operation(OPS["set"], (_laid_along(same, grain),), (result,))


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
