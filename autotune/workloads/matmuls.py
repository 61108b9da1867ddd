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
    a, b = matrix(m, k, layout[0], dtype, batch), matrix(k, n, layout[1], dtype, batch)
    return Workload.of(name or name_of(m, n, k, layout, batch, dtype.value), matmul, a, b)


def name_of(m: int, n: int, k: int, layout: str, batch: int, dtype: str) -> str:
    return f"matmul_{f'{batch}x' * (batch > 1)}{m}x{n}x{k}_{layout}_{dtype}"


def matrix(rows: int, columns: int, letter: str, dtype: DataType, batch: int = 1) -> ArraySpec:
    strides = (columns, 1) if letter == "T" else (1, rows)
    if batch == 1:
        return ArraySpec(dtype, (rows, columns), strides)
    return ArraySpec(dtype, (batch, rows, columns), (rows * columns, *strides))


def matmul(a: Array, b: Array) -> Array:
    return a @ b
