"""What the `matmul` scheduler works out once for a segment, whichever kernel then runs it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from compiler.codegen.matmul import dataflow
from compiler.codegen.matmul.domain import Domain, Reduced, domain_of
from compiler.codegen.matmul.epilogue import Orientation, instruction_count
from compiler.codegen.matmul.mma.feeds import Feed, feeds_of
from compiler.codegen.matmul.operands import (
    Grouped,
    MatmulOperands,
    Matrix,
    UnsupportedError,
    analyze_matmul,
)
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor, operations_for
from compiler.ir.operations import viewed
from compiler.ir.sizes import typical
from compiler.lazy import cached_property
from compiler.passes import convolutions, matmul_rewrites
from compiler.passes.partials import Divided

# The instructions for each term of a reduction, along a vector and down the rows.
_FOLDING = {"exponentials": (6, 14), "squares": (6, 14), None: (2, 4)}
_FREE = ("peak", "count", "centre", "drift")  # the other fields of those two states
_TABLE = 0.3  # the cost of loading from a cached table, such as RoPE's angles, over a residual's


@dataclass(frozen=True)
class Analysis:
    """A segment's one matmul, with its operands, prologues and epilogue."""

    fusion: Fusion  # the segment, with any vector or convolution in the form of a matmul
    operation: Operation
    result: Tensor
    matmul: MatmulOperands
    domain: Domain
    in_tiles: Fusion  # the part of the segment that the matmul's own kernel computes

    @staticmethod
    def of(fusion: Fusion) -> Analysis:
        """Analyzes a segment. Raises `UnsupportedError` if no matmul kernel can take it."""
        operation, _ = dataflow.only_matmul(fusion)
        if all(each.rank == 1 for each in operation.tensor_inputs[:2]):
            raise UnsupportedError("both operands are vectors, which leaves a tile almost empty")
        if operation.name == "convolution":
            fusion = convolutions.as_matmul(fusion, operation)
        else:
            fusion = matmul_rewrites.with_matrices(fusion, operation)
        operation, result = dataflow.only_matmul(fusion)
        matmul = analyze_matmul(operation)
        divided = Divided.of(fusion)
        own = dataflow.only_matmul(divided.in_tiles)[1]
        _check_finish(divided, own)
        domain = domain_of(divided.in_tiles, own, matmul.is_tall)
        if matmul.grouped is Grouped.ROWS and domain.reduced is Reduced.M:
            raise UnsupportedError("a reduction goes down its rows, whose tiles vary in number")
        return Analysis(fusion, operation, result, matmul, domain, divided.in_tiles)

    @property
    def matrices(self) -> tuple[Matrix, Matrix]:
        return self.matmul.a, self.matmul.b

    @property
    def has_prologue(self) -> bool:
        """Whether an operand is computed, and not only gathered as any kernel can."""
        return any((matrix.table or matrix).has_prologue for matrix in self.matrices)

    @cached_property
    def feeds(self) -> tuple[Feed, Feed]:
        """How the generated kernel loads A and B."""
        return feeds_of(self.operation, self.matmul)

    def orientation(self, splits: int, is_swapped: bool) -> Orientation:
        """That of the kernel's tiles. If K is split, they only store their partial sums."""
        domain = Domain(self.domain.along_m) if splits > 1 else self.domain
        is_grouped = self.matmul.grouped is Grouped.ROWS
        return Orientation(self.matmul.is_tall, splits > 1, is_swapped, domain, is_grouped)

    @property
    def reduction_count(self) -> int:
        return sum(each.is_reduction for each in self.in_tiles.outputs)

    @property
    def is_joined(self) -> bool:
        return any(matrix.parts for matrix in self.matrices)

    def sources(self, matrix: Matrix) -> list[Tensor]:
        """The inputs that an operand is, or is computed from."""
        read = {value for op in operations_for([matrix.tensor]) for value in op.inputs}
        inputs = (each for each in self.fusion.inputs if isinstance(each, Tensor))
        return [each for each in inputs if each in read or each is viewed(matrix.tensor)]

    def source_bytes(self, matrix: Matrix) -> int:
        """The bytes that are read to get an operand."""
        if not matrix.has_prologue:
            return matrix.tensor.distinct_bytes
        return sum(each.distinct_bytes for each in self.sources(matrix))

    @property
    def factor_bytes(self) -> int:
        """The bytes of both operands in memory. Few rows leave some groups' matrices unread."""
        a, b = ((each.table or each).tensor.distinct_bytes for each in self.matrices)
        if self.matmul.grouped is Grouped.ROWS:
            b = b * self.matmul.typical_sizes[3] // typical(self.matmul.batches[0])
        return a + b

    @cached_property
    def epilogue_reads(self) -> list[Tensor]:
        """The input tensors that go into neither A nor B."""
        sources = {each for matrix in self.matrices for each in self.sources(matrix)}
        return [v for v in self.fusion.inputs if isinstance(v, Tensor) and v not in sources]

    @property
    def epilogue_bytes(self) -> int:
        return sum(each.distinct_bytes for each in (*self.epilogue_reads, *self.fusion.outputs))

    @cached_property
    def epilogue_instructions(self) -> int:
        """The epilogue's estimated instructions for each element of the matmul's result.

        They include scales, a bias, any load that is of more than a row or a column, and the stores
        other than the first output's.
        """
        fusion = self.in_tiles
        matmul, result = dataflow.only_matmul(fusion)
        before, size = set(operations_for(matmul.tensor_inputs[:2])), typical(result.size)
        shares: dict[Value, float] = {result: 1}  # the elements of a tensor for each of the result
        count = len(matmul.biases) + len(matmul.scales) * (self.matmul.a.scales is None) + 0.0
        is_down = self.orientation(1, False).reduces_down
        for op in (each for each in fusion.operations() if each not in before):
            if op.is_reduction:
                count += _FOLDING.get(op.name, _FOLDING[None])[is_down] * (op.name not in _FREE)
            elif op.is_scatter:
                shares[op.output] = shares[op.inputs[0]]
            elif not shares.keys().isdisjoint(op.inputs):
                shares[op.output] = typical(as_tensor(op.output).size) / size
            # What does not come from the matmul is computed for each element that takes it.
            count += shares.get(op.output, 1) * instruction_count([op]) * (not op.is_reduction)
        sizes = {typical(as_tensor(each).size) for each in shares}
        line = max(typical(self.matmul.m), typical(self.matmul.n))
        counts = (typical(each.size) for each in self.epilogue_reads)
        read = (n / size if n in sizes else _TABLE * (n > line) for n in counts)
        written = (
            shares.get(t, typical(t.size) / size) for t in fusion.outputs if not t.is_reduction
        )
        streams = sum(read) + sum(written) - 1
        return max(round(count + 4 * streams), 0)


def _check_finish(divided: Divided, result: Tensor) -> None:
    """Raises `UnsupportedError` unless partial results are all that the finishing launch needs."""
    if not divided.reductions:
        return
    read = {
        v
        for op in operations_for(divided.finished, set(divided.reductions).__contains__)
        for v in op.inputs
    }
    if result in read:
        raise UnsupportedError("the matmul's result is needed again after a reduction")
    if divided.fusion.updates():
        raise UnsupportedError("an epilogue cannot both reduce and update an input")
    if len({each.size for each in divided.reductions}) > 1:
        raise UnsupportedError("reductions keep different axes")
    if any(each.dtype is not DataType.Float for each in divided.reductions):
        raise UnsupportedError("a reduction is of integers, or of floats wider than float32")


analyze = functools.lru_cache(maxsize=16)(Analysis.of)
