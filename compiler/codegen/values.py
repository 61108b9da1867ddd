"""Writes the loads and the arithmetic of one tile."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from compiler.codegen.expressions import combined, convert, expression, literal
from compiler.codegen.patches import load_patch, within_bounds
from compiler.codegen.stages import Loop, Stage, tap_loops
from compiler.codegen.tiles import extents, hold_somewhere, offset_terms, subscripts
from compiler.codegen.transfer import Loaded, Place, load, unpacked
from compiler.codegen.writer import Writer
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step, as_reshaped, needed_for, taps_of
from compiler.ir.graph import Operation, Scalar, Tensor, Value
from compiler.ir.index import Lookup, Predicate
from compiler.ir.ops.indexing import CATS
from compiler.ir.ops.reductions import lowest
from compiler.ir.sizes import typical
from compiler.ir.solver import flatten

_FILLING = ("pad", "unfold", "dilate")  # whose second operand stands where the first has no element


def _keeps_zero(op: Operation) -> bool:
    """Whether an op's result is zero, of either sign, wherever its first operand is."""
    if op.name == "unfold":
        return isinstance(fill := op.inputs[1], Scalar) and fill.constant == 0
    return op.may_view or op.name in ("cast", "relu", "stretch")


def in_memory_order(tile: Sequence[Loop], place: Place) -> Sequence[Loop]:
    """A tile's loops, with the last two swapped if only the outer has lanes adjacent in memory."""
    lanes = [each.variable for each in tile[-2:] if each.variable.is_lane]
    is_across = [*map(place.is_consecutive, lanes)] == [True, False]
    return [*tile[:-2], tile[-1], tile[-2]] if is_across else tile


