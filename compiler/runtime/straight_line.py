"""Makes a Python function of generated lines, where a loop over steps would slow a warm call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any


def define(parameters: str, lines: Iterable[str], scope: dict[str, object]) -> Callable[..., Any]:
    """Compiles a function with these parameters and lines, whose globals are `scope`.

    The text must hold only our own names. Whatever came from the user belongs in `scope`.
    """
    scope["__name__"] = __name__  # so that an error looks past this frame for the user's line
    source = "\n    ".join([f"def run({parameters}):", *lines])
    exec(_compiled(source), scope)
    function = scope["run"]
    assert isinstance(function, FunctionType)
    function.__code__ = function.__code__.replace()  # a copy, as Python specializes it by scope
    return function


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, "<fusetune>", "exec")
