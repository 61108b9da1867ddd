"""Copies many ranges of a GPU's memory in one launch, to and from a graph's buffers."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path

from cuda.bindings import driver

from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.recipes import source_recipe
from compiler.runtime.cuda import CudaDevice
from compiler.runtime.replay.recorder import Copier

_NAME = "copy_ranges"
_RANGES, _THREADS, _CHUNK = 64, 256, 16384
_NO_BLOCK = 2**32 - 1


def copy_recipe(arch: str) -> Recipe:
    constants = f"constexpr unsigned RANGES = {_RANGES}, THREADS = {_THREADS}, CHUNK = {_CHUNK};"
    source = f"{constants}\n{Path(__file__).with_name('copy.cuh').read_text()}"
    return source_recipe(source, _NAME, arch)


def load_copier(device: CudaDevice, stream: int, counts: Sequence[int]) -> Copier:
    """A function that copies ranges of so many bytes each. One thread at a time may call it."""
    if len(counts) <= _RANGES:
        return _one_launch(device, stream, counts)
    parts = [slice(start, start + _RANGES) for start in range(0, len(counts), _RANGES)]
    launches = [(part, _one_launch(device, stream, counts[part])) for part in parts]

    def copy(sources: Sequence[int], targets: Sequence[int]) -> None:
        for part, launch in launches:
            launch(sources[part], targets[part])

    return copy


def _one_launch(device: CudaDevice, stream: int, counts: Sequence[int]) -> Copier:
    unused = _RANGES - len(counts)
    addresses = struct.Struct("<" + f"{len(counts)}Q{8 * unused}x" * 2)
    ends = list(itertools.accumulate(-(-count // _CHUNK) for count in counts))
    sizes = struct.pack(f"<{2 * _RANGES}I", *counts, *[0] * unused, *ends, *[_NO_BLOCK] * unused)
    table = ctypes.create_string_buffer(bytes(addresses.size) + sizes)
    launch, resize = device.launcher(
        _function(device), (_THREADS, 1, 1), False, "", 0, leading=[ctypes.addressof(table)]
    )
    resize((ends[-1], 1, 1, 0))

    def copy(sources: Sequence[int], targets: Sequence[int]) -> None:
        addresses.pack_into(table, 0, *sources, *targets)
        launch(stream)

    return copy


@functools.cache
def _function(device: CudaDevice) -> driver.CUfunction:
    assert device.target.arch is not None
    with device.current():
        return device.function(copy_recipe(device.target.arch).content(), _NAME, False)
