import ctypes
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from compiler import FusionError, counters, fuse

X = np.arange(4, dtype=np.float32)
PROGRAM = """
import sys, numpy, compiler
assert not {"torch", "cupy", "optuna", "pandas"} & set(sys.modules)
assert compiler.fuse(lambda x: x * 3)(numpy.ones(4)).tolist() == [3] * 4
print(compiler.counters().compiles)
"""


def compiles_in_new_processes(count=1):
    command = [sys.executable, "-c", PROGRAM]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    return sum(int(process.communicate()[0]) for process in processes)


def test_of_many_processes_one_builds_and_later_ones_build_nothing(empty_home):
    assert compiles_in_new_processes(6) == 1
    assert compiles_in_new_processes() == 0


def test_a_truncated_kernel_is_built_again(empty_home):
    compiles_in_new_processes()
    (library,) = empty_home.glob("kernels/*/*.so")
    library.write_bytes(library.read_bytes()[:2000])
    assert compiles_in_new_processes() == 1


def test_another_constant_is_another_kernel(empty_home):
    assert fuse(lambda x: x + 1.5)(X).tolist() == [1.5, 2.5, 3.5, 4.5]
    assert fuse(lambda x: x + 2.5)(X).tolist() == [2.5, 3.5, 4.5, 5.5]


def test_a_home_that_cannot_be_written_gives_a_warning_and_still_works(empty_home):
    empty_home.write_text("a file, where a folder should be")
    with pytest.warns(UserWarning, match="cannot write the kernel cache"):
        assert fuse(lambda x: x * 5)(X).tolist() == [0, 5, 10, 15]


def test_explain_builds_and_launches_nothing(empty_home):
    before = counters()
    assert "__global__" in fuse(lambda x: x * 7).explain(X).segments[0].source
    assert counters() == before
    assert not empty_home.exists()


@pytest.mark.parametrize(("variable", "value"), [("CXX", "/no/such/compiler"), ("PATH", "")])
def test_a_missing_compiler_is_named(monkeypatch, variable, value):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(FusionError, match=r"a C\+\+ compiler is needed.*install g\+\+"):
        fuse(lambda x: x * 9)(X)


def test_a_full_disk_gives_a_warning_and_still_works(empty_home, monkeypatch):
    write, is_full_everywhere = Path.write_bytes, False

    def filling(path, content):
        if path.is_relative_to(empty_home) or is_full_everywhere:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    before = counters().compiles
    with pytest.warns(UserWarning, match=r"cannot write the kernel cache .*No space left"):
        results = [fuse(lambda x: x * 11)(X).tolist() for _ in range(2)]
    assert (results, counters().compiles) == ([[0, 11, 22, 33]] * 2, before + 1)
    is_full_everywhere = True
    with pytest.raises(FusionError, match=r"nor a temporary folder .*FUSETUNE_HOME"):
        fuse(lambda x: x * 13)(X)


def test_kernels_run_from_a_disk_that_is_mounted_noexec(empty_home, monkeypatch):
    load = ctypes.CDLL

    def refusing(name):
        if Path(name).resolve().is_relative_to(empty_home):
            raise OSError(f"{name}: failed to map segment from shared object")
        return load(name)

    monkeypatch.setattr(ctypes, "CDLL", refusing)
    assert fuse(lambda x: x * 17)(X).tolist() == [0, 17, 34, 51]
    assert fuse(lambda x: x * 19)(X).tolist() == [0, 19, 38, 57]
