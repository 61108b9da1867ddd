"""Loads the patch of a tensor that a tile reads: each element once, in aligned vectors.

Neighbouring windows overlap, so a tile of 4 by 8 results with 3 by 3 taps reads only 6 by 10
elements. On each axis, the index is split into a thread's own part and an offset that depends only
on unrolled loops. The offsets span the patch, which is an array in registers. The compiler then
does any arithmetic on an element once, and drops the loads of those that no tap reads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.stages import Loop
from compiler.codegen.tiles import extents, iterations, subscripts
from compiler.codegen.transfer import Loaded, Place
from compiler.codegen.writer import Writer
from compiler.ir.domain import IterDomain, ParallelType
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.index import ZERO, Atom, Index, Lookup, Predicate, Quotient, Variable
from compiler.ir.sizes import is_static, is_symbolic

_MOST_VECTORS = 512


@dataclass(frozen=True)
class _Side:
    """One axis of a patch. The element's index on it is `start + offset`."""

    axis: IterDomain
    stride: int
    start: Index
    offset: Index
    values: frozenset[int]  # all that the offset takes

    @property
    def length(self) -> int:
        return max(self.values) + 1


def load_patch(
    writer: Writer, place: Place, element: Element, loops: Sequence[Loop]
) -> Loaded | None:
    """Starts the loads of an element's patch, or returns None if plain loads are as good.

    Only the tensor's bounds are tested, since a vector serves taps whose predicates differ.
    """
    layout, counters = element.tensor.layout, [loop.variable for loop in loops]
    found = [_side(a, layout.stride(a), element.on_axes[a], counters) for a in layout.moving_axes]
    sides = [side for side in found if side]
    if not sides or len(sides) < len(found) or not _gains(place, sides, loops):
        return None
    width, wanted = _width(place, sides), sides[-1].values
    sides[-1] = _aligned(sides[-1], width)
    lengths = [*(side.length for side in sides[:-1]), -(-sides[-1].length // width)]
    if math.prod(lengths) > _MOST_VECTORS:
        return None

    name = writer.fresh(f"{place.pointer}_patch")
    spanned = [n for n, length in enumerate(lengths) if length > 1 or n == len(sides) - 1]
    own = {n: Loop(Variable(f"x{n}", lengths[n]), ParallelType.unroll) for n in spanned}
    steps = [*[1] * (len(sides) - 1), width]
    address = sum((side.start * side.stride for side in sides), ZERO)
    reach = sum((side.axis.known_size + side.length) * abs(side.stride) for side in sides)
    box, first = list(own.values()), min(sides[-1].values)
    writer.line(f"ft::Vector<{width}, {place.dtype.cuda}> {name}{extents(box)} = {{}};")
    # All that a load needs is found beforehand, or the compiler would do so under its predicate.
    origin = f"{place.pointer} + ({writer.index(address, bound=reach)})"
    writer.line(f"const auto* const {name}_origin = {origin};")
    tests, source = [], f"{name}_origin"
    for n, side in enumerate(sides):
        along, inside = [own[n]] if n in own else [], f"{name}_inside{n}"
        offset = Index.of(own[n].variable) * steps[n] if along else ZERO
        writer.line(f"bool {inside}{extents(along)};")
        tests.append(inside + subscripts(along))
        with writer.loops(along):
            bounds = writer.condition(_bounds(side.start + offset, side.axis))
            writer.line(f"{tests[-1]} = {bounds or 'true'};")
        source += f" + 1ll * x{n} * {writer.integer(steps[n] * side.stride)}" if along else ""
    with writer.loops(box), writer.block(f"if ({' & '.join(tests)})"):
        lanes = (
            f"{end} - {width} * {box[-1].variable.name}" for end in (first, first + max(wanted))
        )
        writer.line(f"ft::load_lanes({name}{subscripts(box)}, {source}, {', '.join(lanes)});")
    return _by_element(writer, place, name, box, width, [sides[n].offset for n in spanned])


def _by_element(
    writer: Writer, place: Place, name: str, box: list[Loop], width: int, offsets: list[Index]
) -> Loaded:
    """Unpacks a patch's vectors into an array of its elements, which the taps then read.

    That costs no instructions. If each tap found its own lane, by a remainder of its counters, the
    loop unroller of NVRTC 13.0 would now and then give it another's.
    """
    (*outer, inner), lane = box, Loop(Variable("lane", width), ParallelType.unroll)
    length, elements = inner.variable.extent * width, f"{name}_elements"
    writer.line(f"{place.dtype.cuda} {elements}{extents(outer)}[{length}];")
    target = f"{elements}{subscripts(outer)}[{inner.variable.name} * {width} + lane]"
    unpacking = [*box, lane], f"{target} = ft::unpack({name}{subscripts(box)}, lane);"
    value = elements + "".join(f"[{_spelled(each)}]" for each in offsets)
    return Loaded(value, unfinished=unpacking)


def within_bounds(element: Element) -> set[Predicate]:
    """The predicates that an element lies in its tensor. Its place in a patch is 0 if any fails."""
    indices = {axis: element.on_axes[axis] for axis in element.tensor.layout.moving_axes}
    return {*map(Predicate.not_negative, indices.values())} | {
        Predicate.below(index, axis.known_size) for axis, index in indices.items()
    }


def _side(
    axis: IterDomain, stride: int, index: Index, counters: Sequence[Variable]
) -> _Side | None:
    """Splits an index into its two parts, or returns None if some term belongs to both."""
    own: dict[Atom, int] = {}
    for atom, coefficient in index.terms.items():
        variables = Index.of(atom).variables
        if not variables.isdisjoint(counters):
            if not variables <= {*counters} or not _is_fixed(Index({atom: coefficient})):
                return None
            own[atom] = int(coefficient)
    offset = Index(own)
    used = [each for each in counters if each in offset.variables]
    points = itertools.product(*(range(each.extent) for each in used))
    values = {_value(offset, dict(zip(used, point, strict=True))) for point in points}
    rest, least = Index({a: c for a, c in index.terms.items() if a not in own}), min(values)
    start = rest + index.constant + least
    return _Side(axis, stride, start, offset + -least, frozenset(v - least for v in values))


def _is_fixed(index: Index) -> bool:
    """Whether an index's value follows from its variables alone, in every call."""
    return not any(map(is_symbolic, (index.constant, *index.terms.values()))) and all(
        not isinstance(atom, Lookup)
        and (isinstance(atom, Variable) or (is_static(atom.divisor) and _is_fixed(atom.dividend)))
        for atom in index.terms
    )


def _value(index: Index, at: Mapping[Variable, int]) -> int:
    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Quotient):
            return _value(atom.dividend, at) // atom.divisor
        assert isinstance(atom, Variable)
        return at[atom]

    return int(sum(c * of_atom(atom) for atom, c in index.terms.items()) + index.constant)


def _spelled(offset: Index) -> str:
    """An offset as one C++ expression, which is a constant once its loops are unrolled."""
    terms = []
    for atom, coefficient in offset.terms.items():
        assert not isinstance(atom, Lookup)
        text = atom.name if isinstance(atom, Variable) else f"({_spelled(atom.dividend)})"
        text += f" / {atom.divisor}" if isinstance(atom, Quotient) else ""
        terms.append(text if coefficient == 1 else f"{text} * {int(coefficient)}")
    return " + ".join([*terms, *([str(int(offset.constant))] if offset.constant else [])]) or "0"


def _gains(place: Place, sides: Sequence[_Side], loops: Sequence[Loop]) -> bool:
    """Whether a patch takes fewer loads than `transfer.load` would."""
    moving = [each for each in loops if any(each.variable in s.offset.variables for s in sides)]
    lanes = [each.variable for each in moving if each.variable.is_lane]
    vectors = iterations(moving) // (place.aligned_width(lanes[0]) if lanes else 1)
    width = _width(place, sides)
    pieces = {value // width for value in _aligned(sides[-1], width).values}
    return math.prod(len(side.values) for side in sides[:-1]) * len(pieces) < vectors


def _width(place: Place, sides: Sequence[_Side]) -> int:
    """The most elements in an aligned vector that lies wholly inside a row, or wholly outside."""
    *outer, inner = sides
    width = min(place.alignment, MAX_ALIGNMENT) // place.dtype.itemsize if inner.stride == 1 else 1
    sizes = [inner.axis.known_size, *inner.start.terms.values(), *(s.stride for s in outer)]
    while width > 1 and (any(n % width for n in sizes) or is_symbolic(inner.start.constant)):
        width //= 2
    return max(width, 1)


def _aligned(side: _Side, width: int) -> _Side:
    """The same side, moved back to start at a multiple of `width`."""
    early = int(side.start.constant % width)
    values = frozenset(value + early for value in side.values)
    return replace(side, start=side.start + -early, offset=side.offset + early, values=values)


def _bounds(index: Index, axis: IterDomain) -> list[Predicate]:
    """The predicates that an index lies within an axis. An axis that a thread owns has no minus."""
    is_falling = any(is_symbolic(n) or n < 0 for n in (index.constant, *index.terms.values()))
    lower = [Predicate.not_negative(index)] if is_falling else []
    return [*lower, Predicate(index, axis.known_size)]
