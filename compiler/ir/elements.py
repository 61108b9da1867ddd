"""Works out which elements of which tensors one iteration of a loop nest needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from compiler.ir.access import access, reshape_groups
from compiler.ir.domain import IterDomain
from compiler.ir.graph import Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.index import ZERO, Index, Lookup, Predicate, Variable
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.indexing import CATS
from compiler.ir.ops.record import Gather
from compiler.ir.solver import Parts, Solution, flatten

# From some predicates and others that hold: those that need a test, or None if they never pass.
Undecided: TypeAlias = Callable[
    [tuple[Predicate, ...], tuple[Predicate, ...]], tuple[Predicate, ...] | None
]


@dataclass(frozen=True)
class Element:
    """A tensor at one logical index.

    Where a predicate in `mask` fails, the index may lie outside the tensor. Memory is not read
    there, and the pad, cat or gather that made the mask takes another value.
    """

    tensor: Tensor
    index: tuple[Index, ...]
    mask: tuple[Predicate, ...] = ()

    @staticmethod
    def at(tensor: Tensor, indices: Mapping[IterDomain, Index]) -> Element:
        return Element(tensor, tuple(indices[axis] for axis in tensor.axes))

    @property
    def on_axes(self) -> dict[IterDomain, Index]:
        return dict(zip(self.tensor.axes, self.index, strict=True))

    @property
    def address(self) -> Index:
        """The element's offset in its tensor's global memory, in elements."""
        layout, indices = self.tensor.layout, self.on_axes
        return sum((indices[axis] * layout.stride(axis) for axis in layout.moving_axes), ZERO)

    @property
    def taps(self) -> list[Variable]:
        """The taps that it differs along, if it is one of a window's terms or goes into one."""
        return sorted((each for each in self.variables if each.is_tap), key=lambda tap: tap.name)

    @property
    def expressions(self) -> tuple[Index, ...]:
        """Every index that the element depends on: its own, and those in its mask."""
        return (*self.index, *(predicate.index for predicate in self.mask))

    @property
    def variables(self) -> frozenset[Variable]:
        """The loop variables in its `expressions`."""
        return frozenset[Variable]().union(*(index.variables for index in self.expressions))


@dataclass(frozen=True)
class Step:
    """How to get an element: from memory, or from its operands."""

    element: Element
    is_read: bool = False
    operands: tuple[Element | Scalar, ...] = ()
    conditions: tuple[tuple[Predicate, ...], ...] = ()  # for each operand: where it gives the value
    reader: tuple[Element, int] | None = None  # its first reader, and which operand it is there


def step_for(element: Element, solution: Solution) -> Step:
    """The step that computes an element from its operands, in the iteration `solution`."""
    tensor, operation = element.tensor, element.tensor.definition
    assert operation is not None
    index, outer = element.index, element.mask
    if tensor.is_reduction:  # whose terms are the same, however its result is read
        index, outer = tuple(solution.indices[root] for root in tensor.loop.roots), ()
    elif operation.is_scatter:
        return replace(scatter_step(operation, solution), element=element)
    elif operation.is_window:
        assert not element.taps, "passes/storage.py stores a window that another one reads"
        index += tuple(ZERO if tap.extent == 1 else Index.of(tap) for tap in taps_of(operation))

    def read(place: int, position: Index = ZERO) -> tuple[Element | Scalar, tuple[Predicate, ...]]:
        value = operation.inputs[place]
        if isinstance(value, Scalar):
            return value, ()
        found = access(operation, place, index, solution, position)
        mask = tuple(dict.fromkeys(outer + found.predicates))
        return Element(value, found.index, mask), found.predicates

    if isinstance(operation.kind, Gather):
        position, _ = reads = read(1)
        assert isinstance(position, Element)
        size = operation.tensor_inputs[0].axes[operation.dims[0]].known_size
        lookup = looked_up(
            position, size, solution, operation.kind.is_checked, operation.counts_from_end
        )
        found = [read(0, lookup), reads]
    else:
        found = [read(n) for n in range(len(operation.read_inputs))]
    return Step(element, False, tuple(each for each, _ in found), tuple(each for _, each in found))


def taps_of(window: Operation) -> list[Variable]:
    """The counters of a window's taps. Windows of one shape have the same, and so share loads."""
    sizes = (window.tensor_inputs[0].shape[dim] for dim in window.dims)
    return [Variable(f"w{place}", size, is_tap=True) for place, size in enumerate(sizes)]


def looked_up(
    position: Element,
    size: int,
    solution: Solution,
    is_checked: bool,
    counts_from_end: bool = False,
) -> Index:
    """The index that an element holds, for an axis of this size."""
    variables = _variables(position, solution.predicates)
    return Index.of(Lookup(position, size, variables, counts_from_end, is_checked))


def scatter_step(
    scatter: Operation,
    solution: Solution,
    index: Sequence[Index] | None = None,
    mask: tuple[Predicate, ...] = (),
) -> Step:
    """The store of a scatter's value at `index`, or by default of the one that its loops are at.

    The step's operands are that value, and then its positions.
    """
    result, (values, _, *positions) = as_tensor(scatter.output), scatter.tensor_inputs
    index = [solution.indices[root] for root in result.loop.roots] if index is None else index
    value, *places = (
        Element(
            t, tuple(ZERO if a.is_unit else i for a, i in zip(t.axes, index, strict=True)), mask
        )
        for t in (values, *positions)
    )
    target, is_checked = [*value.index], not scatter.kind.is_update
    for dim, place in zip(scatter.dims, places, strict=True):
        size = result.axes[dim].known_size
        target[dim] = looked_up(place, size, solution, is_checked, scatter.counts_from_end)
    return Step(Element(result, tuple(target), mask), False, (value, *places))


