"""Which kernel attention is traced to. On the CPU, stand-ins play a GPU that prefers cuDNN."""

import re

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch._decomp import meta_table
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from compiler.frontend.torch_backend import attention, summary
from tests.torch_backend import attention_stand_ins
from tests.torch_backend.comparing import assert_gradients_like_eager, assert_like_eager, strict

ROUGHLY = {"atol": 0.03, "rtol": 0.03}
HAS_FAKE_ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default in meta_table
LENGTHS = (19, 24, 37)


@pytest.fixture
def gpu(device, monkeypatch):
    if device == "cuda":
        yield device
        return
    monkeypatch.setattr(attention, "_pytorchs_choice", lambda _: SDPBackend.CUDNN_ATTENTION)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda p: p.attn_mask is None)
    monkeypatch.setattr(cuda, "can_use_efficient_attention", lambda p: not p.enable_gqa)
    with torch.library._scoped_library("aten", "IMPL") as library:
        attention_stand_ins.register(library)
        yield device


def kernels():
    """The attention kernels of all graphs, such as "flash" and "flash_backward"."""
    names = (name for graph in summary().graphs for name, _ in graph.left)
    found = (
        re.fullmatch(r"aten._scaled_dot_product_(\w+?)_attention(\w*)", each) for each in names
    )
    return {each[1] + each[2] for each in found if each}


def heads(length, device, groups=4, dtype=torch.half):
    return [torch.randn(2, n, length, 16, device=device, dtype=dtype) for n in (4, groups, groups)]


def varying(tensors, axis=2):
    for each in tensors:
        torch._dynamo.maybe_mark_dynamic(each, axis)
    return tensors


def compiled_for_any_length(function, axis=2):
    compiled = strict(function, fullgraph=True)
    return lambda *tensors: compiled(*varying(tensors, axis))


def window(query):
    places = torch.arange(query.shape[2], device=query.device)
    return (places[:, None] - places).abs() < 5


attend = F.scaled_dot_product_attention
CALLS = {
    "plain": ("flash", 4, lambda q, k, v: attend(q, k, v, scale=0.3)),
    "causal": ("flash", 4, lambda q, k, v: attend(q, k, v, is_causal=True)),
    "grouped": ("flash", 2, lambda q, k, v: attend(q, k, v, enable_gqa=True)),
    "masked": ("efficient", 4, lambda q, k, v: attend(q, k, v, window(q), scale=0.3)),
    "biased": ("efficient", 4, lambda q, k, v: attend(q, k, v, window(q)[:1].to(q.dtype))),
    "a learned bias": ("efficient", 4, lambda q, k, v: attend(q, k, v, q @ k.mT / 16)),
    "grouped and masked": (
        "efficient",
        2,
        lambda q, k, v: attend(q, k, v, window(q), enable_gqa=True),
    ),
    "checkpointed": ("flash", 4, lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False)),
    "in a region": ("flash", 4, torch.compiler.nested_compile_region(lambda *qkv: attend(*qkv))),
}


@pytest.mark.parametrize("name", CALLS)
def test_symbolic_sizes_take_a_kernel_that_plans_nothing(name, gpu):
    kernel, groups, function = CALLS[name]
    compiled = compiled_for_any_length(lambda q, k, v: function(q, k, v))
    for length in LENGTHS:
        operands = heads(length, gpu, groups)
        assert_gradients_like_eager(function, *operands, compiled=compiled, **ROUGHLY)
    # A checkpointed forward call is listed as the op that saves its random state.
    assert kernels() | {kernel} == {kernel, f"{kernel}_backward"}
    assert [each.role for each in summary().graphs if not each.part] == ["forward", "backward"]


def test_a_branch_takes_such_a_kernel_too(gpu):
    def branch(q, k, v):
        return torch.cond(q.abs().sum() > 0, lambda: attend(q, k, v) * 2, lambda: q * 2)

    compiled = compiled_for_any_length(branch)
    assert_like_eager(lambda *qkv: attend(*qkv) * 2, *heads(19, gpu), compiled=compiled, **ROUGHLY)
    assert kernels() == {"flash"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_result_has_the_strides_that_pytorchs_choice_gives(is_transposed, mode, gpu):
    def masked(q, k, v):
        return attend(q, k, v, window(q))

    operands = heads(19, gpu)
    if is_transposed:
        operands = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in operands]
    with mode():
        assert_like_eager(masked, *operands, compiled=compiled_for_any_length(masked), **ROUGHLY)
    assert kernels() == {"efficient"}


