"""Where float32 operands may be rounded to TF32, for which PyTorch has two settings."""

from __future__ import annotations

import enum

from compiler.ir.graph import Operation


class Tf32(enum.Flag):
    NOWHERE = 0
    MATMULS = 1
    CONVOLUTIONS = 2
    EVERYWHERE = MATMULS | CONVOLUTIONS

    @staticmethod
    def governing(op: Operation) -> Tf32:
        """The setting that a matmul or a convolution follows."""
        return Tf32.CONVOLUTIONS if op.is_convolution else Tf32.MATMULS
