"""Estimates how long a program's steps keep the CPU busy, and how long the GPU.

The figures are an H100's. They need only tell a step that waits for its launches from one that
waits for its kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import as_tensor
from compiler.ir.symbols import Sizes, value_at
from compiler.launch.program import Extern, Launch, Slot, Step, operands_of, results_of

_KERNEL_US, _LIBRARY_CALL_US = 8, 25  # of the CPU, with their share of guards and allocations
BYTES_A_US = 3e6
MULTIPLICATIONS_A_US = 350e6
_COPY_LAUNCH_US = 5
_INDICES = (DataType.Int, DataType.Int32)


def launch_us(step: Step) -> int:
    """The CPU's time for one step. It is 0 for a step that gives the GPU nothing to do."""
    if isinstance(step, Launch):
        return _KERNEL_US
    is_work = isinstance(step, Extern) and not (step.is_view or step.is_check or step.is_on_host)
    return _LIBRARY_CALL_US if is_work else 0


def copy_us(count: int) -> float:
    """The time that copying so many bytes adds to a step."""
    return _COPY_LAUNCH_US + 2 * count / BYTES_A_US if count else 0


def bytes_of(spec: ArraySpec, sizes: Sizes) -> int:
    """The bytes of an array's distinct elements."""
    stored = (size for size, stride in zip(spec.shape, spec.strides, strict=True) if stride != 0)
    return math.prod(int(value_at(size, sizes)) for size in stored) * spec.dtype.itemsize


def spanned_bytes(spec: ArraySpec, sizes: Sizes) -> int:
    """The bytes from an array's lowest element to its highest, with any gaps between them."""
    start, end = spec.at(sizes).byte_range
    return end - start


class Cost:
    """The times of some steps. Equal layers are counted together, so each estimate is quick."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.launch_us = sum(map(launch_us, steps))
        viewed = {s.results[0]: s.args[0] for s in steps if isinstance(s, Extern) and s.is_view}

        def specs(slots: Iterable[Slot | None]) -> tuple[ArraySpec, ...]:
            known = (each.spec or viewed.get(each, each).spec for each in slots if each)
            return tuple(filter(None, known))

        self._accesses = Counter(
            specs((*operands_of(step), *results_of(step))) for step in steps if launch_us(step)
        )
        self._matmuls: Counter[tuple[ArraySpec, ...]] = Counter()  # each is its A, B and result
        for step in steps:
            if isinstance(step, Extern) and step.is_matmul:
                self._matmuls[specs((*step.args[:2], step.args[-1]))] += 1
            elif isinstance(step, Launch):
                self._matmuls.update(_matmuls_in(step))

    def kernel_us(self, sizes: Sizes) -> float:
        """The least time that the GPU needs."""
        moved = sum(count * _bytes_moved(specs, sizes) for specs, count in self._accesses.items())
        multiplications = sum(
            count * math.sqrt(math.prod(bytes_of(s, sizes) // s.dtype.itemsize for s in specs))
            for specs, count in self._matmuls.items()
        )
        return max(moved / BYTES_A_US, multiplications / MULTIPLICATIONS_A_US)


def _matmuls_in(step: Launch) -> Iterable[tuple[ArraySpec, ...]]:
    for op in step.kernel.fusion.operations():
        if op.is_matmul:  # whose tensors need not reach memory, and so may have no strides
            tensors = (*op.tensor_inputs[:2], as_tensor(op.output))
            shapes = (each.shape[-2:] if op.is_grouped else each.shape for each in tensors)
            yield tuple(ArraySpec(DataType.UInt8, shape, (1,) * len(shape)) for shape in shapes)


def _bytes_moved(specs: Sequence[ArraySpec], sizes: Sizes) -> int:
    """What one step reads and writes. With indices, it is taken to skip its largest arrays."""
    counts = [bytes_of(each, sizes) for each in specs]
    skipped = max(counts) if any(each.dtype in _INDICES for each in specs) else None
    return sum(count for count in counts if count != skipped)
