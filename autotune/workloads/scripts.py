"""Finds a script's workloads by running it once, in a process of its own."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.display import say
from autotune.errors import UsageError
from autotune.workloads import capture
from autotune.workloads.supervise import run_script
from autotune.workloads.workload import Workload
from compiler.frontend.fuse.pickling import PickledOriginal
from compiler.heuristics.problem import HOST, Problem
from compiler.ir.graph import Fusion
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.arguments import Call
from compiler.runtime.build import background


@dataclass(frozen=True)
class ScriptOptions:
    """How a command runs the scripts that it is given."""

    arguments: Sequence[str] = ()
    seconds: float | None = None  # about the longest that each may run
    # If given, this gains the mainloops that their calls await, which are not built meanwhile.
    awaited: list[Mainloop] | None = None
    wants_originals: bool = False  # which are the workloads' peers


def script_workloads(
    path: Path, options: ScriptOptions, label: str | None = None
) -> list[Workload]:
    """Runs a script, and returns a workload for each distinct call that its fusions got."""
    with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
        (record := Path(folder, capture.CALLS)).touch()
        environment = {} if options.awaited is None else {background.SETTING: "0"}
        environment[capture.WANTS_ORIGINALS] = "1" * options.wants_originals
        status = run_script(Path(folder), path, options.arguments, options.seconds, environment)
        items = list(_read(record))
    for failure in (item for item in items if isinstance(item, str)):
        if status is not None:
            raise UsageError(f"the script {path} {failure}")
        say(f"as it ended, the script {path} {failure}")
    if status:
        raise UsageError(f"the script {path} exited with status {status}")
    if options.awaited is not None:
        options.awaited.extend(item for item in items if isinstance(item, Mainloop))

    workloads: dict[object, Workload] = {}
    for fusion, call, pickled in (item for item in items if isinstance(item, tuple)):
        name = f"{label or path.name}:{len(workloads)}"
        workload = Workload(
            name,
            fusion,
            call.arguments,
            library=call.library,
            allows_tf32=call.allows_tf32,
            original=pickled,
        )
        key = Problem(workload.concretized(), HOST).key, call.library
        known = workloads.get(key, workload)
        workloads[key] = replace(known, uses=known.uses + call.uses)
    if not workloads:
        raise UsageError(f"the script {path} executed no fusion, so there is nothing to measure")
    return list(workloads.values())


def _read(
    record: Path,
) -> Iterator[tuple[Fusion, Call, PickledOriginal | str | None] | Mainloop | str]:
    with record.open("rb") as file:
        try:
            while True:
                yield pickle.load(file)
        except (EOFError, pickle.UnpicklingError):  # the second, if it was killed while writing
            return
