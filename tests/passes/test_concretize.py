"""A symbolic axis may turn out to be a broadcast, and one kernel serves many sizes."""

import random

import pytest
import torch
from torch.nn.functional import pad

from compiler import DataType, FusionDefinition, FusionError, counters, fuse, ops
from compiler.runtime.host import HostDevice
from tests.tensors import H100, randn


def padded_product(a_shape, b_shape, widths, swap=False, returns_padded=False):
    """`widths` is a list of constants, or how many there are at run time."""
    with FusionDefinition() as fd:
        a, b = fd.define_tensor(a_shape), fd.define_tensor(b_shape)
        padded = fd.ops.pad(a, fd.define_vector(widths) if isinstance(widths, int) else widths)
        fd.add_output(fd.ops.mul(b, padded) if swap else fd.ops.mul(padded, b))
        if returns_padded:
            fd.add_output(padded)
    return fd


@pytest.mark.parametrize("shapes", [([2], [3]), ([-1], [-1])])
def test_a_pad_that_crops_to_one_element_broadcasts(shapes, device):
    fd, a, b = padded_product(*shapes, [0, -1]), randn(2, device=device), randn(3, device=device)
    torch.testing.assert_close(fd.execute([a, b])[0], a[0] * b)
    assert [segment.ops for segment in fd.explain([a, b]).segments] == [("pad", "mul")]


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize("symbolic", [False, True])
def test_several_axes_are_cropped_and_padded_at_once(at_run_time, symbolic, device):
    a, b = randn(2, 3, 2, 5, 6, device=device), randn(2, 4, 4, 3, 5, device=device)
    widths = [0, -1, 0, -4, 1, 1, -1, -1]
    shapes = ([-1] * 5 if symbolic else list(x.shape) for x in (a, b))
    fd = padded_product(*shapes, 8 if at_run_time else widths)
    (result,) = fd.execute([a, b, widths] if at_run_time else [a, b])
    torch.testing.assert_close(result, pad(a, widths) * b)


@pytest.mark.parametrize("swap", [False, True])
def test_one_fusion_is_a_broadcast_for_some_widths_and_not_for_others(swap, device):
    fd = padded_product([-1, -1], [-1, -1], 4, swap, returns_padded=True)
    a, b = randn(3, 4, device=device), randn(5, 6, device=device)
    for widths, shape in [([0, 2, 0, -2], (1, 6)), ([0, 2, 0, 2], (5, 6))] * 2:
        product, padded = fd.execute([a, b, widths])
        assert padded.shape == shape
        torch.testing.assert_close([product, padded], [pad(a, widths) * b, pad(a, widths)])


@pytest.mark.parametrize("widths", [(-2, 2), (2, -2)])
def test_two_symbolic_axes_of_one_and_five_combine_to_five(widths, device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        first, second = fd.define_vector(2)
        fd.add_output(fd.ops.add(fd.ops.pad(a, [0, first]), fd.ops.pad(b, [0, second])))
    assert "[s?] = add" in fd.fusion.print_math()
    a, b = randn(3, device=device), randn(3, device=device) + 1
    (result,) = fd.execute([a, b, *widths])
    assert result.shape == (5,)
    torch.testing.assert_close(result, pad(a, (0, widths[0])) + pad(b, (0, widths[1])))


def test_a_run_time_reshape_broadcasts_or_is_refused_with_both_shapes(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.add(fd.ops.reshape(a, fd.define_vector(2)), b))
    a, b = randn(6, device=device), randn(6, 4, device=device)
    torch.testing.assert_close(fd.execute([a, b, 6, 1])[0], a[:, None] + b)
    line = test_a_run_time_reshape_broadcasts_or_is_refused_with_both_shapes.__code__.co_firstlineno
    with pytest.raises(FusionError, match=rf"concretize.py:{line + 3}: .* \(2, 3\) and \(6, 4\)"):
        fd.execute([a, b, 2, 3])


def test_widths_that_concretize_the_same_way_compile_once(empty_home, device):
    fd, a = padded_product([-1, -1], [-1, -1], 4), randn(3, 4, device=device)
    b, before = randn(5, 6, device=device), counters().compiles
    for widths in [(0, 2, 0, -2), (1, 1, -1, -1), (2, 0, -2, 0), (4, -2, 1, -3), (-1, 3, 0, -2)]:
        torch.testing.assert_close(fd.execute([a, b, widths])[0], pad(a, widths) * b)
    assert counters().compiles == before + 1
    for widths in [(0, 2, 0, 2), (1, 1, 1, 1), (4, -2, 3, -1)]:
        torch.testing.assert_close(fd.execute([a, b, widths])[0], pad(a, widths) * b)
    assert counters().compiles == before + 2


def test_run_time_bounds_share_a_kernel_whatever_their_alignment(empty_home):
    window = fuse(lambda x, start, size: ops.pad(x[:, start : start + size], [size, 0]) + 1)
    x, before = randn(8, 64), counters().compiles
    for start, size in [(0, 8), (8, 16), (3, 5), (1, 63), (60, 9), (-9, 4)]:
        expected = pad(x[:, start : start + size], [size, 0]) + 1
        torch.testing.assert_close(window(x, start, size), expected)
    assert counters().compiles == before + 2  # the second is for a window that passes the end


def test_sizes_come_from_other_tensors_and_from_arithmetic(device):
    with FusionDefinition() as fd:
        x, like, ratio = fd.define_tensor([-1]), fd.define_tensor([-1, -1]), fd.define_scalar()
        rows = fd.ops.mul(like.size(0), ratio)  # a float, which is truncated
        grid = fd.ops.reshape(
            x, [rows, fd.ops.div(fd.ops.size(x, 0), fd.ops.cast(rows, DataType.Int))]
        )
        fd.add_output(fd.ops.truediv(grid, like.size(-1)))
    x = randn(24, device=device)
    for shape, ratio, rows in [((2, 5), 1.7, 3), ((4, 2), 1.5, 6), ((4, 2), 0.5, 2)]:
        (result,) = fd.execute([x, randn(*shape, device=device), ratio])
        torch.testing.assert_close(result, x.reshape(rows, -1) / shape[1])


def test_a_size_in_arithmetic_is_an_argument_of_the_kernel(empty_home):
    mean_weight, before = fuse(lambda x: x / (2 * x.shape[0])), counters().compiles
    for size in (3, 10, 64, 101):
        torch.testing.assert_close(mean_weight(randn(size)), randn(size) / (2 * size))
    assert counters().compiles == before + 2  # for the first size, and for any


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x, y: ops.relu(x * y) + 1, lambda rows, columns: (rows, columns)),
        (lambda x, y: ops.relu(x * y) + 1, lambda rows, columns: (columns,)),
        (lambda x, y: ops.relu(x * y) + 1, lambda rows, columns: (rows, 1)),
    ],
    ids=["alike", "row", "column"],
)
@pytest.mark.parametrize("has_model", [False, True])
def test_200_shapes_build_at_most_7_kernels(function, other, has_model, empty_home, monkeypatch):
    if has_model:
        monkeypatch.setattr(HostDevice, "target", H100)
    rng, shapes = random.Random(0), {(1, 1), (1, 7), (1, 64), (9, 1), (64, 1), (8, 8), (1100, 1001)}
    while len(shapes) < 200:
        shapes.add((rng.randint(1, 130), rng.randint(1, 130)))
    fused, before = fuse(function), counters().compiles
    for shape in sorted(shapes, reverse=has_model):
        x, y = randn(*shape), randn(*other(*shape))
        torch.testing.assert_close(fused(x, y), (x * y).relu() + 1)
    assert counters().compiles - before <= 7
