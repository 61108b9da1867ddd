"""Once its sizes vary, a fused function still does what it did for its first sizes."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from compiler import fuse, ops


def test_a_size_that_is_kept_from_one_trace_has_its_old_value_in_the_next():
    kept = {}

    def scaled(x):
        return x * kept.setdefault("length", x.shape[0]) if x.shape[0] > 4 else x + 0

    fused = fuse(scaled)
    assert [fused(np.ones(length))[0] for length in (3, 8, 9, 10)] == [1, 8, 8, 8]


def test_two_fused_functions_may_share_a_cache_of_what_they_compute_from_sizes():
    scale = functools.cache(lambda length: length**-0.5)
    first, second = (fuse(lambda x: x * scale(x.shape[0])) for _ in range(2))
    for fused, length in [(first, 4), (first, 16), (first, 25), (second, 16), (second, 25)]:
        np.testing.assert_allclose(fused(np.ones(length)), length**-0.5)


def test_a_size_that_another_thread_reads_during_the_trace_is_guarded():
    with ThreadPoolExecutor(1) as pool:
        submit = pool.submit
        fused = fuse(lambda x: x * submit(float, x.shape[0]).result())
        assert [fused(np.ones(length))[0] for length in (3, 10, 11)] == [3, 10, 11]


def test_an_exception_that_holds_a_shape_can_be_printed():
    @fuse
    def short(x):
        if x.shape[0] > 4:
            raise ValueError(x.shape)
        return x + 1

    short(np.ones(3))
    with pytest.raises(ValueError, match=r"\(5,\)"):
        short(np.ones(5))


@pytest.mark.parametrize(
    "use",
    [
        copy.copy,
        lambda n: copy.deepcopy([1 / n])[0],
        lambda n: pickle.loads(pickle.dumps(n)),
        lambda n: pow(n, 2, 7),
        lambda n: n * 2**70 / 2**69,
        lambda n: n / 10**30,
    ],
)
def test_a_size_does_what_an_int_does(use):
    fused = fuse(lambda x: x * use(x.shape[0]))
    for length in (3, 10, 11):
        np.testing.assert_allclose(fused(np.ones(length)), use(length))


@pytest.mark.parametrize("view", [lambda x: x.reshape(-1), lambda x: x.contiguous()])
def test_dense_rows_give_a_view_even_after_rows_with_gaps(view, device):
    fused = fuse(view)
    for length, stride in [(5, 9), (17, 30), (18, 18), (19, 31), (20, 20)]:
        x = torch.randn(4, stride, device=device)[:, :length]
        result, wanted = fused(x), view(x)
        assert torch.equal(result, wanted)
        assert (result.data_ptr() == x.data_ptr()) == (wanted.data_ptr() == x.data_ptr())


def test_bounds_that_count_from_the_end_share_a_bucket(planned):
    fused, x = fuse(lambda x, k: x[:k] + x[-k:]), np.arange(2000.0)
    for k in range(-520, -540, -1):
        np.testing.assert_array_equal(fused(x, k), x[:k] + x[-k:])
    assert len(planned) == 1


def test_a_diagonal_that_comes_from_sizes_needs_no_plan_for_each_value(device, planned):
    causal = fuse(lambda x: ops.triu(x, x.shape[1] - x.shape[0] + 1))
    for keys in range(50, 60):
        x = torch.randn(5, keys, device=device)
        assert torch.equal(causal(x), x.triu(keys - 4))
    assert len(planned) == 2


def test_an_index_out_of_range_is_reported_with_the_size_in_that_call():
    look_up = fuse(lambda x, index: x[2:][index])
    for length in (50, 51):
        look_up(np.ones(length), np.array([0, 1]))
    with pytest.raises(IndexError, match="an axis of size 51 "):
        look_up(np.ones(53), np.array([0, 99]))
