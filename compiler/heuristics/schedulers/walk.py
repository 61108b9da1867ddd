"""Coalesces an elementwise kernel's axes into runs, and finds each load's stride along them.

A run is a group of adjacent output axes, in memory order, that can be one loop: along it, every
address and every predicate's index moves by a constant step. Runs are found from the index
arithmetic, whichever ops made that. The innermost run is a row.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.ir.domain import IterDomain, LoopDomain
from compiler.ir.elements import Element, Step, path_to, plan_elements
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.index import ZERO, Index, Quotient, Variable
from compiler.ir.sizes import is_static, typical
from compiler.ir.solver import flatten, solve_from_loops


@dataclass(frozen=True)
class Load:
    """One read of a tensor in a loop nest."""

    tensor: Tensor
    output: int  # the number of an output that needs it
    path: tuple[int, ...]  # from that output: the operand to take at each op
    slopes: tuple[int | None, ...]  # its stride along each run, or None where that varies
    is_gathered: bool
    stored_over: tuple[int, ...]  # the numbers of the outputs that are stored at the same offset
    has_taps: bool  # whether it is made once for each tap of a window

    @property
    def is_streamed(self) -> bool:
        """Whether it moves along every run, unlike a broadcast operand such as a bias."""
        return 0 not in self.slopes


@dataclass(frozen=True)
class Walk:
    """A loop nest over runs, shared by the outputs of one shape and one order in memory."""

    outputs: tuple[int, ...]  # their numbers in the fusion
    runs: LoopDomain  # outermost first, on the first output's axes
    strides: tuple[int, ...]  # the first output's, along each run
    loads: tuple[Load, ...]
    unmerged: LoopDomain  # the same axes, before any were merged into runs

    @property
    def sizes(self) -> list[int]:
        return [axis.known_size for axis in self.runs.axes]

    @property
    def crossing_loads(self) -> list[Load]:
        """The transposed loads: contiguous along an outer run, and strided along the innermost."""
        direct = (load for load in self.loads if not load.is_gathered)
        return [load for load in direct if load.slopes[-1] and 1 in load.slopes[:-1]]

    def is_ragged(self, vector: int) -> bool:
        """Whether some row of the output does not start and end on a vector's boundary."""
        return any(size % vector for size in (self.sizes[-1], *self.strides[:-1]))

    def joined(self, run: int) -> Walk | None:
        """The same nest with a run merged into the one outside it, if the output goes on there.

        A load that does not go on there then has to divide.
        """
        size, runs = self.sizes[run], self.runs.branch()
        if self.strides[run - 1] != size * self.strides[run]:
            return None
        runs.merge(run - 1, run)
        loads = []
        for load in self.loads:
            outer, inner = load.slopes[run - 1 : run + 1]
            slope = inner if inner is not None and outer == inner * size else None
            slopes = (*load.slopes[: run - 1], slope, *load.slopes[run + 1 :])
            loads.append(replace(load, slopes=slopes))
        strides = (*self.strides[: run - 1], *self.strides[run:])
        return replace(self, runs=runs, strides=strides, loads=tuple(loads))

    def start(self, output: Tensor) -> LoopDomain:
        """Gives one of the outputs, or a copy of it, a loop for each run, and returns those."""
        output.loop.follow(self.runs, dict(zip(self.runs.roots, output.logical, strict=True)))
        return output.loop


@functools.lru_cache(maxsize=8)
def walks(fusion: Fusion) -> list[Walk]:
    """The loop nests of a fusion's outputs. An output of one element or none is in no nest."""
    groups: dict[object, list[int]] = {}
    for number, output in enumerate(fusion.outputs):
        if output.size > 1:
            order = tuple(map(output.axes.index, output.layout.moving_axes))
            groups.setdefault((output.shape, order), []).append(number)
    return [_walk(fusion, numbers) for numbers in groups.values()]


