"""What `summary()` returns: what was fused in each compiled graph, what was not, and why."""

from __future__ import annotations

import itertools
import operator
import re
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from compiler.frontend.torch_backend.bodies import runner_of
from compiler.frontend.torch_backend.building import Planned
from compiler.frontend.torch_backend.parts import PART
from compiler.frontend.torch_backend.program import Call, Kind
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.table import kind_of
from compiler.launch import program as launch
from compiler.runtime.explanation import fallbacks_of

_FUSIBLE_NAMES = re.compile(r"pool|norm|softmax|loss|dropout|cum|_foreach_")
_records: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass(frozen=True)
class GraphSummary:
    """What one run of a graph does, at the sizes that a call last waited to compile."""

    role: str  # "inference", "forward" or "backward"
    fused: dict[str, int]  # how often each op runs in our fusions, views apart
    left: dict[tuple[str, str], int]  # how often PyTorch runs an op, for each reason
    fallbacks: dict[str, int]  # why some segments do not run in the best way that there is
    launches: int  # of our kernels
    kernels: int  # how many different ones those are
    library_products: int  # the matmuls that the array library computes
    fusible: int  # the pointwise ops and reductions, fused or left
    fusible_left: int
    part: str | None  # such as "piece 1 of 2" or "a body of 4 cond", unless it is a whole graph

    def __str__(self) -> str:
        names = ", ".join(f"{n} {name}" for name, n in Counter(self.fused).most_common())
        title = f"{self.role}, {self.part}" if self.part else self.role
        lines = [
            f"{title}: {self.launches} launches of {self.kernels} kernels, "
            f"{self.library_products} library matmuls, {sum(self.left.values())} PyTorch calls",
            *([f"fused: {names}"] if names else []),
            *(
                f"left to PyTorch: {n} {name}, because {why}"
                for (name, why), n in self.left.items()
            ),
            *(f"fallback in {n}: {why}" for why, n in self.fallbacks.items()),
        ]
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Summary:
    """What was fused in all the compiled graphs. Print it to read it."""

    graphs: list[GraphSummary]

    @property
    def fused_share(self) -> float:
        """The share of the pointwise ops and reductions that run in our kernels, from 0 to 1."""
        total = sum(each.fusible for each in self.graphs)
        return 1 - sum(each.fusible_left for each in self.graphs) / max(total, 1)

    def __str__(self) -> str:
        if not self.graphs:
            return "fusetune has run no graph"
        share = f"{self.fused_share:.1%} of the pointwise ops and reductions run in our kernels"
        return "\n".join([*(f"graph {n}, {each}" for n, each in enumerate(self.graphs)), share])


def summary() -> Summary:
    """A summary of the graphs that have run in this process, since any `torch.compiler.reset()`."""
    return Summary([each.summary() for _, each in sorted(_records.items()) if each.has_run])


def forget() -> None:
    _records.clear()


class Record:
    """What one graph was last compiled to. `summary()` lists it for as long as the graph lives."""

    def __init__(self, role: str, module: fx.GraphModule) -> None:
        self._role, self._module, self.has_run = role, module, False
        self._steps: Sequence[Region | Call] = ()
        self._planned: Mapping[Region, Planned] = {}
        self._program = launch.Program((), (), ())
        _records[next(_numbers)] = self

    def update(
        self,
        steps: Sequence[Region | Call],
        planned: Mapping[Region, Planned],
        program: launch.Program,
    ) -> None:
        self._steps, self._planned, self._program, self.has_run = steps, planned, program, True

    def summary(self) -> GraphSummary:
        reasons = {step: step.refusal for step in self._steps if isinstance(step, Call)}
        runners = {node.target for node in self._module.graph.nodes if runner_of(node)}
        reasons |= {call: "it runs its compiled bodies" for call in reasons if call.op in runners}
        reasons |= dict.fromkeys(
            _calls_in_bodies(self._module), "it is in a higher-order op's body"
        )
        for region, planned in self._planned.items():
            failure = planned.failure and f"its fusion failed to build: {planned.failure}"
            reasons |= {call: failure for call in region.calls if call.kind is not Kind.VIEW}
        reasons = {call: reason for call, reason in reasons.items() if not call.is_added}
        plans = filter(None, (planned.plan for planned in self._planned.values()))
        fallbacks = (each for plan in plans for each in fallbacks_of(plan))
        fusible = list(filter(_is_fusible, reasons))
        return GraphSummary(
            self._role,
            dict(Counter(call.name for call, reason in reasons.items() if not reason)),
            dict(Counter((call.name, reason) for call, reason in reasons.items() if reason)),
            dict(Counter(filter(None, fallbacks))),
            len(self._program.kernels),
            len({kernel.source for kernel in self._program.kernels}),
            sum(step.is_matmul for step in self._program.externs),
            len(fusible),
            sum(bool(reasons[call]) for call in fusible),
            self._module.meta.get(PART),
        )


def _calls_in_bodies(module: fx.GraphModule, is_body: bool = False) -> Iterator[Call]:
    """The calls in the bodies that we do not compile, such as a `scan`'s, once for each use."""
    for node in (each for each in module.graph.nodes if each.op == "call_function"):
        is_op = isinstance(node.target, torch._ops.OperatorBase)
        if is_body and is_op and kind_of(node.target) is not Kind.VIEW:
            yield Call(node.target, (), {}, [])
        for operand in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(body := operator.attrgetter(operand.target)(module), fx.GraphModule):
                yield from _calls_in_bodies(body, is_body=True)


def _is_fusible(call: Call) -> bool:
    """Whether a call is pointwise or a reduction: by our table, PyTorch's tags or its name."""
    if (kind := kind_of(call.op)) is not Kind.PYTORCH:
        return kind not in (Kind.VIEW, Kind.MATMUL, Kind.MOVEMENT, Kind.SOURCE)
    tags = {torch.Tag.pointwise, getattr(torch.Tag, "reduction", None)}
    return bool(tags.intersection(getattr(call.op, "tags", ())) or _FUSIBLE_NAMES.search(call.name))
