"""The parts of nvFuser's frontend that fusetune lacks. Reaching for one says so."""

from __future__ import annotations

import enum
import sys
from typing import Any, NoReturn

from compiler.errors import MissingAttributeError, MissingImportError

_SCALED = "fp4, and Blackwell's block scales"
_TMA = "TMA and cluster scheduling by hand: set a matmul's tile with `params`"
_SEVERAL = "fusions over several GPUs"


def _names(feature: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), feature)


# For each owner, its missing names, each with the feature that it belongs to.
MISSING = {
    "nvfuser_direct": {
        **_names(_SCALED, "nvf_cutlass"),
        **_names(_TMA, "MatmulParams GemmTile MatMulTileOptions MmaMacroEncode MmaMacroArch"),
        **_names(_TMA, "CircularBufferOptions SupportedVectorization ClusterDims"),
        **_names(_TMA, "MatmulTilingStrategy MatmulBufferingLoopLevel"),
        **_names(_TMA, "MatmulCircularBufferingStrategy MatmulTileRasterizationOrder"),
        **_names(_SEVERAL, "multidevice execute_with_dtensors CommunicatorBackend"),
    },
    "ops": {
        **_names(_SCALED, "cutlass_nvfp4_grouped_mm nv_block_quantize"),
        **_names(_SCALED, "nv_grouped_block_quantize preprocess_grouped_matmul_input_sf"),
    },
    "sched": _names(_TMA, "warp_specialize swizzle"),
    "TensorView": _names(_TMA, "swizzle") | _names(_SEVERAL, "set_device_mesh swizzle1d"),
    "DataType": _names(_SCALED, "Float4_e2m1fn Float4_e2m1fn_x2"),
    "ParallelType": _names(_TMA, "tma mma") | _names(_SEVERAL, "stream mesh_x mesh_y mesh_z"),
    "MemoryType": _names(_TMA, "tensor") | _names(_SEVERAL, "symmetric"),
    "LoadStoreOpType": _names(_TMA, "tma load_matrix"),
}


def no_attribute(owner: str, name: str, otherwise: str | None = None) -> NoReturn:
    """Raises the error for a name that `owner` lacks, with the feature if nvFuser has the name."""
    if name not in MISSING[owner]:
        raise AttributeError(otherwise or f"{owner} has no attribute {name!r}")
    # An import statement asks first through importlib, and would drop an AttributeError's message.
    is_import = "importlib" in sys._getframe(2).f_code.co_filename
    error = MissingImportError if is_import else MissingAttributeError
    raise error(
        f"nvFuser's {owner}.{name} is not supported: fusetune is missing {MISSING[owner][name]}. "
        "docs/nvfuser.md lists what is missing"
    )


class _Incomplete(enum.EnumType):
    def __getattr__(cls, name: str) -> Any:
        if name in cls._member_map_:  # Python 3.11 finds a member here
            return cls._member_map_[name]
        no_attribute(cls.__name__, name)


def explain_missing_members(*enums: enum.EnumType) -> None:
    """Makes these enums say so when asked for a member that only nvFuser has.

    It is done here so that the IR's enums need know nothing of nvFuser.
    """
    for each in enums:
        each.__class__ = _Incomplete
