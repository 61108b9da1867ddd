"""The program of a second process, which times one model's first step from full caches.

    python -m autotune.bench.first_step MODEL DEVICE BACKEND

It builds the model and prints the seconds that this took, with the imports of PyTorch and the
model's library. After a line on standard input, it imports the backend, compiles and takes a step,
and prints those seconds. Nothing imports `compiler` before then, so that our import is counted.
"""

from __future__ import annotations

import os
import sys
import time

from autotune.bench.backends import compiled_by
from autotune.workloads.models import MODELS


def _main(name: str, device: str, backend: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    start = time.perf_counter()
    import torch

    wait = torch.get_device_module(device).synchronize
    instance = MODELS[name].make(device, is_small=device == "cpu")
    wait()
    torch.cuda.empty_cache()  # other processes share the GPU
    print(time.perf_counter() - start, file=answers, flush=True)
    if not sys.stdin.readline():  # the harness has gone
        return
    start = time.perf_counter()
    instance.step(compiled_by(backend, instance.module))
    wait()
    print(time.perf_counter() - start, file=answers, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
