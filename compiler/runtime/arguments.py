"""Inspects a call's arguments: cheaply to look up its plan, and fully to compile one."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from compiler.errors import InputError
from compiler.ir.tf32 import Tf32
from compiler.runtime.arrays import CuPy, Library, NumPy, PyTorch, library_of
from compiler.runtime.arrays.pytorch import tracked_places
from compiler.runtime.cuda import cuda_device
from compiler.runtime.device import Device
from compiler.runtime.host import HostDevice
from compiler.runtime.originals import Original


class _Signatures(dict[type, Callable[[object], Hashable]]):
    """Maps each type of argument to the function that gives a value's part of the plan's key."""

    def __missing__(self, kind: type) -> Callable[[object], Hashable]:
        signature: Callable[[object], Hashable] = repr  # a flag, which a trace may branch on
        if library := library_of(kind):
            signature = type if library.is_wrapper(kind) else library.signature
        elif issubclass(kind, (int, float, complex, np.number)) and not issubclass(
            kind, (bool, Enum)
        ):
            signature = type
        self[kind] = signature
        return signature


SIGNATURES = _Signatures()


def signature_of(arguments: Sequence[object]) -> tuple[Hashable, ...]:
    return (*[SIGNATURES[type(each)](each) for each in arguments],)


@dataclass(frozen=True)
class Call:
    """A call's arguments, with an `ArraySpec` in place of each array."""

    library: Library
    arguments: tuple[object, ...]
    allows_tf32: Tf32 = Tf32.NOWHERE
    uses: int = 0  # how often it runs in each step of a compiled model, if it is part of one
    classes: tuple[type, ...] = ()  # the types of the real arguments
    tracked: tuple[int, ...] = ()  # the places of the arguments whose gradients may be wanted
    original: Original | None = field(default=None, repr=False, compare=False)  # for observers


def describe_call(arguments: Sequence[object], device: object = None) -> Call:
    """Describes a call's arguments, and checks that its arrays share a library and a device.

    `device` is an int, a string or a `torch.device`. It places a call that has no arrays.
    """
    holders: dict[Library, int] = {}
    described: list[object] = []
    for place, argument in enumerate(arguments):
        if kind := library_of(type(argument)):
            library = kind.holding(argument)
            holders.setdefault(library, place)
            described.append(library.describe(argument))
        else:
            described.append(argument.item() if isinstance(argument, np.generic) else argument)
    classes = tuple(map(type, arguments))
    if not holders:
        return Call(library_on(device), tuple(described), classes=classes)
    if len(holders) > 1:
        found = ", and ".join(
            f"argument {place} is {library}" for library, place in holders.items()
        )
        raise InputError(f"all arrays must be of one library and on one device, but {found}")
    (library,) = holders
    if device is not None and _gpu_number(device, library.gpu or 0) != library.gpu:
        raise InputError(f"the device {device} was asked for, but the arrays are {library}")
    return Call(
        library,
        tuple(described),
        library.allows_tf32(),
        classes=classes,
        tracked=tracked_places(arguments),
    )


def _gpu_number(device: object, current: int) -> int | None:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name in ("cpu", "host"):
        return None
    if found := re.fullmatch(r"cuda(?::(\d+))?", name):
        return int(found[1] or current)
    raise InputError(f"a device is a GPU's number, 'cuda', 'cuda:N' or 'cpu', not {device!r}")


def library_on(device: object) -> Library:
    """The array library for a call that has no arrays, on `device` if that is not None.

    It is PyTorch if that is installed and has the device, and else CuPy or NumPy. With no device
    given, it is PyTorch's current GPU if there is one, and else the CPU.
    """
    torch = PyTorch(None).module if importlib.util.find_spec("torch") else None
    if torch is not None and torch.cuda.is_available():
        current = torch.cuda.current_device()
        return PyTorch(current if device is None else _gpu_number(device, current))
    gpu = None if device is None else _gpu_number(device, 0)
    if gpu is None:
        return NumPy(None) if torch is None else PyTorch(None)
    cuda_device(gpu)
    if not importlib.util.find_spec("cupy"):
        raise InputError("arrays on a GPU need CuPy or a CUDA build of PyTorch")
    return CuPy(gpu)


def device_of(library: Library) -> Device:
    if library.gpu is None:
        return HostDevice(library.report_zero_divisor)
    return cuda_device(library.gpu)
