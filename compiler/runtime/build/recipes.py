"""How each kind of kernel is built, and all that its cached binary depends on."""

from __future__ import annotations

import platform
from pathlib import Path

from compiler.codegen.kernel import Kernel
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import Mainloop, include_directory
from compiler.matmul_cutlass.splice import splice, without_unused_globals
from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.processes import module_command, same_packages
from compiler.runtime.build.toolchains import (
    build_file,
    cuda_headers,
    find_cxx,
    nvrtc_version,
    run_nvrtc,
    version_of,
)
from compiler.runtime.build.versions import assembler, matching_ptxas

# Left to contract a * b + c, a compiler rounds the same product differently in different places.
_NVRTC_FLAGS = ("--std=c++17", "--fmad=false")
_CXX_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_HOPPER_PTX = "--gpu-architecture=compute_90a"
# Some of CUTLASS's functions are not marked as the device's.
_MAINLOOP_FLAGS = ("--std=c++17", "-DNDEBUG", "-w", "-default-device", _HOPPER_PTX)


def cubin_recipe(kernel: Kernel, arch: str) -> Recipe:
    flags = (*_NVRTC_FLAGS, f"--gpu-architecture={arch}")
    ingredients = (kernel.source, *flags, nvrtc_version())
    return Recipe(ingredients, ".cubin", lambda: run_nvrtc(kernel.source, kernel.name, flags))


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
    return Recipe(ingredients, ".so", lambda: build_file(command, source, "kernel.cpp"))


def mainloop_recipe(mainloop: Mainloop) -> Recipe:
    def build() -> bytes:
        nvrtc_version()  # which says how to get it, if it is missing
        includes = [f"-I{folder}" for folder in (include_directory(), *cuda_headers())]
        command = [
            *module_command("compiler.runtime.build.nvrtc_process"),
            *_MAINLOOP_FLAGS,
            *includes,
        ]
        ptx = build_file(command, mainloop.source, "mainloop.cu", same_packages())
        return without_unused_globals(ptx.decode()).encode()

    # NVRTC's version is no ingredient, so that any machine can use a copy.
    return Recipe((mainloop.source, *_MAINLOOP_FLAGS), ".ptx", build)


def gemm_recipe(gemm: Gemm) -> Recipe:
    mainloop, source = mainloop_recipe(gemm.mainloop), gemm.epilogue.source

    ingredients = (mainloop.file_name, source, *_NVRTC_FLAGS, nvrtc_version())

    def linked() -> str:
        epilogue = run_nvrtc(source, "an epilogue", (*_NVRTC_FLAGS, _HOPPER_PTX)).decode()
        return splice(mainloop.content().decode(), epilogue)

    def assembled() -> bytes:
        return build_file([matching_ptxas(), "-arch=sm_90a"], linked(), "gemm.ptx")

    cubin = Recipe(ingredients, ".cubin", assembled)
    if cubin.cached() or assembler():
        return cubin
    return Recipe(ingredients, ".jit", lambda: linked().encode() + b"\0")  # PTX, for the driver
