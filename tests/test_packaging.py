"""What users install holds all that the checkout has, and runs far from it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.manual import ROOT, blocks

PACKAGES = ("compiler", "autotune", "fusetune")


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    found = (path for name in PACKAGES for path in (folder / name).rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


def copy_of_the_project(folder):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_a_wheel(project, pip):
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", project.parent, project)
    (wheel,) = project.parent.glob("fusetune-*-py3-none-any.whl")
    return wheel


def as_a_git_url(project, pip):
    git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *words)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_a_wheel, as_a_git_url])
def test_an_install_is_whole_and_runs_the_demo_and_the_readme(package, tmp_path, untuned_home):
    # It borrows this environment's dependencies, but not its link to the checkout.
    venv.create(environment := tmp_path / "environment", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, project = environment / "bin/python", copy_of_the_project(tmp_path / "project")
    pip = sys.executable, "-m", "pip", "--python", python
    options = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    run(*pip, "install", *options, package(project, pip))
    shutil.rmtree(project)

    assert files_in(site) == files_in(ROOT)
    assert {Path(name, "py.typed") for name in PACKAGES} <= files_in(site)
    assert "Apache License" in next(site.glob("fusetune-*/licenses/LICENSE")).read_text()

    (elsewhere := tmp_path / "elsewhere").mkdir()
    example = blocks("README.md", "python")[0] + "import compiler\nprint(compiler.__file__)\n"
    (elsewhere / "example.py").write_text(example)
    *account, origin = run(python, "example.py", cwd=elsewhere).splitlines()
    assert (account[1], Path(origin)) == ("segment 0: pointwise", site / "compiler/__init__.py")
    demo = environment / "bin/autotune", "run", "demo", "--trials", "2", "--json"
    assert len(json.loads(run(*demo, cwd=elsewhere))["winners"]) == 4
