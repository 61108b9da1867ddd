"""Keeps all the recordings of this process, within bounds on their number and their memory."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable

from compiler.launch.program import Program
from compiler.runtime.arrays import Library
from compiler.runtime.plan_cache import without_collections
from compiler.runtime.replay.cuda_graphs import CudaRecorder
from compiler.runtime.replay.recorder import Recorder, RefusalError, Tape
from compiler.runtime.replay.recording import Lane, Recording

MOST_LAUNCHES = 50_000  # in all graphs together
MOST_POOL_BYTES = 512 * 2**20  # for each stream
MOST_STREAMS = 8
# Once there is no room, only one in so many calls that are due is recorded, in place of the least
# recently used. More kinds of call than fit would else be recorded again and again.
_ADMITTED_WHEN_FULL = 64

RECORDER: type[Recorder] = CudaRecorder
tick = itertools.count(1).__next__  # the clock for `Recording.last_used`
_lock = threading.RLock()
_lanes: weakref.WeakValueDictionary[Hashable, Lane] = weakref.WeakValueDictionary()
_tables: weakref.WeakValueDictionary[int, Recordings] = weakref.WeakValueDictionary()
_turned_away = itertools.count(1)


class Recordings(dict[Hashable, Recording]):
    """One stretch's recordings. They go when it does, or when the store needs their room."""

    launches = 0  # in each


def add(
    table: Recordings,
    key: Hashable,
    library: Library,
    stream: int,
    program: Program,
    record: Callable[[Lane, Tape], Recording],
) -> Recording | None:
    """Makes a recording of a stretch's program and adds it to `table`, or declines for now."""
    if not _lock.acquire(blocking=False):  # no thread waits for another's recording
        return None
    try:
        if not _make_room():
            return None
        lane = _lane(library, stream)
        with without_collections(), lane.recorder.recording(program.steps) as tape:
            if tape is None:
                return None
            recording = record(lane, tape)
        if lane.recorder.held_bytes() > MOST_POOL_BYTES:
            _abandon(library, stream)
            raise RefusalError(f"its stream's graphs would hold over {MOST_POOL_BYTES >> 20} MiB")
        table[key], table.launches, _tables[id(table)] = recording, recording.launches, table
        return recording
    finally:
        _lock.release()


def _lane(library: Library, stream: int) -> Lane:
    if (lane := _lanes.get((library, stream))) is None:
        if len(_lanes) >= MOST_STREAMS:
            raise RefusalError(f"{MOST_STREAMS} other streams have graphs already")
        lane = _lanes[library, stream] = Lane(RECORDER(library, stream))
    return lane


def _abandon(library: Library, stream: int) -> None:
    """Drops a stream's recordings, and so their pool. Those that are still needed come again."""
    lane = _lanes.pop((library, stream))
    for table in list(_tables.values()):
        for key in [key for key, each in table.items() if each.lane is lane]:
            del table[key]


def _make_room() -> bool:
    """Whether another recording may be made. This drops the least recently used, if need be."""
    tables = list(_tables.values())
    excess = sum(len(each) * each.launches for each in tables) - MOST_LAUNCHES
    if excess < 0:
        return True
    if next(_turned_away) % _ADMITTED_WHEN_FULL:
        return False
    entries = [(each.last_used, table, key) for table in tables for key, each in table.items()]
    for _, table, key in sorted(entries, key=lambda entry: entry[0]):
        if excess < 0:
            break
        excess -= table.pop(key).launches
    return True
