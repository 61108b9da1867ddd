"""Finds and runs the compilers: NVRTC and ptxas for a GPU, and a C++ compiler for the host."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc

from compiler.errors import BuildError, ToolchainError
from compiler.runtime.build.processes import run_tethered

GET_CUDA = (
    'run `pip install ".[cuda13]"` in the fusetune folder, or ".[cuda12]" for an older driver'
)

_NOT_RUNNABLE = (126, 127)  # a shell's statuses for a command that is not executable, or not found

# For each part of CUDA whose headers CUTLASS includes: its name to pathfinder, and one header.
_HEADERS = {"cudart": "cuda_bf16.h", "cccl": "cuda/std/version", "nvcc": "crt/host_defines.h"}


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise ToolchainError(f"NVRTC was not found: {GET_CUDA}") from None
    return f"{major}.{minor}"


def find_ptxas() -> str | None:
    """The path of ptxas, from NVIDIA's wheel if that is installed, else from the toolkit."""
    found = pathfinder.find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")
    return None if found is None else str(found)


def cuda_headers() -> list[Path]:
    """The CUDA include folders that CUTLASS needs, from wheels, a toolkit or a mix of both."""
    folders = [
        Path(each) for each in map(pathfinder.find_nvidia_header_directory, _HEADERS) if each
    ]
    if ptxas := find_ptxas():
        toolkit = Path(ptxas).resolve().parents[1] / "include"
        folders += filter(Path.is_dir, [toolkit, toolkit / "cccl"])
    for header in _HEADERS.values():
        if not any((folder / header).is_file() for folder in folders):
            raise ToolchainError(f"CUTLASS needs CUDA's {header}, which was not found: {GET_CUDA}")
    return list(dict.fromkeys(folders))


def find_cxx() -> list[str]:
    """The command for the C++ compiler: `CXX` if it is set, or else one on the PATH."""
    chosen = os.environ.get("CXX", "").strip()
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(command[0]):
            return [found, *command[1:]]
    where = f"CXX names {chosen!r}, which does not exist" if chosen else "none is on PATH"
    raise ToolchainError(
        f"a C++ compiler is needed, and {where}: install g++ or clang++, or point CXX at one"
    )


@functools.cache
def version_of(*command: str) -> str:
    return _run([*command, "--version"]).strip()


def cxx_version() -> str:
    return version_of(*find_cxx()).partition("\n")[0]


def run_nvrtc(source: str, name: str, flags: Sequence[str]) -> bytes:
    """Compiles CUDA C++, to a cubin for an `sm_` architecture or to PTX for a `compute_` one."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def read(part: str) -> bytes:
        content = bytes(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return content

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))[0]:
            raise BuildError(f"NVRTC could not build {name}:\n{read('ProgramLog')[:-1].decode()}")
        is_virtual = any(flag.startswith("--gpu-architecture=compute_") for flag in flags)
        return read("PTX")[:-1] if is_virtual else read("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build_file(
    command: Sequence[str],
    source: str,
    file_name: str,
    environment: Mapping[str, str] | None = None,
) -> bytes:
    """Runs a compiler on `source`, saved as `file_name`, and returns the file that it builds."""
    try:
        with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
            source_path, built_path = Path(folder, file_name), Path(folder, "built")
            source_path.write_text(source)
            _run([*command, str(source_path), "-o", str(built_path)], environment)
            return built_path.read_bytes()
    except OSError as error:
        raise BuildError(f"cannot build in a temporary folder ({error}): set TMPDIR") from None


def _run(command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    try:
        result = run_tethered(command, environment)
    except OSError as error:  # no memory for another process, for one
        raise BuildError(f"the compiler {command[0]} could not be started: {error}") from None
    if result.returncode in _NOT_RUNNABLE:
        raise ToolchainError(f"the compiler {command[0]} cannot be run: {result.stderr.strip()}")
    if result.returncode != 0:
        is_killed = not 0 < result.returncode < 128
        ending = "was killed" if is_killed else f"failed with status {result.returncode}"
        raise BuildError(f"the compiler {command[0]} {ending}\n{result.stderr[-4000:]}".strip())
    return result.stdout
