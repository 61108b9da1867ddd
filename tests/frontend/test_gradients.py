"""Each op's gradient rule against finite differences, and what the two passes save and launch."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from compiler import DataType, FusionDefinition, FusionError, ParallelType, counters, fuse, ops
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Typing
from compiler.passes.autodiff import reverse
from tests.tensors import randn


def leaf(*shape, low=-2.0, high=2.0, dtype=torch.float64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    x = torch.rand(shape, generator=generator, dtype=dtype) * (high - low) + low
    return x.to(device).requires_grad_()


def gradients(function, *arguments):
    """A function's results, and the gradients of its arguments for fixed weights."""
    found = function(*arguments)
    results = [
        e for e in (found if isinstance(found, tuple | list) else [found]) if e.requires_grad
    ]
    weights = [randn(*each.shape, dtype=each.dtype, device=each.device) for each in results]
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    return results, torch.autograd.grad(results, leaves, weights, materialize_grads=True)


def assert_like_eager(function, *arguments, fused=None, **tolerances):
    found, expected = (gradients(each, *arguments) for each in (fused or fuse(function), function))
    torch.testing.assert_close(found, expected, **tolerances)


def saved_bytes(function, *arguments):
    """The bytes that a call keeps for its backward pass, beyond its arguments and its result."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        result = function(*arguments)
    given = {each.data_ptr() for each in (*arguments, result) if torch.is_tensor(each)}
    return sum(each.nbytes for each in kept if each.data_ptr() not in given)


_OF_FLOATS = (Typing.BITWISE, Typing.INTEGER, Typing.PREDICATE, Typing.LOGICAL, Typing.SELECT)
SMOOTH = [name for name, row in POINTWISE.items() if row.typing not in (*_OF_FLOATS, Typing.PARTS)]
RANGES = {"acosh": (1.1, 3), "lgamma": (-3.9, 12), "abs": (-1, 1), "relu": (-1, 1)}


def everything(names, arities):
    """One function for many ops, which is built once."""
    return fuse(
        lambda *xs: [
            getattr(ops, n)(*xs[3 * k :][:a])
            for k, (n, a) in enumerate(zip(names, arities, strict=True))
        ]
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("share", range(4))
def test_pointwise_gradients_pass_gradcheck(share, dtype, device):
    names = [n for n in SMOOTH[share::4] if not dtype.is_complex or POINTWISE[n].cuda_complex]
    leaves = [
        leaf(*shape, low=low, high=high, dtype=dtype, device=device, seed=seed)
        for name in names
        for low, high in [RANGES.get(name, (0.1, 0.9))]
        for seed, shape in enumerate([(2, 3), (3,), (2, 1)])
    ]
    function = everything(names, [POINTWISE[name].arity for name in names])
    assert torch.autograd.gradcheck(function, leaves, fast_mode=False)


I = [[2, 0, 2], [1, -1, 0]]  # noqa: E741


def _window(name, *settings):
    return lambda x: getattr(ops, name)(x, *settings)


def _scatter(reduce):
    return lambda x, v: ops.scatter_reduce(x, 1, torch.tensor(I), v, reduce)


def _bag(mode, *weights):
    index, offsets = torch.tensor([3, 0, 1, 1, 2]), torch.tensor([0, 2, 2])
    return ops.embedding_bag(index, weights[0], offsets, mode, *weights[1:])


def _generic(a, b, c):
    maps = [lambda i, k: (i + k,), lambda i, k: (k,), lambda i, k: (i,)]
    return ops.generic([a, b], c, maps, ["parallel", "reduction"], lambda x, y, acc: acc + x * y)


def _grouped(a, b):
    return ops.grouped_mm(a, b, torch.tensor([2, 2, 4], dtype=torch.int32))


def _attention_gradients(q, k, v):
    output, logsumexp, *stream = ops.sdpfa_fwd(q, k, v)
    return ops.sdpfa_bwd(q, q, k, v, output, logsumexp, None, None, *stream, None)


CASES = {
    "where": (lambda a, b: ops.where(a > 0, a, b), (3, 4), (4,)),
    "clamp": (lambda x, a, b: ops.clamp(x, a - 1, b + 1), (3, 4), (4,), (3, 1)),
    "complex parts": (
        lambda a, b: (ops.imag(z := ops.exp(ops.complex(a, b))), ops.real(z), z),
        (3,),
        (3,),
    ),
    "scalars": (lambda x: (2**x, x**3, x**0, 1 / x, ops.addcmul(x, x, x, 2)), (4,)),
    "views": (
        lambda x: (x * 1).T[1:, ::2][None].reshape(-1, 1) * ops.squeeze(x[:1], [0])[2],
        (3, 4),
    ),
    "expand": (
        lambda x: ops.stride_order(ops.expand(x, [2, 3, 4]), [0, 2, 1]).contiguous(),
        (3, 1),
    ),
    "pads": (lambda x: (ops.pad(x, [2, -1, 0, 1], 5), ops.reflection_pad(x, [2, 1])), (3, 4)),
    "joins": (
        lambda a, b: (ops.cat([a, b, a], 1), ops.stack([a, a], 1), *ops.split(b * 2, 3, 1)),
        (2, 1),
        (2, 4),
    ),
    "flips": (lambda x: (x[::-2] * 2, ops.roll(x, 3, 1), ops.triu(x)), (3, 4)),
    "gathers": (
        lambda x: (ops.gather(x, torch.tensor(I), 1), x[torch.tensor(I)], x[[0, 2], [1, 1]]),
        (3, 4),
    ),
    "one for a row": (lambda x: ops.take_along_axis(x, torch.tensor([[1], [-1], [0]]), 1), (3, 4)),
    "reductions": (
        lambda x: [
            getattr(ops, n)(x, [0, 2])
            for n in ("sum", "prod", "max", "min", "mean", "std", "logsumexp")
        ],
        (2, 3, 2),
    ),
    "moments": (
        lambda x: (*ops.var_mean(x, [1], 0, True), *ops.welford(x, [0])[:2], ops.softmax(x, 0)),
        (3, 4),
    ),
    "scans": (
        lambda x: [
            getattr(ops, n)(x, 1) for n in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
        ],
        (2, 5),
    ),
    "sorts": (lambda x: (ops.sort(x, 0)[0], ops.topk(x, 2)[0], ops.topk(x, 1)[0]), (3, 4)),
    "scatter": (lambda x, v: ops.scatter(x, torch.tensor(I), v, 1), (3, 4), (2, 3)),
    **{f"scatter {r}": (_scatter(r), (3, 4), (2, 3)) for r in ("sum", "prod", "amax", "amin")},
    "index_add": (lambda x, v: ops.index_add(x, 0, torch.tensor([2, 2]), v, 3), (3, 2), (2, 2)),
    **{f"bag {mode}": (partial(_bag, mode), (4, 2)) for mode in ("mean", "max")},
    "weighted bag": (partial(_bag, "sum"), (4, 2), (5,)),
    "max_pool": (_window("max_pool2d", 3, 2, 1), (1, 2, 5, 4)),
    "avg_pool": (_window("avg_pool1d", 3, 2, 1, True, False), (1, 2, 6)),
    "adaptive pools": (
        lambda x: (ops.adaptive_max_pool1d(x, 3), ops.adaptive_avg_pool1d(x, 3)),
        (1, 2, 7),
    ),
    "interpolate": (
        lambda x: (ops.interpolate(x, None, 2), ops.interpolate(x, (3, 5), mode="bilinear")),
        (1, 1, 2, 3),
    ),
    "conv": (
        lambda x, w, b: ops.conv2d(x, w, b, (2, 1), (3, 1), (1, 2)),
        (2, 2, 4, 4),
        (3, 2, 3, 2),
        (3,),
    ),
    "depthwise": (lambda x, w, b: ops.conv1d(x, w, b, 2, 1, 1, 2), (2, 2, 5), (4, 1, 3), (4,)),
    "grouped conv": (lambda x, w: ops.conv1d(x, w, groups=2), (1, 4, 4), (2, 2, 2)),
    "matmuls": (lambda a, b, v: (a @ b, b.T @ a.mT, a @ v, v @ b, v @ v), (2, 2, 3), (3, 4), (3,)),
    "batches": (lambda a, b: a @ b, (2, 1, 2, 3), (3, 3, 2)),
    "linear": (ops.linear, (2, 2, 3), (4, 3), (4,)),
    "einsum": (
        lambda a, b: (ops.einsum("bik,kj->jbi", a, b), ops.einsum("bii->b", a)),
        (2, 3, 3),
        (3, 2),
    ),
    "generic": (_generic, (5,), (3,), (3,)),
    "grouped rows": (_grouped, (5, 2), (3, 2, 3)),
    "grouped depth": (_grouped, (2, 5), (5, 3)),
    "attention": (
        lambda q, k, v, bias: ops.attention(q, k, v, bias, is_causal=True),
        (1, 4, 3, 2),
        (1, 2, 3, 2),
        (1, 2, 3, 2),
        (3, 3),
    ),
    "attention's own": (_attention_gradients, (1, 1, 3, 2), (1, 1, 3, 2), (1, 1, 3, 2)),
    "random": (lambda x: x * ops.uniform(0, 1, x.shape, rng_seed=1, rng_offset=2), (5,)),
}


@pytest.mark.parametrize("case", CASES)
def test_an_ops_gradient_passes_gradcheck(case, device):
    function, *shapes = CASES[case]
    leaves = [leaf(*shape, device=device, seed=n) for n, shape in enumerate(shapes)]
    assert torch.autograd.gradcheck(fuse(function), leaves, check_undefined_grad=False)


def test_every_rule_is_checked_and_every_op_of_floats_has_one(monkeypatch):
    met, through = set(), reverse.Reverse._through
    monkeypatch.setattr(
        reverse.Reverse, "_through", lambda s, op, g: met.add(op.name) or through(s, op, g)
    )
    for function, *shapes in CASES.values():
        fuse(function).explain(*(leaf(*shape) for shape in shapes))
    ruled = {name for name, row in OPS.items() if row.gradient and not hasattr(row, "transposes_a")}
    # The first are compared with PyTorch below. The others are the compiler's own spellings.
    elsewhere = {
        "detach",
        "straight_through",
        "taken_at",
        "join",
        "write_at",
        "ragged_prod",
        "ragged_min",
        "dilate",
    }
    assert ruled - met - {*SMOOTH} <= elsewhere
    assert all(POINTWISE[name].gradient for name in SMOOTH)


TIES = {
    "amax": lambda x: x.amax(1),
    "max with its position": lambda x: x.max(1).values,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "clamp": lambda x: x.clamp(0, 1) + x.clamp_min(1) + x.clamp_max(0),
    "relu and abs": lambda x: x.relu() + x.abs(),
    "prod": lambda x: x.prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "cummax": lambda x: x.cummax(1).values,
    "norms of zeros": lambda x: x.norm(dim=1) + x.std(1) + functional.normalize(x).sum(1),
    "softplus far out": lambda x: functional.softplus(x * 1000) + functional.elu(x * 1000),
    "floor": lambda x: x.floor(),
}


@pytest.mark.parametrize("case", TIES)
def test_ties_zeros_and_kinks_get_pytorchs_gradient(case, device):
    rows = [[0.0, 0, 0, 0], [1, 1, 0, -2], [2, 0, 3, 0], [1, 2, 2, -1]]
    assert_like_eager(TIES[case], torch.tensor(rows, device=device, requires_grad=True))


def test_the_branch_that_where_does_not_take_adds_no_nan():
    x = torch.tensor([0.0, -1.0, 4.0], requires_grad=True)
    fuse(lambda x: ops.where(x > 0, ops.sqrt(x), 0))(x).sum().backward()
    assert x.grad.tolist() == [0, 0, 0.25]


def test_detach_and_no_grad_stop_a_gradient_where_they_stand():
    def program(x):
        with torch.no_grad():
            scale = x.abs().amax()
        rounded = x + (x.round() - x).detach()
        return rounded * scale, x.detach(), x.data * x

    assert_like_eager(program, leaf(5))
    assert [each.requires_grad for each in fuse(program)(leaf(5))] == [True, False, True]


def test_a_custom_autograd_function_is_refused_since_its_backward_would_be_lost():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, g: -g)

    with pytest.raises(FusionError, match=r"torch\.autograd\.Function"):
        fuse(lambda x: Reversed.apply(x) + x)(leaf(3))


def _writes(h, x):
    h[1:] *= x[:-1]
    h[0] = x.sum()
    return h.T * 2, h[::2]


def _cloned_writes(h, x):
    """The same for eager PyTorch, which would write over what it has saved."""
    h[1:] = h[1:].clone() * x[:-1]
    h[0] = x.sum()
    return h.T * 2, h[::2]


def _unseen_write(h, x):
    with torch.no_grad():
        h.mul_(x)
    return h * x


@pytest.mark.parametrize("update", [_writes, _unseen_write, lambda h, x: h.copy_(x.detach()) * x])
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h.T], ids=["whole", "view"])
def test_a_gradient_passes_through_an_update_in_place(update, part, device):
    def program(inner, base, x):
        h = base * 1
        results = inner(part(h), x)
        return h, *(results if isinstance(results, tuple) else [results])

    leaves = leaf(3, 3, device=device), leaf(3, 3, device=device, seed=1)
    eager = _cloned_writes if update is _writes else update
    assert_like_eager(partial(program, eager), *leaves, fused=partial(program, fuse(update)))


def test_results_that_share_memory_share_their_history():
    def program(inner, x):
        y, turned, own = inner(x)
        y.mul_(3)
        return turned * own

    inner = lambda x: (y := x + 1, y.T, x.T)  # noqa: E731
    assert_like_eager(partial(program, inner), leaf(3, 3), fused=partial(program, fuse(inner)))


def test_a_result_may_be_written_to_and_a_saved_one_is_guarded():
    x = leaf(2, 3)
    fuse(lambda x: (x * 2).reshape(-1))(x).relu_().sum().backward()
    assert torch.equal(x.grad, 2 * (x > 0).double())
    h = x * 1
    y = fuse(lambda h: h * h)(h)
    h += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_unused_result_adds_nothing_and_an_unused_argument_gets_none():
    a, b = torch.zeros(3, requires_grad=True), leaf(3, dtype=torch.float32)
    _, doubled, _ = fuse(lambda a, b: (ops.log(a), a * 2, b * b))(a, b)
    doubled.sum().backward()
    assert (a.grad.tolist(), b.grad) == ([2, 2, 2], None)


def test_dropout_has_the_same_mask_in_both_passes_and_saves_only_its_seed(device):
    x, dropped = (
        leaf(4096, dtype=torch.float32, device=device),
        fuse(lambda x: functional.dropout(x, 0.25)),
    )
    y = dropped(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)
    assert 0.2 < (y == 0).float().mean() < 0.3
    assert saved_bytes(dropped, x) == 8


def rms_norm(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5) * w).to(x.dtype)


def layer_norm(x, w):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w).to(x.dtype)


def cross_entropy(x, w):
    peak = x.float().amax(-1, keepdim=True)
    return ((x - peak).exp().sum(-1).log() + peak[:, 0] - x[:, 3]).to(x.dtype)


@pytest.mark.parametrize(
    ("function", "bytes_a_row"),
    [
        (rms_norm, 4),
        (layer_norm, 12),
        (lambda x, w: functional.layer_norm(x, w.shape, w), 8),
        (cross_entropy, 8),
        (lambda x, w: functional.silu(x[:, :128]) * x[:, 128:], 0),
        (lambda x, w: functional.gelu(x + w), 0),
    ],
)
def test_a_row_op_saves_only_statistics_and_its_backward_pass_is_one_segment(
    function, bytes_a_row, device
):
    x, w = (leaf(*shape, dtype=torch.bfloat16, device=device) for shape in ((64, 256), (256,)))
    fused = fuse(function)
    assert saved_bytes(fused, x, w) <= bytes_a_row * 64
    assert len(fused.explain(x, w).backward.segments) == 1
    found, exact = (
        gradients(fused, x, w),
        gradients(lambda *a: function(*(t.double() for t in a)).bfloat16(), x, w),
    )
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.02)


def test_a_matmul_is_never_repeated_and_a_relu_keeps_only_its_mask():
    layer = fuse(lambda x, w: ops.relu(x @ w) * 2)
    x, w = leaf(32, 16, dtype=torch.float32), leaf(16, 8, dtype=torch.float32)
    assert saved_bytes(layer, x, w) == 32 * 8
    names = [op for each in layer.explain(x, w).backward.segments for op in each.ops]
    assert sum("matmul" in name for name in names) == 2


def test_a_weights_gradient_lies_in_memory_as_the_weight_does():
    w = leaf(8, 16)
    (found,) = torch.autograd.grad(fuse(lambda x, w: x @ w.T)(leaf(4, 16), w).sum(), w)
    assert found.is_contiguous()


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k[:, :1], v[:, :1]),
        lambda q, k, v: (torch.tanh(q @ k.mT / 8) * 4).softmax(-1) @ v,
    ],
)
def test_attention_stores_no_scores_in_either_pass(attend, device):
    q, k, v = (leaf(2, 2, 96, 32, dtype=torch.bfloat16, device=device, seed=n) for n in range(3))
    fused = fuse(attend)
    plan = fused.explain(q, k, v)
    assert [each.scheduler for each in plan.segments].count("attention") == 1
    assert "attention" in [each.scheduler for each in plan.backward.segments]
    assert saved_bytes(fused, q, k, v) <= 2 * 2 * 96 * 8
    exact = gradients(lambda *a: attend(*(t.double() for t in a)).bfloat16(), q, k, v)
    torch.testing.assert_close(gradients(fused, q, k, v), exact, rtol=0.03, atol=0.03)


def test_sizes_that_vary_share_one_trace_and_one_backward_pass(device, planned):
    traces = []

    @fuse
    def program(x, w):
        traces.append(x)
        return rms_norm(x, w)[1:].cumsum(0)

    w = leaf(24, dtype=torch.float32, device=device)
    for rows in (5, 70, 71, 75, 77):
        before = len(planned), counters().compiles
        x = leaf(rows, 24, dtype=torch.float32, device=device)
        assert_like_eager(
            lambda x, w: rms_norm(x, w)[1:].cumsum(0), x, w, fused=program, rtol=1e-4, atol=1e-4
        )
        assert rows <= 70 or (len(planned), counters().compiles) == before
    assert len(traces) == 2


def test_an_int_that_decides_a_size_reaches_the_backward_pass():
    window = lambda x, start, n: x[start : start + n] ** 2 / n  # noqa: E731
    fused = fuse(window)
    for start, n in ((1, 4), (3, 5), (0, 1), (2, 7)):
        assert_like_eager(window, leaf(9), start, n, fused=fused)


def test_a_definition_has_gradients_under_either_schedule(device):
    def define():
        with FusionDefinition() as fd:
            scale, x = (
                fd.define_scalar(DataType.Double),
                fd.define_tensor([-1, -1], dtype=DataType.Double),
            )
            fd.add_output(y := fd.ops.mul(fd.ops.tanh(x), scale))
            fd.add_output(fd.ops.var(x, [1]))
        return fd, y

    eager, x = lambda x: (x.tanh() * 3, x.var(1)), leaf(4, 5, device=device)
    automatic, (manual, y) = define()[0], define()
    y.axis(0).parallelize(ParallelType.serial)
    assert_like_eager(eager, x, fused=lambda x: automatic.execute([3.0, x]))
    assert_like_eager(eager, x, fused=lambda x: manual.manual_execute([3.0, x]))


def test_the_backward_pass_is_explained_and_takes_parameters():
    x, square = leaf(64), fuse(lambda x: x * x)
    assert square.explain(x.detach()).backward is None
    assert "backward pass: 1 segment" in str(square.explain(x))
    tuned = square.with_params({}, backward={0: {"unroll": 2}})
    (segment,) = tuned.explain(x).backward.segments
    assert (segment.params_from, segment.params["unroll"]) == ("manual", 2)
    assert_like_eager(lambda x: x * x, x, fused=tuned)


def test_a_second_derivative_is_an_error_and_never_zero():
    x = leaf(4)
    (slope,) = torch.autograd.grad(fuse(lambda x: ops.sum(ops.exp(x) * 2))(x), x, create_graph=True)
    torch.testing.assert_close(slope, 2 * x.exp())
    with pytest.raises(FusionError, match="no second derivative"):
        torch.autograd.grad(slope.sum() + x.sum(), x)


def test_an_op_without_a_rule_runs_and_fails_only_a_backward_pass():
    @fuse
    def scaled(a, one):
        narrow = a.to(torch.float8_e4m3fn)
        return ops.scaled_mm(narrow, narrow.T, one, one, dtype=DataType.Float)[0]

    a, one = torch.ones(16, 16, requires_grad=True), torch.ones(())
    assert "scaled_matmul has no gradient" in scaled.explain(a, one).no_backward
    result = scaled(a, one)
    assert math.isclose(result[0, 0].item(), 16)
    with pytest.raises(FusionError, match=r"test_gradients.py:\d+: scaled_matmul has no gradient"):
        result.sum().backward()
