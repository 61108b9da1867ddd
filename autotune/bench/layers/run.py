"""Deals the subjects to processes, which compile side by side and take turns to be timed."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict

from autotune import display
from autotune.bench.layers.rig import LayerComparison, LayerRig
from autotune.bench.settings import Settings
from autotune.errors import described
from autotune.placement import uses_gpu
from autotune.records.folder import Records
from autotune.remote import Remote, at_once
from compiler.heuristics.problem import HOST
from compiler.runtime.build import background
from compiler.runtime.cuda import cuda_device


def bench_layers(
    names: Sequence[str], settings: Settings, failures: list[str]
) -> list[LayerComparison]:
    """Times each subject, and adds a message to `failures` for any that cannot be timed.

    Each row is written to `layers.csv` as soon as it is known.
    """
    if not names:
        return []
    on_gpu, waiting, rows = uses_gpu(settings.device), deque(names), dict[str, LayerComparison]()
    records = Records(settings.results, cuda_device(0).target if on_gpu else HOST)
    create = functools.partial(LayerRig, on_gpu, settings.peers, settings.rounds)
    # The jobs use the cores, so neither compiler may start more processes.
    environment = {background.SETTING: "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    running = ExitStack()

    def started() -> Remote[LayerRig]:
        running.callback((rig := Remote(create, environment)).stop)
        return rig

    def work() -> None:
        rig = None
        while waiting and (not rows or time.monotonic() < settings.deadline):
            name, rig = waiting.popleft(), rig or started()
            display.say(f"[{len(names) - len(waiting)}/{len(names)}] {name}")
            try:
                rows[name] = rig.call(None, LayerRig.compare, name)
            except Exception as error:  # which may have left the GPU's context unusable
                failures.append(f"{name}: {described(error)}")
                rig.stop()
                rig = None
            else:
                stored = {key: v for key, v in asdict(rows[name]).items() if key != "kernels"}
                records.update_table("layers", "workload", stored)

    with running:
        running.callback(waiting.clear)
        at_once([work] * min(settings.jobs, len(names)))
        if waiting:
            display.say(f"the time ran out with {len(waiting)} modules left")
    return [rows[name] for name in names if name in rows]
