"""The `autotune` command line.

Optuna and pandas are slow to import, so each command imports them only if it needs them.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune import display, placement
from autotune.bench.kernels import bench_kernels, print_comparisons
from autotune.bench.layers.printing import print_layers
from autotune.bench.layers.run import bench_layers
from autotune.bench.models import bench_models, print_steps
from autotune.bench.peers import Peer
from autotune.bench.settings import Settings as BenchSettings
from autotune.bench.stalls import COMPILING_STEPS
from autotune.bench.varying import VaryingOptions, bench_varying, print_varying
from autotune.bench.varying_runner import Attention
from autotune.build import build as build_kernels
from autotune.doctor import examine
from autotune.errors import RunError, UsageError
from autotune.placement import DeviceKind
from autotune.workloads import layers, llama_layer
from autotune.workloads.models import SUITE, Model, models_named
from autotune.workloads.resolve import resolve
from autotune.workloads.scripts import ScriptOptions
from autotune.workloads.suites import suites
from autotune.workloads.sweeps import SWEEPS
from autotune.workloads.varying import VaryingJob, varying_jobs_named
from autotune.workloads.workload import Workload
from compiler.errors import FusionError
from compiler.files import cache_directory, tuned_directory
from compiler.heuristics.space import format_params
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.explanation import explain as explain_plan

app = typer.Typer(
    help="Tunes and benchmarks fusetune's kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD...",
        help="A name from `autotune list`, a CSV of matmuls (columns M,N,K), or a Python script, "
        "whose own arguments follow `--`.",
    ),
]
Device = Annotated[DeviceKind | None, typer.Option(help="By default, a GPU if there is one.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="Where the records are kept.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For the data and the search.")]
TimeLimit = Annotated[
    float | None, typer.Option(min=0, metavar="SECONDS", help="For the whole run.")
]
Json = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]


@app.command()
def run(
    context: typer.Context,
    words: Words,
    device: Device = None,
    results: Results = Path("results"),
    trials: Annotated[
        int, typer.Option(min=1, help="Configurations per problem, counting those recorded.")
    ] = 32,
    time_limit: TimeLimit = None,
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="FUSETUNE_STORAGE",
            help="A database for Optuna's studies, which runs on other machines may share.",
        ),
    ] = None,
    jobs: Annotated[
        int, typer.Option(min=1, max=64, help="Problems at a time on each GPU, timed in turns.")
    ] = 1,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Tune, record every trial, and make the winners your parameters."""
    from autotune.tuning.lane import Settings
    from autotune.tuning.run import run as run_tuning

    settings = Settings(results, trials, seed, storage, _deadline(time_limit))
    if storage is not None:
        from autotune.tuning.studies import Database

        Database(storage)  # to refuse it before a script has run for minutes
    outcome = run_tuning(_workloads(context, words, device, time_limit), device, settings, jobs)
    if as_json:
        display.print_json(asdict(outcome))
    elif outcome.winners:
        display.print_table(
            ["workload", "trials", "default µs", "best µs", "gain", "scheduler", "params"],
            (
                [
                    w.workload,
                    w.trials,
                    w.default_us,
                    w.best_us,
                    w.gain,
                    w.scheduler,
                    format_params(w.params),
                ]
                for w in outcome.winners
            ),
        )
    if outcome.not_reached:
        display.say(f"the time ran out with {len(outcome.not_reached)} problems left: run it again")
    if outcome.failures:
        raise RunError("\n".join(outcome.failures))


@app.command()
def learn(
    device: Annotated[DeviceKind | None, typer.Option(help="By default, all recorded.")] = None,
    results: Results = Path("results"),
    rules: Annotated[int, typer.Option(min=0, help="How many of each model's to print.")] = 12,
    as_json: Json = False,
) -> None:
    """Turn the records into heuristics, and say how well they do on withheld shapes."""
    from autotune.learning import learn as learning
    from autotune.learning.printing import print_lessons

    on_host = None if device is None else device is DeviceKind.host
    lessons = list(learning.learn(learning.folders_in(results, on_host)))
    for lesson in lessons:
        learning.install(lesson)
    if not lessons:
        display.say(f"too few records in {results} to learn from: `autotune run` makes them")
    if as_json:
        texts = ([str(rule).strip() for rule in e.model.rules] if e.model else [] for e in lessons)
        display.print_json(
            [e.summary() | {"rules": t} for e, t in zip(lessons, texts, strict=True)]
        )
    else:
        print_lessons(lessons, rules)


