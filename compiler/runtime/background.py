"""Builds CUTLASS mainloops in processes of their own, which outlive the one that wanted them.

python -m compiler.runtime.background '["bfloat16", "TN", 128, 256, 64, 2, 1, "cooperative", 0]'
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from dataclasses import astuple
from pathlib import Path

from filelock import FileLock, Timeout

from compiler.errors import FusionError, ToolchainError
from compiler.files import write_atomically
from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.matmul_cutlass.tiles import Tile
from compiler.runtime.cache import is_writable, lock_path
from compiler.runtime.processes import module_command, same_packages
from compiler.runtime.recipes import mainloop_recipe
from compiler.runtime.toolchains import cuda_headers, nvrtc_version

SETTING = "FUSETUNE_BACKGROUND_BUILDS"
_CORES_A_BUILD = 4  # so that most of the machine is left alone

_started: set[Path] = set()


def why_not_started() -> str | None:
    if os.environ.get(SETTING, "").strip().lower() in ("0", "false", "no", "off"):
        return f"{SETTING} turns background builds off"
    try:
        nvrtc_version(), cuda_headers()
    except ToolchainError as error:
        return str(error)
    return None if is_writable() else "the kernel cache cannot be written"


def outlook(mainloop: Mainloop) -> str:
    """What will become of a mainloop that is not built, for `explain`."""
    if reason := why_not_started():
        return f"`autotune build` builds it, and a call does not, because {reason}"
    log = _log_path(mainloop)
    failure = f" (the last such build failed: see {log})" if log.exists() else ""
    return f"a call starts its build in the background, for the next process{failure}"


def start(mainloop: Mainloop) -> None:
    if (log := _log_path(mainloop)) in _started or why_not_started():
        return
    _started.add(log)
    request = json.dumps([mainloop.dtype.value, mainloop.layout, *astuple(mainloop.tile)])
    try:
        process = subprocess.Popen(
            [*module_command(__name__), request],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=same_packages(),
            start_new_session=True,
        )
    except OSError as error:
        write_atomically(log, str(error).encode())
    else:
        threading.Thread(target=process.wait, daemon=True).start()  # or it would stay a zombie


def _log_path(mainloop: Mainloop) -> Path:
    return lock_path(f"{mainloop_recipe(mainloop).file_name}.log")


def _build(request: str) -> None:
    os.nice(19)
    dtype, layout, *tile = json.loads(request)
    mainloop = Mainloop(DataType(dtype), layout, Tile(*tile))
    recipe, log = mainloop_recipe(mainloop), _log_path(mainloop)
    queue = int(recipe.file_name[:8], 16) % max((os.cpu_count() or 1) // _CORES_A_BUILD, 1)
    try:
        with FileLock(log.with_suffix(".queued"), timeout=0), FileLock(lock_path(f"queue{queue}")):
            recipe.fetch()
    except Timeout:
        return  # another process has asked for it already
    except (FusionError, OSError) as error:
        write_atomically(log, str(error).encode())


if __name__ == "__main__":
    _build(sys.argv[1])
