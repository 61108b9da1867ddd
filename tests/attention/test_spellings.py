"""Which programs become an attention op, and what the others are told."""

import pytest
import torch

from compiler import DataType, FusionDefinition, fuse, ops
from compiler.errors import DTypeError, ProgramError, ShapeError
from tests.attention.references import assert_near, in_attention_kernels, operands, sdpa, wide


def scores(q, k):
    return q @ k.mT * 0.25


def divided_last(q, k, v):
    terms = ops.exp((own := scores(q, k)) - ops.max(own, -1, True))
    return terms @ v / ops.sum(terms, -1, True)


def transposed(q, k, v):
    return (v.mT @ ops.softmax(scores(k, q), 2)).mT


def flattened(q, k, v):
    weights = ops.softmax((q * 0.5).reshape(4, 70, 32) @ k.reshape(4, 90, 32).mT / 2, -1)
    return (weights @ v.reshape(4, 90, 32)).reshape(2, 2, 70, 32)


def by_logsumexp(q, k, v):
    peak = ops.max(own := scores(q, k).to(DataType.Float), -1, True)
    return ops.exp(own - (peak + ops.log(ops.sum(ops.exp(own - peak), -1, True)))).to(v.dtype) @ v


@pytest.mark.parametrize("function", [divided_last, transposed, flattened, by_logsumexp])
def test_a_softmax_between_two_matmuls_is_attention(function, device):
    qkv = operands(device)
    assert_near(in_attention_kernels(function, *qkv), sdpa(*qkv, scale=0.25))


def test_heads_that_the_program_repeats_are_read_in_place(device):
    def repeated(x):
        return ops.expand(x[:, :, None], [2, 2, 3, 90, 32]).reshape(2, 6, 90, 32)

    def function(q, k, v):
        return ops.softmax(scores(q, repeated(k)), -1) @ repeated(v)

    qkv = operands(device, heads=6)
    assert len(fuse(function).explain(*qkv).segments) == 1
    assert_near(in_attention_kernels(function, *qkv), sdpa(*qkv, scale=0.25))


def with_probabilities(q, k, v):
    return (weights := ops.softmax(scores(q, k), -1)) @ v, weights


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (with_probabilities, {}, "the program keeps its probabilities"),
        (lambda *qkv: with_probabilities(*qkv)[:1], {"width": 264}, "at most 256 fit"),
        (lambda *qkv: with_probabilities(*qkv)[:1], {"dtype": torch.double}, "takes no float64"),
    ],
)
def test_explain_says_why_attention_is_not_fused(function, options, reason, device):
    q, k, v = qkv = operands(device, 20, 24, **options)
    assert reason in str(fuse(function).explain(*qkv))
    expected = sdpa(q, k, v, scale=0.25).to(q.dtype)
    torch.testing.assert_close(fuse(function)(*qkv)[0], expected, atol=0.1, rtol=0.05)


def test_a_definition_takes_its_options_as_arguments(device):
    with FusionDefinition() as fd:
        q, k, v = (fd.define_tensor([-1] * 4, dtype=DataType.BFloat16) for _ in range(3))
        is_causal, scale = (
            fd.define_scalar(None, dtype=t) for t in (DataType.Bool, DataType.Double)
        )
        for each in fd.ops.sdpfa_fwd(q, k, v, is_causal=is_causal, scale=scale)[:2]:
            fd.add_output(each)
    qkv = [each.contiguous() for each in operands(device)]
    for options in ({"is_causal": True, "scale": 0.1}, {"is_causal": False, "scale": -0.3}):
        output, logsumexp = fd.execute([*qkv, *options.values()])
        assert_near(output, sdpa(*qkv, **options))
    query, key, _ = wide(qkv)
    assert_near(logsumexp, (query @ key.mT * -0.3).logsumexp(-1))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda q, k, v: ops.attention(q, k[..., :16], v), ShapeError, "as wide as its queries"),
        (lambda q, k, v: ops.attention(q[:, :3], k, v), ShapeError, "no multiple"),
        (lambda q, k, v: ops.attention(q, k, v, ops.iota(90)), DTypeError, "bool or floating"),
        (lambda q, k, v: ops.attention(q, k, v, dropout_p=2), ProgramError, "from 0 to 1"),
    ],
)
def test_bad_operands_are_named(function, error, message):
    with pytest.raises(error, match=message):
        fuse(function)(*operands("cpu", heads=4))
