"""Decides which intermediates are better written to memory than computed again where they are used.

Costs are in bytes of memory traffic, or the time that such traffic would take on a large GPU.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from compiler.ir.graph import Operation, Scalar, Tensor, Value, as_tensor
from compiler.ir.sizes import typical
from compiler.passes.split_outputs import FEW_PARTS, WORTH_SPLITTING

MOST_SOURCES = 96  # the most tensors and run-time scalars that one result may be computed from
_MOST_INDICES = 32  # the most different indices at which a kernel may compute one tensor
_DEEPEST = 32  # a limit on the predicates and divisions that pile up in one index
_FARTHEST = 32  # ops before a tensor, whose other uses are looked at
_MOST_LIGHT_TAPS, _MOST_LIGHT_TERMS = 16, 2**22

_LAUNCH_BYTES = 8e6
_BYTES_AN_INSTRUCTION = 0.1
# The results along each axis for which a thread computes a window's taps only once, by its axes.
_TILES = (4, 4, 3, 1.5)
_LOAD = 2  # in instructions
_SECTOR_BYTES = 32  # which a gather fetches for each element
_STATISTIC = 4  # a tensor is a statistic if it comes from reductions, and has so many times fewer
_HIDDEN_INSTRUCTIONS = 16  # this many per element are hidden by the wait for memory


@dataclass
class Storage:
    """The intermediates that are to be stored, beyond those that must be in any case."""

    cuts: set[Tensor] = field(default_factory=set)  # their readers must be in a later kernel
    kept: set[Tensor] = field(default_factory=set)  # stored for any later kernel that wants them


@dataclass(frozen=True)
class _Origin:
    """What it takes to compute a tensor from those in memory."""

    sources: frozenset[Value]
    instructions: float = 0  # for one element
    level: int = 0  # how many reductions, matmuls and cuts lie before it
    window: Operation | None = None  # one of the windows that are computed on the way
    gathers: int = 0  # the most that one element's operands come through, one after another


@dataclass(frozen=True)
class _Use:
    """One index at which some loop nest would compute a tensor."""

    path: int  # identifies the chain of data movement from the nest to the tensor
    level: int
    shape: tuple[int, ...]  # of the nest
    depth: int = 0
    is_reordered: bool = False  # if not, a further reshape's divisions cancel
    is_pointwise: bool = True  # whether the nest is that of no collective
    is_tap: bool = False  # whether the tensor goes into a window
    tile: float = _TILES[0]  # that of the window
    repeats: float = 1  # how often the tensor is computed, for each element of the nest


_Test: TypeAlias = Callable[[Tensor, _Origin, Sequence[_Use]], bool]


def choose_storage(
    operations: Sequence[Operation], required: Collection[Tensor], views: Collection[Tensor]
) -> Storage:
    """Chooses the intermediates to store, going from the outputs back to the inputs.

    The `required` tensors are in memory in any case, and `views` must stay views of them.
    """
    storage = Storage()
    origins = _origins(operations, required, storage)
    uses: dict[Value, dict[_Use, None]] = {}
    paths: dict[object, int] = {}

    def pays(is_worth: _Test, tensor: Tensor, own: Sequence[_Use]) -> bool:
        if tensor.is_view or _only_grows(tensor) or not is_worth(tensor, origins[tensor], own):
            return False
        is_table = any(math.prod(use.shape) > _STATISTIC * typical(tensor.size) for use in own)
        return is_table or is_worth(tensor, _spared(tensor, own, origins, uses), own)

    for operation, tensor in reversed(list(_results(operations))):
        origin, own = origins[tensor], list(uses.pop(tensor, {}))
        is_barrier = tensor.is_collective or operation.is_opaque or tensor in storage.cuts
        if own and not is_barrier and tensor not in views:
            is_tangled = len(own) > _MOST_INDICES or max(use.depth for use in own) > _DEEPEST
            is_apart = origin.window is not None and _needs_a_kernel(
                tensor, origin.window, own, required
            )
            # A window's nest shares no loads with another, so it may as well read what that stores.
            is_there = tensor in required and tensor.distinct_bytes > _LAUNCH_BYTES
            is_apart |= is_there and any(use.is_tap for use in own)
            is_apart |= _joins_many(tensor) and any(u.is_tap or not u.is_pointwise for u in own)
            if is_tangled or is_apart or pays(_is_worth_a_kernel, tensor, own):
                storage.cuts.add(tensor)
            elif pays(_is_worth_keeping, tensor, own):
                storage.kept.add(tensor)
        if is_barrier or tensor in storage.cuts:
            own = []
        if tensor in required or tensor in storage.cuts or tensor in storage.kept:
            walked = operation.tensor_inputs[0] if operation.is_collective else tensor
            shape = tuple(map(typical, walked.shape))
            first = _Use(0, origin.level, shape, is_pointwise=not operation.is_collective)
            own = [first, *(replace(u, level=origin.level) for u in own)]
        for place, operand in enumerate(() if operation.is_opaque else operation.inputs):
            moved = (_through(operation, place, use, paths) for use in own)
            uses.setdefault(operand, {}).update(dict.fromkeys(moved))
    return storage


def _joins_many(tensor: Tensor) -> bool:
    """Whether a tensor is a large concatenation of many parts, or the rounding of one.

    An elementwise kernel copies each part by itself. Any other would load all of them for each
    element, under masks, and run out of registers.
    """
    op = tensor.definition
    if op and op.name == "cast" and tensor.dtype.itemsize < op.inputs[0].dtype.itemsize:
        op = op.inputs[0].definition
    has_many = op is not None and op.name == "cat" and len(op.inputs) > FEW_PARTS
    return has_many and typical(tensor.size) >= WORTH_SPLITTING


def _only_grows(tensor: Tensor) -> bool:
    """Whether a tensor only widens, pads or repeats an operand, which is less to store."""
    op = tensor.definition
    if not op or not (op.name == "cast" or op.is_movement) or len(op.tensor_inputs) != 1:
        return False
    return op.tensor_inputs[0].distinct_bytes < typical(tensor.size) * tensor.dtype.itemsize


def _results(operations: Sequence[Operation]) -> Iterator[tuple[Operation, Tensor]]:
    return ((op, each) for op in operations for each in op.outputs if isinstance(each, Tensor))


def _origins(
    operations: Sequence[Operation], required: Collection[Tensor], storage: Storage
) -> dict[Value, _Origin]:
    """Each tensor's origin. This also adds the cuts that `MOST_SOURCES` and `segment_set` force."""
    origins: dict[Value, _Origin] = {}

    def as_operand(value: Value) -> _Origin:
        if isinstance(value, Scalar):
            return _Origin(frozenset([value] if value.constant is None else []))
        if value.definition is None:
            return _Origin(frozenset([value]))
        origin = origins[value]
        if value.is_collective or value.definition.is_opaque or value in storage.cuts:
            return _Origin(frozenset([value]), level=origin.level + 1)
        return replace(origin, sources=frozenset([value])) if value in required else origin

    for operation, tensor in _results(operations):
        while True:
            operands = [as_operand(value) for value in dict.fromkeys(operation.inputs)]
            sources = frozenset[Value]().union(*(operand.sources for operand in operands))
            if len(sources) <= MOST_SOURCES:
                break
            storage.cuts.add(max(operation.tensor_inputs, key=lambda t: len(as_operand(t).sources)))
        if operation.is_cut:
            storage.cuts.add(tensor)
        # The longest chain, since a sum over the operands would count shared work many times.
        before = max((operand.instructions for operand in operands), default=0)
        level = max((operand.level for operand in operands), default=0)
        windows = (operand.window for operand in operands if operand.window)
        window = operation if operation.is_window else next(windows, None)
        gathers = max((operand.gathers for operand in operands), default=0) + operation.is_gather
        origins[tensor] = _Origin(
            sources, before + operation.kind.instructions, level, window, gathers
        )
    return origins


