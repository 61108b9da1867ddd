"""The ATen ops that we generate for complex tensors, and the formulas that only those need."""

from __future__ import annotations

from compiler.frontend.traced import Traced, ops

# The ops of the table, apart from the views, whose formulas serve complex operands and results.
GENERATED = frozenset(
    [
        "abs",
        "add",
        "addcmul",
        "angle",
        "cat",
        "clone",
        "complex",
        "conj_physical",
        "_conj_physical",
        "constant_pad_nd",
        "convert_element_type",
        "copy",
        "copy_",
        "cos",
        "cosh",
        "div",
        "embedding",
        "eq",
        "exp",
        "flip",
        "gather",
        "index",
        "index_select",
        "isinf",
        "isnan",
        "lift_fresh_copy",
        "log",
        "mean",
        "mul",
        "ne",
        "neg",
        "new_ones",
        "new_zeros",
        "ones",
        "ones_like",
        "polar",
        "reciprocal",
        "roll",
        "rsqrt",
        "rsub",
        "select_backward",
        "select_scatter",
        "sigmoid",
        "sin",
        "sinh",
        "slice_backward",
        "slice_scatter",
        "sqrt",
        "sub",
        "sum",
        "tanh",
        "_to_copy",
        "true_divide",
        "view_as_complex_copy",
        "view_as_real_copy",
        "where",
        "zeros",
        "zeros_like",
    ]
)


def from_pairs(x: Traced) -> Traced:
    return ops.complex(x[..., 0], x[..., 1])


def as_pairs(z: Traced) -> Traced:
    return ops.where(ops.iota(2) == 0, ops.real(z)[..., None], ops.imag(z)[..., None])


def polar(length: Traced, angle: Traced) -> Traced:
    return ops.complex(length * ops.cos(angle), length * ops.sin(angle))


def conjugate(z: Traced) -> Traced:
    return ops.complex(ops.real(z), -ops.imag(z)) if z.dtype.is_complex else z


def angle(z: Traced) -> Traced:
    if z.dtype.is_complex:
        return ops.atan2(ops.imag(z), ops.real(z))
    return ops.atan2(0.0, z + 0.0)  # the sum makes -0.0 positive
