"""The formulas of ATen's scaled, grouped and quantized matmuls, and the calls that stay its own."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import sizes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor
from compiler.ir.ops.scaled import BLOCK
from compiler.ir.sizes import ceil_div
from compiler.nested import Nested

_TENSOR, _ROW, _BLOCKS_OF_A_ROW, _SQUARE_BLOCKS = 0, 1, 4, 5  # the values of `ScalingType`


def scaled(
    a: Traced,
    b: Traced,
    scale_a: Traced,
    scale_b: Traced,
    bias: Traced | None = None,
    scale_result: None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Traced:
    bias = bias if bias is None else bias.reshape(-1)
    of_a, of_b = (each if each.ndim == 2 else each.reshape(1, 1) for each in (scale_a, scale_b))
    dtype = out_dtype or a.dtype
    return ops.scaled_mm(a, b, of_a, of_b, bias=bias, dtype=dtype, fast_accum=use_fast_accum)[0]


def why_not_scaled(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *others: Nested, **named: Nested
) -> str | None:
    if not (a.dtype.is_signed_float8 and b.dtype.is_signed_float8):
        return "its operands are not float8_e4m3fn or float8_e5m2"
    if not scale_a.dtype is scale_b.dtype is DataType.Float:
        return "its scales are for Blackwell's blocks of 16 or 32"
    # Whether the result is multiplied or divided by that, or left alone, depends on the device.
    return "it has a scale_result" if any(others[1:2]) or named.get("scale_result") else None


def scaled_by_recipes(
    a: Traced,
    b: Traced,
    scale_a: Sequence[Traced],
    recipe_a: Sequence[int],
    swizzle_a: Nested,
    scale_b: Sequence[Traced],
    recipe_b: Sequence[int],
    swizzle_b: Nested,
    bias: Traced | None,
    out_dtype: object,
    contraction_dim: Nested = (),
    use_fast_accum: bool = False,
) -> Traced:
    """`F.scaled_mm`, which takes B's block scales as it does A's: with K along their columns."""
    k = sizes(a)[1]
    of_a, of_b = _by_recipe(scale_a[0], recipe_a[0], k), _by_recipe(scale_b[0], recipe_b[0], k)
    return scaled(a, b, of_a, of_b.T, bias, None, out_dtype, use_fast_accum)


def _by_recipe(scales: Traced, recipe: int, k: int) -> Traced:
    """An operand's scales, with K along their columns. Those of square blocks come transposed."""
    if recipe in (_TENSOR, _ROW):
        return scales.reshape(-1, 1)
    return scales if recipe == _BLOCKS_OF_A_ROW else scales.T[:, : ceil_div(k, BLOCK)]


def why_not_by_recipes(a: Tensor, b: Tensor, *args: Nested, **named: Nested) -> str | None:
    scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, _, _, *others = args
    known = [[each] for each in (_TENSOR, _ROW, _BLOCKS_OF_A_ROW, _SQUARE_BLOCKS)]
    if [*recipe_a] not in known or [*recipe_b] not in known or any([*swizzle_a, *swizzle_b]):
        return "its scales are for Blackwell's blocks of 16 or 32"
    if [*(others[0] if others else named.get("contraction_dim", ()))] not in ([], [1, 0]):
        return "it sums other axes than a matmul does"
    return why_not_scaled(a, b, scale_a[0], scale_b[0])


def grouped(a: Traced, b: Traced, offs: Traced | None = None, *_: Nested, **__: Nested) -> Nested:
    return ops.matmul(a, b) if offs is None else ops.grouped_mm(a, b, offs)


def why_not_grouped(
    a: Tensor, b: Tensor, offs: Nested = None, bias: Nested = None, out_dtype: object = None
) -> str | None:
    is_plain = a.dtype.is_float16 and bias is None and out_dtype in (None, a.dtype)
    return None if is_plain else "it is not of 16-bit floats throughout, or has a bias"


def scaled_grouped(
    a: Traced,
    b: Traced,
    scale_a: Traced,
    scale_b: Traced,
    offs: Traced,
    bias: None = None,
    scale_result: None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Nested:
    dtype = out_dtype or DataType.BFloat16
    found: Nested = ops.grouped_mm(
        a, b, offs, scale_a, scale_b, dtype=dtype, fast_accum=use_fast_accum
    )
    return found[0]


def why_not_scaled_grouped(a: Tensor, b: Tensor, *args: Nested, **named: Nested) -> str | None:
    return "it has no offsets" if a.rank == b.rank == 3 else why_not_scaled(a, b, *args[:2])


def by_int8(x: Traced, weight: Traced, scales: Traced) -> Traced:
    return ops.linear(x, weight.to(x.dtype) * scales[:, None])  # unscaled sums might overflow
