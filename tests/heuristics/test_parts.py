"""A concatenation or a sum of pads is computed part by part, where its parts take work."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from compiler import counters, fuse, ops
from compiler.passes import split_outputs as parts
from tests.programs import JOINING, programs
from tests.tensors import laid_out


def gated_backward(both, grad, pad, cat):
    gate, up = both[..., :256], both[..., 256:]
    summed = pad(grad * up, [0, 256]) + pad(grad * gate, [256, 0])
    heads = cat([(gate * up).reshape(4, 300, 4, 2, 32), (up - grad).reshape(4, 300, 4, 2, 32)], 3)
    return summed, gate * up, heads.reshape(1200, 512)


@pytest.mark.parametrize("params", [{}, {"grid": "rows", "unroll": 2}, {"vector": 2}], ids=str)
def test_parts_are_written_in_place_by_one_kernel_with_no_masks(params, device):
    both, grad = (
        laid_out((4, 300, n), range(3), dtype=torch.bfloat16, device=device) for n in (512, 256)
    )
    fused = fuse(lambda *given: gated_backward(*given, ops.pad, ops.cat)).with_params({0: params})
    before = counters().launches
    expected = gated_backward(both.float(), grad.float(), functional.pad, torch.cat)
    for result, wanted in zip(fused(both, grad), expected, strict=True):
        torch.testing.assert_close(result, wanted.bfloat16(), rtol=0, atol=0, check_stride=True)
    assert counters().launches == before + 1
    (segment,) = fused.explain(both, grad).segments
    assert " ? " not in segment.source.partition('extern "C"')[2]


def test_a_border_and_a_bare_concatenation_stay_whole():
    x = laid_out((1024, 512), range(2))
    for function in (lambda x: ops.pad(x * x, [8, 8]), lambda x: ops.cat([-x, x], 1)):
        (segment,) = fuse(function).explain(x).segments
        assert " ? " in segment.source.partition('extern "C"')[2]


@given(data=st.data())
def test_any_program_gives_pytorchs_values_in_parts(device, data):
    program = data.draw(programs(device, JOINING))
    limits = {"WORTH_SPLITTING": 1, "_LEAST_BYTES": 1, "MAX_ALIGNMENT": 1, "_MOST_PARTS": 99}
    with mock.patch.multiple(parts, **limits, _hides_work=lambda op: True):
        results = program.fused()(*program.arguments())
    for result, expected in zip(results, program.expected, strict=True):
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


def test_parts_serve_before_and_after_the_librarys_product(device):
    def program(x, w, cat):
        joined = cat([x * x, x + x], 1)
        return joined @ w + joined

    x, w = (
        laid_out(s, range(2), dtype=torch.half, device=device).sign()
        for s in [(8192, 16), (32, 32)]
    )
    fused = fuse(lambda x, w: program(x, w, ops.cat)).with_params({0: {"kernel": "library"}})
    torch.testing.assert_close(fused(x, w), program(x, w, torch.cat), rtol=0, atol=0)
