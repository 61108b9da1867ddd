"""A host device that plans as an H100 does, and runs real epilogues behind a plain mainloop."""

import ctypes
import struct
from dataclasses import replace
from pathlib import Path

from compiler.codegen.prelude import prelude
from compiler.heuristics.problem import H100
from compiler.ir.ops.matmuls import MOST_PIECES
from compiler.matmul_cutlass import gemm as gemm_module
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import IM2COL
from compiler.matmul_cutlass.tiles import SCRATCH_BYTES, THREADS
from compiler.runtime import host
from compiler.runtime.build import recipes
from compiler.runtime.device import integer_slots, slot_formats

_SHARED = ("work", "pieces", "windows", "orders", "scales")
_HOOKS = """
inline void __trap() { __builtin_trap(); }
namespace ft {
struct Hooks { int row, column, matrix, start, end; float sums[192]; int barriers; };
static thread_local Hooks hooks[384];
inline int hook_row() { return hooks[threadIdx.x].row; }
inline int hook_column() { return hooks[threadIdx.x].column; }
inline int hook_matrix() { return hooks[threadIdx.x].matrix; }
inline int hook_start() { return hooks[threadIdx.x].start; }
inline int hook_end() { return hooks[threadIdx.x].end; }
inline void sync_consumers(int, int) { ++hooks[threadIdx.x].barriers, __syncthreads(); }
template <int Place> float hook_sum() { return hooks[threadIdx.x].sums[Place]; }
}
"""


class HopperStandIn(host.HostDevice):
    # With so few multiprocessors, a block gets several tiles.
    target = replace(H100, name="stand-in", multiprocessors=4, library_scales_blocks=False)

    def recipe(self, implementation):
        if isinstance(implementation, Gemm):
            return recipes.library_recipe(_source(implementation))
        return super().recipe(implementation)

    def load(self, implementation):
        if not isinstance(gemm := implementation, Gemm):
            return super().load(implementation)
        run = ctypes.CDLL(str(self.recipe(gemm).fetch())).launch
        pack = struct.Struct(f"<{slot_formats(gemm)}").pack
        divided, numbers = gemm.divider(), []

        def launch(stream, *arguments):
            own, *layouts, starts, schedule = divided(numbers)
            matrices, found = (gemm.matmul.a, gemm.matmul.b), {}
            for each, (offset, *layout) in zip(gemm.operands, layouts, strict=True):
                address, is_transposed = (
                    arguments[each.argument] + offset,
                    matrices[each.side].is_transposed,
                )
                found[each.side, each.piece] = _map(each, address, layout, is_transposed)
            count = 1 if gemm.mainloop.layout == IM2COL else MOST_PIECES
            maps = b"".join(
                found.get((side, n), bytes(56)) for side in (0, 1) for n in range(count)
            )
            if count > 1:
                pairs = zip(gemm.arrays, starts, strict=True)
                maps += struct.pack("5Q", *(arguments[a[0]] + n if a else 0 for a, n in pairs))
            shape = struct.pack("8I", *own[:3], THREADS, 1, 1, SCRATCH_BYTES, 1)
            slots = pack(*arguments) + integer_slots(own[4:])
            order = struct.pack(f"<{len(schedule)}I", *schedule)
            self._report(run(slots, shape, maps + order), gemm)

        return launch, lambda values: numbers.__setitem__(slice(None), values)


def _map(operand, address, layout, is_transposed):
    """The bytes of stand_in.h's `Map`, or of its `Images`."""
    if not (own := operand.im2col):
        return struct.pack("<7q", address, *layout, is_transposed)
    if len(own.lower) == 2:
        layout = [*layout[:3], 1, *layout[3:6], 0, layout[6]]
    box = [*own.lower, 0][:3] + [*own.upper, 0][:3] + [*own.strides, 1][:3]
    return struct.pack("<19q", address, *layout, *box)


def _source(gemm):
    elements, epilogue = (
        [m.tensor.dtype.cuda for m in (gemm.matmul.a, gemm.matmul.b)],
        gemm.epilogue.source,
    )
    headers = prelude(" ".join([*elements, "ft::Groups"])).split("}  // namespace ft\n")
    return "\n".join(
        [
            _HOOKS,
            epilogue,
            *(f"{each}}}" for each in headers[:-1] if each.strip() not in epilogue),
            "using ElementA = {}; using ElementB = {};".format(*elements),
            gemm.mainloop.constants,
            f"constexpr int Groups = {gemm.tile.groups};",
            *(Path(gemm_module.__file__).with_name(f"{n}.cuh").read_text() for n in _SHARED),
            "#define IM2COL" * (gemm.mainloop.layout == IM2COL),
            Path(__file__).with_name("stand_in.h").read_text(),
        ]
    )