@app.command()
def report(
    results: Results = Path("results"),
    benchmarks: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="More of pytest's saved runs to plot. By default, those in .benchmarks.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write report.html in the results folder."""
    from autotune.report.page import write_report

    path = write_report(results, benchmarks or Path(".benchmarks"))
    _tell({"report": str(path)}, str(path), as_json)


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="DIR...")],
    results: Results = Path("results"),
    as_json: Json = False,
) -> None:
    """Add other results folders' records to this one."""
    from autotune.records import share

    count = share.merge(sources, results)
    _tell({"trials": count}, f"{results} gained {count:,} trials", as_json)


@app.command()
def export(file: Path, results: Results = Path("results"), as_json: Json = False) -> None:
    """Write the winners of a results folder to one file."""
    from autotune.records import share

    count = share.export(results, file)
    _tell({"winners": count}, f"{file} has {count:,} winners", as_json)


@app.command("import")
def import_winners(file: Path, as_json: Json = False) -> None:
    """Make the winners in an exported file your parameters."""
    from autotune.records import share

    count = share.install(file)
    _tell({"winners": count}, f"{count:,} winners are now in {tuned_directory()}", as_json)


@app.command()
def bench(
    context: typer.Context,
    words: Words,
    device: Device = None,
    results: Results = Path("results"),
    peer: Annotated[
        list[Peer] | None,
        typer.Option(help="Time only this peer; may be repeated. By default, all."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each contender.")] = 15,
    jobs: Annotated[
        int,
        typer.Option(min=1, max=16, help="Workloads that compile at once. Each is timed alone."),
    ] = 1,
    lengths: Annotated[
        int | None,
        typer.Option(
            min=COMPILING_STEPS + 1, help="The most batches or prompts of a job whose lengths vary."
        ),
    ] = None,
    passes: Annotated[
        int, typer.Option(min=3, help="Visits to each length of a job whose lengths vary.")
    ] = 4,
    attention: Annotated[
        Attention, typer.Option(help="PyTorch's attention kernels in a job whose lengths vary.")
    ] = Attention.default,
    second_process: Annotated[
        bool,
        typer.Option(
            "--second-process", help="Also time a model's first step in a process with full caches."
        ),
    ] = False,
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Time fusetune beside PyTorch, Inductor, Liger-Kernel, cuBLASLt and the hardware's limit."""
    settings = BenchSettings(
        results,
        device,
        peer or list(Peer),
        rounds,
        jobs,
        seed,
        _deadline(time_limit),
        second_process,
    )
    models = list(dict.fromkeys(model for word in words for model in models_named(word)))
    varying = list(dict.fromkeys(job for word in words for job in varying_jobs_named(word)))
    for model in models:
        model.require()
    for job in varying:
        job.require()
    subjects = list(dict.fromkeys(name for w in words for name in layers.subjects_named(w, seed)))
    for name in subjects:
        layers.require(name)
    others = [
        word
        for word in words
        if not (models_named(word) or varying_jobs_named(word) or layers.subjects_named(word, seed))
    ]
    failures: list[str] = []
    rows = bench_kernels(
        _workloads(context, others, device, time_limit, wants_originals=True), settings, failures
    )
    steps = bench_models(models, settings, failures)
    runs = bench_varying(varying, VaryingOptions(lengths, passes, attention), settings, failures)
    modules = bench_layers(subjects, settings, failures)
    if as_json:
        display.print_json(
            [*map(asdict, rows), *map(asdict, steps), *map(asdict, runs), *map(asdict, modules)]
        )
    else:
        print_comparisons(rows)
        print_steps(steps)
        print_varying(runs)
        print_layers(modules)
    if failures:
        raise RunError("\n".join(failures))


@app.command()
def build(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD...]", help="By default, all that a call may choose."),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_90a", help="Build for this, whatever GPU is here.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Builds at a time. By default, one a core.")
    ] = None,
    time_limit: TimeLimit = None,
    as_json: Json = False,
) -> None:
    """Build ahead of time all that a script needs, or CUTLASS kernels, which need no GPU."""
    deadline = _deadline(time_limit)

    def find(awaited: list[Mainloop]) -> list[Workload]:
        left = None if time_limit is None else max(deadline - time.monotonic(), 0)
        return _workloads(context, words or [], None, left, awaited)

    report = build_kernels(find, arch, jobs, deadline)
    if as_json:
        display.print_json(asdict(report))
    elif report.built or report.already_built or report.not_reached:
        counts = f"{len(report.built)} mainloops built, {len(report.already_built)} already built"
        print(f"{counts}, and {report.linked} epilogues linked, in {cache_directory()}")
    elif not report.script_runs:
        print("nothing to build: CUTLASS takes no segment here, and `autotune explain` says why")
    if report.script_runs and not (as_json or report.not_reached):
        print(f"every kernel that it ran is in {cache_directory()}")
    if report.not_reached:
        display.say(f"the time ran out with {len(report.not_reached)} mainloops left: run it again")


