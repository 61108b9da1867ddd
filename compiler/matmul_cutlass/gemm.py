"""A product bound to a CUTLASS kernel: what to build, and the numbers to launch it with."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.graph import Fusion, Value
from compiler.ir.operations import viewed
from compiler.matmul_cutlass.instantiate import gemm_source
from compiler.matmul_cutlass.layouts import Product
from compiler.matmul_cutlass.tiles import Tile

RASTERS = ("auto", "along_m", "along_n")  # in the order of CUTLASS's RasterOrderOptions


@dataclass(frozen=True)
class Gemm:
    fusion: Fusion
    product: Product
    tile: Tile
    raster: str
    swizzle: int

    @property
    def source(self) -> str:
        return gemm_source(self.product.dtype, self.product.layout, self.tile)

    @property
    def operands(self) -> list[Value]:
        """The fusion's inputs that A, B and any bias are views of."""
        return [viewed(operand) for operand in self.fusion.operations()[-1].tensor_inputs]

    @property
    def offsets(self) -> list[int]:
        """The bytes from the start of each of `operands` to its view's first element."""
        views = self.fusion.operations()[-1].tensor_inputs
        return [view.layout.offset * view.dtype.itemsize for view in views]

    def integers(self, multiprocessors: int) -> tuple[int, ...]:
        """The fields of `Call` in gemm.cuh that follow its pointers."""
        product, a, b = self.product, self.product.a, self.product.b
        return (
            *(product.m, product.n, product.k, product.batch),
            *(a.leading_stride, a.batch_stride, b.leading_stride, b.batch_stride),
            *(multiprocessors, RASTERS.index(self.raster), self.swizzle),
        )
