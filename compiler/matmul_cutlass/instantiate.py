"""The C++ source of one CUTLASS kernel, described and emitted by the nvidia-cutlass package."""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path

from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.layouts import TMA_ELEMENTS
from compiler.matmul_cutlass.tiles import COOPERATIVE, Tile


@dataclass(frozen=True)
class _AddBias:
    """The epilogue `accumulator + bias`. A null bias adds zero, so one kernel serves both uses."""

    tile: Tile

    def emit_declaration(self) -> str:
        tile = self.tile
        shape = f"cute::Shape<cute::_{tile.tile_m}, cute::_{tile.tile_n}, cute::_{tile.tile_k}>"
        return f"""fusion::Sm90EVT<
      fusion::Sm90Compute<cutlass::plus, Element, float, cutlass::FloatRoundStyle::round_to_nearest>,
      fusion::Sm90AccFetch,
      fusion::Sm90RowBroadcast<0, {shape}, Element, float>>"""  # noqa: E501


@functools.cache
def gemm_source(dtype: DataType, layout: str, tile: Tile) -> str:
    """A translation unit that computes a row-major `A @ B + bias`, for a layout such as "TN"."""
    from cutlass_library import gemm_operation, library  # slow to import, and seldom needed

    element = library.DataType.f16 if dtype is DataType.Half else library.DataType.bf16
    accumulator = library.DataType.f32
    tags = {"T": library.LayoutType.RowMajor, "N": library.LayoutType.ColumnMajor}
    kernels, epilogues = library.KernelScheduleType, library.EpilogueScheduleType
    kernel_schedule, epilogue_schedule = (
        (kernels.TmaWarpSpecializedCooperative, epilogues.TmaWarpSpecializedCooperative)
        if tile.schedule == COOPERATIVE
        else (kernels.TmaWarpSpecializedPingpong, epilogues.TmaWarpSpecialized)
    )
    instruction = library.MathInstruction(
        [64, tile.tile_n, 16], element, element, accumulator, library.OpcodeClass.TensorOp
    )
    description = library.TileDescription(
        [tile.tile_m, tile.tile_n, tile.tile_k],
        tile.stages,
        warp_count=[4, 1, 1],
        math_instruction=instruction,
        min_compute=90,
        max_compute=90,
        cluster_shape=[tile.cluster_m, tile.cluster_n, 1],
    )
    operation = gemm_operation.GemmOperation(
        library.GemmKind.Universal3x,
        90,
        description,
        A=library.TensorDescription(element, tags[layout[0]], TMA_ELEMENTS),
        B=library.TensorDescription(element, tags[layout[1]], TMA_ELEMENTS),
        C=library.TensorDescription(library.DataType.void, tags["T"], TMA_ELEMENTS),
        D=library.TensorDescription(element, tags["T"], TMA_ELEMENTS),
        element_epilogue=accumulator,
        epilogue_functor=_AddBias(tile),
        kernel_schedule=kernel_schedule,
        epilogue_schedule=epilogue_schedule,
    )
    emitter = gemm_operation.EmitGemmUniversal3xInstance()
    emitter.epilogue_functor = operation.epilogue_functor  # it looks for a custom one on itself
    return "\n".join(
        [
            f"// CUTLASS {importlib.metadata.version('nvidia-cutlass')}",
            *(f'#include "{header}"' for header in emitter.includes),
            "",
            "namespace fusion = cutlass::epilogue::fusion;",
            f"using Element = {library.DataTypeTag[element]};",
            "",
            emitter.emit(operation).strip(),
            "",
            f"using Gemm = {operation.procedural_name()};",
            "",
            Path(__file__).with_name("gemm.cuh").read_text(),
        ]
    )


def include_directory() -> Path:
    """Where the package keeps CUTLASS's headers."""
    import cutlass_library

    return Path(cutlass_library.source_path) / "include"
