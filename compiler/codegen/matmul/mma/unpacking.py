"""Writes the prologue of a packed operand, as a closure from its words to their elements.

At four bits an element, memory leaves time for only a few instructions on each. So the usual form,
`(field - zero) * scale + offset`, is computed on pairs of 16-bit floats, if its terms are such
floats. Any other prologue is computed element by element, in float32.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from compiler.codegen.expressions import convert, literal
from compiler.codegen.matmul.mma.bit_fields import BitFields, Field, fits
from compiler.codegen.matmul.mma.packing import Packing
from compiler.codegen.matmul.mma.walks import OperandWalk
from compiler.codegen.tiles import hold_somewhere
from compiler.codegen.transfer import Place
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, needed_for
from compiler.ir.graph import Scalar, Value

_EXACT = 256  # both 16-bit floats hold all whole numbers up to this
_MOST_BIAS = 120  # below zero; less a signed byte's 128, it is still such a number
_Term = Element | Scalar


@dataclass(frozen=True)
class _Affine:
    """An element as a field or an 8-bit float, and then some ops with terms that a chunk shares."""

    start: Field | Element
    ops: tuple[str, ...] = ()  # each "+", "-" or "*"
    terms: tuple[_Term, ...] = ()

    @property
    def form(self) -> tuple[object, ...]:
        """What two elements must have in common to be computed as a pair."""
        if isinstance(self.start, Field):
            return *self.ops, replace(self.start, holder=0, offset=0)
        return *self.ops, None


def write_unpacking(
    writer: Writer, names: Mapping[Value, str], packing: Packing, walk: OperandWalk
) -> None:
    """Writes the loads of what a chunk of K shares, and the closure for each of its words."""
    unpacker = _Unpacker(writer, names, packing, walk)
    unpacker.load_shared()
    words = ", ".join(f"unsigned word{number}" for number in range(packing.words_at_once))
    with writer.block(f"return [=](index_t run, {words}) mutable", "};"):
        unpacker.unpack()


class _Unpacker:
    def __init__(
        self, writer: Writer, names: Mapping[Value, str], packing: Packing, walk: OperandWalk
    ) -> None:
        self.writer, self.names, self.walk = writer, names, walk
        self.predicates, self.dtype = [*walk.stage.solution.predicates], walk.result.tensor.dtype
        self.in_chunk = hold_somewhere(self.predicates, walk.lane)
        self.values = TileValues(writer, names, walk.stage, [], self.in_chunk)
        self.places = packing.places_in_words(walk) or {}
        self.bits, self.varying = BitFields(walk.stage.steps, self.places), set[_Term](self.places)
        for step in walk.stage.steps:
            if not self.varying.isdisjoint(step.operands):
                self.varying.add(step.element)

    def load_shared(self) -> None:
        """Starts the loads that a whole chunk shares. It waits only for a gather's indices."""
        writer, wanted, steps = self.writer, self.in_chunk, self.walk.stage.steps
        shared = [each for each in steps if self.walk.lane not in each.element.variables]
        reads = (each.element for each in shared if each.is_read)
        for element in (each for each in reads if not (each.mask or each.address.lookups)):
            place = Place.of(element, self.names[element.tensor])
            name, offset = writer.fresh(f"{place.pointer}_early"), place.offset(writer)
            own = writer.condition(g for g in wanted if g.index.variables & place.address.variables)
            offset = f"{own} ? {offset} : 0" if own else offset
            writer.line(f"auto {name} = ft::load_early({place.pointer}, {offset});")
            self.values.loaded[element] = f"{name}.value()"
        self.values.load(shared)

    def unpack(self) -> None:
        for element, (word, place) in self.places.items():
            kind = element.tensor.dtype.cuda
            self.values.loaded[element] = f"ft::element_of<{kind}>(word{word}, {place})"
        self.values.load(self.walk.stage.steps)
        results = self.walk.stage.stores
        forms = [*filter(None, map(self._affine, results))]
        if len(forms) == len(results) and len({each.form for each in forms}) == 1:
            pairs = list(map(self._pair, forms[::2], forms[1::2]))
        else:
            self._convert_fields_quickly()
            pairs = list(map(self._pair_of, results[::2], results[1::2]))
        self.writer.line(f"return ft::Run<{len(pairs)}>{{")
        for each in pairs:
            self.writer.line(f"    {each}.bits,")
        self.writer.line("};")

    def _affine(self, result: Element) -> _Affine | None:
        """An element in the usual form: at most a sum, and then a product and a sum."""
        ops, terms, value = list[str](), list[_Term](), self._bare(result, may_round=True)
        while (start := self._start(value)) is None:
            step = self.bits.steps[value]
            op = {"add": "+", "sub": "-", "mul": "*"}.get(_name(step))
            shared = [each for each in step.operands if each not in self.varying]
            if not (
                op and len(shared) == 1 and self._is_16_bit(shared[0]) and self._is_exact(step)
            ):
                return None
            if op == "-" and step.operands[0] is shared[0]:
                return None
            ops, terms = [op, *ops], [shared[0], *terms]
            value = self._bare(next(e for e in step.operands if e in self.varying), may_round=False)
        if isinstance(start, Field) and ops and ops[0] != "*":
            number = self.bits.constant(terms[0])
            if number is not None and number == (whole := int(number.real)):
                moved = replace(start, bias=start.bias + whole * (1 if ops[0] == "+" else -1))
                if _is_small(moved):
                    start, ops, terms = moved, ops[1:], terms[1:]
        found = _Affine(start, tuple(ops), tuple(terms))
        return found if self._keeps_its_digits(found) else None

    def _keeps_its_digits(self, own: _Affine) -> bool:
        """Whether 16 bits suffice. A sum that rounds may be scaled, but not added to."""
        sums, _, after = "".join(own.ops).partition("*")
        if len(sums) > isinstance(own.start, Field) or after not in ("", "+", "-"):
            return False
        if not (sums and after and isinstance(own.start, Field)):
            return True
        term = own.terms[0]
        bounds = self._bounds(
            self._bare(term, may_round=False) if isinstance(term, Element) else term
        )
        return (
            bounds is not None
            and sum(max(map(abs, b)) for b in (bounds, own.start.bounds)) <= _EXACT
        )

    def _bare(self, term: _Term, may_round: bool) -> Element:
        """An element before its moves, and before the casts that leave its value as it is."""
        while True:
            term = self.bits.unmoved(term)
            assert isinstance(term, Element)
            step = self.bits.steps[term]
            if _name(step) != "cast":
                return term
            (source,) = step.operands
            assert isinstance(source, Element)
            old, new = source.tensor.dtype, term.tensor.dtype
            bounds = self._bounds(source)
            is_whole = bounds and _are_exact(bounds) and (new.is_floating or fits(bounds, new))
            is_rounding = may_round and new is self.dtype and old is DataType.Float
            if not ((is_whole and not new.is_float8) or _widens(old, new) or is_rounding):
                return term
            term = source

    def _start(self, element: Element) -> Field | Element | None:
        """The element as pairs.cuh converts it, if it is a small field or an 8-bit float."""
        if element in self.places and element.tensor.dtype.is_float8:
            return element
        field = self.bits.fields.get(element)
        is_sum = field and field.holder == element and self._bounds(element) != field.bounds
        return field if field and _is_small(field) and not is_sum else None

    def _bounds(self, term: _Term) -> tuple[int, int] | None:
        """The least and the most that an integer may be. They are closer for a sum of fields."""
        if isinstance(number := self.bits.constant(term), int):
            return number, number
        if not isinstance(term := self.bits.unmoved(term), Element) or term not in self.bits.fields:
            return None
        step = self.bits.steps[term]
        own = [*map(self._bounds, step.operands)] if _name(step) in ("add", "sub") else []
        if own and None not in own:
            (a, b), (c, d) = filter(None, own)
            bounds = (a + c, b + d) if _name(step) == "add" else (a - d, b - c)
            if fits(bounds, term.tensor.dtype):
                return bounds
        return self.bits.fields[term].bounds

    def _is_exact(self, step: Step) -> bool:
        """Whether an op is one of float32, or a sum of integers that neither wraps nor is large."""
        if step.element.tensor.dtype is DataType.Float:
            return True
        bounds, field = self._bounds(step.element), self.bits.fields.get(step.element)
        return bool(bounds and field and _are_exact(bounds) and bounds != field.bounds)

    def _is_16_bit(self, term: _Term) -> bool:
        """Whether the operand's dtype holds all the values that a term may have."""
        if (number := self.bits.constant(term)) is not None:
            return bool(self.dtype.numpy.type(number.real).astype(float) == number)
        if isinstance(self.bits.unmoved(term), Scalar):
            return False
        bare = self._bare(term, may_round=False)
        bounds = self._bounds(bare)
        dtype = bare.tensor.dtype
        return dtype is self.dtype or dtype.is_signed_float8 or bool(bounds and _are_exact(bounds))

    def _pair(self, low: _Affine, high: _Affine) -> str:
        kind, starts = f"ft::Pair<{self.dtype.cuda}>", (low.start, high.start)
        if isinstance(first := low.start, Field):
            fields = [each for each in starts if isinstance(each, Field)]
            settings = first.bits, str(first.is_signed).lower(), first.bias
            numbers = ", ".join(map(str, (*settings, *(each.offset for each in fields))))
            value = f"{kind}::of_fields<{numbers}>({', '.join(map(self._word, fields))})"
        else:
            bytes_ = (str(self.places[each][1]) for each in starts if isinstance(each, Element))
            value = f"{kind}::of_bytes<{first.tensor.dtype.cuda}>(word0, {', '.join(bytes_)})"
        ops, terms = [*low.ops], list(map(self._pair_of, low.terms, high.terms))
        while ops:
            if ops[0] == "*" and len(ops) == 2:
                return f"{value}.times_plus({terms[0]}, {'-' * (ops[1] == '-')}{terms[1]})"
            value = f"({value} {ops.pop(0)} {terms.pop(0)})"
        return f"{kind}({value})"

    def _pair_of(self, low: _Term, high: _Term) -> str:
        return f"ft::Pair<{self.dtype.cuda}>::of({self._rounded(low)}, {self._rounded(high)})"

    def _rounded(self, term: _Term) -> str:
        if (number := self.bits.constant(term)) is not None:
            return literal(float(number.real), self.dtype)
        assert isinstance(term, Element)
        term = term if term in self.varying else self._bare(term, may_round=False)
        return convert(self._computed(term), term.tensor.dtype, self.dtype)

    def _word(self, field: Field) -> str:
        if isinstance(field.holder, int):
            return f"word{field.holder}"
        return f"unsigned({self._computed(field.holder)})"

    def _convert_fields_quickly(self) -> None:
        """Has each float that is a small field made from its bits, since a conversion is slow."""
        for element, step in self.bits.steps.items():
            is_float = element.tensor.dtype is DataType.Float or element.tensor.dtype.is_float16
            if is_float and _name(step) == "cast" and element in self.varying:
                field = self.bits.fields.get(self._bare(element, may_round=False))
                if field and _is_small(field):
                    settings = f"{field.offset}, {field.bits}, {str(field.is_signed).lower()}"
                    wide = f"ft::field_as_float<{settings}>({self._word(field)}, {field.bias})"
                    self.values.loaded[element] = convert(
                        wide, DataType.Float, element.tensor.dtype
                    )

    def _computed(self, element: Element) -> str:
        """Writes the steps that an element still needs, and returns its C++."""
        known = self.values.loaded
        own = needed_for([element], self.walk.stage.steps, known)
        known.update(self.values.compute(own, self.predicates))
        return known[element]


def _name(step: Step) -> str:
    op = step.element.tensor.definition
    return op.name if op and not step.is_read else ""


def _widens(old: DataType, new: DataType) -> bool:
    """Whether a cast is from an 8-bit float to a wider one, or from a 16-bit one to float32."""
    if old.is_float8:
        return new.is_floating and new.itemsize > 1
    return old.is_float16 and new is DataType.Float


def _are_exact(bounds: tuple[int, int]) -> bool:
    return max(map(abs, bounds)) <= _EXACT


def _is_small(field: Field) -> bool:
    is_in_word = field.bits <= 8 and field.offset + field.bits <= 32
    return is_in_word and _are_exact(field.bounds) and -_MOST_BIAS <= field.bias <= _EXACT // 2
