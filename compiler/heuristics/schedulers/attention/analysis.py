"""What the `attention` scheduler needs to know of a segment."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from compiler.codegen.attention.chains import Chain, chains_of, element_at, granule
from compiler.codegen.attention.share import Share
from compiler.codegen.attention.sources import is_readable
from compiler.codegen.attention.survey import Mask
from compiler.codegen.attention.tiling import Tiling
from compiler.codegen.attention.weights import closures_of, staged_offsets
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.ir.building import padded
from compiler.ir.elements import plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Fusion, Operation, Tensor
from compiler.ir.index import ZERO, Index, Quotient
from compiler.ir.layout import allocated, copy_of
from compiler.ir.ops.attention import body_of
from compiler.ir.sizes import is_symbolic, round_up, typical
from compiler.ir.solver import UNSOLVED

_MOST_PACKED = 64


@dataclass(frozen=True)
class Needs:
    """One kernel's chain, and what its closures need whatever its tiles are."""

    chain: Chain
    is_masked: bool
    staged_bytes: int  # of shared memory, for each column
    early_bytes: float  # of registers, for each score
    heads: int  # the adjacent members of the batch that share their keys, values and mask
    period: int  # the distance between the members that read the same large bias, or else 1

    @staticmethod
    def of(chain: Chain) -> Needs:
        mask = Mask(chain)
        closures = closures_of(Share(chain, Tiling(64, 64, 2), True), mask.assumed)
        staged, early = staged_offsets(closures)[1], closures["weigh"].early_bytes
        return Needs(chain, bool(mask.conditions), staged, early, _heads(mask), _period(mask))


@dataclass(frozen=True)
class Analysis:
    op: Operation
    body: Fusion
    kernels: list[Needs]
    copies: dict[Tensor, Tensor]  # of the operands that cannot be read where they lie


@functools.lru_cache(maxsize=16)
def analyze(fusion: Fusion) -> Analysis:
    """Raises `UnsupportedError` unless the segment is one attention op that kernels can take."""
    work = [each for each in fusion.operations() if not each.may_view]
    if len(work) != 1 or not work[0].is_attention or not {*fusion.outputs} <= {*work[0].outputs}:
        raise UnsupportedError("the segment is not a lone attention")
    chains = chains_of(body := body_of(op := work[0]))
    operands = dict.fromkeys(t for each in chains for t in (*each.resident, *each.streamed))
    copies = {t: _aligned_copy(t) for t in operands if not is_readable(t)}
    kernels = [Needs.of(replace(each, copies=copies)) for each in chains]
    return Analysis(op, body, kernels, copies)


def _aligned_copy(operand: Tensor) -> Tensor:
    width = int(operand.shape[2])
    spare = round_up(width, MAX_ALIGNMENT // operand.dtype.itemsize) - width
    copy = allocated(padded(operand, 2, 0, spare, 0.0)) if spare else copy_of(operand)
    copy.allocation = Allocation.dense(copy.axes)
    return copy


def _heads(mask: Mask) -> int:
    chain, member = mask.chain, Index.of(mask.member)
    if chain.is_transposed or chain.lead.grouping or chain.sums_tiles:
        return 1
    lines = [element_at(each, member, ZERO, ZERO) for each in chain.streamed]
    steps = [
        *plan_elements(lines, UNSOLVED),
        *(s for c in mask.conditions for s in mask.behind(c.element)),
    ]
    shared = granule(steps, mask.member) or chain.groups
    if is_symbolic(shared):
        return 1
    return max(
        n for n in range(1, _MOST_PACKED + 1) if int(shared) % n == 0 and chain.groups % n == 0
    )


def _period(mask: Mask) -> int:
    """In groups. A read that repeats with the member has a mean slope of 0 in it."""
    chain = mask.chain
    for step in (each for each in mask.steps.values() if each.element.tensor.definition is None):
        address = step.element.address
        if {mask.row, mask.column, mask.member} <= address.variables and not address.lookups:
            divisors = [
                a.divisor
                for a in address.terms
                if isinstance(a, Quotient) and a.dividend == Index.of(mask.member)
            ]
            if divisors and abs(address.mean_slope(mask.member)) < 1:
                period, repeats = max(divisors, key=typical), chain.lead.repeats
                if period % repeats == 0 and chain.groups % (period // repeats) == 0:
                    return period // repeats
    return 1
