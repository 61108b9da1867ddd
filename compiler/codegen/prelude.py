"""Picks the device headers that a kernel needs, so that its source stands alone."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_DEFINITION = re.compile(  # a friend is found by its argument, and never as `ft::name`
    r"(?<!friend )__device__ [^(\n]*?(\w+)\(|struct (?:alignas\(.*\) )?(\w+) \{", re.MULTILINE
)
_USE = re.compile(r"\bft::(\w+)")


@functools.cache
def _headers() -> list[tuple[set[str], str]]:
    paths = sorted(Path(__file__).with_name("headers").glob("*.cuh"))
    texts = [path.read_text() for path in paths]
    return [({a or b for a, b in _DEFINITION.findall(text)}, text) for text in texts]


def prelude(kernel: str) -> str:
    """The text of each header that defines some `ft::name` that `kernel` uses.

    A header may so use the names of those before it in the alphabet.
    """
    needed, used = list[str](), set(_USE.findall(kernel))
    for defined, text in reversed(_headers()):
        if defined & used:
            needed.insert(0, f"{text}\n")
            used.update(_USE.findall(text))
    return "".join(needed)
