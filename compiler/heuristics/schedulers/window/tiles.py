"""Splits loops into a thread's tile, and estimates what each shape of tile would cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.heuristics.problem import Target
from compiler.ir.domain import IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.elements import Element, as_reshaped, plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, Tensor
from compiler.ir.index import ZERO, Index, Quotient, Variable
from compiler.ir.sizes import ceil_div, ceil_power, power_dividing
from compiler.ir.solver import solve_from_loops

Tile = Sequence[int]  # its sides, the innermost first

# These were fitted to timings of the suites' windows and of those in `layers`, on an H100. The
# costs are in units of one term: a thread's set-up, a load, an element's conversion and a store.
_SET_UP, _LOAD, _CONVERSION, _STORE = 140, 17, 1, 7
_STRIDED_LOAD, _STRIDED_STORE = 1, 6  # for each access that a warp's lanes skip between theirs
_FITTED_WORK = 8  # instructions for each element of a patch, which those figures cover
_FREE_REGISTERS, _BUSY_THREADS = 48, 2048


def split_into_tiles(
    loop: LoopDomain, axes: Sequence[IterDomain], tile: Tile
) -> tuple[list[IterDomain], list[IterDomain]]:
    """Splits the last of these axes by a tile's sides. Returns the rest, and the tile's loops."""
    rests, own = list(axes), list[IterDomain]()
    for place, side in zip(reversed(range(len(axes))), tile, strict=False):
        if side > 1:
            rests[place], taken = loop.split_axis(axes[place], side)
            is_innermost = place == len(axes) - 1
            taken.parallel = ParallelType.vectorize if is_innermost else ParallelType.unroll
            own.insert(0, taken)
    return rests, own


@dataclass(frozen=True)
class Reach:
    """The loads of one nest, in terms of a variable for each of its axes."""

    variables: list[Variable]  # the innermost first
    loads: list[Element]
    itemsize: int  # of the widest output
    taps: int
    work: int  # the instructions that compute each element of a patch from its loads
    target: Target

    @staticmethod
    def of(outputs: Sequence[Tensor], domain: LoopDomain, taps: int, target: Target) -> Reach:
        axes = real_axes(domain.axes)
        variables = [Variable(str(place), axis.known_size) for place, axis in enumerate(axes)]
        loops = dict.fromkeys(domain.axes, ZERO) | dict(
            zip(axes, map(Index.of, variables), strict=True)
        )
        solution = solve_from_loops(domain, loops)
        index = tuple(solution.indices[root] for root in domain.roots)
        steps = plan_elements([Element(output, index) for output in outputs], solution)
        by_element = {step.element: step for step in steps}
        loads = [as_reshaped(step, by_element) for step in steps if step.is_read]
        itemsize = max(output.dtype.itemsize for output in outputs)
        under = (step.element.tensor for step in steps if step.element.taps and not step.is_read)
        patches = (t.definition for t in under if t.definition and t.rank <= len(domain.roots))
        work = max(sum(op.kind.instructions for op in patches) - _FITTED_WORK, 0)
        return Reach(variables[::-1], loads, itemsize, taps, work, target)

    def suits(self, tile: Tile) -> bool:
        sizes = [*(each.extent for each in self.variables), 1, 1]
        is_stored_whole = sizes[0] % tile[0] == 0 or tile[0] <= 4
        fits = all(side <= ceil_power(size) for side, size in zip(tile, sizes, strict=False))
        return fits and is_stored_whole and tile[0] * min(self.itemsize, 4) <= MAX_ALIGNMENT

    def cost(self, tile: Tile) -> float:
        """All the threads' work, with more for a GPU that is short of threads or registers."""
        sides = dict(zip(self.variables, tile, strict=False))
        work, registers, results = float(_SET_UP), 0.4 * math.prod(tile), math.prod(tile)
        patches = [_patch(load, sides) for load in self.loads]
        work += self.work * max((rows * length for rows, length, _ in patches), default=0)
        for load, (rows, length, width) in zip(self.loads, patches, strict=True):
            accesses = rows * math.ceil(length / width + (length % width > 0 and length > width))
            skipped = max(min(length, tile[0]) / width - 1, 0)
            work += accesses * (_LOAD + skipped * _STRIDED_LOAD) + rows * length * _CONVERSION
            registers += max(accesses, rows * length * load.tensor.dtype.itemsize / 4)
        is_ragged = self.variables[0].extent % tile[0]
        store = _STORE + _STRIDED_STORE * (tile[0] - 1) if is_ragged else _STORE / tile[0]
        work += results * (self.taps + store)
        threads = math.prod(ceil_div(each.extent, sides.get(each, 1)) for each in self.variables)
        idle = max(self.target.multiprocessors * _BUSY_THREADS / threads, 1)
        crowding = 1 + max(registers - _FREE_REGISTERS, 0) / _FREE_REGISTERS
        return float(work * threads * crowding * math.sqrt(idle))


def _patch(load: Element, sides: dict[Variable, int]) -> tuple[float, float, int]:
    """The rows of the patch that a tile loads, their length, and the elements in one access."""
    layout = load.tensor.layout
    if not layout.moving_axes:
        return 1, 1, 1
    *outer, inner = layout.moving_axes
    rows = math.prod([_span(load.on_axes[axis], sides) for axis in outer])
    index = load.on_axes[inner]
    # From one thread's patch to the next.
    steps = (index.mean_slope(each) * side for each, side in sides.items())
    whole = (int(each) if each == int(each) else 1 for each in steps)
    widest = MAX_ALIGNMENT // load.tensor.dtype.itemsize or 1
    width = power_dividing(widest, inner.known_size, *whole)
    is_vector = layout.stride(inner) == 1 and not index.lookups
    return rows, _span(index, sides), width if is_vector else 1


def _span(index: Index, sides: dict[Variable, int]) -> float:
    """How many values an index takes within a tile."""
    counts = {each: each.extent if each.is_tap else sides.get(each, 1) for each in index.variables}
    is_uneven = any(
        _splits_unevenly(atom, counts) for atom in index.terms if isinstance(atom, Quotient)
    )
    if is_uneven or index.lookups:
        return math.prod(counts.values())
    reach = sum(abs(index.mean_slope(each)) * (count - 1) for each, count in counts.items())
    return min(math.floor(reach) + 1, math.prod(counts.values()))


def _splits_unevenly(quotient: Quotient, counts: dict[Variable, int]) -> bool:
    """Whether the places in a tile at which a quotient steps differ from one thread to the next."""
    own = {each: counts[each] for each in quotient.dividend.variables}
    is_off = any(n % quotient.divisor for each, n in own.items() if not each.is_tap)
    return is_off and math.prod(own.values()) > 1
