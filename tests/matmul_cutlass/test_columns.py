"""Epilogues that slice the matmul's columns, or pair them."""

import pytest
import torch

from compiler import FusionDefinition, fuse, ops
from tests.matmul_cutlass.running import WAYS, assert_exact, dense, matrix, product_of

each_way = pytest.mark.parametrize("way", WAYS)
some_ways = pytest.mark.parametrize("way", ["pingpong", "small", "mma_cluster"])


def run_as_one_segment(function, way, *arguments):
    fused = fuse(function).with_params({0: WAYS[way]})
    segments = fused.explain(*arguments).segments
    assert [each.scheduler for each in segments] == ["matmul"]
    return fused(*arguments)


def rotated(library, x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + library.cat([-x[..., half:], x[..., :half]], -1) * sin


@each_way
def test_a_gate_from_a_merged_weight(way, hopper):
    def program(x, w, bias):
        both = ops.linear(x, w, bias)
        return ops.relu(both[..., :168]) * both[..., 168:], both

    x, w, bias = (dense(*shape, device=hopper) for shape in [(2, 45, 392), (336, 392), (336,)])
    gated, both = run_as_one_segment(program, way, x, w, bias)
    expected = product_of(x, w.T, bias)
    assert_exact(both, expected)
    assert_exact(gated, expected[..., :168].relu() * expected[..., 168:])


@pytest.mark.parametrize("way", ["wide", "pingpong", "mma"])
def test_a_gate_from_a_transposed_weight(way, hopper):
    x, w = matrix(70, 72, device=hopper), matrix(72, 400, device=hopper)
    gated = run_as_one_segment(lambda x, w: (c := x @ w)[:, 200:] - c[:, :200], way, x, w)
    assert_exact(gated, product_of(x, w)[:, 200:] - product_of(x, w)[:, :200])


@each_way
def test_rope_and_heads_from_one_projection(way, hopper):
    def program(library, c, cos, sin):
        q, k, v = (
            c[..., a:b].reshape(2, 37, -1, 64) for a, b in [(0, 256), (256, 320), (320, 384)]
        )
        q, k = (rotated(library, each.permute(0, 2, 1, 3), cos, sin) for each in (q, k))
        return q, k, v + 1

    shapes = [(2, 37, 392), (384, 392), (37, 64), (37, 64)]
    x, w, *angles = (dense(*shape, device=hopper) for shape in shapes)
    found = run_as_one_segment(
        lambda x, w, cos, sin: program(ops, ops.linear(x, w), cos, sin), way, x, w, *angles
    )
    expected = program(torch, product_of(x, w.T), *(each.double() for each in angles))
    for pair in zip(found, expected, strict=True):
        assert_exact(*pair)


@some_ways
@pytest.mark.parametrize("spelling", ["cat", "pads"])
def test_the_gradient_of_a_gate(spelling, way, hopper):
    def program(library, grad, saved):
        gate, up = grad * saved[:, 104:], grad * saved[:, :104]
        if spelling == "cat":
            return library.cat([gate, up], 1)
        pad = ops.pad if library is ops else torch.nn.functional.pad
        return pad(gate, [0, 104]) + pad(up, [104, 0])

    a, b, saved = (dense(*shape, device=hopper) for shape in [(75, 264), (264, 104), (75, 208)])
    found = run_as_one_segment(lambda a, b, saved: program(ops, a @ b, saved), way, a, b, saved)
    assert_exact(found, program(torch, product_of(a, b), saved.double()))


@some_ways
def test_interleaved_heads_and_repeated_keys(way, hopper):
    def program(c, expand):
        heads = c.reshape(50, 4, 3, 16)
        keys = expand(heads[:, :, 1].permute(1, 0, 2)[:, None], (4, 3, 50, 16)).reshape(12, 50, 16)
        return heads[:, :, 0] * 2, keys, -heads[:, :, 2]

    x, w = matrix(50, 264, device=hopper), matrix(192, 264, device=hopper)
    found = run_as_one_segment(lambda x, w: program(x @ w.T, ops.expand), way, x, w)
    for pair in zip(found, program(product_of(x, w.T), torch.Tensor.expand), strict=True):
        assert_exact(*pair)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda c: c[:, :32] * c[:, 16:48] * c[:, 64:], "not in pairs"),
        (lambda c: c[:, 3:35] + 1, "not at a multiple of 8"),
        (lambda c: c[:, ::2] * c[:, 1::2], "has a step"),
        (lambda c: c[:20] * c[20:], "along the matmul's rows"),
        (lambda c: c.reshape(40, 48, 2)[..., 0] * c.reshape(40, 48, 2)[..., 1], "not in pairs"),
    ],
)
@pytest.mark.parametrize("device", ["cpu"])
def test_other_slices_run_in_a_later_kernel(program, reason, hopper):
    x, w = matrix(40, 64), matrix(96, 64)
    fused = fuse(lambda x, w: program(x @ w.T))
    assert reason in fused.explain(x, w).segments[1].fallback
    assert_exact(fused(x, w), program(product_of(x, w.T)))


@pytest.mark.parametrize("way", ["small", "swapped", "split", "library", "mma"])
@pytest.mark.parametrize("places", [[5], [7, 2, 7, 30, 11]], ids=["one", "with_a_repeat"])
def test_keys_and_values_go_straight_into_a_cache(places, way, hopper):
    count, index = len(places), torch.tensor(places, device=hopper)
    shapes = [(count, 392), (128, 392), (40, 64), (40, 64)]
    x, w, *caches = (dense(*shape, device=hopper) for shape in shapes)
    with FusionDefinition() as fd:
        own_x, own_w, own_index, *own = map(fd.from_pytorch, (x, w, index, *caches))
        c = fd.ops.linear(own_x, own_w)
        keys, values = (fd.ops.slice(c, [0, n], [count, n + 64]) for n in (0, 64))
        for old, new in zip(own, (fd.ops.relu(keys), values), strict=True):
            fd.add_output(fd.ops.index_copy(old, 0, own_index, new), old)
    expected = [each.double() for each in caches]
    for place, row in zip(places, product_of(x, w.T), strict=True):
        expected[0][place], expected[1][place] = row[:64].relu(), row[64:]

    *_, last = segments = fd.explain([x, w, index, *caches]).segments
    assert (last.scheduler, last.ops.count("write_at")) == ("matmul", 2)
    fd.execute([x, w, index, *caches], params={len(segments) - 1: WAYS[way]})
    for pair in zip(caches, expected, strict=True):
        assert_exact(*pair)