def _walk(fusion: Fusion, numbers: Sequence[int]) -> Walk:
    outputs = [fusion.outputs[number] for number in numbers]
    runs = LoopDomain.over(outputs[0].logical)
    runs.axes = list(outputs[0].layout.axes)
    while True:
        variables = [Variable(str(place), axis.known_size) for place, axis in enumerate(runs.axes)]
        steps, stores = _plan(outputs, runs, variables)
        forms = [*stores, *(form for step in steps for form in _forms(step))]
        if not split_a_flattened_axis(runs, variables, forms):
            break
    unmerged = runs.branch()

    innermost = [each for each in variables if each.extent != 1][-1:]  # of each run, going outward
    for place in reversed(range(len(variables) - 1)):
        outer, inner = variables[place], innermost[-1]
        size = runs.axes[place + 1].known_size
        if 1 in (outer.extent, size) or all(_continues(form, outer, inner, size) for form in forms):
            runs.merge(place, place + 1)
        else:
            innermost.append(outer)
    innermost.reverse()

    by_element = {step.element: step for step in steps}
    loads = []
    for step in (step for step in steps if step.is_read):
        element, (output, path) = step.element, path_to(step, by_element)
        slopes = tuple(map(element.address.slope, innermost))
        is_gathered = any(index.lookups for index in element.expressions)
        number = fusion.outputs.index(output)
        alike = (n for n, at in zip(numbers, stores, strict=True) if at == element.address)
        has_taps = bool(element.taps)
        loads.append(Load(element.tensor, number, path, slopes, is_gathered, (*alike,), has_taps))
    strides = tuple(stores[0].terms[variable] for variable in innermost)
    return Walk(tuple(numbers), runs, strides, tuple(loads), unmerged)


def _plan(
    outputs: Sequence[Tensor], runs: LoopDomain, variables: Sequence[Variable]
) -> tuple[list[Step], list[Index]]:
    """The steps that compute the outputs, and the outputs' addresses, in the runs' variables."""
    loops: dict[IterDomain, Index] = {
        axis: ZERO if axis.is_unit else Index.of(variable)
        for axis, variable in zip(runs.axes, variables, strict=True)
    }
    solution = solve_from_loops(runs, loops)
    for output in outputs[1:]:
        roots = (solution.indices[root] for root in runs.roots)
        solution.indices.update(zip(output.axes, roots, strict=True))
    results = [Element.at(output, solution.indices) for output in outputs]
    return plan_elements(results, solution), [result.address for result in results]


def _forms(step: Step) -> list[Index]:
    """The index expressions that a step puts in the kernel."""
    element, operation = step.element, step.element.tensor.definition
    forms = [predicate.index for predicates in step.conditions for predicate in predicates]
    if step.is_read:
        forms.append(element.address)
    elif operation is not None and operation.name in ("iota", "philox"):
        forms.append(flatten(element.index, element.tensor.axes))
    return forms


def split_a_flattened_axis(
    runs: LoopDomain, variables: Sequence[Variable], forms: Sequence[Index]
) -> bool:
    """Splits one run whose variable is divided in `forms`, and returns whether there was one.

    That undoes a reshape which merged axes that are not contiguous in some operand.
    """
    quotients = [atom for form in forms for atom in form.terms if isinstance(atom, Quotient)]
    for place, variable in enumerate(variables):
        divisors = [
            each.divisor
            for each in quotients
            if each.dividend == Index.of(variable) and not variable.extent % each.divisor
            if not is_static(each.divisor)  # as that of a `stretch` is
        ]
        if divisors and (least := min(divisors, key=typical)) not in (1, variable.extent):
            runs.split(place, least)
            return True
    return False


def _continues(form: Index, outer: Variable, inner: Variable, size: int) -> bool:
    """Whether a step of `outer` moves an expression as far as `size` steps of `inner` do."""
    far, near = form.slope(outer), form.slope(inner)
    return far == near if far is None or near is None or near == 0 else far == near * size
