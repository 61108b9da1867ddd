"""The scheduler that hands a lone matmul, an extern op or a view to the array library."""

from __future__ import annotations

from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.space import Params, Space
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, as_tensor
from compiler.ir.ops.matmuls import is_joined, operand_orders
from compiler.ir.ops.scaled import BLOCK, has_block_scales
from compiler.ir.sizes import is_symbolic, typical
from compiler.launch.builder import ProgramBuilder
from compiler.launch.cublas import CublasMatmul
from compiler.launch.program import Program

NAME, KERNEL = "expr_eval", None
VERSION = 1
KNOBS = ()

_LINE = 8  # 16-bit elements in 16 bytes
_LEAST_SIZE = 256  # of each of M, N and K, for a matmul in pieces
_FEW_ROWS = 128  # with no more, our kernels multiply 8-bit floats faster than the library does
_LEAST_WORK = 2**33  # multiplications; with so many, the extra calls cost little


def why_declined(problem: Problem) -> str | None:
    fusion = problem.fusion
    if any(output.size == 0 for output in fusion.outputs):
        return "the output is empty"
    computed, last = work(fusion), fusion.operations()[-1]
    is_lone = (last.is_matmul or last.is_extern) and {*fusion.outputs} <= {*computed} == {
        *last.outputs
    }
    if computed and not is_lone:
        return "the segment is neither a lone matmul or long sort, nor only a view"
    if computed and last.is_matmul and problem.target.arch and not computed[0].dtype.is_inexact:
        return f"cuBLAS does not multiply {computed[0].dtype.value} matrices"
    return why_no_routine(last, problem.target) if computed and last.is_matmul else None


def why_no_routine(matmul: Operation, target: Target) -> str | None:
    """Why the array library cannot take a matmul of floats, or None."""
    if matmul.is_grouped:
        return (
            "the library has no grouped matmul that keeps its offsets on the device and checks them"
        )
    if not matmul.inputs[0].dtype.is_float8:
        return None
    if not (target.has_float8 and matmul.scales):
        return "the library multiplies 8-bit floats only from sm_89, and only with scales"
    if any(map(is_joined, matmul.tensor_inputs)):
        return "torch._scaled_mm does not take joined operands"
    (a, b, *others), dtype = matmul.tensor_inputs, matmul.output.dtype
    lines = a.strides[0], b.strides[1], *b.shape
    are_laid_out = (
        a.strides[1] == b.strides[0] == 1
        and not any(each % 16 for each in lines)
        and min(lines[:2]) >= a.shape[1]
        and all(each.layout.alignment == 16 for each in (a, b, *others) if each.size != 1)
        and all(each.layout.span == (0, each.size) for each in others)
    )
    has_own_bias = all(each.dtype is dtype is not DataType.Float for each in matmul.biases)
    if are_laid_out and has_own_bias and _takes_scales(matmul, target):
        return None
    return "torch._scaled_mm does not take these dtypes, layouts or scales"


def _takes_scales(matmul: Operation, target: Target) -> bool:
    """Whether `torch._scaled_mm` takes a matmul's kind of scales, with its dtypes."""
    (a, b, of_a, of_b, *bias), e4m3 = matmul.tensor_inputs, DataType.Float8_e4m3fn
    if of_a.size == of_b.size == 1:
        return e4m3 in (a.dtype, b.dtype)
    (m, k), n = a.shape, b.shape[1]
    if not (b.dtype is e4m3 and matmul.output.dtype is DataType.BFloat16):
        return False
    if not has_block_scales(matmul):
        return (of_a.size, of_b.size) == (m, n)
    if (
        not target.library_scales_blocks
        or matmul.is_approximate
        or bias
        or m % 4
        or k % (4 * BLOCK)
    ):
        return False
    layouts = ((k // BLOCK, n), (n, 1)), ((k // BLOCK, n // BLOCK), (1, k // BLOCK))
    is_by_rows = (of_a.shape, of_a.strides) == ((m, k // BLOCK), (1, m))
    return (
        is_by_rows and a.dtype is e4m3 and n % BLOCK == 0 and (of_b.shape, of_b.strides) in layouts
    )


def work(fusion: Fusion) -> list[Tensor]:
    """The tensors that must be computed: all but the inputs and the views."""
    return [each for each in fusion.tensors() if each.definition and not each.is_view]


def space(problem: Problem) -> Space:
    last = problem.fusion.operations()[-1]
    is_thin = bool(last.scales) and min(map(typical, as_tensor(last.output).shape)) <= _FEW_ROWS
    return Space(is_preferred=not is_thin)


def default(problem: Problem) -> Params:
    return {}


def schedule(problem: Problem, params: Params) -> Program:
    """A library call for each op. No other scheduler makes such calls except through this."""
    builder, operations = ProgramBuilder(problem.fusion.inputs), problem.fusion.operations()
    last, target = operations[-1], problem.target
    joins = [op for op in operations if op.name == "join"]
    in_pieces = bool(target.arch) and not joins and suits_pieces(last)
    is_plain = last.is_matmul and not (last.is_convolution or last.scales or joins)
    suits_cublas = target.arch and target.has_mma and is_plain and not in_pieces
    if suits_cublas and (matmul := CublasMatmul.of(last)):
        builder.call(matmul, list(map(builder.slot, (*last.tensor_inputs, last.output))))
    else:
        for op in (each for each in operations if each not in joins):
            builder.by_library(op, in_pieces)
    return builder.finish(problem.fusion.outputs)


def features(problem: Problem) -> Features:
    return {}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}


def suits_pieces(matmul: Operation) -> bool:
    """Whether a matmul should go to `Library.matmul_in_pieces`.

    That suits a large 16-bit matmul whose operands' rows are aligned, but whose N or K is not. A
    size such as a vocabulary's 50,257 sends cuBLAS to kernels that are three to six times slower,
    so it is given aligned pieces of the matmul, one at a time.
    """
    if not matmul.is_matmul or not (
        matmul.inputs[0].dtype is matmul.output.dtype and matmul.output.dtype.is_float16
    ):
        return False
    a, b, *_ = matmul.tensor_inputs
    if (a.rank, b.rank) != (2, 2):
        return False
    (rows, a_depth), (b_depth, columns) = operand_orders(matmul)
    m, n, k = a.shape[rows], b.shape[columns], a.shape[a_depth]
    is_aligned = all(stride == 1 or stride % _LINE == 0 for stride in (*a.strides, *b.strides))
    is_large = min(map(typical, (m, n, k))) >= _LEAST_SIZE and typical(m * n * k) >= _LEAST_WORK
    if not (is_aligned and is_large and min(a.layout.alignment, b.layout.alignment) == 16):
        return False
    if any(size < 2 * _LINE for size in (m, n, k)):  # a guard, since each piece needs elements
        return False
    lies_along_k = a.strides[a_depth] == b.strides[b_depth] == 1
    if is_symbolic(k) and 1 not in (a.strides[a_depth], b.strides[b_depth]):
        return False  # as in a weight's gradient, whose rows are aligned for any number of tokens
    return bool(k % _LINE) != bool(n % _LINE) and (lies_along_k or n % _LINE == 0)
