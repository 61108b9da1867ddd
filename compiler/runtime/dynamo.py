"""Keeps `torch.compile` from tracing the compiler. A fusion runs between two of its graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

_waiting: list[CodeType] = []


def untraced(function: Function) -> Function:
    """Like `torch.compiler.disable`, but it needs no PyTorch, and a call costs no more."""
    vars(function)["_torchdynamo_disable"] = True  # so that a caller's graph ends here
    _waiting.append(function.__code__)
    return function


def tell_dynamo() -> None:
    """Once PyTorch has been imported, have it skip those functions and all that they call."""
    if _waiting and (torch := sys.modules.get("torch")):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for code in list(_waiting):
            frames.set_code_exec_strategy(code, skip)
        _waiting.clear()
