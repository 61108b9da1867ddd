"""`autotune doctor`: what this machine has, whether the parts suit each other, and what to get."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

from compiler.errors import DeviceError, FusionError, ToolchainError
from compiler.files import cache_directory, tuned_directory
from compiler.runtime.build import cache, eviction
from compiler.runtime.build.toolchains import GET_CUDA, cuda_headers, cxx_version, nvrtc_version
from compiler.runtime.build.versions import assembler, check_nvrtc, matching_ptxas, ptxas_version
from compiler.runtime.cuda import cuda_device
from compiler.runtime.driver import driver_version, gpu_count, why_no_gpu

_GET_CUTLASS = "run `pip install nvidia-cutlass==4.2.0.0`"
_GET_TORCH = "run `pip install torch`"


@dataclass(frozen=True)
class Finding:
    """One thing that fusetune may need, and whether this machine has it."""

    name: str
    needed_for: str
    found: bool  # and fit for use
    detail: str


def examine() -> list[Finding]:
    return [
        _finding("GPU", "the cuda device", _gpu),
        _finding("C++ compiler", "the host device", cxx_version),
        _finding("NVRTC", "kernels on a GPU", _nvrtc),
        _finding("CUDA headers", "building CUTLASS kernels", _headers),
        _finding("ptxas", "linking their epilogues", _ptxas),
        _finding("CUTLASS", "matmul kernels", lambda: _package("cutlass_library", _GET_CUTLASS)),
        _finding("CuPy", "GPU arrays without PyTorch", lambda: _package("cupy", GET_CUDA)),
        _finding(
            "PyTorch",
            "torch.compile, and the peers of autotune bench",
            lambda: _package("torch", _GET_TORCH),
        ),
        _finding("kernel cache", "built kernels", _cache),
        _finding("tuned parameters", "the winners of autotune run", lambda: str(tuned_directory())),
    ]


def _finding(name: str, needed_for: str, look: Callable[[], str]) -> Finding:
    """Runs one check. `look` returns what it found, or raises to say what is missing."""
    try:
        return Finding(name, needed_for, True, look())
    except FusionError as error:
        return Finding(name, needed_for, False, str(error))


def _gpu() -> str:
    if reason := why_no_gpu():
        raise DeviceError(f"{reason}; without an NVIDIA GPU and its driver, kernels run on host")
    target = cuda_device(0).target
    return f"{target.name}, {target.arch}, driver for CUDA {driver_version()}"


def _cache() -> str:
    limit = eviction.size_limit()
    most = "no limit" if limit == math.inf else f"a limit of {limit / 1e6:,.1f} MB"
    return f"{cache_directory()}, {cache.size() / 1e6:,.1f} MB with {most}"


def _headers() -> str:
    return ", ".join(map(str, cuda_headers()))


def _nvrtc() -> str:
    for gpu in range(gpu_count()):
        check_nvrtc(cuda_device(gpu).target.arch or "")
    return nvrtc_version()


def _ptxas() -> str:
    try:
        path = matching_ptxas()
    except ToolchainError as error:
        assembler()  # which raises if the driver cannot stand in
        raise ToolchainError(f"the driver assembles them as they load, since {error}") from None
    return f"{ptxas_version(path)} {path}"


def _package(module: str, advice: str) -> str:
    if importlib.util.find_spec(module) is None:
        raise ToolchainError(f"not installed: {advice}")
    names = dict.fromkeys(_distributions().get(module, [module]))
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


_distributions = functools.cache(importlib.metadata.packages_distributions)
