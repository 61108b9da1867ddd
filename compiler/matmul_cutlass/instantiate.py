"""The C++ source of one CUTLASS mainloop, in the types that the nvidia-cutlass package names."""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.tiles import PINGPONG, SCRATCH_BYTES, Tile

ENTRY = "fusetune_cutlass_gemm"
TMA_BYTES = 16
# The instructions for other widths are in a very long header.
_USUAL_WIDTHS = (16, 32, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Mainloop:
    """What is slow to build. One serves every size, epilogue, and kind of result."""

    dtype: DataType
    layout: str  # such as "TN"
    tile: Tile

    def __str__(self) -> str:
        return f"{self.dtype.value} {self.layout} {self.tile}"

    @property
    def step(self) -> int:
        """The elements along K in one stage."""
        return self.tile.tile_k * 2 // self.dtype.itemsize

    @property
    def source(self) -> str:
        return _source(self)


@functools.cache
def _source(mainloop: Mainloop) -> str:
    from cutlass_library import library  # slow to import, and seldom needed

    tile, types, schedules = mainloop.tile, library.DataType, library.KernelScheduleType
    element = {DataType.Half: types.f16, DataType.BFloat16: types.bf16}.get(
        mainloop.dtype, types.f32
    )
    layouts = {"T": library.LayoutType.RowMajor, "N": library.LayoutType.ColumnMajor}
    a, b = (
        f"{library.DataTypeTag[element]}, {library.LayoutTag[layouts[letter]]}, "
        f"{TMA_BYTES // mainloop.dtype.itemsize}"
        for letter in mainloop.layout
    )
    is_pingpong = tile.schedule == PINGPONG
    schedule = library.KernelScheduleTag[
        schedules.TmaWarpSpecializedPingpong
        if is_pingpong
        else schedules.TmaWarpSpecializedCooperative
    ]
    is_clustered = tile.cluster_m * tile.cluster_n > 1
    work, kernel = (Path(__file__).with_name(f"{n}.cuh").read_text() for n in ("work", "mainloop"))
    return f"""// CUTLASS {importlib.metadata.version("nvidia-cutlass")}
{"#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED" * (tile.tile_n not in _USUAL_WIDTHS)}
#include "cute/tensor.hpp"
#include "cutlass/arch/reg_reconfig.h"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"

constexpr int ClusterM = {tile.cluster_m}, ClusterN = {tile.cluster_n};
constexpr int ScratchBytes = {SCRATCH_BYTES}, SharedBytes = {tile.shared_bytes};
constexpr bool IsPingpong = {str(is_pingpong).lower()};
#define CLUSTER_DIMS {"__cluster_dims__(ClusterM, ClusterN, 1)" * is_clustered}

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, {library.OpcodeClassTag[library.OpcodeClass.TensorOp]},
    {a},
    {b},
    float,
    cute::Shape<cute::Int<{tile.tile_m}>, cute::Int<{tile.tile_n}>, cute::Int<{mainloop.step}>>,
    cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>,
    cutlass::gemm::collective::StageCount<{tile.depth}>,
    {schedule}>::CollectiveOp;

{work}
{kernel}"""


def include_directory() -> Path:
    """Where the package keeps CUTLASS's headers."""
    import cutlass_library

    return Path(cutlass_library.source_path) / "include"
