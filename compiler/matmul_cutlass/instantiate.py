"""One CUTLASS mainloop, as the nvidia-cutlass package describes it, and its C++ source.

CUTLASS gives only the pipeline and the multiplications. The loads and the kernel around them, in
mainloop.cuh, are ours. So NVRTC can build it, in a third of nvcc's time for a whole CUTLASS GEMM,
and it needs no host library. Splits, swapped or joined operands, and the dtypes and layouts of
results then need no other build.
"""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.tiles import PINGPONG, SCRATCH_BYTES, Tile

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

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """CUTLASS's own name for it, which gives its types, tile, cluster, stages and layouts."""
        return str(_describe(self).procedural_name()) + f"_{IM2COL}" * (self.layout == IM2COL)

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
    layouts = {"T": library.LayoutType.RowMajor, "N": library.LayoutType.ColumnMajor}
    element, alignment = elements[mainloop.dtype], TMA_BYTES // mainloop.dtype.itemsize
    letters = mainloop.layout.replace(IM2COL, "TN")
    a, b = (library.TensorDescription(element, layouts[each], alignment) for each in letters)
    wgmma = library.MathInstruction(
        [64, tile.tile_n, 2 * alignment], element, element, types.f32, library.OpcodeClass.TensorOp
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
    return gemm_operation.GemmOperation(
        gemm_kind=library.GemmKind.Universal3x,
        arch=90,
        tile_description=tiling,
        A=a,
        B=b,
        C=library.TensorDescription(types.void, layouts["T"]),
        element_epilogue=types.f32,
        kernel_schedule=schedules.TmaWarpSpecializedPingpong
        if tile.schedule == PINGPONG
        else schedules.TmaWarpSpecializedCooperative,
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
    is_pingpong = schedule is library.KernelScheduleType.TmaWarpSpecializedPingpong
    loader = ["windows", "im2col"] if mainloop.layout == IM2COL else ["pieces", "tiled"]
    parts = ("work", "panels", *loader, "mainloop")
    kernel = "\n".join(Path(__file__).with_name(f"{each}.cuh").read_text() for each in parts)
    return f"""// CUTLASS {cutlass_version()}
{"#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED" * (n not in _USUAL_WIDTHS)}
#include "cute/tensor.hpp"
#include "cutlass/arch/reg_reconfig.h"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"

constexpr int ClusterM = {cluster_m}, ClusterN = {cluster_n};
constexpr int ScratchBytes = {SCRATCH_BYTES}, SharedBytes = {mainloop.tile.shared_bytes};
constexpr bool IsPingpong = {str(is_pingpong).lower()};
#define CLUSTER_DIMS {"__cluster_dims__(ClusterM, ClusterN, 1)" * (cluster_m * cluster_n > 1)}

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm{operation.arch}, {unit},
    {a},
    {b},
    {library.DataTypeTag[operation.accumulator_type()]},
    cute::Shape<cute::Int<{m}>, cute::Int<{n}>, cute::Int<{k}>>,
    cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>,
    cutlass::gemm::collective::StageCount<{tiling.stages}>,
    {library.KernelScheduleTag[schedule]}>::CollectiveOp;

{kernel}"""


@functools.cache
def cutlass_version() -> str:
    return importlib.metadata.version("nvidia-cutlass")


def include_directory() -> Path:
    """Where the package keeps CUTLASS's headers."""
    import cutlass_library

    return Path(cutlass_library.source_path) / "include"
