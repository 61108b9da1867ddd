"""Links an epilogue into a built mainloop, by pasting its PTX where mainloop.cuh left hooks.

A call would not do: ptxas does not inline one, and link-time optimization takes many seconds.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from compiler.errors import BuildError
from compiler.matmul_cutlass.instantiate import ENTRY

_FUNCTION = re.compile(
    r"^\.visible \.entry (\w+)\((.*?)\)\s*^\{\n(.*?)^\}$", re.DOTALL | re.MULTILINE
)
_VERSION = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)
_GLOBAL = re.compile(r"^\.global (?:\.\w+ (?:\d+ )?)+([\w$]+).*;\n", re.MULTILINE)
_HEADER_END = ".address_size 64"


@dataclass(frozen=True)
class TensorMapSlot:
    """An operand's first tensor map: its offset in a mainloop's first parameter, and its tile."""

    offset: int
    box: tuple[int, int]  # the innermost axis first, before a cluster's blocks divide it


def without_unused_globals(mainloop: str) -> str:
    """A mainloop's PTX without the globals that nothing refers to.

    NVRTC defines one for each of CUTLASS's constants, and they are nine tenths of the text.
    """
    used = set(re.findall(r"[\w$]+", _GLOBAL.sub("", mainloop)))
    return _GLOBAL.sub(lambda line: line[0] if line[1] in used else "", mainloop)


def parameter_layout(mainloop: str) -> tuple[int, list[TensorMapSlot]]:
    """Reads from a mainloop's PTX its first parameter's size, and the slots for A and B in it."""
    (size,) = re.findall(rf"\.b8 {ENTRY}_param_0\[(\d+)\]", mainloop)
    found = (map(int, each) for each in re.findall(r"// OPERAND (\d+) (\d+) (\d+)", mainloop))
    return int(size), [TensorMapSlot(at, (inner, outer)) for at, inner, outer in found]


def splice(mainloop: str, epilogue: str) -> str:
    """The PTX of a whole kernel, from that of a mainloop and of an epilogue.

    The kernel gains the epilogue's parameters after its own.
    """
    functions = {name: (parameters, body) for name, parameters, body in _FUNCTION.findall(epilogue)}
    if set(functions) != {"prepare", "finish"} or "// HOOK finish" not in mainloop:
        raise BuildError("this compiler's PTX is not of the form that an epilogue is linked in")
    sites = iter(range(mainloop.count("// HOOK")))

    def paste(hook: re.Match[str]) -> str:
        own, body = f"hook{next(sites)}", functions[hook[1]][1]
        # Braces scope the body's registers, but its labels and local arrays need unique names.
        body = body.replace("$L__", f"$L__{own}_").replace("__local_depot", f"__{own}_depot")
        body = re.sub(r"\bret;", f"bra $L__{own}_end;", body).replace(
            "prepare_param", "finish_param"
        )
        return f"{{\n{body}\n$L__{own}_end:\n}}"

    # Keep the epilogue's tables and helper functions. Drop its declaration of shared memory, which
    # the mainloop has too.
    shared = _FUNCTION.sub("", epilogue).partition(_HEADER_END)[2]
    shared = re.sub(r"^\.extern \.shared .*\bmemory\[\];", "", shared, flags=re.MULTILINE)
    version = min((int(a), int(b)) for a, b in _VERSION.findall(mainloop + "\n" + epilogue))
    kernel = re.sub(
        rf"{ENTRY}_param_1\[\d+\]", lambda own: f"{own[0]},{functions['finish'][0]}", mainloop
    )
    kernel = _VERSION.sub(".version {}.{}".format(*version), kernel)
    return re.sub(r"// HOOK (\w+)", paste, kernel).replace(_HEADER_END, _HEADER_END + shared, 1)
