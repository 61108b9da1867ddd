"""Dense convolutions, as implicit GEMMs and by the library, are PyTorch's in values and strides."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import compiler.frontend.torch_backend  # noqa: F401
from compiler import FusionDefinition, counters, fuse, ops
from compiler.errors import ShapeError
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import H100
from compiler.heuristics.schedulers.convolution import costs
from compiler.ir.dtypes import DataType
from compiler.ir.tf32 import Tf32
from compiler.passes.packing import Packing, packing_of
from compiler.pipeline import plan
from compiler.runtime.arguments import describe_call
from tests.matmul_cutlass.running import assert_exact
from tests.tensors import laid_out, randn


def tile(m, n, k, cluster, schedule, splits=1):
    sizes = {"tile_m": m, "tile_n": n, "tile_k": k, "cluster_m": cluster}
    return {"kernel": "cutlass", **sizes, "schedule": schedule, "split_k": splits}


THIN, SMALL = tile(256, 16, 16, 1, "pingpong"), tile(64, 64, 64, 1, "pingpong")
TILES = [THIN, SMALL, tile(256, 32, 32, 1, "pingpong"), tile(128, 256, 64, 2, "cooperative")]


def image(*shape, is_last=True, dtype=torch.bfloat16, **options):
    order = [0, *range(2, len(shape)), 1] if is_last else range(len(shape))
    return laid_out(shape, order, dtype=dtype, **options)


def by_pytorch(x, w, *amounts):
    """Products of small whole numbers are exact, so only the last rounding is left."""
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(x.double().cpu(), w.double().cpu(), None, *amounts).to(x.device, x.dtype)


def planned(function, *arguments, allows_tf32=Tf32.NOWHERE, is_built=True):
    specs = describe_call(arguments).arguments
    made = plan(trace(function, specs).fusion, specs, H100, {}, lambda _: is_built, allows_tf32)
    return [(each.scheduler, each.params.get("kernel")) for each in made.choices]


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(least, most):
        return draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    taps, stride, padding, dilation = (each_axis(*r) for r in ((1, 3), (1, 3), (0, 2), (1, 2)))
    spans = zip(taps, dilation, padding, each_axis(0, 16 // rank), strict=True)
    sizes = [max((n - 1) * d + 1 - 2 * p, 1) + more for n, d, p, more in spans]
    choices = [1, 3], [1, 3, 8, 21, 72, 133], [1, 5, 24]
    batch, channels, count = (draw(st.sampled_from(each)) for each in choices)

    def operand(outer, inner):
        spare = draw(st.sampled_from([0, 0, 3, 8]))
        return image(outer, channels + spare, *inner, is_last=draw(st.booleans()))

    return operand(batch, sizes), operand(count, taps), channels, stride, padding, dilation


@settings(max_examples=settings().max_examples // 2)
@given(case=convolutions(), params=st.sampled_from([*TILES, {"kernel": "library"}]))
def test_any_strides_paddings_dilations_and_channels(case, params, hopper):
    x, w, channels, *amounts = case
    x, w = (each.to(hopper)[:, :channels] for each in (x, w))
    convolve = getattr(ops, f"conv{x.ndim - 2}d")
    fused = fuse(lambda x, w: ops.relu(convolve(x, w, None, *amounts)))
    if fused.explain(x, w).segments[0].scheduler == "convolution":
        fused = fused.with_params({0: params})
    assert_exact(fused(x, w), by_pytorch(x, w, *amounts).relu())


@pytest.mark.parametrize("params", [SMALL, SMALL | {"split_k": 4}])
@pytest.mark.parametrize("side", [8, 7])
@pytest.mark.parametrize("is_last", [True, False])
def test_an_epilogue_scales_adds_and_changes_the_layout(params, side, is_last, hopper):
    def block(x, w, scale, skip):
        y = ops.relu(skip + ops.conv2d(x, w, padding=1) * scale[:, None, None])
        return ops.stride_order(y, [3, 0, 2, 1] if is_last else [3, 2, 1, 0])

    x, w = image(3, 16, side, side, device=hopper), image(40, 16, 3, 3, device=hopper)
    scale = image(40, 1, device=hopper)[:, 0]
    skip, before = image(3, 40, side, side, device=hopper), counters().launches
    fused = fuse(block).with_params({0: params})
    result = fused(x, w, scale, skip)
    assert "convolution" in str(fused.explain(x, w, scale, skip))
    assert counters().launches == before + 1 + (params["split_k"] > 1)
    assert result.stride(1) == (1 if is_last else side * side)
    assert_exact(result, (skip + by_pytorch(x, w, 1, 1).double() * scale[:, None, None]).relu())


@pytest.mark.parametrize(
    ("channels", "taps", "amounts", "packing"),
    [
        (3, (7, 7), (2, 3, 1), Packing(1, 32)),
        (3, (3, 3), (2, 1, 1), Packing(2, 32)),
        (1, (2, 3, 2), (1, 1, 2), Packing(3, 16)),
        (21, (3,), (1, 1, 1), Packing(0, 32)),
        (64, (3, 3), (1, 1, 1), Packing(0, 64)),
    ],
)
def test_few_channels_are_packed_with_their_taps(channels, taps, amounts, packing, hopper):
    convolve, w = getattr(ops, f"conv{len(taps)}d"), image(5, channels, *taps, device=hopper)

    def layer(x, w):
        return ops.relu(convolve(x, w, None, *amounts))

    fused = fuse(layer).with_params({0: THIN})
    for batch, side in [(2, 9), (3, 8), (4, 11)]:
        x = image(batch, channels, *[side] * len(taps), is_last=False, device=hopper)
        assert_exact(fused(x, w), by_pytorch(x, w, *amounts).relu())
    operations = trace(layer, describe_call([x, w]).arguments).fusion.operations()
    assert [packing_of(op) for op in operations if op.name == "convolution"] == [packing]


def test_a_slice_is_read_in_place_and_its_neighbours_stay_out(hopper):
    whole = torch.full((2, 9, 9, 32), torch.inf, dtype=torch.bfloat16, device=hopper)
    x, w = whole.permute(0, 3, 1, 2)[:, 8:24, 1:8, 2:7], image(8, 16, 3, 3, device=hopper)
    x.copy_(image(*x.shape))
    before = counters().launches
    result = fuse(lambda x, w: ops.conv2d(x, w, padding=1)).with_params({0: SMALL})(x, w)
    assert counters().launches == before + 1
    assert_exact(result, by_pytorch(x, w, 1, 1))


@pytest.mark.parametrize("taps", [(3, 1), (1, 3), (2, 1, 1), (1, 2, 1)])
@pytest.mark.parametrize("channels", [24, 260])
def test_an_axis_of_one_tap_hides_no_gap_between_the_others(taps, channels, hopper):
    x = image(2, channels, *[4] * len(taps), is_last=False, device=hopper)
    w = image(8, channels + 8, *taps, device=hopper)[:, :channels]
    fused = fuse(lambda x, w: getattr(ops, f"conv{len(taps)}d")(x, w)).with_params({0: SMALL})
    assert_exact(fused(x, w), by_pytorch(x, w))


def test_one_plan_serves_other_batches_and_sizes(hopper):
    fused = fuse(lambda x, w: ops.relu(ops.conv2d(x, w, None, 2, 1))).with_params({0: SMALL})
    w = image(16, 8, 3, 3, device=hopper)
    for batch, height, width in [(2, 9, 8), (3, 11, 6), (5, 20, 13), (4, 7, 30), (6, 12, 12)]:
        x = image(batch, 8, height, width, device=hopper)
        assert_exact(fused(x, w), by_pytorch(x, w, 2, 1).relu())


@pytest.mark.parametrize("is_last", [True, False])
def test_a_convolution_of_one_tap_is_a_matmul(is_last, hopper):
    x, w = image(3, 24, 4, 6, is_last=is_last, device=hopper), image(40, 24, 1, 1, device=hopper)
    fused = fuse(lambda x, w: ops.relu(ops.conv2d(x, w)))
    assert [each.scheduler for each in fused.explain(x, w).segments] == ["matmul"]
    assert_exact(fused(x, w), by_pytorch(x, w).relu())
    assert fused(x, w).stride(1) == (1 if is_last else 24)


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("allowed", [Tf32.NOWHERE, Tf32.MATMULS, Tf32.CONVOLUTIONS])
def test_float32_follows_the_convolutions_setting_for_tf32(taps, allowed):
    x, w = image(8, 32, 16, 16, dtype=torch.float32), image(32, 32, taps, taps, dtype=torch.float32)
    found = planned(lambda x, w: ops.relu(ops.conv2d(x, w)), x, w, allows_tf32=allowed)
    exact = [("expr_eval", None), ("pointwise", None)]
    assert found == ([("convolution", "cutlass")] if allowed is Tf32.CONVOLUTIONS else exact)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("by_backend", [False, True])
def test_tf32_is_used_only_while_cudnn_allows_it(by_backend, hopper, monkeypatch):
    x, w = randn(4, 64, 20, 20, device=hopper), randn(64, 64, 3, 3, device=hopper)
    expected = functional.conv2d(x.double(), w.double()).relu()
    compiled = fuse(lambda x, w: ops.relu(ops.conv2d(x, w)))
    if by_backend:
        compiled = torch.compile(lambda x, w: functional.conv2d(x, w).relu(), backend="fusetune")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for is_allowed in (True, True, True, False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        error = (compiled(x, w) - expected).abs().max().item()
        assert 1e-3 < error < 0.1 if is_allowed else error < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", costs.TILES, ids=str)
def test_every_tile_that_the_rule_may_choose(sizes, dtype, hopper):
    params = tile(sizes.tile_m, sizes.tile_n, sizes.tile_k, sizes.cluster_m, sizes.schedule)
    x, w = (image(n, 64, s, s, dtype=dtype, device=hopper) for n, s in ((3, 11), (40, 3)))
    result = fuse(lambda x, w: ops.relu(ops.conv2d(x, w, padding=1))).with_params({0: params})(x, w)
    assert_exact(result, by_pytorch(x, w, 1, 1).relu())


def test_the_library_stands_in_until_the_mainloop_is_built():
    x, w = image(8, 32, 16, 16), image(32, 32, 3, 3)
    assert planned(lambda x, w: ops.conv2d(x, w), x, w, is_built=False) == [("expr_eval", None)]
    found = planned(lambda x, w: ops.relu(ops.conv2d(x, w)), x, w, is_built=False)
    assert found == [("convolution", "library")]


@pytest.mark.parametrize("amounts", [(9, 0, 1), (1, 128, 1), (1, 0, 64)])
def test_what_tma_cannot_gather_goes_to_the_library(amounts, hopper):
    x, w = image(2, 8, 200, device=hopper), image(8, 8, 3, device=hopper)
    fused = fuse(lambda x, w: ops.conv1d(x, w, None, *amounts))
    assert [each.scheduler for each in fused.explain(x, w).segments] == ["expr_eval"]
    assert_exact(fused(x, w), by_pytorch(x, w, *amounts))


@pytest.mark.parametrize("is_last", [True, False])
def test_numpy_convolves_too(is_last):
    x, w = image(2, 3, 9, 8, is_last=is_last, dtype=torch.double), image(5, 3, 3, 2).double()
    result = fuse(lambda x, w: ops.conv2d(x, w, None, (2, 1), 1, (1, 2)))(x.numpy(), w.numpy())
    np.testing.assert_array_equal(result, by_pytorch(x, w, (2, 1), 1, (1, 2)))
    assert (result.strides[1] == 8) is is_last


def test_a_definition_checks_its_sizes_when_it_is_called():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1] * 4), fd.define_tensor([-1, -1, 3, 3], dtype=DataType.Float)
        fd.add_output(fd.ops.conv2d(x, w))
    x, w = image(2, 4, 5, 6, dtype=torch.float32), image(3, 4, 3, 3, dtype=torch.float32)
    assert_exact(fd.execute([x, w])[0], by_pytorch(x, w))
    with pytest.raises(ShapeError, match="differ in channels"):
        fd.execute([x[:, :3], w])
    with pytest.raises(ShapeError, match="filters are larger"):
        fd.execute([x[:, :, :2], w])
