"""The kernel's tiles, its sums, and the GPUs that it builds for."""

from dataclasses import replace

import pytest
import torch

from autotune.workloads import quantized
from compiler import counters, fuse, ops
from compiler.errors import ScheduleError
from compiler.heuristics.choose import by_name, by_rule
from compiler.heuristics.problem import H100, Target
from compiler.heuristics.schedulers.matmul import mma_costs
from compiler.runtime.build.recipes import cubin_recipe
from tests.matmul_cutlass.running import assert_exact, dense, matrix, product_of
from tests.matmul_mma.running import A100, SLICED, SQUARE, TILES, explained, run_mma, tile
from tests.tensors import problem_for, randn

RTX_5090 = Target("RTX 5090", "sm_120", 170, 96 * 2**20, 99 * 1024)


def product(a, b):
    return a @ b


def biased(a, b, bias):
    return ops.linear(a, b.T, bias)


@pytest.mark.parametrize("params", TILES, ids=lambda each: "-".join(map(str, each.values())))
def test_more_steps_than_stages_and_more_tiles_than_a_band(params, device):
    m = 9 * params["tile_n" if params.get("swap_operands") else "tile_m"] + 8
    a = matrix(m, 6 * params["tile_k"] + 8, "N", device=device)
    b, bias = matrix(a.shape[1], 88, device=device), dense(88, device=device)
    assert_exact(run_mma(biased, a, b, bias, params=params), product_of(a, b, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("usual", mma_costs.TILES, ids=str)
def test_each_tile_of_the_tuner(usual):
    a, b = matrix(520, 2104, device="cuda"), matrix(2104, 264, "N", device="cuda")
    params = vars(usual) | {"kernel": "mma", "cluster_k": 2}
    assert_exact(run_mma(product, a, b, params=params), product_of(a, b))


@pytest.mark.parametrize(
    "parts", [{"split_k": 5}, {"cluster_k": 4}, {"split_k": 2, "cluster_k": 3}]
)
def test_a_split_k_gives_the_same_bits_each_time(parts, device):
    a, b = (randn(*shape, dtype=torch.half, device=device) for shape in [(24, 1000), (1000, 40)])

    def wide(a, b):
        return ops.sum(a.to(torch.float32)[:, :, None] * b.to(torch.float32)[None], [1])

    first, *others = (run_mma(wide, a, b, params=SLICED | parts) for _ in range(4))
    assert all(torch.equal(first, each) for each in others)
    torch.testing.assert_close(first, (a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("layout", ["TN", "TT", "NT", "NN"])
def test_the_host_and_a_gpu_agree(layout, dtype):
    """The source is the same, so a wrong fragment layout on the host would give other values."""
    for params in TILES[:5]:
        a, b = matrix(72, 136, layout[0], dtype), matrix(136, 88, layout[1], dtype)
        on_gpu = a.cuda(), b.cuda()
        assert (
            explained(product, a, b, params=params).source
            == explained(product, *on_gpu, params=params).source
        )
        assert_exact(
            run_mma(product, *on_gpu, params=params).cpu(), run_mma(product, a, b, params=params)
        )


def test_infinities_and_nan_reach_only_their_own_rows_and_columns(device):
    a, b = dense(20, 40, device=device), dense(40, 24, device=device)
    a[3, 39], b[0, 5] = torch.inf, torch.nan
    expected = product_of(a, b).bfloat16()
    torch.testing.assert_close(run_mma(product, a, b), expected, rtol=0, atol=0, equal_nan=True)


def test_other_sizes_share_the_kernel(device):
    def run(m, n, k):
        a, b = dense(m, k, device=device), dense(k, n, device=device)
        assert_exact(run_mma(product, a, b), product_of(a, b))

    run(40, 24, 56)
    before = counters().compiles
    run(77, 136, 200)
    assert counters().compiles == before


@pytest.mark.gpu
def test_indices_past_2_31():
    a = torch.zeros(2**18 + 8, 8192, dtype=torch.bfloat16, device="cuda")
    a[-24:], b = dense(24, 8192), dense(8192, 16, device="cuda")
    result = run_mma(lambda a, b: -a @ b, a, b)
    assert_exact(result[-24:], product_of(-a[-24:], b))
    assert_exact(run_mma(product, a, b), -result)
    assert not result[:-24].any()


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [{}, {"split_k": 2}, {"cluster_k": 2}], ids=str)
def test_layers_that_start_early_wait_for_their_operands(parts):
    x, order = dense(4000, 512, device="cuda"), torch.randperm(512, device="cuda")
    shuffle, result = torch.eye(512, dtype=torch.bfloat16, device="cuda")[order], x
    layer = fuse(ops.linear).with_params({0: SQUARE | parts})
    for _ in range(6):
        result = layer(result, shuffle)
    for _ in range(6):
        x = x[:, order]
    assert_exact(result, x)


@pytest.mark.parametrize("target", [H100, A100, RTX_5090], ids=lambda each: each.arch)
def test_the_rules_kernel_builds_for_sm_80_and_later(target):
    weights = dense(14336, 1, dtype=torch.int8).expand(-1, 512).contiguous()
    for function, arguments in [
        (quantized.per_group, (dense(16, 512), weights, dense(14336, 4))),
        (lambda a, b: ops.gelu(ops.sin(a) @ b), (dense(33, 5001), dense(5001, 72))),
    ]:
        choice = by_rule(problem_for(function, *arguments, target=target))
        kernel, *_ = choice.program.kernels
        assert kernel.multiplier.startswith("mma.sync")
        assert kernel.shared_bytes <= target.shared_bytes
        assert cubin_recipe(kernel, target.arch).content().startswith(b"\x7fELF")


@pytest.mark.parametrize("dims", [[0], [1]], ids=["columns", "rows"])
def test_an_epilogue_that_reduces_builds(dims, fewest_segments):
    def program(a, b):
        return ops.max(a @ b, dims)

    problem = problem_for(program, dense(300, 72), dense(72, 200), target=A100)
    kernel, _ = by_name(problem, "matmul", SQUARE).program.kernels
    assert "finish_in_strips" in kernel.source
    assert cubin_recipe(kernel, A100.arch).content().startswith(b"\x7fELF")


def test_a_block_tile_alone_is_completed():
    a, b = dense(100, 64), dense(64, 90)
    manual = {"tile_m": 80, "tile_n": 56}
    params = explained(product, a, b, params=manual).params
    assert params.items() >= (manual | {"kernel": "mma", "swap_operands": 0}).items()
    assert_exact(run_mma(product, a, b, params=manual), product_of(a, b))


@pytest.mark.parametrize(
    ("params", "target", "reason"),
    [
        (SQUARE | {"warp_m": 48}, H100, "48 does not divide 64"),
        (tile((256, 256, 64), (32, 32, 64)), H100, "2,048 threads"),
        (tile((128, 128, 64), (128, 64, 64)), H100, "256 accumulators"),
        (tile((128, 128, 128), (64, 64, 128), 3), A100, "196,608 bytes of shared memory"),
        (SQUARE | {"cluster_k": 2}, A100, "has no thread-block clusters"),
        (SQUARE | {"tile_k": 48}, H100, "tile_k must be one of"),
        (SQUARE | {"raster": "auto"}, H100, "the parameters are"),
        ({"kernel": "wgmma"}, H100, "kernel must be one of .*'mma'"),
        ({"kernel": "cutlass"}, A100, "need a Hopper GPU"),
        ({"kernel": "reduction"}, H100, "M or N must be at most 8"),
        (SQUARE, replace(H100, has_mma=False), "needs sm_80 or later"),
    ],
)
def test_parameters_that_cannot_work_are_refused_before_any_build(params, target, reason):
    problem = problem_for(product, dense(64, 64), dense(64, 64), target=target)
    with pytest.raises(ScheduleError, match=reason):
        by_name(problem, "matmul", params)
