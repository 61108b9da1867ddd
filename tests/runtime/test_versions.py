"""A GPU, a driver, an NVRTC and a ptxas that do not suit each other."""

import sys
from types import SimpleNamespace

import pytest

from autotune import doctor
from compiler import ops
from compiler.errors import ToolchainError
from compiler.heuristics.choose import by_name
from compiler.heuristics.problem import Target
from compiler.runtime.build import background, recipes, versions
from compiler.runtime.build.cache import Recipe
from tests.matmul_cutlass.running import PINGPONG, dense
from tests.tensors import problem_for


@pytest.fixture
def machine(monkeypatch):
    def pretend(driver="13.0", nvrtc="13.0", ptxas="13.0", arch="sm_90a"):
        def device(_):
            versions.check_gpu(arch)
            return SimpleNamespace(target=Target("a GPU", arch))

        for module in (versions, doctor):
            monkeypatch.setattr(module, "why_no_gpu", lambda: None)
            monkeypatch.setattr(module, "driver_version", lambda: driver)
            monkeypatch.setattr(module, "nvrtc_version", lambda: nvrtc)
        monkeypatch.setattr(doctor, "gpu_count", lambda: 1)
        monkeypatch.setattr(doctor, "cuda_device", device)
        monkeypatch.setattr(versions, "find_ptxas", lambda: ptxas and "/cuda/ptxas")
        monkeypatch.setattr(versions, "version_of", lambda _: f"tools, release {ptxas}, V{ptxas}.1")
        versions.check_nvrtc.cache_clear()

    yield pretend
    versions.check_nvrtc.cache_clear()


@pytest.mark.parametrize(
    ("parts", "unfit", "advice"),
    [
        ({}, [], ""),
        ({"driver": "12.4", "ptxas": "13.0"}, ["NVRTC"], 'pip install ".[cuda12]"'),
        ({"arch": "sm_70"}, ["GPU", "NVRTC"], "needs sm_75 or later"),
        ({"arch": "sm_990"}, ["NVRTC"], "cannot build for sm_990"),
        ({"driver": "11.8"}, ["GPU", "NVRTC"], "install one for CUDA 12"),
        ({"ptxas": "12.4"}, ["ptxas"], "the driver assembles them"),
        ({"nvrtc": "12.9", "driver": "12.4", "ptxas": "12.4"}, ["ptxas"], "driver is too old"),
    ],
)
def test_doctor_compares_the_parts_and_says_what_to_install(machine, parts, unfit, advice):
    machine(**parts)
    findings = [e for e in doctor.examine() if e.name in ("GPU", "NVRTC", "ptxas") and not e.found]
    assert [each.name for each in findings] == unfit
    assert all(advice in each.detail for each in findings)


@pytest.fixture
def gemm(empty_home):
    problem = problem_for(lambda x, w: ops.relu(ops.linear(x, w)), dense(512, 64), dense(384, 64))
    return by_name(problem, "matmul", PINGPONG).program.kernels[0]


@pytest.mark.parametrize("ptxas", [None, "12.4"])
def test_ptx_for_the_driver_is_never_taken_for_machine_code(machine, gemm, ptxas):
    machine()
    assert recipes.gemm_recipe(gemm).suffix == ".cubin"
    machine(ptxas=ptxas)
    assert recipes.gemm_recipe(gemm).suffix == ".jit"


def test_cutlass_is_not_chosen_where_nothing_can_assemble_it(machine, gemm, monkeypatch):
    monkeypatch.setattr(Recipe, "cached", lambda recipe: recipe.suffix == ".ptx" or None)
    machine()
    assert background.is_cached(gemm.mainloop)
    machine(nvrtc="12.9", driver="12.4", ptxas="12.4")
    assert not background.is_cached(gemm.mainloop)
    assert "/cuda/ptxas is of CUDA 12.4, and NVRTC of 12.9" in background.outlook(gemm.mainloop)
    with pytest.raises(ToolchainError, match="pip install"):
        recipes.gemm_recipe(gemm)


@pytest.mark.parametrize(("built_for", "release"), [("12.9", (12, 9)), (None, ())])
def test_pytorchs_cuda_is_known_before_it_is_imported(built_for, release, tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError")
    (tmp_path / "torch/version.py").write_text(f"cuda = {built_for!r}")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "torch", raising=False)
        assert versions.cuda_of_pytorch() == release
