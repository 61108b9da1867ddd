"""The `fusion_benchmark` fixture. pytest always imports this, so the rest waits for a use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture

    from autotune.regression.gate import Gate

__all__ = ["fusion_benchmark"]

_GATE = pytest.StashKey["Gate"]()


@pytest.fixture
def fusion_benchmark(
    request: pytest.FixtureRequest, benchmark: BenchmarkFixture
) -> Callable[..., Any]:
    """`fusion_benchmark(fused, *arguments)` times a fusion on its device, and returns its result.

    `fused` is a `fuse` function or a `FusionDefinition`. The arguments see one call, since the
    timed ones run on copies. Save with `--benchmark-save=NAME`, and compare with
    `--benchmark-compare --benchmark-compare-fail=median:3%`.
    """
    from autotune.regression.calls import BuiltCall, bind

    gate = gate_of(request.config)

    def run(fused: object, /, *args: object, **kwargs: object) -> Any:
        executor, arguments = bind(fused, args, kwargs)
        if not gate.is_timing():
            return benchmark(executor.run, arguments)
        call = BuiltCall.of(executor, arguments)
        result = call.run(*call.arguments)
        gate.track(benchmark, call.subject())
        return result

    return run


def gate_of(config: pytest.Config) -> Gate:
    if _GATE not in config.stash:
        from autotune.regression.gate import Gate

        config.stash[_GATE] = Gate(config)
        config.pluginmanager.register(config.stash[_GATE])
    return config.stash[_GATE]


def pytest_sessionstart(session: pytest.Session) -> None:
    """A comparison needs the gate even if every test that used the fixture has gone."""
    if session.config.getoption("benchmark_compare", None):
        gate_of(session.config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(
    machine_info: dict[str, Any], compared_benchmark: dict[str, Any]
) -> None:
    """Keep our entries from pytest-benchmark's own comparison, which is of plain times."""
    from autotune.regression.saved import is_ours

    others = [each for each in compared_benchmark["benchmarks"] if not is_ours(each)]
    compared_benchmark["benchmarks"] = others
    if not others:  # or it would warn of each change of host name and clock speed
        compared_benchmark["machine_info"] = machine_info
