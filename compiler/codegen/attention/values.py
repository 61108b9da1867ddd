"""The pointwise generator, as attention's closures use it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.codegen.stages import Loop, Stage
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import LoopDomain
from compiler.ir.dtypes import DataType
from compiler.ir.elements import Element, Step
from compiler.ir.graph import Scalar, Value
from compiler.ir.index import Predicate
from compiler.ir.sizes import typical
from compiler.ir.solver import UNSOLVED

_SMALL = 2**28
_ADDING = ("add", "sub")
_CHOOSING = ("neg", "abs", "minimum", "maximum", "where", "set")


class ClosureValues(TileValues):
    """Writes the loads and the arithmetic of some steps. `given` has the C++ for any known ones."""

    def __init__(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        steps: Sequence[Step],
        loops: Sequence[Loop],
        predicates: Sequence[Predicate],
        given: Mapping[Element, str] | None = None,
    ) -> None:
        solutions = {step.element.tensor: UNSOLVED for step in steps[-1:]}
        stage = Stage(LoopDomain.over(()), solutions, [*loops], steps=[*steps])
        super().__init__(writer, names, stage, loops, predicates)
        self.loaded.update(given or {})
        self.small = small_integers(steps)

    def _value(
        self, step: Step, values: Mapping[Element, str], unchecked: Sequence[Predicate]
    ) -> str:
        """Says where an int64 fits in 32 bits, which takes far fewer instructions to convert."""
        value = super()._value(step, values, unchecked)
        return f"int({value})" if step.element in self.small else value


def small_integers(steps: Sequence[Step]) -> set[Element]:
    """The int64 elements that only add up a few positions and constants."""
    bounds: dict[Element, int] = {}

    def bound(operand: Element | Scalar) -> int:
        if isinstance(operand, Element):
            return 1 if operand.tensor.dtype is DataType.Bool else bounds.get(operand, _SMALL * 8)
        return _SMALL * 8 if operand.constant is None else int(abs(operand.constant))

    for step in steps:
        tensor, op = step.element.tensor, step.element.tensor.definition
        if op is None or tensor.dtype is not DataType.Int:
            continue
        if op.name == "iota":
            is_small = typical(tensor.size) <= _SMALL // 16 and tensor.size <= _SMALL
            bounds[step.element] = _SMALL if is_small else _SMALL * 8
        elif step.operands and (op.may_view or op.name in (*_ADDING, *_CHOOSING)):
            bounds[step.element] = (sum if op.name in _ADDING else max)(map(bound, step.operands))
    return {element for element, own in bounds.items() if own < _SMALL * 8}
