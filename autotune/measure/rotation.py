"""Makes enough copies of a call's arguments that timed calls miss the device's cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import ceil_div, clamp, round_up
from compiler.runtime.arguments import describe_call, device_of
from compiler.runtime.arrays import Array, Library, PyTorch

MAX_SETS = 64
# No more than two sets are made if they would take up more than this. A thin slice of a large array
# is mostly gaps, so it takes much memory for its traffic.
_MOST_BYTES = 2**31
_LINE_BYTES = 256  # where an array starts within this can change a GPU's speed


@dataclass
class _Stretch:
    """The addresses that some overlapping arrays take up, and those arrays' places in the call."""

    start: int
    end: int
    places: list[int]


def rotation(arguments: Sequence[Array], library: Library, traffic: int) -> list[list[Array]]:
    """Copies of a call's arguments, as a list of sets for timed calls to take in turn.

    If one call moves `traffic` bytes, a call on each set moves twice the device's cache in all,
    within limits on the sets' number and size. Each copy has its array's strides and alignment, and
    arrays that overlap do so in each set.
    """
    described, address = describe_call(arguments).arguments, library.address_reader()
    specs = {n: e for n, e in enumerate(described) if isinstance(e, ArraySpec) and 0 not in e.shape}
    addresses = {place: address(arguments[place]) for place in specs}
    stretches = list(_stretches(specs, addresses))
    count = 1
    if cache_bytes := device_of(library).target.cache_bytes:
        fitting = _MOST_BYTES // max(sum(each.end - each.start for each in stretches), 1)
        count = clamp(min(ceil_div(2 * cache_bytes, max(traffic, 1)), fitting), 2, MAX_SETS)
    sets = [list(arguments) for _ in range(count)]
    for stretch in stretches:
        # On the host, only chance decides the address beyond what the compiler sees of it.
        lead = stretch.start % (MAX_ALIGNMENT if library.gpu is None else _LINE_BYTES)
        pitch = round_up(lead + stretch.end - stretch.start, _LINE_BYTES)
        memory = flat_array(pitch * count + _LINE_BYTES, DataType.UInt8, library)
        origin = -address(memory) % _LINE_BYTES + lead - stretch.start
        for place in stretch.places:
            start = origin + addresses[place]
            copies = _copy_into(memory, start, pitch, count, arguments[place], library)
            for number, each in enumerate(sets):
                each[place] = copies[number, ...]
    return sets


def flat_array(length: int, dtype: DataType, library: Library) -> Array:
    return library.allocator(ArraySpec(dtype, (length,), (1,)))()


def _stretches(specs: Mapping[int, ArraySpec], addresses: Mapping[int, int]) -> Iterator[_Stretch]:
    ranges = sorted(
        (*(addresses[place] + end for end in spec.byte_range), place)
        for place, spec in specs.items()
    )
    last = None
    for start, end, place in ranges:
        if last is None or start >= last.end:
            yield (last := _Stretch(start, end, []))
        last.end = max(last.end, end)
        last.places.append(place)


def _copy_into(
    memory: Array, start: int, pitch: int, count: int, array: Array, library: Library
) -> Array:
    """Copies an array into `memory` `count` times, and returns the copies along a new first axis.

    `start` and `pitch` are in bytes.
    """
    spec = library.describe(array)
    size = spec.dtype.itemsize
    stacked = ArraySpec(spec.dtype, (count, *spec.shape), (pitch // size, *spec.strides))
    copies = library.strided(memory.view(array.dtype), stacked, start // size)
    # PyTorch refuses to write to an expanded axis.
    distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
    source = array.detach() if isinstance(library, PyTorch) else array
    copies[:, *distinct] = source[*distinct, ...]
    return copies
