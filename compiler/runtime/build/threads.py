"""Builds kernels in threads, one for each core. The compilers release the GIL."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from compiler.ir.symbols import symbols_of
from compiler.launch.program import Launchable
from compiler.runtime.build.processes import kill_tethered
from compiler.runtime.device import Device, Launcher, Resizer


def core_count() -> int:
    """The number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0))


class BuildPool(ThreadPoolExecutor):
    """Threads whose builds can be abandoned."""

    def __init__(self, count: int) -> None:
        self._name = f"build-{id(self)}"
        super().__init__(count, self._name)

    def abandon(self) -> None:
        """Cancels the queued builds, and kills the running compilers, which could take 20 s."""
        self.shutdown(wait=False, cancel_futures=True)
        # They are found by name, since a signal in `submit` leaves one that `shutdown` would miss.
        while any(each.name.startswith(f"{self._name}_") for each in threading.enumerate()):
            kill_tethered()  # again and again, since a build may yet start its compiler
            time.sleep(0.02)


class Loader:
    """Loads kernels onto a device. Those that are first given to `start` build in parallel."""

    def __init__(self, device: Device) -> None:
        self._device, self._threads = device, ThreadPoolExecutor(core_count())
        self._builds: dict[str, Future[Path]] = {}  # by file, since two kernels may have one source
        self._started: dict[Launchable, Future[Path]] = {}
        self._loaded: dict[Launchable, Launcher] = {}

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(cancel_futures=kind is not None)

    def start(self, kernels: Iterable[Launchable]) -> None:
        """Starts to build these kernels, without waiting for them."""
        for kernel in (each for each in kernels if each not in self._started):
            recipe = self._device.recipe(kernel)
            if (name := recipe.file_name) not in self._builds:
                self._builds[name] = self._threads.submit(recipe.fetch)
            self._started[kernel] = self._builds[name]

    def load(self, kernel: Launchable) -> Launcher:
        """A kernel's launcher. Waits for its build, and raises that build's error if it failed.

        If the kernel's `numbers` have symbols, the launcher takes their values first.
        """
        if kernel not in self._loaded:
            if kernel in self._started:
                self._started[kernel].result()
            launch, resize = self._device.load(kernel)
            if symbols_of(*kernel.numbers):
                launch = resizing(launch, resize)
            else:
                resize(tuple(map(int, kernel.numbers)))
            self._loaded[kernel] = launch
        return self._loaded[kernel]


def resizing(launch: Launcher, resize: Resizer) -> Launcher:
    """A launcher that takes its sizes first. Equal layers share it, and so resize it only once."""
    lock, current = threading.Lock(), None

    def launch_at(numbers: Sequence[int], *arguments: object) -> None:
        nonlocal current
        with lock:
            if numbers != current:
                current = None  # in case this is interrupted
                resize(numbers)
                current = numbers
            launch(*arguments)

    return launch_at
