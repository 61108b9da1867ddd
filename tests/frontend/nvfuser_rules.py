"""Running one op of a `FusionDefinition`, and the inputs on which each is held to PyTorch."""

import math

import torch

from compiler import FusionDefinition

INTEGERS = [torch.int32, torch.int64]
BYTES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
NARROW = [torch.float16, torch.bfloat16, *BYTES]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *NARROW, torch.float32, torch.float64, *COMPLEX]

# Each takes a matrix with an even number of columns. Results may come back in any layout.
LAYOUTS = {
    "dense": lambda x: x,
    "gaps": lambda x: torch.stack([x, x], 2).transpose(0, 1).contiguous().transpose(0, 1)[..., 1],
    "expanded": lambda x: x[-1:].expand(3, -1),
    "0-d": lambda x: x[-1, 1],
    "empty": lambda x: x[:0],
}


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([0, 1, 2, 3, 7, 33, 100, most, least, -1, -2, -7], dtype=dtype)
    if dtype in COMPLEX:
        parts = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-3, 1, -1, -2.5, 0.4])
        return torch.complex(*torch.cartesian_prod(parts, parts).T).to(dtype)
    values = [0.0, -0.0, math.inf, -math.inf, math.nan, 0.1, 0.5, -0.5, 1, -1, 1.5, 2, 2.5, 3, -7]
    return torch.tensor([*values, 20, -60, -math.nan], dtype=torch.float64).to(dtype)


def on(device, x, layout=LAYOUTS["dense"]):
    """PyTorch cannot move every dtype about, but it can move their bits."""
    if x.dtype in BYTES:
        return on(device, x.view(torch.uint8), layout).view(x.dtype)
    return layout(x.to(device))


def widened(x):
    """The product quiets float8_e8m0fnu's NaN, or 1 ** NaN would differ from lane to lane."""
    return x.float() * 1 if torch.is_tensor(x) and x.dtype in NARROW else x


def narrowed(x, dtype):
    """PyTorch before 2.13 gives NaN where float8_e4m3fn overflows."""
    return (x.clamp(-448, 448) if dtype is torch.float8_e4m3fn else x).to(dtype)


def define(build, *inputs):
    with FusionDefinition() as fd:
        handles = [
            fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(dtype=_dtype_of(x))
            for x in inputs
        ]
        results = build(fd.ops, *handles)
        for result in results if isinstance(results, list | tuple) else [results]:
            fd.add_output(result)
    return fd


def run(build, *inputs, **options):
    return [each.cpu() for each in define(build, *inputs).execute(inputs, **options)]


def assert_same(actual, expected, label="", **tolerance):
    assert actual.dtype == expected.dtype, f"{label}: {actual.dtype} is not {expected.dtype}"
    if actual.dtype in BYTES:
        actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(
        actual, expected.cpu(), equal_nan=True, msg=lambda text: f"{label}: {text}", **tolerance
    )


def _dtype_of(number):
    return {bool: torch.bool, int: torch.int64}.get(type(number), type(number))
