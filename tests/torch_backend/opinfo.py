"""The table's ops and the decompositions, on PyTorch's own samples, forward and backward.

A seeded few run by default, and all of them with FUSETUNE_TEST_OPINFO=all.
"""

import contextlib
import functools
import os
import random
import warnings

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from compiler.frontend.torch_backend.complex_numbers import GENERATED
from compiler.frontend.torch_backend.decompositions import decompositions
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.options import Options
from compiler.frontend.torch_backend.table import TABLE
from compiler.frontend.torch_backend.tracing import settings
from compiler.ir.ops.imported import Family

IS_FULL = os.environ.get("FUSETUNE_TEST_OPINFO") == "all"
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.complex64)

# PyTorch's names for samples that reach our ops by way of others.
INDIRECT = """
    __getitem__ __rpow__ __rsub__ __rdiv__ batch_norm bfloat16 bool cross_entropy dropout float
    group_norm instance_norm layer_norm log_softmax logsigmoid long matmul max_pool2d nll_loss prelu
    reshape rms_norm softmax vector_norm _native_batch_norm_legit native_batch_norm chunk narrow
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d avg_pool1d
    max_pool1d max_pool3d interpolate upsample_nearest upsample_bilinear conv1d conv2d conv3d pad
    embedding_bag argsort msort view_as_real view_as_complex real imag conj
"""
NAMES = {op.overloadpacket.__name__ for op in (*TABLE, *decompositions())} | {*INDIRECT.split()}
INFOS = {info.full_name: info for info in op_db if info.name.rpartition(".")[2] in NAMES}
INFOS = {name: info for name, info in INFOS.items() if not name.startswith(("masked.", "sparse."))}
VIEWS = {op.overloadpacket.__name__ for op, (own, _) in TABLE.items() if own is Family.VIEW}
VIEWS |= {"__getitem__", "chunk", "narrow", "reshape"}
COMPLEX = (
    GENERATED
    | VIEWS
    | {"view_as_real", "real", "imag", "conj", "nn.functional.pad.constant", "div.no_rounding_mode"}
)
UNSPECIFIED = ("empty", "rand", "dropout")  # whose values are not eager's
CASES = [
    (name, dtype)
    for name, info in INFOS.items()
    for dtype in DTYPES
    if dtype in info.supported_dtypes("cpu")
    if not dtype.is_complex or name in COMPLEX
]


def compiled(function):
    """As the backend compiles Dynamo's graphs. Dynamo itself would take most of the time."""
    return aot_function(
        function, **settings(functools.partial(CompiledGraph, options=Options(strict=True)))
    )


def run(function, tensors, with_gradients):
    torch.manual_seed(0)
    leaves = [
        t.detach().requires_grad_(with_gradients and t.requires_grad)
        if t.is_floating_point() or t.is_complex()
        else t
        for t in tensors
    ]
    results = [r for r in pytree.tree_leaves(function(*leaves)) if isinstance(r, torch.Tensor)]
    sources, ends = ([t for t in each if t.requires_grad] for each in (leaves, results))
    if not (sources and ends):
        return results, []
    weights = (torch.arange(end.numel(), device=end.device) % 5 / 4 - 0.375 for end in ends)
    given = [w.to(end.dtype).view(end.shape) for w, end in zip(weights, ends, strict=True)]
    return results, torch.autograd.grad(ends, sources, given, materialize_grads=True)


def is_close(found, expected):
    if found.is_complex():
        return torch.isclose(found, expected.to(found.dtype), 1e-4, 5e-5, equal_nan=True)
    if not found.is_floating_point():
        return found == expected
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 2e-3}.get(found.dtype, 1e-4)
    expected = expected.to(found.dtype).double()
    # Terms that were stored in 16 bits may cancel, which leaves an error of their own size.
    scale = expected.nan_to_num(0, 0, 0).abs().mean().clamp(min=1).nan_to_num(1).item()
    floor = tolerance / 2 * (min(scale, 10) if found.itemsize == 2 else 1)
    return torch.isclose(found.double(), expected, tolerance, floor, equal_nan=True)


