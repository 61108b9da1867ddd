"""The CUDA driver: whether there is one, its version, and its errors."""

from __future__ import annotations

import ctypes
import functools
from typing import TypeVar

from cuda.bindings import driver

from compiler.errors import DeviceError

T = TypeVar("T")


def check(status: driver.CUresult | int) -> None:
    if status:
        raise DeviceError(f"the CUDA driver reports {driver.CUresult(status).name}")


def checked(result: tuple[driver.CUresult, T]) -> T:
    """The value in a driver call's (status, value) pair. Raises `DeviceError` if it failed."""
    check(result[0])
    return result[1]


@functools.cache
def why_no_gpu() -> str | None:
    try:
        check(driver.cuInit(0)[0])
    except DeviceError as error:
        return str(error)
    except (RuntimeError, OSError):
        return "no NVIDIA driver is installed"
    return None


def gpu_count() -> int:
    return 0 if why_no_gpu() else int(checked(driver.cuDeviceGetCount()))


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = checked(driver.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The driver's library through ctypes, which has less overhead than `cuda.bindings`."""
    return ctypes.CDLL("libcuda.so.1")