class TileValues:
    """Writes one tile's loads and arithmetic, and tracks the C++ for each loaded element."""

    def __init__(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        stage: Stage,
        tile: Sequence[Loop],
        predicates: Sequence[Predicate],
    ) -> None:
        self._writer, self.names, self._stage = writer, names, stage
        self._tile, self._predicates = tile, predicates
        self.loaded: dict[Element, str] = {}
        self._looked_up = set(stage.bounds)
        # The factors of each rescaling. Its product is exact, so a `sub` of it can be one fma.
        self._exact_products: dict[Element | Scalar, str] = {}
        self._unfinished: list[tuple[Sequence[Loop], str]] = []
        # For an element of a patch, or one made from it: it is 0 where any of these fails.
        self._zero_unless: dict[Element | Scalar, set[Predicate]] = {}

    def load(self, steps: Sequence[Step]) -> None:
        """Writes all the loads that these steps need, with the indices of gathers first."""
        self.start_loads(steps)
        self.finish_loads()

    def start_loads(self, steps: Sequence[Step]) -> None:
        """Starts the loads that these steps need. Only a gather waits here, for its indices."""
        writer, stage = self._writer, self._stage
        for step in steps:
            for index in step.element.expressions:
                for lookup in index.lookups:
                    self._look_up(lookup)
        by_element = {step.element: step for step in stage.steps}
        for element in (step.element for step in steps if step.is_read):
            if element in self.loaded or element in self._stage.reads:
                continue
            if (persistent := self._stage.persistent.get(element)) is None:
                slab = stage.slabs.get(element.tensor)
                place = Place.of(element, self.names[element.tensor], slab)
                predicates = [*self._predicates, *element.mask]
                loops = [*tap_loops(element.taps), *in_memory_order(self._tile, place)]
                viewed = stage.tensor.loads_patches and as_reshaped(by_element[element], by_element)
                if viewed and (patch := load_patch(writer, place, viewed, loops)):
                    loaded, self._zero_unless[element] = patch, within_bounds(viewed)
                else:
                    loaded = load(writer, place, loops, predicates, self._is_weight(place))
            elif persistent.slot is not None:
                loaded = load(writer, Place.holding(persistent), self._tile, [])
            else:
                loaded = Loaded(persistent.register)
            self.loaded[element] = loaded.value
            if loaded.vector and stage.uses_loads_later:
                self.loaded[element] = unpacked(loaded.vector, self._tile[-1])
            self._unfinished += [loaded.unfinished] if loaded.unfinished else []

    def finish_loads(self) -> None:
        """Writes the lines that wait for each started `ft::Window`, and shift it into place."""
        for loops, line in self._unfinished:
            with self._writer.loops(loops):
                self._writer.line(line)
        self._unfinished = []

    def _is_weight(self, place: Place) -> bool:
        """Whether a nest with a persistent row reads this whole tensor again for other rows."""
        stage, (low, high) = self._stage, place.span
        size = math.prod(typical(axis.known_size) for axis in stage.domain.roots)
        return bool(stage.persistent or stage.fills) and 2 * typical(high - low) <= size

    def compute(self, steps: Sequence[Step], unchecked: Sequence[Predicate]) -> dict[Element, str]:
        """Writes one iteration's arithmetic, and returns the C++ for each element.

        The predicates in `unchecked` may not hold where this code runs.
        """
        self._exact_products = {}
        return self._compute([s for s in steps if not s.element.taps], self.loaded, unchecked)

    def _compute(
        self, steps: Sequence[Step], known: Mapping[Element, str], unchecked: Sequence[Predicate]
    ) -> dict[Element, str]:
        values = dict(known)
        for step in steps:
            element = step.element
            if element not in values:
                value = self._value(step, values, unchecked)
                values[element] = self._writer.fresh(self.names[element.tensor].lower())
                self._writer.line(f"const {element.tensor.dtype.cuda} {values[element]} = {value};")
        return values

    def _window(
        self, step: Step, values: Mapping[Element, str], unchecked: Sequence[Predicate]
    ) -> str:
        """Writes the loops over a window's taps, and returns the C++ for its result."""
        writer, tensor, (term, *initial) = self._writer, step.element.tensor, step.operands
        assert tensor.definition is not None
        assert isinstance(term, Element)
        steps, dtype = self.steps_for([term]), term.tensor.dtype
        loops, name = tap_loops(taps_of(tensor.definition)), tensor.definition.name
        total, tap = (writer.fresh(f"{self.names[tensor]}_{role}") for role in ("acc", "tap"))
        start = self._spelled(initial[0], values) if initial else literal(lowest(dtype), dtype)
        writer.line(f"{dtype.cuda} {total} = {start};")
        if name == "window_argmax":
            writer.line(f"int {tap} = 0;")
        with writer.loops(loops):
            inner = self._compute(steps, values, unchecked)
            value, product = inner[term], term.tensor.definition
            if name == "window_argmax":
                number = " + ".join(offset_terms(loops, 1))
                writer.line(f"if ({value} > {total} || {value} != {value}) {tap} = {number};")
            new = combined("add" if initial else "maximum", dtype, total, value)
            is_product = product and product.name == "mul" and steps[-1].operands
            if initial and is_product and dtype.is_floating:
                factors = (self._spelled(each, inner) for each in steps[-1].operands)
                new = f"fma({', '.join(factors)}, {total})"
            writer.line(f"{total} = {new};")
        if name == "window_argmax":
            return convert(tap, DataType.Int32, tensor.dtype)
        return convert(total, dtype, tensor.dtype)

    def _value(
        self, step: Step, values: Mapping[Element, str], unchecked: Sequence[Predicate]
    ) -> str:
        writer, element, tensor = self._writer, step.element, step.element.tensor
        zero = literal(0, tensor.dtype)
        if tensor.size == 0:
            return zero  # an empty tensor's value is never selected
        if step.is_read:
            buffer, offset = self._stage.reads[element]
            read = f"{buffer.name}[{writer.index(offset, bound=buffer.size)}]"
            may_stray = bool(offset.terms) or not 0 <= offset.constant < buffer.size
            condition = writer.condition([*(unchecked if may_stray else ()), *element.mask])
            return f"{condition} ? {read} : {zero}" if condition else read
        operation = tensor.definition
        assert operation is not None
        if operation.is_window:
            return self._window(step, values, unchecked)
        operands = [self._spelled(operand, values) for operand in step.operands]
        if (
            step.operands
            and (known := self._zero_unless.get(step.operands[0]))
            and _keeps_zero(operation)
        ):
            self._zero_unless[element] = known
            if operation.name == "unfold" and known.issuperset(step.conditions[0]):
                return operands[0]
        if operation.name == "table_entry":
            is_used = writer.condition([*unchecked, *element.mask]) or "true"
            table = f"((const {tensor.dtype.cuda}*)(ft::arena() + {operands[0]}))"
            return f"{is_used} ? {table}[{operands[1]}] : {zero}"
        if operation.name in ("iota", "philox"):
            number = flatten(element.index, tensor.axes)
            if operation.name == "iota":
                return writer.index(number, bound=tensor.size)
            counter, word = (
                writer.index(part, bound=tensor.size) for part in number.divide(4, tensor.size)
            )
            return f"ft::uniform({', '.join(operands)}, {counter}, {word})"
        if operation.name in CATS:  # a part is reached only if all those before it have ended
            choices = zip(step.conditions[:-1], operands, strict=False)
            chosen = (f"{writer.condition(ends[-1:]) or 'true'} ? {x} : " for ends, x in choices)
            return "".join(chosen) + operands[-1]
        if operation.name in _FILLING or operation.is_gather:
            condition = writer.condition(step.conditions[0])
            otherwise = zero if operation.is_gather else operands[-1]
            return f"{condition} ? {operands[0]} : {otherwise}" if condition else operands[0]
        if isinstance(operation.integer_divisor, Tensor):  # a scalar is checked before the launch
            is_nonzero = self._where_used(f"{operands[1]} != 0", element, unchecked)
            writer.line(f"ft::check_divisor({is_nonzero});")
        if operation.name == "group_end":
            is_valid = "({1} <= {0} && {0} <= {2})".format(*operands)
            writer.line(f"ft::check_offsets({self._where_used(is_valid, element, unchecked)});")
        if operation.is_rescaling:
            self._exact_products[element] = ", ".join(operands)
        if operation.name == "sub" and (factors := self._exact_products.get(step.operands[0])):
            return f"fma({factors}, -{operands[1]})"
        if (wide := self._before_rounding(step)) and wide in values:
            return f"ft::round_as_bfloat16({values[wide]})"
        return expression(operation, operands)

    def _where_used(self, test: str, element: Element, unchecked: Sequence[Predicate]) -> str:
        """The C++ `test`, made to pass wherever the element is out of bounds or masked."""
        is_used = self._writer.condition([*unchecked, *element.mask])
        return f"!({is_used}) || {test}" if is_used else test

    def _before_rounding(self, step: Step) -> Element | None:
        """The source of a float32 -> bfloat16 -> float32 round trip that ends at this step.

        Returns None for any other step, and if the bfloat16 is stored.
        """
        narrow = step.operands[0]
        if not isinstance(narrow, Element) or narrow in self._stage.stores:
            return None
        casts = (narrow.tensor.definition, step.element.tensor.definition)
        kinds = [(op.name, op.inputs[0].dtype, op.output.dtype) for op in casts if op and op.inputs]
        wide, short = DataType.Float, DataType.BFloat16
        if casts[0] is None or kinds != [("cast", wide, short), ("cast", short, wide)]:
            return None
        return replace(narrow, tensor=casts[0].tensor_inputs[0])

    def _spelled(self, operand: Element | Scalar, values: Mapping[Element, str]) -> str:
        if isinstance(operand, Element):
            return values[operand]
        if operand.constant is None:
            return self.names[operand]
        return literal(operand.constant, operand.dtype)

    def look_up_bounds(self) -> None:
        """Loads the range of a ragged reduction, which the tiles in its loop take as known."""
        self._looked_up.clear()
        for lookup in self._stage.bounds:
            self._look_up(lookup)

    def _look_up(self, lookup: Lookup) -> None:
        """Loads a gather's indices for the tile into registers, and checks their range."""
        if lookup in self._looked_up:
            return
        writer, element = self._writer, lookup.element
        assert isinstance(element, Element)
        steps = self.steps_for([element])
        self.load(steps)
        loops = [loop for loop in self._tile if loop.variable in lookup.variables]
        predicates = list(self._predicates)
        for loop in self._tile:
            predicates = predicates if loop in loops else hold_somewhere(predicates, loop.variable)
        loops[:0] = tap_loops(element.taps)
        name = writer.fresh(f"{self.names[element.tensor]}_position")
        position, in_range = name + subscripts(loops), writer.fresh(f"{name}_in_range")
        writer.line(f"index_t {name}{extents(loops)};")
        if lookup.is_checked:
            writer.line(f"bool {in_range} = true;")
        with writer.loops(loops):
            own = [s for s in steps if {*s.element.taps} <= {*element.taps}]
            value = self._compute(own, self.loaded, predicates)[element]
            size, from_end = writer.integer(lookup.extent), str(lookup.counts_from_end).lower()
            if lookup.is_checked:
                writer.line(f"{position} = ft::position<{from_end}>({value}, {size});")
                test = self._where_used(f"{position} < {size}", element, predicates)
                writer.line(f"{in_range} &= {test};")
            else:
                writer.line(f"{position} = {value};")
        if lookup.is_checked:
            writer.line(f"ft::check_indices({in_range});")
        writer.lookups[lookup] = position
        self._looked_up.add(lookup)

    def steps_for(self, elements: Sequence[Element]) -> list[Step]:
        """The stage's steps that these elements need, in order."""
        return needed_for(elements, self._stage.steps)
