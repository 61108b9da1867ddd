"""Keeps `torch.compile` from tracing the compiler. A fusion runs between two of its graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

_waiting: list[CodeType] = []


def untraced(function: Function) -> Function:
    """Marks a function for Dynamo to skip, once `tell_dynamo` has run.

    This is like `torch.compiler.disable`, but it needs no PyTorch and adds no cost to a call.
    """
    vars(function)["_torchdynamo_disable"] = True  # so that a caller's graph ends here
    _waiting.append(function.__code__)
    return function


def tell_dynamo() -> None:
    """Has Dynamo skip the `untraced` functions and all that they call, if PyTorch is imported."""
    if _waiting and (torch := sys.modules.get("torch")):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for code in list(_waiting):
            frames.set_code_exec_strategy(code, skip)
        _waiting.clear()
