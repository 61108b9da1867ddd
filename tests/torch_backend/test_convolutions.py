"""Convolutions through the backend: what is generated, in which layouts, and with what values."""

import pytest
import torch
from torch.nn import functional

from compiler.frontend.torch_backend import summaries, summary
from compiler.passes.min_cut import Labelling
from tests.tensors import randn
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    left_to_pytorch,
    strict,
)

CASES = {
    "plain": (6, (8, 6), 3, {"padding": 1}),
    "odd channels": (5, (7, 5), 3, {"padding": 2, "dilation": 2}),
    "strided": (8, (8, 8), 3, {"stride": 2}),
    "strided, odd channels": (11, (9, 11), 3, {"stride": 2}),
    "one tap": (8, (16, 8), 1, {}),
    "one tap, padded": (3, (4, 3), 1, {"padding": 1}),
    "grouped": (8, (8, 4), 3, {"groups": 2, "padding": 1}),
    "depthwise": (4, (8, 1), 3, {"groups": 4}),
    "transposed": (6, (6, 5), 3, {"padding": 1}),
    "transposed, strided": (8, (8, 3), 3, {"stride": 2, "output_padding": 1}),
    "transposed, grouped": (4, (4, 3), 2, {"groups": 2, "stride": 2}),
}


def last(image):
    return image.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("rank", "is_last", "dtype"),
    [
        (1, False, torch.bfloat16),
        (2, True, torch.bfloat16),
        (3, True, torch.bfloat16),
        (2, False, torch.float32),
    ],
)
def test_each_kind_and_its_gradients(name, rank, is_last, dtype, device):
    channels, sides, taps, options = CASES[name]
    is_transposed = name.startswith("transposed")
    convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")
    count = sides[1] * options.get("groups", 1) if is_transposed else sides[0]
    # Halves and small whole numbers keep the forward pass exact, so no ReLU's sign is in doubt.
    x, w, bias = (
        randn(*shape, device=device).mul(0.7).round().to(dtype)
        for shape in ((2, channels, *[6, 5, 4][:rank]), (*sides, *[taps] * rank), (count,))
    )
    x, w = (last(x), last(w)) if is_last else (x, w)

    def layer(x, w, bias):
        return convolve(x, w, bias + 0.5, **options).relu()

    if device == "cuda" or rank < 3:  # in three dimensions, the CPU's own strides are not traced
        assert_like_eager(layer, x, w, bias, rtol=0, atol=0)
    assert_gradients_like_eager(layer, x, w, bias, rtol=2e-2, atol=0.3)


def test_only_the_weights_gradient_is_left_to_pytorch(device):
    x, w = randn(2, 8, 6, 6, device=device), randn(8, 8, 3, 3, device=device)
    given = [each.bfloat16().requires_grad_() for each in (x, w, w[:, 0, 0, 0])]
    strict(lambda *given: functional.conv2d(*given).tanh())(*given).sum().backward()
    forward, backward = summary().graphs
    assert not forward.left
    assert backward.left == {("aten.convolution_backward", "it is a weight's gradient"): 1}


