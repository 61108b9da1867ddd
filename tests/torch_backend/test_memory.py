"""Aliases, strides, writes in place and reused memory in a compiled graph."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.errors import InputError
from compiler.frontend.torch_backend import summary
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.options import Options
from compiler.launch.program import Allocate, Launch, View
from compiler.runtime import model_linker
from tests.torch_backend.comparing import assert_like_eager, left_to_pytorch, strict


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def read_around_a_write(x, w):
    before = x @ w
    x.mul_(2)
    return before, (x @ w).cumsum(0) + x[:, :1]


def write_rows(cache, rows, new):
    total = cache.sum(0)
    cache.index_copy_(0, rows, new)
    return total, cache * 2


def write_parts(x, y):
    x[1:3] += y[:2]
    x[:, 0] = 7
    return x[2]


def two_views_of_one_result(x):
    y = x.sin()
    return y.t(), y[1:, ::2], y


PROGRAMS = {
    "an input and its views": lambda a, b: (a, a.t(), b[1], a[None].expand(3, -1, -1)),
    "copies are not views": lambda a, b: (a.clone(), a.clone(), a * 1, a.t().contiguous()),
    "transposed operands": lambda a, b: (a.t() + b.t(), a.t() * 2 + b, (a.t() * 2).sum(0)),
    "strided operands": lambda a, b: a[::2, 1:] * b[1::2, :-1] + a[0, 1:],
    "two views of one result": lambda a, b: two_views_of_one_result(a),
    "views that we do not know": lambda a, b: (a * 2).diagonal(1).exp() + b.unfold(1, 5, 1)[1, 0],
    "bits of a float": lambda a, b: ((a + b).view(torch.int32) >> 23) << 1,
    "complex numbers between": lambda a, b: torch.fft.rfft(a * 2).abs() + 1,
    "a swap": swap,
    "reads around a write": read_around_a_write,
    "a write beside PyTorch's view": lambda a, b: (a.diagonal() + a, a.sub_(a.diagonal().clone())),
    "pieces that hide their sharing": lambda a, b: (
        a.unsafe_chunk(2)[0] * 2,
        (b * 2).unsafe_chunk(2)[1].cumsum(0),
        a.unsafe_split_with_sizes([1, 5])[1] + 1,
    ),
    "writes to parts": write_parts,
    "a write of the transpose": lambda a, b: a.copy_(a.t() + b),
    "a write that broadcasts": lambda a, b: a.copy_(b[0].to(torch.int32)),
    "empty tensors": lambda a, b: (torch.cat([a[:0], b]) * 2, a[:0].sum(), a[:, :0] + 1),
    "constants": lambda a, b: a * torch.tensor([1.0, 2, 3, 4, 5, 6], device=a.device),
    "pieces": lambda a, b: [
        p * q for p, q in zip(a.split(4), b.chunk(2), strict=True) if len(p) > 4
    ],
    "a branch": lambda a, b: torch.cond(a.sum() > 0, torch.sin, torch.cos, (a + b,)) * 2,
    "several indices": lambda a, b: a[(b[0] > 0).long() - 1, b.argmax(0)],
    "pooling": lambda a, b: F.max_pool2d(a[None, None], 3, 2, 1, return_indices=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_strides_and_aliases_are_eagers(name, device):
    assert_like_eager(PROGRAMS[name], *(torch.randn(6, 6, device=device) for _ in range(2)))


def test_a_cache_is_written_in_place_and_not_copied(device):
    cache, new = torch.randn(9, 4, device=device), torch.randn(2, 4, device=device)
    assert_like_eager(write_rows, cache, torch.tensor([7, 2], device=device), new)
    fused = summary().graphs[-1].fused
    assert ("aten.index_copy_" in fused, "aten.copy_" in fused) == (True, False)


@pytest.mark.parametrize(
    ("function", "reuses"),
    [
        (lambda t, x: t.relu() + x, True),
        (lambda t, x: (t.view(2, 3, 6) * 2).flatten(), True),
        (lambda t, x: t + t.t(), False),
        (lambda t, x: torch.cat([x[:1], t[:-1]]), False),
        (lambda t, x: t - t[0], False),
        (lambda t, x: ((t + 1).digamma(), t.digamma()), False),
        (lambda t, x: (t.diagonal(), t + 1), False),
    ],
)
def test_a_temporary_is_written_over_only_where_nothing_needs_it(function, reuses, device):
    def program(x):
        return function(x @ x, x)

    with mock.patch.object(model_linker, "Replay", wraps=model_linker.Replay) as link:
        assert_like_eager(program, torch.randn(6, 6, device=device))
    steps = link.call_args.args[0].steps
    assert any(isinstance(step, Allocate) and step.reuses for step in steps) == reuses


def test_a_view_of_a_cache_that_is_written_in_place_has_the_caches_alignment(device):
    def step(cache, rows, new):
        cache.index_copy_(0, rows, new)
        return cache.view(-1) * 2

    rows, new = torch.tensor([3], device=device), torch.randn(1, 1024, device=device)
    memory = torch.randn(64 * 1024 + 1, device=device)
    cache = memory[1:].view(64, 1024)
    expected = step(cache.clone(), rows, new)
    with mock.patch.object(model_linker, "Replay", wraps=model_linker.Replay) as link:
        torch.testing.assert_close(strict(step)(cache, rows, new), expected)
    _, launch = (each for each in link.call_args.args[0].steps if isinstance(each, Launch))
    assert launch.inputs[0].spec.alignment == 4


def test_a_view_of_the_result_of_a_write_to_part_of_an_array_sees_it(device):
    def step(cache, rows, new):
        return [torch.ops.aten.copy_(cache, cache.index_copy(0, rows, new))[1]]

    cache = torch.arange(40.0, device=device).view(10, 4)[2:8]
    inputs = [cache, torch.tensor([1], device=device), torch.full((1, 4), -1.0, device=device)]
    graph = make_fx(step, tracing_mode="fake")(*inputs)
    (row,) = CompiledGraph(graph, "inference", None, Options(strict=True))(inputs)
    assert row.tolist() == cache[1].tolist() == [-1] * 4


def test_no_kernel_turns_a_weight_that_is_not_aligned_to_its_elements():
    x, weight = torch.randn(2, 4, 8, 8).bfloat16(), torch.randn(4, 4, 3, 3).bfloat16()
    memory = bytearray(1) + weight.view(torch.uint8).numpy().tobytes()
    mapped = torch.frombuffer(memory, dtype=torch.bfloat16, offset=1).view(weight.shape)
    torch.testing.assert_close(strict(lambda x, w: F.conv2d(x, w))(x, mapped), F.conv2d(x, weight))
    assert summary().graphs[-1].launches == 0


def test_one_of_two_copies_of_an_input_is_saved_for_the_gradient(device):
    def program(a, w):
        return (a.clone() * 2).sum(), a.clone() @ w

    a, w = (torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2))
    outcomes = []
    for each in (strict(program), program):
        total, product = each(a, w)
        outcomes.append((total, product, torch.autograd.grad(total + product.sum(), (a, w))))
    torch.testing.assert_close(*outcomes)


def test_the_same_graph_takes_an_input_at_any_address(device):
    compiled, memory = strict(lambda x: x * 2 + x.sum()), torch.randn(70, device=device)
    for start in (0, 1, 0, 2, 3, 1):
        x = memory[start : start + 64]
        torch.testing.assert_close(compiled(x), x * 2 + x.sum())


def test_a_tensor_at_an_odd_address_is_left_to_pytorch():
    x = torch.frombuffer(bytearray(70), dtype=torch.float32, offset=1, count=16).normal_()
    torch.testing.assert_close(strict(lambda x: (x[2:] * 2).sin())(x), (x[2:] * 2).sin())
    assert left_to_pytorch() == {"aten.slice", "aten.mul"}


def test_overlapping_inputs_see_each_others_writes(device):
    def shift(a, b):
        a.add_(1)
        return b * 2

    found, expected = (torch.arange(8.0, device=device) for _ in range(2))
    torch.testing.assert_close(
        strict(shift)(found[1:], found[:-1]), shift(expected[1:], expected[:-1])
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a.add_(1), b * 2)[1],
        lambda a, b: (a.zero_(), b[1:].split(2)[0].exp(), a.add_(1))[1],
        lambda a, b: (a[0].mul_(2), b.sum())[1],
        lambda a, b: (a.add_(1), b.mul_(2))[1].sum(),
    ],
)
def test_a_later_call_is_refused_if_a_read_would_miss_a_write(function, device):
    compiled, memory = strict(function), torch.arange(12.0, device=device)
    compiled(torch.randn(8, device=device), torch.randn(8, device=device))
    with pytest.raises(InputError, match="is updated in place, and shares memory"):
        compiled(memory[4:], memory[:8])
    assert memory.tolist() == list(range(12))


def test_views_through_a_dtype_that_we_lack_are_still_fused(device):
    packed = torch.randn(64, device=device).view(torch.uint16)
    assert_like_eager(lambda x: x[4:].view(torch.uint8).view(torch.float32) * 2, packed)
    assert "aten.mul" not in left_to_pytorch()


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
def test_a_saved_tensor_that_no_kernel_reads_may_come_back_with_other_strides(dtype, device):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scales):
            context.save_for_backward(scales)
            return x * scales.float()

        @staticmethod
        def backward(context, grad):
            return grad * context.saved_tensors[0].view(-1).float().view(4, 6), None

    x = torch.randn(4, 6, device=device, requires_grad=True)
    scales = (torch.arange(24, device=device) % 7).view(4, 6).to(dtype)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        y = strict(Scaled.apply)(x, scales)
    y.sum().backward()
    torch.testing.assert_close(x.grad, scales.float())


def test_inputs_may_overlap_only_in_a_later_call(device):
    compiled = strict(lambda a, b: a.copy_(b * 2))
    compiled(torch.randn(4, 4, device=device), torch.randn(4, 4, device=device).t())
    square = torch.randn(4, 4, device=device)
    expected = square.t() * 2
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(square, square.t())
    torch.testing.assert_close(square, expected)


def test_a_gradient_that_is_a_whole_view_is_allocated_as_it_is_returned(device):
    layer, x = torch.nn.Linear(16, 24, device=device), torch.randn(8, 16, device=device)
    expected = torch.autograd.grad(layer(x).sin().sum(), [*layer.parameters()])
    with mock.patch.object(model_linker, "Replay", wraps=model_linker.Replay) as linked:
        loss = torch.compile(lambda x: layer(x).sin().sum(), backend="fusetune")(x)
        gradients = torch.autograd.grad(loss, [*layer.parameters()])
    torch.testing.assert_close(gradients, expected)
    assert [each.stride() for each in gradients] == [each.stride() for each in expected]
    backward = linked.call_args.args[0]
    views = {step.result for step in backward.steps if isinstance(step, View)}
    assert views
    assert views.isdisjoint(backward.outputs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("padding", "tokens", "dtype"), [(None, 9, torch.float32), (1, 300, torch.bfloat16)]
)
def test_a_tied_embeddings_gradient_is_added_in_place(padding, tokens, dtype, dynamic, device):
    def tied(table, ids):
        return F.linear(F.embedding(ids, table, padding).tanh(), table)

    table = (torch.randn(9001, 13, device=device) / 4).to(dtype)
    ids = torch.randint(5, (2, tokens), device=device)
    if dynamic:
        torch._dynamo.mark_dynamic(ids, 1)
    (found,), (expected,) = (
        torch.autograd.grad(function(own.requires_grad_(), ids).square().sum(), own)
        for function, own in ((strict(tied), table), (tied, table.detach().double()))
    )
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.03 if dtype is torch.bfloat16 else 1e-4)
    backward = summary().graphs[-1]
    assert ("aten.index_put_" in backward.fused, backward.left) == (True, {})