@app.command()
def explain(
    context: typer.Context,
    words: Words,
    device: Device = None,
    source: Annotated[bool, typer.Option("--source", help="Print the CUDA C++ too.")] = False,
    as_json: Json = False,
) -> None:
    """Say how each workload would run, and why."""
    accounts = []
    for workload in _workloads(context, words, device, None):
        where = placement.place(workload, device).device
        explanation = explain_plan(workload.planned(where))
        segments = [
            {name: value for name, value in asdict(each).items() if not name.startswith("_")}
            for each in explanation.segments
        ]
        accounts.append(
            {"workload": workload.name, "device": explanation.device, "segments": segments}
        )
        if not as_json:
            sources = [each.source for each in explanation.segments if source and each.source]
            print(f"{workload.name}: {explanation}", *sources, sep="\n\n", end="\n\n")
    if as_json:
        display.print_json(accounts)


@app.command("list")
def list_suites(as_json: Json = False) -> None:
    """List the built-in suites and their workloads."""
    listed: dict[str, Sequence[Workload | Model | VaryingJob]] = {
        **suites(),
        llama_layer.SUITE: llama_layer.suite(),
        SUITE: [*models_named(SUITE), *varying_jobs_named(SUITE)],
    }
    if as_json:
        display.print_json({name: [w.name for w in suite] for name, suite in listed.items()})
        return
    rows = [[name, each.name, each.summary] for name, suite in listed.items() for each in suite]
    for name, counts in SWEEPS.items():
        rows.append(["sweep", name, f"{sum(counts.values()):,} at random sizes"])
    rows.append([layers.SUITE, "layers_SEED_NUMBER", f"{layers.CHAINS} random chains of layers"])
    for suite, names in layers.MODULES.items():
        rows += ([suite, name, "inference and training"] for name in names)
    display.print_table(["suite", "workload", "inputs"], rows)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say which devices, compilers and libraries were found, and how to get what is missing."""
    findings = examine()
    if as_json:
        display.print_json([asdict(finding) for finding in findings])
        return
    rows = ([f.name, "found" if f.found else "missing", f.needed_for, f.detail] for f in findings)
    display.print_table(["", "", "needed for", ""], rows)


def _tell(content: object, text: str, as_json: bool) -> None:
    if as_json:
        display.print_json(content)
    else:
        print(text)


def _deadline(time_limit: float | None) -> float:
    return math.inf if time_limit is None else time.monotonic() + time_limit


def _workloads(
    context: typer.Context,
    words: list[str],
    device: DeviceKind | None,
    time_limit: float | None,
    awaited: list[Mainloop] | None = None,
    wants_originals: bool = False,
) -> list[Workload]:
    placement.require(device)
    seconds = None if time_limit is None else time_limit / 2
    return resolve(
        words,
        ScriptOptions(context.obj or [], seconds, awaited, wants_originals),
        placement.uses_gpu(device),
    )


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    try:
        app(ours, prog_name="autotune", obj=arguments[len(ours) + 1 :])
    except (UsageError, RunError, FusionError, OSError, MemoryError) as error:
        display.say(f"autotune: {str(error) or type(error).__name__}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
