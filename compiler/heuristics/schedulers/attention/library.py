"""`kernel=library`: one of PyTorch's own kernels, for a plain or causal forward pass.

Only the tuner picks it, since a plan does not know whose arrays it will get. It takes no other
mask, because those kernels differ from the program, and from each other, on a wholly masked row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.codegen.attention.chains import LAYOUT_OPS, Chain, before_layout, chains_of
from compiler.codegen.attention.sources import is_readable
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.attention import generated
from compiler.heuristics.schedulers.attention.analysis import analyze
from compiler.heuristics.schedulers.matmul.launches import by_rule
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.array_spec import ArraySpec
from compiler.ir.building import moved, reshaped
from compiler.ir.evaluate import evaluate
from compiler.ir.graph import Allocation, Fusion, Tensor, Value, as_tensor, operations_for
from compiler.ir.layout import allocated, copy_of
from compiler.ir.operations import viewed
from compiler.ir.ops.attention import body_of
from compiler.ir.replay import as_input, extract
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program, Routine

NAME, KERNEL = generated.NAME, "library"
VERSION = generated.VERSION
KNOBS = (Knob("kernel", (KERNEL,)), Knob("backend", ("cudnn", "flash", "efficient")))
_DIVIDING = {"mul", "div", "truediv", "reciprocal", "where", "eq", "cast", "broadcast"}
_DIVIDING |= {"sub", "exp"}  # by which a safe softmax shifts its peak

# What else it needs is slow to find out, so only a search of its space does that.
why_declined, features = generated.why_declined, generated.features


@dataclass(frozen=True)
class _Call:
    """A body as a call of `scaled_dot_product_attention`."""

    body: Fusion
    operands: list[Tensor]  # with the axes (batch, heads, length, width)
    is_causal: bool
    scale: float
    strides: tuple[int, ...]  # of the result, as the body's output lies in memory


def space(problem: Problem) -> Space:
    def why_invalid(params: Params) -> str | None:
        if isinstance(call := _call_for(problem), str):
            return call
        return _why_no_backend(str(params["backend"]), call, problem)

    every = Space(KNOBS, why_invalid)
    return replace(every, baselines=every.points, is_preferred=False)


def default(problem: Problem) -> Params:
    return {"kernel": KERNEL, "backend": "flash"}


def schedule(problem: Problem, params: Params) -> Program:
    call, op = _call_for(problem), analyze(problem.fusion).op
    assert isinstance(call, _Call)
    inputs, (output,) = call.body.inputs, call.body.outputs
    builder = ProgramBuilder(inputs)
    for copy in (each for each in call.operands if not _is_stored(each)):
        builder.include(by_rule(Problem(extract(inputs, [copy]), problem.target)), inputs, [copy])
    settings = call.is_causal, call.scale, params["backend"], call.strides, ArraySpec.of(output)
    builder.call(Routine.ATTEND, (*map(builder.slot, call.operands), *settings), [output])
    whole = ProgramBuilder(problem.fusion.inputs)
    whole.include(builder.finish([output]), op.inputs, op.outputs)
    return whole.finish(problem.fusion.outputs)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}


def _why_no_backend(name: str, call: _Call, problem: Problem) -> str | None:
    query, key, value = call.operands
    widths, is_narrow = {query.shape[3], value.shape[3]}, query.dtype.is_float16
    is_square = query.shape[2] == key.shape[2] or not call.is_causal
    is_aligned = not any(each % 8 for each in widths)
    takes = {
        "cudnn": is_aligned and is_narrow and max(widths) <= 128 and is_square,
        "flash": len(widths) == 1 and is_narrow and is_square,
        "efficient": is_aligned,
    }
    is_there = name == "flash" or problem.target.arch is not None
    return None if is_there and takes[name] else f"PyTorch's {name} kernel does not take it"


@functools.lru_cache(maxsize=16)
def _call_for(problem: Problem) -> _Call | str:
    """The call, or why there is none."""
    if problem.fusion.symbols():
        return "PyTorch's kernels are called only at fixed sizes"
    chain, *_ = chains_of(body := body_of(analyze(problem.fusion).op))
    if not chain.softmax or not _is_normalized(chain):
        return "PyTorch's kernels give only a forward pass's result"
    is_causal = chain.softmax.scores is not chain.products[0]
    if is_causal and not _is_causal(chain):
        return "PyTorch's kernels are given no bias, and no mask but a causal one"
    operands = _with_heads([*chain.resident, *chain.streamed])
    shape = (*operands[0].shape[:3], operands[2].shape[3])
    if not (result := _as_result(body.outputs[0], shape)):
        return "its result's heads are not evenly spaced"
    return _Call(body, operands, is_causal, chain.softmax.scale, ArraySpec.of(result).strides)


def _as_result(output: Tensor, shape: Sequence[int]) -> Tensor | None:
    """A view of an output's memory with the kernel's four axes, if any strides give one."""
    view = memory = as_tensor(as_input(output))
    while (op := output.definition) and op.name in LAYOUT_OPS:
        if op.name == "permute":
            back = sorted(range(output.rank), key=op.dims.__getitem__)
            view = moved("permute", reshaped(view, output.shape), back)
        output = op.tensor_inputs[0]
    view = allocated(reshaped(view, shape))
    return view if viewed(view) is memory else None


def _is_normalized(chain: Chain) -> bool:
    """Whether the one output is the sum of the softmax's terms by the values, over their total."""
    softmax, output = chain.softmax, before_layout(chain.outputs[0])
    assert softmax is not None
    if len(chain.outputs) > 1 or not softmax.total or chain.lead.weights is not softmax.terms:
        return False
    given = [allocated(chain.lead.tensor), allocated(softmax.total), allocated(softmax.peak)]
    names = {op.name for op in operations_for([output], given.__contains__)}
    if output.dtype is not chain.dtype or not names <= _DIVIDING or not _needs_only(output, given):
        return False
    trial = [np.full(t.shape, n, np.float32) for t, n in zip(given, (3, 4, 5), strict=True)]
    (found,) = evaluate(extract(given, [allocated(output)]), trial)
    return bool((found == 0.75).all())


