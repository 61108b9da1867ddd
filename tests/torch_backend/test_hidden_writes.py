import pytest
import torch

from tests.torch_backend.comparing import assert_like_eager

aten = torch.ops.aten


def updating(op):
    return lambda x, mean, variance: op(x, mean, variance, 0.1)[0]


def by_keyword(x, mean, variance):
    statistics = {"running_var": variance, "running_mean": mean}
    return torch.batch_norm_update_stats(x, momentum=0.1, **statistics)[0]


def gathering(op, counts):
    return lambda x, mean, variance: op(x, x * 2, x.abs(), mean, variance, 0.1, 1e-5, counts(x))[0]


def whole(op):
    return lambda x, mean, variance: op(x, x[0], x[1], mean, variance, True, 0.1, 1e-5)[0]


def read_around(update, x, mean, variance):
    before = mean.sin()
    return update(x, mean, variance) + before, mean.sin() + variance


def of_its_own(update, x, mean, variance):
    return read_around(update, x, mean + 1, variance.clone())


def unused(update, x, mean, variance):
    update(x, mean, variance)
    return x + 1


def check(program, update, device):
    x, mean, variance = torch.rand(4, 16) + 3, torch.rand(16), torch.rand(16)
    arguments = (each.to(device) for each in (x, mean, variance))
    assert_like_eager(lambda *given: program(update, *given), *arguments)


@pytest.mark.parametrize("program", [read_around, of_its_own, unused])
@pytest.mark.parametrize(
    "update",
    [
        updating(torch.batch_norm_update_stats),
        updating(aten.batch_norm_update_stats),
        updating(aten.batch_norm_update_stats.default),
        by_keyword,
        whole(torch.native_batch_norm),
    ],
)
def test_running_statistics_change_where_eager_changes_them(program, update, device):
    check(program, update, device)


@pytest.mark.gpu
@pytest.mark.parametrize("program", [read_around, unused])
@pytest.mark.parametrize(
    "update",
    [
        gathering(torch.batch_norm_gather_stats, lambda x: 5),
        gathering(torch.batch_norm_gather_stats_with_counts, lambda x: x[:, 0] * 0 + 5),
        whole(torch.cudnn_batch_norm),
    ],
)
def test_so_do_those_of_the_ops_that_only_a_gpu_has(program, update):
    check(program, update, "cuda")
