"""`generic` and `einsum`, for both frontends. `passes/canonicalize.py` decides how each runs."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError, ShapeError
from compiler.frontend.ops.elementwise import Handle, accumulated_type
from compiler.frontend.ops.equation import Labels, parse_equation
from compiler.frontend.ops.movement import spread
from compiler.frontend.ops.promotion import promote
from compiler.frontend.ops.reduction import ReductionOps
from compiler.ir.dtypes import DataType
from compiler.ir.evaluate import evaluate_scalar
from compiler.ir.generic import apply_generic, dependents, instantiate
from compiler.ir.graph import Generic, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import cast, compute
from compiler.ir.shapes import differ

_ITERATOR_TYPES = ("parallel", "reduction")


class ContractionOps(ReductionOps[Handle]):
    def generic(
        self,
        ins: Sequence[Handle],
        out: Handle,
        indexing_maps: Sequence[Callable[..., object]],
        iterator_types: Sequence[str],
        body: Callable[..., object],
    ) -> Handle:
        """MLIR's `linalg.generic`. `out` gives the initial values, and is not written to."""
        _check_generic(ins, indexing_maps, iterator_types)
        operands = [self._stored("generic", each) for each in (*ins, out)]
        loops = tuple(Scalar(DataType.Int) for _ in iterator_types)
        maps = tuple(
            self._trace_map(place, indexing_maps[place], loops, operand.rank)
            for place, operand in enumerate(operands)
        )
        if any(index not in loops and index.constant is None for index in maps[-1]):
            raise ProgramError("each index in generic's output map must be a loop or a constant")
        elements = [Tensor(operand.dtype, ()) for operand in operands]
        result = self._trace_body(body, elements)
        captured = _captured_by(result, elements)
        parameters = {
            value: Tensor(value.dtype, ()) if isinstance(value, Tensor) else Scalar(value.dtype)
            for value in captured
        }
        generic = Generic(
            loops,
            tuple(f"d{number}" for number in range(len(loops))),
            tuple(kind == "reduction" for kind in iterator_types),
            maps,
            (*elements, *parameters.values()),
            instantiate(result, parameters),
        )
        # It stays one node until its sizes are known. Its indices can then be checked, and one
        # matcher finds the matmuls among generics, einsums and sums of products.
        return self._result(apply_generic(generic, [*operands, *captured]))

    def einsum(self, equation: str, *operands: Handle | Sequence[Handle]) -> Handle:
        """`torch.einsum`. More than two operands are contracted from the left."""
        given = spread(operands)
        inputs, output = parse_equation(equation, [self._tensor("einsum", x).rank for x in given])
        dtype = promote([self._operand(each).dtype for each in given])
        uses = Counter([*output, *(label for labels in inputs for label in set(labels))])
        terms = [
            self._alone(self.cast(operand, dtype), labels, uses)
            for operand, labels in zip(given, inputs, strict=True)
        ]
        (result, labels), *others = terms
        for place, (operand, own) in enumerate(others, 1):
            later = {*output, *(label for _, rest in others[place:] for label in rest)}
            kept = [each for each in dict.fromkeys(labels + own) if each in later]
            # As for a batched matmul, the axes that both have go first.
            kept.sort(key=lambda each: not (each in labels and each in own))
            wanted = output if place == len(others) else tuple(kept)
            result, labels = self._contract([(result, labels), (operand, own)], wanted), wanted
        if labels == output:
            return result
        return self.permute(result, [labels.index(label) for label in output])

    def _trace_map(
        self, place: int, function: Callable[..., object], loops: Sequence[Scalar], rank: int
    ) -> tuple[Scalar, ...]:
        _check_arity(f"generic's map {place}", function, len(loops), "loop")
        found = function(*map(self._result, loops))
        parts = found if isinstance(found, Sequence) else [found]
        if len(parts) != rank:
            raise ShapeError(f"generic's map {place} gives {len(parts)} indices for {rank} axes")
        return tuple(_index(self._scalar("an index", part), loops) for part in parts)

    def _trace_body(self, body: Callable[..., object], elements: Sequence[Tensor]) -> Value:
        _check_arity("generic's body", body, len(elements), "operand, the output among them")
        found = body(*map(self._result, elements))
        if found is None or isinstance(found, Sequence):
            raise ProgramError(f"generic's body must return one element, not {found!r}")
        result, dtype = self._operand(found), elements[-1].dtype
        if isinstance(result.value, Tensor) and result.value.rank:
            raise ShapeError("generic's body must return one element: put a tensor in `ins`")
        if result.dtype.category > dtype.category:
            raise DTypeError(
                f"generic's body gives {result.dtype.value} for an output of {dtype.value}: cast it"
            )
        return cast(result.value, dtype)

    def _alone(self, operand: Handle, labels: Labels, uses: Counter[str]) -> tuple[Handle, Labels]:
        """Takes an einsum operand's diagonals, and sums the axes that only it has."""
        if (distinct := tuple(dict.fromkeys(labels))) != labels:
            axes = self._tensor("einsum", operand).axes
            for label, axis in zip(labels, axes, strict=True):
                if differ(first := axes[labels.index(label)], axis):
                    raise ShapeError(
                        f"einsum's {label} repeats on axes of sizes {first.size} and {axis.size}"
                    )
            operand = self._contract([(operand, labels)], distinct)
        if lone := [place for place, label in enumerate(distinct) if uses[label] == 1]:
            operand = self.sum(operand, lone)
        return operand, tuple(label for label in distinct if uses[label] > 1)

    def _contract(self, terms: Sequence[tuple[Handle, Labels]], output: Labels) -> Handle:
        """The generic that multiplies one or two operands, and sums what `output` leaves out."""
        given = promote([self._operand(operand).dtype for operand, _ in terms])
        dtype = accumulated_type(given)
        labels = tuple(dict.fromkeys([*output, *(label for _, own in terms for label in own)]))
        loops = {label: Scalar(DataType.Int) for label in labels}
        elements = [Tensor(dtype, ()) for _ in range(len(terms) + 1)]
        *factors, total = (cast(element, dtype.widened) for element in elements)
        term = compute("mul", *factors) if len(factors) == 2 else factors[0]
        generic = Generic(
            tuple(loops.values()),
            labels,
            tuple(label not in output for label in labels),
            tuple(tuple(loops[x] for x in own) for own in (*(own for _, own in terms), output)),
            tuple(elements),
            cast(compute("add", total, term), dtype),
            is_einsum=True,
        )
        operands = [self._stored("einsum", self.cast(operand, dtype)) for operand, _ in terms]
        return self._accumulated(apply_generic(generic, operands), given)


