"""Records a stretch once, and runs that recording on the arrays of later calls.

An array is either bound or staged. A bound one is used where it lies, so the recording serves only
calls that have it at the same address. A staged one may lie anywhere: the graph uses a buffer of
its own, which is filled before it runs or copied out afterwards. A library call allocates its own
results, so those that outlive the stretch are always staged.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

from compiler.ir.array_spec import ArraySpec
from compiler.launch.program import Extern, Launch, Step, results_of
from compiler.launch.stretches import Stretch
from compiler.runtime.arrays import Array, Library, library_of
from compiler.runtime.counters import TOTALS
from compiler.runtime.replay.recorder import Recorder, RefusalError, Tape
from compiler.runtime.runner import Run

_Ranges = dict[int, tuple[int, int]]  # where some arrays' bytes start and end, by their places
_local = threading.local()  # `tape` is the one that this thread is recording


@dataclass(eq=False)
class Lane:
    """What the recordings of one stream share. It lives as long as any of them does."""

    recorder: Recorder
    # Held from a replay's first copy to its last, since any other graph would write over the pool.
    lock: threading.Lock = field(default_factory=threading.Lock)


def taped(step: Launch | Extern, function: Run) -> Run:
    """The `wrap` for linking the function that `Recording` calls."""
    if isinstance(step, Extern) and step.is_view:
        return function
    return lambda *args, **kwargs: _local.tape.add(step, lambda: function(*args, **kwargs))


class Recording:
    """A stretch as one graph, for some sizes, numbers and addresses of its bound arrays.

    `record` is the stretch's function, linked with `taped`, and it takes the arrays.
    """

    def __init__(
        self,
        stretch: Stretch,
        record: Run,
        arrays: Sequence[Array],
        staged: Set[int],
        library: Library,
        lane: Lane,
        tape: Tape,
    ) -> None:
        self.lane, self.last_used = lane, 0
        self._library, self._address = library, library.address_reader()
        if any(type(library).holding(each) != library for each in arrays):
            raise RefusalError("one of its arrays is on another device")
        used = [self._buffer(each) if n in staged else each for n, each in enumerate(arrays)]
        _local.tape = tape
        try:
            results = record(*used)
        finally:
            del _local.tape
        self.launches = len(stretch.program.kernels) + len(stretch.program.library_calls)
        TOTALS.launches -= self.launches  # which `record` counted, though none of them ran

        self._allocators: list[Callable[[], Array]] = []
        ranges = {n: self._bytes(used[n]) for n in (range(len(used)) if results else staged)}
        self._getters = [
            self._getter(result, used, ranges, _maker(stretch, place))
            for place, result in enumerate(results)
        ]
        inward = staged - stretch.blank
        outward = {*staged & (stretch.written | stretch.blank), *range(len(arrays), len(used))}
        self._copy_in = self._copying({n: ranges[n] for n in inward}, used, is_inward=True)
        self._copy_out = self._copying({n: ranges[n] for n in outward}, used, is_inward=False)
        self._launch = tape.finish()

    def run(self, arrays: Sequence[Array], addresses: Sequence[int]) -> list[Array]:
        """Replays the stretch on these arrays, which lie at `addresses`. Returns its results."""
        if self._allocators:
            new = [allocate() for allocate in self._allocators]
            arrays, addresses = (*arrays, *new), (*addresses, *map(self._address, new))
        with self.lane.lock:
            if self._copy_in:
                self._copy_in(addresses)
            self._launch()
            if self._copy_out:
                self._copy_out(addresses)
        TOTALS.launches += self.launches
        return [get(arrays) for get in self._getters]

    def _buffer(self, array: Array) -> Array:
        """An uninitialized array with the same layout and alignment."""
        spec = self._library.describe(array)
        first, length = spec.room
        memory = self._library.allocator(ArraySpec(spec.dtype, (length,), (1,)))()
        return self._library.viewer()(memory, spec.shape, spec.strides, first)

    def _getter(
        self, result: Array, used: list[Array], ranges: _Ranges, maker: Step
    ) -> Callable[[Sequence[Array]], Array]:
        """A function from a call's arrays to one result. One with new memory is added to `used`.

        A call that works in place returns one of the arrays that are in `used` already.
        """
        if result is None or isinstance(result, int):
            return lambda arrays: result
        library = self._library
        if library_of(type(result)) is not type(library) or library.holding(result) != library:
            raise RefusalError("its result is not an array on this GPU", maker)
        spec, (start, end) = library.describe(result), self._bytes(result)
        for place, (low, high) in ranges.items():
            if max(start, low) < min(end, high):
                if (start, spec) != (low, library.describe(used[place])):
                    raise RefusalError("its result shares memory with another array", maker)
                return operator.itemgetter(place)
        if result.storage_offset():
            raise RefusalError("its result is a view", maker)
        self._allocators.append(library.allocator(spec))
        ranges[len(used)] = start, end
        used.append(result)
        return operator.itemgetter(len(used) - 1)

    def _bytes(self, array: Array) -> tuple[int, int]:
        address, (low, high) = self._address(array), self._library.byte_range(array)
        return address + low, address + high

    def _copying(
        self, ranges: _Ranges, used: Sequence[Array], is_inward: bool
    ) -> Callable[[Sequence[int]], None] | None:
        """A function of a call's addresses, which copies some arrays to or from their buffers."""
        if not (ranges := {place: each for place, each in ranges.items() if each[0] < each[1]}):
            return None
        copy = self.lane.recorder.copier([end - start for start, end in ranges.values()])
        buffers = [start for start, _ in ranges.values()]
        # With negative strides, an array's memory starts before its first element.
        skips = [(n, start - self._address(used[n])) for n, (start, _) in ranges.items()]
        if is_inward:
            return lambda addresses: copy([addresses[n] + skip for n, skip in skips], buffers)
        return lambda addresses: copy(buffers, [addresses[n] + skip for n, skip in skips])


def _maker(stretch: Stretch, place: int) -> Step:
    """The library call that gives one of a stretch's results, or that its check follows."""
    slot, call = stretch.program.outputs[place], None
    for step in stretch.program.externs:
        call = call if step.is_check or step.is_view else step
        if slot in results_of(step):
            break
    assert call is not None
    return call
