"""Runs a launch program step by step, or as graphs if its launches would outlast its kernels."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from compiler.files import is_switched_off
from compiler.ir.graph import Operation
from compiler.ir.guards import bucket_of
from compiler.ir.ops.imported import LibraryCall
from compiler.ir.ops.record import PortableExtern
from compiler.ir.symbols import Sizes
from compiler.launch.costs import Cost, launch_us
from compiler.launch.printer import step_name
from compiler.launch.program import (
    Extern,
    Program,
    ScalarArithmetic,
    Slot,
    Step,
    has_symbols,
    operands_of,
    results_of,
)
from compiler.launch.stretches import FEWEST_LAUNCHES, Cut, Stretch
from compiler.lazy import cached_property
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Array, Library, PyTorch
from compiler.runtime.build.threads import Loader
from compiler.runtime.plan_cache import remember, without_collections
from compiler.runtime.replay import store
from compiler.runtime.replay.recorder import ON_THE_CPU
from compiler.runtime.replay.stretch import StretchRunner
from compiler.runtime.runner import Finish, Run, link
from compiler.runtime.scalars import ScalarProgram

SETTING = "FUSETUNE_CUDA_GRAPHS"
# The caller's own Python keeps the CPU busy too, so the kernels may take so many times as long.
_ALLOWED_RATIO = 1.5
_BOUND_BY_KERNELS = "its kernels outlast its launches"
_TOO_SHORT = f"it has no {FEWEST_LAUNCHES} launches in a row that a graph can hold"


@dataclass(frozen=True)
class ReplaySummary:
    """How a program replays, at the sizes that it last decided for."""

    graphs: int = 0  # that one call launches
    why_not: str | None = None  # if there are none, or if some calls could not be recorded
    # How often each step stays outside the graphs and so splits them, by its name and the reason.
    splits: dict[tuple[str, str], int] = field(default_factory=dict)

    def lines(self) -> list[str]:
        """The same in words. For the CPU, which has no graphs, there are none."""
        if self.why_not == ON_THE_CPU:
            return []
        count = f"replays as {self.graphs} CUDA graph{'s' * (self.graphs != 1)}"
        exception = f", but not in every call, because {self.why_not}" if self.why_not else ""
        return [
            f"{count}{exception}" if self.graphs else f"does not replay, because {self.why_not}",
            *(
                f"not in a graph: {n} {name}, because {why}"
                for (name, why), n in self.splits.items()
            ),
        ]


class Replay:
    """Links a program as `runner.link` does, and takes the same options. Call its `run`.

    The first call always runs step by step, so a program that is called once pays nothing.
    """

    def __init__(
        self,
        program: Program,
        library: Library,
        finish: Finish = list,
        *,
        loader: Loader | None = None,
        symbols: Sequence[str] = (),
        takes_list: bool = False,
        draw_seed: Callable[[], Array] | None = None,
        is_allowed: bool = True,
    ) -> None:
        self._program, self._library, self._symbols = program, library, symbols
        with Loader(device_of(library)) as own:
            self._link = functools.partial(link, library=library, loader=loader or own)
            self._link_whole = functools.partial(
                self._link,
                finish=finish,
                symbols=symbols,
                takes_list=takes_list,
                draw_seed=draw_seed,
            )
            self._plain = self._link_whole(program)
        self._never = _why_never(program, library, is_allowed)
        self._sizes: Sizes | None = None  # of the latest call that was new
        self._chosen: dict[Hashable, Run] = {}  # by the symbols' values, and by their buckets
        self._in_graphs: Run | None = None
        self._refused: dict[Step | str | None, str] = {}  # a step, its name, or None for a stretch
        self._lock = threading.Lock()
        self.run: Run = self._plain if self._never else self._dispatcher()

    def summary(self) -> ReplaySummary:
        sizes = self._sizes or {}
        if self._never or (self._symbols and not sizes):
            return ReplaySummary(why_not=self._never or "it has not run")
        if not self._is_bound_by_launches(sizes):
            return ReplaySummary(why_not=_BOUND_BY_KERNELS)
        cut = Cut(self._program, sizes, self._why_apart)
        splits = Counter((step_name(step), why) for step, why in cut.apart.items())
        why_not = self._refused.get(None) if cut.stretches else _TOO_SHORT
        return ReplaySummary(len(cut.stretches), why_not, dict(splits))

    def _dispatcher(self) -> Run:
        chosen, choose = self._chosen.get, self._choose
        if self._symbols:
            return lambda *given: (chosen(given[0]) or choose(given[0]))(*given)
        return lambda *given: (chosen(()) or choose(()))(*given)

    def _choose(self, values: tuple[int, ...]) -> Run:
        """The function for some sizes, which is decided once for each bucket of them."""
        is_first, sizes = self._sizes is None, dict(zip(self._symbols, values, strict=True))
        self._sizes = sizes
        if is_first:
            return self._plain
        with self._lock:
            if not (
                run := self._chosen.get(bucket := frozenset(enumerate(map(bucket_of, values))))
            ):
                run = self._plain
                if self._is_bound_by_launches(sizes):
                    with without_collections():
                        run = self._in_graphs = self._in_graphs or self._link_in_graphs(sizes)
                remember(self._chosen, bucket, run)
            remember(self._chosen, values, run)
            return run

    def _is_bound_by_launches(self, sizes: Sizes) -> bool:
        return self._cost.kernel_us(sizes) < _ALLOWED_RATIO * self._cost.launch_us

    def _link_in_graphs(self, sizes: Sizes) -> Run:
        def runner(stretch: Stretch) -> StretchRunner:
            symbols = self._symbols if stretch.is_sized else ()
            own = functools.partial(self._link, stretch.program, symbols=symbols)
            return StretchRunner(stretch, symbols, self._library, own, self._refuse)

        if not (cut := Cut(_with_constants(self._program), sizes, self._why_apart)).stretches:
            return self._plain
        plain, in_graphs = self._plain, self._link_whole(cut.calling(runner, self._symbols))
        is_watched = store.RECORDER.watch_reader(self._library)
        return lambda *given: (plain if is_watched() else in_graphs)(*given)

    def _refuse(self, reasons: Mapping[Step | None, str]) -> None:
        """Keeps some steps out of the graphs from now on, and with a call all of its name."""
        with self._lock:
            for step, reason in reasons.items():
                self._refused[step_name(step) if isinstance(step, Extern) else step] = reason
            if any(reasons):
                self._in_graphs = None
                self._chosen.clear()

    def _why_apart(self, step: Step) -> str | None:
        """Why a step stays outside the graphs, or None."""
        if isinstance(step, Extern) and (reason := _why_not_captured(step, self._library)):
            return reason
        if step in self._sized_minority:
            return "its sizes vary, and those of most launches do not"
        return self._refused.get(step) or self._refused.get(step_name(step))

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self._program.steps)

    @cached_property
    def _sized_minority(self) -> set[Step]:
        """The steps whose sizes vary, if those are few. Graphs of the rest then serve every call.

        So it is in decoding, where only the cache grows, and no length comes twice in a sequence.
        """
        sized, numbers = set[Step](), set[Slot]()
        for step in self._program.steps:
            if has_symbols(step) or not numbers.isdisjoint(operands_of(step)):
                sized.add(step)
                numbers.update(each for each in results_of(step) if not each.spec)
        return sized if 2 * sum(map(launch_us, sized)) <= self._cost.launch_us else set()


def _with_constants(program: Program) -> Program:
    """The program, with constants for the numbers that depend on no argument, such as `1 - p`.

    No call then computes them, nor compares them with a recording's.
    """
    steps, constants = [], dict(program.constants)
    for step in program.steps:
        match step:
            case Extern(ScalarArithmetic((), scalars), results=results):
                constants.update(zip(results, ScalarProgram((), scalars).run(), strict=True))
            case _:
                steps.append(step)
    return replace(program, steps=tuple(steps), constants=constants)


def _why_never(program: Program, library: Library, is_allowed: bool) -> str | None:
    if reason := store.RECORDER.why_unavailable(library):
        return reason
    if not is_allowed or is_switched_off(SETTING):
        return f"{SETTING if is_allowed else 'an option'} turns replay off"
    launches = sum(1 for step in program.steps if launch_us(step))
    return _TOO_SHORT if launches < FEWEST_LAUNCHES else None


def _why_not_captured(step: Extern, library: Library) -> str | None:
    if isinstance(step.callee, LibraryCall):
        return step.callee.why_not_captured
    if callable(step.callee):
        return "it is a Python function"
    kind = step.callee.kind if isinstance(step.callee, Operation) else None
    if isinstance(kind, PortableExtern) and kind.waits_in_pytorch:
        return "it waits for the GPU"
    return None if isinstance(library, PyTorch) else f"calls of {library.name} are not captured"
