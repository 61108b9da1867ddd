"""The `host` device: the generated CUDA C++, built by a C++ compiler and run on one CPU core.

build/host.h emulates the GPU. It runs each thread of a block or cluster as a fiber, so shuffles,
barriers, matrix instructions and distributed shared memory can all be tested without a GPU.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.codegen.kernel import Kernel
from compiler.errors import BuildError
from compiler.heuristics.problem import HOST
from compiler.ir.dtypes import Number
from compiler.ir.ops.grouped import bad_offsets
from compiler.ir.ops.indexing import checks_indices, out_of_range
from compiler.launch.program import Launchable
from compiler.runtime.arrays import NumPy
from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.recipes import host_recipe
from compiler.runtime.device import Launcher, Resizer, integer_slots, slot_formats

# The bits of a launch's status, as in host.h.
_NO_MEMORY, _INDEX_OUT_OF_RANGE, _DIVISION_BY_ZERO, _BAD_OFFSETS = 1, 2, 4, 8

_libraries: dict[Path, ctypes.CDLL] = {}


class HostDevice:
    """The CPU, as a `Device`."""

    target = HOST

    def __init__(self, report_zero_divisor: Callable[[], None] = NumPy.report_zero_divisor) -> None:
        self._report_zero_divisor = report_zero_divisor

    def recipe(self, kernel: Launchable) -> Recipe:
        assert isinstance(kernel, Kernel), "CUTLASS is never chosen for the host"
        return host_recipe(kernel)

    def load(self, kernel: Launchable) -> tuple[Launcher, Resizer]:
        assert isinstance(kernel, Kernel)
        run = _library(self.recipe(kernel)).launch
        pack = struct.Struct(f"<{slot_formats(kernel)}").pack
        integers = shape = b""
        current: Sequence[int] = ()

        def resize(numbers: Sequence[int]) -> None:
            nonlocal integers, shape, current
            current, integers = numbers, integer_slots(numbers[4:])
            shape = struct.pack("8I", *numbers[:3], *kernel.block, numbers[3], kernel.cluster)

        def launch(stream: int, *arguments: Number) -> None:
            if status := run(pack(*arguments) + integers, shape):
                self._report(status, kernel, current)

        return launch, resize

    def _report(self, status: int, kernel: Launchable, numbers: Sequence[int] = ()) -> None:
        if status & _NO_MEMORY:
            raise MemoryError("there is no memory for the threads of a kernel")
        if status & _BAD_OFFSETS:
            raise bad_offsets()
        if status & _INDEX_OUT_OF_RANGE:
            lookups = filter(checks_indices, kernel.fusion.operations())
            raise out_of_range(lookups, dict(zip(kernel.numbers, numbers, strict=False)))
        if status & _DIVISION_BY_ZERO:
            self._report_zero_divisor()


def _library(recipe: Recipe) -> ctypes.CDLL:
    if (path := recipe.fetch()) not in _libraries:
        try:
            _libraries[path] = ctypes.CDLL(str(path))
        except OSError:  # as on a disk that is mounted noexec, or if the file has just been dropped
            _libraries[path] = _library_from_memory(path, recipe.content())
    return _libraries[path]


def _library_from_memory(path: Path, binary: bytes) -> ctypes.CDLL:
    """Loads a shared library from a copy in memory, for a cached file that cannot be run."""
    try:
        with open(os.memfd_create(path.name), "wb") as copy, TemporaryDirectory() as folder:
            copy.write(binary)
            copy.flush()
            # The loader caches libraries by path, and descriptor numbers are reused, so each
            # library is loaded through a link with a unique name.
            Path(folder, path.name).symlink_to(f"/proc/self/fd/{copy.fileno()}")
            return ctypes.CDLL(str(Path(folder, path.name)))
    except OSError as error:
        raise BuildError(
            f"cannot load the kernel {path} ({error}): set FUSETUNE_HOME to a folder from which "
            "programs may run"
        ) from None