def _needs_only(tensor: Value, given: list[Tensor]) -> bool:
    read = [tensor, *(v for op in operations_for([tensor], given.__contains__) for v in op.inputs)]
    return all(v in given or v.definition or getattr(v, "constant", None) is not None for v in read)


def _is_causal(chain: Chain) -> bool:
    """Whether the scores are the products, with -inf above the diagonal and nowhere else."""
    assert chain.softmax is not None
    op, (product,) = chain.softmax.scores.definition, chain.products
    if not op or op.name != "where" or product not in op.inputs[1:]:
        return False
    test, is_kept = op.inputs[0], op.inputs[1] is product
    if getattr(op.inputs[2 if is_kept else 1], "constant", None) != -math.inf:
        return False
    if not _needs_only(test, []):
        return False
    (found,) = evaluate(extract([], [allocated(as_tensor(test))]), [])
    return bool(((found == is_kept) == np.tri(product.shape[1], product.shape[2])).all())


def _with_heads(operands: list[Tensor]) -> list[Tensor]:
    """The operands with four axes, each as a view if PyTorch's kernels can read that."""
    sources = [each.definition.tensor_inputs[0] if each.definition else each for each in operands]
    if len({each.shape[:-2] for each in sources}) > 1 or sources[0].rank != 4:
        sources = [reshaped(each, [each.shape[0], 1, *each.shape[1:]]) for each in operands]
    pairs = zip(map(allocated, sources), operands, strict=True)
    return [
        own if _is_stored(own) and is_readable(operand) else _dense_copy(own)
        for own, operand in pairs
    ]


def _is_stored(tensor: Tensor) -> bool:
    return viewed(tensor).definition is None


def _dense_copy(tensor: Tensor) -> Tensor:
    copy = copy_of(tensor)
    copy.allocation = Allocation.dense(copy.axes)
    return copy
