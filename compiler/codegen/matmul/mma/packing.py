"""Finds how an operand's elements are packed into 32-bit words, if they take 8 or 4 bits each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler.codegen.matmul.mma.walks import (
    LONGEST_CHUNK,
    Block,
    OperandWalk,
    Walker,
)
from compiler.codegen.transfer import Place
from compiler.ir.dtypes import PACKED_INTEGERS
from compiler.ir.elements import Element, Step, needed_for
from compiler.ir.graph import MAX_ALIGNMENT, Tensor
from compiler.ir.index import Index

ALL_OF_K = 0


@dataclass(frozen=True)
class Packing:
    """An operand of which each block of elements, its `word`, comes from 32 bits of one tensor.

    All else that its prologue reads, such as scales and zero points, is constant over a `chunk`,
    unless the source indexes it.
    """

    source: Tensor
    word: Block  # 4 or 8 elements along K, or 8 along M or N
    chunk: int
    is_transposed: bool  # whether the source is contiguous along M or N, and not along K

    @property
    def is_across(self) -> bool:
        """Whether a word's fields follow each other along M or N, as in AWQ."""
        return self.word.rows > 1

    @property
    def per_word(self) -> int:
        """The source's elements in 32 bits."""
        return 4 // self.source.dtype.itemsize

    @property
    def fields(self) -> Block:
        """The operand's elements in one of the source's."""
        count = self.word.rows * self.word.depth // self.per_word
        return Block(rows=count) if self.is_across else Block(depth=count)

    @property
    def words_at_once(self) -> int:
        """The words that are unpacked together. A register takes two elements along K."""
        return 2 if self.is_across else 1

    def copied(self, walker: Walker) -> tuple[OperandWalk, list[Element]]:
        """A vector of 16 bytes of the source, and its read."""
        walk = walker.vector(MAX_ALIGNMENT // self.source.dtype.itemsize, self.fields)
        return walk, [each for each in walk.reads if each.tensor is self.source]

    def unpacked(self, walker: Walker, chunk: int) -> OperandWalk:
        """The elements of the words that are unpacked together."""
        return walker.run(Block(self.word.rows, self.word.depth * self.words_at_once), chunk)

    def places_in_words(self, walk: OperandWalk) -> dict[Element, tuple[int, int]] | None:
        """For each read of the source, which of those words it is in, and where in that word.

        Returns None if any lies outside them.
        """
        reads = [each for each in walk.reads if each.tensor is self.source]
        needed = needed_for([walk.result], walk.stage.steps)
        first = next(step.element for step in needed if step.element in reads)
        pace = first.address.slope(walk.lane)  # from those words to the next ones along K
        if not pace or (pace != self.per_word and not self.is_transposed):
            return None
        if self.is_across:
            word_gap, gap = pace // self.words_at_once, 1
        else:
            word_gap, gap = 0, pace // self.per_word
        places = {
            Index(constant=word * word_gap + number * gap): (word, number)
            for word in range(self.words_at_once)
            for number in range(self.per_word)
        }
        gaps = {each: each.address + first.address * -1 for each in reads}
        are_inside = all(each in places for each in gaps.values())
        return {each: places[own] for each, own in gaps.items()} if are_inside else None


def packing_of(walker: Walker) -> Packing | None:
    """An operand's packing, or None if it has none that the second load could take apart."""
    reads = (each.tensor for each in walker.vector(1).reads)
    sources = (t for t in reads if t.dtype in PACKED_INTEGERS or t.dtype.is_signed_float8)
    if (source := max(sources, key=lambda each: each.distinct_bytes, default=None)) is None:
        return None
    matrix = walker.matrix
    orders = matrix.is_transposed, not matrix.is_transposed
    packings = [Packing(source, Block(depth=n), ALL_OF_K, each) for each in orders for n in (4, 8)]
    if not (walker.matmul.grouped and matrix.place == 0):  # a group may start within a word
        packings.append(Packing(source, Block(rows=8), ALL_OF_K, is_transposed=True))
    for packing in packings:
        own = replace(walker, matrix=replace(matrix, is_transposed=packing.is_transposed))
        is_whole = _is_copied(packing, own) and not (packing.is_across and matrix.size % 8)
        if is_whole and (chunk := _chunk(packing, own)) is not None:
            return replace(packing, chunk=chunk)
    return None


def is_one_copy(walk: OperandWalk, element: Element) -> bool:
    """Whether cp.async can take each vector: whole, from an aligned address."""
    address, lane = element.address, walk.lane
    if any(lane in each.index.variables for each in element.mask):
        return False
    length = walk.inside.limit if lane in walk.summed.variables else walk.own_size
    if lane not in address.variables and length == 1:
        address += Index.of(lane)  # only the first lane is ever read
    place = Place("", address, element.tensor.dtype, element.tensor.layout.alignment, (0, 0))
    return place.aligned_width(lane) == lane.extent


def _is_copied(packing: Packing, walker: Walker) -> bool:
    """Whether the source can be copied as it lies. Only a gather may discard some of it."""
    walk, reads = packing.copied(walker)
    if len(reads) != 1 or reads[0].address.lookups:
        return False
    is_plain = all(each.index.lookups for each in reads[0].mask) and _needs_no_tests(walk)
    return is_plain and is_one_copy(walk, reads[0])


def _chunk(packing: Packing, walker: Walker) -> int | None:
    """The longest stretch of K over which only the source varies, or None if that is too short.

    The entries of a table that the source indexes, as in NF4, may vary too. They are read for a
    whole chunk, so none may pass the end of K.
    """
    chunk = LONGEST_CHUNK
    while chunk >= max(4 * packing.word.depth, 16):  # which a warp takes at once
        walk = packing.unpacked(walker, chunk)
        others = [s.element for s in walk.stage.steps if _is_given(s, packing.source)]
        varying = [each for each in others if walk.lane in each.variables]
        are_tables = all(any(index.lookups for index in each.index) for each in varying)
        may_vary = not varying or (are_tables and walk.inside.limit % chunk == 0)
        if may_vary and _needs_no_tests(walk) and packing.places_in_words(walk):
            is_shared = all(walk.summed.variables.isdisjoint(e.variables) for e in others)
            return ALL_OF_K if is_shared else chunk
        chunk //= 2
    return None


def _is_given(step: Step, source: Tensor) -> bool:
    """Whether a step's value follows from its index, and not from the source."""
    op = step.element.tensor.definition
    return step.element.tensor is not source and (op is None or op.name in ("iota", "philox"))


def _needs_no_tests(walk: OperandWalk) -> bool:
    """Whether only gathers, and what they are computed from, differ by element as most pads do."""
    steps = walk.stage.steps
    gathers = (s.element for s in steps if (op := s.element.tensor.definition) and op.is_gather)
    gathered = {step.element for step in needed_for(gathers, steps)}
    return gathered.issuperset(step.element for step in steps if any(step.conditions))
