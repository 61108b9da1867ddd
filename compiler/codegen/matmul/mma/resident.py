"""Writes the norm of a few rows as a matmul's prologue, which leaves its result in shared memory.

It is the body of an ordinary normalization kernel. Each block of the matmul runs all of that.
"""

from __future__ import annotations

from compiler.codegen.lowering import lower
from compiler.codegen.nests import NestWriter
from compiler.codegen.stages import COORDINATES, Loop
from compiler.codegen.writer import Writer
from compiler.ir.domain import ParallelType
from compiler.ir.graph import Fusion, Tensor, Value
from compiler.ir.index import Variable
from compiler.ir.printer import value_names
from compiler.ir.sizes import reserve

_POINTER = "Resident"  # in lower case, a tensor's name is that of one element


def declare_resident(writer: Writer, operand: Tensor) -> dict[Value, str]:
    """Sets aside shared memory for a dense operand, and returns the C++ name that it has there."""
    size, kind = reserve(operand.size) * operand.dtype.itemsize, operand.dtype.cuda
    writer.line(f"{kind}* const {_POINTER} = ({kind}*)({writer.arena(writer.reserve(size, 0))});")
    return {operand: _POINTER}


def write_resident(writer: Writer, norm: Fusion) -> None:
    """Writes a scheduled fusion that has the kernel's inputs, and whose output is that operand.

    Its blocks must have as many threads as the kernel's, and become the iterations of a loop.
    """
    lowered, names = lower(norm, is_proven=True), {**value_names(norm), norm.outputs[0]: _POINTER}
    block, x, y = ParallelType.grid_x, ParallelType.block_x, ParallelType.block_y
    width, blocks = lowered.dimensions[x], Variable(COORDINATES[block], lowered.dimensions[block])
    with writer.loops([Loop(blocks, ParallelType.serial)]):
        writer.line(f"const index_t {COORDINATES[x]} = threadIdx.x % {width};")
        if lowered.dimensions[y] > 1:
            writer.line(f"const index_t {COORDINATES[y]} = threadIdx.x / {width};")
        NestWriter(names, lowered, writer).write()
    writer.line("__syncthreads();")
