"""The pytest plugin that provides the `fusion_benchmark` fixture.

pytest imports it in every session, so it imports the harness only once that is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from fusetune import require_ours

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture

    from autotune.regression.gate import Gate

__all__ = ["fusion_benchmark"]

_GATE = pytest.StashKey["Gate"]()
_HAS_BASELINE = pytest.StashKey[bool]()  # whether a run that is compared with has entries of ours


@pytest.fixture
def fusion_benchmark(
    request: pytest.FixtureRequest, benchmark: BenchmarkFixture
) -> Callable[..., Any]:
    """`fusion_benchmark(fused, *arguments)` times a fusion on its device, and returns its result.

    `fused` is a `fuse` function, a `FusionDefinition`, a compiled module, or a step that calls one
    of those. The arguments see one call, since the timed ones run on copies. Save with
    `--benchmark-save=NAME`, and compare with `--benchmark-compare
    --benchmark-compare-fail=median:3%`.
    """
    gate = gate_of(request.config)
    from autotune.regression.calls import BuiltCall, bind
    from autotune.regression.programs import ProgramCall

    def run(fused: Any, /, *args: object, **kwargs: object) -> Any:
        if not (bound := bind(fused, args, kwargs)):
            if not gate.is_timing():
                return benchmark(fused, *args, **kwargs)
            program = ProgramCall.of(fused, args, kwargs)
            gate.track(benchmark, program.subject())
            return program.result
        executor, arguments = bound
        if not gate.is_timing():
            return benchmark(executor.run, arguments)
        call = BuiltCall.of(executor, arguments)
        result = call.run(*call.arguments)
        gate.track(benchmark, call.subject())
        return result

    return run


def gate_of(config: pytest.Config) -> Gate:
    """The session's `Gate`, which is made and registered on first use."""
    if _GATE not in config.stash:
        require_ours("autotune", "compiler")
        from autotune.regression.gate import Gate

        config.stash[_GATE] = Gate(config)
        config.pluginmanager.register(config.stash[_GATE])
    return config.stash[_GATE]


def pytest_sessionstart(session: pytest.Session) -> None:
    """Registers the gate if a baseline has our entries, even if no test uses the fixture."""
    if session.config.stash.get(_HAS_BASELINE, False):
        gate_of(session.config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(
    config: pytest.Config, machine_info: dict[str, Any], compared_benchmark: dict[str, Any]
) -> None:
    """Keep our entries from pytest-benchmark's own comparison, which is of plain times."""
    entries = compared_benchmark["benchmarks"]
    others = [each for each in entries if "fusetune_format" not in each.get("extra_info", ())]
    if len(others) < len(entries):
        config.stash[_HAS_BASELINE] = True
    compared_benchmark["benchmarks"] = others
    if not others:  # or it would warn of each change of host name and clock speed
        compared_benchmark["machine_info"] = machine_info
