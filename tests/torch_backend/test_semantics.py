import copy
import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint

from compiler import FusionError, counters, pipeline
from compiler.frontend.torch_backend import importer, summary
from compiler.runtime.arrays import PyTorch
from tests.torch_backend.comparing import assert_like_eager, left_to_pytorch, strict


def test_a_number_may_come_from_a_tensor_on_the_cpu(device):
    def scale(x, rate):
        return x * (rate * 2) + rate

    compiled, x = strict(scale), torch.randn(33, device=device)
    for rate in (0.5, -3.0):
        assert_like_eager(scale, x, torch.tensor(rate), compiled=compiled)


def test_integers_divide_into_the_default_dtype(device):
    torch.set_default_dtype(torch.float64)
    try:
        x = torch.arange(1, 9, device=device) * (2**40 + 1)
        assert_like_eager(lambda x: (x / 3, x.sqrt(), x * 0.1), x, rtol=1e-14, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def gradients(module, called, *inputs):
    module.zero_grad()
    result = called(*inputs)
    result.float().square().sum().backward()
    return [result, *(each.grad for each in module.parameters())]


def block(device):
    layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8), nn.Softmax(-1)
    return nn.Sequential(*layers).to(device)


def test_other_sizes_need_no_new_trace_and_no_new_kernel(device):
    module = block(device)
    compiled = strict(module, dynamic=True)
    gradients(module, compiled, torch.randn(4, 6, 16, device=device))
    for shape in [(3, 7, 16), (4, 6, 16), (9, 2, 16)]:
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile"):
            found = gradients(module, compiled, x)
        torch.testing.assert_close(found, gradients(module, module, x), rtol=1e-4, atol=1e-4)

    def scaled(x):
        return x[1:] / x.shape[0] + torch.arange(x.shape[0] - 1, device=x.device)

    compiled = strict(scaled, dynamic=True)
    assert_like_eager(scaled, torch.randn(41, device=device), compiled=compiled)
    before = counters().compiles
    assert_like_eager(scaled, torch.randn(73, device=device), compiled=compiled)
    assert counters().compiles == before


def test_a_growing_cache_needs_no_plan_for_each_length(device, monkeypatch):
    def step(cache, x):
        cache = torch.cat([cache, (x.sin() + cache.shape[0]).cos()[None]])
        return cache, (cache.cumsum(0)[-1].clone().exp() + x).tanh().softmax(0) * 2 + 1

    plans, read = [], importer.import_graph
    monkeypatch.setattr(importer, "import_graph", lambda *given: plans.append(0) or read(*given))
    compiled, x = strict(step), torch.randn(8, device=device)
    for length in range(9, 19):
        assert_like_eager(step, torch.randn(length, 8, device=device), x, compiled=compiled)
    assert len(plans) == 2  # for the first length, and for any
    assert {"aten.cat", "aten._softmax"} <= summary().graphs[-1].fused.keys()


def test_numbers_that_change_build_nothing_more(device):
    def blend(x, step, rate):
        return x * rate + step

    compiled, x = strict(blend), torch.randn(16, device=device)
    for step in range(2, 7):
        before = counters().compiles
        assert_like_eager(blend, x, step, 0.3 * step, compiled=compiled)
        assert step < 4 or counters().compiles == before


def test_autocast_gives_eagers_dtypes_and_gradients(device):
    module, x = block(device), torch.randn(8, 16, device=device)

    def under_autocast(called):
        return lambda x: torch.autocast(device, torch.bfloat16)(called.__call__)(x)

    found, expected = (gradients(module, under_autocast(m), x) for m in (strict(module), module))
    torch.testing.assert_close(found, expected, rtol=5e-2, atol=2e-2)


