"""Looks at a call's arguments: quickly, to find its plan, and thoroughly, to make one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from compiler.errors import InputError
from compiler.runtime.cuda import cuda_device
from compiler.runtime.device import Device
from compiler.runtime.host import HostDevice
from compiler.runtime.libraries import Library, library_of


class _Signatures(dict[type, Callable[[object], Hashable]]):
    """For each type of argument, the function that tells which plan a value of it needs."""

    def __missing__(self, kind: type) -> Callable[[object], Hashable]:
        signature: Callable[[object], Hashable] = repr  # a flag, which a trace may branch on
        if library := library_of(kind):
            signature = library.signature
        elif issubclass(kind, (int, float, np.number)) and not issubclass(kind, (bool, Enum)):
            signature = type
        self[kind] = signature
        return signature


SIGNATURES = _Signatures()


@dataclass(frozen=True)
class Call:
    """A call's arguments, with an `ArraySpec` in place of each array."""

    library: Library
    arguments: tuple[object, ...]


def describe_call(arguments: Sequence[object]) -> Call:
    holders: dict[Library, int] = {}
    described: list[object] = []
    for place, argument in enumerate(arguments):
        if kind := library_of(type(argument)):
            library = kind.holding(argument)
            holders.setdefault(library, place)
            described.append(library.describe(argument))
        else:
            described.append(argument.item() if isinstance(argument, np.generic) else argument)
    if not holders:
        raise InputError("a fusion needs at least one NumPy, CuPy or PyTorch array as an argument")
    if len(holders) > 1:
        found = ", and ".join(
            f"argument {place} is {library}" for library, place in holders.items()
        )
        raise InputError(f"all arrays must be of one library and on one device, but {found}")
    return Call(next(iter(holders)), tuple(described))


def device_of(library: Library) -> Device:
    return HostDevice() if library.gpu is None else cuda_device(library.gpu)
