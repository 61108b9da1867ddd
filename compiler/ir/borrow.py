"""Gives a tensor any loop domain that covers it, even one that borrows other tensors' axes."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence

from compiler.errors import ScheduleError
from compiler.ir.access import feeding_axes
from compiler.ir.domain import Axes, IterDomain, LoopDomain, Regroup, Resize, Step, position
from compiler.ir.graph import Fusion, Operation, Tensor, operations_for

_Path = tuple[tuple[IterDomain, int], ...]


def add_broadcast(fusion: Fusion, tensor: Tensor, place: int) -> None:
    """Inserts a broadcast loop, of one iteration, at `place` in a tensor's loop domain."""
    axes = list(tensor.loop.axes)
    axes.insert(position(place, len(axes) + 1), IterDomain.new_broadcast())
    set_loop_domain(fusion, tensor, axes)


def set_loop_domain(fusion: Fusion, tensor: Tensor, axes: Sequence[IterDomain]) -> None:
    """Makes `axes` a tensor's loops, or raises `ScheduleError` if they do not cover it once.

    They may be made from its own axes, from other tensors' axes, or from extra broadcasts.
    """
    for axis in axes:
        if not isinstance(axis, IterDomain):
            raise TypeError(f"a loop domain holds IterDomains, not {axis!r}")
        if list(axes).count(axis) > 1:
            raise ScheduleError(f"the loop domain holds the axis {axis} twice")
    roots = tensor.loop.roots
    starts, steps = _history(tensor.loop, axes)
    foreign = [axis for axis in starts if axis not in roots]
    unreached = [axis for axis in roots if axis not in starts]
    bridges = _Bridges(operations_for([*fusion.outputs, tensor])).build(unreached, foreign)

    for axis in (axis for step in (*bridges, *steps) for axis in step.sources):
        if axis in axes:
            raise ScheduleError(
                f"the loop domain holds both the axis {axis} and a part or a merge of it"
            )
    used = [axis for step in (*bridges, *steps) for axis in step.sources]
    made = [axis for step in (*bridges, *steps) for axis in step.results]
    for axis in (*roots, *made):
        if used.count(axis) > 1:
            raise ScheduleError(f"the loop domain walks the axis {axis} in two different ways")
        if axis not in used and axis not in axes and not axis.is_broadcast():
            where = f", which is logical axis {roots.index(axis)}" if axis in roots else ""
            raise ScheduleError(f"the loop domain misses the axis {axis}{where}")
    extras = tuple(axis for axis in foreign if axis not in made)
    for axis in extras:
        if not axis.is_broadcast():
            raise ScheduleError(
                f"the axis {axis} does not walk this tensor, and only a broadcast may be extra"
            )
    # A broadcast that was left out is still a loop, of one iteration.
    omitted = [axis for axis in (*roots, *made) if axis not in used and axis not in axes]
    known = [axis for axis in tensor.loop.extras if axis in extras]
    extras = (*known, *(axis for axis in extras if axis not in known))
    domain = LoopDomain(roots, [*axes, *omitted], [*bridges, *steps], extras)
    if any(len({a.is_reduction() for a in (*s.sources, *s.results)}) > 1 for s in bridges):
        # One loop cannot be both reduced and kept, so the tensor gets copies of the borrowed axes.
        model, domain = domain, LoopDomain.over(roots)
        domain.imitate(model, {root: root for root in roots})
    if not set(tensor.logical) <= set(domain.all_ids()):
        raise ScheduleError("partial results must keep the loops that rfactor left to their reader")
    tensor.loop = domain


def _history(own: LoopDomain, axes: Sequence[IterDomain]) -> tuple[list[IterDomain], list[Step]]:
    """The axes that `axes` were made from, and the steps that made them, in order."""
    made_by = {axis: step for step in own.steps for axis in step.results}
    starts: dict[IterDomain, None] = {}
    steps: dict[Step, None] = {}

    def visit(axis: IterDomain) -> None:
        step = None if axis in own.roots else made_by.get(axis, axis.definition)
        if step is None:
            starts[axis] = None
        elif step not in steps:
            for source in step.sources:
                visit(source)
            steps[step] = None

    for axis in axes:
        visit(axis)
    kept = [step for step in own.steps if step in steps]
    return list(starts), [*kept, *(step for step in steps if step not in kept)]


class _Bridges:
    """Finds the steps from a tensor's axes to those of the tensors around it."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._links: dict[IterDomain, list[tuple[IterDomain, _Path]]] = {}
        self._reshapes: list[tuple[Axes, Axes]] = []
        for op in operations:
            if op.is_opaque or op.generic or not isinstance(op.output, Tensor):
                continue
            if op.name == "reshape":
                old, new = op.tensor_inputs[0].axes, op.output.axes
                self._reshapes += [(old, new), (new, old)]
            for place in (n for n, value in enumerate(op.inputs) if isinstance(value, Tensor)):
                for axis, fed in feeding_axes(op, place).items():
                    self._links.setdefault(fed, []).append((axis, ((fed, 1),)))
                    self._links.setdefault(axis, []).append((fed, ((fed, -1),)))

    def build(self, sources: Sequence[IterDomain], targets: Sequence[IterDomain]) -> list[Step]:
        """The steps from `sources` to `targets`: resizes, and at most one reshape."""
        steps = self._resizes(sources, targets)
        sources = [axis for axis in sources if all(axis not in s.sources for s in steps)]
        targets = [axis for axis in targets if all(axis not in s.results for s in steps)]
        if all(axis.is_broadcast() for axis in sources):
            return steps
        for near, far in self._reshapes:
            before = self._resizes([axis for axis in sources if axis not in near], near)
            reached = [*sources, *(step.results[0] for step in before)]
            near = tuple(axis for axis in near if axis in reached or not axis.is_broadcast())
            if not steps and near and set(near) <= set(reached):
                after = self._resizes([axis for axis in far if axis not in targets], targets)
                if after or set(far) & set(targets):
                    return [*before, Regroup(near, far), *after]
        return steps

    def _resizes(
        self, sources: Sequence[IterDomain], targets: Collection[IterDomain]
    ) -> list[Step]:
        """A `Resize` from each source to the nearest unclaimed target that the ops link it to."""
        steps: list[Step] = []
        free = set(targets)
        for source in sorted(sources, key=IterDomain.is_broadcast):
            paths: dict[IterDomain, _Path] = {source: ()}
            pending = deque([source])
            while pending and (axis := pending.popleft()) not in free:
                for neighbour, hop in self._links.get(axis, ()):
                    # Skip axes of size 1: two axes that one broadcast stretches to are unrelated.
                    if neighbour not in paths and (source.is_broadcast() or neighbour.size != 1):
                        paths[neighbour] = () if source.is_broadcast() else paths[axis] + hop
                        pending.append(neighbour)
            if axis in free:
                free.remove(axis)
                steps.append(Resize((source,), (axis,), paths[axis]))
        return steps
