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
from compiler.matmul_cutlass.instantiate import include_directory
from compiler.runtime.cache import Recipe

# Left to contract a * b + c, a compiler rounds the same product differently in different places.
_NVRTC_FLAGS = ("--std=c++17", "--fmad=false")
_CXX_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-gencode=arch=compute_90a,code=sm_90a",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL",
)
_GET_CUDA = 'install the CUDA toolkit, or run `pip install ".[cuda13]"` in the fusetune folder'


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise ToolchainError(f"NVRTC was not found: {_GET_CUDA}") from None
    return f"{major}.{minor}"


def find_nvcc() -> str:
    """NVIDIA's wheel if it is installed, else the toolkit's."""
    found = pathfinder.find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")
    if found is None:
        raise ToolchainError(f"nvcc, which builds CUTLASS kernels, was not found: {_GET_CUDA}")
    return str(found)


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
    flags = (*_NVRTC_FLAGS, f"--gpu-architecture={arch}")

    def build() -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
        try:
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
            if failed:
                log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise BuildError(f"NVRTC could not build {kernel.name}:\n{log[:-1].decode()}")
            cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return cubin
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return Recipe((kernel.source, *flags, nvrtc_version()), ".cubin", build)


def host_recipe(kernel: Kernel) -> Recipe:
    cxx = find_cxx()
    waits = str("__syncthreads" in kernel.source or "ft::Team" in kernel.source).lower()
    source = (
        f"{Path(__file__).with_name('host.h').read_text()}\n{kernel.source}\n"
        'extern "C" int launch(const char* arguments, const host::Shape* shape) {\n'
        f"  return host::launch<{waits}>({kernel.name}, arguments, *shape);\n"
        "}\n"
    )
    command = [*cxx, *_CXX_FLAGS, "-shared", "-fPIC"]
    ingredients = (source, *command[1:], version_of(*cxx), platform.machine())
    return Recipe(ingredients, ".so", lambda: _build_library(command, source, "kernel.cpp"))


def cutlass_recipe(gemm: Gemm) -> Recipe:
    def build() -> bytes:
        nvcc = find_nvcc()
        find_cxx()  # nvcc runs it, and its own complaint is obscure
        libraries = Path(nvcc).resolve().parent.parent / "lib"  # the wheel has no lib64
        command = [nvcc, *_NVCC_FLAGS, f"-I{include_directory()}", f"-L{libraries}"]
        return _build_library(command, gemm.source, "gemm.cu")

    # nvcc's version is no ingredient, so that a machine without nvcc can use a copied cache.
    return Recipe((gemm.source, *_NVCC_FLAGS, platform.machine()), ".so", build)


def _build_library(command: Sequence[str], source: str, file_name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
        source_path, library_path = Path(folder, file_name), Path(folder, "library.so")
        source_path.write_text(source)
        _run([*command, str(source_path), "-o", str(library_path)])
        return library_path.read_bytes()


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
