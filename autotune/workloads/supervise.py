"""Runs `capture.py` on a user's script, and makes sure that the script ends, cleanly if it can.

A script is best stopped from inside, as it makes a compiled call. If it makes none, it is
interrupted as by Ctrl-C, and it is killed only if it has not ended long after that.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from autotune.display import say
from autotune.workloads import capture
from compiler.runtime.build.processes import module_command, same_packages

IDLE_SECONDS = 120  # a script is interrupted this long after its last compiled call
OVERTIME_SECONDS = 30  # or this long past its deadline, if no compiled call has stopped it
_LEFTOVER_SECONDS = 10  # for processes that it leaves behind: to end, and again after SIGTERM
_POLL_SECONDS = 0.05
_STANDARD_ERROR = 2


def run_script(
    folder: Path,
    path: Path,
    arguments: Sequence[str],
    seconds: float | None,
    environment: Mapping[str, str],
) -> int | None:
    """Runs a script, whose calls are written down in `folder`.

    Returns its exit status, or None if it was stopped.
    """
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    theirs, ours = os.pipe()
    with open(theirs, "rb"), open(ours, "wb"):
        settings = str(folder), str(theirs), str(deadline)
        process = subprocess.Popen(
            [*module_command(capture.__name__), *settings, str(path), *arguments],
            stdout=_STANDARD_ERROR,  # standard output is kept for the command's own results
            env={**same_packages(), "PYTHONUNBUFFERED": "1", **environment},
            pass_fds=[theirs],
            start_new_session=True,  # so that all its processes can be found, and get one signal
        )
        try:
            reason = _watch(process, folder, deadline)
        finally:
            _end(process, path)
    if (folder / capture.STOPPED).exists():
        reason = (folder / capture.STOPPED).read_text()
    if reason is None:
        return process.returncode
    say(f"stopped {path}, {reason}")
    return None


def _watch(process: subprocess.Popen[bytes], folder: Path, deadline: float) -> str | None:
    """Waits for the script to end, or else returns the reason to interrupt it."""
    while process.poll() is None:
        with suppress(FileNotFoundError):
            if time.time() - (folder / capture.LAST_CALL).stat().st_mtime > IDLE_SECONDS:
                return f"which had made no compiled call for {IDLE_SECONDS} s"
        is_winding_down = (folder / capture.STOPPED).exists()
        if time.monotonic() > deadline + OVERTIME_SECONDS and not is_winding_down:
            return capture.OUT_OF_TIME
        time.sleep(_POLL_SECONDS)
    return None


def _end(process: subprocess.Popen[bytes], path: Path) -> None:
    """Ends the script and every process that it started. Another Ctrl-C cuts the wait short."""
    try:
        if process.poll() is None:
            say(f"interrupting {path}, which has {capture.GRACE_SECONDS} s to end")
            _signal(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(capture.GRACE_SECONDS)
        if process.poll() is None:
            say(f"killing {path}, which did not end")
        elif not _wait_for_group(process.pid):
            _signal(process.pid, signal.SIGTERM)
            _wait_for_group(process.pid)
    finally:
        _signal(process.pid, signal.SIGKILL)
        process.wait()


def _signal(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def _wait_for_group(group: int) -> bool:
    """Waits for the processes of a group to end, and returns whether all did in time."""
    deadline = time.monotonic() + _LEFTOVER_SECONDS
    while any(_runs_in(group, each) for each in Path("/proc").glob("[0-9]*")):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _runs_in(group: int, process: Path) -> bool:
    """Whether a process, given by its folder in /proc, is alive and in the group.

    Probing with a signal would also find zombies.
    """
    try:
        state, _, own_group, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return False
    return int(own_group) == group and state != b"Z"