def _through(operation: Operation, place: int, use: _Use, paths: dict[object, int]) -> _Use:
    """The use of an op's operand that follows from one use of its result."""
    name = operation.name
    if operation.is_window and place == 0:
        axes = sum(operation.tensor_inputs[0].shape[dim] != 1 for dim in operation.dims)
        return replace(use, is_tap=True, tile=_TILES[min(axes, 3)])
    if not operation.is_movement or name in ("contiguous", "stride_order"):
        return use
    key = (use.path, name, place, operation.dims, operation.amounts)
    depth = {"pad": 1, "cat": 1, "reshape": 4 * use.is_reordered}.get(name, 4 * operation.is_gather)
    is_reordered = name != "reshape" and (use.is_reordered or name not in ("broadcast", "squeeze"))
    path = paths.setdefault(key, len(paths) + 1)
    repeats = use.repeats * _taps_a_result(operation, use.tile)
    return replace(
        use, path=path, depth=use.depth + depth, is_reordered=is_reordered, repeats=repeats
    )


def _taps_a_result(movement: Operation, side: float) -> float:
    """The distinct elements that a tile reads of a movement's operand, for each of its results."""
    if movement.name in ("stretch", "dilate"):
        return 1 / min(typical(movement.numbers[0]), side)
    if movement.name != "unfold":
        return 1
    count, taps, step, spacing, _ = map(typical, movement.numbers)
    tile = max(min(count, side), 1)
    return min(((tile - 1) * step + (taps - 1) * abs(spacing) + 1) / tile, taps)


