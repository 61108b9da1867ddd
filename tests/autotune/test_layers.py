"""The `layers` suite, whose chains are also a seeded test of the whole backend."""

import copy
import csv
import functools

import pytest
import torch

from autotune.bench.contender import distance
from autotune.bench.layers.peers import matmuls_of
from autotune.measure.profile import KernelTime, with_bytes
from autotune.workloads import layers
from compiler import ops
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import H100
from compiler.pipeline import plan
from compiler.runtime.arguments import describe_call
from tests.torch_backend.comparing import strict


def test_a_name_always_gives_the_same_chain_and_a_seed_gives_every_kind():
    texts = [
        layers.make(name, "meta", False).description for name in layers.subjects_named("layers", 5)
    ]
    assert texts[7] == layers.make("layers_5_7", "meta", False).description
    assert len(set(texts)) == layers.CHAINS
    assert ["Conv" in each for each in texts] == [True, False] * (layers.CHAINS // 2)
    for word in ("bfloat16", "float32", "channels last", "with gradients", "ConvTranspose", "3d("):
        assert 5 <= sum(word in each for each in texts) <= 100


@pytest.mark.parametrize("number", range(24))
def test_a_chain_is_as_near_to_float64_as_eager_is(number, device, as_if_large):
    torch.compiler.reset()
    subject = layers.make(f"layers_3_{number}", device, is_small=True)
    x = subject.input
    gradient = torch.randn_like(copy.deepcopy(subject.module)(x))
    wide = x.detach().double().requires_grad_(x.requires_grad)
    exact = subject.step(copy.deepcopy(subject.module).double(), wide, gradient.double())
    ours, eager = (
        distance(subject.step(wrap(copy.deepcopy(subject.module)), x, gradient), exact)
        for wrap in (strict, lambda module: module)
    )
    assert ours <= max(3 * eager, 0.02 if x.itemsize == 2 else 2e-3 if x.is_cuda else 1e-4)


def test_the_distance_from_results_that_are_all_zero_is_absolute():
    assert distance([torch.tensor([3.0, 4.0])], [torch.zeros(2)]) == 5


def test_bench_lists_the_worst_programs_and_records_them(autotune):
    status, output, _ = autotune("bench", "layers_1_1", "--peer", "eager", "--rounds", 1)
    assert status == 0
    assert "worst programs" in output
    with open("results/host/layers.csv") as file:
        (row,) = csv.DictReader(file)
    assert "Softmax" in row["description"]
    assert float(row["eager_speed"]) == pytest.approx(
        float(row["eager_us"]) / float(row["fusetune_us"]), rel=1e-3
    )


@pytest.mark.parametrize(("kind", "matmuls"), [("lora_1b/training", 8), ("rope_8b/inference", 3)])
def test_a_blocks_bare_matmuls_are_those_of_eagers_step(kind, matmuls):
    subject = layers.make(f"blocks/{kind}", "cpu", is_small=True)
    bare = matmuls_of(functools.partial(subject.step, subject.module), [subject.input])
    with torch.profiler.profile() as profile:
        bare()
    assert [each.name for each in profile.events() if not each.cpu_parent] == ["aten::mm"] * matmuls


def test_bench_times_a_block_beside_its_matmuls(autotune):
    status, output, _ = autotune(
        "bench", "blocks/rope_1b/inference", "--peer", "eager", "--rounds", 1
    )
    assert (status, "matmuls" in output) == (0, True)
    with open("results/host/layers.csv") as file:
        (row,) = csv.DictReader(file)
    assert float(row["over_matmuls"]) == pytest.approx(
        float(row["fusetune_us"]) / float(row["matmuls_us"]), rel=1e-3
    )


def test_a_chain_can_be_explained_but_the_whole_suite_only_timed(autotune):
    assert "reduction" in autotune("explain", "layers_1_1")[1]
    status, _, messages = autotune("explain", "layers")
    assert (status, "name one chain" in messages) == (2, True)


def test_an_unknown_network_is_named(autotune):
    pytest.importorskip("timm")
    status, _, messages = autotune("bench", "timm/resnet51/inference", "--peer", "eager")
    assert (status, "timm has no model named resnet51" in messages) == (1, True)


def test_only_our_kernels_in_a_profile_get_their_bytes():
    specs = describe_call([torch.empty(1000, 250)]).arguments
    program = plan(trace(ops.tanh, specs).fusion, specs, H100, {}, bool).program
    timed = [KernelTime("theirs", 1.0), KernelTime("fused_tanh", 2.0)]
    assert [each.megabytes for each in with_bytes(timed, [program])] == [None, 2.0]


@pytest.mark.parametrize("name", ["alibi_512/inference", "padded_2048/training"])
def test_bench_times_attention_beside_sdpas_kernels(name, autotune):
    assert autotune("bench", f"attention/{name}", "--peer", "eager", "--rounds", 1)[0] == 0
    with open("results/host/layers.csv") as file:
        (row,) = csv.DictReader(file)
    assert row["cudnn_us"] == ""
    assert float(row["sdpa_speed"]) == pytest.approx(
        float(row["flash_us"]) / float(row["fusetune_us"]), rel=1e-3
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", layers.FLEX_KINDS)
def test_attentions_two_modules_agree(kind):
    subject = layers.make(f"attention/{kind}_512/inference", "cpu", is_small=True)
    assert subject.module is not subject.eager
    steps = (subject.step(each, subject.input) for each in (subject.module, subject.eager))
    assert distance(*steps) < 0.01
