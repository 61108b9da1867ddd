"""Gives cuBLAS a vocabulary's matmuls in aligned pieces, where CUTLASS is not there to take them.

A size such as 50,257 sends cuBLAS to kernels that are three to six times slower.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.nn.functional import pad

from compiler.heuristics.choose import Choice
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import LibraryCall, mainloops
from compiler.heuristics.schedulers import expr_eval
from compiler.ir.graph import Fusion
from compiler.ir.matmuls import MATMULS, operand_orders
from compiler.pipeline import Plan
from compiler.runtime.arrays import PyTorch

_LINE = 8  # 16-bit elements in 16 bytes
_STEP = 64  # along K
_LEAST_SIZE = 256  # of each of M, N and K
_LEAST_WORK = 2**33  # multiplications, which hide the further calls
_NOTE = "cuBLAS multiplies in aligned pieces"


class _CallInPieces(LibraryCall):
    """A lone matmul, which `InPieces` is to compute."""


class Compiled(PyTorch):
    def claim_for_writing(self, array: torch.Tensor) -> None:
        """AOTAutograd tells autograd of a graph's writes."""


class InPieces(Compiled):
    def matmul(
        self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        (k, n), whole = b.shape, super().matmul
        if even := k % _LINE and k - k % _LINE:  # the few last terms first, so the sum rounds once
            whole(a[:, even:], b[even:], bias, out)
            torch.addmm(out, a[:, :even], b[:even], out=out)
            return

        if bias is not None:  # as one more term, or PyTorch would first copy it to every row
            a = torch.cat([a, a.new_ones(1, 1).expand(len(a), _STEP)], 1)
            b = torch.cat([b.T, pad(bias[:, None], (0, _STEP - 1))], 1).T
        for edge in (slice(_LINE), slice(-_LINE, None)):
            whole(a, b[:, edge], None, out[:, edge])
        # Rows that are `period` apart lie alike, so they are a matrix with an aligned stride.
        period = _LINE // math.gcd(n, _LINE)
        for row in range(period):
            first = -row * n % _LINE
            rows, columns = slice(row, None, period), slice(first, n - (n - first) % _LINE)
            whole(a[rows], b[:, columns], None, out[rows, columns])


def chosen(plan: Plan) -> Plan:
    """With pieces in place of any untuned kernel that is not CUTLASS's."""
    if len(plan.steps) != 1 or not plan.device.target.arch:
        return plan
    ((segment, choice),) = plan.steps
    is_open = choice.origin != "tuned" and not mainloops(choice.implementation)
    is_lone = expr_eval.why_declined(Problem(segment.fusion, plan.device.target)) is None
    if not (is_open and is_lone and _is_ragged(segment.fusion)):
        return plan
    pieces = Choice(expr_eval.NAME, {}, "rule", _CallInPieces(segment.fusion), _NOTE, choice.awaits)
    return replace(plan, steps=[(segment, pieces)])


def library_for(plan: Plan, gpu: int | None) -> PyTorch:
    has_pieces = any(isinstance(each.implementation, _CallInPieces) for _, each in plan.steps)
    return InPieces(gpu) if has_pieces else Compiled(gpu)


def _is_ragged(fusion: Fusion) -> bool:
    """Whether the operands' rows are aligned, and just one of N and K is not."""
    matmul = fusion.operations()[-1]
    if matmul.name not in MATMULS or not matmul.output.dtype.is_float16:
        return False
    a, b, *_ = matmul.tensor_inputs
    if (a.rank, b.rank) != (2, 2):
        return False
    (m, k), (_, columns) = a.shape, operand_orders(matmul.name, 2, 2)[1]
    n, strides = b.shape[columns], (*a.strides, *b.strides)
    is_aligned = all(stride == 1 or stride % _LINE == 0 for stride in strides)
    is_large = min(m, n, k) >= _LEAST_SIZE and m * n * k >= _LEAST_WORK
    if not (is_aligned and is_large and min(a.layout.alignment, b.layout.alignment) == 16):
        return False
    lies_along_k = a.strides[1] == b.strides[1 - columns] == 1
    return bool(k % _LINE) != bool(n % _LINE) and (lies_along_k or n % _LINE == 0)
