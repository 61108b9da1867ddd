"""How fusetune starts other processes, and ends them."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

# Runs a command, and kills it and all that it has started when standard input closes. Only the
# process that started it has the other end of that pipe, which closes however that process ends.
_TETHER = """
exec 3<&0
"$@" </dev/null 3<&- & job=$!
{ read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & watcher=$!
wait $job; status=$?
kill $watcher; wait $watcher 2>/dev/null
exit $status
"""
_tethers: set[IO[bytes]] = set()


def module_command(module: str) -> list[str]:
    """The command that runs a module. With -P, no file in the user's folder shadows a package."""
    return [sys.executable, "-P", "-m", module]


def same_packages() -> dict[str, str]:
    """An environment in which Python finds the packages that this process does."""
    root = str(Path(__file__).parents[3])
    return os.environ | {"PYTHONPATH": os.pathsep.join([root, *filter(None, sys.path[1:])])}


def run_tethered(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command that cannot outlive this process. A signal gives the status 128 or more."""
    theirs, ours = os.pipe()
    with open(theirs, "rb") as far_end, open(ours, "wb") as tether:
        _tethers.add(tether)
        try:
            return subprocess.run(
                ["/bin/sh", "-c", _TETHER, "fusetune", *command],
                stdin=far_end,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        finally:
            _tethers.discard(tether)


def kill_tethered() -> None:
    """Ends the commands that other threads are waiting for."""
    for tether in list(_tethers):
        tether.close()
