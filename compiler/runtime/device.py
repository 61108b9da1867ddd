"""The interface of the `cuda` and `host` devices, and the layout of a kernel's arguments."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from compiler.heuristics.problem import Target
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Scalar, Value
from compiler.launch.program import Launchable, arguments_of
from compiler.runtime.build.cache import Recipe

# Takes a stream, then an address or a number for each of the fusion's inputs and outputs.
Launcher: TypeAlias = Callable[..., None]

# Takes the values of a kernel's `numbers`, which its launcher then uses.
Resizer: TypeAlias = Callable[[Sequence[int]], None]
SLOT_BYTES = 8


class Device(Protocol):
    """Where kernels are built for, loaded and launched."""

    @property
    def target(self) -> Target: ...

    def recipe(self, kernel: Launchable) -> Recipe:
        """How to build a kernel for this device."""

    def load(self, kernel: Launchable) -> tuple[Launcher, Resizer]:
        """Builds a kernel unless it is cached. Its launcher must be given sizes before it runs."""


def slot_formats(kernel: Launchable) -> str:
    """The `struct` codes of a kernel's inputs and outputs, each padded to `SLOT_BYTES`."""
    return "".join(map(_slot_format, arguments_of(kernel)))


def integer_slots(integers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(integers)}q", *integers)


def _slot_format(value: Value) -> str:
    if not isinstance(value, Scalar):
        return "Q"
    return {DataType.Float: "f4x", DataType.Double: "d", DataType.UInt64: "Q"}.get(value.dtype, "q")
