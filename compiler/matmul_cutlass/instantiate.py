"""One CUTLASS mainloop, as the nvidia-cutlass package describes it, and its C++ source.

CUTLASS gives only the pipeline, the layouts and the instructions. The loads and the kernel around
them, in mainloop.cuh, are ours. So NVRTC can build it, in a third of nvcc's time for a whole
CUTLASS GEMM, and it needs no host library. Splits, swapped or joined operands, and the dtypes and
layouts of results then need no other build.
"""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.codegen.matmul.operands import Grouped, MatmulOperands
from compiler.codegen.prelude import prelude
from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.tiles import PINGPONG, SCRATCH_BYTES, Summing, Tile

if TYPE_CHECKING:
    from cutlass_library.gemm_operation import GemmOperation

ENTRY = "fusetune_cutlass_gemm"
TMA_BYTES = 16
IM2COL = "im2col"  # the layout of a convolution, whose tiles lie in shared memory as TN's do
# The wgmma instructions for any other `tile_n` are in a very long header, which is included only if
# it is needed.
_USUAL_WIDTHS = (16, 32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Mainloop:
    """One instantiation of CUTLASS's mainloop, which is the slow part of a kernel to build.

    It serves every size, every epilogue, and every dtype and layout of the result.
    """

    dtype: DataType
    layout: str  # such as "TN", or else `IM2COL`
    tile: Tile
    other_dtype: DataType | None = None  # B's, if that is the other 8-bit float
    summing: Summing = Summing.ON_TENSOR_CORES
    grouped: Grouped = Grouped.NONE
    gathered: int | None = None  # the operand that is gathered as it is loaded: 0 for A, 1 for B

    @staticmethod
    def of(matmul: MatmulOperands, tile: Tile) -> Mainloop:
        """The one for a matmul whose operands it can read, as it sees that after any swap."""
        other = matmul.b.tensor.dtype if matmul.b.tensor.dtype is not matmul.dtype else None
        gathered = matmul.gathered.place if matmul.gathered else None
        kinds = other, Summing.of(matmul), matmul.grouped, gathered
        return Mainloop(matmul.dtype, matmul.layout, tile, *kinds)

    @staticmethod
    def from_json(fields: list[Any]) -> Mainloop:
        dtype, layout, tile, other, summing, grouped, gathered = fields
        kinds = other and DataType(other), Summing(summing), Grouped(grouped)
        return Mainloop(DataType(dtype), layout, Tile(*tile), *kinds, gathered)

    def as_json(self) -> list[object]:
        kinds = self.other_dtype and self.other_dtype.value, self.summing, self.grouped
        return [self.dtype.value, self.layout, astuple(self.tile), *kinds, self.gathered]

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """CUTLASS's name for its types, tile, cluster, stages and layouts, and then ours."""
        ours = {
            IM2COL: self.layout == IM2COL,
            self.summing.name.lower(): self.summing,
            f"grouped_{self.grouped.name.lower()}": self.grouped,
            f"gathered_{'ab'[self.gathered or 0]}": self.gathered is not None,
        }
        return "_".join([_describe(self).procedural_name(), *filter(ours.get, ours)])

    @property
    def constants(self) -> str:
        """The C++ constants that its loads and its kernel are written in."""
        tile, gathered = self.tile, -1 if self.gathered is None else self.gathered
        return f"""\
constexpr int TileM = {tile.tile_m}, TileN = {tile.tile_n}, Step = {self.step};
constexpr int ClusterM = {tile.cluster_m}, ClusterN = {tile.cluster_n};
constexpr int ScratchBytes = {SCRATCH_BYTES}, SharedBytes = {tile.shared_bytes};
constexpr bool IsPingpong = {str(tile.schedule == PINGPONG).lower()};
enum {{ OnTensorCores, Promoted, ByBlocks, ByColumns, Summing = {self.summing.value} }};
enum {{ None, Rows, Depth, Grouped = {self.grouped.value} }};
constexpr int Gathered = {gathered};
"""

    @property
    def step(self) -> int:
        """The elements along K in one stage."""
        return self.tile.tile_k * 2 // self.dtype.itemsize

    @property
    def source(self) -> str:
        return _source(self)


@functools.cache
def _describe(mainloop: Mainloop) -> GemmOperation:
    """A mainloop as a `GemmOperation`. It stores nothing, so its C and D are `void`."""
    from cutlass_library import gemm_operation, library  # slow to import, and seldom needed

    tile, types, schedules = mainloop.tile, library.DataType, library.KernelScheduleType
    elements = {DataType.Half: types.f16, DataType.BFloat16: types.bf16, DataType.Float: types.f32}
    elements |= {DataType.Float8_e4m3fn: types.e4m3, DataType.Float8_e5m2: types.e5m2}
    layouts = {"T": library.LayoutType.RowMajor, "N": library.LayoutType.ColumnMajor}
    factors = elements[mainloop.dtype], elements[mainloop.other_dtype or mainloop.dtype]
    letters, alignment = mainloop.layout.replace(IM2COL, "TN"), TMA_BYTES // mainloop.dtype.itemsize
    a, b = (
        library.TensorDescription(element, layouts[letter], alignment)
        for element, letter in zip(factors, letters, strict=True)
    )
    wgmma = library.MathInstruction(
        [64, tile.tile_n, 2 * alignment], *factors, types.f32, library.OpcodeClass.TensorOp
    )
    tiling = library.TileDescription(
        threadblock_shape=[tile.tile_m, tile.tile_n, mainloop.step],
        stages=tile.depth,
        warp_count=[4, 1, 1],
        math_instruction=wgmma,
        min_compute=90,
        max_compute=90,
        cluster_shape=[tile.cluster_m, tile.cluster_n, 1],
    )
    # For 8-bit floats this is the schedule that leaves the sums alone, since promoting is ours.
    schedule = "Pingpong" if tile.schedule == PINGPONG else "Cooperative"
    schedule += "FP8FastAccum" * mainloop.dtype.is_float8
    return gemm_operation.GemmOperation(
        gemm_kind=library.GemmKind.Universal3x,
        arch=90,
        tile_description=tiling,
        A=a,
        B=b,
        C=library.TensorDescription(types.void, layouts["T"]),
        element_epilogue=types.f32,
        kernel_schedule=schedules[f"TmaWarpSpecialized{schedule}"],
    )


@functools.cache
def _source(mainloop: Mainloop) -> str:
    """A mainloop's C++ source.

    Built mainloops are cached by this text, so any change to it costs users 20 s for each.
    """
    from cutlass_library import library

    operation = _describe(mainloop)
    tiling, schedule = operation.tile_description, operation.kernel_schedule
    (m, n, k), (cluster_m, cluster_n, _) = tiling.tile_shape, tiling.cluster_shape
    a, b = (
        f"{library.DataTypeTag[each.element]}, {library.LayoutTag[each.layout]}, {each.alignment}"
        for each in (operation.A, operation.B)
    )
    unit = library.OpcodeClassTag[tiling.math_instruction.opcode_class]
    loader = "windows im2col" if mainloop.layout == IM2COL else "pieces orders gather scales tiled"
    parts = ("work", "panels", *loader.split(), "multiply", "mainloop")
    kernel = "\n".join(Path(__file__).with_name(f"{each}.cuh").read_text() for each in parts)
    cluster = "__cluster_dims__(ClusterM, ClusterN, 1)" * (cluster_m * cluster_n > 1)
    return f"""// CUTLASS {cutlass_version()}
{"#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED" * (n not in _USUAL_WIDTHS)}
#include "cute/tensor.hpp"
#include "cutlass/arch/reg_reconfig.h"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"

{mainloop.constants}#define CLUSTER_DIMS {cluster}

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm{operation.arch}, {unit},
    {a},
    {b},
    {library.DataTypeTag[operation.accumulator_type()]},
    cute::Shape<cute::Int<{m}>, cute::Int<{n}>, cute::Int<{k}>>,
    cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>,
    cutlass::gemm::collective::StageCount<{tiling.stages}>,
    {library.KernelScheduleTag[schedule]}>::CollectiveOp;

{prelude("ft::Groups")}{kernel}"""


@functools.cache
def cutlass_version() -> str:
    return importlib.metadata.version("nvidia-cutlass")


def include_directory() -> Path:
    """Where the package keeps CUTLASS's headers."""
    import cutlass_library

    return Path(cutlass_library.source_path) / "include"
