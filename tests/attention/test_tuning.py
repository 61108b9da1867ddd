"""The tuner's candidates for attention, among which are PyTorch's own kernels."""

import csv
import json
import math
from pathlib import Path

import pytest
import torch

from compiler import fuse, ops
from compiler.errors import ScheduleError
from tests.attention.references import assert_near, in_attention_kernels, operands, sdpa

LIBRARY = {"kernel": "library"}


def scores(q, k):
    return q @ k.mT * 0.25


def by_hand(q, k, v):
    is_hidden = ops.iota(q.shape[2])[:, None] < ops.iota(k.shape[2])
    mixed = ops.softmax(ops.where(is_hidden, -math.inf, scores(q, k)), -1) @ v
    return mixed.permute(0, 2, 1, 3).reshape(2, 70, -1)


def test_pytorchs_kernel_gives_the_programs_layout(device):
    q, k, v = operands(device, 70, 70)
    expected = sdpa(q, k, v, is_causal=True, scale=0.25).transpose(1, 2).flatten(2)
    assert_near(in_attention_kernels(by_hand, q, k, v, params=LIBRARY), expected)


def test_grouped_and_transposed_operands_are_copied_for_it(device):
    q, k, v = operands(device, heads=4)
    found = in_attention_kernels(ops.attention, q, k.mT.contiguous().mT, v, params=LIBRARY)
    assert_near(found, sdpa(q, k, v))


def test_another_librarys_arrays_run_the_same_parameters():
    qkv = operands("cpu", 70, 70, dtype=torch.half)
    found = fuse(by_hand).with_params({0: LIBRARY})(*(each.numpy() for each in qkv))
    expected = sdpa(*qkv, is_causal=True, scale=0.25).transpose(1, 2).flatten(2)
    assert_near(torch.from_numpy(found), expected)


def shifted(q, k, v):
    return ops.attention(q, k, v, ops.iota(70)[:, None] + 1 >= ops.iota(70))


def with_a_sink(q, k, v):
    terms = ops.exp((own := scores(q, k)) - ops.max(own, -1, True))
    return terms @ v / (ops.sum(terms, -1, True) + 1)


@pytest.mark.parametrize(
    ("function", "reason"), [(shifted, "no mask but a causal one"), (with_a_sink, "only a forward")]
)
def test_it_refuses_what_it_would_compute_differently(function, reason):
    with pytest.raises(ScheduleError, match=reason):
        fuse(function).with_params({0: LIBRARY})(*operands("cpu", 70, 70))


SCRIPT = """
import torch
from compiler import fuse, ops
q = torch.randn(1, 2, 40, 16, dtype=torch.bfloat16, device="{}")
fuse(lambda q, k, v: ops.attention(q, k, v, is_causal=True))(q, q + 1, q * 2)
"""


def test_the_tuner_times_both_kinds_of_kernel(autotune, device):
    Path("script.py").write_text(SCRIPT.format(device))
    assert autotune("run", "script.py", "--trials", 5 if device == "cuda" else 3)[0] == 0
    (path,) = Path("results").glob("*/trials/*.csv")
    rows = [*csv.DictReader(path.read_text().splitlines())]
    assert all(each["time_us"] for each in rows)
    assert {json.loads(each["params"]).get("kernel") for each in rows} == {None, "library"}
