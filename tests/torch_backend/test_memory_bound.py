"""Windows, movement and complex arithmetic: generated, with gradients, at varying sizes."""

import pytest
import torch
from torch.nn import functional

from compiler import fuse, ops
from compiler.frontend.torch_backend import summary
from tests.tensors import randn
from tests.torch_backend.comparing import assert_gradients_like_eager, left_to_pytorch, strict


def depthwise(x, filters=1, taps=3, **settings):
    weight = x[0, :, :taps, :taps, None].expand(-1, -1, -1, filters).permute(0, 3, 1, 2)
    weight = weight.reshape(-1, 1, taps, taps)
    return functional.conv2d(x, weight, weight[:, 0, 0, 0], groups=8, **settings)


def written(x):
    y = x * 1
    y[:, 1:4] = x[:, 4:7].sin()
    y[..., ::2] += 1
    return y


def rotated(x):
    turns = torch.polar(x.new_ones(4), torch.arange(4.0, device=x.device))
    pairs = torch.view_as_complex(x.permute(0, 2, 3, 1).contiguous().unflatten(-1, (4, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2)


def pooled_planes(x):
    """Windows over flattened planes: one stops at each row's end, and one goes on into the next."""
    planes = x.flatten(2)
    centred = (planes - planes.mean(2, keepdim=True)).view(x.shape)
    onward = functional.avg_pool1d(centred.flatten(2), 3, 1, 1).view(x.shape)
    return functional.avg_pool2d(centred, 3, 1, 1) + onward


PROGRAMS = {
    "pools of a reshape": pooled_planes,
    "max pool": lambda x: functional.max_pool2d(x.sin(), 3, 2, 1),
    "average pool": lambda x: functional.avg_pool2d(x.relu(), 3, 2, 1, True, False),
    "adaptive pools": lambda x: (
        functional.adaptive_avg_pool2d(x, (5, 7)),
        functional.adaptive_max_pool2d(x, (4, 3)),
    ),
    "global pool": lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1),
    "nearest": lambda x: functional.interpolate(x, scale_factor=2),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "uneven bilinear": lambda x: functional.interpolate(
        x, (7, 37), mode="bilinear", align_corners=True
    ),
    "depthwise": lambda x: depthwise(x, padding=1),
    "strided depthwise": lambda x: depthwise(x, 2, 4, stride=2, padding=2, dilation=2),
    "borders": lambda x: functional.pad(
        functional.pad(x, (2, 3, 1, 1), "reflect"), (0, 2, 1, 0), "replicate"
    ),
    "roll and shuffle": lambda x: (
        functional.pixel_shuffle(x.roll((3, -2), (2, 3)), 2)[..., 1::3] * 2
    ),
    "writes into slices": written,
    "norm": lambda x: x.norm(dim=1),
    "complex": rotated,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_program_and_its_gradient_are_generated(name, layout, device):
    has_padded_average = name in ("average pool", "pools of a reshape")
    if has_padded_average and (layout, device) == (torch.channels_last, "cuda"):
        pytest.skip("PyTorch 2.11's own gradient differs from its CPU's")
    compiled = strict(PROGRAMS[name], fullgraph=True)
    sizes = [(16, 16), (13, 19), (22, 9)] if layout is torch.channels_last else [(16, 24)]
    for height, width in sizes:
        x = randn(1 + (height < 20), 8, height, width, device=device).contiguous(
            memory_format=layout
        )
        assert_gradients_like_eager(PROGRAMS[name], x, compiled=compiled, rtol=1e-3, atol=1e-3)
        assert left_to_pytorch(2) <= {"aten._conj"}  # which is a view


def test_a_maximum_beside_its_tap_takes_each_lane_of_a_wide_patch(device):
    def pooled(x, y, before, after):
        return functional.max_pool2d(torch.cat([x, y + before], 3), 2) + after

    sizes = [(128 if device == "cuda" else 2, 5, 128, 128)] * 2 + [(128,)] * 2
    given = [randn(*each, device=device).mul(8).round().bfloat16() for each in sizes]
    result = strict(pooled, fullgraph=True)(*(each.requires_grad_() for each in given))
    assert torch.equal(result, pooled(*given))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize("wanted", [{"scale_factor": 2}, {"size": 9}, {"scale_factor": 0.5}])
def test_interpolate_and_its_gradient_are_windows(mode, rank, wanted, device):
    mode = ["linear", "bilinear", "trilinear"][rank - 1] if mode == "linear" else mode
    x = randn(2, 3, *[6, 4, 8][:rank], device=device)
    assert_gradients_like_eager(lambda x: functional.interpolate(x, mode=mode, **wanted), x)
    assert [len(graph.fused) for graph in summary().graphs] == [1, 1]
    assert all("upsample" in name for graph in summary().graphs for name in graph.fused)


@pytest.mark.parametrize("aligns", [False, True])
def test_bicubic_samples_are_windows_too(aligns, device):
    def resized(x):
        return functional.interpolate(x, (13, 6), mode="bicubic", align_corners=aligns)

    x = randn(2, 3, 5, 9, device=device)
    assert_gradients_like_eager(resized, x, rtol=1e-4, atol=1e-4)
    assert [len(graph.fused) for graph in summary().graphs] == [1, 1]
    fused = fuse(lambda x: ops.interpolate(x, (13, 6), None, "bicubic", aligns))
    torch.testing.assert_close(fused(x.detach()), resized(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("rank", "options"),
    [(1, {}), (2, {"mode": "bilinear"}), (2, {"mode": "bicubic", "antialias": True})],
)
def test_interpolate_trains_on_batches_of_any_size(rank, options, device):
    def resized(x):
        return functional.interpolate(x, scale_factor=2, **options)

    compiled = strict(resized)
    for batch in (2, 3, 5):
        x = randn(batch, 3, *[4] * rank, device=device)
        assert_gradients_like_eager(resized, x, compiled=compiled, rtol=1e-4, atol=1e-4)


def with_indices(x):
    peaks, indices = functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    return peaks * indices


MAX_POOLS = {
    "disjoint": lambda x: functional.max_pool2d(x, 2),
    "overlapping": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "twice covered": lambda x: functional.max_pool2d(x, (4, 6), (2, 3), (1, 3), ceil_mode=True),
    "with gaps": lambda x: functional.max_pool2d(x, (2, 1), 3),
    "dilated": lambda x: functional.max_pool2d(x, (3, 4), (1, 2), (1, 2), (2, 3)),
    "of many taps": lambda x: functional.max_pool2d(x, (12, 11), 3, 5),
    "1-d": lambda x: functional.max_pool1d(x.flatten(2), 5, 3, 2),
    "3-d": lambda x: functional.max_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0)),
    "with indices": with_indices,
}


@pytest.mark.parametrize("name", MAX_POOLS)
def test_a_max_pools_gradient_goes_to_the_first_of_equal_taps_and_never_to_the_padding(
    name, device
):
    x = randn(2, 3, 13, 17, device=device).round()
    x[0, 1] = -1e9 if name == "with indices" else -torch.inf
    pool, leaves = MAX_POOLS[name], [x.clone().requires_grad_(), x.cpu().requires_grad_()]
    result, expected = strict(pool)(leaves[0]), pool(leaves[1])
    gradient = randn(*expected.shape)
    result.backward(gradient.to(device))
    expected.backward(gradient)
    torch.testing.assert_close(result.cpu(), expected)
    torch.testing.assert_close(leaves[0].grad.cpu(), leaves[1].grad)
    assert ("gradient_by_taps" in str(summary().graphs[1].fused)) == (name != "with indices")


def test_the_ops_on_taps_give_pytorchs_gradient_where_it_runs_them():
    x, settings = randn(2, 3, 13, 17).requires_grad_(), ([3, 4], [1, 2], [1, 2], [2, 3], True)
    expected = functional.max_pool2d(x, *settings)
    expected.backward(gradient := torch.randn_like(expected))
    with torch.no_grad():
        _, taps = torch.ops.fusetune.winning_taps(x, *settings)
        result = torch.ops.fusetune.gradient_by_taps(gradient, x, taps, *settings)
    torch.testing.assert_close(result, x.grad)
