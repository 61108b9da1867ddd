"""A matmul workload from its sizes and layout."""

from __future__ import annotations

from autotune.workloads.workload import Workload
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.runtime.arrays import Array

LAYOUTS = ("TN", "TT", "NT", "NN")


def matmul_workload(
    m: int,
    n: int,
    k: int,
    layout: str = "TN",
    batch: int = 1,
    dtype: DataType = DataType.BFloat16,
    name: str | None = None,
) -> Workload:
    """The workload `A @ B`, where A is m by k and B is k by n.

    `layout` has a letter for each of the two: T for row-major, and N for column-major.
    """

    def matrix(rows: int, columns: int, letter: str) -> ArraySpec:
        strides = (columns, 1) if letter == "T" else (1, rows)
        if batch == 1:
            return ArraySpec(dtype, (rows, columns), strides)
        return ArraySpec(dtype, (batch, rows, columns), (rows * columns, *strides))

    if name is None:
        batches = f"{batch}x" if batch > 1 else ""
        name = f"matmul_{batches}{m}x{n}x{k}_{layout}_{dtype.value}"
    return Workload.of(name, matmul, matrix(m, k, layout[0]), matrix(k, n, layout[1]))


def matmul(a: Array, b: Array) -> Array:
    return a @ b
