"""Whether the GPU, its driver, NVRTC and ptxas suit each other, and what to install if not."""

from __future__ import annotations

import functools
import importlib.util
import re
import runpy
from pathlib import Path

from cuda.bindings import nvrtc

from compiler.errors import ToolchainError
from compiler.runtime.build.toolchains import GET_CUDA, find_ptxas, nvrtc_version, version_of
from compiler.runtime.driver import driver_version, why_no_gpu

OLDEST_GPU = 75  # Turing
_OLDEST_CUDA = 12


def check_gpu(arch: str) -> None:
    """Raises `ToolchainError` if the GPU or its driver is too old."""
    if _number_of(arch) < OLDEST_GPU:
        raise ToolchainError(f"this GPU is {arch}, and fusetune needs sm_{OLDEST_GPU} or later")
    if _release(driver_version())[0] < _OLDEST_CUDA:
        advice = f"install one for CUDA {_OLDEST_CUDA} or later"
        raise ToolchainError(f"the driver is for CUDA {driver_version()}: {advice}")


@functools.cache
def check_nvrtc(arch: str) -> None:
    """Raises unless NVRTC builds kernels that this GPU and its driver can run."""
    own, (most, _) = nvrtc_version(), _release(driver_version())
    if _release(own)[0] > most:
        raise ToolchainError(
            f"NVRTC {own} builds kernels that a driver for CUDA {driver_version()} cannot load: "
            f'run `pip install ".[cuda{most}]"` in the fusetune folder, or update the driver'
        )
    if _number_of(arch) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise ToolchainError(f"NVRTC {own} cannot build for {arch}: {GET_CUDA}")


def ptxas_version(path: str) -> str:
    found = re.search(r"release (\d+\.\d+)", version_of(path))
    return found[1] if found else "0.0"


def matching_ptxas() -> str:
    """The ptxas that reads NVRTC's PTX, and whose code runs wherever NVRTC's does."""
    if (path := find_ptxas()) is None:
        raise ToolchainError(f"ptxas was not found: {GET_CUDA}")
    own, needed = _release(ptxas_version(path)), _release(nvrtc_version())
    if own[0] != needed[0] or own < needed:
        raise ToolchainError(
            f"{path} is of CUDA {ptxas_version(path)}, and NVRTC of {nvrtc_version()}: {GET_CUDA}"
        )
    return path


def assembler() -> str | None:
    """The path of the ptxas that assembles CUTLASS kernels, or None if the driver is to do it.

    Raises `ToolchainError` if neither can.
    """
    try:
        return matching_ptxas()
    except ToolchainError as error:
        if why_no_gpu() or _release(driver_version()) >= _release(nvrtc_version()):
            return None
        raise ToolchainError(f"the driver is too old for NVRTC's PTX, and {error}") from None


def why_cutlass_cannot_run() -> str | None:
    try:
        assembler()
    except ToolchainError as error:
        return str(error)
    return None


def cuda_of_pytorch() -> tuple[int, ...]:
    """The release of CUDA that the installed PyTorch was built for, or nothing if there is none.

    It is read without importing PyTorch, which is slow, and which a process may do only later.
    """
    if not ((spec := importlib.util.find_spec("torch")) and spec.origin):
        return ()
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return _release(version) if version else ()


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")
    return int(major), int(minor)


def _number_of(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("a"))
