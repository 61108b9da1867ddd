"""Cuts a launch program into stretches, each of which can replay as one CUDA graph.

A stretch is a run of steps that all can be recorded. It becomes a program of its own, which the
rest calls as one `Extern` step. A graph holds only addresses, so whatever outlives a stretch is
allocated outside it, at each call, and passed in. Only what dies within it is the graph's own.

    v2 = allocate                         v3 = allocate
    launch a(v0) -> v2                    extern stretch(v0, v3)
    v3 = allocate              becomes    v4 = extern aten.native_dropout(v3)
    launch b(v2) -> v3
    v4 = extern aten.native_dropout(v3)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from compiler.ir.ops.imported import LibraryCall
from compiler.ir.symbols import Formula, Sizes, Symbol
from compiler.launch.costs import bytes_of, launch_us
from compiler.launch.memory import with_frees
from compiler.launch.program import (
    Allocate,
    Extern,
    Free,
    Launch,
    Program,
    Slot,
    Step,
    View,
    has_symbols,
    operands_of,
    results_of,
    slots_in,
)

FEWEST_LAUNCHES = 3  # in a stretch, since a graph of fewer saves no time
MOST_BYTES = 128 * 2**20  # that a stretch has made and still holds, at any of its steps
# A stretch's outputs are all allocated before it, and its inputs are all freed after it. That may
# raise the peak of memory by this share of what the whole program takes and gives, or by the floor.
_SLACK, _LEAST_SLACK = 0.03, 4 * 2**20
TOO_LARGE = f"its results take more than {MOST_BYTES // 2**20} MiB"


@dataclass(frozen=True)
class Stretch:
    """Some steps as a program, whose inputs are `arrays` and then `numbers`.

    Its outputs are the results of library calls that outlive it. The sets hold places in `arrays`.
    """

    program: Program
    arrays: tuple[Slot, ...]
    numbers: tuple[Slot, ...]
    blank: frozenset[int]  # those that are allocated for it, and so hold nothing yet
    written: frozenset[int]
    shared: frozenset[int]  # those whose memory another of them may be a view of
    unchecked: frozenset[int]  # those that a library call gave, in any layout that it chose
    is_sized: bool  # whether it depends on the symbols' values


@dataclass
class _Run:
    """The steps of a stretch that is still growing, with the bytes that decide where it ends."""

    steps: list[Step] = field(default_factory=list)
    born: set[Slot] = field(default_factory=set)
    held: int = 0  # of the arrays that it has made, and that are still alive
    kept: int = 0  # of those among them that the whole program returns
    released: int = 0  # of the older arrays that it is the last to use


class Cut:
    """A program's division into stretches and the steps between them, chosen for some sizes.

    `why_apart` gives the reason why a step cannot be recorded, or None.
    """

    def __init__(
        self, program: Program, sizes: Sizes, why_apart: Callable[[Step], str | None]
    ) -> None:
        self._program = program
        self._bytes_of = functools.cache(lambda spec: bytes_of(spec, sizes))
        # Allocations and views do no work, so they are made again wherever they are needed.
        self._made_by = {results_of(s)[0]: s for s in program.steps if _is_bookkeeping(s)}
        self._freed = {each for s in program.steps if isinstance(s, Free) for each in s.slots}
        self._returned = set(map(self._root, slots_in(program.outputs)))
        self.apart: dict[Step, str] = {}  # the steps that split the graph, each with its reason
        work = [s for s in program.steps if not (_is_bookkeeping(s) or isinstance(s, Free))]
        self._used: dict[Step, list[Slot]] = {
            s: [*map(self._root, (*operands_of(s), *results_of(s)))] for s in work
        }
        self._pins = {s: s.pins for s in work if isinstance(s, Extern) and s.pins}
        calls = (s for s in program.externs if isinstance(s.callee, LibraryCall))
        self._unchecked = {each for step in calls for each in step.results}
        parts = self._divide(work, why_apart)
        self._first: dict[Slot, int] = dict.fromkeys((*program.inputs, *program.constants), -1)
        self._last: dict[Slot, int] = {}
        for place, part in enumerate(parts):
            for root in self._roots(part if isinstance(part, list) else [part]):
                self._first.setdefault(root, place)
                self._last[root] = place
        self._parts = [
            self._stretch(part, place) if isinstance(part, list) else part
            for place, part in enumerate(parts)
        ]
        self.stretches = [part for part in self._parts if isinstance(part, Stretch)]

    def calling(
        self, callee_for: Callable[[Stretch], Callable[..., object]], symbols: Sequence[str]
    ) -> Program:
        """The whole program, with a call in place of each stretch.

        A callee takes a tuple of the symbols' values if it `is_sized`, and else an empty one. Then
        it takes a tuple of arrays and a tuple of numbers.
        """
        values = tuple(Formula.of(Symbol(name)) for name in symbols)

        def call(each: Stretch) -> Extern:
            args = values if each.is_sized else (), each.arrays, each.numbers
            return Extern(callee_for(each), args, each.program.outputs, returns_sequence=True)

        steps = [call(each) if isinstance(each, Stretch) else each for each in self._parts]
        program = self._program
        whole = replace(program, steps=self._completed(steps, (), slots_in(program.outputs)))
        return with_frees(whole, kept={*program.inputs} - self._freed)

    def _divide(
        self, work: Sequence[Step], why_apart: Callable[[Step], str | None]
    ) -> list[Step | list[Step]]:
        """The steps in the order in which they are to run, with each stretch's in a list."""
        last = {root: place for place, step in enumerate(work) for root in self._roots([step])}
        seen = {*self._program.inputs, *self._program.constants}
        slack = max(_SLACK * self._bytes({*self._program.inputs, *self._returned}), _LEAST_SLACK)
        mortal = self._freed - self._returned
        parts: list[Step | list[Step]] = []
        run = _Run()

        def close() -> None:
            nonlocal run
            is_long = sum(1 for each in run.steps if launch_us(each)) >= FEWEST_LAUNCHES
            parts.extend([run.steps] if is_long else run.steps)
            run = _Run()

        for place, step in enumerate(work):
            roots = self._roots([step])
            new = {*roots} - seen
            dying = {each for each in roots if last[each] == place} & mortal
            seen |= new
            if isinstance(step, Extern) and step.is_on_host and run.born.isdisjoint(roots):
                parts.append(step)  # ahead of the stretch, which so need not end here
                continue
            if isinstance(step, Extern) and step.is_check:  # which stays with the call before it
                if not run.steps:
                    parts.append(step)
                    continue
            elif why := why_apart(step) or (self._bytes(new) > MOST_BYTES and TOO_LARGE):
                close()
                parts.append(step)
                self.apart[step] = why
                continue
            else:
                kept = run.kept + self._bytes(new & self._returned)
                released = run.released + self._bytes(dying - run.born - new)
                if run.held + self._bytes(new) > MOST_BYTES or min(kept, released) > slack:
                    close()
            run.steps.append(step)
            run.born |= new
            run.held += self._bytes(new) - self._bytes(dying & run.born)
            run.kept += self._bytes(new & self._returned)
            run.released += self._bytes(dying - run.born)
        close()
        return parts

    def _stretch(self, steps: list[Step], place: int) -> Stretch:
        roots = self._roots(steps)
        given = [each for each in roots if self._first[each] < place]
        lasting = [
            each
            for each in roots
            if self._first[each] == place and (self._last[each] > place or each in self._returned)
        ]
        blank = [each for each in lasting if each in self._made_by]
        arrays = (*(each for each in given if each.spec), *blank)
        known = self._program.constants
        constants = {each: known[each] for each in given if not each.spec and each in known}
        numbers = tuple(each for each in given if not each.spec and each not in known)
        results = tuple(each for each in lasting if each not in self._made_by)
        inputs = (*arrays, *numbers)
        program = Program(inputs, self._completed(steps, inputs, ()), results, constants=constants)

        def places(slots: Iterable[Slot]) -> frozenset[int]:
            chosen = set(map(self._root, slots))
            return frozenset(n for n, each in enumerate(arrays) if each in chosen)

        return Stretch(
            with_frees(program, kept={*inputs}),
            arrays,
            numbers,
            places(blank),
            places(each for step in steps for each in _written(step)),
            places(each for step in self._pins.keys() - steps for each in self._pins[step]),
            places(self._unchecked.intersection(given)),
            any(map(has_symbols, program.steps)),
        )

    def _completed(
        self, steps: Iterable[Step], given: Iterable[Slot], wanted: Iterable[Slot]
    ) -> tuple[Step, ...]:
        """The steps, with the allocations and views that they or the `wanted` slots need."""
        present, completed = set(given), list[Step]()

        def provide(slots: Iterable[Slot]) -> None:
            for slot in slots:
                chain = []
                while slot not in present and (maker := self._made_by.get(slot)):
                    present.add(slot)
                    chain.append(maker)
                    slot = next(iter(operands_of(maker)), slot)
                completed.extend(reversed(chain))

        for step in steps:
            provide(operands_of(step))
            completed.append(step)
        provide(wanted)
        return tuple(completed)

    def _root(self, slot: Slot) -> Slot:
        """The slot that first held this one's memory."""
        while (maker := self._made_by.get(slot)) and (operands := operands_of(maker)):
            slot = operands[0]
        return slot

    def _roots(self, steps: Iterable[Step]) -> list[Slot]:
        """The memory that some steps use, each by its root."""
        return list(dict.fromkeys(each for step in steps for each in self._used[step]))

    def _bytes(self, slots: Iterable[Slot]) -> int:
        return sum(self._bytes_of(each.spec) for each in slots if each.spec)


def _is_bookkeeping(step: Step) -> bool:
    return isinstance(step, Allocate | View) or (isinstance(step, Extern) and step.is_view)


def _written(step: Step) -> Sequence[Slot]:
    """The arrays that exist before a step, and that it writes to."""
    if isinstance(step, Launch):
        return step.outputs
    assert isinstance(step, Extern)
    if isinstance(step.callee, LibraryCall):
        return [operands_of(step)[place] for place in step.callee.writes]
    return step.args[-1:] if step.is_matmul else ()
