"""Turns the command line's WORKLOAD words into workloads."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import UsageError
from autotune.workloads import layers, llama_layer, models, varying
from autotune.workloads.matmul_csv import read_matmul_csv
from autotune.workloads.scripts import ScriptOptions, script_workloads
from autotune.workloads.suites import suites
from autotune.workloads.sweeps import SWEEPS, sweep
from autotune.workloads.workload import Workload

# These take long to make, so each is made only if a word names it.
_ON_DEMAND = ("sweep", *SWEEPS, llama_layer.SUITE, *llama_layer.LAYERS)
_PLAINLY = ScriptOptions()


def resolve(
    words: Sequence[str], scripts: ScriptOptions = _PLAINLY, on_gpu: bool = False
) -> list[Workload]:
    """The workloads that the words name. Any script is run, and so is a step of any model."""
    words = list(dict.fromkeys(each for w in words for each in (SWEEPS if w == "sweep" else [w])))
    built_in, sources = _built_in(words), [_source_of(word)[0] for word in words]
    for source in sources:  # all of them first, since a script may run for a long time
        _check(source, [*built_in])
    if scripts.arguments and not any(map(_is_script, sources)):
        raise UsageError("what follows `--` is for a script, and no script was named")

    @functools.cache
    def workloads_of(source: str) -> list[Workload]:
        if source in built_in:
            return built_in[source]
        if named := models.models_named(source):
            return _in_steps(Path(models.__file__), [m.name for m in named], scripts, on_gpu)
        if subjects := layers.subjects_named(source, seed=0):
            return _in_steps(
                Path(layers.__file__).with_name("__main__.py"), subjects, scripts, on_gpu
            )
        if _is_script(source):
            return script_workloads(Path(source), scripts)
        return read_matmul_csv(Path(source))

    workloads = []
    for source, number in map(_source_of, words):
        found = workloads_of(source)
        if number is not None and number >= len(found):
            raise UsageError(f"{source} has {len(found)} workloads, from 0, and none is {number}")
        workloads += found if number is None else [found[number]]
    return workloads


def _built_in(words: Sequence[str]) -> dict[str, list[Workload]]:
    """Each suite and each of its workloads, by name."""
    named = dict(suites())
    named |= {name: sweep(name) for name in SWEEPS if any(w.startswith(name) for w in words)}
    if not {llama_layer.SUITE, *llama_layer.LAYERS}.isdisjoint(words):
        named[llama_layer.SUITE] = llama_layer.suite()
    return named | {each.name: [each] for suite in named.values() for each in suite}


def _source_of(word: str) -> tuple[str, int | None]:
    """Splits a word into its source and any number: `train.py:2` is a script's third workload."""
    found = re.fullmatch(r"(.+):([0-9]{1,9})", word)
    is_numbered = found is not None and (
        _is_script(found[1])
        or found[1] in models.MODELS
        or layers.subjects_named(found[1], seed=0) == [found[1]]
    )
    return (found[1], int(found[2])) if found and is_numbered else (word, None)


def _is_script(source: str) -> bool:
    return Path(source).suffix.lower() == ".py"


def _in_steps(
    script: Path, names: Sequence[str], scripts: ScriptOptions, on_gpu: bool
) -> list[Workload]:
    """The fusions in a step of each named module, which `script` runs."""
    workloads = []
    for name in names:
        options = replace(scripts, arguments=[name, "cuda" if on_gpu else "cpu"], seconds=None)
        workloads += script_workloads(script, options, name)
    return workloads


def _check(source: str, built_in: Sequence[str]) -> None:
    for model in (named := models.models_named(source)):
        model.require()
    if source == layers.SUITE:
        raise UsageError(f"{source} as a whole can only be timed: name one chain, as in layers_0_7")
    for name in (subjects := layers.subjects_named(source, seed=0)):
        layers.require(name)
    if named or subjects or source in built_in:
        return
    if varying.varying_jobs_named(source):
        raise UsageError(
            f"{source} has no fixed sizes, so it can only be timed: run `autotune bench {source}`"
        )
    if Path(source).suffix.lower() in (".py", ".csv", ".tsv", ".txt"):
        if not Path(source).is_file():
            raise UsageError(f"there is no file {source}")
        return
    known = [*built_in, *_ON_DEMAND, *models.GROUPS, *models.MODELS]
    known += [layers.SUITE, *layers.MODULES, *layers.OURS]
    known += [varying.SUITE, *varying.VARYING_JOBS]
    close = difflib.get_close_matches(source, known, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    raise UsageError(
        f"unknown workload {source!r}{hint}: give a name from `autotune list`, a .csv of matmuls, "
        "or a .py script"
    )
