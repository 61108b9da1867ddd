"""Runs one stretch: by a recording if one fits the call, and else step by step.

A call is recorded when it comes for the second time, with the same sizes, numbers and addresses. A
warm allocator hands out the same few addresses, so most arrays can stay bound. Those that keep
moving are staged, once the misses have cost as much as `_HORIZON` calls of copying would.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from compiler.ir.guards import bucket_of
from compiler.launch.costs import Cost, copy_us, spanned_bytes
from compiler.launch.program import Slot, Step, operands_of
from compiler.launch.stretches import MOST_BYTES, Stretch
from compiler.lazy import cached_property
from compiler.runtime.arrays import Array, Library
from compiler.runtime.replay import store
from compiler.runtime.replay.recorder import RefusalError
from compiler.runtime.replay.recording import Recording, taped
from compiler.runtime.runner import Run

_HORIZON = 100
_MOST_SEEN = 2**14  # calls that are remembered, so that a repeat is noticed
_MOST_CHANGES = 8  # of a number, before the steps that take it are left out
_Values = tuple[int, ...]


@dataclass
class _Staging:
    """Which arrays are staged, with the recordings that were made so."""

    staged: frozenset[int]
    bound: Callable[[_Values], Hashable]  # picks the other arrays' addresses
    recordings: store.Recordings
    # By their hashes: the calls that came once, and whether each may be recorded.
    seen: dict[int, bool] = field(default_factory=dict)


class StretchRunner:
    """The callee that `Cut.calling` wants for a stretch.

    `link` takes a `wrap`, and links the stretch. `refuse` is told what must stay out of graphs.
    """

    def __init__(
        self,
        stretch: Stretch,
        symbols: Sequence[str],
        library: Library,
        link: Callable[..., Run],
        refuse: Callable[[Mapping[Step | None, str]], None],
    ) -> None:
        self._stretch, self._symbols, self._library = stretch, symbols, library
        self._plain, self._taped = link(), functools.cache(lambda: link(wrap=taped))
        self._refuse, self._cost = refuse, Cost(stretch.program.steps)
        self._address, self._stream = library.address_reader(), library.stream_reader()
        self._unchecked, self._signature = tuple(stretch.unchecked), library.signature
        has_calls = any(not step.is_view for step in stretch.program.externs)
        self._settings = library.settings_reader() if has_calls else tuple
        self._specs = [each.spec for each in stretch.arrays if each.spec]
        self._staging = self._staging_of(frozenset())
        self._last: tuple[_Values, _Values, Sequence[object]] | None = None  # the call before
        self._misses = self._changes = 0
        self._moved: set[int] = set()
        self._estimates: dict[_Values, tuple[list[int], float]] = {}

    def __call__(
        self, sizes: _Values, arrays: Sequence[Array], numbers: Sequence[object]
    ) -> Sequence[Array]:
        addresses, staging, stream = (*map(self._address, arrays),), self._staging, self._stream()
        layouts = (*map(self._signature, map(arrays.__getitem__, self._unchecked)),)
        spelled = numbers and repr(numbers)  # which tells -0.0 from 0.0, and 1 from True
        key = stream, sizes, staging.bound(addresses), layouts, spelled, self._settings()
        last, self._last = self._last, (sizes, addresses, numbers)
        if not (recording := staging.recordings.get(key)):
            if (may_record := staging.seen.get(hash(key))) is None:
                self._note_miss(staging, key, last)
            elif may_record:
                recording = self._record(staging, key, stream, sizes, arrays, numbers)
        if not recording:
            results: Sequence[Array] = self._plain(*(sizes,) * bool(sizes), *arrays, *numbers)
            return results
        recording.last_used = store.tick()
        return recording.run(arrays, addresses)

    def _record(
        self,
        staging: _Staging,
        key: Hashable,
        stream: int,
        sizes: _Values,
        arrays: Sequence[Array],
        numbers: Sequence[object],
    ) -> Recording | None:
        stretch, library, leading = self._stretch, self._library, (sizes,) if sizes else ()
        if not self._is_affordable(staging.staged, sizes, float("inf")):
            staging.seen[hash(key)] = False
            return None
        record = functools.partial(
            Recording,
            stretch,
            lambda *used: self._taped()(*leading, *used, *numbers),
            arrays,
            staging.staged,
            library,
        )
        try:
            return store.add(staging.recordings, key, library, stream, stretch.program, record)
        except Exception as error:  # nothing has run, so the plain call can still be made
            staging.seen[hash(key)] = False
            step = error.step if isinstance(error, RefusalError) else None
            self._refuse({step: str(error).partition("\n")[0]})
            return None

    def _note_miss(
        self,
        staging: _Staging,
        key: Hashable,
        last: tuple[_Values, _Values, Sequence[object]] | None,
    ) -> None:
        """Remembers a call that is new, and reacts if the same thing keeps making calls new."""
        if len(staging.seen) >= _MOST_SEEN:
            staging.seen.clear()
        staging.seen[hash(key)] = True
        if last is None or self._last is None:
            return
        (old_sizes, old_addresses, old_numbers), (sizes, addresses, numbers) = last, self._last
        if sizes == old_sizes and repr(numbers) != repr(old_numbers):
            self._changes += 1
            if self._changes >= _MOST_CHANGES:
                pairs = zip(self._stretch.numbers, numbers, old_numbers, strict=True)
                self._leave_out({slot for slot, new, old in pairs if repr(new) != repr(old)})
        if staging.bound(addresses) != staging.bound(old_addresses):
            self._misses += 1
            self._moved |= {n for n, each in enumerate(addresses) if each != old_addresses[n]}
            self._stage_more(sizes)

    def _leave_out(self, changing: set[Slot]) -> None:
        steps = (s for s in self._stretch.program.steps if not changing.isdisjoint(operands_of(s)))
        self._refuse(dict.fromkeys(steps, "it takes a number that keeps changing"))

    def _stage_more(self, sizes: _Values) -> None:
        """Stages all that has moved, if that is due. A part of it would not end the misses."""
        wanted = frozenset(n for n in self._moved if n in self._stageable)
        allowance = self._misses * self._cost.launch_us / _HORIZON
        if wanted != self._staging.staged and self._is_affordable(wanted, sizes, allowance):
            self._staging = self._staging_of(wanted)

    @cached_property
    def _stageable(self) -> set[int]:
        """The arrays that a copy may stand for. Copying one back must write only its elements."""
        stretch = self._stretch
        gapped = {n for n, spec in enumerate(self._specs) if not spec.is_gapless}
        updated = stretch.written - stretch.blank
        return {*range(len(stretch.arrays))} - (gapped & updated) - stretch.shared

    def _is_affordable(self, staged: frozenset[int], sizes: _Values, allowance: float) -> bool:
        """Whether copying these arrays takes at most `allowance` µs, and less than replay saves."""
        if not staged:
            return True
        counts, spare_us = self._estimate((*[bucket_of(each)[1] for each in sizes],))
        twice = (staged & self._stretch.written) - self._stretch.blank
        total = sum(counts[n] for n in (*staged, *twice))
        return total <= MOST_BYTES and copy_us(total) <= min(allowance, spare_us)

    def _estimate(self, values: _Values) -> tuple[list[int], float]:
        """Each array's range in bytes, and by how much the launches outlast the kernels."""
        if values not in self._estimates:
            sizes = dict(zip(self._symbols, values, strict=False))
            counts = [spanned_bytes(spec, sizes) for spec in self._specs]
            self._estimates[values] = counts, self._cost.launch_us - self._cost.kernel_us(sizes)
        return self._estimates[values]

    def _staging_of(self, staged: frozenset[int]) -> _Staging:
        bound = [n for n in range(len(self._stretch.arrays)) if n not in staged]
        pick = operator.itemgetter(*bound) if bound else lambda addresses: ()
        return _Staging(staged, pick, store.Recordings())
