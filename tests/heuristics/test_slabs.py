"""Short, unaligned rows go through shared memory, and come out as PyTorch's."""

import functools

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from autotune.workloads import normalizations as norms
from autotune.workloads.workload import dense
from compiler import FusionError, fuse, ops
from compiler.heuristics.schedulers.reduction import normalization
from tests.heuristics.test_groups import gradients
from tests.heuristics.test_normalization import Ours, Theirs
from tests.tensors import laid_out, problems_for, randn

SLAB = {"hold": "slab", "cluster": 1, "split": 0, "unroll": 1}


def scaled(on, x, y, w):
    total = on.sum(x * x, [-1], True)
    return x * w + y * total, total, y > 0


def reversed_rows(on, x, y, w):
    """A block reads other blocks' rows of `y`, so that has no slab."""
    return (x * on.sum(x, [-1], True) + (ops if on is Ours else torch).flip(y, [0]),)


def in_float32(program, *arguments):
    return program(Ours, *(each.to(torch.float32) for each in arguments))


@given(data=st.data())
def test_any_tiling_with_slabs_gives_pytorchs_values(device, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    program, shape = one_of(scaled, reversed_rows), [one_of(67, 3, 256), one_of(7, 30, 49, 2, 12)]
    dtype, offset = one_of(torch.bfloat16, torch.float32), one_of(0, 0, 1)
    x = randn(shape[0] * shape[1] + offset, dtype=dtype, device=device)[offset:].view(shape)
    y = laid_out(shape, one_of([0, 1], [0, 1], [1, 0]), dtype=torch.int8, device=device)
    arguments = x, y, randn(shape[1], device=device)
    sizes = {"threads": one_of(1, 2, 8), "rows": one_of(32, 64, 4), "vector": one_of(1, 2, 4)}
    note((shape, dtype, offset, y.stride(), sizes))
    fused = fuse(functools.partial(in_float32, program))
    fused = fused.with_params({0: SLAB | sizes | {"preload": one_of(0, 1)}})
    expected = program(Theirs, *(each.double() for each in arguments))
    for result, wanted in zip(fused(*arguments), expected, strict=True):
        torch.testing.assert_close(result.double(), wanted.double(), rtol=1e-4, atol=1e-3)


def test_a_group_of_small_images_is_one_slab(device):
    arguments = *(randn(3, 2, 16, 49, device=device) for _ in "xy"), randn(2, 16, 1, device=device)
    params = SLAB | {"threads": 4, "rows": 16, "vector": 1}
    fused = fuse(functools.partial(in_float32, gradients)).with_params({0: params})
    source = fused.explain(*arguments).segments[0].source
    assert (source.count("ft::load_slab<"), source.count("ft::store_slab<")) == (2, 1)
    expected = gradients(Theirs, *(each.double() for each in arguments))
    for result, wanted in zip(fused(*arguments), expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=1e-4)


def test_one_kernel_serves_any_number_and_length_of_rows(device):
    params = SLAB | {"threads": 1, "rows": 64, "vector": 1}
    fused = fuse(lambda x: ops.softmax(x, -1)).with_params({0: params})
    for shape in [(100, 7), (131, 7), (64, 7), (1001, 9), (77, 13), (300, 10), (65, 15), (70, 16)]:
        x = randn(*shape, device=device)
        torch.testing.assert_close(fused(x), x.softmax(-1))


@pytest.mark.parametrize(("length", "hold"), [(7, "slab"), (77, "slab"), (64, "registers")])
def test_the_rule_takes_slabs_for_unaligned_rows(length, hold):
    (problem,) = problems_for(norms.softmax, [dense(65536, length), (-1,)])
    assert normalization.default(problem)["hold"] == hold


def test_rows_with_gaps_between_them_are_refused():
    with pytest.raises(FusionError, match="must be contiguous and follow each other"):
        fuse(lambda x: ops.softmax(x, -1)).with_params({0: SLAB})(randn(64, 9)[:, :7])
