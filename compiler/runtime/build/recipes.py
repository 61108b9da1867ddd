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

# Contraction into FMAs is off. Left to itself, a compiler would round the same a * b + c
# differently in different places.
_NVRTC_FLAGS = ("--std=c++17", "--fmad=false")
_CXX_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
_HOPPER_PTX = "--gpu-architecture=compute_90a"
# `-default-device` is needed because some of CUTLASS's functions lack `__device__`.
_MAINLOOP_FLAGS = ("--std=c++17", "-DNDEBUG", "-w", "-default-device", _HOPPER_PTX)


def recipe_for(kernel: Kernel | Gemm, arch: str | None) -> Recipe:
    """The recipe for any kernel, on a GPU of this architecture or else on the host."""
    if isinstance(kernel, Gemm):
        return gemm_recipe(kernel)
    return cubin_recipe(kernel, arch) if arch else host_recipe(kernel)


def cubin_recipe(kernel: Kernel, arch: str) -> Recipe:
    """The recipe for a generated kernel on a GPU.

    Its source includes no header, so NVRTC builds it fast, and the host can build the same text.
    """
    return source_recipe(kernel.source, kernel.name, arch)


def source_recipe(source: str, name: str, arch: str) -> Recipe:
    """The recipe for any CUDA C++ that includes nothing, on a GPU."""
    flags = (*_NVRTC_FLAGS, f"--gpu-architecture={arch}")
    ingredients = (source, *flags, nvrtc_version())
    return Recipe(ingredients, ".cubin", lambda: run_nvrtc(source, name, flags))


def host_recipe(kernel: Kernel) -> Recipe:
    """The recipe for a generated kernel on the host, with the entry point `launch`."""
    waits = str("__syncthreads" in kernel.source or "ft::Team" in kernel.source).lower()
    return library_recipe(
        f"{kernel.source}\n"
        'extern "C" int launch(const char* arguments, const host::Shape* shape) {\n'
        f"  return host::launch<{waits}>({kernel.name}, arguments, *shape);\n"
        "}\n"
    )


def library_recipe(cuda_source: str) -> Recipe:
    """The recipe that builds CUDA C++, after host.h, as a shared library for this CPU."""
    cxx, source = find_cxx(), f"{Path(__file__).with_name('host.h').read_text()}\n{cuda_source}"
    command = [*cxx, *_CXX_FLAGS, "-shared", "-fPIC"]
    ingredients = (source, *command[1:], version_of(*cxx), platform.machine())
    return Recipe(ingredients, ".so", lambda: build_file(command, source, "kernel.cpp"))


def mainloop_recipe(mainloop: Mainloop) -> Recipe:
    """The recipe for a CUTLASS mainloop's PTX, which NVRTC builds in another process."""

    def build() -> bytes:
        nvrtc_version()  # if NVRTC is missing, this raises with advice on installing it
        includes = [f"-I{folder}" for folder in (include_directory(), *cuda_headers())]
        command = [
            *module_command("compiler.runtime.build.nvrtc_process"),
            *_MAINLOOP_FLAGS,
            *includes,
        ]
        ptx = build_file(command, mainloop.source, "mainloop.cu", same_packages())
        return without_unused_globals(ptx.decode()).encode()

    # NVRTC's version is left out of the key, so that the file can be copied to any machine.
    return Recipe((mainloop.source, *_MAINLOOP_FLAGS), ".ptx", build)


def gemm_recipe(gemm: Gemm) -> Recipe:
    """The recipe for a whole CUTLASS kernel: its mainloop, with the epilogue spliced in.

    The result is a cubin if there is a suitable ptxas, and else PTX for the driver to compile.
    """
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
