"""Runs a user's script in this process, and writes down each new call that its fusions get.

    python -m autotune.workloads.capture RECORD SCRIPT [ARGUMENT...]

RECORD receives a series of pickles: a (fusion, call) pair for each call, and a string if the script
fails.
"""

from __future__ import annotations

import os
import pickle
import runpy
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import compiler
from compiler import counters
from compiler.ir.graph import Fusion
from compiler.passes.concretize import ArraySpec
from compiler.runtime.arguments import Call
from compiler.runtime.executor import OBSERVERS

REPEATING_SECONDS = 10  # a script that only repeats known calls for this long is stopped
IDLE_SECONDS = 120  # and so is one that has made some calls, and then none for this long
STOPPED = 75  # the exit status that says so
_NVFUSER = ("nvfuser_direct", "nvfuser")  # a script that imports one of these gets `compiler`


class _Recorder:
    def __init__(self, record: BinaryIO) -> None:
        self._record = record
        self._lock = threading.Lock()
        self._last_news: float | None = None

    def write(self, item: object) -> None:
        with self._lock:
            self._record.write(pickle.dumps(item))
            self._record.flush()

    def observe(self, fusion: Fusion, call: Call) -> None:
        self.write((fusion, replace(call, arguments=tuple(map(_portable, call.arguments)))))
        self._last_news = time.monotonic()

    def stop_when_nothing_is_new(self) -> None:
        while True:
            launches = counters().launches
            time.sleep(0.5)
            patience = REPEATING_SECONDS if counters().launches > launches else IDLE_SECONDS
            if self._last_news is not None and time.monotonic() - self._last_news > patience:
                with self._lock:
                    os._exit(STOPPED)


def _portable(argument: object) -> object:
    """Without the script's own classes. What only the trace saw is in the graph by now."""
    if isinstance(argument, complex):
        return complex(argument)
    if isinstance(argument, int | float):
        return float(argument) if isinstance(argument, float) else int(argument)
    return argument if isinstance(argument, ArraySpec) else None


def _describe(error: BaseException, script: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == script]
    where = f" at line {lines[-1]}" if lines else ""
    return f"failed{where} with {type(error).__name__}: {error}"


def main(record_path: str, script: str, *arguments: str) -> None:
    with open(record_path, "wb") as record:
        recorder = _Recorder(record)
        OBSERVERS.append(recorder.observe)
        threading.Thread(target=recorder.stop_when_nothing_is_new, daemon=True).start()
        for name in _NVFUSER:
            sys.modules.update({name: compiler, f"{name}.pytorch_utils": compiler.pytorch_utils})
        sys.argv = [script, *arguments]
        sys.path.insert(0, str(Path(script).resolve().parent))
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception as error:
            recorder.write(_describe(error, script))
        except KeyboardInterrupt:  # the command got it too
            sys.exit(130)


if __name__ == "__main__":
    main(*sys.argv[1:])
