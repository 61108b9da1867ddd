"""Builds CUTLASS mainloops in the background, from a queue that the machine's processes share.

A request is a file in the queue's folder. Whoever leaves one and finds the queue's lock free starts
`python -m compiler.runtime.build.background`, and hands it the lock. That one process serves the
whole queue, and may outlive those that asked. A request says how much time its callers have lost
so far, and the largest loss goes first.
"""

from __future__ import annotations

import fcntl
import functools
import json
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from compiler.errors import FusionError, ToolchainError
from compiler.files import is_switched_off, write_atomically
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.build.cache import is_writable, lock_path
from compiler.runtime.build.processes import module_command, same_packages
from compiler.runtime.build.recipes import mainloop_recipe
from compiler.runtime.build.toolchains import cuda_headers, nvrtc_version
from compiler.runtime.build.versions import why_cutlass_cannot_run

SETTING = "FUSETUNE_BACKGROUND_BUILDS"
_CORES_A_BUILD = 4  # so that most of the machine is left alone

# Callbacks for each mainloop that a plan awaits, by which `autotune build` learns what to build.
REQUEST_OBSERVERS: list[Callable[[Mainloop], None]] = []
_losses: dict[Path, float] = {}  # in µs, for each request that this process has made
WAITERS: list[None] = []  # one for each `waiting` block that is open, in any thread


@contextmanager
def waiting() -> Iterator[None]:
    """Makes each call wait for its best variant, with the mainloops that this needs."""
    WAITERS.append(None)
    try:
        yield
    finally:
        WAITERS.pop()


def is_cached(mainloop: Mainloop) -> bool:
    """Whether a mainloop is built and can be linked, so that a call need not wait for it."""
    return mainloop_recipe(mainloop).cached() is not None and not why_cutlass_cannot_run()


def usable_mainloops(waits: bool) -> Callable[[Mainloop], bool]:
    """A test of the mainloops that a plan may have: the built ones, or all if its call `waits`."""

    @functools.cache
    def can_build() -> bool:
        return not (_why_no_compiler() or why_cutlass_cannot_run())

    return lambda mainloop: (waits and can_build()) or is_cached(mainloop)


def wait_for(mainloops: Iterable[Mainloop]) -> None:
    """Builds those of some mainloops that are not built, a few at a time as each takes 2 GB."""
    if missing := [each for each in dict.fromkeys(mainloops) if not is_cached(each)]:
        with ThreadPoolExecutor(_builds_at_once()) as threads:
            for each in missing:  # loading its kernel reports a failure
                threads.submit(mainloop_recipe(each).fetch)


def is_allowed() -> bool:
    return not is_switched_off(SETTING)


def why_not_started() -> str | None:
    """Why no background build can be started, or None."""
    if not is_allowed():
        return f"{SETTING} turns background builds off"
    return _why_no_compiler() or (None if is_writable() else "the kernel cache cannot be written")


def _why_no_compiler() -> str | None:
    try:
        nvrtc_version(), cuda_headers()
    except ToolchainError as error:
        return str(error)
    return None


def outlook(mainloop: Mainloop) -> str:
    """What will become of a mainloop that is not built, for `explain`."""
    if reason := why_cutlass_cannot_run():
        return f"it could not be used, because {reason}"
    if reason := why_not_started():
        return f"`autotune build` builds it, and a call does not, because {reason}"
    log = _log_path(mainloop)
    failure = f" (the last such build failed: see {log})" if log.exists() else ""
    return f"a call starts its build in the background, and later calls adopt it{failure}"


def start(mainloop: Mainloop, lost_us: float = 0) -> None:
    """Queues a mainloop's build, and starts the building process unless one is running.

    `lost_us` is what calls have lost for the lack of it since they last asked. Asking again only
    moves a request up the queue, so a build that fails is not tried again and again.
    """
    for observe in REQUEST_OBSERVERS:
        observe(mainloop)
    if not is_allowed():
        return
    is_new, path = (log := _log_path(mainloop)) not in _losses, _queue() / f"{log.stem}.json"
    _losses[log] = _losses.get(log, 0) + lost_us
    if (why_not_started() or why_cutlass_cannot_run()) if is_new else not path.exists():
        return
    request = [_losses[log], *mainloop.as_json()]
    try:
        write_atomically(path, json.dumps(request).encode())
        if not is_new:
            return
        with (_queue() / "lock").open("a") as lock:
            if not _take(lock.fileno()):
                return
            process = subprocess.Popen(
                [*module_command(__name__), str(lock.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=same_packages(),
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    except OSError as error:
        with suppress(OSError):  # on a full disk, the cache's own warning says so
            write_atomically(log, str(error).encode())
    else:
        threading.Thread(target=process.wait, daemon=True).start()  # or it would stay a zombie


def _queue() -> Path:
    return lock_path(f"queue-{platform.node()}")


def _log_path(mainloop: Mainloop) -> Path:
    return lock_path(f"{mainloop_recipe(mainloop).file_name}.log")


def _take(lock: int) -> bool:
    """Tries to take the queue's lock without waiting, and returns whether it did."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _serve(lock: int) -> None:
    """The building process's main loop, which ends when the queue is empty."""
    os.nice(19)
    while True:
        _build_all()
        fcntl.flock(lock, fcntl.LOCK_UN)
        # A process that left a request just before the unlock found the lock taken, so look again.
        if not any(_queue().glob("*.json")) or not _take(lock):
            return


def _build_all() -> None:
    """Builds every request in the queue, including those that arrive meanwhile."""
    builds: dict[Path, Future[None]] = {}
    with ThreadPoolExecutor(most := _builds_at_once()) as threads:
        while True:
            for path in [path for path, each in builds.items() if each.done()]:
                builds.pop(path).result()
            waiting = sorted(set(_queue().glob("*.json")) - builds.keys())
            for path in sorted(waiting, key=_loss, reverse=True)[: most - len(builds)]:
                builds[path] = threads.submit(_build, path)
            if not builds:
                return
            wait(builds.values(), timeout=1, return_when=FIRST_COMPLETED)


def _builds_at_once() -> int:
    return max((os.cpu_count() or 1) // _CORES_A_BUILD, 1)


def _loss(request: Path) -> float:
    try:
        return float(json.loads(request.read_text())[0])
    except (OSError, ValueError, TypeError, LookupError):  # which its build reports
        return 0


def _build(request: Path) -> None:
    try:
        _, *fields = json.loads(request.read_text())
        mainloop_recipe(Mainloop.from_json(fields)).fetch()
    except (FusionError, OSError, ValueError, TypeError) as error:
        write_atomically(lock_path(f"{request.stem}.log"), str(error).encode())
    finally:
        request.unlink(missing_ok=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
