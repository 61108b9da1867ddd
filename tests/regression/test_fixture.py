"""`fusion_benchmark` on real kernels. No assertion here depends on how fast they ran."""

import subprocess
import sys

import pytest

from tests.manual import blocks, commands

HEADER = """
import numpy as np, pytest, torch
from compiler import FusionDefinition, fuse, ops
add = fuse(lambda x, y: x + y)
x, y = (torch.arange(n * 64.0, device={device!r}).reshape(n, 64) % 7 for n in (32, 1))
"""
CALLS = """
def test_fuse(fusion_benchmark):
    assert torch.equal(fusion_benchmark(add, x, y=y), x + y)

@pytest.mark.parametrize("inputs", [(x, y), ([x, y],)], ids=["spread", "listed"])
def test_definition(fusion_benchmark, inputs):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.from_pytorch(x), fd.from_pytorch(y)))
    (result,) = fusion_benchmark(fd, *inputs)
    assert torch.equal(result, x + y)

def test_in_place(fusion_benchmark):
    with FusionDefinition() as fd:
        state = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(state, fd.from_pytorch(y)), alias_input=state)
    own = x.clone()
    fusion_benchmark(fd, own, y)
    assert torch.equal(own, x + y)

def test_view(fusion_benchmark):
    assert torch.equal(fusion_benchmark(fuse(lambda x: x.T), x), x.T)

def test_empty(fusion_benchmark):
    assert fusion_benchmark(add, x[:0], y).shape == (0, 64)

def test_product(fusion_benchmark):
    assert torch.equal(fusion_benchmark(fuse(lambda a, b: a @ b.T), x, x[:16]), x @ x[:16].T)

def test_integer_product(fusion_benchmark):
    result = fusion_benchmark(fuse(lambda a, b: a @ b.T), x.int(), y.int())
    assert torch.equal(result, (x @ y.T).int())

def test_params(fusion_benchmark):
    fusion_benchmark(add.with_params({0: {"block": 64}}), x, y)

def test_compiled_module(fusion_benchmark):
    import compiler.frontend.torch_backend
    norm = torch.nn.LayerNorm(64, device=x.device)
    compiled = torch.compile(norm, backend="fusetune")
    torch.testing.assert_close(fusion_benchmark(compiled, x), norm(x))

def test_step(fusion_benchmark):
    def step(x, y):
        add(x, y).sum().backward()
        return y.grad
    leaf = y.clone().requires_grad_()
    assert fusion_benchmark(step, x, leaf).tolist() == leaf.grad.tolist() == [[32] * 64]

def test_other_arrays(fusion_benchmark):
    module = __import__("cupy") if x.is_cuda else np
    a = module.arange(96, dtype="f4").reshape(8, 12)[::-1]
    assert (fusion_benchmark(fuse(lambda a: a @ a.T + 1), a) == a @ a.T + 1).all()
"""


def scale(factor):
    return lambda entry: entry["stats"].update(median=entry["stats"]["median"] * factor)


def test_each_kind_of_call_gives_its_result_and_an_entry(project, device):
    project.write(HEADER.format(device=device) + CALLS)
    assert project.run("--benchmark-disable").status == 0
    project.save()
    entries = project.entries()
    assert len(entries) == 12
    assert entries["test_integer_product"]["extra_info"]["limit"] == "copy"

    def amount(name, rate):
        return entries[name]["extra_info"][rate] * entries[name]["stats"]["median"]

    assert amount("test_fuse", "gigabytes_per_s") * 1e9 == pytest.approx((2 * 32 + 1) * 64 * 4)
    assert amount("test_compiled_module", "gigabytes_per_s") * 1e9 == pytest.approx(66 * 64 * 4)
    assert amount("test_product", "teraflop_per_s") * 1e12 == pytest.approx(2 * 32 * 16 * 64)
    (segment,) = entries["test_params"]["extra_info"]["segments"]
    assert (segment["scheduler"], segment["params"]["block"]) == ("pointwise", 64)
    assert entries["test_fuse"]["extra_info"]["device"].startswith("host") == (device == "cpu")


def test_it_is_compared_with_its_baseline(project, device):
    project.write(HEADER.format(device=device) + CALLS.partition("\n\n")[0])
    project.save()
    project.edit(scale(1e3))
    assert project.compare().status == 0
    project.edit(scale(1e-6))
    assert "is slower than in the baseline" in project.compare().failures["test_fuse"]
    project.edit(lambda entry: entry["extra_info"].update(device="NVIDIA T4"))
    assert "another device" in project.compare().failures["test_fuse"]


def test_the_manuals_example_is_saved_and_compared_by_its_commands(project):
    page = "docs/regressions.md"
    (project.path / "benchmarks").mkdir()
    project.write(*blocks(page, "py"), name="benchmarks/test_fusions")
    project.files.add("test_fusions")
    (_, *save), (_, *compare) = commands("".join(blocks(page, "sh")[:2]))
    assert project.run(*save).status == 0
    assert list(project.entries()) == ["test_bias_gelu[64]", "test_bias_gelu[2048]"]

    project.edit(lambda entry: entry["stats"].update(median=1000 * entry["stats"]["median"]))
    assert project.run(*compare).status == 0
    assert "test_bias_gelu[2048]" in (project.path / "speed.xml").read_text()
    (workflow,) = blocks(page, "yaml")
    assert set(workflow.split(".venv/bin/pytest")[1].split("- uses")[0].split()) == set(compare)


def test_anything_but_a_fusion_is_refused(project):
    project.write("def test_it(fusion_benchmark):\n    fusion_benchmark(abs, 1)")
    assert "takes a `fuse` function or a FusionDefinition" in project.run().failures["test_it"]


def test_the_plugin_imports_nothing_until_it_is_used():
    program = (
        "import pytest, sys; before = set(sys.modules); import fusetune.pytest_plugin;"
        "print(*sorted(set(sys.modules) - before))"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert imported.split() == ["fusetune", "fusetune.pytest_plugin"]