@pytest.mark.parametrize("is_masked", [False, True])
def test_multi_head_attention_takes_such_a_kernel_under_autocast(is_masked, gpu):
    layer = nn.MultiheadAttention(64, 4, batch_first=True).to(gpu)

    def function(x):
        padding = x[..., 0] > 1 if is_masked else None
        with torch.autocast(gpu, torch.half):
            return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    compiled = compiled_for_any_length(function, axis=1)
    for length in LENGTHS:
        x = torch.randn(2, length, 64, device=gpu)
        assert_gradients_like_eager(function, x, compiled=compiled, **ROUGHLY)
    kernel = "efficient" if is_masked else "flash"
    assert kernels() == {kernel, f"{kernel}_backward"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(64, 4, 96, batch_first=True),
        lambda: nn.TransformerEncoderLayer(64, 4, 96, 0, "gelu", batch_first=True, norm_first=True),
        lambda: nn.MultiheadAttention(64, 4, batch_first=True),
    ],
    ids=["an encoder layer", "with its norms first", "multi-head attention"],
)
def test_a_modules_fast_path_for_inference_takes_such_a_kernel(make, gpu):
    layer = make().to(gpu, torch.half).eval()
    if isinstance(layer, nn.TransformerEncoderLayer) and not HAS_FAKE_ENCODER_LAYER:
        pytest.skip("this PyTorch breaks the graph at an encoder layer's fast path")
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 20

    def function(x):
        is_alone = isinstance(layer, nn.MultiheadAttention)
        return (layer(x, x, x, need_weights=False)[0] if is_alone else layer(x)).contiguous()

    compiled = compiled_for_any_length(function, axis=1)
    with torch.no_grad():
        for length in LENGTHS:
            x = torch.randn(length, 2, 64, device=gpu, dtype=torch.half).transpose(0, 1)
            assert_like_eager(function, x, compiled=compiled, **ROUGHLY)
    assert kernels() == {"flash"}


def test_pytorchs_choice_is_the_first_in_its_order_that_can_take_the_call(monkeypatch):
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.EFFICIENT_ATTENTION]
    monkeypatch.setattr(torch._C, "_get_sdp_priority_order", lambda: list(map(int, order)))
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda params: params.enable_gqa)
    monkeypatch.setattr(cuda, "can_use_efficient_attention", lambda _: True)
    with torch._subclasses.FakeTensorMode():
        operands = [torch.empty(2, 4, 8, 16, device="cuda")] * 3
    for is_grouped, expected in [(True, order[0]), (False, order[2])]:
        params = cuda.SDPAParams(*operands, None, 0.0, False, is_grouped)
        assert attention._pytorchs_choice(params) is expected


def pytorchs_own(device, *operands):
    if device == "cpu":
        return "flash_for_cpu"
    return SDPBackend(torch._fused_sdp_choice(*operands)).name.partition("_")[0].lower()


def test_fixed_sizes_keep_pytorchs_choice(gpu):
    operands = heads(24, gpu)
    assert_like_eager(lambda *qkv: attend(*qkv), *operands, **ROUGHLY)
    assert kernels() == {pytorchs_own(gpu, *operands)}


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_users_choice_is_respected(is_inside, gpu):
    choice = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]

    def inside(*qkv):
        with sdpa_kernel(choice):
            return attend(*qkv)

    operands = heads(24, gpu)
    if is_inside:
        compiled_for_any_length(inside)(*operands)
    with sdpa_kernel(choice):
        if not is_inside:
            compiled_for_any_length(lambda *qkv: attend(*qkv))(*operands)
        assert kernels() == {pytorchs_own(gpu, *operands)}


def test_tracing_leaves_pytorch_as_it_was_even_after_an_error():
    op = torch.ops.aten.scaled_dot_product_attention.default
    before = dict(op.py_kernels), torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    with pytest.raises(ZeroDivisionError), attention.without_planning():
        raise ZeroDivisionError
    compiled_for_any_length(lambda *qkv: attend(*qkv))(*heads(19, "cpu", dtype=torch.float))
    assert kernels() == {"flash_for_cpu"}
    assert before == (op.py_kernels, torch.nn.attention._cur_sdpa_kernel_backends(True))


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_dropout_drops_the_same_weights_in_both_passes(is_masked):
    def dropped(q, k, v):
        return attend(q, k, v, window(q) if is_masked else None, dropout_p=0.5)

    q, k, v = heads(37, "cuda")
    result = compiled_for_any_length(dropped)(q, k, v.requires_grad_())
    result.float().sum().backward()
    # The result is linear in the values.
    torch.testing.assert_close(
        (v.grad.float() * v).sum(), result.float().sum(), atol=0.3, rtol=0.01
    )
    assert not any("cudnn" in each for each in kernels())


@pytest.mark.gpu
def test_grouped_heads_in_float32_do_not_store_the_scores():
    def grouped(q, k, v):
        return attend(q, k, v, window(q), enable_gqa=True)

    operands, compiled = heads(37, "cuda", 2, torch.float), compiled_for_any_length(grouped)
    assert_like_eager(grouped, *operands, compiled=compiled, atol=1e-3, rtol=1e-3)
    assert kernels() == {"efficient"}
