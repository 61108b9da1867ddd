import numpy as np
import pytest
import scipy.stats
import torch

from compiler import DataType, FusionDefinition, fuse, ops
from compiler.ir import reference


def test_philox_gives_its_authors_known_answers():
    """From the test vectors of Random123, for Philox4x32-10."""
    cases = [
        ([0] * 4, (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            (0xA4093822, 0x299F31D0),
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ]
    for counter, key, expected in cases:
        words = reference.philox(np.array(counter, np.uint64)[:, None], key)
        assert [int(word[0]) for word in words] == expected


def test_a_seed_and_an_offset_fix_the_values_whatever_the_schedule(device):
    with FusionDefinition() as fd:
        seed, offset = fd.define_vector(2)
        fd.add_output(fd.ops.uniform(0, 1, [37, 21], rng_seed=seed, rng_offset=offset))
    assert fd.execute([0, 0], device=device)[0][0, 0].item() == (0x6627E8D5 >> 8) / 2**24
    (first,) = fd.validate([-(2**40), 2**35], device=device)
    (again,) = fd.execute([-(2**40), 2**35], device=device, params={0: {"vector": 1}})
    (other,) = fd.execute([-(2**40), 2**35 + 1], device=device)
    assert torch.equal(first, again)
    assert (first != other).all()


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double])
def test_the_distributions_are_the_named_ones(dtype, device):
    with FusionDefinition() as fd:
        stream = {"rng_seed": 7, "rng_offset": 0, "dtype": dtype}
        fd.add_output(fd.ops.uniform(-1.0, 3.0, [50_000], **stream))
        fd.add_output(fd.ops.normal(2.0, 0.5, [50_000], **stream))
    flat, bell = (each.cpu().numpy() for each in fd.validate([], device=device))
    assert scipy.stats.kstest(flat, scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(bell, scipy.stats.norm(2, 0.5).cdf).pvalue > 0.01


def test_a_narrow_float_never_rounds_up_to_the_bound(device):
    draws = fuse(ops.rand_like)(torch.empty(50_000, dtype=torch.bfloat16, device=device))
    assert draws.dtype == torch.bfloat16
    assert 0.99 < draws.max() < 1


def test_each_call_and_each_op_draws_afresh_and_manual_seed_replays(device):
    def noise(x):
        return ops.rand_like(x), ops.rand_like(x), ops.randn_like(x)

    x = torch.empty(100, device=device)
    torch.manual_seed(3)
    first, second = fuse(noise)(x), fuse(noise)(x)
    assert len({tuple(each.tolist()) for each in (*first, *second)}) == 6
    torch.manual_seed(3)
    torch.testing.assert_close(fuse(noise)(x), first, rtol=0, atol=0)


def test_numpys_seed_replays_for_its_arrays():
    noise, draws = fuse(ops.rand_like), []
    for seed in (1, 2, 1):
        np.random.seed(seed)
        draws.append(noise(np.empty(8, np.float32)).tolist())
    assert draws[0] == draws[2] != draws[1]


def test_dropout_before_a_broadcast_draws_once_for_each_of_its_own_elements(device):
    @fuse
    def program(x, y):
        kept = ops.where(ops.rand_like(x) < 0.5, x, 0)
        return kept[:, None] + y, ops.sum(kept[None] * y.T, 0), kept

    x, y = torch.ones(200, device=device), torch.zeros(200, 9, device=device)
    spread, _, kept = program(x, y)
    assert 60 < kept.sum() < 140
    torch.testing.assert_close(spread, kept[:, None].expand(200, 9))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    noise, x = fuse(ops.rand_like), torch.empty(64, device="cuda")
    noise(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = noise(x)
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(result.tolist()))
    assert len(draws) == 3
