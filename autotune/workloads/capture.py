"""Runs a user's script in this process, and writes down each new call that its fusions get.

    python -m autotune.workloads.capture FOLDER PIPE DEADLINE SCRIPT [ARGUMENT...]

It leaves the files that are named below in FOLDER. The file descriptor PIPE closes when the command
has ended, and DEADLINE is a time of `time.monotonic`.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import compiler
from compiler.frontend.fuse.pickling import PickledOriginal
from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Fusion
from compiler.runtime.arguments import Call
from compiler.runtime.build.background import REQUEST_OBSERVERS
from compiler.runtime.plan_cache import BEFORE_CALLS, OBSERVERS

# Pickles: (fusion, call, its pickled original) for each new call, each mainloop that a call awaits,
# and a string if the script fails.
CALLS = "calls"
LAST_CALL = "last_call"  # touched at the script's calls, until it is stopped
STOPPED = "stopped"  # says why
WANTS_ORIGINALS = "FUSETUNE_CAPTURE_ORIGINALS"  # a variable that the command sets

REPEATING_SECONDS = 10  # a script that only repeats known calls for this long is stopped
GRACE_SECONDS = 120  # for a script to end in, once it has been interrupted
OUT_OF_TIME = "at half the time limit"
_NVFUSER = ("nvfuser_direct", "nvfuser")  # a script that imports one of these gets `compiler`


class _Recorder:
    """Writes down a script's new calls, and stops the script once it shows nothing new."""

    def __init__(self, folder: Path, deadline: float, home: str) -> None:
        self._home = home if os.environ.pop(WANTS_ORIGINALS, None) else None
        self._folder, self._deadline, self._lock = folder, deadline, threading.Lock()
        self._is_new, self._is_stopped, self._last_touch = False, False, -1.0
        self._first_repeat: float | None = None  # since the last new call

    def write(self, item: object) -> None:
        with self._lock, (self._folder / CALLS).open("ab") as record:
            record.write(pickle.dumps(item))

    def observe(self, fusion: Fusion, call: Call) -> None:
        arguments = tuple(map(_portable, call.arguments))
        pickled = (
            PickledOriginal.of(call.original, self._home) if call.original and self._home else None
        )
        self.write((fusion, replace(call, arguments=arguments, classes=(), original=None), pickled))
        self._is_new, self._first_repeat = True, None

    def before_call(self) -> None:
        now = time.monotonic()
        if not self._is_stopped:
            if now > self._last_touch + 1:
                self._last_touch = now
                (self._folder / LAST_CALL).touch()
            if not self._is_new and self._first_repeat is None:
                self._first_repeat = now
            self._is_new = False
            if reason := self._why_stop(now):
                self._is_stopped = True
                (self._folder / STOPPED).write_text(reason)
        if self._is_stopped and not _is_cleaning_up():
            raise SystemExit  # so it stops between its own steps, and its `finally` blocks run

    def _why_stop(self, now: float) -> str | None:
        if now - (self._first_repeat or now) > REPEATING_SECONDS:
            return "which was showing nothing new"
        return OUT_OF_TIME if now > self._deadline else None


def _is_cleaning_up() -> bool:
    """Whether this thread is in a `finally` or an `except` block, which should run to its end."""
    return sys.exception() is not None


def _end_with_the_command(pipe: int) -> None:
    os.read(pipe, 1)  # nothing is ever written, so this returns when the command has been killed
    os.killpg(0, signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _portable(argument: object) -> object:
    """An argument without the script's own classes, so that another process can unpickle it.

    Anything but a number or an array becomes None, since the trace has put its effect in the graph.
    """
    if isinstance(argument, complex):
        return complex(argument)
    if isinstance(argument, int | float):
        return float(argument) if isinstance(argument, float) else int(argument)
    return argument if isinstance(argument, ArraySpec) else None


def _describe(error: BaseException, script: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == script]
    where = f" at line {lines[-1]}" if lines else ""
    return f"failed{where} with {type(error).__name__}: {error}"


def _make_way_for(folder: str) -> None:
    """Let the script import what lies beside it, as it would if Python ran it."""
    sys.path.insert(0, folder)
    if (own := PathFinder.find_spec("autotune", [folder])) and own.origin:
        for name in [each for each in sys.modules if each.partition(".")[0] == "autotune"]:
            del sys.modules[name]
    own = PathFinder.find_spec("compiler", [folder])
    if own and own.origin and not Path(own.origin).samefile(compiler.__file__):
        raise ImportError(f"{own.origin} hides fusetune's own package `compiler`: rename it")
    for name in _NVFUSER:
        sys.modules.update({name: compiler, f"{name}.pytorch_utils": compiler.pytorch_utils})


def _run_as_main(script: str) -> None:
    """Runs a script as `__main__`.

    Unlike `runpy`, it leaves the module in place, for exit handlers that pickle its classes.
    """
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec", dont_inherit=True), vars(module))


def main(folder: str, pipe: str, deadline: str, script: str, *arguments: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job ignores
    threading.Thread(target=_end_with_the_command, args=[int(pipe)], daemon=True).start()
    home = str(Path(script).resolve().parent)
    recorder = _Recorder(Path(folder), float(deadline), home)
    OBSERVERS.append(recorder.observe)
    REQUEST_OBSERVERS.append(recorder.write)
    BEFORE_CALLS.append(recorder.before_call)
    sys.argv = [script, *arguments]
    try:
        _make_way_for(home)
        _run_as_main(script)
    except Exception as error:
        recorder.write(_describe(error, script))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        atexit.register(BEFORE_CALLS.clear)  # which runs before the script's own handlers


if __name__ == "__main__":
    main(*sys.argv[1:])
