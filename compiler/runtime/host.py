"""The `host` device: the generated CUDA C++, built by a C++ compiler and run on one CPU core."""

from __future__ import annotations

import ctypes
import functools
import struct
from pathlib import Path

from compiler.codegen.kernel import Kernel
from compiler.heuristics.problem import HOST
from compiler.ir.dtypes import Number
from compiler.matmul_cutlass.gemm import Gemm
from compiler.runtime.cache import Recipe
from compiler.runtime.device import Launch, integer_slots, slot_formats
from compiler.runtime.recipes import host_recipe


class HostDevice:
    target = HOST

    def recipe(self, implementation: Kernel | Gemm) -> Recipe:
        assert isinstance(implementation, Kernel), "the matmul scheduler declines on the host"
        return host_recipe(implementation)

    def load(self, implementation: Kernel | Gemm) -> Launch:
        assert isinstance(implementation, Kernel)
        run = _library(self.recipe(implementation).fetch()).launch
        pack = struct.Struct(f"<{slot_formats(implementation)}").pack
        integers = integer_slots(implementation.integers)
        on_chip = implementation.shared_bytes, implementation.cluster
        shape = struct.pack("8I", *implementation.grid, *implementation.block, *on_chip)

        def launch(stream: int, *arguments: Number) -> None:
            if run(pack(*arguments) + integers, shape):
                raise MemoryError(f"no memory for the threads of {implementation.name}")

        return launch


@functools.cache
def _library(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))
