"""The launches for an attention op: its kernels, and the small ones before and after them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from compiler.codegen.attention.chains import Chain
from compiler.codegen.attention.kernel import Attend, generate_attention
from compiler.codegen.attention.results import partial_results
from compiler.codegen.attention.survey import Tables
from compiler.codegen.attention.tiling import Tiling
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.attention.analysis import Analysis, Needs, analyze
from compiler.heuristics.schedulers.matmul.launches import by_rule
from compiler.ir.building import moved, pointwise, softmax_shift
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.replay import as_input, extract, replay, same_layout
from compiler.ir.sizes import clamp, typical
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program

_CACHED_BYTES = 2**24  # of streamed operands, which L2 holds beside all else


def launching(problem: Problem, tilings: Sequence[Tiling]) -> Program:
    analysis, target, tables = analyze(problem.fusion), problem.target, Tables()
    body, builder = analysis.body, ProgramBuilder(analysis.body.inputs)

    def compute(*tensors: Tensor) -> None:
        builder.include(
            by_rule(Problem(extract(body.inputs, tensors), target)), body.inputs, tensors
        )

    queues = [_counter() if each.has_queue else None for each in tilings]
    requests = [
        _request(analysis, *each, tables, target)
        for each in zip(analysis.kernels, tilings, queues, strict=True)
    ]
    kernels = [*map(generate_attention, requests)]
    for tensors in (
        [*filter(None, queues)],
        *([each] for each in analysis.copies.values()),
        *tables.made.values(),
    ):
        if tensors:
            compute(*tensors)
    for request, kernel in zip(requests, kernels, strict=True):
        builder.launch(kernel, kernel.fusion.inputs, kernel.fusion.outputs)
        if request.partials:
            finishing = by_rule(
                Problem(_finishing(body.inputs, request.chain, request.partials), target)
            )
            builder.include(
                finishing, [*body.inputs, *request.partials.values()], request.chain.outputs
            )
    whole = ProgramBuilder(problem.fusion.inputs)
    whole.include(builder.finish(body.outputs), analysis.op.inputs, analysis.op.outputs)
    return whole.finish(problem.fusion.outputs)


def _counter() -> Tensor:
    return allocated(apply_to_tensors("full", [Scalar(DataType.Int32, 0)], DataType.Int32, (), [1]))


def _request(
    analysis: Analysis,
    needs: Needs,
    tiling: Tiling,
    queue: Tensor | None,
    tables: Tables,
    target: Target,
) -> Attend:
    chain = needs.chain
    streamed = (
        typical(chain.columns * chain.lead.repeats) * sum(chain.widths) * chain.dtype.itemsize
    )
    sharing = needs.heads // tiling.packing
    return Attend(
        analysis.op.name,
        analysis.body,
        chain,
        tiling,
        tables,
        partial_results(chain, tiling.splits) if tiling.splits > 1 else {},
        queue,
        section=sharing * clamp(_CACHED_BYTES // streamed, 1, 2**12),
        period=needs.period if tiling.packing == 1 else 1,
        multiprocessors=target.multiprocessors,
        is_dependent_launch=target.has_dependent_launch,
    )


def _finishing(inputs: Sequence[Value], chain: Chain, partials: Mapping[Tensor, Tensor]) -> Fusion:
    """The fusion that adds the splits' partial results in a fixed order, and gives the outputs."""
    given = {each: as_input(each) for each in (*inputs, *partials.values())}
    parts = {
        own: [moved("select", as_tensor(given[partial]), [0], [n]) for n in range(partial.shape[0])]
        for own, partial in partials.items()
    }
    totals: dict[Tensor, Tensor] = {}
    if softmax := chain.softmax:
        peaks = parts.pop(softmax.peak)
        totals[softmax.peak] = peak = functools.reduce(
            functools.partial(pointwise, "maximum"), peaks
        )
        shift = softmax_shift(peak)
        shares = [pointwise("exp", pointwise("sub", each, shift)) for each in peaks]
        parts = {
            own: [*map(functools.partial(pointwise, "mul"), each, shares)]
            for own, each in parts.items()
        }
    totals |= {
        own: functools.reduce(functools.partial(pointwise, "add"), each)
        for own, each in parts.items()
    }
    sums: dict[Value, Value] = {
        own: allocated(t if own.rank == 3 else moved("squeeze", t, [2]))
        for own, t in totals.items()
    }
    fusion = replay({**given, **sums}, chain.outputs)
    for old, new in zip(chain.outputs, fusion.outputs, strict=True):
        new.allocation = same_layout(old, new)
    fusion.inputs = [*given.values()]
    return fusion