def test_dropout_follows_the_seed_and_its_gradient_follows_the_mask(device):
    compiled = strict(
        lambda x: (F.dropout(x, 0.25).cumsum(0) * 0 + F.dropout(x, 0.25), F.dropout(x))
    )
    x = torch.ones(20_000, device=device, requires_grad=True)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(compiled(x))
    (first, other), (again, _), (different, _) = runs
    assert torch.equal(first, again)
    assert not torch.equal(first, different)
    assert not torch.equal(first, compiled(x)[0])
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first > 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert ((first > 0) & (other > 0)).float().mean().item() == pytest.approx(0.375, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_random_tensors_have_their_distributions(device):
    def draw(x):
        shape = {"size": x.shape, "device": x.device}
        return torch.rand(**shape), torch.rand_like(x), torch.randn(**shape), torch.randn_like(x)

    draws = torch.stack(strict(draw)(torch.empty(40_000, device=device)))
    assert not left_to_pytorch()
    assert draws.mean(1).tolist() == pytest.approx([0.5, 0.5, 0, 0], abs=0.03)
    assert draws.var(1).tolist() == pytest.approx([1 / 12, 1 / 12, 1, 1], rel=0.05)
    assert (draws.corrcoef().cpu() - torch.eye(4)).abs().max() < 0.03


def test_a_checkpoint_draws_the_same_mask_again(device):
    def dropped(x):
        return checkpoint(lambda y: F.dropout(y * y, 0.5), x, use_reentrant=False)

    x = torch.ones(500, device=device, requires_grad=True)
    y = strict(dropped)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions_turn_their_channels_last_and_no_one_can_tell(channels_last, device):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
            self.second = nn.Conv2d(8, 8, 3)

        def forward(self, x):
            hidden = self.norm(self.first(x)).relu()
            last = self.second(F.avg_pool2d(hidden, 2))
            return hidden, hidden[:, 1:], last, last.flatten(1).cumsum(1), hidden.sort(1)[0]

    layout = torch.channels_last if channels_last else torch.contiguous_format
    ours = Network().to(device, torch.bfloat16, memory_format=layout)
    theirs = copy.deepcopy(ours)
    x = torch.randn(2, 3, 8, 8).to(device, torch.bfloat16, memory_format=layout)
    outcomes = []
    for module, called in ((ours, strict(ours)), (theirs, theirs)):
        results = called(x)
        (grad,) = torch.autograd.grad(results[2].float().mean(), module.first.weight)
        outcomes.append([*results, grad, *module.buffers()])
    torch.testing.assert_close(*outcomes, rtol=5e-2, atol=8e-2, check_stride=True)


def test_a_vocabularys_odd_rows_are_padded_for_its_products(device):
    def loss(x, weight, labels):
        return F.cross_entropy((x @ weight.t()).float(), labels, ignore_index=3)

    def bare(x, weight, labels):
        return x @ weight.t()

    x, weight = (torch.randn(n, 8, device=device).bfloat16().requires_grad_() for n in (1024, 1027))
    labels = torch.arange(1024, device=device)
    for function in (loss, bare):
        results = [each(x, weight, labels) for each in (strict(function), function)]
        given = torch.randn_like(results[0]) / 32
        found, expected = (torch.autograd.grad(each, (x, weight), given) for each in results)
        for a, b in zip(found, expected, strict=True):
            assert (a - b).norm() < 0.01 * b.norm()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.AdamW, {"foreach": True}), (torch.optim.SGD, {"momentum": 0.9, "lr": 0.1})],
)
def test_a_compiled_optimizer_takes_eagers_steps(kind, settings, device):
    ours = block(device)
    theirs = copy.deepcopy(ours)
    optimizers = [kind(each.parameters(), **settings) for each in (ours, theirs)]
    step = strict(lambda: optimizers[0].step())
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        optimizers[1].step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    assert "aten.copy_" in summary().graphs[-1].fused
    assert summary().graphs[-1].launches <= 7  # one for each parameter, and one for their steps
    assert device == "cuda" or not left_to_pytorch()