def assert_values(found, expected, finer):
    """Fewer roundings than eager's may bring an element nearer to float64's result."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    is_right = is_close(found, expected)
    if finer is not None and finer.shape == found.shape:
        is_right |= is_close(found, finer)
    assert is_right.all(), f"{found[~is_right][:5]} should be {expected[~is_right][:5]}"


def layout(result, tensors):
    memory = result.untyped_storage().data_ptr()
    shared = [each.untyped_storage().data_ptr() == memory for each in tensors]
    return [s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1], any(shared)


def without_ties(x):
    """Distinct values in the same order, since PyTorch may order equal ones in any way."""
    ranks = x.detach().flatten().argsort(stable=True).argsort().view(x.shape)
    distinct = (ranks + 0x3000).short().view(x.dtype) if x.itemsize == 2 else ranks.to(x.dtype)
    return distinct.requires_grad_(x.requires_grad)


def check(info, sample):
    if info.name in ("topk", "sort", "argsort", "msort") and not sample.kwargs.get("stable"):
        sample.input = without_ties(sample.input)
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    tensors = [leaves[n] for n in places]

    def function(*given):
        own = dict(enumerate(leaves)) | dict(zip(places, given, strict=True))
        first, args, kwargs = pytree.tree_unflatten(list(own.values()), tree)
        results = pytree.tree_leaves(info.op(first, *args, **kwargs))
        # A view is only index arithmetic once a kernel reads it.
        return results + [each * 3 for each in results if info.name in VIEWS]

    def copies(kind=lambda t: t.dtype):  # some ops update their running statistics
        return [t.to(kind(t), copy=t.ndim == 1) for t in tensors]

    has_gradients = not any(name in info.name for name in UNSPECIFIED)
    given = copies()
    try:
        expected, gradients = run(function, given, has_gradients)
        with enable_python_dispatcher():  # what AOTAutograd alone cannot do is not ours to answer
            traced, _ = run(
                aot_function(function, lambda graph, _: graph), lent := copies(), has_gradients
            )
    except Exception:
        return False
    finer = [None] * len(expected + list(gradients))
    with contextlib.suppress(RuntimeError):  # as when a sample names its dtype
        widened = copies(lambda t: torch.float64 if t.is_floating_point() else t.dtype)
        finer = pytree.tree_leaves(run(function, widened, has_gradients))
    ours = copies()
    found, found_gradients = run(compiled(function), ours, has_gradients)
    for a, b, c in zip(found, expected, traced, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        wanted = layout(c, lent) if "dropout" in info.name else layout(b, given)  # the trace copies
        assert not a.numel() or layout(a, ours) == wanted
    if has_gradients:
        for each in zip([*found, *found_gradients], [*expected, *gradients], finer, strict=True):
            assert_values(*each)
    return True


@pytest.mark.parametrize(
    ("name", "dtype"), CASES if IS_FULL else random.Random(0).sample(CASES, 40), ids=str
)
def test_an_op_agrees_with_eager_on_its_samples(name, dtype, device):
    info = INFOS[name]
    if dtype not in info.supported_dtypes(device):
        pytest.skip(f"PyTorch has no {dtype} {name} on {device}")
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # which is on by default
    with warnings.catch_warnings(action="ignore"), exact:
        samples = list(enumerate(info.sample_inputs(device, dtype, requires_grad=has_gradients)))
        chosen = samples if IS_FULL else random.Random(name).sample(samples, min(len(samples), 3))
        checked = 0
        for number, sample in chosen:
            try:
                checked += check(info, sample)
            except Exception as error:
                error.add_note(f"sample {number}: {sample.summary()}")
                raise
    if not checked:
        pytest.skip("AOTAutograd itself traces none of these samples")
