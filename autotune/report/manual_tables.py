"""The tables of the README and of docs/benchmarks.md, computed from one device's records."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from autotune.bench.varying import BACKENDS
from autotune.bench.varying_runner import Attention
from autotune.report.speed_plot import LEAST_MEGABYTES, MEMORY_BOUND
from autotune.report.summaries import PEERS, VARYING_FIGURES, geometric_mean, table, varying
from autotune.workloads import layers, llama_layer, models
from autotune.workloads.suites import suites
from autotune.workloads.varying import VARYING_JOBS

Table: TypeAlias = list[list[str]]  # the headings, and then the rows

# The columns of the tables that have a row for each workload, with their headings.
_MODEL_COLUMNS = {
    "inputs": "inputs",
    "fusetune_ms": "step, ms",
    "cold_ms": "cold",
    "eager_ms": "eager",
    "inductor_ms": "Inductor",
    "speed": "speed",
    "cold_speed": "cold speed",
    "cold_first_s": "cold first call, s",
    "inductor_first_s": "Inductor's",
    "fusetune_mb": "peak MB",
    "eager_mb": "eager's",
    "inductor_mb": "Inductor's",
    "fused_percent": "fused, %",
}
_REPLAY_COLUMNS = {
    "inputs": "inputs",
    "fusetune_ms": "step, ms",
    "cold_ms": "cold",
    "no_replay_ms": "no replay",
    "eager_ms": "eager",
    "inductor_ms": "Inductor",
    "reduce_overhead_ms": "reduce-overhead",
    "replay_gain": "gain from replay",
    "graphs_speed": "speed against reduce-overhead",
}
_REPLAY_MEMORY_COLUMNS = {
    "fusetune_reserved_mb": "reserved MB",
    "no_replay_reserved_mb": "no replay",
    "reduce_overhead_reserved_mb": "reduce-overhead",
    "fusetune_mb": "allocated MB",
    "no_replay_mb": "no replay",
    "reduce_overhead_mb": "reduce-overhead",
}
_SECOND_PROCESS_COLUMNS = {
    "fusetune_second_s": "first step, s",
    "inductor_second_s": "Inductor's",
    "dynamo_second_s": "Dynamo's alone",
    "over_inductor": "over Inductor's",
    "over_dynamo": "over Dynamo's",
    "cold_first_s": "with empty caches",
}
_JOB_COLUMNS = {name: each for name, each in VARYING_FIGURES.items() if name != "settled_ms"}
_VISIT_COLUMNS = {
    "new_ms": "first visit, ms",
    "seen_ms": "second visit, ms",
    "settled_ms": "settled, ms",
    "second_pass_s": "second pass, s",
    "last_pass_s": "last pass, s",
    "reserved_mb": "reserved MB",
}
_BACKENDS = {"inductor": "Inductor", "no_replay": "no replay", "reduce_overhead": "reduce-overhead"}
_TIMES = PEERS | {"cold_us": "cold"}
_MEMORY_COLUMNS = {
    "megabytes": "MB",
    **_TIMES,
    "limit_us": "copy",
    "over_limit": "over the copy",
    "speed": "speed",
}
_MATMUL_COLUMNS = {**_TIMES, "limit_us": "bare", "over_limit": "over bare", "speed": "speed"}
_MODULE_COLUMNS = {
    "description": "inputs",
    **PEERS,
    "matmuls_us": "bare",
    "over_matmuls": "over bare",
    "cudnn_us": "cuDNN",
    "flash_us": "flash",
    "efficient_us": "efficient",
    "speed": "speed",
    "sdpa_speed": "against SDPA",
}
_INDEXED = (
    "scan",
    "selection",
    "scatter",
    "pool",
    "resampling",
    "depthwise",
    "rearrangement",
    "optimizer",
)
_WITH_KERNELS = ("matmul_awkward", "matmul_generated", "matmul_float8", "matmul_grouped")
_LOSSES = {"rule": "the rule", "shapes": "withheld shapes", "workloads": "withheld workloads"}


def manual_tables(folder: Path) -> dict[str, Table]:
    """Each table by its name. A suite's own table has the suite's name."""
    kernels, all_steps = _kernel_records(folder), _model_records(folder)
    steps = all_steps[all_steps.index.isin([each.name for each in models.LARGE_BATCHES])]
    replayed = all_steps.dropna(subset=["no_replay_ms", "reduce_overhead_ms"], how="all")
    restarted = all_steps.dropna(subset=["fusetune_second_s"])
    runs, (chains, modules) = _varying_records(folder), _layer_records(folder)
    names = {suite: [each.name for each in workloads] for suite, workloads in suites().items()}
    names[llama_layer.SUITE] = list(llama_layer.LAYERS)
    of = {
        suite: kernels.loc[[n for n in own if n in kernels.index]] for suite, own in names.items()
    }
    large = pd.concat([of[suite] for suite in MEMORY_BOUND])
    large = large[large["megabytes"] >= LEAST_MEGABYTES]
    bare = {suite: of[suite] for suite in ("matmul", "matmul_backward", "matmul_general")}
    fused = {
        suite: of[suite]
        for suite in ("epilogue", "epilogue_few_tokens", "matmul_int8", "matmul_int4")
    }
    with_kernels = {"implementation": "runs", **_MATMUL_COLUMNS}
    return {
        "headline": _headline(steps, large, of["epilogue"], chains),
        "models": _by_workload(steps, _MODEL_COLUMNS),
        "models_summary": _models_summary(steps),
        "models_replay": _by_workload(replayed, _REPLAY_COLUMNS),
        "models_replay_memory": _by_workload(replayed, _REPLAY_MEMORY_COLUMNS),
        "models_second_process": _by_workload(restarted, _SECOND_PROCESS_COLUMNS),
        "models_varying": _by_run(runs, _JOB_COLUMNS | {"late_graphs": "late graphs"}),
        "models_visits": _by_run([run for run in runs if run["settled_ms"] > 0], _VISIT_COLUMNS),
        "memory_summary": _memory_summary(large),
        **{suite: _by_workload(of[suite], _MEMORY_COLUMNS) for suite in (*MEMORY_BOUND, *_INDEXED)},
        "awkward": _by_workload(of["awkward"], _MEMORY_COLUMNS),
        "layers": _chains_summary(chains),
        **{suite: _by_workload(own, _MODULE_COLUMNS) for suite, own in modules.items()},
        "attention_summary": _attention_summary(modules[layers.ATTENTION_SUITE]),
        "indexed_summary": _suites_summary({suite: of[suite] for suite in _INDEXED}),
        "matmul_summary": _matmul_summary(fused | bare | {"all bare": pd.concat(bare.values())}),
        **{s: _by_workload(of[s], _MATMUL_COLUMNS) for s in (*fused, llama_layer.SUITE)},
        **{s: _by_workload(of[s], with_kernels) for s in _WITH_KERNELS},
        "host_time": _host_time(kernels.drop(index=of[llama_layer.SUITE].index)),
        "learned": _learned(folder),
    }


def _kernel_records(folder: Path) -> pd.DataFrame:
    hosts = [f"{each}_host_us" for each in ("fusetune", "eager", "inductor")]
    numbers = ["megabytes", "limit_us", "over_limit", *PEERS, *hosts]
    texts = ["workload", "implementation", "limit"]
    rows = table(folder / "bench.csv", texts, numbers).set_index("workload")
    peers = [column for column in PEERS if column not in ("fusetune_us", "cold_us")]
    rows["speed"] = rows[peers].min(axis=1) / rows["fusetune_us"]
    rows["better_inductor_us"] = rows[["inductor_us", "max_autotune_us"]].min(axis=1)
    rows["cold_over_limit"] = rows["cold_us"].fillna(rows["fusetune_us"]) / rows["limit_us"]
    return rows


def _model_records(folder: Path) -> pd.DataFrame:
    shown = _MODEL_COLUMNS | _REPLAY_COLUMNS | _REPLAY_MEMORY_COLUMNS | _SECOND_PROCESS_COLUMNS
    numbers = [*(column for column in shown if column != "inputs"), "cold_mb", "fused_share"]
    rows = table(folder / "models.csv", ["workload", "inputs"], numbers).set_index("workload")
    rows["replay_gain"] = rows["no_replay_ms"] / rows["fusetune_ms"]
    rows["graphs_speed"] = rows["reduce_overhead_ms"] / rows["fusetune_ms"]
    rows["over_inductor"] = rows["fusetune_second_s"] / rows["inductor_second_s"]
    rows["over_dynamo"] = rows["fusetune_second_s"] / rows["dynamo_second_s"]
    rows["cold_speed"] = rows["inductor_ms"] / rows["cold_ms"]
    rows["fused_percent"] = 100 * rows["fused_share"]
    return rows.loc[[name for name in models.MODELS if name in rows.index]]


def _layer_records(folder: Path) -> tuple[dict[str, pd.DataFrame], dict[str, pd.DataFrame]]:
    """The chains of each kind that has any, and the modules of each suite."""
    texts = ["workload", "description", "has_convolution"]
    numbers = ["speed", "eager_speed", "matmuls_us", "over_matmuls", *PEERS]
    numbers += ["cudnn_us", "flash_us", "efficient_us", "sdpa_speed"]
    rows = table(folder / "layers.csv", texts, numbers).set_index("workload")
    chains = rows[rows.index.map(lambda name: name.startswith(layers.SUITE)).astype(bool)]
    convolves = chains["has_convolution"] == "True"
    kinds = {"with convolutions": chains[convolves], "without convolutions": chains[~convolves]}
    modules = {
        suite: rows.loc[[name for name in layers.subjects_named(suite, 0) if name in rows.index]]
        for suite in layers.MODULES
    }
    return {kind: own for kind, own in kinds.items() if len(own)}, modules


def _chains_summary(chains: Mapping[str, pd.DataFrame]) -> Table:
    rows = [["chains", "count", "speed against Inductor", "below 0.95", "below 0.8", "least"]]
    rows[0] += ["against eager", "least"]
    for kind, own in chains.items():
        speeds, eager = own["speed"], own["eager_speed"]
        slower = (str(sum(speeds < limit)) for limit in (0.95, 0.8))
        means = _mean(speeds), *slower, _cell(speeds.min()), _mean(eager), _cell(eager.min())
        rows.append([kind, str(len(own)), *means])
    return rows


def _attention_summary(rows: pd.DataFrame) -> Table:
    kinds = rows.index.map(lambda name: name.split("/")[1].partition("_")[0])
    rows = rows.assign(unplanned_speed=rows["efficient_us"] / rows["fusetune_us"])
    peers = {
        "the five variants, against FlexAttention": (layers.FLEX_KINDS, "speed"),
        "plain and causal, against SDPA's best kernel": (("plain", "causal"), "sdpa_speed"),
        "padded, against SDPA's best kernel": (("padded",), "sdpa_speed"),
        "padded, against its best that does not plan": (("padded",), "unplanned_speed"),
    }
    found = [["speed", "forward", "least", "with gradients", "least"]]
    for name, (wanted, column) in peers.items():
        own = rows[kinds.isin(wanted)][column].dropna()
        speeds = [own[[each.endswith(mode) for each in own.index]] for mode in layers.MODES]
        if all(map(len, speeds)):
            found.append([name, *(c for each in speeds for c in (_mean(each), _cell(each.min())))])
    return found


def _by_workload(rows: pd.DataFrame, columns: Mapping[str, str]) -> Table:
    """A row for each workload. A column in which nothing was measured is left out."""
    shown = [column for column in columns if rows[column].notna().any()]
    body = ([f"`{name}`", *map(_cell, row[shown])] for name, row in rows.iterrows())
    return [["workload", *(columns[column] for column in shown)], *body]


def _headline(
    steps: pd.DataFrame,
    large: pd.DataFrame,
    epilogues: pd.DataFrame,
    chains: Mapping[str, pd.DataFrame],
) -> Table:
    cold = "{}, or {} before CUTLASS is built".format
    return [
        ["untuned on an H100, as [geometric means](docs/benchmarks.md)", "fusetune", "Inductor"],
        [
            f"{len(steps)} steps of GPT-2, BERT, Llama, Mixtral, ViT and ResNet-50: speed",
            cold(_mean(steps["speed"]), _mean(steps["cold_speed"])),
            "1",
        ],
        [
            "their first calls, with empty caches: time",
            _mean(steps["cold_first_s"] / steps["inductor_first_s"]),
            "1",
        ],
        *(
            [f"{len(own)} random chains of layers {kind}: speed", _mean(own["speed"]), "1"]
            for kind, own in chains.items()
        ),
        [
            f"{len(large)} memory-bound workloads of {LEAST_MEGABYTES} MB or more: time over a "
            "copy's",
            _mean(large["over_limit"]),
            _mean(large["better_inductor_us"] / large["limit_us"]),
        ],
        [
            f"{len(epilogues)} matmuls with an epilogue: time over cuBLAS's bare matmul",
            cold(_mean(epilogues["over_limit"]), _mean(epilogues["cold_over_limit"])),
            _mean(epilogues["better_inductor_us"] / epilogues["limit_us"]),
        ],
    ]


def _models_summary(steps: pd.DataFrame) -> Table:
    costs = {
        "time of a cold first call": steps["cold_first_s"] / steps["inductor_first_s"],
        "peak memory": steps["fusetune_mb"] / steps["inductor_mb"],
        "peak memory when cold": steps["cold_mb"] / steps["inductor_mb"],
    }
    speeds = {"speed": steps["speed"], "cold speed": steps["cold_speed"]}
    return [
        ["beside Inductor", "geometric mean", "worst"],
        *([name, _mean(ratios), _cell(ratios.min())] for name, ratios in speeds.items()),
        *([name, _mean(ratios), _cell(ratios.max())] for name, ratios in costs.items()),
    ]


def _varying_records(folder: Path) -> list[pd.Series[Any]]:
    """Each run of a varying job, other than a shortened or a small one."""
    records = {
        (r["workload"], r["attention"], r["backend"]): r for _, r in varying(folder).iterrows()
    }
    keys = itertools.product(VARYING_JOBS, Attention, BACKENDS)
    runs = (records[key] for key in keys if key in records)
    return [run for run in runs if run["inputs"] == VARYING_JOBS[run["workload"]].summary]


def _by_run(runs: Iterable[pd.Series[Any]], columns: Mapping[str, str]) -> Table:
    rows = [["workload", "attention", "backend", *columns.values()]]
    for run in runs:
        backend = _BACKENDS.get(run["backend"], run["backend"])
        cells = (
            f"{run[each]:.0f}" if each == "late_graphs" else _cell(run[each]) for each in columns
        )
        rows.append([f"`{run['workload']}`", f"`{run['attention']}`", backend, *cells])
    return rows


def _memory_summary(large: pd.DataFrame) -> Table:
    speeds = large["better_inductor_us"] / large["fusetune_us"]
    return [
        [f"the {len(large)} of at least {LEAST_MEGABYTES} MB", "geometric mean", "worst"],
        ["time over the copy", _mean(large["over_limit"]), _cell(large["over_limit"].max())],
        ["speed against Inductor's better mode", _mean(speeds), _cell(speeds.min())],
    ]


def _suites_summary(groups: Mapping[str, pd.DataFrame]) -> Table:
    headings = [
        "suite",
        "workloads",
        "over the copy",
        "most",
        "speed against Inductor",
        "least",
        "against eager",
        "least",
    ]
    rows = [headings]
    for name, own in (
        {f"`{n}`": own for n, own in groups.items()} | {"all": pd.concat(groups.values())}
    ).items():
        speeds = [own[peer] / own["fusetune_us"] for peer in ("better_inductor_us", "eager_us")]
        cells = (cell for each in speeds for cell in (_mean(each), _cell(each.min())))
        over = own["over_limit"]
        rows += [[name, str(len(own)), _mean(over), _cell(over.max()), *cells]] * bool(len(own))
    return rows


def _matmul_summary(groups: Mapping[str, pd.DataFrame]) -> Table:
    headings = ["suite", "workloads", "on our kernels", "over bare", "least", "most", "cold"]
    rows = [
        [
            f"`{name}`" if name.isidentifier() else name,
            str(len(own)),
            str(sum(~own["implementation"].str.startswith("cuBLAS"))),
            _mean(own["over_limit"]),
            _cell(own["over_limit"].min()),
            _cell(own["over_limit"].max()),
            _mean(own["cold_over_limit"]),
            _mean(own["better_inductor_us"] / own["fusetune_us"]),
        ]
        for name, own in groups.items()
    ]
    return [[*headings, "Inductor over fusetune"], *rows]


def _host_time(kernels: pd.DataFrame) -> Table:
    is_library = kernels["implementation"].str.contains("cuBLAS")
    groups = {
        "a memory-bound workload": kernels[kernels["limit"] == "copy"],
        "a matmul on our kernels": kernels[(kernels["limit"] != "copy") & ~is_library],
        "a matmul on cuBLAS": kernels[is_library],
    }
    rows = [
        [
            name,
            str(len(own)),
            _cell(own["fusetune_host_us"].median()),
            _cell(own["fusetune_host_us"].max()),
            _cell(own["eager_host_us"].median()),
            _cell(own["inductor_host_us"].dropna().median()),
        ]
        for name, own in groups.items()
    ]
    headings = ["a warm call of", "workloads", "median", "most", "eager's median", "Inductor's"]
    return [headings, *rows]


def _learned(folder: Path) -> Table:
    caches, figures = {"": "", "_empty_cache": ", with an empty CUTLASS cache"}, ("mean", "p95")
    losses = [f"{loss}{cache}_{each}" for loss in _LOSSES for cache in caches for each in figures]
    records = table(folder / "learned.csv", ["scheduler"], ["problems", "exhausted", *losses])
    rows = [["scheduler", "problems", "with every candidate measured", *_LOSSES.values()]]
    for _, record in records.iterrows():
        counts = [f"{record[column]:,.0f}" for column in ("problems", "exhausted")]
        for cache, remark in caches.items():
            pairs = ([record[f"{loss}{cache}_{each}"] for each in figures] for loss in _LOSSES)
            cells = ["" if math.isnan(mean) else f"{mean:.1f}, {p95:.1f}" for mean, p95 in pairs]
            if any(cells):
                rows.append([f"`{record['scheduler']}`{remark}", *counts, *cells])
    return rows


def _mean(ratios: Iterable[float]) -> str:
    return _cell(geometric_mean(ratios))


def _cell(value: str | float) -> str:
    """Text as it is, and a number with about three digits."""
    if isinstance(value, str):
        return value
    return (
        "" if math.isnan(value) else f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"
    )
