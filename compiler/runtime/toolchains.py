"""The three compilers: NVRTC and a C++ compiler for generated kernels, and nvcc for CUTLASS."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc

from compiler.codegen.kernel import Kernel
from compiler.errors import BuildError, ToolchainError
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop, include_directory
from compiler.matmul_cutlass.splice import splice
from compiler.runtime.cache import Recipe

# Left to contract a * b + c, a compiler rounds the same product differently in different places.
_NVRTC_FLAGS = ("--std=c++17", "--fmad=false")
_CXX_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-arch=compute_90a",
    "-ptx",
)
_GET_CUDA = 'install the CUDA toolkit, or run `pip install ".[cuda13]"` in the fusetune folder'


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise ToolchainError(f"NVRTC was not found: {_GET_CUDA}") from None
    return f"{major}.{minor}"


def _cuda_tool(name: str) -> str | None:
    """From NVIDIA's wheel if that is installed, else from the toolkit."""
    found = pathfinder.find_nvidia_binary_utility(name) or shutil.which(name)
    return None if found is None else str(found)


def find_nvcc() -> str:
    if (found := _cuda_tool("nvcc")) is None:
        raise ToolchainError(f"nvcc, which builds CUTLASS kernels, was not found: {_GET_CUDA}")
    return found


def find_cxx() -> list[str]:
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


def cubin_recipe(kernel: Kernel, arch: str) -> Recipe:
    ingredients = (kernel.source, *_NVRTC_FLAGS, f"--gpu-architecture={arch}", nvrtc_version())
    return Recipe(ingredients, ".cubin", lambda: _nvrtc(kernel.source, kernel.name, arch))


def _nvrtc(source: str, name: str, arch: str) -> bytes:
    """Machine code for an `sm_` architecture, and PTX for a `compute_` one."""
    flags = [flag.encode() for flag in (*_NVRTC_FLAGS, f"--gpu-architecture={arch}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def read(part: str) -> bytes:
        content = bytes(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return content

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            raise BuildError(f"NVRTC could not build {name}:\n{read('ProgramLog')[:-1].decode()}")
        return read("CUBIN") if arch.startswith("sm_") else read("PTX")[:-1]
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def host_recipe(kernel: Kernel) -> Recipe:
    waits = str("__syncthreads" in kernel.source or "ft::Team" in kernel.source).lower()
    return library_recipe(
        f"{kernel.source}\n"
        'extern "C" int launch(const char* arguments, const host::Shape* shape) {\n'
        f"  return host::launch<{waits}>({kernel.name}, arguments, *shape);\n"
        "}\n"
    )


def library_recipe(cuda_source: str) -> Recipe:
    """CUDA C++ as a shared library for this CPU."""
    cxx, source = find_cxx(), f"{Path(__file__).with_name('host.h').read_text()}\n{cuda_source}"
    command = [*cxx, *_CXX_FLAGS, "-shared", "-fPIC"]
    ingredients = (source, *command[1:], version_of(*cxx), platform.machine())
    return Recipe(ingredients, ".so", lambda: _build_file(command, source, "kernel.cpp"))


def mainloop_recipe(mainloop: Mainloop) -> Recipe:
    def build() -> bytes:
        nvcc = find_nvcc()
        find_cxx()  # nvcc runs it, and its own complaint is obscure
        command = [nvcc, *_NVCC_FLAGS, f"-I{include_directory()}"]
        return _build_file(command, mainloop.source, "mainloop.cu")

    # Neither nvcc's version nor the CPU is an ingredient, so that any machine can use a copy.
    return Recipe((mainloop.source, *_NVCC_FLAGS), ".ptx", build)


def gemm_recipe(gemm: Gemm) -> Recipe:
    mainloop, source = mainloop_recipe(gemm.mainloop), gemm.epilogue.source

    def build() -> bytes:
        epilogue = _nvrtc(source, "an epilogue", "compute_90a").decode()
        linked = splice(mainloop.content().decode(), epilogue)
        if (ptxas := _cuda_tool("ptxas")) is None:
            return linked.encode() + b"\0"  # the driver assembles it as it loads it
        return _build_file([ptxas, "-arch=sm_90a"], linked, "gemm.ptx")

    return Recipe((mainloop.file_name, source, *_NVRTC_FLAGS, nvrtc_version()), ".cubin", build)


def _build_file(command: Sequence[str], source: str, file_name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
        source_path, built_path = Path(folder, file_name), Path(folder, "built")
        source_path.write_text(source)
        _run([*command, str(source_path), "-o", str(built_path)])
        return built_path.read_bytes()


def _run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolchainError(f"the compiler {command[0]} cannot be run: {error}") from None
    if result.returncode != 0:
        raise BuildError(
            f"the compiler {command[0]} failed with status {result.returncode}\n"
            f"{result.stderr[-4000:]}".strip()
        )
    return result.stdout
