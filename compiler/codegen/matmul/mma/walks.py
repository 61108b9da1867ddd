"""Works out the steps that compute a few elements of a matmul's operand, from where those lie."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from compiler.codegen.matmul.epilogue import coordinate, in_group, paired, size_of
from compiler.codegen.matmul.operands import Grouped, MatmulOperands, Matrix
from compiler.codegen.stages import Loop, Stage
from compiler.ir.domain import Axes, LoopDomain, ParallelType
from compiler.ir.elements import Element, Step, plan_elements
from compiler.ir.graph import Scalar, Tensor
from compiler.ir.index import ZERO, Index, Lookup, Predicate, Quotient, Variable
from compiler.ir.sizes import ceil_div, dynamic, is_symbolic, plain
from compiler.ir.solver import Solution, unflatten

LONGEST_CHUNK = 256  # of K, that shares a scale


@dataclass(frozen=True)
class Block:
    """Some adjacent elements of an operand."""

    rows: int = 1  # along M or N
    depth: int = 1  # along K


@dataclass(frozen=True)
class OperandWalk:
    """Some elements of an operand, with the steps that compute them.

    The C++ variables `member` (of the batch), `line` and `vector` locate them.
    """

    stage: Stage  # whose stores are those elements
    own: Index  # along M or N
    summed: Index  # along K
    own_size: int  # M or N
    inside: Predicate  # whether it lies before the end of K, or of its group along K

    @property
    def lane(self) -> Variable:
        return self.stage.loops[-1].variable

    @property
    def reads(self) -> list[Element]:
        return [step.element for step in self.stage.steps if step.is_read]

    @property
    def result(self) -> Element:
        return self.stage.stores[0]


@dataclass(frozen=True)
class Walker:
    """Walks one operand, as the 16-bit `tensor` that the tensor cores are to get."""

    matmul: MatmulOperands
    matrix: Matrix
    tensor: Tensor
    batch: Axes  # those of the result, or the groups
    # If the matmul's columns are paired: their distance, and half of a tile's side along them. The
    # two halves of a tile then load the two members of each pair.
    fold: tuple[int, int] | None = None

    def vector(self, lanes: int, unit: Block | None = None) -> OperandWalk:
        """A vector in memory order, whose lane is `v0`.

        With a `unit`, each lane is the first element of such a block, and indices are `_settled`.
        """
        lane, along_k = Variable("v0", lanes, True), not self.matrix.is_transposed
        across = coordinate("line", self._rows if along_k else self._depth)
        along = coordinate("vector", self._depth if along_k else self._rows, lanes) + Index.of(lane)
        own, summed = (across, along) if along_k else (along, across)
        return self._walk(own, summed, Loop(lane, ParallelType.vectorize), unit, Block())

    def run(self, block: Block, chunk: int) -> OperandWalk:
        """All the elements of a block, row by row, with `_settled` indices.

        `line` counts such blocks along M or N, and `vector` counts chunks of K. The walk's one loop
        counts the blocks in a chunk.
        """
        run = Variable("run", chunk // block.depth)
        summed = coordinate("vector", self._depth, chunk) + Index.of(run) * block.depth
        own, loop = coordinate("line", self._rows), Loop(run, ParallelType.unroll)
        return self._walk(own, summed, loop, Block(block.rows), block)

    @property
    def _has_batch_rows(self) -> bool:
        return self.matmul.is_tall and self.matrix.place == 0

    @property
    def _rows(self) -> Axes:
        return *(self.batch if self._has_batch_rows else ()), self.tensor.axes[self.matrix.own]

    @property
    def _depth(self) -> Axes:
        return (self.tensor.axes[self.matrix.summed],)

    def _walk(
        self, own: Index, summed: Index, loop: Loop, unit: Block | None, wanted: Block
    ) -> OperandWalk:
        """The walk of the `wanted` elements from a place, which is counted in blocks of `unit`."""
        size, depth, grouped = size_of(self._rows), size_of(self._depth), self.matmul.grouped
        is_settled, unit = unit is not None, unit or Block()
        size, depth = _counted(size, unit.rows), _counted(depth, unit.depth)
        if self.fold:
            distance, half = (_counted(each, unit.rows) for each in self.fold)
            tile, within = divmod(own, 2 * half)
            member, place = divmod(within, half)
            # A column past the last pair belongs to no output, so it may load any line.
            own = paired(tile * half + place, 0, distance, size) + member * dynamic(distance)
        bounds = [Predicate.below(own, size), Predicate.below(summed, depth)]
        inside = Predicate(summed, depth)
        if grouped is Grouped.ROWS and self.matrix.place == 0:
            own, bounds[0] = in_group(own, size)
        elif grouped is Grouped.DEPTH:
            summed, bounds[1] = in_group(summed, depth)
            inside = bounds[1]
        solution = Solution({}, dict(zip(bounds, (self._rows[-1], *self._depth), strict=True)))
        results = [
            self._element(own * unit.rows + row, summed * unit.depth + later)
            for row in range(wanted.rows)
            for later in range(wanted.depth)
        ]
        steps = plan_elements(results, solution, undecided=_undecided if is_settled else None)
        if is_settled:
            steps, results = _settled_steps(steps), list(map(_settled_element, results))
        stage = Stage(
            LoopDomain.over(()), {self.tensor: solution}, [loop], steps=steps, stores=results
        )
        return OperandWalk(stage, own, summed, size, inside)

    def _element(self, own: Index, summed: Index) -> Element:
        tensor, (*members, row) = self.tensor, unflatten(own, self._rows)
        if not self._has_batch_rows:
            member = ZERO if self.matmul.is_tall else coordinate("member", self.batch)
            members = unflatten(member, self.batch)
        index = [*members, ZERO, ZERO][-tensor.rank :]
        index[self.matrix.own], index[self.matrix.summed] = row, summed
        pairs = zip(tensor.shape, index, strict=True)
        return Element(tensor, tuple(ZERO if size == 1 else each for size, each in pairs))


def _counted(size: int, unit: int) -> int:
    return ceil_div(size, unit) if unit > 1 else size


def _settled(index: Index) -> Index:
    """An index with its divisors as constants, and so without the divisions that those decide.

    A kernel takes sizes as arguments, which would hide that 8 * run + 3 is field 3 of word `run`.
    They would also hide from the compiler that a field of 4 bits is in range for a table of 16.
    """
    total = ZERO + plain(index.constant)
    for atom, factor in index.terms.items():
        term = Index.of(atom)
        if isinstance(atom, Quotient) and not is_symbolic(atom.divisor):
            term, divisor = _settled(atom.dividend), int(atom.divisor)
            first = math.gcd(divisor, LONGEST_CHUNK, *_large_factors(term))
            whole = 0 if is_symbolic(term.constant) else max(term.constant // first, 0)
            term = ((term + -whole * first) // first + whole) // (divisor // first)
        elif isinstance(atom, Lookup):
            assert isinstance(atom.element, Element)
            element = _settled_element(atom.element)
            own = replace(atom, element=element, variables=element.variables)
            term = Index.of(replace(own, extent=plain(atom.extent)))
        total += term * plain(factor)
    return total


def _large_factors(index: Index) -> list[int]:
    """The factors of all but the counters within a vector or a chunk."""
    return [
        factor
        for atom, factor in index.terms.items()
        if not is_symbolic(factor)
        and not (isinstance(atom, Variable) and atom.name in ("v0", "run"))
    ]


def _undecided(
    predicates: tuple[Predicate, ...], _: tuple[Predicate, ...]
) -> tuple[Predicate, ...] | None:
    left = []
    for each in predicates:
        if (index := _settled(each.index)).terms or is_symbolic(index.constant - each.limit):
            left.append(each)
        elif index.constant >= each.limit:
            return None
    return tuple(left)


def _settled_element(element: Element) -> Element:
    index = tuple(map(_settled, element.index))
    return Element(element.tensor, index, _settled_predicates(element.mask))


def _settled_predicates(predicates: tuple[Predicate, ...]) -> tuple[Predicate, ...]:
    return tuple(Predicate(_settled(each.index), plain(each.limit)) for each in predicates)


def _settled_steps(steps: list[Step]) -> list[Step]:
    """The steps with settled indices, of which those that have become equal are kept once."""

    def operand(each: Element | Scalar) -> Element | Scalar:
        return _settled_element(each) if isinstance(each, Element) else each

    found: dict[Element, Step] = {}
    for step in steps:
        element, operands = _settled_element(step.element), tuple(map(operand, step.operands))
        conditions = tuple(map(_settled_predicates, step.conditions))
        found.setdefault(element, Step(element, step.is_read, operands, conditions, step.reader))
    return list(found.values())