@pytest.mark.parametrize(
    ("sizes", "taps", "is_last", "dynamic"),
    [
        ((8, 12), (4, 4), False, False),
        ((31, 15), (14, 3), True, False),
        ((9, 14), (4, 4), False, True),
        ((50,), (16,), False, False),
        ((4, 7, 4), (2, 3, 2), False, False),
    ],
)
def test_a_patch_embedding_and_its_gradients_are_matmuls(sizes, taps, is_last, dynamic, device):
    def embed(x, w, bias):
        return getattr(functional, f"conv{len(taps)}d")(x, w, bias, stride=taps)

    shapes = (2, 3, *sizes), (5, 3, *taps), (5,)
    x, w, bias = (randn(*shape, device=device).mul(0.7).round().bfloat16() for shape in shapes)
    x = last(x) if is_last else x
    for axis in range(2, x.ndim) if dynamic else ():
        torch._dynamo.mark_dynamic(x, axis)
    compiled, outcomes = strict(embed, fullgraph=True), []
    for function in (compiled, embed):
        given = [each.requires_grad_() for each in (x, w, bias)]
        result = function(*given)
        outcomes.append([result, *torch.autograd.grad(result, given, result.detach().sign())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert outcomes[0][0].stride() == outcomes[1][0].stride()
    assert not left_to_pytorch(graphs=2)


def layouts(name):
    """Whether each operand of the graph's calls of this op has its channels last."""
    (program,) = summaries.programs()
    calls = (step for step in program.externs if name in getattr(step.callee, "name", ""))
    return [step.args[0].spec.strides[1] == 1 for step in calls]


def test_channels_stay_last_through_depthwise_layers_and_norms():
    def network(x, dense, depthwise):
        for _ in range(2):
            x = functional.conv2d(x, dense, padding=1)
            x = functional.conv2d(functional.group_norm(x, 2), depthwise, padding=1, groups=16)
        return functional.conv2d(functional.silu(x), dense).mean((2, 3))

    shapes = (2, 16, 12, 12), (16, 16, 3, 3), (16, 1, 3, 3)
    given = [randn(*shape, dtype=torch.bfloat16) / 4 for shape in shapes]
    assert_like_eager(network, *given, rtol=0.05, atol=0.05)
    (program,) = summaries.programs()
    stored = (t for kernel in program.kernels for t in kernel.fusion.outputs if t.rank == 4)
    assert {each.strides[1] for each in stored if each.shape[2] > 3} == {1}
    assert not left_to_pytorch()


def test_thin_groups_get_their_channels_first_whatever_they_came_with():
    x, w = last(randn(4, 12, 20, 20, dtype=torch.bfloat16)), randn(6, 4, 3, 3, dtype=torch.bfloat16)
    assert_like_eager(
        lambda x, w: functional.conv2d(x.relu(), w, groups=3), x, w, rtol=0.02, atol=0.1
    )
    assert layouts("convolution") == [False]


def test_a_transposed_convolution_in_one_dimension_can_have_its_channels_last():
    x, w = randn(4, 16, 50, dtype=torch.bfloat16), randn(16, 16, 4, dtype=torch.bfloat16)

    def upsampled(x, w):
        return functional.conv_transpose1d(x.relu(), w, stride=2).amax(2)

    assert_like_eager(upsampled, x, w, rtol=0.02, atol=0.1)
    assert layouts("convolution") == [True]


def test_cudnn_gets_aligned_channels_in_the_copy_that_our_own_gradient_reads():
    x, w = (last(randn(*s, dtype=torch.bfloat16)) for s in ((2, 19, 9, 9), (43, 19, 3, 3)))
    assert_gradients_like_eager(functional.conv2d, x, w, rtol=2e-2, atol=0.3)
    _, backward = summaries.programs()
    (call,) = (step for step in backward.externs if "backward" in getattr(step.callee, "name", ""))
    assert [each.spec.shape[:2] for each in call.args[:3]] == [(2, 64), (2, 24), (64, 24)]
    stored = [t.shape[:2] for kernel in backward.kernels for t in kernel.fusion.outputs]
    assert (stored.count((2, 64)), stored.count((2, 48))) == (1, 0)


def test_a_chain_changes_its_label_at_its_cheapest_link():
    labels = Labelling()
    labels.prefer("a", True, 10)
    labels.prefer("d", False, 10)
    for first, second, cost in [("a", "b", 5), ("b", "c", 2), ("c", "d", 4), ("e", "f", 1)]:
        labels.tie(first, second, cost)
    found = labels.solve()
    assert [found.get(node) for node in "abcde"] == [True, True, False, False, None]


def test_a_patch_embedding_of_a_view_of_a_tensor_just_written(device):
    def program(images, weight):
        first = images[:2]
        images.add_(1)
        return torch.nn.functional.conv2d(first, weight, stride=4)

    shapes = (3, 3, 16, 16), (8, 3, 4, 4)
    arguments = (torch.randn(each, device=device).bfloat16() for each in shapes)
    assert_like_eager(program, *arguments, atol=0.1, rtol=0.02)
