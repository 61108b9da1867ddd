"""Tells Dynamo how to treat our functions, by marks that need no import of PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])

_waiting: list[CodeType] = []


def untraced(function: Function) -> Function:
    """Marks a function for Dynamo to skip, once `tell_dynamo` has run.

    This is like `torch.compiler.disable`, but it needs no PyTorch and adds no cost to a call.
    """
    vars(function)["_torchdynamo_disable"] = True  # so that a caller's graph ends here
    _waiting.append(function.__code__)
    return function


def traced_as(replacement: Callable[..., object]) -> Callable[[Function], Function]:
    """Marks a function that Dynamo skips as `untraced` does, and whose callers inline another."""

    def mark(function: Function) -> Function:
        vars(function)["_torchdynamo_inline"] = replacement
        _waiting.append(function.__code__)
        return function

    return mark


def constant(function: Function) -> Function:
    """Marks a function that Dynamo calls while it traces, as `assume_constant_result` does."""

    @functools.wraps(function)
    def plain(*arguments: object) -> object:  # since Dynamo would look inside a cache's wrapper
        return function(*arguments)

    marked = function if isinstance(function, FunctionType) else plain
    vars(marked)["_dynamo_marked_constant"] = True
    return cast(Function, marked)


def tell_dynamo() -> None:
    """Has Dynamo skip the `untraced` functions and all that they call, if PyTorch is imported."""
    if _waiting and (torch := sys.modules.get("torch")):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for code in list(_waiting):
            frames.set_code_exec_strategy(code, skip)
        _waiting.clear()
