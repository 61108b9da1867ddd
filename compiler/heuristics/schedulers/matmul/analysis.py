"""What the `matmul` scheduler works out once for a segment, whichever kernel then runs it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from compiler.codegen.matmul import dataflow
from compiler.codegen.matmul.epilogue import Orientation, instruction_count
from compiler.codegen.matmul.mma.feeds import Feed, feed_of
from compiler.codegen.matmul.operands import (
    MatmulOperands,
    Matrix,
    UnsupportedError,
    analyze_matmul,
)
from compiler.ir.graph import Fusion, Operation, Tensor, operations_for
from compiler.ir.operations import viewed
from compiler.lazy import cached_property
from compiler.passes import convolutions, matmul_rewrites


@dataclass(frozen=True)
class Analysis:
    """A segment's one matmul, with its operands, prologues and epilogue."""

    fusion: Fusion  # the segment, with any vector or convolution in the form of a matmul
    operation: Operation
    result: Tensor
    matmul: MatmulOperands
    along_m: bool  # whether the last output is contiguous along M, and not along N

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
        dataflow.check_elementwise(fusion, result)
        return Analysis(fusion, operation, result, matmul, dataflow.runs_along_m(fusion, result))

    @property
    def matrices(self) -> tuple[Matrix, Matrix]:
        return self.matmul.a, self.matmul.b

    @property
    def has_prologue(self) -> bool:
        return any(matrix.has_prologue for matrix in self.matrices)

    @cached_property
    def feeds(self) -> tuple[Feed, Feed]:
        """How the generated kernel loads A and B."""
        a, b = (feed_of(self.operation, self.matmul, matrix) for matrix in self.matrices)
        return a, b

    def orientation(self, splits: int, is_swapped: bool) -> Orientation:
        return Orientation(self.matmul.is_tall, splits > 1, is_swapped, self.along_m)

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
        """The epilogue's estimated instructions for each element.

        They include the bias, and the full-size loads and stores other than the first output's.
        """
        before = set(operations_for(matrix.tensor for matrix in self.matrices))
        after = (op for op in self.fusion.operations() if op not in before)
        moved = (*self.epilogue_reads, *self.fusion.outputs[1:])
        streams = sum(each.size == self.result.size for each in moved)
        return instruction_count(after) + 4 * streams + len(self.operation.inputs) - 2


analyze = functools.lru_cache(maxsize=16)(Analysis.of)
