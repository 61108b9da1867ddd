"""Makes one op of some calls that must reach the compiler together, such as an attention's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from compiler.ir.graph import Operation, Value, as_tensor
from compiler.ir.model import Model, base, family
from compiler.ir.operand import Operand
from compiler.ir.ops.imported import Arguments, Composite, Family, Hole
from compiler.passes.model.region import Region

_APART = (Family.EXTERN, Family.UPDATE, Family.STORE)


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Composite):
    """An op that stands for a region's, which equal layers share."""

    region: Region

    def members(self, op: Operation) -> Iterator[Operation]:
        """The region's operations, on the operands and the results of one use of this op."""
        inner = (*self.region.inputs, *self.region.outputs)
        own: dict[Value, Value] = dict(zip(inner, (*op.inputs, *op.outputs), strict=True))
        for each in self.region.operations:
            inputs, outputs = (
                tuple(own.get(v, v) for v in values) for values in (each.inputs, each.outputs)
            )
            yield replace(each, inputs=inputs, outputs=outputs)

    def expand(
        self, op: Operation, operands: Sequence[Operand], in_two_steps: bool
    ) -> list[Operand]:
        known = dict(zip(self.region.inputs, operands, strict=True))
        for each in self.region.operations:
            assert isinstance(each.kind, Composite)
            results = each.kind.expand(each, [known[value] for value in each.inputs], False)
            known |= {v: result for v, result in zip(each.outputs, results, strict=True) if result}
        return [known[each] for each in self.region.outputs]


def calls_in(region: Region) -> Iterator[Operation]:
    """A region's operations, with any group's own in its place."""
    for op in region.operations:
        yield from op.kind.members(op) if isinstance(op.kind, Grouped) else (op,)


def group(model: Model, groups: Sequence[Sequence[Operation]]) -> None:
    """Makes one op of each of these runs of adjacent ones, unless the library must run any."""
    groups = [each for each in groups if each and not any(family(op) in _APART for op in each)]
    home = {op: number for number, each in enumerate(groups) for op in each}
    read = [(home.get(op), each) for op in model.body for each in op.inputs]
    read += [(None, each) for each in model.outputs]
    shown = {base(v) for reader, v in read if v.definition in home and home[v.definition] != reader}
    records: dict[Hashable, Grouped] = {}
    for op in model.take_body():
        if op not in home:
            model.body.append(op)
        elif op is (members := groups[home[op]])[-1]:
            made = dict.fromkeys(result for each in members for result in each.outputs)
            inputs = dict.fromkeys(v for each in members for v in each.inputs if v not in made)
            outputs = [as_tensor(each) for each in made if each in shown]
            region = Region([*members], [*inputs], outputs)
            arguments = Arguments((Hole(),) * len(inputs), {})
            record = Grouped(name="group", family=Family.FUSION, arguments=arguments, region=region)
            model.add(records.setdefault(region.key(), record), inputs, outputs)
            # A view has no memory of its own, so any that is read elsewhere is taken again.
            known = {*inputs, *outputs}
            for view in (
                each for each in members if family(each) is Family.VIEW and each.inputs[0] in known
            ):
                model.body.append(replace(view))
                known.update(view.outputs)
                for result in view.outputs:
                    result.definition = model.body[-1]
