"""The ops that multiply matrices. All mean `torch.matmul`, once some operands are transposed."""

from __future__ import annotations

from typing import NamedTuple


class Transposed(NamedTuple):
    """Whether the last two axes of each operand come swapped. A 1-d operand has nothing to swap."""

    a: bool = False
    b: bool = False


UNNAMED = "contraction"  # a matmul only after views of its operands and its result

MATMULS = {
    "matmul": Transposed(),
    "matmul_transpose_a": Transposed(a=True),
    "matmul_transpose_b": Transposed(b=True),
    "batch_matmul": Transposed(),
    "batch_matmul_transpose_a": Transposed(a=True),
    "batch_matmul_transpose_b": Transposed(b=True),
    "linear": Transposed(b=True),  # which may add a bias too
    UNNAMED: Transposed(),
}


def operand_orders(name: str, rank_a: int, rank_b: int) -> list[list[int]]:
    """For each operand, the order of its axes in which `torch.matmul` would take it."""
    orders = [list(range(rank_a)), list(range(rank_b))]
    for order, is_transposed in zip(orders, MATMULS[name], strict=True):
        if is_transposed:
            order[-2:] = order[-2:][::-1]
    return orders