def _variables(element: Element, predicates: Iterable[Predicate]) -> frozenset[Variable]:
    """The loop variables that change an element or its predicates, and so need another load."""
    return element.variables.union(*(predicate.index.nonlinear for predicate in predicates))


def plan_elements(
    results: Sequence[Element],
    solution: Solution,
    buffered: Container[Value] = (),
    is_persistent: Callable[[Element], bool] = lambda _: False,
    undecided: Undecided | None = None,
) -> list[Step]:
    """The steps that compute the results, each after its operands and each only once.

    Inputs, `buffered` tensors and persistent elements are read, and not computed. With `undecided`,
    a pad or a cat has only the operands and the predicates that this leaves it.
    """
    wanted: dict[Tensor, dict[Element, tuple[Element, int] | None]] = {}
    for result in results:
        wanted.setdefault(result.tensor, {})[result] = None
    own = dict.fromkeys(wanted)

    def is_given(value: Value) -> bool:
        is_empty = isinstance(value, Tensor) and value.size == 0
        return is_empty or (value not in own and value in buffered)

    steps, merges = [], dict[tuple[Predicate, ...], Parts]()
    for operation in reversed(operations_for(own, is_given)):
        tensor = operation.output
        assert isinstance(tensor, Tensor), "a kernel's scalars are computed before its launch"
        for element, reader in wanted.pop(tensor, {}).items():
            if is_persistent(element):
                steps.append(Step(element, is_read=True, reader=reader))
                continue
            is_tapped = operation.name == "reshape" and element.taps
            step = step_for(element, _undoing(element, solution, merges) if is_tapped else solution)
            if undecided and operation.name in (*CATS, "pad"):
                step = _pruned(step, undecided)
            steps.append(Step(element, False, step.operands, step.conditions, reader))
            for place, operand in enumerate(step.operands):
                if isinstance(operand, Element):
                    wanted.setdefault(operand.tensor, {}).setdefault(operand, (element, place))
    steps += [
        Step(element, is_read=tensor.size > 0, reader=reader)
        for tensor, elements in wanted.items()
        for element, reader in elements.items()
    ]
    return steps[::-1]


def _pruned(step: Step, undecided: Undecided) -> Step:
    """The step of a pad or a cat, without the operands that it never takes."""
    given, kept = step.element.mask, []
    for operand, conditions in zip(step.operands, step.conditions, strict=True):
        if (left := undecided(conditions, given)) is not None:
            mask = tuple(dict.fromkeys(given + left))
            kept.append(
                (
                    replace(operand, mask=mask)
                    if conditions and isinstance(operand, Element)
                    else operand,
                    left,
                )
            )
    return Step(step.element, False, *zip(*kept, strict=True))


def _undoing(
    reshaped: Element, solution: Solution, merges: dict[tuple[Predicate, ...], Parts]
) -> Solution:
    """The solution, with the axes that the reshapes after this one merged. It adds its own.

    A window's taps then get their rows and columns back without a division, and can share a patch.
    A column is within its row only where the mask holds, so `merges` keeps each under its mask.
    """
    op, mask, axes = reshaped.tensor.definition, reshaped.mask, reshaped.tensor.axes
    assert op is not None
    known = dict(solution.parts)
    for length in range(len(mask) + 1):
        known |= merges.get(mask[:length], {})
    own = dict(merges.get(mask, {}))
    for _, group in reshape_groups(op.tensor_inputs[0].axes, axes):
        for place in range(len(axes))[group][1:]:
            outer, inner = axes[group.start : place], axes[place]
            index = flatten(reshaped.index[group.start : place], outer), reshaped.index[place]
            count, size = math.prod(axis.known_size for axis in outer), max(inner.known_size, 1)
            own[index[0] * size + index[1], count, size] = index
    merges[mask] = own
    return replace(solution, parts=known)


def needed_for(
    results: Iterable[Element], steps: Sequence[Step], known: Container[Element] = ()
) -> list[Step]:
    """The steps that some results need, in order, back to those of any `known` elements."""
    needed = set[Element | Scalar](results)
    for step in reversed(steps):
        if step.element in needed and step.element not in known:
            needed.update(step.operands)
    return [step for step in steps if step.element in needed]


def path_to(step: Step, steps: Mapping[Element, Step]) -> tuple[Tensor, tuple[int, ...]]:
    """The result that needs a step, and the operand to take at each op on the way from it."""
    path = []
    while step.reader is not None:
        reader, place = step.reader
        path.append(place)
        step = steps[reader]
    return step.element.tensor, tuple(reversed(path))


def as_reshaped(step: Step, steps: Mapping[Element, Step]) -> Element:
    """The element that a step reads, in a view of its memory with the shape that its readers give.

    A window's taps have plain indices there, even if the tensor is stored with its planes flat.
    """
    found, view = step.element, step.element.tensor
    while step.reader is not None:
        shape, step = step.element.tensor.shape, steps[reader := step.reader[0]]
        op = reader.tensor.definition
        assert op is not None
        if op.name == "reshape" or (op.name == "permute" and view.shape == shape):
            moved = allocated(apply_to_tensors(op.name, [view], view.dtype, op.dims, op.amounts))
            if moved.is_view:  # and if not, a later reshape may still be
                view = moved
                found = replace(reader, tensor=view) if op.name == "reshape" else found
        elif not op.is_elementwise or reader.tensor.shape != shape:
            break
    return found


def follow_path(result: Tensor, path: Sequence[int], solution: Solution) -> Element:
    """The element that is reached from `result` by taking operand `path[n]` at the nth op."""
    element = Element.at(result, solution.indices)
    for place in path:
        operand = step_for(element, solution).operands[place]
        assert isinstance(operand, Element)
        element = operand
    return element
