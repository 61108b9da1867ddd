"""The TMA tensor maps by which a CUTLASS kernel finds its operands."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from cuda.bindings import driver

from compiler.ir.dtypes import DataType
from compiler.matmul_cutlass.gemm import Operand
from compiler.matmul_cutlass.splice import TensorMapSlot
from compiler.runtime.driver import check, libcuda

MAP_BYTES = 128
_DUMMY = 128  # an aligned address, for a map that no launch has pointed at an operand yet


def _ints(*values: int) -> object:
    return (ctypes.c_int32 * len(values))(*values)


class TensorMap:
    """One operand's tensor map, among its kernel's parameters, which lie at `start`.

    `current` makes the GPU's context the calling thread's, for a thread that is on another.
    """

    def __init__(
        self,
        start: int,
        dtype: DataType,
        operand: Operand,
        slot: TensorMapSlot,
        current: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.argument, self.offset, self.address = operand.argument, 0, ctypes.c_void_p(_DUMMY)
        place = start + slot.offset + MAP_BYTES * operand.piece
        self._place, self._current = ctypes.c_void_p(place), current
        self._numbers: Sequence[int] = ()
        rank, im2col = len(operand.sizes), operand.im2col
        self._sizes, self._strides = (ctypes.c_uint64 * rank)(), (ctypes.c_uint64 * (rank - 1))()
        box = slot.box[0], slot.box[1] // operand.shares
        if im2col is None:
            self._encode = libcuda().cuTensorMapEncodeTiled
            tiles: tuple[object, ...] = _ints(*box, 1), _ints(1, 1, 1)
        else:
            self._encode = libcuda().cuTensorMapEncodeIm2col
            tiles = _ints(*im2col.lower), _ints(*im2col.upper), *box, _ints(1, *im2col.strides, 1)
        self._replace_address = libcuda().cuTensorMapReplaceAddress
        kinds = driver.CUtensorMapDataType
        kind = {
            1: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4: kinds.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,  # which TMA rounds to as it loads
        }[dtype.itemsize]
        self._description = (
            self._place,
            int(kind),
            rank,
            self.address,
            self._sizes,
            self._strides,
            *tiles,
            0,  # not interleaved
            (16, 32, 64, 128).index(box[0] * dtype.itemsize),  # a swizzle spans a row of the box
            2,  # L2 fetches 128 bytes at a time
            0,  # zeros beyond the edges
        )

    def resize(self, numbers: Sequence[int]) -> None:
        """Takes the operand's offset, its sizes and its strides."""
        if numbers != self._numbers:
            self.offset, *layout = numbers
            rank = len(self._sizes)
            self._sizes[:], self._strides[:] = [*layout[:rank]], [*layout[rank:]]
            if self._encode(*self._description):
                with self._current():
                    check(self._encode(*self._description))
            self._numbers = numbers

    def point_at(self, address: int) -> None:
        self.address.value = address
        if self._replace_address(self._place, self.address):
            with self._current():
                check(self._replace_address(self._place, self.address))