def _check_generic(ins: object, maps: object, iterator_types: object) -> None:
    if not (
        isinstance(ins, list | tuple)
        and isinstance(maps, list | tuple)
        and isinstance(iterator_types, list | tuple)
    ):
        raise ArgumentTypeError("generic takes its ins, indexing_maps and iterator_types as lists")
    if len(maps) != len(ins) + 1:
        raise ProgramError(
            f"generic needs a map for each of {len(ins)} inputs and one for the output, but got "
            f"{len(maps)}"
        )
    for kind in iterator_types:
        if kind not in _ITERATOR_TYPES:
            raise ProgramError(f'an iterator type is "parallel" or "reduction", not {kind!r}')


def _check_arity(role: str, function: Callable[..., object], count: int, each: str) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"{role} must be a function, not a {type(function).__name__}")
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise ProgramError(f"{role} must take {count} arguments, one for each {each}") from None


def _index(index: Scalar, loops: Sequence[Scalar]) -> Scalar:
    """Checks an index of a generic's map, and folds all that depends on no loop to constants."""
    if index.dtype is not DataType.Int:
        raise DTypeError(f"an index in generic's maps must be an int, not {index.dtype.value}")
    fixed = _captured_by(index, loops)
    read = [*fixed, *(value for op in operations_for(fixed) for value in op.inputs)]
    if any(
        isinstance(value, Tensor) or (value.definition is None and value.constant is None)
        for value in read
    ):
        raise ProgramError(
            "an index in generic's maps is made of loops and constants, not of run-time values"
        )
    settled = instantiate(
        index, {each: Scalar(each.dtype, evaluate_scalar(each)) for each in fixed}
    )
    assert isinstance(settled, Scalar)
    return settled


def _captured_by(result: Value, parameters: Sequence[Value]) -> list[Value]:
    """What a function reads besides its parameters and constants."""
    own = dependents([result], parameters)
    operations = operations_for([result], lambda value: value not in own)
    for op in operations:
        if not op.is_elementwise or op.name == "segment_set":
            raise ProgramError(f"generic's functions take only elementwise ops, and not {op.name}")
    read = dict.fromkeys([result, *(value for op in operations for value in op.inputs)])
    captured = [v for v in read if v not in own and (isinstance(v, Tensor) or v.constant is None)]
    if any(op.name == "philox" for op in operations_for(captured)):
        raise ProgramError("generic's body would draw one number for all elements: put it in `ins`")
    return captured
