"""What `summary()` returns: what was fused in each compiled graph, what was not, and why."""

from __future__ import annotations

import itertools
import operator
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from compiler.frontend.torch_backend.bodies import runner_of
from compiler.frontend.torch_backend.records import AtenCall, AtenOp, name_of
from compiler.frontend.torch_backend.table import family_in_table
from compiler.frontend.torch_backend.traced_graph import TracedGraph
from compiler.ir.model import is_arithmetic
from compiler.ir.ops.imported import Family
from compiler.launch.program import Program
from compiler.passes.model.groups import calls_in
from compiler.runtime.explanation import fallbacks_of
from compiler.runtime.model_linker import ModelLinker
from compiler.runtime.model_planner import ModelPlanner
from compiler.runtime.replay import ReplaySummary

_FUSIBLE_NAMES = re.compile(r"pool|norm|softmax|loss|dropout|cum|_foreach_")
_records: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass(frozen=True)
class GraphSummary:
    """What one run of a graph does, in the variant that was linked last."""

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
    replay: ReplaySummary
    uncached: dict[str, str]  # why its "trace" or its "plan" is not kept for the next process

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
            *self.replay.lines(),
            *(f"its {what} is not kept, because {why}" for what, why in self.uncached.items()),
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
    return Summary([*filter(None, (_summarized(each) for _, each in sorted(_records.items())))])


def programs() -> list[Program]:
    """The launch program that each graph in the summary ran last."""
    linkers = (each.linker for _, each in sorted(_records.items()))
    return [each.latest[0].program for each in linkers if each and each.latest]


def forget() -> None:
    _records.clear()


class Record:
    """What one graph was last compiled to. `summary()` lists it for as long as the graph lives."""

    def __init__(self, graph: TracedGraph) -> None:
        self.graph = graph
        self.why_traced_anew: str | None = None
        self.linker: ModelLinker | None = None  # once it has been compiled
        _records[next(_numbers)] = self


def _summarized(record: Record) -> GraphSummary | None:
    """A graph's summary, or None if it has not run."""
    if (linker := record.linker) is None or linker.latest is None:
        return None
    graph, planner, (blueprint, replay) = record.graph, linker.planner(), linker.latest
    program, plans = blueprint.program, planner.plans_in(blueprint.scope)
    calls = [*_calls(graph, planner)]
    uncached = {
        "trace": record.why_traced_anew,
        "plan": graph.why_no_digest or linker.variants.kept.why_not_kept,
    }
    fallbacks = (each for plan in plans for each in fallbacks_of(plan))
    fusible = [reason for op, reason in calls if _is_fusible(op)]
    return GraphSummary(
        graph.role,
        dict(Counter(name_of(op) for op, reason in calls if not reason)),
        dict(Counter((name_of(op), reason) for op, reason in calls if reason)),
        dict(Counter(filter(None, fallbacks))),
        len(program.kernels),
        len({kernel.source for kernel in program.kernels}),
        sum(step.is_matmul for step in program.externs),
        len(fusible),
        sum(map(bool, fusible)),
        graph.part,
        replay.summary(),
        {what: why for what, why in uncached.items() if why},
    )


def _calls(graph: TracedGraph, planner: ModelPlanner) -> Iterator[tuple[object, str | None]]:
    """Yields the op of each of the user's calls, with any reason why PyTorch runs it."""
    snapshot = graph.snapshot.value
    runners = {call.target for call in snapshot.calls if runner_of(call)}
    for call in (each.kind for each in planner.partition.calls if not is_arithmetic(each)):
        if isinstance(call, AtenCall):
            yield call.op, "it runs its compiled bodies" if call.op in runners else call.refusal
    constants = dict(enumerate(graph.constants, len(snapshot.inputs)))
    for operand in (constants.get(n) for call in snapshot.calls for n in set(call.operands)):
        if isinstance(operand, fx.GraphModule):
            yield from ((op, "it is in a higher-order op's body") for op in _ops_in_body(operand))
    # A source may be in several regions, and counts once.
    failures = {op: p.stand_in for region, p in planner.planned.items() for op in calls_in(region)}
    for op, failure in failures.items():
        if (
            isinstance(own := op.kind, AtenOp)
            and own.family is not Family.VIEW
            and not own.is_added
        ):
            yield own.op, f"its fusion failed to build: {failure.reason}" if failure else None


def _ops_in_body(module: fx.GraphModule) -> Iterator[object]:
    """The ops in a body that we do not compile, such as a `scan`'s, and in its own bodies."""
    for node in (each for each in module.graph.nodes if each.op == "call_function"):
        is_op = isinstance(node.target, torch._ops.OperatorBase)
        if is_op and family_in_table(node.target) is not Family.VIEW:
            yield node.target
        for operand in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(body := operator.attrgetter(operand.target)(module), fx.GraphModule):
                yield from _ops_in_body(body)


def _is_fusible(op: object) -> bool:
    """Whether an op is pointwise or a reduction: by our table, PyTorch's tags or its name."""
    if "convolution" in name_of(op):  # which is mostly a matmul's work
        return False
    if (family := family_in_table(op)) is not Family.EXTERN:
        return family not in (Family.VIEW, Family.MATMUL, Family.MOVEMENT, Family.SOURCE)
    tags = {torch.Tag.pointwise, getattr(torch.Tag, "reduction", None)}
    return bool(tags.intersection(getattr(op, "tags", ())) or _FUSIBLE_NAMES.search(name_of(op)))