def test_gradients_are_clipped_in_our_kernels(device):
    def clip(tensors):
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
        torch._foreach_mul_(tensors, (1 / norm).clamp(max=1))

    assert_like_eager(clip, [torch.randn(n, 3, device=device) for n in (2, 5, 5)])
    assert not left_to_pytorch()


@torch.library.custom_op("fusetune_tests::mislaid", mutates_args=())
def mislaid(x: torch.Tensor, rows: int) -> torch.Tensor:
    return (x * 2).t().contiguous().t()[:rows]


mislaid.register_fake(lambda x, rows: torch.empty_like(x))


def test_a_result_that_breaks_its_fake_kernels_promise_is_never_misread(device):
    x = torch.randn(4, 6, device=device)
    torch.testing.assert_close(strict(lambda x: mislaid(x, 4) + 1)(x), x * 2 + 1)
    with pytest.raises(FusionError, match=r"mislaid gave .* \[3, 6\].* promised .* \[4, 6\]"):
        strict(lambda x: mislaid(x, 3) + 1)(x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
def test_integer_ops_that_no_sample_reaches_are_eagers(dtype, device):
    def function(x, odd):
        shifts = x << 2, x >> 2, x << odd, x >> odd, 9 << odd, 99 >> odd
        named = torch.bitwise_left_shift(x, 1), torch.bitwise_right_shift(x, 1)
        bits = x & 5, x | 5, x ^ 5, torch.bitwise_and(5, x), torch.bitwise_or(5, x)
        return shifts, named, bits, torch.bitwise_xor(5, x), 2**odd

    x = torch.arange(-4, 4, device=device, dtype=dtype)
    assert_like_eager(function, x, x.abs() | 1)
    assert not left_to_pytorch()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_overloads_that_no_sample_reaches_are_eagers(dtype, device):
    def function(x):
        aten, column = torch.ops.aten, x[:, None]
        quotients = [aten.div.Scalar_mode(x, 3, rounding_mode=each) for each in ("floor", "trunc")]
        rests = aten.floor_divide.Scalar(x, -3), x.fmod(-3), x % -3, torch.remainder(7, x * 2 + 1)
        others = x.clamp_max(1), column.squeeze() + x.detach(), aten.fill.Tensor(x, x[1])
        return quotients, rests, others, torch.ops.prims.convert_element_type(x, torch.int16)

    assert_like_eager(function, torch.arange(-4, 4, device=device, dtype=dtype))
    assert not left_to_pytorch()


@pytest.mark.gpu
def test_a_step_is_captured_in_a_cuda_graph_and_draws_anew_at_each_replay():
    module = nn.Sequential(block("cuda"), nn.Dropout(0.5))
    compiled, x = strict(module), torch.randn(64, 16, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        gradients(module, compiled, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        y, *found = gradients(module, compiled, x)
    masks = []
    for _ in range(2):
        x.normal_()
        graph.replay()
        masks.append(y != 0)
        twin = copy.deepcopy(module[0])
        expected = gradients(twin, lambda x, twin=twin: twin(x) * masks[-1] * 2, x)
        torch.testing.assert_close([y, *found], expected, rtol=1e-4, atol=1e-4)
    assert not torch.equal(*masks)


def test_a_seed_gives_the_same_masks_with_and_without_gradients(device):
    def dropped(x, w):
        return F.dropout(x, 0.5) + F.dropout(x @ w, 0.5) * F.dropout(w, 0.5).sum(0)

    compiled, results = strict(dropped), []
    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    for has_gradients in (False, True):
        torch.manual_seed(3)
        with torch.set_grad_enabled(has_gradients):
            results.append(compiled(x, w))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "function",
    [
        lambda wide, byte: wide.float().add(byte, alpha=2),
        lambda wide, byte: wide.long().sub(byte, alpha=2),
        lambda wide, byte: torch.rsub(byte, wide, alpha=3),
        lambda wide, byte: torch.addcmul(wide, byte, byte, value=2),
        lambda wide, byte: torch.addcdiv(wide, byte.float(), byte.float() + 2),
        lambda wide, byte: byte.bfloat16() * 5 % 0.1,
        lambda wide, byte: wide * 2**63,
    ],
)
def test_operands_are_promoted_before_any_arithmetic(function, device):
    wide = torch.tensor([0.1, 3], dtype=torch.float64, device=device)
    byte = torch.tensor([1, 200], dtype=torch.uint8, device=device)
    assert_like_eager(function, wide, byte, rtol=1e-14, atol=0)


@pytest.mark.parametrize("disturbs", [False, True])
def test_a_spelled_out_gelu_is_one_op_unless_something_comes_between(disturbs, device):
    def gelu(x):
        inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
        if disturbs:
            x.add_(1)
        return 0.5 * x * (1.0 + torch.tanh(inner))

    assert_like_eager(gelu, torch.randn(9, device=device))
    assert ("aten.gelu" in summary().graphs[-1].fused) != disturbs


def test_rows_that_move_after_a_normalization_are_right(device):
    def flipped(x, weight):
        return F.layer_norm(x.flip(0), (128,), weight).square()

    x, weight = (torch.randn(n, device=device, requires_grad=True) for n in ((8, 64, 128), 128))
    found, expected = (
        torch.autograd.grad(each(x, weight).sum(), (x, weight))
        for each in (strict(flipped), flipped)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_like_eager(
        lambda x: torch.cat(F.normalize(x, dim=3).chunk(2)[::-1]) * 2,
        torch.randn(8, 4, 4, 2, device=device).permute(3, 2, 1, 0),
    )


def test_a_large_residual_network_is_cut_where_work_would_repeat(device, monkeypatch):
    monkeypatch.setattr(pipeline, "LARGE", 64)

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))

        def forward(self, x):
            pooled = F.max_pool2d(self.norms[0](x).relu(), 3, 2, 1).cumsum(0)
            joined = (self.norms[1](pooled) + pooled.cumsum(2)).relu()
            return joined.cumsum(3) + joined.cumsum(0)

    module = Network().to(device)
    x = torch.randn(2, 8, 10, 10, device=device).to(memory_format=torch.channels_last)
    found, expected = (gradients(module, each, x) for each in (strict(module), module))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("n", "k"), [(37, 16), (42, 16), (44, 16), (24, 21)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_in_aligned_pieces_is_the_whole_product(n, k, has_bias, device):
    a, b, bias = (torch.randn(each, device=device) for each in ((19, k), (n, k), n))
    out = torch.full((19, n), torch.nan, device=device)
    PyTorch(a.device.index).matmul_in_pieces(a, b.t(), bias if has_bias else None, out)
    torch.testing.assert_close(out, a @ b.t() + bias * has_bias)


def test_a_maximums_gradient_finds_the_very_element(device):
    def peaks(x):
        centred = x - x.mean(1, keepdim=True)
        return x.max(1, keepdim=True)[0] * (centred.amax(0, keepdim=True) + centred)

    compiled = strict(peaks)
    for _ in range(6):
        x = torch.randn(4, 4, 16, device=device).permute(2, 1, 0).requires_grad_()
        found, expected = (torch.autograd.grad(each(x).sum(), x) for each in (compiled, peaks))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("read", [lambda b: b[0], lambda b: b.t()[:, 1], lambda b: b.chunk(2)[1]])
def test_an_input_that_is_written_after_it_is_read_gives_gradients_its_old_values(
    read, dynamic, device
):
    def program(x, b):
        result = (x + read(b)).sin()
        b.mul_(-2)
        return result

    x, b = torch.randn(5, 24, device=device).requires_grad_(), torch.randn(2, 24, device=device)
    expected = (x + read(b)).cos()
    strict(program, dynamic=dynamic)(x, b).sum().backward()
    torch.testing.assert_close(x.grad, expected)