def is_light(window: Operation, computed: int = 0) -> bool:
    """Whether a window is too little work for a kernel of its own, if so many are `computed`."""
    terms, count = window.tensor_inputs[0], max(typical(as_tensor(window.output).size), computed)
    taps = math.prod(terms.shape[dim] for dim in window.dims)
    return taps <= _MOST_LIGHT_TAPS and count * taps <= _MOST_LIGHT_TERMS


def _needs_a_kernel(
    tensor: Tensor, window: Operation, uses: Sequence[_Use], required: Collection[Tensor]
) -> bool:
    """Whether to cut at a window's result, or at a tensor after it that is stored in any case.

    One window never goes into another. A heavy one is computed only once, and only in an
    elementwise nest, whose tiles share their loads.
    """
    result = as_tensor(window.output)
    if tensor is not result and not (tensor in required and tensor.size == result.size):
        return False
    if any(use.is_tap for use in uses):
        return True
    places = {(use.path, use.level) for use in uses}
    most = max(math.prod(use.shape) for use in uses)
    is_repeated = len(places) > 1 or most > 2 * typical(tensor.size)
    is_elsewhere = not all(use.is_pointwise for use in uses)
    return (is_repeated or is_elsewhere) and not is_light(window, most)


def _spared(
    tensor: Tensor,
    own: Sequence[_Use],
    origins: Mapping[Value, _Origin],
    uses: Mapping[Value, Collection[_Use]],
) -> _Origin:
    """The part of a tensor's origin that its later readers would not need if it were stored.

    The mask of `where(x > 0, x, y)` spares only a comparison, since they need x in any case. `uses`
    has those of its operands that do not go through it.
    """
    origin, first = origins[tensor], min(use.level for use in own)
    later = [use for use in own if use.level > first] or own
    sources, shared, pending = set(origin.sources), 0.0, [tensor]
    for each in itertools.islice(pending, _FARTHEST):
        op = each.definition
        for operand in op.tensor_inputs if op and op.is_elementwise else ():
            is_source = operand in origin.sources
            if all(use in uses.get(operand, ()) for use in later):
                sources -= {operand} if is_source else origins[operand].sources
                shared = shared if is_source else max(shared, origins[operand].instructions)
            elif not is_source and operand not in pending:
                pending.append(operand)
    return replace(origin, sources=frozenset(sources), instructions=origin.instructions - shared)


def _is_worth_a_kernel(tensor: Tensor, origin: _Origin, uses: Sequence[_Use]) -> bool:
    """Whether recomputing a tensor at each use costs more than a kernel that stores it.

    An example is long arithmetic on a table that is then broadcast, or read at several offsets.
    """
    if _is_statistic(tensor, origin, uses):
        return False
    size, work = typical(tensor.size), origin.instructions + _LOAD * (len(origin.sources) - 1)
    wasted = dict[int, float]()
    for use in uses:
        count = math.prod(use.shape)
        own = count * use.repeats if use.is_pointwise else max(count, size)
        wasted[use.level] = wasted.get(use.level, 0) + own * work - count * _HIDDEN_INSTRUCTIONS
    once = size * max(work - _HIDDEN_INSTRUCTIONS, 0)
    extra = sum(max(each - once, 0) for each in wasted.values()) * _BYTES_AN_INSTRUCTION
    indices = Counter(level for level, _ in {(use.level, use.path) for use in uses})
    extra += sum(count - 1 for count in indices.values()) * size * origin.gathers * _SECTOR_BYTES
    return extra > _LAUNCH_BYTES + 2 * size * tensor.dtype.itemsize


def _is_statistic(tensor: Tensor, origin: _Origin, uses: Sequence[_Use]) -> bool:
    """Whether a tensor is computed from reductions, and is then spread over many elements.

    It needs no kernel of its own, since `lift_statistics` gives it to that of the reductions.
    """
    size = _STATISTIC * typical(tensor.size)
    sums = (each for each in origin.sources if isinstance(each, Tensor) and each.is_reduction)
    is_reduced = any(typical(each.term_count) >= typical(tensor.size) * 2 for each in sums)
    return is_reduced and any(math.prod(use.shape) >= size for use in uses)


def _is_worth_keeping(tensor: Tensor, origin: _Origin, uses: Sequence[_Use]) -> bool:
    """Whether storing a tensor for later kernels costs less than recomputing it in each.

    An example is a sum of many inputs that is needed both before and after a matmul.
    """
    first, *later = sorted({use.level for use in uses})
    read = sum(source.distinct_bytes for source in origin.sources if isinstance(source, Tensor))
    extra = max(origin.instructions - _HIDDEN_INSTRUCTIONS, 0) * _BYTES_AN_INSTRUCTION
    shape = tuple(map(typical, tensor.shape))
    own = math.prod(shape) * tensor.dtype.itemsize
    saved = len(later) * (read + extra * math.prod(shape) - own) - own
    shares_a_kernel = any(use.level == first and use.shape == shape for use in uses)
    return saved > (0 if shares_a_kernel else _LAUNCH_BYTES)
