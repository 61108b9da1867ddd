"""Turns the command line's WORKLOAD words into workloads."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import UsageError
from autotune.workloads import llama_layer, models
from autotune.workloads.matmul_csv import read_matmul_csv
from autotune.workloads.scripts import script_workloads
from autotune.workloads.suites import suites
from autotune.workloads.sweeps import SWEEPS, sweep
from autotune.workloads.workload import Workload

_MADE_ON_DEMAND = (
    "sweep",
    *SWEEPS,
    models.SUITE,
    *models.MODELS,
    llama_layer.SUITE,
    *llama_layer.LAYERS,
)


def resolve(
    words: Sequence[str],
    script_arguments: Sequence[str] = (),
    script_seconds: float | None = None,
    on_gpu: bool = False,
) -> list[Workload]:
    built_in = suites() | {each.name: [each] for suite in suites().values() for each in suite}
    words = list(dict.fromkeys(each for w in words for each in (SWEEPS if w == "sweep" else [w])))
    for name in (name for name in SWEEPS if any(word.startswith(name) for word in words)):
        built_in |= {name: sweep(name)} | {each.name: [each] for each in sweep(name)}
    if not {llama_layer.SUITE, *llama_layer.LAYERS}.isdisjoint(words):
        layers = llama_layer.suite()
        built_in |= {llama_layer.SUITE: layers} | {each.name: [each] for each in layers}
    named = {word: models.models_named(word) for word in words}
    for word in words:  # all of them first, since a script may run for a long time
        for model in named[word]:
            model.require()
        if word not in built_in and not named[word]:
            _check_file(word, [*built_in, *_MADE_ON_DEMAND])
    if script_arguments and not any(Path(word).suffix.lower() == ".py" for word in words):
        raise UsageError("what follows `--` is for a script, and no script was named")
    workloads = []
    for word in words:
        if word in built_in:
            workloads += built_in[word]
        elif named[word]:
            for name in (model.name for model in named[word]):
                arguments = [name, "cuda" if on_gpu else "cpu"]
                workloads += script_workloads(Path(models.__file__), arguments, None, name)
        elif Path(word).suffix.lower() == ".py":
            workloads += script_workloads(Path(word), script_arguments, script_seconds)
        else:
            workloads += read_matmul_csv(Path(word))
    return workloads


def _check_file(word: str, known: Sequence[str]) -> None:
    path = Path(word)
    if path.suffix.lower() in (".py", ".csv", ".tsv", ".txt"):
        if not path.is_file():
            raise UsageError(f"there is no file {word}")
        return
    close = difflib.get_close_matches(word, known, n=1)
    raise UsageError(
        f"unknown workload {word!r}{f' (did you mean {close[0]}?)' if close else ''}: give a name "
        "from `autotune list`, a .csv of matmuls, or a .py script"
    )
