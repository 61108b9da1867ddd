import functools
import math
import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
import torch

from autotune.bench import comparison, kernels, peers
from autotune.bench.settings import Settings
from autotune.errors import RunError
from autotune.placement import DeviceKind, Placement
from autotune.workloads import projections
from autotune.workloads.resolve import resolve
from autotune.workloads.workload import Workload, dense
from compiler.runtime.arrays import PyTorch
from compiler.runtime.host import HostDevice
from tests.matmul_cutlass.stand_in import HopperStandIn


def test_bench_times_the_peer_and_the_limit_and_keeps_a_table(autotune):
    for name in ("demo_silu_gate", "demo_matmul", "demo_silu_gate"):
        assert autotune("bench", name, "--peer", "eager", "--device", "host")[0] == 0
    table = pd.read_csv("results/host/bench.csv")
    assert list(table.limit) == ["copy", "BLAS"]
    elements = [3 * 1024**2, 64 * 256 + 256 * 128 + 64 * 128]
    assert list(table.megabytes) == pytest.approx([2e-6 * each for each in elements], rel=1e-3)
    assert (table[["fusetune_us", "eager_us", "limit_us"]] > 0).all(axis=None)
    assert table.inductor_us.isna().all()


def test_bench_keeps_a_compiled_peers_default_arguments(autotune, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    (row,) = autotune("bench", "llama_out_1", "--peer", "inductor", "--rounds", 2, "--json")[1]
    assert row["inductor_us"] > 0


def test_workloads_that_compile_side_by_side_keep_their_order_and_their_own_rows(autotune, script):
    words = "demo_matmul", script, "demo_silu_gate", "--jobs", 2, "--rounds", 1, "--peer", "eager"
    status, rows, _ = autotune("bench", *words, "--device", "host", "--json", "--", 8)
    assert status == 0
    assert [(row["workload"], row["limit"], row["eager_us"] is None) for row in rows] == [
        ("demo_matmul", "BLAS", False),
        ("model.py:0", "copy", True),
        ("demo_silu_gate", "copy", False),
    ]
    assert len(pd.read_csv("results/host/bench.csv")) == 3


def test_a_worker_that_dies_costs_only_its_own_workload(tmp_path):
    (sound,) = resolve(["demo_matmul"])
    fatal = replace(sound, name="fatal", peer=_Fatal())
    settings, failures = Settings(tmp_path, DeviceKind.host, [], 1, 2, 0, math.inf), []
    rows = kernels.bench_kernels([fatal, sound, replace(sound, name="third")], settings, failures)
    assert [row.workload for row in rows] == ["demo_matmul", "third"]
    assert failures == ["fatal: LostError: the worker died with status 3"]


class _Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (3,)


@pytest.fixture
def on_cutlass(monkeypatch, untuned_home):
    """A linear with a residual, as on an H100 whose mainloops are all built."""
    monkeypatch.setattr(Workload.planned, "__defaults__", (lambda _: True,))
    monkeypatch.setattr("compiler.runtime.arguments.HostDevice", lambda _: HopperStandIn())
    arguments = dense(128, 64), dense(256, 64), dense(128, 256)
    workload = Workload.of("layer", projections.residual, *arguments)
    return functools.partial(
        comparison.Contenders, workload, Placement(HopperStandIn(), PyTorch(None)), [], 0
    )


def test_a_workload_on_cutlass_is_also_timed_without_it(on_cutlass):
    row = on_cutlass().compare(rounds=1)
    assert row.implementation.startswith("CUTLASS")
    assert row.cold_us > 0


def test_a_wrong_result_without_cutlass_is_not_timed(on_cutlass, monkeypatch):
    link = comparison.link

    def wrong_when_cold(program, *others, **options):
        run = link(program, *others, **options)
        return run if program.mainloops else lambda *arrays: [each + 1 for each in run(*arrays)]

    monkeypatch.setattr(comparison, "link", wrong_when_cold)
    with pytest.raises(RunError, match="layer is not timed, because without CUTLASS, "):
        on_cutlass()


def test_inductor_has_the_gpu_to_itself_only_while_it_times_a_candidate(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    events = []

    @contextmanager
    def turn():
        events.append("take")
        yield
        events.append("leave")

    def compiled(*arrays):
        events.append("compile")
        benchmarker.benchmark(lambda: None, device="cuda")

    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda *_, **__: events.append("time"))
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled)
    found = peers.peers_of(
        *resolve(["demo_matmul"]), PyTorch(None), [peers.Peer.inductor], [], turn
    )
    assert events == ["compile", "take", "time", "leave"]
    found["inductor"]()
    assert events[4:] == ["compile", "time"]


def test_a_host_time_is_that_of_the_call_that_a_user_makes():
    (workload,) = resolve(["demo_matmul"])
    contenders = comparison.Contenders(
        workload, Placement(HostDevice(), None), [peers.Peer.eager], 0
    )
    with mock.patch.object(comparison.timing, "host_microseconds", lambda _, call, __: call):
        called = contenders._host_times()
    assert called.keys() == {"fusetune", "eager"}
    assert (called["fusetune"].__wrapped__, called["eager"]) == (workload.function, workload.peer)
