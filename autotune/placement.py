"""Decides which device a workload is measured on."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from autotune.errors import UsageError
from autotune.workloads.workload import Workload
from compiler.heuristics.problem import HOST, Target
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Library
from compiler.runtime.cuda import cuda_device
from compiler.runtime.device import Device
from compiler.runtime.driver import gpu_count, why_no_gpu
from compiler.runtime.host import HostDevice


class DeviceKind(enum.StrEnum):
    cuda = "cuda"
    host = "host"


@dataclass(frozen=True)
class Placement:
    """A device to measure on, and the array library to do it with."""

    device: Device
    library: Library | None  # None leaves the choice of arrays open


def require(kind: DeviceKind | None) -> None:
    if kind is DeviceKind.cuda and (reason := why_no_gpu()):
        raise UsageError(f"--device cuda needs a GPU, but {reason}: use --device host")


def uses_gpu(kind: DeviceKind | None) -> bool:
    return kind is DeviceKind.cuda or (kind is None and not why_no_gpu())


def place(workload: Workload, kind: DeviceKind | None) -> Placement:
    """Where to measure a workload, given the `--device` option.

    Unless that says otherwise, a script's fusions are measured on the device and arrays that it ran
    them on, so that the script gains from the tuning.
    """
    seen = workload.library
    if seen is not None and (kind is None or (kind is DeviceKind.host) == (seen.gpu is None)):
        return Placement(device_of(seen), seen)
    return Placement(cuda_device(0) if uses_gpu(kind) else HostDevice(), None)


def targets_for(placement: Placement) -> list[Target]:
    """The targets to tune for. Work for no GPU in particular gets every kind that is visible."""
    if placement.library is None and placement.device.target != HOST:
        return list(dict.fromkeys(cuda_device(gpu).target for gpu in range(gpu_count())))
    return [placement.device.target]


def gpus_of(target: Target) -> list[int | None]:
    """The numbers of the visible GPUs of one kind, or `[None]` for the host."""
    if target == HOST:
        return [None]
    return [gpu for gpu in range(gpu_count()) if cuda_device(gpu).target == target]
